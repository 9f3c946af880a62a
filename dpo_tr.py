"""Stage 2, online DPO with a thinking regularizer: teach a hybrid model when thinking pays.

    torchrun --nproc-per-node 8 dpo_tr.py --model runs/NAME/sft --data prompts.jsonl --alpha 1.3

Each round samples k replies a prompt, scores their answers, pairs each prompt's best with its
worst, and trains on the pairs. Alpha is the price of a thought: a prompt moves towards thinking
only if thinking wins more than sigmoid(alpha) of its mixed pairs, those with a reply in each mode.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from model import LanguageModel
from ops.scores import reply_scores
from runtime import flags, ranks
from runtime.log import require
from text.prompts import Sample
from training import sharding
from training.batches import Terms, micro_batches, reply_logprobs
from training.pairs import Pair, diagnostics, forecast, mark, pair_metrics, token_masks, with_even_odds
from training.rounds import Rollouts, Round
from training.run import Run
from training.settings import Online
from training.sharding import backward, copy_weights, step


@dataclass(frozen=True, kw_only=True)
class Config(Online):
    """Online DPO-tr. The defaults are the paper's, where it gives them."""

    alpha: float = 1.3
    """The price of thinking. 0 is plain online DPO. A row's `alpha` overrides it."""
    alpha_per_1k: float = 0.0
    """A further price for each thousand tokens of thought."""
    beta: float = 0.1
    """How tightly the policy is held to the reference, which is the starting model."""
    anchor: float | None = None
    """Above 0, a mixed pair trains its switch alone, and this weighs a penalty on any other drift.
    Default: 0, which is the paper's loss, or 0.03 where sampling is balanced and the switch is not bare."""
    pairs_per_update: int = 128
    """Over all ranks."""
    dry_run: bool = False
    """Sample and score one round, say which way each domain would move, and write nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        flags.require_positive(self, "beta", "pairs_per_update")
        require(math.isfinite(self.alpha + self.alpha_per_1k), "--alpha and --alpha-per-1k must be finite numbers")
        require(0 <= (self.anchor or 0) < math.inf, "--anchor must be 0 or a positive number")


@dataclass(frozen=True)
class Start:
    """What the loss needs to know of the starting model and the flags."""

    switch: int = 0  # the switch's place in a reply
    always_thinks: bool = False  # if so, the reference is given even odds at the switch
    priced: bool = True  # else this is plain online DPO, with no choice to learn
    anchor: float = 0.0


def dpo_tr_loss(scores: Tensor, lengths: Tensor, label: Tensor) -> Tensor:
    """Each pair's loss, on every device.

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
    """One prompt's best reply against its worst, or None if the group teaches nothing."""

    def merit(reply: Sample) -> float:
        return -math.inf if reply.row["format_error"] else reply.row["reward"]

    group = rng.sample(group, len(group))  # so that ties fall at random, not by sample order
    best, worst = max(group, key=merit), min(group, key=merit)
    if merit(best) > merit(worst):
        return Pair(best, worst, 1.0)
    # All tie. If both modes are there, thinking bought nothing, and only such pairs let alpha charge for that.
    other = next((reply for reply in group if reply.thinks != best.thinks), None)
    return Pair(best, other, 0.5) if other and merit(best) > -math.inf else None


def choose_pairs(groups: list[list[Sample]], rng: random.Random) -> list[Pair]:
    return [pair for group in groups if (pair := choose_pair(group, rng))]


def pair_losses(log_ratios: Tensor, pairs: list[Pair], config: Config) -> Tensor:
    """log_ratios: [tokens], log policy - log reference, with replies end to end: chosen, rejected, chosen..."""
    lengths = torch.tensor([[half.reply_length for half in pair.examples] for pair in pairs]).to(log_ratios.device)
    prices = log_ratios.new_tensor([[price(pair.chosen, config), price(pair.rejected, config)] for pair in pairs])
    label = log_ratios.new_tensor([pair.label for pair in pairs])
    return dpo_tr_loss(reply_scores(log_ratios, lengths, prices, config.beta), lengths, label)


