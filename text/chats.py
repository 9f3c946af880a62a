"""What a row says, in any of the usual layouts. fields.py has their names.

Every command reads through here, so no two can disagree about a file. What would change the meaning
if it were ignored is either honoured or refused by name.
"""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtime.log import UserError, require
from text import fields
from text.fields import CHATS, PROMPTS, REPLIES, SYSTEMS, THOUGHTS
from text.rows import Row, parse_json

Message = dict[str, Any]  # role and content, and any calls of tools
THINK, END_THINK = "<think>", "</think>"
MAX_CHARACTERS = 2_000_000  # in a chat, as a tokenizer needs some hundred bytes for each

CUT_OFF = re.compile(r"(?i)length|max_?\w*token|limit|context|filter|safety|abort|cancel|error|truncat|incompl|^true$")
END_TOKEN = re.compile(r"<\W(?:im_end|end|eo[stm]|pad|return)[^<>\s]{0,20}?[|\uff5c]>|<(?:eos|pad|end_of_turn|/s)>")

WRAPPING = ("custom_id", "body", "params", "request", "result")
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant"}
ROLES |= {"gpt": "assistant", "model": "assistant", "tool": "tool"}
MARKERS = {THINK: END_THINK, "<thinking>": "</thinking>", "<thought>": "</thought>", "<reasoning>": "</reasoning>"}
MARKERS |= {"[THINK]": "[/THINK]", "<|begin_of_thought|>": "<|end_of_thought|>", "<seed:think>": "</seed:think>"}


class Unusable(UserError):
    """A sound row that we cannot train on. It is an error in a training file, and only a row to drop in a source."""


@dataclass(frozen=True)
class Said:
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
        case {"response": {"body": {"choices": [reply]}} | {"choices": [reply]}}:
            return rest | {"response": reply.get("message", reply.get("text")), "finish": reply.get("finish_reason")}
        case {"object": "chat.completion" | "text_completion", "choices": [_] as choices}:  # whose id is the server's
            return unwrapped(rest | {"id": row.get("custom_id"), "choices": None, "response": {"choices": choices}})
        case {"result": {"message": {"content": _} as message}}:
            return rest | {"response": message}
        case {"custom_id": name, "response": dict() | None} | {"custom_id": name, "result": _}:
            raise Unusable(f"the request {name} failed, or does not hold exactly one reply: ask it again, or remove it")
    return row


def tidied(row: Row) -> Row:
    """The keys that we know in lower case, and their lists and numbers decoded if a table made them text."""
    result = {}
    for key, value in unwrapped(row).items():
        name = key.strip().casefold()
        name = name if name in fields.KNOWN and name not in row else key
        if isinstance(value, str) and (name in fields.LISTS or name in fields.NUMBERS):
            with suppress(ValueError, RecursionError):
                value = json.loads(value) if name in fields.LISTS or re.fullmatch(r"-?\d+", value) else float(value)
        result[name] = value
    return result


def refuse_unsupported(holder: Row, names: set[str] = fields.UNSUPPORTED) -> None:
    for name in sorted(names & holder.keys()):
        if (holder[name] or name == "enable_thinking") and holder[name] not in (None, "", fields.NO_EFFECT.get(name)):
            raise Unusable(f"'{name}' is not supported")


def text_and_thought(content: Any) -> tuple[str, str]:
    """Of text, or of a list of typed parts, which are joined with nothing between them as chat templates do."""
    if not isinstance(content, list):
        require(isinstance(content, str | None), f"a message needs text as 'content', not {content!r:.60}")
        return content or "", ""
    text, thought = "", ""
    for part in ({"text": part} if isinstance(part, str) else part for part in content):
        require(isinstance(part, dict), "a part of a message's 'content' is not text")
        if part.get("type") in THOUGHTS or part.get("thought") is True:
            thought += text_and_thought(first_of(part, ("thinking", "reasoning", "text", "content")))[0]
        elif isinstance(part.get("text"), str):
            text += part["text"]
        else:
            raise Unusable(f"a part of a message's 'content' is not text, but {part.get('type')}")
    return text, thought


def split_thought(text: str) -> tuple[str | None, str | None]:
    """The thought that opens a reply, if one does, and the answer, which is None if the thought never closes.

    If a template wrote the <think>, a </think> that starts or ends a line shows the thought. Any other tag is text.
    """
    start = text.lstrip()
    if start.startswith(("<|channel|>", "<|start|>")):
        raise Unusable("a reply in <|channel|> markup is not supported")
    opening = next((marker for marker in MARKERS if start.startswith(marker)), "")
    if not (opening or re.search(rf"(?m)^\s*{END_THINK}|{END_THINK}\r?\n", text)):
        return None, text
    thought, closed, answer = start.removeprefix(opening).partition(MARKERS[opening or THINK])
    if solution := re.fullmatch(r"(?s)\s*<\|begin_of_solution\|>(.*?)<\|end_of_solution\|>\s*", answer):
        answer = solution[1].strip()
    return thought.strip(), answer.lstrip("\r\n") if closed else None


