"""Stage 2, online DPO with a thinking regularizer: teach a hybrid model when thinking pays.

    torchrun --nproc-per-node 8 dpo_tr.py --model runs/NAME/sft --data prompts.jsonl --alpha 1.3

Each round samples k replies a prompt, scores their answers, pairs each prompt's best with its
worst, and trains on the pairs. Alpha is the price of a thought: a prompt moves towards thinking
only if thinking wins more than sigmoid(alpha) of its mixed pairs, those with a reply in each mode.
A tie counts a half. The method is from the paper "Self-Guided Thinking" (SGT).

The switch is the token of a reply that decides its mode. Free sampling leaves that to the model,
and balanced sampling forces half of the replies into each mode. The loss is the paper's,
`dpo_tr_loss`, or else our `anchored_loss`, which balanced sampling turns on. A run prints which.
training/settings.py has the other flags, such as k and the number of rounds.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from model import LanguageModel
from runtime import flags, ranks
from runtime.log import require, say
from text.prompts import Sample
from text.replies import tied
from training import sharding
from training.batches import Terms, detached, micro_batches, reply_logprobs, totals
from training.pairs import (
    Pair,
    alpha_towards,
    diagnostics,
    examples_of,
    forecast,
    mark_pairs_in_rows,
    pair_metrics,
    switch_rows,
    token_masks,
    with_even_odds,
)
from training.rounds import Rounds
from training.settings import Online
from training.sharding import backward, step


@dataclass(frozen=True, kw_only=True)
class Config(Online):
    """Online DPO-tr. The defaults are the paper's, where it gives them."""

    alpha: float = 1.3
    """The price of thinking. 0 makes it free. An `alpha` in a prompt's row overrides it."""
    think_rate: float | None = None
    """Aim to think on this share of the prompts: each round then sets its own alpha, in place of --alpha."""
    alpha_per_1k: float = 0.0
    """A further price for each thousand tokens of thought."""
    beta: float = 0.1
    """How tightly the policy is held to the reference, which is the starting model."""
    anchor: float | None = None
    """Above 0, a mixed pair trains its switch alone, and this weighs a penalty on any other drift.
    Default: 0, which is the paper's loss, or 0.03 where sampling is balanced."""
    pairs_per_update: int = 128
    """Over all ranks."""
    dry_run: bool = False
    """Sample and score one round, say which way each domain would move, and write nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        flags.require_positive(self, "beta", "pairs_per_update")
        require(math.isfinite(self.alpha + self.alpha_per_1k), "--alpha and --alpha-per-1k must be finite numbers")
        require(0 <= (self.anchor or 0) < math.inf, "--anchor must be 0 or a positive number")
        require(self.think_rate is None or 0 < self.think_rate < 1, "--think-rate must lie between 0 and 1")


def dpo_tr_loss(scores: Tensor, lengths: Tensor, label: Tensor) -> Tensor:
    """Each pair's loss.

    scores: [pairs, 2], chosen and rejected. A score is beta * (log policy - log reference) + price.
    lengths: [pairs, 2], in tokens, for a loss that wants them. label: [pairs], 1, or 1/2 for a tie.

    The price looks like a bonus, but a thinking winner starts ahead, so it is pushed less.
    """
    h = scores[:, 0] - scores[:, 1]
    return -label * F.logsigmoid(h) - (1 - label) * F.logsigmoid(-h)


def price(reply: Sample, config: Config) -> float:
    """The paper's alpha * think(y). A row's own alpha and a charge by length are ours."""
    alpha = config.alpha if reply.row.get("alpha") is None else reply.row["alpha"]
    return alpha + config.alpha_per_1k * reply.row["thought_tokens"] / 1000 if reply.thinks else 0.0


def choose_pair(group: list[Sample], rng: random.Random) -> Pair | None:
    """One prompt's best reply against its worst, or None if the group teaches nothing. A malformed reply is worst."""
    group = rng.sample(group, len(group))  # so that ties fall at random, not by sample order
    merits = tied([-math.inf if reply.row["format_error"] else reply.row["reward"] for reply in group])
    best, worst = group[merits.index(max(merits))], group[merits.index(min(merits))]
    if max(merits) > min(merits):
        return Pair(best, worst, 1.0)
    # All tie. If both modes are there, thinking bought nothing, and only such pairs let alpha charge for that.
    other = next((reply for reply in group if reply.thinks != best.thinks), None)
    return Pair(best, other, 0.5) if other and max(merits) > -math.inf else None


