"""Stage 2, online DPO with a thinking regularizer: teach a hybrid model when thinking pays.

    torchrun --nproc-per-node 8 dpo_tr.py --model runs/NAME/sft --data prompts.jsonl --reward math --alpha 1.3

Each round samples k replies a prompt, scores their answers, pairs each prompt's best with its
worst, and trains on the pairs. Alpha is the price of a thought: a prompt moves towards thinking
only if thinking wins more than sigmoid(alpha) of its mixed pairs, those with a reply in each mode.
A tie counts a half. The method is from the paper "Self-Guided Thinking" (SGT).

Calls on `variants` are where our own additions enter. By default they change nothing, so read past them.
training/settings.py has the other flags, such as k and the number of rounds.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import runtime.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor

from model import LanguageModel
from runtime import flags, ranks
from runtime.log import require
from text.prompts import Sample
from text.replies import tied
from training import sharding
from training.batches import Terms, detached, micro_batches, reply_logprobs, totals
from training.pairs import Pair, diagnostics, examples_of, mark_pairs_in_rows, pair_metrics
from training.progress import training
from training.rounds import Rounds, read_task
from training.settings import Online
from training.sharding import backward, step
from training.variants import VariantFlags, Variants, folder_name, suited_to


@dataclass(frozen=True, kw_only=True)
class Config(VariantFlags, Online):
    """Online DPO-tr. The defaults are the paper's, where it gives them."""

    alpha: float = 1.3
    """The price of thinking. 0 makes it free. An `alpha` in a prompt's row overrides it."""
    beta: float = 0.1
    """How tightly the policy is held to the reference, which is the starting model."""
    pairs_per_update: int = 128
    """Over all ranks."""

    table = "dpo_tr"  # of a preset, which a copy of this file reads too

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_variants()
        flags.require_positive(self, "beta", "pairs_per_update")
        require(math.isfinite(self.alpha), "--alpha must be a finite number")


def dpo_tr_loss(log_ratios: Tensor, prices: Tensor, lengths: Tensor, label: Tensor, beta: float) -> Tensor:
    """Each pair's loss. With d(y) = log policy(y|x) - log reference(y|x), the paper's equation is

        h    = beta * (d(chosen) - d(rejected)) + alpha * (think(chosen) - think(rejected))
        loss = -log sigmoid(h)

    log_ratios, prices and lengths: [pairs, 2], chosen and rejected. They hold d(y), alpha * think(y), and the tokens
    that d(y) is summed over, for a loss that wants them. label: [pairs], 1, or 1/2 for a tie.

    The price looks like a bonus, but a thinking winner starts ahead, so it is pushed less.
    """
    scores = beta * log_ratios + prices
    h = scores[:, 0] - scores[:, 1]
    return -label * F.logsigmoid(h) - (1 - label) * F.logsigmoid(-h)


def price(reply: Sample, alpha: float, variants: Variants) -> float:
    """alpha * think(y)"""
    return variants.alpha_of(reply, alpha) if reply.thinks else 0.0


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


def pair_losses(log_ratios: Tensor, pairs: list[Pair], alpha: float, config: Config, variants: Variants) -> Tensor:
    """log_ratios: [tokens], with replies end to end: chosen, rejected, chosen..."""
    lengths = torch.tensor([[half.reply_length for half in pair.examples] for pair in pairs]).to(log_ratios.device)
    sums = torch.segment_reduce(log_ratios, "sum", lengths=lengths.flatten(), unsafe=True)  # a check would sync a GPU
    prices = sums.new_tensor([[price(y, alpha, variants) for y in (pair.chosen, pair.rejected)] for pair in pairs])
    label = sums.new_tensor([pair.label for pair in pairs])
    return dpo_tr_loss(sums.view_as(prices), prices, lengths, label, config.beta)


def losses(
    policy: LanguageModel,
    reference: Callable[..., Tensor],
    pairs: list[Pair],
    alpha: float,
    config: Config,
    variants: Variants,
) -> Iterator[Terms]:
    """Each micro-batch's share of the mean loss over the pairs, and of the figures to log."""
    lengths = [len(pair.chosen.example) + len(pair.rejected.example) for pair in pairs]
    for batch in micro_batches(pairs, lengths, config.micro_batch_tokens):
        examples = examples_of(batch.items)
        with torch.no_grad():  # with the policy's packing and kernels, so that equal weights give equal log-probs
            reference_logprobs = variants.reference(reply_logprobs(reference, examples), batch.items)
        logprobs = reply_logprobs(policy, examples)
        log_ratios, penalty = variants.anchored(logprobs, reference_logprobs, batch.items)
        loss = pair_losses(log_ratios, batch.items, alpha, config, variants).sum() + penalty
        shown = diagnostics(logprobs - reference_logprobs, batch, pairs, variants.switch_place, config.beta)
        yield {"loss": loss * batch.weight / len(pairs)} | shown  # the weight is 1, or 0 for a rank's filler


def train(rounds: Rounds, config: Config, variants: Variants) -> None:
    policy = sharding.load_policy(rounds.source, rounds.run.dtype, config)
    reference = sharding.load_reference(policy, rounds.source, rounds.run.dtype, config)  # the starting model
    optimizer = sharding.adamw(policy, config.lr)
    kept: dict = {}  # whatever else a fork needs after a stop

    with training(rounds.run, rounds.source, policy, optimizer, kept) as state:
        for round in rounds.remaining(state):
            # Sample k replies to each prompt from the policy as it is now, and reward their answers.
            groups = round.scored_replies(variants.balanced, needs_both_modes=variants.priced)

            # Pair each prompt's best reply with its worst.
            pairs = choose_pairs(groups, round.number, config)
            alpha = variants.steer(round.number, groups, pairs, optimizer)  # by default, config.alpha
            mark_pairs_in_rows(pairs)
            round.save_replies(groups)

            # Make one pass over the pairs, with an update for every few.
            for some in round.updates(pairs, config.pairs_per_update):
                shares = []
                for terms in losses(policy, reference, some, alpha, config, variants):
                    backward(terms["loss"])
                    shares.append(detached(terms))
                round.log_update(totals(shares) | {"grad_norm": step(policy, optimizer, config.clip)})

            round.log(groups, examples_of(pairs), pair_metrics(pairs) | {"alpha": alpha})


@ranks.joined()
def main(config: Config) -> None:
    task = read_task(config, __file__, folder_name(config, __file__))
    if task.run.says_finished():
        return
    rounds = Rounds(task, config)
    variants = suited_to(rounds, config)
    if config.dry_run:
        from training.forecast import forecast

        groups = rounds.scored_replies(1, variants.balanced, journals=(None, None), seconds={})
        return forecast(groups, choose_pairs(groups, 1, config), variants)
    train(rounds, config, variants)


if __name__ == "__main__":
    flags.run(main, Config)
