"""A reply's life: a Prompt of token ids, a Sequence while the sampler extends it, and a finished Sample."""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from ops.packing import Example
from runtime.log import UserError, require
from runtime.settings import Mode, Sampling
from text.chats import conversation, template_options
from text.dial import Choice
from text.rows import Row, refuse
from text.template import Chat, Switch

MAX_OVERRUN = 8  # tokens. A thought of broken bytes must end too


@dataclass(frozen=True)
class Prompt:
    row: Row
    mode: Mode
    ids: list[int]
    opening: list[int]  # the start of the reply, where the mode fixes it
    choice: Choice | None = None  # the dial's way to pick the mode
    first_sample: int = 0  # the number of its first reply, if its row has replies in another mode too
    key: str = ""  # names its stream of random numbers, in place of its place in a list
    spent: int = 0  # tokens of its opening that were drawn earlier, and so count towards its limit


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    rng: random.Random  # its own stream, so its batch cannot change its reply
    ids: list[int]  # the prompt and the reply so far
    limit: int  # the length at which it is cut off
    forced: list[int]  # its next tokens, whatever is drawn
    deadline: int = 0  # the length at which a thinking budget closes the thought
    prefix: list[int] = field(default_factory=list)  # what its answer will begin with, until that is written
    pages: list[int] = field(default_factory=list)  # of the cache
    think_logit: float | None = None
    budgeted: bool = False
    overrun: int = 0  # tokens past the budget, to finish a character
    done: bool = False

    @property
    def reply(self) -> list[int]:
        return self.ids[len(self.prompt.ids) :]

    def has_replied(self, ids: list[int]) -> bool:
        """Is this the whole reply so far?"""
        return len(self.ids) == len(self.prompt.ids) + len(ids) and self.reply == ids

    def free_steps(self, shared: int) -> int:
        """How many tokens it can draw in a row with no help from the host, if its switch follows `shared` tokens."""
        if self.forced or self.prefix or len(self.ids) - len(self.prompt.ids) <= shared:
            return 1
        return min(stop for stop in (self.limit, self.deadline) if stop > len(self.ids)) - len(self.ids)

    def extend(self, drawn: list[int], chat: Chat) -> None:
        for token in drawn:
            self.ids.append(self.forced.pop(0) if self.forced else token)
            self.done = self.ids[-1] in chat.stop_ids or len(self.ids) == self.limit
            if self.done:
                break
            if len(self.ids) == self.deadline and chat.is_thinking(self.reply):
                self.close_thought(chat)
            if self.prefix and self.ids[-1] == chat.end_think_id:
                self.forced, self.prefix = chat.closing[1:] + self.prefix, []

    def close_thought(self, chat: Chat) -> None:
        """As the model itself would: after a whole character, and with no second line break."""
        text = chat.decode(self.reply[-MAX_OVERRUN:])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and self.overrun < MAX_OVERRUN:
            self.deadline, self.overrun = self.deadline + 1, self.overrun + 1
        else:
            self.forced, self.budgeted = ([] if text.endswith("\n") else chat.newline) + chat.closing, True

    def fields(self, chat: Chat) -> Row:
        """What a samples file says of the reply."""
        prompt, logit = self.prompt, self.think_logit
        return {
            "think_logit": logit,
            "p_think": None if logit is None else sigmoid(logit),
            "tokens": len(self.reply) - len(prompt.opening),
            "opening_tokens": len(prompt.opening),
            **vars(chat.parse(self.reply, prompt.mode)),
            "budgeted": self.budgeted,
            "asked": None if prompt.mode == "auto" else prompt.mode,
        } | ({"key": prompt.key} if prompt.key else {})


