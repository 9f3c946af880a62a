"""When two prompts are the same, and keeping test prompts out of training.

`prompt_key` tells prompts apart: all that shapes one counts, except its spacing and the form of its accents.
`loose_key` finds a test prompt among training rows, where a miss costs more than a false alarm.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable

from text.chats import Message, conversation, shown, template_options
from text.rows import Row

GENERATED_EASY = re.compile(r"[0-3]{2}%7|\d\+\d|What is \d plus \d\?")


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def prompt_key(row: Row) -> str:
    return json.dumps([*(plain(shown(turn)) for turn in conversation(row)), template_options(row)], sort_keys=True)


def loose_key(text: str) -> bytes:
    """The same whatever the letter case, and with or without spaces."""
    return hashlib.sha256(plain(text).casefold().replace(" ", "").encode()).digest()[:16]


def user_keys(messages: list[Message]) -> tuple[bytes, ...]:
    return tuple(loose_key(turn["content"]) for turn in messages if turn["role"] == "user")


def is_shared(row: Row) -> bool:
    """The generated tasks have too few easy problems to spare any, so those are in every file."""
    return row.get("domain") == "easy" and bool(GENERATED_EASY.fullmatch(str(row.get("prompt"))))


class Tests:
    """A chat holds a test prompt if that prompt's user turns follow one another anywhere in it."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.runs: set[tuple[bytes, ...]] = set()
        self.lengths: set[int] = set()
        for row in rows:
            self.add(user_keys(conversation(row)))
            if isinstance(row.get("question"), str):  # a benchmark's problem, without our instruction
                self.add((loose_key(row["question"]),))

    def add(self, keys: tuple[bytes, ...]) -> None:
        self.runs.add(keys)
        self.lengths.add(len(keys))

    def within(self, keys: tuple[bytes, ...]) -> bool:
        return any(keys[start : start + length] in self.runs for length in self.lengths for start in range(len(keys)))

    def holds(self, row: Row) -> bool:
        return self.within(user_keys(conversation(row)))
