"""What a round logs about its replies and its updates."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, pstdev

from runtime.log import describe
from text.chats import conversation
from text.prompts import Sample
from text.rows import Row, domain, grouped

MAIN = ("think_rate", "p_think", "reward")  # which are logged for each domain too
QUIET = {"replies", "pairs", "updates", "grad_norm", "chosen_log_ratio", "rejected_log_ratio"}  # not on the terminal
QUIET |= {"switch_margin", "body_margin"}


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def of_replies(replies: list[Sample]) -> Row:
    metrics = {"think_rate": mean(reply.thinks for reply in replies)}
    metrics |= {name: mean(reply.row.get(name) for reply in replies) for name in ("p_think", "reward")}
    for mode in ("think", "direct"):
        rows = [reply.row for reply in replies if reply.row["mode"] == mode]
        metrics[f"{mode}_reward"] = mean(row["reward"] for row in rows)
        metrics[f"{mode}_tokens"] = mean(row["tokens"] for row in rows)
        metrics[f"{mode}_cut_off_rate"] = mean(row["finish"] == "length" for row in rows)
        metrics[f"{mode}_format_error_rate"] = mean(row["format_error"] is not None for row in rows)
    return metrics


def domains(replies: list[Sample]) -> dict[str, Row]:
    parts = grouped(replies, lambda reply: domain(reply.row).casefold())
    figures = {name: of_replies(parts[name]) for name in sorted(parts) if name != "none" or len(parts) > 1}
    return {name: {key: part[key] for key in MAIN} for name, part in figures.items()}


def by_domain(replies: list[Sample]) -> Row:
    """With names such as think_rate/maths."""
    return {f"{key}/{name}": value for name, part in domains(replies).items() for key, value in part.items()}


def shown(figures: Row) -> Row:
    return {name: value for name, value in figures.items() if name not in QUIET}


def in_words(replies: list[Sample]) -> list[str]:
    """For the terminal: a line for each of the first few domains, and one short sample."""
    row = replies[0].row
    texts = {"prompt": conversation(row)[-1]["content"], "thought": row["thought"], "answer": row["response"]}
    sample = describe({name: repr(text[:48] + "…" * (len(text) > 48)) for name, text in texts.items()})
    return [*[f"{name!r}: {describe(part)}" for name, part in domains(replies).items()][:24], sample]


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
