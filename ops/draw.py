"""Logits to tokens. The random numbers are given, so a reply does not depend on its batch, and the host never waits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256  # tokens of the vocabulary


def locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry at this share of the way through the total, and the share of the way through it."""
    cumulative = masses.cumsum(1)
    target = shares * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, target).clamp_(max=masses.shape[1] - 1)
    return index, (1 - (cumulative.gather(1, index) - target) / masses.gather(1, index)).clamp_(1e-7, 1)


def candidates(masses: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Each row's masses in falling order, and their ids, as far as they could lie in the nucleus.

    The tokens under (1 - top_p) / vocabulary hold less than 1 - top_p between them, so a CPU sorts only the others.
    A GPU sorts them all, since a CUDA graph needs shapes that do not depend on the values.
    """
    if not masses.is_cpu:
        return masses.sort(descending=True, stable=True)
    rows, ids = (masses >= (1 - top_p) / masses.shape[1]).nonzero().T.contiguous()
    places = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
    shape = len(masses), int(places.max()) + 1
    kept = masses.new_zeros(shape).index_put_((rows, places), masses[rows, ids])
    kept, order = kept.sort(descending=True, stable=True)
    return kept, ids.new_zeros(shape).index_put_((rows, places), ids).gather(1, order)


def draw(logits: Tensor, uniforms: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """One token a row, found where a number in (0, 1] falls in the cumulative distribution. It may spoil `logits`."""
    if temperature < 1e-6:
        return logits.argmax(1)
    shares, top_k = uniforms[:, None], top_k if top_k < logits.shape[1] else 0
    if top_k or top_p < 1:
        if top_k:
            logits, ids = logits.topk(top_k)
        masses = (logits.float() / temperature).softmax(1)
        if not top_k:
            masses, ids = candidates(masses, top_p)
        masses *= masses.cumsum(1) - masses < top_p
        return ids.gather(1, locate(masses, shares)[0])[:, 0]

    # A running sum over the whole vocabulary is slow, so find the block first, and then the token in it.
    spare = -logits.shape[1] % BLOCK
    scaled = (F.pad(logits, (0, spare), value=-math.inf) if spare else logits).float()
    scaled.sub_(scaled.amax(1, keepdim=True)).mul_(math.log2(math.e) / temperature)
    masses = scaled.exp2_().unflatten(1, (-1, BLOCK))  # [batch, blocks, BLOCK]
    block, shares = locate(masses.sum(2), shares)
    inside, _ = locate(masses.take_along_dim(block[:, :, None], dim=1)[:, 0], shares)
    return (block * BLOCK + inside)[:, 0]


def exact_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """In fp32, since bf16 logits are too coarse to rank prompts by."""
    return torch.cat([hidden.float() @ part.float().T for part in head.split(8192)], dim=1)


def log_odds_against(logits: Tensor, token: int, rival: int | None = None) -> Tensor:
    """The log-odds of the rival token, or else of all the others together, against this one."""
    if rival is not None:
        return logits[:, rival] - logits[:, token]
    others = torch.cat([logits[:, :token], logits[:, token + 1 :]], dim=1)
    return others.logsumexp(1) - logits[:, token]
