"""Replies that exist already, ours or another program's: what they say, and which prompt each one answers."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from runtime.log import require
from text import chats
from text.chats import check_length, conversation, first_of, plain, reply_beside, said, tidied, turns
from text.fields import CHATS, PROMPTS, THOUGHTS
from text.rows import Row, grouped, read_rows, whole

KEPT = ("sample", "think_logit", "p_think", "thought_tokens", "opening_tokens", "asked", "budgeted", "dpo_round")


def reply_fields(row: Row) -> Row:
    """What sample.py would have written, from a tidied row. A reply from elsewhere has no count of tokens."""
    beside = isinstance(row.get("response"), str) or first_of(row, (*CHATS, *PROMPTS)) is None
    *_, last = reply_beside(row, [{"role": "user"}] if beside else turns(row))
    require(last["role"] == "assistant", f"needs text as 'response'. Found {', '.join(row)}")
    chats.refuse_unsupported(last, {"tool_calls"})
    reply = said(last)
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


def from_arena(row: Row) -> Row:
    """Arena-Hard's answer files keep the text inside the last message."""
    match row:
        case {"uid": uid, "messages": [*_, {"content": {"answer": answer}}]}:
            return {"id": uid, "response": answer}
    return tidied(row)


def id_of(row: Row) -> str | None:
    return None if row.get("id") in (None, "") else whole(row["id"])


def text_of(row: Row) -> tuple[str, ...]:
    """What tells one prompt from another."""
    options = [json.dumps(options, sort_keys=True)] if (options := chats.template_options(row)) else []
    return (*(plain(chats.shown(turn)) for turn in conversation(row)), *options)


def join(prompts: list[Row], paths: Iterable[str | Path]) -> tuple[list[list[Row]], int]:
    """Each prompt's replies, found by id or else by text, and the number of replies to other prompts."""
    numbers, ids, texts = range(len(prompts)), list(map(id_of, prompts)), list(map(text_of, prompts))
    fitting = grouped(numbers, lambda n: (ids[n], texts[n]))  # by what a reply gives: both, an id, or a text
    fitting |= grouped(numbers, lambda n: (ids[n], None)) | grouped(numbers, lambda n: (None, texts[n]))
    has_ids, served = any(name is not None for name in ids), Counter[tuple]()

    def match(row: Row) -> tuple[int | None, Row]:
        row = from_arena(row)
        name = id_of(row) if has_ids else None
        key = name, text_of(row) if name is None or first_of(row, (*CHATS, *PROMPTS)) else None
        if not (found := fitting.get(key)):
            require(name is None or (name, None) not in fitting, f"the id {name} belongs to another prompt in --data")
            return None, reply_fields(row)
        alike = served[key] or all(prompts[n] | {"id": None} == prompts[found[0]] | {"id": None} for n in found)
        require(alike, "this reply fits several different rows of --data: give each an 'id' of its own")
        served[key] += 1
        return found[(served[key] - 1) % len(found)], reply_fields(row)  # copies of a row take their replies in turn

    replies: list[list[Row]] = [[] for _ in prompts]
    strays = 0
    for path in paths:
        for found, reply in read_rows(path, match):
            if found is None:
                strays += 1
            else:
                replies[found].append(reply)
    return replies, strays
