"""What any online trainer needs around its loss: prompts, replies, rewards, logs, and a place to resume from.

A rerun repeats none of the replies, rewards and updates that were saved.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import TypeVar

from graders import default_reward, gradable
from ops.packing import Example
from reward import identify_reward, load_reward, score
from runtime import ranks
from runtime.device import now
from runtime.files import digest, fingerprint, remove
from runtime.log import UserError, describe, progress, require, say
from sample import Sampler, sample
from text.chats import prompt_row
from text.overlap import Tests, is_shared
from text.prompts import Prompt, Sample, encode_prompts, in_both_modes
from text.rows import Row, read_rows, without_hidden_tests, write_rows
from training import metrics, speed
from training.progress import Progress
from training.run import Run, prepare_if_lacking
from training.settings import Online
from training.sharding import copy_weights
from weights import checkpoint

T = TypeVar("T")


def training_row(reward: str | None, row: Row) -> Row:
    row = gradable(reward, row)
    alpha = row.get("alpha")
    require(alpha is None or (type(alpha) in (int, float) and math.isfinite(alpha)), "'alpha' must be a number")
    return row


@dataclass(frozen=True)
class Task:
    """What is known of a run before any model is loaded."""

    rows: list[Row]  # to train on
    held_out: list[Row]
    reward: str
    run: Run


def read_task(config: Online, script: str, name: str) -> Task:
    """`script` is the trainer's own file, and `name` that of its default folder."""
    prepare_if_lacking(config)
    rows = list(read_rows(config.data, partial(training_row, config.reward)))
    reward = config.reward or default_reward(rows)
    held_out = list(read_rows(config.held_out, prompt_row)) if config.held_out else []
    tests = Tests(held_out)
    leaks = [bool(tests.runs) and tests.holds(row) and not is_shared(row) for row in rows]
    require(not all(leaks), f"every prompt of {config.data} is held out, so nothing is left to train on")
    if any(leaks):
        say(f"{sum(leaks)} prompts of {config.data} are held out, and so are not trained on.")

    def identify() -> Run:
        inputs: Row = {"data": digest(config.data), "model": checkpoint.identify(config.model)}
        inputs |= {"reward": identify_reward(reward), "held_out": fingerprint(leaks) if any(leaks) else None}
        return Run(config, script, name, inputs)

    kept = [row for row, leak in zip(rows, leaks, strict=True) if not leak]
    return Task(kept, held_out, reward, ranks.once(identify))


