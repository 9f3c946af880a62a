"""A prefill in which tokens that several sequences begin with, such as a system prompt, are computed once.

A slot is one token's place in the cache. A sequence may borrow its first tokens from another: it shares that one's
full pages, and gets a copy of the few tokens that lie past them.
"""

from bisect import bisect, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter

import numpy as np
import torch
from torch import Tensor

from ops.attention import packed_attention
from ops.cache import PAGE, PagedCache
from ops.packing import WORTH_SHARING, common_prefix, joined

NONE = np.zeros(0, dtype=int)


@dataclass(frozen=True, eq=False)
class Entry:
    """One sequence of a prefill."""

    ids: list[int]
    pages: list[int]
    borrowed: np.ndarray = field(default_factory=NONE.copy)  # the slots in which another one has its first tokens

    @property
    def cost(self) -> int:
        """In tokens to compute. A borrowed one needs only a copy of its key and value, which attention reads."""
        return len(self.ids) - len(self.borrowed) * 15 // 16

    @property
    def slots(self) -> np.ndarray:
        return (PAGE * np.array(self.pages)[:, None] + np.arange(PAGE)).ravel()[: len(self.ids)]

    @property
    def origins(self) -> np.ndarray:
        """For each token, the slot in which it is computed."""
        return np.concatenate([self.borrowed, self.slots[len(self.borrowed) :]])


class Prefixes:
    """The sequences that are in the cache, or about to be. In sorted order, the closest to any other lies beside it."""

    def __init__(self, cached: Iterable[Entry]) -> None:
        self.entries = sorted(cached, key=attrgetter("ids"))
        self.ends: dict[tuple[int, ...], Entry] = {}  # those whose last hidden state this prefill gives

    def add(self, entry: Entry) -> Entry:
        insort(self.entries, entry, key=attrgetter("ids"))
        self.ends[tuple(entry.ids)] = entry
        return entry

    def shared_with(self, ids: list[int]) -> tuple[list[int], np.ndarray]:
        """The pages that a new sequence can share, and the slots of all the tokens that it need not compute."""
        lender, count = self.ends.get(tuple(ids)), len(ids)
        if not lender:
            place = bisect(self.entries, ids, key=attrgetter("ids"))
            neighbours = self.entries[max(0, place - 1) : place + 1]
            counts = {entry: common_prefix(entry.ids, ids[:-1]) for entry in neighbours}
            lender, count = max(counts.items(), key=itemgetter(1), default=(None, 0))
            if not lender or count < WORTH_SHARING:
                return [], NONE
        return lender.pages[: count // PAGE], lender.origins[:count]


def prefill(backbone: Callable[..., Tensor], cache: PagedCache, entries: Sequence[Entry]) -> Tensor:
    """Fill the sequences' pages, and return each one's last hidden state."""
    indices = partial(joined, device=cache.keys.device)
    # Sequences of one shape lie together, so that a CPU attends to them as a batch.
    own = sorted((e for e in entries if len(e.borrowed) < len(e.ids)), key=lambda e: (len(e.ids), len(e.borrowed)))
    computed = np.concatenate([e.slots[len(e.borrowed) :] for e in own])
    cached = np.setdiff1d(np.concatenate([e.borrowed for e in entries]), computed)
    row_of = np.empty(PAGE * len(cache.users), dtype=int)  # by slot: the computed rows, and then the cached ones
    row_of[np.concatenate([computed, cached])] = np.arange(len(computed) + len(cached))

    unshared = [slice(len(e.borrowed) // PAGE * PAGE, None) for e in entries]
    slots = indices([e.slots[part] for e, part in zip(entries, unshared, strict=True)])
    written = indices([row_of[e.origins[part]] for e, part in zip(entries, unshared, strict=True)])
    seen, earlier = indices([row_of[e.origins] for e in own]), indices([cached])
    attention = packed_attention([len(e.ids) for e in own], slots.device, [len(e.borrowed) for e in own])

    def attend(layer: int, q: Tensor, *new: Tensor) -> Tensor:
        old = cache.gather(layer, earlier // PAGE, earlier % PAGE)
        k, v = (torch.cat([rows, more.to(q.dtype)]) for rows, more in zip(new, old, strict=True))
        cache.write(layer, slots // PAGE, slots % PAGE, k[written], v[written])
        return attention(layer, q, k[seen], v[seen])

    tokens = indices([e.ids[len(e.borrowed) :] for e in own])
    positions = indices([np.arange(len(e.borrowed), len(e.ids)) for e in own])
    return backbone(tokens, positions, attend)[indices([row_of[e.origins[-1:]] for e in entries])]
