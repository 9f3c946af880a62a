"""A reply as other programs save it: in typed parts, with its thought in tags, or with its end token left on."""

import re
from typing import Any

from runtime.log import require
from text import fields
from text.chats import END_THINK, THINK, ReplyText, Unusable, first_of
from text.fields import THOUGHTS
from text.rows import Row

CUT_OFF = re.compile(r"(?i)length|max_?\w*token|limit|context|filter|safety|abort|cancel|error|truncat|incompl|^true$")
END_TOKEN = re.compile(r"<\W(?:im_end|end|eo[stm]|pad|return)[^<>\s]{0,20}?[|\uff5c]>|<(?:eos|pad|end_of_turn|/s)>")

MARKERS = {THINK: END_THINK, "<thinking>": "</thinking>", "<thought>": "</thought>", "<reasoning>": "</reasoning>"}
MARKERS |= {"[THINK]": "[/THINK]", "<|begin_of_thought|>": "<|end_of_thought|>", "<seed:think>": "</seed:think>"}
MARKERS |= {"<|channel>thought": "<channel|>", '<details type="reasoning"': "</details>"}


def text_and_thought(content: Any, between: str = "\n") -> tuple[str, str]:
    """Of text, or of a list of typed parts. Servers put a line break between those of a prompt."""
    if not isinstance(content, list):
        require(isinstance(content, str | None), f"a message needs text as 'content', not {content!r:.60}")
        return content or "", ""
    texts, thought = [], ""
    for part in ({"text": part} if isinstance(part, str) else part for part in content):
        require(isinstance(part, dict), "a part of a message's 'content' is not text")
        if part.get("type") in THOUGHTS or part.get("thought") is True:
            thought += text_and_thought(first_of(part, ("thinking", "reasoning", "text", "content")))[0]
        elif isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise Unusable(f"a part of a message's 'content' is not text, but {part.get('type')}")
    return between.join(texts), thought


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
    thought = re.sub(r"(?s)^.*?</summary>|(?m:^> ?)", "", thought) if opening.startswith("<details") else thought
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


def reply_text(reply: Row) -> ReplyText:
    """From an assistant's message. A text `thought`, as we write it, is the whole thought, even if it is empty."""
    text, thought = text_and_thought(reply.get("content"), between="")
    apart = first_of(reply, THOUGHTS)
    require(isinstance(apart, str | None), f"a thought must be text, not {apart!r:.60}")
    inline, answer = split_thought(text)
    # A tag that follows a word and a space is being talked about. One that follows a sentence may end a thought.
    if inline is None and apart is None and THINK not in text and re.search(rf"([^\s`'\"]|[.!?] +){END_THINK}", text):
        raise Unusable(
            "cannot tell if a </think> inside a line ends a thought: give the reply a 'thought', even an empty one"
        )
    thoughts = {part.strip() for part in (apart, thought, inline) if part and part.strip()}
    if reply.get("thought") is not None and (inline or "") != apart.strip():
        thoughts, answer = {apart.strip()}, text
    if len(thoughts) > 1:
        raise Unusable("a reply holds two different thoughts")
    ends = [reply["finish"]] if reply.get("finish") else map(reply.get, fields.FINISHES)  # ours is the latest word
    cut_off = any(CUT_OFF.search(str(end.get("type") if isinstance(end, dict) else end).strip()) for end in ends)
    answer = answer and without_end_tokens(answer)
    errors = {"cut off": cut_off, "no </think>": answer is None, "empty answer": not (answer or "").strip()}
    return ReplyText("".join(thoughts), answer or "", next((name for name, found in errors.items() if found), None))
