"""Causal attention over packed sequences (training, prefill) and over a paged cache (decoding)."""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ops

# (layer, q, k, v) -> output. q and the output are [tokens, heads, head_dim]; k and v have kv_heads.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@cache
def flash_attention() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn  # which takes seconds to import

    # Torch 2.11 takes grouped KV heads unasked, and has no such argument.
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return partial(varlen_attn, window_size=(-1, 0), **grouped)  # causal


def packed_attention(lengths: list[int], device: torch.device, skipped: list[int] | None = None) -> Attend:
    """The model's `attend` for sequences of these lengths laid end to end, each blind to the others.

    Each one's first `skipped` tokens have keys and values, but no queries.
    """
    queries = [length - count for length, count in zip(lengths, skipped, strict=True)] if skipped else lengths
    bounds = [torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device) for sizes in (queries, lengths)]
    # Neighbours of one shape are a batch.
    runs = [(len(list(equal)), *shape) for shape, equal in groupby(zip(queries, lengths, strict=True))]

    def run_by_run(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        wide = torch.float32 if q.is_cpu else q.dtype  # in which a CPU's backward pass is faster
        q_runs = q.to(wide).split([count * asking for count, asking, _ in runs])
        kv_runs = (x.to(wide).split([count * length for count, _, length in runs]) for x in (k, v))
        outputs = []
        for (count, asking, length), *qkv in zip(runs, q_runs, *kv_runs, strict=True):
            a, b, c = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in qkv)  # [count, heads, tokens, head_dim]
            mask = None if asking == length else q.new_ones(asking, length, dtype=torch.bool).tril(length - asking)
            output = F.scaled_dot_product_attention(a, b, c, mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).to(q.dtype)

    def flash(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.dtype == torch.float32:  # which flash attention does not take
            return run_by_run(layer, q, k, v)
        return flash_attention()(q, k, v, *bounds, max(queries), max(lengths))  # it aligns the last query and key

    return run_by_run if device.type == "cpu" else flash


def paged_attention(
    heads: int, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor
) -> Callable[[int, Tensor], Tensor]:
    """(layer, q) -> output, where each sequence's one query attends to the first `lengths` tokens in its pages.

    keys, values: [layers, pages, kv_heads, page_size, head_dim]. table: [batch, width], each sequence's pages.
    q and the output: [batch, heads, head_dim].
    """
    if ops.use_triton(keys):
        from ops import triton_attention

        return lambda layer, q: triton_attention.paged_attention(q, keys[layer], values[layer], table, lengths)

    # Gathering the pages would copy the whole cache at every step. Both products are weighted sums of a page's
    # rows, which embedding_bag reads in place. A tile is the part of one page that one query head reads.
    _, _, kv_heads, page, head_dim = keys.shape
    width, kv_head = table.shape[1], torch.arange(heads) // (heads // kv_heads)
    visible = torch.arange(width * page) < lengths.repeat_interleave(heads)[:, None]  # [batch * heads, tokens]
    in_use = visible[:, ::page]
    slots = in_use.flatten().nonzero()[:, 0]  # where each tile lies among all of a head's scores
    mask = torch.where(visible.view(-1, page)[slots], 0.0, -math.inf)
    padded = torch.full(visible.shape, -math.inf)
    tiles = (table[:, None, :] * kv_heads + kv_head[:, None]).flatten()[slots].int()[:, None]
    key_rows, value_rows = ((tiles * size + torch.arange(size).int()).flatten() for size in (head_dim, page))
    bags = head_dim * torch.arange(len(slots)).int()
    queries, starts = slots // width, page * (in_use.sum(1).cumsum(0) - in_use.sum(1)).int()
    keys, values = keys.mT.flatten(1, 3), values.flatten(1, 3)

    def in_place(layer: int, q: Tensor) -> Tensor:
        scaled = (q.flatten(0, 1).to(keys.dtype) * head_dim**-0.5).index_select(0, queries)
        scores = torch.embedding_bag(keys[layer], key_rows, bags, per_sample_weights=scaled.flatten())[0]
        padded.view(-1, page).index_copy_(0, slots, scores + mask)  # [tiles, page]
        weights = padded.softmax(1).to(q.dtype).view(-1, page).index_select(0, slots).flatten()
        return torch.embedding_bag(values[layer], value_rows, starts, per_sample_weights=weights)[0].view(q.shape)

    return in_place
