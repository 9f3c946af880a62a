"""What a row says: its chat, and its reply. A row in another program's layout first goes through layouts/.

Every command reads through here, so no two can disagree about a file. What would change the meaning
if it were ignored is either honoured or refused by name.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from runtime.log import UserError, require
from text import fields
from text.fields import CHATS, REPLIES, THOUGHTS
from text.rows import Row, has_layouts, layouts, parse_json

Message = dict[str, Any]  # role and content, and any calls of tools
THINK, END_THINK = "<think>", "</think>"
MAX_CHARACTERS = 2_000_000  # in a chat, as a tokenizer needs some hundred bytes for each

ROLES = ("system", "user", "assistant", "tool")
MARKUP = re.compile(r"^\s*(<|\[THINK)|</think>|>\s*$")  # which may be a thought or an end token, in a reply


class Unusable(UserError):
    """A sound row that we cannot train on. It is an error in a training file, and only a row to drop in a source."""


@dataclass(frozen=True)
class ReplyText:
    """A reply from a file or a server. A direct one has an empty thought."""

    thought: str
    answer: str
    error: str | None  # cut off, no </think> or empty answer


@dataclass(frozen=True)
class Demonstration:
    """One SFT row: a conversation and the reply to learn."""

    messages: list[Message]
    thought: str
    answer: str
    options: Row = field(default_factory=dict)  # for the template


def first_of(row: Row, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def is_foreign(holder: Row) -> bool:
    """Has this row or message a field that only another program's layout gives a meaning, or that may hide one?"""
    for name, value in holder.items():
        if name in fields.FOREIGN or (name not in fields.KNOWN and name.strip().casefold() in fields.KNOWN):
            return True
        if name in fields.MATERIAL and value and str(value) not in str(holder.get("prompt") or ""):
            return True
        holds_more = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(v, dict) for v in value))
        if (holds_more and name not in fields.NESTED) or (name in fields.IN_CELLS and isinstance(value, str)):
            return True
    return False


def ours(row: Row, to_learn: bool = False) -> Row:
    """The row in our own layout: a `prompt`, or OpenAI's `messages` with texts as their contents."""
    listed = row["messages"] if isinstance(row.get("messages"), list) else []
    plain = all(isinstance(turn, dict) and turn.get("role") in ROLES and not is_foreign(turn) for turn in listed)
    if plain and all(isinstance(turn.get("content"), str | None) for turn in listed) and not is_foreign(row):
        return row
    return layouts(f"this row, which has {', '.join(row)}").converted(row, to_learn)


def refuse_unsupported(holder: Row, names: set[str] = fields.UNSUPPORTED) -> None:
    for name in sorted(names & holder.keys()):
        if (holder[name] or name == "enable_thinking") and holder[name] not in (None, "", fields.NO_EFFECT.get(name)):
            raise Unusable(f"'{name}' is not supported")


def reply_text(reply: Row) -> ReplyText:
    """From an assistant's message. A text `thought`, as we write it, is the whole thought, even if it is empty."""
    text, thought = reply.get("content") or "", first_of(reply, THOUGHTS) or ""
    is_text = isinstance(text, str) and isinstance(thought, str)
    ended = reply.get("finish") or reply.get("finish_reason") or "stop"
    if not is_text or ended not in ("stop", "length") or reply.keys() & fields.FINISHES[2:]:
        return layouts("this reply").reply_text(reply)
    holds_thought = "thought" not in reply and (END_THINK in text or text.lstrip().startswith(THINK))
    if MARKUP.search(text) and (has_layouts() or holds_thought):
        return layouts("a thought inside a reply").reply_text(reply)
    error = "cut off" if ended == "length" else None if text.strip() else "empty answer"
    return ReplyText(thought.strip(), text, error)


def texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [] if value is None else [str(value)]


def turns(row: Row) -> list[Row]:
    """All the messages of a row in our layout: the system's, and the chat's."""
    listed, prompt = row.get("messages"), row.get("prompt")
    is_list = listed and isinstance(listed, list)
    require(listed is None or is_list, "'messages' must be a list that is not empty, in JSON")
    found = "Its 'prompt' is empty or not text" if "prompt" in row else f"Found {', '.join(row)}"
    has_text = isinstance(prompt, str) and prompt.strip()
    require(listed or has_text, f"needs text as 'prompt', or a list as 'messages'. {found}")
    chat = list(listed or [{"role": "user", "content": prompt}])
    for holder in (row, *chat):
        refuse_unsupported(holder)
    if chat[-1]["role"] == "user" and isinstance(prompt, str):
        require(prompt == chat[-1].get("content"), "'prompt' and 'messages' disagree: keep one")
    require(isinstance(row.get("system"), str | None), "'system' must be text")
    if (system := row.get("system")) and chat[0]["role"] == "system":
        require(system == chat[0].get("content"), "'system' and the chat's own system turn disagree: keep one")
    elif system:
        chat.insert(0, {"role": "system", "content": system})
    return chat


