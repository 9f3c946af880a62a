"""The baselines, and an example of a fork: GRPO with a price on thinking, and with --balanced, AdaptThink.

    torchrun grpo.py --model runs/NAME/sft --data prompts.jsonl --reward math --balanced

Each round makes one update from its own replies. The policy that sampled them is then the one that
trains, so there is no old policy to keep, and neither method has a reference.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, mean, pstdev

import runtime.threads  # noqa: F401

import torch

from model import LanguageModel
from ops.packing import Example
from reward import score
from runtime import flags, ranks
from runtime.device import now
from runtime.log import require
from sample import sample
from text.prompts import Sample, in_both_modes
from text.replies import penalised, tied
from training import sharding
from training.batches import Terms, detached, micro_batches, reply_logprobs, totals
from training.progress import training
from training.rounds import Rounds, read_task
from training.settings import Online
from training.sharding import backward, step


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

    table = "grpo"  # of a preset, which a copy of this file reads too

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
    rewards = tied([sum(both) for both in zip(penalised([reply.row for reply in replies]), bonuses, strict=True)])
    centre, scale = (mean(rewards), pstdev(rewards) or 1) if baseline is None else (baseline, 1)
    return Group([reply.example for reply in replies], [(reward - centre) / scale for reward in rewards])


def losses(policy: LanguageModel, groups: list[Group], config: Config, switch_place: int) -> Iterator[Terms]:
    """Each micro-batch's share of PPO's clipped loss. As in AdaptThink, a reply's log-ratio is its tokens' mean."""
    replies = [reply for group in groups for reply in zip(group.examples, group.advantages, strict=True)]
    for batch in micro_batches(replies, [len(example) for example, _ in replies], config.micro_batch_tokens):
        examples = [example for example, _ in batch.items]
        as_sampled, log_ratios = reply_logprobs(policy, examples, temperature=config.temperature), []
        for logprobs in as_sampled.split([example.reply_length for example in examples]):
            old = logprobs.detach().clone()
            if config.balanced:  # the mode was forced, so it had even odds
                old[switch_place] = math.log(0.5)
            log_ratios.append((logprobs - old).mean())
        ratio = torch.stack(log_ratios).exp()
        advantage = ratio.new_tensor([advantage for _, advantage in batch.items])
        gains = torch.minimum(ratio * advantage, ratio.clamp(1 - config.epsilon, 1 + config.epsilon) * advantage)
        yield {"loss": -gains.sum() * batch.weight / len(replies)}


def thinking_rewards(rounds: Rounds, config: Config) -> dict[tuple[int, ...], float]:
    """AdaptThink's baseline: the starting model's mean reward when it thinks, by the ids of each prompt to be used."""
    assert rounds.chat.switch
    half, (replies, rewards) = config.k // 2, rounds.run.journals(0)
    used = {tuple(p.ids): p for round in range(1, config.rounds + 1) for p in rounds.prompts_for(round)}
    thinking = [p for p in in_both_modes(list(used.values()), rounds.chat.switch, half) if p.mode == "think"]
    rows = [reply.row for reply in sample(rounds.sampler, thinking, config.sampling(half), 0, replies)]
    rows = score(rounds.reward, rows, half, rewards)
    return {ids: fmean(penalised(rows[n * half : (n + 1) * half])) for n, ids in enumerate(used)}


def train(rounds: Rounds, config: Config) -> None:
    policy = sharding.load_policy(rounds.source, rounds.run.dtype, config)
    optimizer = sharding.adamw(policy, config.lr)

    with training(rounds.run, rounds.source, policy, optimizer) as state:
        began, baselines = now(), thinking_rewards(rounds, config) if config.balanced else {}
        count = config.k * config.prompts_per_round + config.k // 2 * len(baselines)
        first = {"replies": count, "baseline_seconds": now() - began} if baselines else {}  # round 1 counts its cost
        for round in rounds.remaining(state):
            # Sample k replies to each prompt from the policy as it is now, and reward their answers.
            scored = round.scored_replies(config.balanced)
            round.save_replies(scored)

            # Give each reply its advantage.
            prompts = zip(scored, rounds.prompts_for(round.number), strict=True)
            groups = [group_of(replies, baselines.get(tuple(prompt.ids)), config) for replies, prompt in prompts]

            # Make one update.
            for some in round.updates(groups, len(groups)):
                shares = []
                for terms in losses(policy, some, config, rounds.chat.switch_position):
                    backward(terms["loss"])
                    shares.append(detached(terms))
                round.log_update(totals(shares) | {"grad_norm": step(policy, optimizer, config.clip)})

            trained = [example for group in groups for example in group.examples]
            round.log(scored, trained, first if round.number == 1 else {})


@ranks.joined()
def main(config: Config) -> None:
    task = read_task(config, __file__, "adaptthink" if config.balanced else "grpo")
    if not task.run.says_finished():
        train(Rounds(task, config), config)


if __name__ == "__main__":
    flags.run(main, Config)