def without_end_tokens(text: str) -> str:
    """Many programs leave a reply's end token in its text, and then some padding."""
    end = len(text)
    for token in reversed(list(END_TOKEN.finditer(text))):
        if text[token.end() : end].strip() or (token[0] == "</s>" and "<s>" in text):  # that is HTML
            break
        end = token.start()
    return text[:end]


def said(reply: Row) -> Said:
    """From an assistant's message. A text `thought`, as we write it, is the whole thought, even if it is empty."""
    text, thought = text_and_thought(reply.get("content"))
    apart = first_of(reply, THOUGHTS)
    require(isinstance(apart, str | None), f"a thought must be text, not {apart!r:.60}")
    inline, answer = split_thought(text)
    thoughts = {part.strip() for part in (apart, thought, inline) if part and part.strip()}
    if reply.get("thought") is not None and (inline or "") != apart.strip():
        thoughts, answer = {apart.strip()}, text
    if len(thoughts) > 1:
        raise Unusable("a reply holds two different thoughts")
    ends = [reply["finish"]] if reply.get("finish") else map(reply.get, fields.FINISHES)  # ours is the latest word
    cut_off = any(CUT_OFF.search(str(end.get("type") if isinstance(end, dict) else end).strip()) for end in ends)
    answer = answer and without_end_tokens(answer)
    errors = {"cut off": cut_off, "no </think>": answer is None, "empty answer": not (answer or "").strip()}
    return Said("".join(thoughts), answer or "", next((name for name, found in errors.items() if found), None))


def as_message(turn: Any) -> Row:
    """With `role` and `content`, and its other keys as they are."""
    require(isinstance(turn, dict), f"a chat must be a list of messages, and {turn!r:.60} is not one")
    turn = tidied(turn)
    refuse_unsupported(turn)
    role = str(first_of(turn, ("role", "from"))).strip().lower()
    if role in ("function", "function_call", "observation"):
        raise Unusable("tool calls are read only in OpenAI's layout, with 'tool_calls' and the role 'tool'")
    require(role in ROLES, f"the role '{role}' is not system, user or assistant. The message has {', '.join(turn)}")
    return turn | {"role": ROLES[role], "content": first_of(turn, ("content", "value"))}


def asked(row: Row) -> tuple[list[Row], set[str]]:
    """The turns of a row that has no list of messages, and the fields that they took."""
    name = next((name for name in PROMPTS if row.get(name) is not None), next(iter(row.keys() & PROMPTS), ""))
    text, found = row.get(name), f"Its '{name}' is empty or not text" if name else f"Found {', '.join(row)}"
    require(isinstance(text, str) and text.strip(), f"needs text as 'prompt', or a list as 'messages'. {found}")
    extras = [key for key in ("input", "context") if row.get(key) and name == "instruction"][:1]  # Alpaca and Dolly
    pairs = row.get("history") or []
    require(all(isinstance(pair, list) and len(pair) == 2 for pair in pairs), "'history' must be a list of pairs")
    texts = [*(part for pair in pairs for part in pair), "\n\n".join(str(row[key]) for key in (name, *extras))]
    chat = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(texts)]
    return chat, {name, *extras, "history"}


def texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [] if value is None else [str(value)]


def turns(row: Row) -> list[Row]:
    """All of a tidied row's messages: the system's, and the chat's."""
    refuse_unsupported(row)
    source = next((name for name in CHATS if isinstance(row.get(name), list)), "")
    require(row.get(source) or first_of(row, CHATS[:2]) is None, "'messages' must be a list that is not empty, in JSON")
    listed, used = (row[source], {source}) if row.get(source) else asked(row)
    chat = list(map(as_message, listed))
    if "prompt" not in used and chat[-1]["role"] == "user" and isinstance(row.get("prompt"), str):
        require(row["prompt"] == text_and_thought(chat[-1]["content"])[0], "'prompt' and 'messages' disagree: keep one")
    if (system := first_of(row, SYSTEMS)) and chat[0]["role"] == "system":
        require(system == chat[0]["content"], "'system' and the chat's own system turn disagree: keep one")
    elif system:
        chat.insert(0, {"role": "system", "content": system})
    for name in (name for name in fields.MATERIAL if row.get(name) and name not in used):
        given = plain(" ".join(texts_in([turn["content"] for turn in chat])))
        if not all(plain(text) in given for text in texts_in(row[name])):
            main = next(key for key in (*CHATS, *PROMPTS) if key in used)
            raise Unusable(f"cannot tell how '{main}' and '{name}' make one prompt: join them, or rename '{name}'")
    return chat


