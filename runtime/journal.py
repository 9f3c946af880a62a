"""Work that outlives its process. Each rank appends results to a journal as they come, and a rerun does the rest."""

import json
import signal
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runtime import ranks
from runtime.log import Stopped, say

Work = Callable[[list[int]], Iterable[tuple[int, Any]]]
Fits = Callable[[int, Any], bool]  # is this saved result one of this job?
signals: list[int] = []  # those that have been put off. A signal belongs to the whole process, and so does this


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Note SIGTERM and Ctrl-C, so that the ranks can stop together where there is something whole to save."""

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in signals:  # a second Ctrl-C will not wait
            raise KeyboardInterrupt
        signals.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        signals.clear()


def stop_if_asked() -> None:
    if signals:
        raise Stopped(signals[0])


def line(job: int, result: object) -> str:
    """A checksum, then JSON, in which an array becomes a list."""
    text = json.dumps([job, result], default=lambda array: array.tolist())
    return f"{zlib.crc32(text.encode())} {text}\n"


def saved_results(journal: Path, fits: Fits | None = None) -> dict[int, Any]:
    done: dict[int, Any] = {}
    for path in sorted(journal.glob("*.jsonl")):
        with open(path, "rb") as file:
            for checksum, _, text in (raw.rstrip().partition(b" ") for raw in file):
                with suppress(ValueError):  # a line that is damaged, or that a kill cut short, is done again
                    if int(checksum) == zlib.crc32(text):
                        job, result = json.loads(text)
                        if not fits or fits(job, result):
                            done[job] = result
    return done


def written(results: Iterable[tuple[int, Any]], journal: Path | None) -> dict[int, Any]:
    """The results, each of which goes into the journal as it comes."""
    if not journal:
        return dict(results)
    found = {}
    journal.mkdir(parents=True, exist_ok=True)
    with open(journal / f"{uuid.uuid4().hex}.jsonl", "w", buffering=1) as file:
        for job, result in results:
            found[job] = result
            file.write(line(job, result))
            stop_if_asked()
    return found


def share(work: Work, groups: list[int], journal: Path | None, fits: Fits | None = None) -> list[Any]:
    """The results of numbered jobs, in order, on every rank. `work` yields those of its own jobs, in any order.

    `groups` has a number for each job. Jobs with the same number stay together, and groups go to the ranks in turn.
    """
    done = ranks.once(lambda: saved_results(journal, fits)) if journal else {}
    if done:
        say(f"Going on from {len(done)} results in {journal}")
    jobs = [job for job, group in enumerate(groups) if group % ranks.size() == ranks.rank() and job not in done]

    for results in ranks.everywhere(lambda: written(work(jobs), journal) if jobs else {}):
        done |= results
    return [done[job] for job in range(len(groups))]
