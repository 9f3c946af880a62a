"""Sequences of any length into micro-batches of about equal size, laid end to end with no padding."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ops.attention import Attend, packed_attention

WORTH_SHARING = 24  # tokens. A shorter common prefix saves less than it costs to keep track of


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt and its reply. Only the reply is scored."""

    ids: np.ndarray
    prompt_length: int
    unscored: range = range(0)  # the places of tokens that a thinking budget wrote

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def reply_length(self) -> int:
        return len(self.ids) - self.prompt_length - len(self.unscored)

    @property
    def scored(self) -> np.ndarray:
        """The places of the reply's own tokens."""
        return np.delete(np.arange(len(self.ids)), self.unscored)[self.prompt_length :]


def pack(lengths: Sequence[int], budget: int, multiple: int = 1) -> list[list[int]]:
    """Share out indices among bins of at most `budget` tokens; a longer item gets a bin to itself.

    The longest item left goes to the lightest bin. Bins come in multiples of `multiple`, so some
    may stay empty, and are returned heaviest first, so that neighbours take about as long to run.
    """
    count = multiple * math.ceil(sum(min(length, budget) for length in lengths) / (budget * multiple))
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]  # a heap of (load, indices)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, indices = bins[0]
        if indices and load + lengths[index] > budget:
            for _ in range(multiple):
                heapq.heappush(bins, (0, []))
            load, indices = bins[0]
        indices.append(index)
        heapq.heapreplace(bins, (load + lengths[index], indices))
    return [indices for _, indices in sorted(bins, reverse=True)]


def joined(parts: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> Tensor:
    return torch.tensor(np.concatenate(parts)).to(device).long()


def flatten(sequences: Sequence[Sequence[int] | np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens end to end, and each one's position in its sequence."""
    return joined(sequences, device), joined([np.arange(len(sequence)) for sequence in sequences], device)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True)
class Layout:
    """The model's inputs for some examples, and the row that predicts each of their reply tokens."""

    tokens: Tensor
    positions: Tensor
    attend: Attend
    scored: Tensor


def borrowing(examples: Sequence[Example]) -> dict[int, tuple[int, int]]:
    """For an example whose prompt begins as another's does: that one's number, and how many tokens they share."""
    prompts = [example.ids[: example.prompt_length].tolist() for example in examples]
    loans = {}
    for lender, borrower in pairwise(sorted(range(len(prompts)), key=prompts.__getitem__)):
        count = common_prefix(prompts[lender], prompts[borrower])
        if count >= min(WORTH_SHARING, len(prompts[borrower])):
            loans[borrower] = lender, count
    return loans


def lay_out(examples: Sequence[Example], device: torch.device, every_token: bool = False) -> Layout:
    """Examples end to end. What their prompts share runs once, and only attention sees a copy for each.

    A last token predicts nothing, so it is left out. With `every_token`, all run, as often as they occur.
    """
    sequences = [example.ids if every_token else example.ids[:-1] for example in examples]
    lengths, loans = [len(ids) for ids in sequences], {} if every_token else borrowing(examples)
    if sum(count for _, count in loans.values()) < 0.05 * sum(lengths):  # too little saved to pay for the copying
        loans = {}
    skipped = [loans[number][1] if number in loans else 0 for number in range(len(examples))]

    # For each token of each example, the row that computes it. Lenders come before their borrowers in `loans`.
    ends = np.cumsum(np.subtract(lengths, skipped))
    rows = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    for borrower, (lender, count) in loans.items():
        rows[borrower][:count] = rows[lender][:count]

    own = [number for number, length in enumerate(lengths) if skipped[number] < length]
    attention = packed_attention([lengths[n] for n in own], device, [skipped[n] for n in own])
    seen = joined([rows[n] for n in own], device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(layer, q, k.index_select(0, seen), v.index_select(0, seen))

    return Layout(
        joined([sequences[n][skipped[n] :] for n in own], device),
        joined([np.arange(skipped[n], lengths[n]) for n in own], device),
        attend if loans else attention,
        joined([its[example.scored - 1] for its, example in zip(rows, examples, strict=True)], device),
    )


def padded(batch: int) -> int:
    """A graph holds one batch size, so there are only a few. A GPU multiplies the spare rows almost for free."""
    return 1 << (batch - 1).bit_length() if batch <= 64 else batch + -batch % 32