def reply_beside(row: Row, chat: list[Row]) -> list[Row]:
    """The chat with the row's own reply, if it has one, and with what the row says of that reply."""
    reply = first_of(row, REPLIES)
    if chat[-1]["role"] == "user" and row.keys() & set(REPLIES):
        messages = [reply] if isinstance(reply, dict) else reply if isinstance(reply, list) else None
        require(messages or isinstance(reply, str | None), f"a reply must be text, not {reply!r:.60}")
        chat = [*chat, *turns(ours({"messages": messages or [{"role": "assistant", "content": reply}]}))]
    # Some sets have a `reasoning` column that only says on or off.
    notes = {name: row[name] for name in THOUGHTS if isinstance(row.get(name), str)}
    notes = {name: text for name, text in notes.items() if name == "thought" or text not in ("on", "off")}
    notes |= {name: row[name] for name in fields.FINISHES if name in row}
    return [*chat[:-1], notes | {key: value for key, value in chat[-1].items() if value is not None}]


def check_length(*texts: str) -> None:
    length = sum(map(len, texts))
    require(length <= MAX_CHARACTERS, f"{length:,} characters of text is over the limit of {MAX_CHARACTERS:,}")


def tool_call(call: Any) -> Row:
    """With its arguments decoded, as servers give them to a template."""
    match call:
        case {"function": {"name": str(), "arguments": str(text)} as function}:
            return call | {"function": function | {"arguments": parse_json(text or "{}", "a tool's arguments in JSON")}}
        case {"function": {"name": str()}}:
            return call
    raise UserError("each of 'tool_calls' needs a 'function' with a 'name'")


def history(chat: list[Row]) -> list[Message]:
    """The turns before a reply. They keep their thoughts, which the template shows or drops."""
    require(chat and chat[-1]["role"] in ("user", "tool"), "the last of a prompt's 'messages' must be the user's")
    messages = []
    for turn in chat:
        require(turn.get("content") is not None or turn.get("tool_calls"), "a message needs text as 'content'")
        reply = reply_text(turn) if turn["role"] == "assistant" else None
        if reply and reply.error == "no </think>":
            raise Unusable("an earlier reply has no </think>")
        message = {"role": turn["role"], "content": reply.answer if reply else turn["content"]}
        if calls := turn.get("tool_calls"):
            require(reply and isinstance(calls, list), "'tool_calls' must be a list, in an assistant's message")
            message["tool_calls"] = list(map(tool_call, calls))
        if turn["role"] == "tool":
            message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
        messages.append(message | ({"reasoning_content": reply.thought} if reply and reply.thought else {}))
    check_length(*texts_in([message | {"role": None} for message in messages]))
    return messages


def template_options(row: Row) -> Row:
    """What a row gives the model's template beside its messages."""
    row = ours(row)
    tools, options = row.get("tools") or [], row.get("chat_template_kwargs") or {}
    require(isinstance(tools, list) and isinstance(options, dict), "'tools' or 'chat_template_kwargs' is malformed")
    check_length(*texts_in([tools, options]))
    return options | ({"tools": tools} if tools else {})


def shown(message: Message) -> str:
    """A turn as text, for a judge or for telling prompts apart."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", []))
    return "\n".join([message["content"], *calls])


def conversation(row: Row) -> list[Message]:
    """What a row asks. A reply at the end of its chat is no part of that."""
    chat = turns(ours(row))
    return history(chat[:-1] if chat[1:] and chat[-1]["role"] == "assistant" else chat)


def prompt_row(row: Row) -> Row:
    """The row with no reply in its chat, and with a text as `prompt` or else a list as `messages`."""
    is_listed, row = "messages" in row, ours(row)
    messages = conversation(row)
    template_options(row)  # so that a fault in them shows with its line
    if row.get("messages") == messages or (not messages[1:] and row.get("prompt") == messages[0]["content"]):
        return row
    own = {"messages": messages} if messages[1:] or is_listed else {"prompt": messages[0]["content"]}
    return own | {name: value for name, value in row.items() if name not in (*CHATS, "system")}


def exchange(row: Row) -> tuple[list[Message], ReplyText | None]:
    """A row's prompt, and the reply to learn if it has one."""
    row = ours(row, to_learn=True)
    chat = reply_beside(row, turns(row))
    for holder in (row, *chat):
        refuse_unsupported(holder | {"tool_calls": True} if holder.get("role") == "tool" else holder, fields.TEMPLATED)
    if chat[-1]["role"] != "assistant":
        return history(chat), None
    reply = reply_text(chat[-1])
    check_length(reply.thought, reply.answer)
    return history(chat[:-1]), reply


def demonstration(row: Row) -> Demonstration:
    messages, reply = exchange(row)
    if not reply:
        raise UserError(f"a chat must end with the assistant's reply, or have a 'response'. Found {', '.join(row)}")
    require(not reply.error, f"the reply cannot be learned: {reply.error}")
    return Demonstration(messages, reply.thought, reply.answer)
