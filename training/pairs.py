"""A preference pair, and what pairs say about thinking: their metrics, and a dry run's forecast."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ops.packing import Example
from runtime.log import describe, say
from text.prompts import Sample, sigmoid
from text.rows import Row, domain, grouped
from training.batches import MicroBatch, Terms
from training.metrics import mean, rates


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


def alpha_towards(target: float, replies: list[Sample], pairs: list[Pair], temperature: float) -> float:
    """The alpha at which the think rate would stay as it is, plus a push towards the target.

    An undecided model moves fast and overshoots, so it is pushed gently. One that has made up its mind is pushed hard.
    The two constants were chosen on training curves: 0.03 bounds the push, and 8 scales it.
    """
    wins = [pair.think_win for pair in pairs if pair.mixed]
    break_even = math.log((1 + sum(wins)) / (1 + len(wins) - sum(wins)))  # a win and a loss more keep it finite
    odds = [reply.row["think_logit"] for reply in replies if reply.row["think_logit"] is not None]
    thinks = [sigmoid(z / temperature) for z in odds] or [target]  # known even where the mode was forced
    undecided = fmean(p * (1 - p) for p in thinks) + 0.03
    return break_even + (fmean(thinks) - target) / (8 * undecided**2)


def pair_metrics(pairs: list[Pair]) -> Row:
    counts = {"pairs": len(pairs), "mixed_share": mean(pair.mixed for pair in pairs)}
    return counts | thinking_wins([pair for pair in pairs if pair.mixed]) | {"switch_margin": None, "body_margin": None}


def with_even_odds(logprobs: Tensor, pairs: list[Pair], place: int) -> Tensor:
    """The reference's log-probs, end to end, as if it were as likely to think as not. AdaptThink does the same.

    A mixed pair's direct reply shows the odds to take away. In any other pair they cancel.
    """
    logprobs = logprobs.clone()
    replies = logprobs.split([example.reply_length for example in examples_of(pairs)])
    for pair, *halves in zip(pairs, replies[::2], replies[1::2], strict=True):
        think, direct = halves if pair.chosen.thinks else halves[::-1]
        if pair.mixed and min(len(think), len(direct)) > place:
            think[place] -= (-2 * direct[place].expm1()).clamp(min=1e-6).log()  # which is log(2 * P(think))
            direct[place].fill_(math.log(0.5))
    return logprobs


def mark_pairs_in_rows(pairs: list[Pair]) -> None:
    """So that the round's samples file shows what was trained on."""
    for pair in pairs:
        pair.chosen.row["pair"] = "chosen" if pair.label == 1 else "tied"
        pair.rejected.row["pair"] = "rejected" if pair.label == 1 else "tied"


def examples_of(pairs: list[Pair]) -> list[Example]:
    return [half for pair in pairs for half in pair.examples]


def switch_rows(pairs: list[Pair], place: int, device: torch.device) -> Tensor:
    """[mixed pairs, 2]: where their switch tokens lie among all the reply tokens."""
    lengths = np.array([example.reply_length for example in examples_of(pairs)]).reshape(-1, 2)
    mixed = np.array([pair.mixed for pair in pairs]) & (lengths.min(1) > place)
    return torch.tensor((lengths.cumsum().reshape(-1, 2) - lengths + place)[mixed]).to(device)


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
    if mixed := sum(pair.mixed for pair in pairs):
        shares = log_ratios.new_tensor([beta * batch.weight * pair.mixed / mixed for pair in batch.items])
        terms["switch_margin"] = shares @ on_switch.diff().abs()[:, 0]
        terms["body_margin"] = shares @ on_body.diff().abs()[:, 0]
    return terms


def forecast(replies: list[Sample], pairs: list[Pair], price: Callable[[Sample], float]) -> None:
    """Say which way each domain will move: towards thinking if it wins more than sigmoid(price) of its mixed pairs."""
    mixed = [pair for pair in pairs if pair.mixed]
    parts = grouped(mixed, lambda pair: domain(pair.chosen.row).casefold())
    names = {domain(reply.row).casefold(): domain(reply.row) for reply in replies}
    for name, part in [*((names[key], parts.get(key, [])) for key in sorted(names)), ("all", mixed)]:
        if not part:
            say(f"{name}: no mixed pairs, so no forecast. A mode was never sampled, or the replies were malformed")
            continue
        wins = thinking_wins(part)
        needed = fmean(sigmoid(price(pair.chosen) + price(pair.rejected)) for pair in part)
        lead = wins["think_win_share"] - needed
        verdict = "thinks more" if lead > 0 else "thinks less" if lead < 0 else "stays"
        if abs(lead) < 2 * math.sqrt(needed * (1 - needed) / len(part)):
            verdict += " (within noise)"
        if wins["break_even_alpha"] is None:
            wins["break_even_alpha"] = math.copysign(math.inf, wins["think_win_share"] - 0.5)
        say(f"{name}: {describe({'mixed_pairs': len(part), **wins, 'share_needed': needed})}  -> {verdict}")
    say(f"Malformed and cut-off replies rank last: {describe(rates(replies))}")