def reply_beside(row: Row, chat: list[Row]) -> list[Row]:
    """The chat with the row's own reply, if it has one, and with what the row says of that reply."""
    reply = first_of(row, REPLIES)
    if chat[-1]["role"] == "user" and row.keys() & set(REPLIES):
        messages = [reply] if isinstance(reply, dict) else reply if isinstance(reply, list) else None
        require(messages or isinstance(reply, str | None), f"a reply must be text, not {reply!r:.60}")
        chat = [*chat, *map(as_message, messages or [{"role": "assistant", "content": reply}])]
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
    """The turns before a reply. Only one that calls tools keeps its thought, which a template may show again."""
    require(chat and chat[-1]["role"] in ("user", "tool"), "the last of a prompt's 'messages' must be the user's")
    messages = []
    for turn in chat:
        require(turn.get("content") is not None or turn.get("tool_calls"), "a message needs text as 'content'")
        reply = said(turn) if turn["role"] == "assistant" else None
        if reply and reply.error == "no </think>":
            raise Unusable("an earlier reply has no </think>")
        message = {"role": turn["role"], "content": reply.answer if reply else text_and_thought(turn["content"])[0]}
        if calls := turn.get("tool_calls"):
            require(reply and isinstance(calls, list), "'tool_calls' must be a list, in an assistant's message")
            message["tool_calls"] = list(map(tool_call, calls))
            message |= {"reasoning_content": reply.thought} if reply and reply.thought else {}
        if turn["role"] == "tool":
            message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
        messages.append(message)
    check_length(*texts_in([message | {"role": None} for message in messages]))
    return messages


def template_options(row: Row) -> Row:
    """What a row gives the model's template beside its messages."""
    row = tidied(row)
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
    chat = turns(tidied(row))
    return history(chat[:-1] if chat[1:] and chat[-1]["role"] == "assistant" else chat)


def prompt_row(row: Row) -> Row:
    """The row in our own layout: a text as `prompt` or else a list as `messages`, and a gold `answer` if it has one."""
    row, messages = tidied(row), conversation(row)
    template_options(row)  # so that a fault in them shows with its line
    if isinstance(verl := row.get("reward_model"), dict) and row.get("answer") is None:
        row["answer"] = verl.get("ground_truth")
    if row.get("messages") == messages or (not messages[1:] and row.get("prompt") == messages[0]["content"]):
        return row
    used = {*CHATS, *SYSTEMS, "history", *(("instruction", "input", "context") if row.get("instruction") else ())}
    ours = {"messages": messages} if messages[1:] or row.get("messages") else {"prompt": messages[0]["content"]}
    return ours | {name: value for name, value in row.items() if name not in used}


def exchange(row: Row) -> tuple[list[Message], Said | None]:
    """A row's prompt, and the reply to learn if it has one: the last that the row does not exclude from training."""
    row = tidied(row)
    chat = reply_beside(row, turns(row))
    for holder in (row, *chat):
        refuse_unsupported(holder | {"tool_calls": True} if holder.get("role") == "tool" else holder, fields.TEMPLATED)
    weights = [first_of(turn, fields.WEIGHTS) for turn in chat]
    require(all(weight in (None, 0, 1) for weight in weights), "a turn's weight must be 0 or 1")
    if chat[-1]["role"] != "assistant":
        return history(chat), None
    learned = [n for n, turn in enumerate(chat) if turn["role"] == "assistant" and weights[n] in (None, 1)]
    desirable = row.get("kto_tag", row.get("label") if row.keys() & {"completion", "messages"} else None)  # for KTO
    if not learned or str(desirable).strip().lower() in (("false", "0", "0.0") if "completion" in row else ("false",)):
        raise Unusable("its reply is marked as not to be trained on")
    reply = said(chat[learned[-1]])
    check_length(reply.thought, reply.answer)
    return history(chat[: learned[-1]]), reply


def demonstration(row: Row) -> Demonstration:
    row = tidied(row)
    if first_of(row, PROMPTS[2:]) and not row.keys() & {*CHATS, *REPLIES, "solution"} and "answer" in row:
        row["response"] = row["answer"] if row["answer"] is None else str(row["answer"])
    messages, reply = exchange(row)
    if not reply:
        raise UserError(f"a chat must end with the assistant's reply, or have a 'response'. Found {', '.join(row)}")
    require(not reply.error, f"the reply cannot be learned: {reply.error}")
    return Demonstration(messages, reply.thought, reply.answer)


def plain(text: str) -> str:
    """For telling whether two prompts are the same: spacing and the form of accents do not count."""
    return " ".join(unicodedata.normalize("NFC", text).split())
