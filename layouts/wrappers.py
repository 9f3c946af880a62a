"""Rows as APIs, logs and tables hold them: inside a wrapper, with keys in any case, or with lists as text."""

import json
import re
from contextlib import suppress

from layouts.replies import text_and_thought
from text import fields
from text.chats import Unusable
from text.rows import Row

WRAPPING = ("custom_id", "body", "params", "request", "result")


def from_output(items: list) -> Row:
    """A reply of OpenAI's Responses API. It thought if it has a `reasoning` item, whose text may be withheld."""
    parts: dict[str, list] = {"message": [], "reasoning": []}
    for item in items:
        match item:
            case {"type": "message" | "reasoning" as kind}:
                parts[kind] += [item.get("content") or item.get("summary")]
            case _:
                raise Unusable("a reply holds a tool call, or another item that is not text")
    text, thought = ("".join(text_and_thought(part, "")[0] for part in parts[kind]) for kind in parts)
    return {"response": text} | ({"thought": thought, "mode": "think"} if parts["reasoning"] else {})


def unwrapped(row: Row) -> Row:
    """The request or the reply inside a row of a batch API's file, or of a server's log."""
    rest = {name: value for name, value in row.items() if name not in WRAPPING}
    rest |= {"id": row["custom_id"]} if "custom_id" in row else {}
    match row:
        case (
            {"body": {"messages": _} as sent}
            | {"params": {"messages": _} as sent}
            | {"request": {"messages": _} as sent}
        ):
            return unwrapped(sent | rest)
        case {"response": {"body": {"choices": [dict() as reply]}} | {"choices": [dict() as reply]}}:
            return rest | {"response": reply.get("message", reply.get("text")), "finish": reply.get("finish_reason")}
        case {"object": "chat.completion" | "text_completion", "choices": [_] as choices}:  # whose id is the server's
            return unwrapped(rest | {"id": row.get("custom_id"), "choices": None, "response": {"choices": choices}})
        case {"response": {"body": {"object": "response", "output": list(output), "status": status}}}:
            return rest | from_output(output) | {"finish": "stop" if status == "completed" else "length"}
        case {"result": {"message": {"content": _} as message}}:
            return rest | {"response": message}
        case {"custom_id": name, "response": dict() | None} | {"custom_id": name, "result": _}:
            raise Unusable(f"the request {name} failed, or does not hold exactly one reply: ask it again, or remove it")
    return row


def with_our_keys(row: Row) -> Row:
    """The keys that we know in lower case, and their lists and numbers decoded if a table made them text."""
    result = {}
    for key, value in unwrapped(row).items():
        name = key.strip().casefold()
        name = name if name in fields.KNOWN and name not in row else key
        if isinstance(value, str) and name in fields.IN_CELLS:
            with suppress(ValueError, RecursionError):
                value = json.loads(value) if name in fields.LISTS or re.fullmatch(r"-?\d+", value) else float(value)
        result[name] = value
    return result
