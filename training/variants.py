"""What we add to the paper's DPO-tr. With none of these flags, on a model from sft.py, each method does nothing.

balanced sampling   forces half of the replies into each mode, so that neither starves
even odds           stand in for the reference's switch, where that model all but always thinks
the anchor          keeps a mixed pair to its switch, and charges for any other drift
a think rate        is aimed at by setting alpha anew each round
other prices        a row's own alpha, and a charge for each thousand tokens of thought
"""

import math
import random
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.log import require, say
from sample import log_odds
from text.prompts import Sample, sigmoid
from training.pairs import Pair, examples_of, token_masks
from training.rounds import Rounds


@dataclass(frozen=True, kw_only=True)
class VariantFlags:
    think_rate: float | None = None
    """Aim to think on this share of the prompts: each round then sets its own alpha, in place of --alpha."""
    alpha_per_1k: float = 0.0
    """A further price for each thousand tokens of thought."""
    anchor: float | None = None
    """Above 0, a mixed pair trains its switch alone, and this weighs a penalty on any other drift.
    Default: 0, which is the paper's loss, or 0.03 where sampling is balanced."""
    dry_run: bool = False
    """Sample and score one round, say which way each domain would move, and write nothing."""

    def check_variants(self) -> None:
        require(math.isfinite(self.alpha_per_1k), "--alpha-per-1k must be a finite number")
        require(0 <= (self.anchor or 0) < math.inf, "--anchor must be 0 or a positive number")
        require(self.think_rate is None or 0 < self.think_rate < 1, "--think-rate must lie between 0 and 1")


@dataclass(frozen=True)
class Variants:
    config: Any  # dpo_tr.py's
    switch_place: int = 0  # the number of a reply's tokens that come before its switch
    priced: bool = True  # if not, this is plain online DPO, with no choice of mode to learn
    balanced: bool = False
    even_odds: bool = False
    anchor: float = 0

    def alpha_of(self, reply: Sample, alpha: float) -> float:
        """What this reply pays if it thinks."""
        alpha = alpha if reply.row.get("alpha") is None else reply.row["alpha"]
        return alpha + self.config.alpha_per_1k * reply.row["thought_tokens"] / 1000

    def reference(self, logprobs: Tensor, pairs: list[Pair]) -> Tensor:
        return with_even_odds(logprobs, pairs, self.switch_place) if self.even_odds else logprobs

    def anchored(self, policy: Tensor, reference: Tensor, pairs: list[Pair]) -> tuple[Tensor, Tensor | float]:
        """Each token's log-ratio as the loss is to see it, and a penalty to add to the pairs' summed loss.

            penalty = anchor / 2 * (sum over body tokens of r^2  +  r_either^2)

        A reply's body is all of it but the switch token, and r is a token's log policy - log reference. In a mixed
        pair the loss sees the two switch tokens alone, and r_either is r for their summed probability. Otherwise such
        a pair can widen its margin by making a right thought less likely, and both switch tokens can lose to a third.
        """
        if not self.anchor:
            return policy - reference, 0.0
        switches = switch_rows(pairs, self.switch_place, policy.device)  # [mixed pairs, 2]
        is_body, in_mixed_pair = token_masks(pairs, self.switch_place, policy.device)
        r = policy - reference
        r_either = policy[switches].logsumexp(1) - reference[switches].logsumexp(1)
        drift = r.where(is_body, 0).square().sum() + r_either.square().sum()
        return r.where(~(is_body & in_mixed_pair), 0), self.anchor / 2 * drift

    def alpha(self, groups: list[list[Sample]], pairs: list[Pair]) -> float:
        """It follows from the round's replies alone, so a resumed round gets the same."""
        if self.config.think_rate is None:
            return self.config.alpha
        return alpha_towards(self.config.think_rate, list(chain(*groups)), pairs, self.config.temperature)

    def steer(self, round: int, groups: list[list[Sample]], pairs: list[Pair], optimizer: torch.optim.AdamW) -> float:
        """This round's alpha. To settle on a think rate, the steps also shrink, and lose their momentum."""
        config, settings = self.config, optimizer.param_groups[0]
        if config.think_rate:
            settings["lr"] = config.lr * min(1, 2 * (config.rounds + 1 - round) / config.rounds)
            settings["betas"] = 0.0, settings["betas"][1]
        return self.alpha(groups, pairs)


def always_thinks(rounds: Rounds) -> bool:
    """Does the model all but never sample a direct reply, as a stock hybrid does?"""
    if not rounds.chat.switch or rounds.chat.switch.form == "bare":
        return False
    some, config = random.Random(0).sample(rounds.prompts, min(len(rounds.prompts), 256)), rounds.config
    return fmean(sigmoid(z / config.temperature) for z in log_odds(rounds.sampler, some, config)) > 0.98


def suited_to(rounds: Rounds, config: Any) -> Variants:
    """A published hybrid such as Qwen3 all but always thinks. It would give no mixed pairs, and alpha, which moves the
    odds from the reference's, could not matter. So it gets balanced sampling and even odds.
    """
    own_prices = any(prompt.row.get("alpha") for prompt in rounds.prompts)
    priced = bool(config.alpha or config.think_rate or config.alpha_per_1k or own_prices)
    require(rounds.chat.switch or not priced, "this model has no switch to train: run sft.py, or give --alpha 0")
    even_odds = (priced or config.balanced) and always_thinks(rounds)
    if even_odds and not config.balanced:
        require(config.k % 2 == 0, "this model always thinks, so both modes are forced: give an even --k")
        say("This model always thinks, so half of its replies are forced into each mode, as with --balanced.")
    balanced = config.balanced or even_odds
    # Forced tokens are never sampled, so without an anchor their loss would go unnoticed.
    anchor = 0.03 * balanced if config.anchor is None else config.anchor
    loss = f"anchored, with weight {anchor:g}" if anchor else "the paper's"
    odds = ", with even odds at the reference's switch" if even_odds else ""
    say(f"Loss: {loss}{odds}. Sampling: {'balanced' if balanced else 'free'}.")
    return Variants(config, rounds.chat.switch_position, priced, balanced, even_odds, anchor)


def folder_name(config: Any, script: str) -> str:
    """A copy of dpo_tr.py gets folders under its own name."""
    name = "sgt" if Path(script).stem == "dpo_tr" else Path(script).stem
    by_length = f"+{config.alpha_per_1k:g}per1k" if config.alpha_per_1k else ""
    aim = f"rate{config.think_rate:g}" if config.think_rate else f"alpha{config.alpha:g}"
    return f"{name}-{aim}{by_length}{'-balanced' if config.balanced else ''}"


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


def switch_rows(pairs: list[Pair], place: int, device: torch.device) -> Tensor:
    """[mixed pairs, 2]: where their switch tokens lie among all the reply tokens."""
    lengths = np.array([example.reply_length for example in examples_of(pairs)]).reshape(-1, 2)
    mixed = np.array([pair.mixed for pair in pairs]) & (lengths.min(1) > place)
    return torch.tensor((lengths.cumsum().reshape(-1, 2) - lengths + place)[mixed]).to(device)
