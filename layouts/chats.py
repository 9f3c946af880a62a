"""Chats as the usual trainers write them: ShareGPT's, Alpaca's, TRL's, verl's, LLaMA-Factory's and ms-swift's."""

from typing import Any

from layouts.replies import text_and_thought
from layouts.wrappers import with_our_keys
from runtime.log import require
from text import fields
from text.chats import Unusable, first_of, reply_beside, texts_in, turns
from text.fields import CHATS, PROMPTS, REPLIES, SYSTEMS
from text.overlap import plain
from text.rows import Row

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant"}
ROLES |= {"gpt": "assistant", "model": "assistant", "tool": "tool"}


def as_message(turn: Any) -> Row:
    """With `role` and `content`, and its other keys as they are."""
    require(isinstance(turn, dict), f"a chat must be a list of messages, and {turn!r:.60} is not one")
    turn = with_our_keys(turn)
    role = str(first_of(turn, ("role", "from"))).strip().lower()
    if role in ("function", "function_call", "observation"):
        raise Unusable("tool calls are read only in OpenAI's layout, with 'tool_calls' and the role 'tool'")
    require(role in ROLES, f"the role '{role}' is not system, user or assistant. The message has {', '.join(turn)}")
    content = first_of(turn, ("content", "value"))
    is_reply = ROLES[role] == "assistant"  # whose parts may hold its thought
    return turn | {
        "role": ROLES[role],
        "content": content if is_reply or content is None else text_and_thought(content)[0],
    }


def asked(row: Row, name: str) -> tuple[list[Row], set[str]]:
    """The turns of a row whose prompt is the text of this name, and the fields that they took."""
    require(
        isinstance(row[name], str) and row[name].strip(), f"needs text as 'prompt'. Its '{name}' is empty or not text"
    )
    extras = [key for key in ("input", "context") if row.get(key) and name == "instruction"][:1]  # Alpaca and Dolly
    pairs = row.get("history") or []
    in_pairs = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    require(in_pairs, "'history' must be a list of pairs")
    texts = [*(part for pair in pairs for part in pair), "\n\n".join(str(row[key]) for key in (name, *extras))]
    chat = [as_message({"role": ("user", "assistant")[n % 2], "content": content}) for n, content in enumerate(texts)]
    return chat, {name, *extras, "history"}


def with_our_chat(row: Row) -> Row:
    """A lone request becomes a `prompt`, unless the row had `messages`."""
    if isinstance(verl := row.get("reward_model"), dict) and row.get("answer") is None:
        row = row | {"answer": verl.get("ground_truth")}
    listed = next((name for name in CHATS if isinstance(row.get(name), list) and row[name]), None)
    name = listed or next((name for name in (*CHATS[:2], *PROMPTS) if row.get(name) is not None), None)
    if not name or (not listed and name not in PROMPTS):  # a reply alone, or a fault that the reader will name
        require(name != "conversations", "'conversations' must be a list that is not empty, in JSON")
        return row
    chat, used = (list(map(as_message, row[name])), {name}) if listed else asked(row, name)
    for turn in (
        turn for turn in chat[:-1] if isinstance(turn["content"], list)
    ):  # an earlier reply is part of the prompt
        turn["content"], thought = text_and_thought(turn["content"])
        turn |= {"reasoning_content": thought} if thought else {}
    system = text_and_thought(first_of(row, SYSTEMS))[0]
    given = plain(" ".join(texts_in([system, *(turn["content"] for turn in chat)])))
    for other in (other for other in fields.MATERIAL if row.get(other) and other not in used):
        if not all(plain(text) in given for text in texts_in(row[other])):
            raise Unusable(f"cannot tell how '{name}' and '{other}' make one prompt: join them, or rename '{other}'")

    spent = {*CHATS[:3], *SYSTEMS, *(used - {"question", "problem", "query"})}
    rest = {key: value for key, value in row.items() if key not in spent} | ({"system": system} if system else {})
    is_lone = len(chat) == 1 and chat[0]["role"] == "user" and isinstance(chat[0]["content"], str)
    return ({"prompt": chat[0]["content"]} if is_lone and name != "messages" else {"messages": chat}) | rest


def learned_part(row: Row) -> Row:
    if first_of(row, PROMPTS[2:]) and not row.keys() & {*CHATS, *REPLIES, "solution"} and "answer" in row:
        row = row | {"response": row["answer"] if row["answer"] is None else str(row["answer"])}
    desirable = row.get("kto_tag", row.get("label") if row.keys() & {"completion", "messages"} else None)  # for KTO
    undesirable = str(desirable).strip().lower() in (("false", "0", "0.0") if "completion" in row else ("false",))
    row = with_our_chat(row)
    chat = reply_beside(row, turns(row))
    weights = [first_of(turn, fields.WEIGHTS) for turn in chat]
    require(all(weight in (None, 0, 1) for weight in weights), "a turn's weight must be 0 or 1")
    learned = [n for n, turn in enumerate(chat) if turn["role"] == "assistant" and weights[n] in (None, 1)]
    if chat[-1]["role"] != "assistant":
        return row
    if not learned or undesirable:
        raise Unusable("its reply is marked as not to be trained on")
    if learned[-1] == len(chat) - 1:
        return row
    return {"messages": chat[: learned[-1] + 1]} | {name: row[name] for name in fields.TEMPLATED & row.keys()}
