"""Text unlike the user's. The guard must know it from theirs, and every gate must stay shut in it.

    invented prompts   what the model itself writes in place of the user's last turn
    trials             its replies to the chats of trials.json: tools, JSON, code, other languages and so on

Both are kept with the sampled rows, so that a later fit samples nothing.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runtime.log import UserError, require
from runtime.settings import Sampling
from text.chats import Message, conversation, template_options
from text.prompts import Prompt, Sample, encode_prompt, in_both_modes
from text.rows import Row
from text.template import Chat

INVENTED, INVENTED_TOKENS = 128, 28  # how many prompts the model makes up, and how long they are
TRIAL_TOKENS = 256  # of a reply. A thought may take half of them
TRIALS = Path(__file__).with_name("trials.json")  # five chats of each kind
Ask = Callable[[list[Prompt], Sampling], list[Sample | None]]


def before_last_request(row: Row) -> list[Message]:
    messages = conversation(row)
    return messages[: max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)]


def with_invented(ask: Ask, chat: Chat, rows: list[Row], settings: Sampling) -> list[Row]:
    """The rows, some of them with `invented_prompts`.

    These follow the user's own system prompts and earlier turns, or the guard would tell them apart by those.
    """
    thinking = [n for n, row in enumerate(rows) if row["asked"] == "think"]
    owners = [thinking[n % len(thinking)] for n in range(INVENTED)]
    headers = [
        Prompt({}, "auto", chat.user_turn(before_last_request(rows[n]), template_options(rows[n])), []) for n in owners
    ]
    freely = replace(settings, k=1, temperature=1, top_p=1, top_k=0, think_budget=None)
    freely, rows = replace(freely, max_new_tokens=INVENTED_TOKENS, answer_prefix=None), list(rows)
    for n, reply in zip(owners, ask(headers, freely), strict=True):
        ids = reply.example.ids[reply.example.prompt_length :].tolist() if reply else []
        text = chat.decode([id for id in ids if id not in chat.tags]).strip()
        rows[n] = rows[n] | {"invented_prompts": [*rows[n].get("invented_prompts", []), *filter(None, [text])]}
    return rows


def with_trials(ask: Ask, chat: Chat, context: int, rows: list[Row], settings: Sampling) -> list[Row]:
    """The rows, the first of them with `trials`: a reply in each mode to every chat that the template can hold."""
    assert chat.switch
    length, prompts = min(TRIAL_TOKENS, settings.max_new_tokens), []
    for chats in json.loads(TRIALS.read_bytes()).values():
        for row in chats:
            with suppress(UserError):  # it takes no tools, or its context is too short
                prompts.append(encode_prompt(row | {"unseen": row is chats[-1]}, chat, context - 16, "auto"))
    require(prompts, f"a context of {context} tokens is too short to try the gates on")
    brief = replace(settings, k=1, max_new_tokens=length, think_budget=length // 2 or None, answer_prefix=None)
    replies = (reply.row for reply in ask(in_both_modes(prompts, chat.switch, 1), brief) if reply)
    kept = ("prompt", "messages", "tools", "unseen", "asked", "thought", "response")
    trials = [{name: row[name] for name in kept if name in row} for row in replies]
    return [rows[0] | {"trials": trials}, *rows[1:]]


def split(rows: list[Row]) -> list[tuple[list[Row], list[Row]]]:
    """The prompts and the replies to fit the neurons to, and then those to check them on: a fifth, of every kind."""
    invented = [
        {"messages": [*before_last_request(row), {"role": "user", "content": text}]}
        | {"tools": row.get("tools"), "chat_template_kwargs": row.get("chat_template_kwargs")}
        for row in rows
        for text in row.get("invented_prompts", [])
    ]
    trials, cut, parts = [trial for row in rows for trial in row.get("trials", [])], len(invented) * 4 // 5, []
    for unseen, prompts in ((False, invented[:cut]), (True, invented[cut:])):
        replies = [trial for trial in trials if trial["unseen"] == unseen]
        parts.append((prompts + [reply for reply in replies if reply["asked"] == "think"], replies))
    return parts