@dataclass(frozen=True)
class Sample:
    row: Row  # as in a samples file
    example: Example  # the ids that were sampled, which their text might not encode back to

    @staticmethod
    def of(prompt: Prompt, number: int, fields: Row, ids: np.ndarray | list[int], unscored: range) -> "Sample":
        row = prompt.row | {"sample": prompt.first_sample + number} | fields
        return Sample(row, Example(np.asarray(ids, dtype=np.int32), len(prompt.ids), unscored))

    @property
    def thinks(self) -> bool:
        return self.row["mode"] == "think"


def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(min(-x, 700)))  # exp overflows soon after 700


def deadline(prompt: Prompt, chat: Chat, budget: int | None) -> int:
    """The length at which its thought has used up the budget, or 0."""
    if not budget or chat.end_think_id is None:
        return 0
    return len(prompt.ids) + (len(chat.switch.think) if chat.switch else 1) + budget


def closing_places(prompt: Prompt, ids: list[int], chat: Chat, budget: int | None) -> range:
    """The places from the deadline up to the answer, which a budget wrote."""
    start = deadline(prompt, chat, budget)
    end = [*ids, chat.end_think_id].index(chat.end_think_id, start) + len(chat.closing)
    return range(start, min(end, len(ids)) if start else 0)


def started(prompt: Prompt, key: str, settings: Sampling, chat: Chat, context: int) -> Sequence:
    """`key` names its stream of random numbers."""
    limit = min(len(prompt.ids) + len(prompt.opening) + settings.max_new_tokens - prompt.spent, context)
    forced = chat.switch.shared if chat.switch and prompt.choice else prompt.opening
    prefix = chat.encode(settings.answer_prefix) if settings.answer_prefix else []
    if not chat.switch and (chat.end_think_id is None or chat.end_think_id in forced):  # no thought can come first
        forced, prefix = forced + prefix, []
    rng, due = random.Random(f"{settings.seed} {prompt.key or key}"), deadline(prompt, chat, settings.think_budget)
    return Sequence(prompt, rng, list(prompt.ids), limit, list(forced), due, prefix)


def encode_prompt(row: Row, chat: Chat, context: int, mode: Mode) -> Prompt:
    ids, opening = chat.prompt(conversation(row), mode, template_options(row))
    length = len(ids) + len(opening)
    require(length < context, f"a prompt of {length} tokens leaves no room in a context of {context}")
    return Prompt(row, mode, ids, opening)


def encode_prompts(rows: list[Row], chat: Chat, context: int, mode: Mode, path: str | None = None) -> list[Prompt]:
    prompts: list[Prompt] = []
    try:
        prompts.extend(encode_prompt(row, chat, context, mode) for row in rows)
    except UserError as error:
        refuse(path, len(prompts), str(error))
    return prompts


def in_both_modes(prompts: list[Prompt], switch: Switch, k: int) -> list[Prompt]:
    """Each prompt twice, to be sampled k times in each mode: first made to think, and then not to."""
    starts: dict[Mode, int] = {"think": 0, "direct": k}
    both = product(prompts, starts)
    return [replace(one, mode=mode, opening=switch.opening(mode), first_sample=starts[mode]) for one, mode in both]


def per_row(prompts: list[Prompt], k: int) -> int:
    """Replies, in both modes together."""
    return k + max(prompt.first_sample for prompt in prompts)


def job_groups(prompts: list[Prompt], k: int) -> list[int]:
    """Which replies go to one rank together: a few to the same row, which share a prefill.

    If the row is sampled in both modes, each group has one thought, so that no rank gets more than its share of them.
    """
    replies = per_row(prompts, k)
    parts = k if replies > k else math.ceil(k / 2)
    return [job // replies * parts + job % replies % parts for job in range(k * len(prompts))]


def answers(prompts: list[Prompt], k: int, job: int, result: tuple[Row, list[int]]) -> bool:
    """Is a saved reply one to this job's prompt? If not, the prompts have shifted since, and it is sampled again."""
    return job < k * len(prompts) and result[1][: len(prompts[job // k].ids)] == prompts[job // k].ids
