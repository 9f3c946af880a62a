"""Graded replies to means: overall, by domain and by round, with bootstrap intervals.

The prompt is the unit. Its k replies are averaged first, which makes the score pass@1, and the
bootstrap draws whole prompts, because replies to one prompt are not independent.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from report import draws, style, with_interval
from text.rows import Row, domain, grouped

Replies = list[Row]  # to one prompt
Measure = Callable[[Row], tuple[float | None, float]]  # a reply's value, if it has one, and its weight


def all_tokens(row: Row) -> float | None:
    """A forced opening counts as the model's own would. Files from before it was recorded forced one token."""
    return None if row["tokens"] is None else row["tokens"] + row.get("opening_tokens", 1 if row.get("asked") else 0)


MEASURES: dict[str, Measure] = {
    "score": lambda row: (row["reward"], 1),
    "think_rate": lambda row: (row["mode"] == "think", 1),
    "mean_tokens": lambda row: (all_tokens(row), 1),
    "format_error_rate": lambda row: (row["format_error"] is not None, 1),
    "cut_off_rate": lambda row: (row["finish"] == "length", 1),
}
TASK_MEASURES: dict[str, dict[str, Measure]] = {
    "judge": {"score": lambda row: (row["reward"], row["judge_weight"])},
    "ifeval": {
        "loose_score": lambda row: (all(row["loose"]), 1),
        "instruction_score": lambda row: (np.mean(row["strict"]), len(row["strict"])),
        "loose_instruction_score": lambda row: (np.mean(row["loose"]), len(row["loose"])),
    },
}


def random_router(direct: np.ndarray, think: np.ndarray, rate: np.ndarray | float) -> np.ndarray:
    """Any mean, such as the score, if this share of the prompts think and a coin chooses which."""
    return direct + rate * (think - direct)


def affordable_rate(direct: np.ndarray, think: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The rate at which that router spends these tokens, given each mode's."""
    return np.divide(tokens - direct, think - direct, out=np.ones_like(tokens), where=think != direct).clip(0, 1)


def resampled(count: int, seed: int = 0) -> np.ndarray:
    """[1 + RESAMPLES, count]: all the draws at once, as each prompt's share of the mean."""
    return np.array(list(draws(count, seed))) / count


def estimate(prompts: list[Replies], measure: Measure) -> tuple[float | None, list[float] | None]:
    """A weighted mean and its 95% interval."""
    sums = []
    for replies in prompts:
        if known := [(value * weight, weight) for value, weight in map(measure, replies) if value is not None]:
            sums.append([sum(column) / len(known) for column in zip(*known, strict=True)])
    if not sums:
        return None, None
    columns = np.array(sums).T.copy()  # [2, prompts], and contiguous for speed
    totals, weights = np.array([columns @ times for times in draws(len(sums))]).T
    mean, *interval = with_interval(totals / weights)
    return mean, interval


def measured(prompts: list[Replies], task: str) -> Row:
    estimates = {name: estimate(prompts, measure) for name, measure in (MEASURES | TASK_MEASURES.get(task, {})).items()}
    if task == "judge" and "baseline_style" in prompts[0][0]:  # a server's verdicts, which may favour a style
        estimates["style_controlled_score"] = style.controlled([row for replies in prompts for row in replies])
    result: Row = {name: mean for name, (mean, _) in estimates.items()}
    result |= {"prompts": len(prompts), "samples": sum(map(len, prompts))}
    logits = [replies[0]["think_logit"] for replies in prompts if isinstance(replies[0].get("think_logit"), float)]
    result["mean_think_logit"] = float(np.mean(logits)) if logits else None
    if task == "judge":
        result["missing_verdicts"] = sum(row["reward"] is None for replies in prompts for row in replies)
    return result | {"intervals": {name: interval for name, (_, interval) in estimates.items()}}


def format_errors(rows: list[Row]) -> Row:
    """For each mode, the share of its replies with each kind of error. A forced reply is in the mode asked for."""
    result = {}
    for mode, replies in grouped(rows, lambda row: row.get("asked") or row["mode"]).items():
        kinds = Counter(str(row["format_error"]) for row in replies if row["format_error"])
        result[mode] = {kind: count / len(replies) for kind, count in kinds.most_common()}
    return result


def summarise(rows: list[Row], task: str) -> Row:
    """Of a run's held-out replies, the last round's results, with every round's beside them."""

    def one_round(rows: list[Row]) -> Row:
        prompts = list(grouped(rows, lambda row: row["prompt_number"]).values())
        domains = grouped(prompts, lambda replies: domain(replies[0]).casefold())  # Easy and easy are one
        by_domain = {domain(part[0][0]): measured(part, task) for part in domains.values()}
        return measured(prompts, task) | {"format_errors": format_errors(rows), "by_domain": by_domain}

    rounds = grouped(rows, lambda row: row.get("dpo_round"))
    if None in rounds:
        return one_round(rows)
    by_round = {number: one_round(rounds[number]) for number in sorted(rounds)}
    return by_round[max(rounds)] | {"by_round": by_round}