def choose_pairs(groups: list[list[Sample]], round: int, config: Config) -> list[Pair]:
    rng = random.Random(f"{config.seed} pairs {round}")
    return [pair for group in groups if (pair := choose_pair(group, rng))]


def with_alpha(config: Config, groups: list[list[Sample]], pairs: list[Pair]) -> Config:
    """The settings for one round's pairs. They follow from its replies alone, so a resumed round gets the same."""
    if config.think_rate is None:
        return config
    return replace(config, alpha=alpha_towards(config.think_rate, list(chain(*groups)), pairs, config.temperature))


def pair_losses(log_ratios: Tensor, pairs: list[Pair], config: Config) -> Tensor:
    """log_ratios: [tokens], log policy - log reference, with replies end to end: chosen, rejected, chosen..."""
    lengths = torch.tensor([[half.reply_length for half in pair.examples] for pair in pairs]).to(log_ratios.device)
    prices = log_ratios.new_tensor([[price(pair.chosen, config), price(pair.rejected, config)] for pair in pairs])
    label = log_ratios.new_tensor([pair.label for pair in pairs])
    sums = torch.segment_reduce(log_ratios, "sum", lengths=lengths.flatten(), unsafe=True)  # a check would sync a GPU
    return dpo_tr_loss(config.beta * sums.view_as(prices) + prices, lengths, label)


def anchored_loss(policy: Tensor, reference: Tensor, pairs: list[Pair], switch_place: int, config: Config) -> Tensor:
    """Our variant, summed over the pairs. A mixed pair teaches the choice of mode, and nothing else.

        loss = dpo_tr_loss + anchor / 2 * (sum over body tokens of r^2  +  r_either^2)

    A reply's body is all of it but the switch token, and r is a token's log policy - log reference. In a mixed pair,
    dpo_tr_loss sees the two switch tokens alone, and r_either is r for their summed probability. Without these, such
    a pair can widen its margin by making a right thought less likely, and both switch tokens can lose to a third.
    """
    switches = switch_rows(pairs, switch_place, policy.device)  # [mixed pairs, 2]
    is_body, in_mixed_pair = token_masks(pairs, switch_place, policy.device)
    r = policy - reference
    r_either = policy[switches].logsumexp(1) - reference[switches].logsumexp(1)
    drift = r.where(is_body, 0).square().sum() + r_either.square().sum()
    return pair_losses(r.where(~(is_body & in_mixed_pair), 0), pairs, config).sum() + (config.anchor or 0) / 2 * drift


def losses(
    policy: LanguageModel,
    reference: Callable[..., Tensor],
    pairs: list[Pair],
    config: Config,
    switch_place: int = 0,
    even_odds: bool = False,
) -> Iterator[Terms]:
    """Each micro-batch's share of the mean loss over the pairs. `switch_place` counts a reply's tokens before it."""
    lengths = [len(pair.chosen.example) + len(pair.rejected.example) for pair in pairs]
    for batch in micro_batches(pairs, lengths, config.micro_batch_tokens):
        examples = examples_of(batch.items)
        with torch.no_grad():  # with the policy's packing and kernels, so that equal weights give equal log-probs
            reference_logprobs = reply_logprobs(reference, examples)
            if even_odds:
                reference_logprobs = with_even_odds(reference_logprobs, batch.items, switch_place)
        logprobs = reply_logprobs(policy, examples)
        log_ratios = logprobs - reference_logprobs
        if config.anchor:
            loss = anchored_loss(logprobs, reference_logprobs, batch.items, switch_place, config)
        else:
            loss = pair_losses(log_ratios, batch.items, config).sum()
        shown = diagnostics(log_ratios, batch, pairs, switch_place, config.beta)
        yield {"loss": loss * batch.weight / len(pairs)} | shown  # the weight is 1, or 0 for a rank's filler


def is_priced(rounds: Rounds, config: Config) -> bool:
    """If not, this is plain online DPO, with no choice of mode to learn."""
    return bool(
        config.alpha or config.think_rate or config.alpha_per_1k or any(row.get("alpha") for row in rounds.rows)
    )


