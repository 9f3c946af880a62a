"""A preference pair, and what pairs say about thinking: the figures that a run logs of them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ops.packing import Example
from text.prompts import Sample
from text.rows import Row
from training.batches import MicroBatch, Terms
from training.metrics import mean


@dataclass(frozen=True)
class Pair:
    chosen: Sample
    rejected: Sample
    label: float  # the probability that chosen is the better one

    @property
    def mixed(self) -> bool:
        return self.chosen.thinks != self.rejected.thinks

    @property
    def think_win(self) -> float:
        """Of a mixed pair: 1 if thinking won, 1/2 for a tie and 0 if it lost."""
        return self.label if self.chosen.thinks else 1 - self.label

    @property
    def examples(self) -> list[Example]:
        return [self.chosen.example, self.rejected.example]


def thinking_wins(mixed: list[Pair]) -> Row:
    """How often thinking wins, and the alpha at which that is just enough."""
    wins = mean(pair.think_win for pair in mixed)
    break_even = math.log(wins / (1 - wins)) if wins and wins < 1 else None  # JSON has no infinity
    return {"think_win_share": wins, "break_even_alpha": break_even}


def pair_metrics(pairs: list[Pair]) -> Row:
    counts = {"pairs": len(pairs), "mixed_share": mean(pair.mixed for pair in pairs)}
    return counts | thinking_wins([pair for pair in pairs if pair.mixed])


def mark_pairs_in_rows(pairs: list[Pair]) -> None:
    """So that the round's samples file shows what was trained on."""
    for pair in pairs:
        pair.chosen.row["pair"] = "chosen" if pair.label == 1 else "tied"
        pair.rejected.row["pair"] = "rejected" if pair.label == 1 else "tied"


def examples_of(pairs: list[Pair]) -> list[Example]:
    return [half for pair in pairs for half in pair.examples]


def token_masks(pairs: list[Pair], place: int, device: torch.device) -> Tensor:
    """[2, tokens]: which reply tokens are not a switch, and which lie in a mixed pair that has both switches."""
    lengths = np.array([[example.reply_length for example in pair.examples] for pair in pairs])
    places = np.concatenate([np.arange(length) for length in lengths.flat])
    mixed = np.array([pair.mixed for pair in pairs]) & (lengths.min(1) > place)
    return torch.tensor(np.stack([places != place, mixed.repeat(lengths.sum(1))])).to(device)


@torch.no_grad()
def diagnostics(log_ratios: Tensor, batch: MicroBatch[Pair], pairs: list[Pair], place: int, beta: float) -> Terms:
    """This micro-batch's share of the means that show how the update's pairs have moved from the reference."""
    lengths = [example.reply_length for example in examples_of(batch.items)]
    body = log_ratios * token_masks(batch.items, place, log_ratios.device)[0]
    tokens = torch.stack([log_ratios - body, body, (-body).expm1() + body])  # the last is Schulman's estimate of the KL
    on_switch, on_body, kl = torch.stack([reply.sum(1) for reply in tokens.split(lengths, 1)], 1).unflatten(1, (-1, 2))
    chosen, rejected = (on_switch + on_body).sum(0) * batch.weight / len(pairs)
    terms = {"kl": kl.sum() * batch.weight / (2 * len(pairs)), "chosen_log_ratio": chosen}
    terms["rejected_log_ratio"] = rejected
    if decided := sum(pair.label == 1 for pair in pairs):  # is the chosen reply the one that has gained more?
        shares = log_ratios.new_tensor([batch.weight * (pair.label == 1) / decided for pair in batch.items])
        terms["ranked_rightly"] = shares @ (1 - (on_switch + on_body).diff().sign()[:, 0]) / 2
    if mixed := sum(pair.mixed for pair in pairs):
        shares = log_ratios.new_tensor([beta * batch.weight * pair.mixed / mixed for pair in batch.items])
        terms["switch_margin"] = shares @ on_switch.diff().abs()[:, 0]
        terms["body_margin"] = shares @ on_body.diff().abs()[:, 0]
    return terms
