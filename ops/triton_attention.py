"""Decode attention that reads the paged cache in place. Its speed is the speed of a rollout.

A program serves all the query heads of one KV head, so each key and value is read once. One long
sequence would keep the whole batch waiting, and a small batch would leave most of the chip idle,
so sequences are split into parts by their length, and the parts are merged by log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64  # tokens a step
LAUNCH = {"num_warps": 4, "num_stages": 5}  # with fewer stages, loads do not overlap the products
FP32 = {"BLOCK": 32, "num_stages": 2}  # to fit a 24 GB card's shared memory, and an A100's registers
PROGRAMS = 1024  # several for each of an H100's 132 multiprocessors
MAX_PARTS = 16
SPAN = 2048  # tokens in a part, where the batch alone fills the chip


@triton.jit(do_not_specialize=["table_stride", "least_parts"])
def decode_kernel(
    q, keys, values, table, lengths, part_output, part_lse, table_stride, least_parts, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    PADDED_GROUP: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    kv_head, part, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(1)
    length = tl.load(lengths + sequence).to(tl.int32)
    used = tl.minimum(tl.maximum(tl.cdiv(length, SPAN), least_parts), parts)
    span = tl.cdiv(length, used * BLOCK) * BLOCK
    end = tl.minimum(length, (part + 1) * span)

    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads = (sequence * KV_HEADS + kv_head) * GROUP + members  # rows of q, as [batch * heads, head_dim]
    real = (members < GROUP)[:, None] & (dims < HEAD_DIM)[None, :]
    slots = heads * parts + part
    if part * span >= length:
        tl.store(part_lse + slots, -float("inf"), mask=members < GROUP)
        return
    query = tl.load(q + heads[:, None] * HEAD_DIM + dims[None, :], mask=real, other=0.0)

    top = tl.full((PADDED_GROUP,), -float("inf"), tl.float32)
    total = tl.zeros((PADDED_GROUP,), tl.float32)
    output = tl.zeros((PADDED_GROUP, PADDED_DIM), tl.float32)
    for start in range(part * span, end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        visible = positions < end
        pages = tl.load(table + sequence * table_stride + positions // PAGE, mask=visible, other=0)  # int64
        offsets = ((pages * KV_HEADS + kv_head) * PAGE + positions % PAGE)[:, None] * HEAD_DIM + dims[None, :]
        mask = visible[:, None] & (dims < HEAD_DIM)[None, :]
        k = tl.load(keys + offsets, mask=mask, other=0.0).to(query.dtype)  # the cache may be FP8
        v = tl.load(values + offsets, mask=mask, other=0.0).to(query.dtype)

        scores = tl.where(visible[None, :], tl.dot(query, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        output = output * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = new_top

    tl.store(part_output + slots[:, None] * HEAD_DIM + dims[None, :], output / total[:, None], mask=real)
    tl.store(part_lse + slots, top + tl.log(total), mask=members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def merge_kernel(
    part_output, part_lse, output, parts, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, MAX_PARTS: tl.constexpr
):
    head, part, dims = tl.program_id(0), tl.arange(0, MAX_PARTS), tl.arange(0, PADDED_DIM)
    slots = head * parts + part
    lse = tl.load(part_lse + slots, mask=part < parts, other=-float("inf"))
    real = (lse > -float("inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    outputs = tl.load(part_output + slots[:, None] * HEAD_DIM + dims[None, :], mask=real, other=0.0)
    weights = tl.exp(lse - tl.max(lse))
    merged = tl.sum(weights[:, None] * outputs, 0) / tl.sum(weights)
    tl.store(output + head * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)


def constants(heads: int, kv_heads: int, head_dim: int, page: int) -> dict[str, int]:
    group = heads // kv_heads
    padded_group, padded_dim = (max(16, triton.next_power_of_2(size)) for size in (group, head_dim))  # as tl.dot needs
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD_DIM": head_dim, "PAGE": page}
    return sizes | {"PADDED_GROUP": padded_group, "PADDED_DIM": padded_dim, "BLOCK": BLOCK, "SPAN": SPAN}


def paged_attention(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    (batch, heads, head_dim), (_, kv_heads, page, _) = q.shape, keys.shape
    least_parts = triton.cdiv(PROGRAMS, batch * kv_heads)
    # The grid follows from shapes alone, so that a CUDA graph can hold it.
    parts = min(max(least_parts, triton.cdiv(table.shape[1] * page, SPAN)), MAX_PARTS)
    part_output = q.new_empty(batch, heads, parts, head_dim, dtype=torch.float32)
    part_lse = q.new_empty(batch, heads, parts, dtype=torch.float32)
    output, sizes = q.new_empty(q.shape), constants(heads, kv_heads, head_dim, page)
    decode_kernel[kv_heads, parts, batch](
        q.contiguous(), keys, values, table, lengths, part_output, part_lse, table.stride(0), least_parts,
        head_dim**-0.5, **sizes | LAUNCH | (FP32 if q.dtype == torch.float32 else {}),
    )  # fmt: skip
    merge = merge_kernel[batch * heads,]
    merge(part_output, part_lse, output, parts, head_dim, sizes["PADDED_DIM"], MAX_PARTS, num_warps=1)
    return output