def suit_to_model(rounds: Rounds, config: Config) -> tuple[Config, bool]:
    """Settle the sampling and the anchor. Also says whether the reference is taken to think with probability 1/2.

    A published hybrid such as Qwen3 all but always thinks. It would give no mixed pairs, and alpha, which moves the
    odds from the reference's, could not matter.
    """
    priced = is_priced(rounds, config)
    require(rounds.chat.switch or not priced, "this model has no switch to train: run sft.py, or give --alpha 0")
    always_thinks = (priced or config.balanced) and rounds.always_thinks()
    if always_thinks and not config.balanced:
        require(config.k % 2 == 0, "this model always thinks, so both modes are forced: give an even --k")
        say("This model always thinks, so half of its replies are forced into each mode, as with --balanced.")
        rounds.balanced = True
    if config.anchor is None:  # forced tokens are never sampled, so without an anchor their loss would go unnoticed
        config = replace(config, anchor=0.03 if rounds.balanced else 0)
    loss = f"anchored, with weight {config.anchor:g}" if config.anchor else "the paper's"
    odds = ", with even odds at the reference's switch" if always_thinks else ""
    say(f"Loss: {loss}{odds}. Sampling: {'balanced' if rounds.balanced else 'free'}.")
    return config, always_thinks


def train(rounds: Rounds, config: Config, even_odds: bool) -> None:
    policy = sharding.load_policy(rounds.source, rounds.run.dtype, config)
    reference = sharding.load_reference(policy, rounds.source, rounds.run.dtype, config)  # the starting model, for good
    optimizer = sharding.adamw(policy, config.lr, momentum=0.0 if config.think_rate else 0.9)  # it would overshoot

    with rounds.run.training(rounds.source, policy, optimizer):
        for round in rounds.remaining():
            # Copy the policy into the sampler, sample k replies to each prompt, and reward their answers.
            rounds.begin(round, policy)
            groups = rounds.scored_replies(round)
            if is_priced(rounds, config):
                rounds.require_both_modes(groups)  # stops the run if no prompt of round 1 has them

            # Pair each prompt's best reply with its worst.
            pairs = choose_pairs(groups, round, config)
            config = with_alpha(config, groups, pairs)
            mark_pairs_in_rows(pairs)
            rounds.save_replies(round, groups)

            # Make one pass over the pairs, with an update for every few. To settle on a think rate, the steps shrink.
            if config.think_rate:
                optimizer.param_groups[0]["lr"] = config.lr * min(1, 2 * (config.rounds + 1 - round) / config.rounds)
            for some in rounds.updates(pairs, config.pairs_per_update):
                shares = []
                for terms in losses(policy, reference, some, config, rounds.chat.switch_position, even_odds):
                    backward(terms["loss"])
                    shares.append(detached(terms))
                rounds.end_update(round, totals(shares) | {"grad_norm": step(policy, optimizer, config.clip)})

            # Write the round's line of metrics.jsonl. The state is saved on a timer, here or after an update.
            rounds.end(round, groups, examples_of(pairs), pair_metrics(pairs) | {"alpha": config.alpha})
        rounds.finish(policy)  # saves the model


def folder_name(config: Config) -> str:
    by_length = f"+{config.alpha_per_1k:g}per1k" if config.alpha_per_1k else ""
    aim = f"rate{config.think_rate:g}" if config.think_rate else f"alpha{config.alpha:g}"
    return f"sgt-{aim}{by_length}{'-balanced' if config.balanced else ''}"


@ranks.joined()
def main(config: Config) -> None:
    if flags.lacks_preset_data(config):
        import_module("prepare").for_preset(config.preset, config.seed)
    rounds = Rounds(config, __file__, folder_name(config))
    if not config.dry_run and rounds.run.says_finished():
        return
    rounds.load()
    config, even_odds = suit_to_model(rounds, config)
    if config.dry_run:
        groups = rounds.scored_replies(1, saved=False)
        pairs = choose_pairs(groups, 1, config)
        return forecast(list(chain(*groups)), pairs, partial(price, config=with_alpha(config, groups, pairs)))
    train(rounds, config, even_odds)


if __name__ == "__main__":
    flags.run(main, Config)
