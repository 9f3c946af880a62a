"""A benchmark is a set of parts, each of which yields rows. `race` makes every timed row, and `report` prints them."""

import io
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from runtime import ranks
from runtime.device import now
from runtime.log import UserError, require, say
from training.speed import peak_flops

Rows = Iterator[tuple[str, str, str]]  # the work, the contender or case, and its result
Part = Callable[..., Rows]  # takes the inputs that `report` was given


@dataclass(frozen=True)
class Turn:
    """One run of one contender. What is left at 0 is not shown."""

    seconds: float
    tokens: int = 0  # those that count: neither padding, nor anything after a stop token
    traffic: int = 0  # bytes read and written
    peak: int = 0  # the most bytes that the process held
    flops: int = 0  # that the work needs
    dtype: str = "auto"  # of those FLOPs


Contender = Callable[[int], Turn]  # takes a seed


def timed(action: Callable[[], object], calls: int = 1, **amounts: Any) -> Contender:
    """`amounts` are a Turn's fields for one call. Several `calls` in a row keep a GPU from waiting for Python."""

    def turn(seed: int) -> Turn:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        began = now()
        for _ in range(calls):
            action()
        return Turn((now() - began) / calls, peak=torch.cuda.max_memory_allocated(), **amounts)

    return turn


def medians(turns: list[Turn]) -> str:
    figures = {
        "{:.4g} s": [turn.seconds for turn in turns],
        "{:.1f} tokens/s": [turn.tokens / turn.seconds for turn in turns],
        "{:.0f} GB/s": [turn.traffic / turn.seconds / 1e9 for turn in turns],
        "MFU {:.0%}": [turn.flops / turn.seconds / peak_flops(turn.dtype) for turn in turns if turn.flops],
        "{:.0f} MiB": [turn.peak / 2**20 for turn in turns],
    }
    return ", ".join(form.format(median(values)) for form, values in figures.items() if any(values))


def race(work: str, contenders: dict[str, Contender], repeats: int = 5) -> Rows:
    """Contenders take turns, so a machine whose speed drifts treats them alike. Medians leave out a cold first turn."""
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    for seed in range(repeats):
        for name, contender in contenders.items():
            turns[name].append(contender(seed))
    # Rates are compared where there are any, since sampled replies differ in length.
    rates = {name: median((turn.tokens or turn.traffic or 1) / turn.seconds for turn in turns[name]) for name in turns}
    for name, own in turns.items():
        ratio = f", ours is {rates['ours'] / rates[name]:.2f}x" if "ours" in rates and name != "ours" else ""
        each = ", ".join(f"{turn.seconds:.3g}" for turn in own)
        yield work, name, f"{medians(own)}{ratio} (turns: {each} s)"


def print_rows(part: Part, inputs: tuple[object, ...], as_rank: bool) -> None:
    """In the part's own process. Its temporary files go when it ends, and its code's messages are not shown."""
    terminal, rank, hidden = sys.stdout, ranks.joined() if as_rank else nullcontext(), io.StringIO()
    try:
        with rank, tempfile.TemporaryDirectory() as folder, redirect_stdout(hidden), redirect_stderr(hidden):
            tempfile.tempdir = folder
            for row in part(*inputs):
                print(f"| {' | '.join(row)} |", file=terminal, flush=True)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def report(title: str, parts: Mapping[str, Part], only: Sequence[str], *inputs: object, as_rank: bool = True) -> None:
    """A Markdown table. A part has its own process, set up as a rank, so one that fails takes no other with it."""
    require(set(only) <= set(parts), f"--only takes {', '.join(parts)}")
    say(f"{title}\n\n| Work | Case | Result |\n|---|---|---|")
    context, failures = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])  # so a part starts at once
    for name in only or parts:
        process = context.Process(target=print_rows, args=(parts[name], inputs, as_rank))
        process.start()
        process.join()
        if process.exitcode:
            failures.append(name)
            say(f"| {name} | | failed |")
    require(not failures, f"these parts failed: {', '.join(failures)}")
