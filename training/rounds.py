"""What any online trainer needs around its loss: prompts, replies, rewards, and a place to resume from.

grpo.py shows the shortest loop that uses it. A rerun repeats none of the replies, rewards and updates that were saved.
"""

import math
import random
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from graders import default_reward, gradable
from model import LanguageModel
from ops.packing import Example
from reward import identify_reward, load_reward, score
from runtime import ranks
from runtime.device import now
from runtime.files import digest, fingerprint, remove
from runtime.log import UserError, describe, progress, require, say
from sample import Sampler, log_odds, sample
from text.chats import prompt_row
from text.overlap import Tests, is_shared
from text.prompts import Prompt, Sample, encode_prompts, in_both_modes, sigmoid
from text.replies import penalised
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from training import metrics, speed
from training.run import Run
from training.settings import Online
from training.sharding import copy_weights
from weights import checkpoint

T = TypeVar("T")
SHOWN = ["round", "think_rate", "p_think", "reward", "mixed_share", "think_win_share", "break_even_alpha", "alpha"]
SHOWN += ["loss", "kl"]


def training_row(reward: str | None, row: Row) -> Row:
    row = gradable(reward, row)
    alpha = row.get("alpha")
    require(alpha is None or (type(alpha) in (int, float) and math.isfinite(alpha)), "'alpha' must be a number")
    return row


