"""The two kernels behind ops/logprobs.py. Each program makes one tile of logits, in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64}  # 128 x 256 would spill registers on an H100
LAUNCH = {"num_warps": 8, "num_stages": 3}
FP32 = {"DEPTH": 16, "num_stages": 2}  # to fit a 24 GB card's shared memory, and an A100's registers
GROUP = 32  # column tiles that run together, so that their weights stay in the L2 cache


@triton.jit
def logits_tile(hidden, weight, rows, columns, tokens, vocabulary, width, DEPTH: tl.constexpr):
    # Rows and columns past the end wrap around, which is cheaper than masking. Callers ignore them.
    depth = tl.arange(0, DEPTH)
    hidden += (rows % tokens)[:, None] * width + depth[None, :]
    weight += (columns % vocabulary)[None, :] * width + depth[:, None]
    logits = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, width, DEPTH):
        h = tl.load(hidden + start, mask=depth[None, :] < width - start, other=0.0)
        w = tl.load(weight + start, mask=depth[:, None] < width - start, other=0.0)
        logits = tl.dot(h, w, logits, input_precision="ieee")  # which matters only in fp32
    return logits


@triton.jit(do_not_specialize=["tokens"])
def forward_kernel(
    hidden, weight, targets, target_logit, tile_lse, tokens, vocabulary, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    if tile * COLUMNS >= vocabulary:
        return
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    logits = logits_tile(hidden, weight, rows, columns, tokens, vocabulary, width, DEPTH)

    target = tl.load(targets + rows, mask=rows < tokens, other=-1) - tile * COLUMNS
    picked = tl.sum(tl.where(tl.arange(0, COLUMNS)[None, :] == target.to(tl.int32)[:, None], logits, 0.0), 1)
    tl.store(target_logit + rows, picked, mask=(target >= 0) & (target < COLUMNS))

    logits = tl.where(columns[None, :] < vocabulary, logits, -float("inf"))
    top = tl.max(logits, 1)
    lse = top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1))
    tl.store(tile_lse + tile * tokens + rows, lse, mask=rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def backward_kernel(
    hidden, weight, targets, lse, grad, grad_logits, tokens, vocabulary, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    logits = logits_tile(hidden, weight, rows, columns, tokens, vocabulary, width, DEPTH)

    probs = tl.exp(logits - tl.load(lse + rows % tokens)[:, None])
    one_hot = columns[None, :] == tl.load(targets + rows % tokens).to(tl.int32)[:, None]
    result = tl.load(grad + rows % tokens)[:, None] * (one_hot.to(tl.float32) - probs)
    inside = (rows < tokens)[:, None] & (columns < vocabulary)[None, :]
    tl.store(grad_logits + rows[:, None] * vocabulary + columns[None, :], result, mask=inside)


def options(hidden: Tensor) -> dict[str, int]:
    return TILE | LAUNCH | (FP32 if hidden.dtype == torch.float32 else {})


def logit_and_lse(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, width), vocabulary = hidden.shape, len(weight)
    tiles = triton.cdiv(vocabulary, TILE["COLUMNS"])
    target_logit = hidden.new_empty(tokens, dtype=torch.float32)
    tile_lse = hidden.new_empty(tiles, tokens, dtype=torch.float32)
    grid = (min(tiles, GROUP), triton.cdiv(tokens, TILE["ROWS"]), triton.cdiv(tiles, GROUP))
    forward_kernel[grid](hidden, weight, targets, target_logit, tile_lse, tokens, vocabulary, width, **options(hidden))
    return target_logit, tile_lse.logsumexp(0)


def logit_gradients(hidden: Tensor, part: Tensor, targets: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    (tokens, width), vocabulary = hidden.shape, len(part)
    grad_logits = hidden.new_empty(tokens, vocabulary)
    grid = (triton.cdiv(vocabulary, TILE["COLUMNS"]), triton.cdiv(tokens, TILE["ROWS"]))
    backward_kernel[grid](hidden, part, targets, lse, grad, grad_logits, tokens, vocabulary, width, **options(hidden))
    return grad_logits