def anchored_loss(logprobs: Tensor, reference: Tensor, pairs: list[Pair], config: Config, start: Start) -> Tensor:
    """The pairs' summed loss, with only the choice of mode left free. A reply's body is all of it but the switch.

    Under the paper's loss a mixed pair can widen its margin by making a right thought less likely,
    and both of its switch tokens can lose their probability to some third token.
    """
    body, mixed = token_masks(pairs, start.switch, logprobs.device)
    log_ratios = logprobs - reference
    either, either_before = (values[mixed & ~body].view(-1, 2).logsumexp(1) for values in (logprobs, reference))
    drift = torch.cat([log_ratios * body, either - either_before]).square().sum() / 2
    return pair_losses(log_ratios * ~(body & mixed), pairs, config).sum() + start.anchor * drift


def losses(
    policy: LanguageModel, reference: Callable[..., Tensor], pairs: list[Pair], config: Config, start: Start
) -> Iterator[Terms]:
    """Each micro-batch's share of the mean loss over the pairs."""
    lengths = [len(pair.chosen.example) + len(pair.rejected.example) for pair in pairs]
    for batch in micro_batches(pairs, lengths, config.micro_batch_tokens):
        examples = [half for pair in batch.items for half in pair.examples]
        with torch.no_grad():  # the same packing and kernels as the policy, so equal weights give exactly 0
            reference_logprobs = reply_logprobs(reference, examples)
            if start.always_thinks:
                reference_logprobs = with_even_odds(reference_logprobs, batch.items, start.switch)
        logprobs = reply_logprobs(policy, examples)
        log_ratios = logprobs - reference_logprobs
        if start.anchor:
            loss = anchored_loss(logprobs, reference_logprobs, batch.items, config, start)
        else:
            loss = pair_losses(log_ratios, batch.items, config).sum()
        shown = diagnostics(log_ratios, batch, pairs, start.switch, config.beta)
        yield {"loss": loss * batch.weight / len(pairs)} | shown


def start_of(rollouts: Rollouts, config: Config) -> Start:
    """A stock hybrid never samples a direct reply, and its odds are too far from even for alpha to mean much."""
    chat = rollouts.source.chat
    priced = bool(config.alpha or config.alpha_per_1k or any(row.get("alpha") for row in rollouts.rows))
    require(chat.switch or not priced, "this model has no switch, so no choice to learn: run sft.py, or give --alpha 0")
    always_thinks = (priced or config.balanced) and rollouts.always_thinks()
    if always_thinks:
        rollouts.balance()
    # Forced tokens are never sampled, so without an anchor the model can forget them unnoticed.
    forces_opening = rollouts.balanced and chat.switch is not None and chat.switch.form != "bare"
    anchor = 0.03 * forces_opening if config.anchor is None else config.anchor
    return Start(chat.switch_position, always_thinks, priced, anchor)


def train(rollouts: Rollouts, run: Run, config: Config) -> None:
    source, start = rollouts.source, start_of(rollouts, config)
    policy = sharding.load_policy(source, run.dtype, config)
    reference = sharding.load_reference(policy, source, run.dtype, config)
    optimizer = sharding.adamw(policy, config.lr)

    with run.training(source, policy, optimizer):
        for round in rollouts.rounds(run):
            # Sample k replies to each prompt, and score their answers.
            groups = round.score(round.sample())
            if start.priced:
                round.require_both_modes()

            # Pair each prompt's best reply with its worst.
            pairs = choose_pairs(groups, round.rng)
            mark(pairs)

            # Train on the pairs, a few at a time.
            for update in round.updates(pairs, config.pairs_per_update):
                for terms in losses(policy, reference, update.items, config, start):
                    backward(terms["loss"])
                    update.add(terms)
                update.end(grad_norm=step(policy, optimizer, config.clip))

            # The next round samples from the new weights.
            copy_weights(policy, rollouts.sampler)
            round.log(pair_metrics(pairs))


def output_of(config: Config, rollouts: Rollouts | None = None) -> Run:
    name = f"sgt-alpha{config.alpha:g}"
    if config.alpha_per_1k:
        name += f"+{config.alpha_per_1k:g}per1k"
    return (rollouts or Rollouts(config)).run(__file__, f"{name}-balanced" if config.balanced else name)


@ranks.joined()
def main(config: Config) -> None:
    rollouts = Rollouts(config)
    if config.dry_run:
        rollouts.load(config.dtype)
        start_of(rollouts, config)
        round = Round(rollouts, 1)
        pairs = choose_pairs(round.score(round.sample()), round.rng)
        return forecast(round.replies, pairs, partial(price, config=config))
    run = ranks.once(lambda: output_of(config, rollouts))
    if not run.says_finished():
        rollouts.load(run.dtype)
        train(rollouts, run, config)


if __name__ == "__main__":
    flags.run(main, Config)