class Rounds:
    """A run's starting model, its prompts, its reward and its sampler."""

    def __init__(self, task: Task, config: Online) -> None:
        self.config, self.run, self.source = config, task.run, checkpoint.read(config.model, task.run.began)
        self.chat, context = self.source.chat, self.source.config.context
        require(self.chat.switch or not config.balanced, "--balanced needs a hybrid model, whose template has a switch")
        self.prompts = encode_prompts(task.rows, self.chat, context, "auto", config.data)
        held_out = encode_prompts(task.held_out, self.chat, context, "auto", config.held_out)
        self.held_out = random.Random(config.seed).sample(held_out, min(len(held_out), config.held_out_size))
        self.reward = load_reward(task.reward, self.run.dtype, self.chat.now)
        self.sampler = Sampler(self.source, self.run.dtype, config.compile)

    def prompts_for(self, round: int) -> list[Prompt]:
        """Rounds walk through the file, which is shuffled anew each time it runs out."""
        prompts, size, seed = self.prompts, self.config.prompts_per_round, self.config.seed
        first, skipped = divmod((round - 1) * size, len(prompts))
        epochs = (random.Random(f"{seed} epoch {epoch}").sample(prompts, len(prompts)) for epoch in count(first))
        return list(islice(chain.from_iterable(epochs), skipped, skipped + size))

    def scored_replies(
        self, round: int, balanced: bool, journals: Sequence[Path | None], seconds: dict[str, float]
    ) -> list[list[Sample]]:
        """k replies to each of a round's prompts, with their rewards. The time of each phase goes into `seconds`."""
        prompts, k, settings = self.prompts_for(round), self.config.k, self.config.sampling(self.config.k)
        if balanced and self.chat.switch:
            prompts, settings = in_both_modes(prompts, self.chat.switch, k // 2), settings.sampling(k // 2)
        with speed.timed(seconds, "sample"):
            replies = sample(self.sampler, prompts, settings, round, journals[0])
        self.sampler.release()  # its weights are about to go stale, and their room is of use
        with speed.timed(seconds, "reward"):
            rows = score(self.reward, [reply.row for reply in replies], k, journals[1])
        replies = [Sample(without_hidden_tests(row), reply.example) for row, reply in zip(rows, replies, strict=True)]
        return [replies[start : start + k] for start in range(0, len(replies), k)]

    def save_held_out(self, after: int) -> None:
        """Replies after this many rounds. eval.py grades them, so no judge enters the training loop."""
        if self.held_out:
            replies = sample(self.sampler, self.held_out, self.config.sampling(1), -1 - after)
            rows = [without_hidden_tests(reply.row) | {"dpo_round": after} for reply in replies]
            ranks.once(partial(write_rows, self.run.folder / "held-out" / f"round-{after}.jsonl", rows))

    def remaining(self, state: Progress) -> Iterator["Round"]:
        """Before each, the sampler gets the policy's weights. After each, the state is saved if that is due.

        After the last, the model is saved.
        """
        config, left = self.config, range(state.position.get("round", 1), self.config.rounds + 1)
        replies = len(left) * config.prompts_per_round * config.k
        say(f"{len(left)} rounds will sample {replies:,} replies, of up to {config.max_new_tokens:,} tokens each.")
        for number in left:
            round = Round(self, state, number)
            if state.position:
                copy_weights(state.model, self.sampler)
            if not round.resumed:
                self.save_held_out(number - 1)
            yield round
            if config.keep_every and number % config.keep_every == 0 and number < config.rounds:
                state.save_model(f"model-round-{number}")
            state.reached({"round": number + 1}, {"round": number} | round.metrics, ahead=round.seconds["sample"])
        if self.held_out:
            copy_weights(state.model, self.sampler)
            self.save_held_out(config.rounds)
        state.finish()


class Round:
    """One rollout, and one pass of updates over it. A run that stopped inside it goes through it again from the top,
    with the same replies, and skips the updates that were made.
    """

    def __init__(self, rounds: Rounds, state: Progress, number: int) -> None:
        self.rounds, self.state, self.number, self.run = rounds, state, number, rounds.run
        self.done: list[Row] = list(state.position.get("updates", []))  # each update's figures
        self.resumed = bool(self.done or ranks.once(self.run.journals(number)[0].exists))
        self.marks = state.trainee.marks()
        self.seconds: dict[str, float] = {}  # by phase
        self.metrics: Row = {}  # its line of metrics.jsonl
        self.figures: Row = {}  # of the update in hand

    def scored_replies(self, balanced: bool = False, needs_both_modes: bool = True) -> list[list[Sample]]:
        """A first round that shows that no choice of mode can be learned ends the run, and leaves nothing to resume."""
        groups = self.rounds.scored_replies(self.number, balanced, self.run.journals(self.number), self.seconds)
        modes = ({reply.thinks for reply in group if not reply.row["format_error"]} for group in groups)
        if needs_both_modes and not self.state.position and all(len(found) < 2 for found in modes):
            ranks.once(partial(remove, self.run.scratch))
            rates = describe(metrics.rates(list(chain(*groups))))
            advice = "raise --max-new-tokens if replies are cut off, give --balanced if one mode is rare, or run sft.py"
            raise UserError(f"no prompt got a well-formed reply in both modes ({rates}): {advice}")
        return groups

    def save_replies(self, groups: list[list[Sample]]) -> None:
        path = self.run.folder / "samples" / f"round-{self.number}.jsonl"
        ranks.once(partial(write_rows, path, (reply.row for reply in chain(*groups))))

    def updates(self, items: list[T], size: int) -> Iterator[list[T]]:
        """The items, `size` at a time. After each update, the state is saved if that is due."""
        too_early = "a kept value changed before the round's updates, which a resume would repeat: change it after them"
        require(self.state.trainee.marks() == self.marks, too_early)
        starts, began = range(len(self.done) * size, len(items), size), now()
        for start in (bar := progress("update", len(starts), "updates", starts)):
            self.figures = {}
            yield items[start : start + size]
            self.done.append(self.figures)
            bar.set_postfix_str(describe(metrics.shown(self.figures)), refresh=False)
            line = {"update": self.state.header["update_lines"] + 1, "round": self.number} | self.figures
            self.state.reached({"round": self.number, "updates": list(self.done)}, update=line)
        self.seconds["update"] = now() - began

    def log_update(self, figures: Row) -> None:
        """They make a line of updates.jsonl, and their means over the round go to metrics.jsonl."""
        self.figures |= figures

    def log(self, groups: list[list[Sample]], trained: list[Example], own: Row) -> None:
        """The round's line of metrics.jsonl, with the trainer's `own` figures beside the usual ones."""
        replies, config = list(chain(*groups)), self.rounds.config
        usual, own = metrics.of_replies(replies), metrics.of_updates(self.done) | own
        sampled = sum(reply.row["tokens"] for reply in replies)
        pace: Row = speed.round_rates(self.rounds.source.config, self.run.dtype, self.seconds, sampled, trained)
        pace = dict.fromkeys(pace) if self.resumed else pace  # part of the work was not timed
        self.metrics = {"replies": len(replies)} | usual | metrics.by_domain(replies) | own | pace

        left = pace["seconds"] and timedelta(seconds=int(pace["seconds"] * (config.rounds - self.number)))
        say(describe({"round": self.number} | {name: usual[name] for name in metrics.MAIN} | metrics.shown(own)))
        for line in (*metrics.in_words(replies), describe(pace | {"time_left": left})):
            say(f"    {line}")
        if not self.done:
            say(f"No updates: every prompt's replies tied or were malformed. {describe(metrics.rates(replies))}")
        if damage := ranks.once(lambda: metrics.damage(replies, self.run.folder / "metrics.jsonl")):
            say(f"WARNING: {damage}. Training may be damaging the replies: try a lower --lr.")
