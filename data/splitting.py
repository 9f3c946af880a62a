"""Public sets and users' chats, to pairs for SFT and prompts for DPO-tr and for testing.

The sources are streamed. A first pass gives each distinct prompt to one file, and later passes
write them, so memory holds a hash for each prompt and one batch of text.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal

from data import public
from data.public import Trace
from data.settings import Splitting
from data.teacher import Teacher
from runtime import ranks
from runtime.log import progress, require, say
from text.chats import Message
from text.client import Completion
from text.overlap import Tests, loose_key, user_keys
from text.rows import Row

STEM = ("math", "maths", "mathematics", "code", "coding", "science", "stem")
BothModes = tuple[Row | None, Row]  # one prompt's SFT rows: with a thought, if it has one, and without


def user_turns(messages: list[Message]) -> list[str]:
    return [turn["content"] for turn in messages if turn["role"] == "user"]


def sft_pair(messages: list[Message], thought: str, answer: str, direct: str, fields: Row) -> BothModes:
    thinking = {"role": "assistant", "content": answer, "reasoning_content": thought}
    answering = {"messages": [*messages, {"role": "assistant", "content": direct}]} | fields
    return {"messages": [*messages, thinking]} | fields if thought else None, answering


class Splitter:
    def __init__(self, paths: dict[str, str | None], tested: Tests, teacher: Teacher | None, config: Splitting):
        """`paths` has each source, and `tested` the benchmarks' prompts."""
        self.files = {name: public.files(*public.TRAINING[name][:2], path) for name, path in paths.items()}
        self.tested, self.teacher, self.config = tested, teacher, config
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in paths}
        self.sft_sources = [name for name in paths if name != "ultrafeedback"]
        self.prompt_sources = ["ultrafeedback"] if "ultrafeedback" in paths else self.sft_sources
        self.own_tests = Tests()
        self.homes = self.assign()

    def fault(self, name: str, trace: Trace) -> str | None:
        """Why a row is of no use, whatever the other rows are."""
        turns, config = user_turns(trace.messages), self.config
        origin = trace.fields["source"] if name == "r1-distill" and config.skip_sources else None
        if origin and re.search(config.skip_sources, origin, re.IGNORECASE):
            return f"skipped source {origin}"
        if name in self.sft_sources and not config.stem and str(trace.fields.get("domain")).strip().lower() in STEM:
            return "STEM"
        if not turns or not turns[-1].strip():
            return trace.fault or "empty prompt"
        if self.tested.within(user_keys(trace.messages)):
            return "a benchmark's prompt"
        return trace.fault

    def traces(self, names: Iterable[str], count: bool) -> Iterator[tuple[str, bytes, Trace]]:
        """The usable rows, each with its source and its prompt's key."""
        for name in names:
            with progress(name, None, "rows") as bar:
                for trace in public.read_files(self.files[name], public.TRAINING[name][2]):
                    bar.update()
                    if name == "r1-distill" and self.teacher and trace.messages:  # the paper has both replies rewritten
                        trace = Trace(trace.messages, trace.fields)
                    if not (fault := self.fault(name, trace)):
                        yield name, b"".join(user_keys(trace.messages)), trace
                    elif count:
                        self.counts[name][f"dropped, {fault}"] += 1

    def assign(self) -> dict[bytes, str]:
        """The file that each prompt belongs to."""
        config = self.config
        found = {name: {key: user_keys(t.messages) for _, key, t in self.traces([name], True)} for name in self.files}

        def shuffled(names: list[str]) -> list[bytes]:
            keys = sorted({key for name in names for key in found[name]})
            return random.Random(config.seed).sample(keys, len(keys))

        pool = shuffled(self.prompt_sources)
        tenth = math.ceil(len(pool) / 10)
        test_size = config.test_size or min(tenth, 4200)
        prompts_size = config.prompts_size or (len(pool) if "ultrafeedback" in self.files else tenth)
        homes = dict.fromkeys(pool[:test_size], "test") | dict.fromkeys(pool[test_size:][:prompts_size], "prompts")
        for keys in (keys for part in found.values() for key, keys in part.items() if homes.get(key) == "test"):
            self.own_tests.add(keys)
        rest = [key for key in shuffled(self.sft_sources) if key not in homes]
        enough = len(pool) > test_size and (rest or not self.sft_sources)
        require(enough, f"too few usable prompts ({len(pool)}) to fill every file. {' '.join(self.report())}")
        return homes | dict.fromkeys(rest[: config.sft_size], "sft")

    def prompts(self) -> dict[str, list[Row]]:
        """The rows of prompts.jsonl and of test.jsonl."""
        rows: dict[bytes, Row] = {}
        files: dict[str, list[Row]] = {"prompts": [], "test": []}
        for name, key, trace in self.traces(self.prompt_sources, False):
            home, (first, *more) = self.homes.get(key), trace.messages
            key = loose_key("\0".join(turn["content"] for turn in trace.messages))  # a system turn may tell rows apart
            if home == "prompts" and self.own_tests.within(user_keys(trace.messages)):
                self.counts[name]["dropped, holds a test prompt"] += 1
                continue
            if name == "ultrafeedback":
                place = f"kept in {home}.jsonl" if home in ("test", "prompts") else "dropped, over --prompts-size"
                self.counts[name]["dropped, a repeat" if key in rows else place] += 1
            if home in ("test", "prompts") and key not in rows:
                prompt = {"messages": trace.messages} if more else {"prompt": first["content"]}
                rows[key] = {"id": f"{home}-{key.hex()[:12]}"} | prompt | trace.fields
                files[home].append(rows[key])
        if self.teacher and self.config.domains:
            requests = [row.get("prompt") or row["messages"][-1]["content"] for row in rows.values()]
            for row, domain in zip(rows.values(), self.teacher.domains(requests, self.config.domains), strict=True):
                row |= {"domain": domain, "domain_labelled_by": self.teacher.name}
            say(f"Model-labelled domains: {dict(Counter(row['domain'] for row in rows.values()).most_common())}")
        return files

    def chosen(self) -> Iterator[tuple[str, int, Trace]]:
        """The rows for SFT, each with its source and its number among its prompt's."""
        copies: Counter[bytes] = Counter()
        for name, key, trace in self.traces(self.sft_sources, False):
            if (home := self.homes.get(key)) != "sft":
                self.counts[name][f"dropped, a prompt of {home}.jsonl" if home else "dropped, over --sft-size"] += 1
            elif self.own_tests.within(user_keys(trace.messages)):
                self.counts[name]["dropped, holds a test prompt"] += 1
            elif not (trace.thought or self.teacher or (trace.answer and self.config.recipe != "paired")):
                self.counts[name]["dropped, no thought, and no --teacher to write one"] += 1
            elif copies[key] >= (self.config.max_per_prompt or math.inf):
                self.counts[name]["dropped, over --max-per-prompt"] += 1
            else:
                copies[key] += 1
                yield name, copies[key], trace

    def pairs(self) -> Iterator[BothModes]:
        """A reply that the teacher botches takes its partner with it, so the modes see the same prompts."""
        rows, made = self.chosen(), 0
        sharers = 1 if self.config.url else ranks.size()
        while batch := list(islice(rows, self.config.teacher_batch * sharers)):
            # With a teacher, a row lacks its direct reply if it has a thought, and otherwise its thinking one.
            thinking = self.completed(batch, "think")
            direct = self.completed(batch, "direct")
            for (name, _, trace), long, short in zip(batch, thinking, direct, strict=True):
                if error := long.error or short.error:
                    self.counts[name][f"dropped, the teacher's reply: {error}"] += 1
                    continue
                origin = f" from {trace.fields['source']}" if name == "r1-distill" else ""
                self.counts[name][f"kept{origin}"] += 1
                made += 1
                yield sft_pair(trace.messages, long.thought, long.answer, short.answer, trace.fields)
        require(made, f"no row is left for SFT. {' '.join(self.report())}")

    def completed(self, batch: list[tuple[str, int, Trace]], mode: Literal["think", "direct"]) -> list[Completion]:
        """Each row's own reply if it is in this mode, or else the teacher's. With no teacher it serves for both."""
        replies = [Completion(trace.thought, trace.answer) for _, _, trace in batch]
        if self.teacher:
            lacking = [n for n, own in enumerate(replies) if not own.answer or bool(own.thought) != (mode == "think")]
            jobs = [(batch[n][2].messages, batch[n][1]) for n in lacking]
            for n, reply in zip(lacking, self.teacher.replies(jobs, mode), strict=True):
                replies[n] = reply
        return replies

    def report(self) -> list[str]:
        return [f"{name}: {n} {fate}." for name, counts in self.counts.items() for fate, n in counts.most_common()]
