"""Rewards for prompts with no gold answer. Each direct reply is measured against its prompt's thinking reply."""

import re
from collections.abc import Callable
from statistics import fmean

from graders import choice, exact, maths, prose
from report.judging import Judge
from runtime.log import require
from text.replies import text_of
from text.rows import Row, grouped

RELATIVE = ("agree", "judge")
SHORT = 160  # characters of a reply that is its own final answer
TOOL_CALL = re.compile(r"(?s)<tool_call>.*")


def words(text: str) -> str:
    return " ".join(re.sub(r"[*`]", "", text).casefold().split()).rstrip(".!")


def matcher(thinking: Row) -> Callable[[str], bool] | None:
    """Tells whether a reply has the same final answer as this one. None if this one has none, as prose has not."""
    text = thinking["response"]
    if call := TOOL_CALL.search(text):
        return lambda other: any(found.split() == call[0].split() for found in TOOL_CALL.findall(other))
    if letter := choice.chosen(text):
        return lambda other: choice.chosen(other) == letter
    bare, gold = exact.untagged(text), ", ".join(maths.final_boxes(text)[1]) or None
    if not gold and (len(bare) <= SHORT or prose.concludes(bare)):
        gold = prose.answer_in(bare, str(thinking.get("prompt") or thinking["messages"]), in_words=False)
    if gold:
        return lambda other: words(other) == words(text) or maths.grade(thinking | {"answer": gold}, other)
    return (lambda other: words(exact.untagged(other)) == words(bare)) if len(bare) <= SHORT else None


def thinking_replies(rows: list[Row]) -> list[Row]:
    """For each row, the thinking reply that was sampled with it."""
    keys = [(row.get("prompt_number"), text_of(row)) for row in rows]
    thinking = grouped((n for n, row in enumerate(rows) if row["asked"] == "think"), keys.__getitem__)
    require(thinking.keys() == set(keys), "every prompt needs a thinking reply")
    return [rows[thinking[key][0]] for key in keys]


def agreement(rows: list[Row]) -> list[Row]:
    """1 or 0. Where the thinking reply has no final answer, no direct one agrees, so such prompts go on thinking."""
    matchers = [None if rival.get("format_error") else matcher(rival) for rival in thinking_replies(rows)]
    pairs = list(zip(rows, matchers, strict=True))
    prose_share = fmean(
        [not same for row, same in pairs if row["asked"] == "think" and not row.get("format_error")] or [0]
    )
    require(
        prose_share <= 0.5, f"{prose_share:.0%} of the replies are prose, with no final answer: give --reward judge"
    )
    return [
        row | {"reward": float(row["asked"] == "think" or bool(same and same(row["response"])))} for row, same in pairs
    ]


def judged(judge: Judge, rows: list[Row]) -> list[Row]:
    """The share of its games that a reply wins. A thinking reply ties with itself. A rare missing verdict is a loss."""
    pairs = [pair for pair in zip(rows, thinking_replies(rows), strict=True) if pair[0]["asked"] == "direct"]
    scores = [verdict["reward"] for verdict in judge([row for row, _ in pairs], [rival for _, rival in pairs])]
    missing = (
        f"the judge gave no verdict on {scores.count(None)} of {len(scores)} replies: a rerun asks for those again"
    )
    require(scores.count(None) <= 0.05 * len(scores), missing)
    direct = iter(scores)
    return [row | {"reward": (next(direct) or 0.0) if row["asked"] == "direct" else 0.5} for row in rows]
