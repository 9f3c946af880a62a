"""What scored replies say of each prompt: how much reward a thought gains, and how many tokens it costs."""

import math
import random
from statistics import fmean

import numpy as np

from report.summary import all_tokens, resampled
from runtime.log import require
from text.chats import prompt_row
from text.overlap import prompt_key
from text.replies import penalised
from text.rows import Row, grouped

MODES = ("direct", "think")
FEWEST = 20  # prompts that a fit needs


def labelled(row: Row) -> Row:
    row = prompt_row(row)
    kinds = {"asked": str, "reward": int | float, "tokens": int, "thought": str, "response": str}
    fits = all(isinstance(row.get(name), kind) for name, kind in kinds.items())
    require(fits and math.isfinite(row["reward"]), f"needs {', '.join(kinds)}, as switch.py writes them")
    require(type(row.get("copies", 1)) is int and row.get("copies", 1) > 0, "'copies' must be a whole number above 0")
    return row


def copies_of(group: list[Row]) -> int:
    """How many requests a prompt's replies stand for."""
    return sum(row.get("copies", 1) for row in group if row["asked"] == "think")


class Labels:
    """A row for each distinct prompt. Its copies are pooled, so that none can vouch for another in a validation."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows, groups = rows, grouped(rows, prompt_key).values()
        self.groups = [group for group in groups if {row["asked"] for row in group} == set(MODES)]
        random.Random(0).shuffle(self.groups)
        # A prompt that has recurred will recur, so the edit is fitted to it. Those seen once stand for new ones.
        self.groups.sort(key=lambda group: copies_of(group) == 1)
        self.rewards, self.tokens, cut_off = np.zeros((3, len(self.groups), len(MODES)))  # each mode's mean
        for n, group in enumerate(self.groups):
            values = np.array([penalised(group), list(map(all_tokens, group)), list(map(is_cut_off, group))])
            for m, mode in enumerate(MODES):
                means = values[:, [row["asked"] == mode for row in group]].mean(1)
                self.rewards[n, m], self.tokens[n, m], cut_off[n, m] = means
        self.fitted = len(self.groups) * 4 // 5  # the neurons are fitted to this many, and checked on the rest
        self.copies = np.array(list(map(copies_of, self.groups)))
        self.thoughts = np.array([sum(row["asked"] == "think" for row in group) for group in self.groups])
        self.gain, self.cost = (values[:, 1] - values[:, 0] for values in (self.rewards, self.tokens))
        # A thought that was cut off says only that the prompt is hard, so it is routed as if it had ended well.
        could_gain = np.minimum(self.rewards.max(initial=-np.inf) - self.rewards[:, 0], self.gain.max(initial=0))
        self.gain_if_finished = np.where(cut_off[:, 1] > 0.5, could_gain, self.gain)

    def weights(self, members: list[int] | slice = slice(None)) -> np.ndarray:
        """[1 + draws, members]: each prompt's share of the traffic, and then its share in each draw of a bootstrap."""
        weights = resampled(len(self.copies[members])) * self.copies[members]
        return weights / weights.sum(1, keepdims=True)

    def share(self, mode: str, field: str, value: object) -> float:
        return fmean(row.get(field) == value for row in self.rows if row["asked"] == mode)

    def fault(self) -> str | None:
        """Why nothing can be fitted to these, and what to do about it."""
        for mode, advice in {"think": "give --think-budget, or raise", "direct": "raise"}.items():
            if (cut_off := self.share(mode, "finish", "length")) > 0.5:
                return f"{cut_off:.0%} of the {mode} replies were cut off: {advice} --max-new-tokens"
            if (sound := self.share(mode, "format_error", None)) < 0.5:
                return f"{1 - sound:.0%} of the {mode} replies are malformed: see `format_error` in samples.jsonl"
        if not any(row["reward"] for row in self.rows):
            return "every reply's reward is 0: check that --reward suits the replies in samples.jsonl"
        return None


def is_cut_off(row: Row) -> bool:
    return row.get("finish") == "length"
