"""The README.md of a saved model: how it was made, and how to use its modes."""

import json
from pathlib import Path
from typing import Any

import jinja2

from text.template import Chat

CARD = jinja2.Template(Path(__file__).with_name("card.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True)


def card(command: str, settings: dict[str, Any], chat: Chat, adapter: bool = False) -> str:
    """A request makes a model think with `force_thinking`, unless its own template does that by `enable_thinking`."""
    form, exported = chat.switch and chat.switch.form, chat.exported_template()
    facts: dict = {"form": form, "new_template": exported != chat.template, "stops": "{% set whole %}" in str(exported)}
    facts["flag"] = "force" if "force_thinking" in str(exported) else "enable"
    return CARD.render(facts, command=command, settings=settings, shown=json.dumps(settings, indent=2), adapter=adapter)