class Rounds:
    """A run of rounds: its prompts, its reward, its sampler and its folder."""

    def __init__(self, config: Online, script: str, name: str) -> None:
        """`script` is the trainer's own file, and `name` that of its default folder. No model is loaded yet."""
        rows = list(read_rows(config.data, partial(training_row, config.reward)))
        self.reward_name = config.reward or default_reward(rows)
        self.held_out_rows = list(read_rows(config.held_out, prompt_row)) if config.held_out else []
        tests = Tests(self.held_out_rows)
        leaks = [bool(tests.runs) and tests.holds(row) and not is_shared(row) for row in rows]
        self.config, self.rows = config, [row for row, leak in zip(rows, leaks, strict=True) if not leak]
        require(self.rows, f"every prompt of {config.data} is held out, so nothing is left to train on")
        if any(leaks):
            say(f"{sum(leaks)} prompts of {config.data} are held out, and so are not trained on.")

        def identify() -> Run:
            inputs: Row = {"data": digest(config.data), "model": checkpoint.identify(config.model)}
            inputs["reward"] = identify_reward(self.reward_name)
            inputs["held_out"] = fingerprint(leaks) if any(leaks) else None
            return Run(config, script, name, inputs)

        self.run, self.balanced = ranks.once(identify), config.balanced
        self.seconds: dict[str, float] = {}  # by phase, in this round
        self.extra_replies = 0  # sampled before the first round, which they count towards

    def load(self) -> checkpoint.Checkpoint:
        """The starting model."""
        config, self.source = self.config, checkpoint.read(self.config.model, self.run.began())
        self.chat, context = self.source.chat, self.source.config.context
        require(self.chat.switch or not self.balanced, "--balanced needs a hybrid model, whose template has a switch")
        self.prompts = encode_prompts(self.rows, self.chat, context, "auto", config.data)
        held_out = encode_prompts(self.held_out_rows, self.chat, context, "auto", config.held_out)
        self.held_out = random.Random(config.seed).sample(held_out, min(len(held_out), config.held_out_size))
        self.reward = load_reward(self.reward_name, self.run.dtype, self.chat.now)
        self.sampler = Sampler(self.source, self.run.dtype, config.compile)
        return self.source

    def always_thinks(self) -> bool:
        """Does the model all but never sample a direct reply, as a stock hybrid does?"""
        if not self.chat.switch or self.chat.switch.form == "bare":
            return False
        some = random.Random(0).sample(self.prompts, min(len(self.prompts), 256))
        return fmean(sigmoid(z / self.config.temperature) for z in log_odds(self.sampler, some, self.config)) > 0.98

    def prompts_for(self, round: int) -> list[Prompt]:
        """Rounds walk through the file, which is shuffled anew each time it runs out."""
        prompts, size, seed = self.prompts, self.config.prompts_per_round, self.config.seed
        first, skipped = divmod((round - 1) * size, len(prompts))
        epochs = (random.Random(f"{seed} epoch {epoch}").sample(prompts, len(prompts)) for epoch in count(first))
        return list(islice(chain.from_iterable(epochs), skipped, skipped + size))

    def thinking_rewards(self) -> dict[tuple[int, ...], float]:
        """The starting model's mean reward when it thinks, by the ids of each prompt that the rounds will use."""
        assert self.chat.switch
        half, (replies, rewards) = self.config.k // 2, self.run.journals(0)
        used = {tuple(p.ids): p for round in range(1, self.config.rounds + 1) for p in self.prompts_for(round)}
        thinking = [p for p in in_both_modes(list(used.values()), self.chat.switch, half) if p.mode == "think"]
        with speed.timed(self.seconds if not self.run.position else {}, "baseline"):
            rows = [reply.row for reply in sample(self.sampler, thinking, self.config.sampling(half), 0, replies)]
            rows = score(self.reward, rows, half, rewards)
        self.extra_replies = len(rows)
        return {ids: fmean(penalised(rows[n * half : (n + 1) * half])) for n, ids in enumerate(used)}

    def remaining(self) -> range:
        config, left = self.config, range(self.run.position.get("round", 1), self.config.rounds + 1)
        replies = len(left) * config.prompts_per_round * config.k
        say(f"{len(left)} rounds will sample {replies:,} replies, of up to {config.max_new_tokens:,} tokens each.")
        return left

    def save_held_out(self, after: int) -> None:
        """Replies after this many rounds. eval.py grades them, so no judge enters the training loop."""
        if self.held_out:
            replies = sample(self.sampler, self.held_out, self.config.sampling(1), -1 - after)
            rows = [without_hidden_tests(reply.row) | {"dpo_round": after} for reply in replies]
            ranks.once(partial(write_rows, self.run.folder / "held-out" / f"round-{after}.jsonl", rows))

    def begin(self, round: int, policy: LanguageModel) -> None:
        """Give the sampler the policy's weights, and save its replies to the held-out prompts."""
        self.resumed = bool(self.run.position.get("updates") or ranks.once(self.run.journals(round)[0].exists))
        if self.run.position:
            copy_weights(policy, self.sampler)
        if not self.resumed:
            self.save_held_out(round - 1)

    def scored_replies(self, round: int, saved: bool = True) -> list[list[Sample]]:
        """k replies to each of this round's prompts, with their rewards."""
        prompts, k, settings = self.prompts_for(round), self.config.k, self.config.sampling(self.config.k)
        journals: Sequence[Path | None] = self.run.journals(round) if saved else (None, None)
        if self.balanced and self.chat.switch:
            prompts, settings = in_both_modes(prompts, self.chat.switch, k // 2), settings.sampling(k // 2)
        with speed.timed(self.seconds, "sample"):
            replies = sample(self.sampler, prompts, settings, round, journals[0])
        self.sampler.release()  # its weights are about to go stale, and their room is of use
        with speed.timed(self.seconds, "reward"):
            rows = score(self.reward, [reply.row for reply in replies], k, journals[1])
        replies = [Sample(without_hidden_tests(row), reply.example) for row, reply in zip(rows, replies, strict=True)]
        return [replies[start : start + k] for start in range(0, len(replies), k)]

    def require_both_modes(self, groups: list[list[Sample]]) -> None:
        """End a run whose first round shows that it can learn no choice. It leaves nothing to resume."""
        modes = ({reply.thinks for reply in group if not reply.row["format_error"]} for group in groups)
        if not self.run.position and all(len(found) < 2 for found in modes):
            ranks.once(partial(remove, self.run.scratch))
            rates = describe(metrics.rates(list(chain(*groups))))
            advice = "raise --max-new-tokens if replies are cut off, give --balanced if one mode is rare, or run sft.py"
            raise UserError(f"no prompt got a well-formed reply in both modes ({rates}): {advice}")

    def save_replies(self, round: int, groups: list[list[Sample]]) -> None:
        path = self.run.folder / "samples" / f"round-{round}.jsonl"
        ranks.once(partial(write_rows, path, (reply.row for reply in chain(*groups))))

    def updates(self, items: list[T], size: int) -> Iterable[list[T]]:
        """The items, `size` at a time, less those that were trained on before a stop."""
        self.updates_began, done = now(), len(self.run.position.get("updates", []))
        batches = [items[start : start + size] for start in range(done * size, len(items), size)]
        return progress("update", len(batches), "updates", batches)

    def end_update(self, round: int, figures: Row) -> None:
        """Note an update's metrics. The state is saved if that is due."""
        self.run.reached({"round": round, "updates": [*self.run.position.get("updates", []), figures]})

    def end(self, round: int, groups: list[list[Sample]], trained: list[Example], own: Row) -> None:
        """Log the round, with the trainer's `own` metrics beside the usual ones. The state is saved if that is due."""
        run, replies, updates = self.run, list(chain(*groups)), self.run.position.get("updates", [])
        seconds, self.seconds = self.seconds | {"update": now() - self.updates_began}, {}
        row = {"round": round, "replies": len(replies) + (self.extra_replies if round == 1 else 0)}
        row = row | metrics.of_replies(replies) | own | metrics.of_updates(updates)
        sampled = sum(reply.row["tokens"] for reply in replies)
        pace: Row = speed.round_rates(self.source.config, run.dtype, seconds, sampled, trained)
        pace = dict.fromkeys(pace) if self.resumed else pace  # part of the work was not timed
        left = pace["seconds"] and timedelta(seconds=int(pace["seconds"] * (self.config.rounds - round)))
        say(describe({name: row.get(name) for name in SHOWN}) + "\n    " + describe(pace | {"time_left": left}))
        if not updates:
            say(f"No updates: every prompt's replies tied or were malformed. {describe(metrics.rates(replies))}")
        if damage := ranks.once(lambda: metrics.damage(replies, run.folder / "metrics.jsonl")):
            say(f"WARNING: {damage}. Training may be damaging the replies: try a lower --lr.")
        if self.config.keep_every and round % self.config.keep_every == 0 and round < self.config.rounds:
            run.save_model(f"model-round-{round}")
        run.reached({"round": round + 1}, row | pace, ahead=seconds["sample"])

    def finish(self, policy: LanguageModel) -> None:
        """Save the last replies to the held-out prompts, and the model."""
        if self.held_out:
            copy_weights(policy, self.sampler)
            self.save_held_out(self.config.rounds)
        self.run.finish()
