"""An update's examples: how they are split between passes and ranks, their log-probs, and the sums to log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from model import LoadHook
from ops.packing import Example, joined, lay_out, pack
from runtime import ranks
from runtime.device import device

T = TypeVar("T")
Terms = dict[str, Tensor]  # one micro-batch's share of the loss, and of whatever else is logged


@dataclass(frozen=True)
class MicroBatch(Generic[T]):
    items: list[T]
    weight: float  # 0 for a filler, which only keeps this rank in step with the others


def micro_batches(items: Sequence[T], lengths: Sequence[int], budget: int) -> list[MicroBatch[T]]:
    """This rank's share of one update. All ranks get equally many, as each forward pass is a collective."""
    filler = MicroBatch([items[lengths.index(min(lengths))]], 0.0)
    bins = pack(lengths, budget, ranks.size())[ranks.rank() :: ranks.size()]
    return [MicroBatch([items[index] for index in indices], 1.0) if indices else filler for indices in bins]


def reply_logprobs(
    model: Callable[..., Tensor], examples: list[Example], record: LoadHook | None = None, temperature: float = 1
) -> Tensor:
    """The log-prob of every reply token of the examples, end to end, from one packed forward pass.

    To `record` the load on experts, every token runs.
    """
    layout = lay_out(examples, device(), every_token=record is not None)
    targets = joined([example.ids[example.scored] for example in examples], device())
    return model(layout.tokens, layout.positions, layout.attend, layout.scored, targets, record, temperature)


def detached(terms: Terms) -> Terms:
    return {name: value.detach() for name, value in terms.items()}


def totals(shares: list[Terms]) -> dict[str, float]:
    """Each term's sum over micro-batches and ranks."""
    mine = {name: torch.stack([terms[name] for terms in shares]).sum().item() for name in shares[0]}
    everyone = ranks.everywhere(lambda: mine)
    return {name: sum(sums[name] for sums in everyone) for name in mine}
