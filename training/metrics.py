"""What a round logs about its replies and its updates."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, pstdev

from text.prompts import Sample
from text.rows import Row


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def of_replies(replies: list[Sample]) -> Row:
    metrics = {
        "think_rate": mean(reply.thinks for reply in replies),
        "p_think": mean(reply.row.get("p_think") for reply in replies),
        "reward": mean(reply.row["reward"] for reply in replies),
    }
    for mode in ("think", "direct"):
        rows = [reply.row for reply in replies if reply.row["mode"] == mode]
        metrics[f"{mode}_reward"] = mean(row["reward"] for row in rows)
        metrics[f"{mode}_tokens"] = mean(row["tokens"] for row in rows)
        metrics[f"{mode}_cut_off_rate"] = mean(row["finish"] == "length" for row in rows)
        metrics[f"{mode}_format_error_rate"] = mean(row["format_error"] is not None for row in rows)
    return metrics


def rates(replies: list[Sample]) -> Row:
    return {name: rate for name, rate in of_replies(replies).items() if name.endswith("_rate")}


def damage(replies: list[Sample], log: Path) -> str | None:
    """Has a mode's reward fallen since the first round, by more than noise and by half its spread?"""
    with open(log) as file:
        first, spread = json.loads(file.readline() or "{}"), pstdev(reply.row["reward"] for reply in replies)
    for mode in ("think", "direct"):
        rewards = [reply.row["reward"] for reply in replies if reply.row["mode"] == mode]
        was = first.get(f"{mode}_reward")
        if len(rewards) >= 16 and was is not None and was - fmean(rewards) > spread * max(0.5, 4 / len(rewards) ** 0.5):
            return f"the reward of {mode} replies has fallen from {was:.3g} in round 1 to {fmean(rewards):.3g}"
    return None


def of_updates(updates: list[Row]) -> Row:
    names = dict.fromkeys(["loss", "grad_norm", *(name for update in updates for name in update)])
    return {"updates": len(updates)} | {name: mean(update.get(name) for update in updates) for name in names}
