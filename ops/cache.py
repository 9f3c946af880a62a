"""The paged KV cache. Keys and values live in small pages from one pool, so no sequence reserves its longest length."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import ops
from ops.attention import Attend, paged_attention

PAGE = 32  # tokens in a page
FP8 = torch.float8_e4m3fn


def is_gpu_layout(like: Tensor) -> bool:
    return ops.use_triton(like)


class PagedCache:
    """Keys and values: [layers, pages, kv_heads, PAGE, head_dim]. Page 0 is a spare, which padding writes to."""

    def __init__(self, shape: tuple[int, int, int, int], like: Tensor, cpu_keys: torch.dtype, fp8: bool) -> None:
        """shape: layers, pages, kv_heads and head_dim. Memory is not touched until its page is first used."""
        layers, pages, kv_heads, head_dim = shape
        self.fp8, self.free = fp8, list(range(pages, 0, -1))  # a stack, so a page is used again before a new one is
        self.users, self.cleared = [0] * (1 + pages), 0
        outer = (layers, 1 + pages, kv_heads)
        if is_gpu_layout(like):
            self.keys, self.values = like.new_empty(2, *outer, PAGE, head_dim, dtype=FP8 if fp8 else like.dtype)
            self.cleared = 1 + pages  # the kernel reads nothing that was not written
        else:  # keys lie as attention.py reads them fastest
            self.keys = like.new_empty(*outer, head_dim, PAGE, dtype=cpu_keys).mT
            self.values = like.new_empty(*outer, PAGE, head_dim)

    def grow(self, pages: list[int], tokens: int, spare: int = 0, shared: Sequence[int] = ()) -> bool:
        """Add to a sequence's pages until they hold this many tokens, unless that leaves under `spare` free.

        An empty one starts with the `shared` pages, which are full and so are never written again.
        """
        short = math.ceil(tokens / PAGE) - len(pages) - len(shared)
        if short + spare > len(self.free):
            return False
        for page in (*shared, *(self.free.pop() for _ in range(short))):
            pages.append(page)
            self.users[page] += 1
            if page >= self.cleared:  # a CPU reads whole pages, and even a weight of 0 does not hide a NaN
                self.keys[:, self.cleared : page + 16] = self.values[:, self.cleared : page + 16] = 0
                self.cleared = page + 16
        return True

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                self.free.append(page)
        pages.clear()

    def write(self, layer: int, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> None:
        for pool, new in ((self.keys, k), (self.values, v)):
            if self.fp8:  # a CPU only rounds: it shows what FP8 does to the replies, and saves nothing
                new = new.clamp(-448, 448).to(FP8)
            pool[layer, pages, :, offsets] = new.to(pool.dtype)

    def gather(self, layer: int, pages: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys[layer, pages, :, offsets], self.values[layer, pages, :, offsets]

    def attention(self, heads: int, table: Tensor, positions: Tensor) -> Attend:
        """The model's `attend` for one new token a sequence. table: [batch, width], each sequence's pages."""
        pages, offsets = table.gather(1, positions[:, None] // PAGE)[:, 0], positions % PAGE
        read = paged_attention(heads, self.keys, self.values, table, positions + 1)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.write(layer, pages, offsets, k, v)
            return read(layer, q)

        return attend
