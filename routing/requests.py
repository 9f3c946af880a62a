"""From a request log of any size to the prompts to sample. A line that cannot be used is counted and skipped.

Each line draws a random number. The lines with the lowest, as many as hold the wanted number of distinct prompts, are
a fair sample of the traffic. So a prompt weighs as much as its copies among them, and a larger sample holds a smaller.
"""

import heapq
import random
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from graders import gradable
from routing.labels import FEWEST
from runtime.log import require
from text.overlap import prompt_key
from text.prompts import Prompt, encode_prompt
from text.rows import Row, read_rows
from text.template import Chat

CAUSES = 50  # that are told apart
OURS = (
    "copies",
    "prompt_number",
    "invented_prompts",
    "trials",
    "traffic",
    "scored_by",
    "unanswered",
)  # fields that a log cannot set


@dataclass(frozen=True)
class Traffic:
    prompts: list[Prompt]  # distinct, and each with its `copies`
    lines: int
    skipped: dict[str, int]  # among the lines drawn, by cause


def first_rows(path: str, reward: str | None) -> list[Row]:
    """So that a file in the wrong form shows before any download."""
    faults: list[str] = []

    def note(cause: str, place: str) -> None:
        faults[1:] = []
        faults.append(f"At {place}: {cause}")

    rows = list(islice(read_rows(path, partial(gradable, reward), note), 1000))
    require(rows, f"{path} has no prompt that can be used. {''.join(faults[:1])}")
    return rows


def encoder(chat: Chat, context: int, reward: str | None) -> Callable[[Row], Prompt]:
    """Gives a row's prompt as the edited model will see it."""
    exported = Chat(chat.tokenizer, chat.exported_template(), chat.names, chat.stop_ids)
    exported.now, room = chat.now, context - len(chat.switch.direct if chat.switch else [])

    def encode(row: Row) -> Prompt:
        row = {name: value for name, value in gradable(reward, row).items() if name not in OURS}
        prompt = encode_prompt(row, exported, room, "auto")
        require(len(prompt.opening) <= chat.switch_position, "the request sets its own mode")
        return prompt

    return encode


class Reservoir:
    """The `count` prompts with the lowest draws so far. Those with `answered` ids come before any other."""

    def __init__(self, count: int, seed: int, encode: Callable[[Row], Prompt], answered: Collection[tuple]) -> None:
        self.count, self.rng, self.encode, self.answered = count, random.Random(seed), encode, answered
        self.prompts: dict[str, Prompt] = {}
        self.ranks: dict[str, float] = {}  # each one's lowest draw, less 1 if it is answered
        self.draws: dict[str, array] = {}  # of each one's lines
        self.faults: dict[str, tuple[str, array]] = {}  # by kind: the first one's words, and their lines' draws
        self.lines, self.limit, self.draw = 0, 1.0, self.rng.random()  # a line that draws the limit or more is left out

    def next_line(self) -> None:
        self.lines, self.draw = self.lines + 1, self.rng.random()

    def add(self, row: Row) -> None:
        if self.draw < self.limit or self.answered:
            prompt = self.encode(row)
            self.prompts.setdefault(key := prompt_key(prompt.row), prompt)
            rank = self.draw - (tuple(prompt.ids) in self.answered)
            self.ranks[key] = min(rank, self.ranks.get(key, 1))
            self.draws.setdefault(key, array("f")).append(self.draw)
            if len(self.prompts) > 2 * self.count:
                self.trim()
        self.next_line()

    def skip(self, cause: str, place: str) -> None:
        kind = "".join(filter(str.isalpha, cause))[:60]  # causes that differ only in their numbers are one
        kind, words = (
            (kind, f"{cause:.200} (first at {place})")
            if kind in self.faults or len(self.faults) < CAUSES
            else ("", "other causes")
        )
        if self.draw < self.limit:
            self.faults.setdefault(kind, (words, array("f")))[1].append(self.draw)
        self.next_line()

    def trim(self) -> None:
        for key in heapq.nlargest(len(self.ranks) - self.count, self.ranks, key=self.ranks.__getitem__):
            self.limit = min(self.limit, max(0, self.ranks[key]))
            del self.prompts[key], self.ranks[key], self.draws[key]

    def drawn(self, draws: array) -> int:
        return sum(draw < self.limit or self.limit == 1 for draw in draws)


def read_log(path: str, reservoir: Reservoir) -> Traffic:
    for _ in read_rows(path, reservoir.add, reservoir.skip):
        pass
    reservoir.trim()
    prompts = []
    for number, key in enumerate(sorted(reservoir.ranks, key=lambda key: reservoir.ranks[key] % 1), 1):
        own = {"prompt_number": number, "copies": max(1, reservoir.drawn(reservoir.draws[key]))}
        prompts.append(replace(reservoir.prompts[key], row=reservoir.prompts[key].row | own))
    skipped = {words: count for words, draws in reservoir.faults.values() if (count := reservoir.drawn(draws))}
    cause = f". Most often: {max(skipped, key=skipped.__getitem__)}" if skipped else ""
    require(
        len(prompts) >= FEWEST,
        f"{path} has {len(prompts)} distinct prompts that can be used: give {FEWEST} or more{cause}",
    )
    return Traffic(prompts, reservoir.lines, skipped)
