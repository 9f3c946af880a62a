"""A gateway's log may keep a request's settings further down. We read no such layout, and refuse it by name."""

from collections.abc import Iterator
from typing import Any

from text import fields
from text.chats import Unusable
from text.rows import Row

SHAPING = {"tools", "chat_template_kwargs", *fields.UNSUPPORTED} - {"image", "video", "audio", "refusal", "documents"}
MODE_SETTERS: dict[str | int, type] = {"reasoning": dict, "thinking": dict, "think": bool}
PAYLOADS = {
    *fields.NESTED,
    *fields.CHATS,
    *fields.REPLIES,
    "chosen",
    "rejected",
    "completions",
}  # which are not settings


def settings_in(value: Any) -> Iterator[tuple[Any, Any]]:
    """The fields at any depth that would shape a prompt, or set its mode."""
    for name, inner in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        if name in SHAPING or isinstance(inner, MODE_SETTERS.get(name, ())):
            yield name, inner
        else:
            yield from settings_in(inner)


def refuse_settings(row: Row) -> None:
    """One that only repeats the row's own, or that changes nothing, may stay."""
    for name, value in settings_in({name: value for name, value in row.items() if name not in PAYLOADS}):
        harmless = row.get(name) if name in fields.TEMPLATED else None, fields.NO_EFFECT.get(name)
        if (value or value is False) and value not in harmless:
            raise Unusable(f"'{name}' would change the prompt or its mode, and is not supported where this row has it")
