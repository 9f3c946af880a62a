"""Causal attention over packed sequences (training, prefill) and over a paged cache (decoding)."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

import ops


def packed_attention(lengths: list[int], device: torch.device) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
    """The model's `attend` for sequences of these lengths laid end to end, each blind to the others."""
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    longest = max(lengths)

    def one_by_one(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, dim=2) for x in (q, k, v)), strict=True)
        outputs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in sequences]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    def flash(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Torch versions disagree on how varlen_attn takes grouped KV heads, but all take repeated ones.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))  # this window is causal
        assert isinstance(output, Tensor)
        return output

    return flash if device.type == "cuda" else one_by_one


def paged_attention(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """One query a sequence attends to the first `lengths` tokens in that sequence's pages.

    q: [batch, heads, head_dim]. keys, values: [pages, page_size, kv_heads, head_dim].
    table: [batch, width], each sequence's pages in order.
    """
    if ops.use_triton(q):
        from ops import triton_attention

        return triton_attention.paged_attention(q, keys, values, table, lengths)

    batch, _, head_dim = q.shape
    kv_heads = keys.shape[2]
    k, v = (
        x.index_select(0, table.flatten()).view(batch, -1, kv_heads, head_dim).transpose(1, 2) for x in (keys, values)
    )
    visible = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    grouped = q.view(batch, kv_heads, -1, head_dim)  # the heads that share a KV head act as its queries
    return F.scaled_dot_product_attention(grouped, k, v, attn_mask=visible).reshape(q.shape)
