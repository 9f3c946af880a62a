"""The baselines, and an example of a fork: GRPO with a price on thinking, and with --balanced, AdaptThink.

    torchrun grpo.py --model runs/NAME/sft --data prompts.jsonl --reward math --balanced

Each round makes one update from its own replies. The policy that sampled them is then the one that
trains, so there is no old policy to keep, and neither method has a reference.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, pstdev

import torch

from model import LanguageModel
from ops.packing import Example
from runtime import flags, ranks
from runtime.log import require
from text.prompts import Sample
from text.replies import penalised
from training import sharding
from training.batches import Terms, micro_batches, reply_logprobs
from training.rounds import Rollouts
from training.run import Run
from training.settings import Online
from training.sharding import backward, copy_weights, step


@dataclass(frozen=True, kw_only=True)
class Config(Online):
    """GRPO (arXiv 2402.03300), or AdaptThink (arXiv 2505.13417), whose settings these are."""

    price: float = 0.05
    """The reward that a direct reply gains over one that thinks."""
    epsilon: float = 0.2
    """PPO's clipping range."""
    k: int = 16
    """Replies sampled for each prompt."""
    rounds: int = 300
    """A round is one rollout and one update. Raise it to continue a finished run."""
    prompts_per_round: int = 128
    """A file with fewer prompts than the run needs is shuffled and used again."""
    clip: float = 1.0
    """Largest gradient norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(math.isfinite(self.price) and 0 < self.epsilon < 1, "--price must be finite, and --epsilon from 0 to 1")


@dataclass(frozen=True)
class Group:
    """One prompt's replies."""

    examples: list[Example]
    advantages: list[float]


def group_of(replies: list[Sample], baseline: float | None, config: Config) -> Group:
    """GRPO compares a reply with the others of its group. AdaptThink compares it with the starting model's thinking."""
    bonuses = [0 if reply.thinks or reply.row["format_error"] else config.price for reply in replies]
    rewards = [sum(both) for both in zip(penalised([reply.row for reply in replies]), bonuses, strict=True)]
    centre, scale = (fmean(rewards), pstdev(rewards) or 1) if baseline is None else (baseline, 1)
    return Group([reply.example for reply in replies], [(reward - centre) / scale for reward in rewards])


def losses(policy: LanguageModel, groups: list[Group], config: Config, switch: int) -> Iterator[Terms]:
    """Each micro-batch's share of PPO's clipped loss. As in AdaptThink, a reply's log-ratio is its tokens' mean."""
    replies = [reply for group in groups for reply in zip(group.examples, group.advantages, strict=True)]
    for batch in micro_batches(replies, [len(example) for example, _ in replies], config.micro_batch_tokens):
        examples = [example for example, _ in batch.items]
        as_sampled, log_ratios = reply_logprobs(policy, examples, temperature=config.temperature), []
        for logprobs in as_sampled.split([example.reply_length for example in examples]):
            old = logprobs.detach().clone()
            if config.balanced:  # the mode was forced, so it had even odds
                old[switch] = math.log(0.5)
            log_ratios.append((logprobs - old).mean())
        ratio = torch.stack(log_ratios).exp()
        advantage = ratio.new_tensor([advantage for _, advantage in batch.items])
        gains = torch.minimum(ratio * advantage, ratio.clamp(1 - config.epsilon, 1 + config.epsilon) * advantage)
        yield {"loss": -gains.sum() * batch.weight / len(replies)}


def train(rollouts: Rollouts, run: Run, config: Config) -> None:
    policy = sharding.load_policy(rollouts.source, run.dtype, config)
    optimizer = sharding.adamw(policy, config.lr)

    with run.training(rollouts.source, policy, optimizer):
        baselines = rollouts.thinking_rewards(run) if config.balanced else {}
        for round in rollouts.rounds(run):
            # Sample k replies to each prompt, and score their answers.
            scored = round.score(round.sample())
            round.require_both_modes()

            # Give each reply its advantage.
            groups = [
                group_of(replies, baselines.get(tuple(p.ids)), config)
                for replies, p in zip(scored, round.prompts, strict=True)
            ]

            # Make one update.
            for update in round.updates(groups, len(groups)):
                for terms in losses(policy, update.items, config, rollouts.source.chat.switch_position):
                    backward(terms["loss"])
                    update.add(terms)
                update.end(grad_norm=step(policy, optimizer, config.clip))

            # The next round samples from the new weights.
            copy_weights(policy, rollouts.sampler)
            round.log({})


def output_of(config: Config, rollouts: Rollouts | None = None) -> Run:
    return (rollouts or Rollouts(config)).run(__file__, "adaptthink" if config.balanced else "grpo")


@ranks.joined()
def main(config: Config) -> None:
    rollouts = Rollouts(config)
    run = ranks.once(lambda: output_of(config, rollouts))
    if not run.says_finished():
        rollouts.load(run.dtype)
        train(rollouts, run, config)


if __name__ == "__main__":
    flags.run(main, Config)
