"""Replies that exist already, ours or another program's: what they say, and how their rewards compare."""

import math

from runtime.log import require
from text import chats
from text.chats import check_length, first_of, reply_beside, reply_text, turns
from text.fields import CHATS, PROMPTS, THOUGHTS
from text.rows import Row

KEPT = ("sample", "think_logit", "p_think", "thought_tokens", "opening_tokens", "asked", "budgeted", "dpo_round")


def reply_fields(row: Row) -> Row:
    """What sample.py would have written, from a row in our layout. A reply from elsewhere has no count of tokens."""
    beside = isinstance(row.get("response"), str) or first_of(row, (*CHATS, *PROMPTS)) is None
    *_, last = reply_beside(row, [{"role": "user"}] if beside else turns(row))
    require(last["role"] == "assistant", f"needs text as 'response'. Found {', '.join(row)}")
    chats.refuse_unsupported(last, {"tool_calls"})
    reply = reply_text(last)
    check_length(reply.answer)
    for name in ("tokens", "dpo_round"):
        require(isinstance(row.get(name), int | float | None), f"'{name}' must be a number")
    return {name: row[name] for name in KEPT if name in row} | {
        "tokens": row.get("tokens"),
        "mode": "think" if reply.thought or reply.error == "no </think>" or row.get("mode") == "think" else "direct",
        "thought": reply.thought,
        "response": reply.answer,
        "finish": "length" if reply.error == "cut off" else "stop",
        "format_error": row.get("format_error") or reply.error,
    }


def without_thought(row: Row) -> Row:
    """What a reward sees."""
    reply = reply_fields(row)
    seen = row | {name: reply[name] for name in ("response", "mode", "finish", "format_error")}
    return {name: value for name, value in seen.items() if name not in THOUGHTS}


def tied(values: list[float]) -> list[float]:
    """With those made equal that differ only by rounding, as 0.1 + 0.2 and 0.3 do."""
    return [next(first for first in values if math.isclose(first, own, rel_tol=1e-6, abs_tol=1e-12)) for own in values]


def penalised(replies: list[Row]) -> list[float]:
    """The rewards of one prompt's replies. A malformed one gets the least of them, or 0 if that is less."""
    least = min(0.0, *(reply["reward"] for reply in replies))
    return [least if reply.get("format_error") else reply["reward"] for reply in replies]
