"""An SFT file as token ids on disk, so that memory does not grow with its text.

The file is tokenized once, a batch at a time. Every rank maps the ids and reads only the examples
of the update at hand. An example is known by its row number, and only a small index is in memory.
"""

import hashlib
import random
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from filelock import FileLock

from ops.packing import Example
from runtime.code import code_of
from runtime.files import digest, fingerprint, remove, replacing
from runtime.log import say
from text.chats import Demonstration, demonstration
from text.rows import read_rows
from text.template import Chat

BATCH = 256  # rows that the tokenizer's threads share
ENTRY = np.dtype([("start", "i8"), ("length", "i4"), ("prompt_length", "i4"), ("prompt_hash", "S8"), ("thinks", "?")])


def checksums(folder: Path) -> str:
    return fingerprint([digest(path) for path in (folder / "ids", folder / "index") if path.exists()])


def tokenize(data: str, checksum: str, chat: Chat, cache: Path) -> Path:
    """The folder that holds the ids of this file, which has that checksum. It is made unless the cache has it whole."""
    code = code_of(Path(__file__)), "strftime_now" in str(chat.template) and chat.now.date()
    folder = cache / fingerprint(checksum, chat.tokenizer.to_str(), chat.template, chat.names, chat.stop_ids, code)
    with FileLock(folder.with_suffix(".lock")):  # the runs of a sweep may share one cache
        if not ((folder / "checksums").exists() and (folder / "checksums").read_bytes() == checksums(folder).encode()):
            say(f"Tokenizing {data} into {folder}")
            remove(folder)
            with replacing(folder) as draft:
                draft.mkdir()
                write(read_rows(data, demonstration), chat, draft)
                (draft / "checksums").write_text(checksums(draft))
    return folder


def write(demonstrations: Iterator[Demonstration], chat: Chat, folder: Path) -> None:
    start = 0
    with open(folder / "ids", "wb") as ids_file, open(folder / "index", "wb") as index_file:
        while batch := list(islice(demonstrations, BATCH)):
            for row, (prompt, reply) in zip(batch, chat.examples(batch), strict=True):
                ids = np.array(prompt + reply, dtype=np.int32)
                prompt_hash = hashlib.sha256(ids[: len(prompt)].data).digest()[:8]
                entry = np.array((start, len(ids), len(prompt), prompt_hash, bool(row.thought)), dtype=ENTRY)
                ids_file.write(ids.tobytes())
                index_file.write(entry.tobytes())
                start += len(ids)


class Corpus:
    def __init__(self, folder: Path, given: int = 0) -> None:
        """The first `given` tokens of each reply count as its prompt's, and so are outside the loss."""
        self.ids = np.asarray(np.memmap(folder / "ids", np.int32, "r"))
        self.index = np.fromfile(folder / "index", ENTRY)
        self.index["prompt_length"] += given
        self.lengths = self.index["length"]

    def examples(self, rows: Iterable[int]) -> list[Example]:
        entries = (self.index[row].item() for row in rows)
        return [Example(self.ids[start : start + length], prompt) for start, length, prompt, _, _ in entries]

    def groups(self, limit: int) -> list[list[int]]:
        """Each prompt's rows, less those over the limit and as many in the other mode, longest first.

        If a long thought went alone, hard prompts would teach the model not to think.
        """
        _, first, inverse = np.unique(self.index["prompt_hash"], return_index=True, return_inverse=True)
        prompts = first[inverse]  # a prompt is known by its first row
        order = np.lexsort((-self.lengths, prompts))
        groups = []
        for _, rows in groupby(order.tolist(), prompts.__getitem__):
            modes: tuple[list[int], list[int]] = ([], [])
            for row in rows:
                modes[not self.index["thinks"][row]].append(row)
            dropped = max(sum(self.lengths[row] > limit for row in mode) for mode in modes)
            if kept := modes[0][dropped:] + modes[1][dropped:]:
                groups.append(kept)
        return groups

    def batches(self, rows: list[int], epochs: int, tokens: int, seed: int, limit: int | None) -> list[list[int]]:
        """The rows of every update, up to `limit` updates. Each epoch is shuffled, then cut by the token budget."""
        batches: list[list[int]] = []
        for epoch in range(epochs):
            room = 0
            for row in random.Random(f"{seed} {epoch}").sample(rows, len(rows)):
                if self.lengths[row] > room:
                    if len(batches) == limit:
                        return batches
                    batches.append([])
                    room = tokens
                batches[-1].append(row)
                room -= int(self.lengths[row])
        return batches
