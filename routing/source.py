"""The model that is to be edited, as the fit sees it: its sampler, its states, and its last block."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ops.packing import Example
from routing import foreign, strangers
from routing.block import LastBlock
from routing.labels import FEWEST, Labels, copies_of
from routing.neurons import fit_guard
from routing.probe import Probe
from routing.states import Reader, ReplyStates, States, example_of, read_states, reply_states
from runtime.log import UserError, require
from sample import Sampler
from text.rows import Row
from text.template import Chat
from weights.architecture import Json, is_ours, model_config
from weights.checkpoint import Checkpoint

EXIT_NEURON = "early_exit_neuron"  # in the config.json of a model that has one
EXCERPT, EXCERPT_TOKENS = 400, 3500  # characters of each thought and answer, and tokens of them all


def require_editable(settings: Json, has_replies: bool, early_exit: bool) -> None:
    """What can be told before the weights are fetched."""
    require(EXIT_NEURON not in settings, "this model closes its thoughts early: give the one that it was made from")
    if is_ours(settings):
        require(not model_config(settings).num_experts, foreign.NO_PLACE)
        require("mlp" not in model_config(settings).biased, "an MLP with biases is not supported: use dpo_tr.py")
    else:
        require(not early_exit, f"--early-exit needs a model that we run ourselves, not a {settings.get('model_type')}")
        require(has_replies, f"we cannot sample from this {settings.get('model_type')}: serve it, and give --url")


def require_hybrid(chat: Chat) -> None:
    if not chat.switch and (flag := re.search(r"(?:if|not|set)\s+((?!enable_)\w*thinking\w*)", chat.template or "")):
        line = f"{{% set {flag[1]} = enable_thinking is not false %}}"
        raise UserError(
            f"this template's flag is `{flag[1]}`, and we can set only `enable_thinking`: put {line} at its top"
        )
    require(chat.switch, "this model's template has no switch, so it is not a hybrid: run sft.py first")


@dataclass(frozen=True)
class Evidence:
    """The states that a fit rests on. Both sets hold the user's prompts first, and then the strangers."""

    fitted: ReplyStates
    unseen: ReplyStates  # kept for the check
    familiar: States  # at the switch of each of the user's prompts
    guard: Probe | None
    strange_breaks: States  # in the thoughts on strangers, where the exit should stay shut
    unseen_strange_breaks: States


class SourceModel:
    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self.checkpoint, self.chat, self.context, self.dtype = checkpoint, checkpoint.chat, checkpoint.context, dtype
        self.is_ours = is_ours(checkpoint.settings)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.checkpoint, self.dtype)

    @cached_property
    def in_transformers(self) -> tuple[Reader, LastBlock]:
        return foreign.load(self.checkpoint, self.dtype)

    @cached_property
    def block(self) -> LastBlock:
        return LastBlock.of(self.checkpoint) if self.is_ours else self.in_transformers[1]

    def states(self, examples: list[Example]) -> Iterator[States]:
        return read_states(self.sampler.model.model, examples) if self.is_ours else self.in_transformers[0](examples)

    def examples(self, rows: list[Row]) -> list[Example]:
        return [example_of(self.chat, self.context, row) for row in rows]

    def states_of_groups(self, groups: list[list[Row]], tokens: int) -> ReplyStates:
        """The longest thought and answer run whole. The rest are excerpts, to have tokens from many prompts."""
        rows = [row for group in groups for row in {(row["thought"], row["response"]): row for row in group}.values()]
        longest = [max(rows, key=lambda row: len(row[part])) for part in ("thought", "response")]
        excerpts = self.examples(
            [row | {part: row[part][:EXCERPT] for part in ("thought", "response")} for row in rows]
        )
        count = np.searchsorted(np.cumsum([example.reply_length for example in excerpts]), tokens)
        copies = list(map(copies_of, groups))
        replies = self.examples(longest) + excerpts[:count]
        return reply_states(self.states, self.chat, [group[0] for group in groups], copies, replies)

    def states_of_strangers(self, prompts: list[Row], replies: list[Row]) -> ReplyStates:
        return reply_states(self.states, self.chat, prompts, [1] * len(prompts), self.examples(replies))

    def evidence(self, labels: Labels) -> Evidence:
        fitted = self.states_of_groups(labels.groups[: labels.fitted], EXCERPT_TOKENS)
        unseen = self.states_of_groups(labels.groups[labels.fitted :], EXCERPT_TOKENS // 4)
        familiar, guard = (fitted + unseen).at_switch, None
        strange, unseen_strange = (self.states_of_strangers(*part) for part in strangers.split(labels.rows))
        if len(unfamiliar := (strange + unseen_strange).at_switch) >= FEWEST:
            guard = fit_guard(familiar, unfamiliar, (fitted + strange).elsewhere)
        if not guard:  # then a stranger may get either mode, so long as it gets no junk
            strange, unseen_strange = (replace(part, copies=0 * part.copies) for part in (strange, unseen_strange))
        return Evidence(
            fitted + strange, unseen + unseen_strange, familiar, guard, strange.breaks, unseen_strange.breaks
        )
