"""Text to ids and back: the tokenizer, the chat template, and the switch between the two modes.

A template says how a direct reply opens. The switch is the first token at which that opening parts
from a thinking reply. Drawn, it is the model's own choice of mode. Written, it is the user's.

                      thinking                   direct
    empty thought     <think> \\n thought ...     <think> \\n\\n </think> ...    Qwen3's
    bare              <think> thought ...        </think> ...                 KRAFTON's
    inside            thought ...                </think> ...                 R1's, whose prompt ends in <think>

Control ids come only from the template and the model: a tag typed in a message stays plain text.
"""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args

import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from runtime.log import UserError, require
from runtime.settings import Mode
from text.chats import END_THINK, THINK, Demonstration, Message
from text.rows import Row

START, END = "<|im_start|>", "<|im_end|>"
REPLYING = {"add_generation_prompt": True}

# We render only prompts with it. The rest is for servers and transformers, which must get the text that we train on.
TEMPLATE = Path(__file__).with_name("template.jinja").read_text()

FORCE = "{%% if add_generation_prompt and force_thinking and enable_thinking is not false %%}{{ %s }}{%% endif %%}"

# For a template that opens a reply itself: stop where the two openings part, unless the request gives a mode.
STOP = """{%% set whole %%}%(own)s{%% endset %%}{%% if add_generation_prompt and enable_thinking is not false %%}\
{%% set opening = %(direct)s if whole.endswith(%(direct)s) else %(think)s %%}{{ whole[:0 - (opening | length)] }}\
{{ %(think)s if force_thinking else %(shared)s }}{%% else %%}{{ whole }}{%% endif %%}"""

# Strings that no user can type. MARK precedes a real control token; BREAK splits a typed one.
MARK, BREAK = f"\x00{uuid.uuid4().hex}", f"x{uuid.uuid4().hex}x"


@dataclass(frozen=True)
class Reply:
    mode: Literal["think", "direct"]
    thought: str
    thought_tokens: int
    response: str
    finish: Literal["stop", "length"]
    format_error: str | None


@dataclass(frozen=True)
class Switch:
    form: Literal["empty-thought", "bare", "inside"]
    think: list[int]  # how a reply opens in each mode
    direct: list[int]

    @cached_property
    def shared(self) -> list[int]:
        """The tokens before the switch."""
        return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(self.think, self.direct, strict=False))]

    @property
    def direct_id(self) -> int:
        return self.direct[len(self.shared)]

    def opening(self, mode: Mode) -> list[int]:
        return {"think": self.think, "direct": self.direct, "auto": []}[mode]


class Generation(jinja2.ext.Extension):
    """transformers' {% generation %}, which only marks the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, names: Row, stop_ids: list[int], folder: Path | None = None
    ) -> None:
        self.tokenizer, self.template, self.stop_ids = tokenizer, template, stop_ids
        self.folder = folder  # where its files are, if it is just as it was read
        self.now = datetime.now()  # for a template that prints the date. A run sets it to when it began
        self.names = names  # bos_token, eos_token and so on, which a template may use
        self.think_id, self.end_think_id = tokenizer.token_to_id(THINK), tokenizer.token_to_id(END_THINK)
        first_ids: list[int] = tokenizer.encode("").ids[:1]
        self.bos_ids = [id for id in first_ids if tokenizer.id_to_token(id) == names.get("bos_token")]
        self.vocab_size: int = max(tokenizer.get_vocab().values()) + 1

        # A private copy of the tokenizer, in which a control token counts only if MARK precedes it.
        added = tokenizer.get_added_tokens_decoder()
        controls = {id: token for id, token in added.items() if token.special or re.fullmatch("<.+>", token.content)}
        self.tags = {id for id, token in controls.items() if token.special or token.content in (THINK, END_THINK)}
        self._encoder = Tokenizer.from_str(tokenizer.to_str())
        self._encoder.add_special_tokens([token.content for token in controls.values()])
        self._encoder.encode_special_tokens = True
        exact = partial(AddedToken, normalized=False)
        self._encoder.add_tokens([exact(MARK + t.content, lstrip=t.lstrip, rstrip=t.rstrip) for t in controls.values()])
        self._real_id = {self._encoder.token_to_id(MARK + token.content): id for id, token in controls.items()}
        strings = sorted({THINK, END_THINK, *(token.content for token in controls.values())}, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, strings)))
        self._marked = {token.content: MARK + token.content for token in controls.values()}

    def with_switch(self, form: str = "auto") -> "Chat":
        """This chat, ready to learn both modes. In auto, a template that has a switch stays. Else ours replaces it."""
        template = self.template or ""
        if form != "auto" or not self.switch:
            start = "{{- bos_token }}\n" if self.bos_ids else ""
            template = start + f"{{%- set bare = {json.dumps(form == 'bare')} %}}\n" + TEMPLATE
        elif END not in template or self.names.get("eos_token") == END:
            return self
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.add_special_tokens([START, END])
        # Not special, as in Qwen3, so that servers which skip special tokens still show the tags.
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in (THINK, END_THINK)])
        stop_ids = list(dict.fromkeys([tokenizer.token_to_id(END), *self.stop_ids]))
        chat = Chat(tokenizer, template, self.names | {"eos_token": END}, stop_ids)
        chat.now = self.now
        return chat

    def exported_template(self) -> str | None:
        """With `force_thinking`, where some text can force a thought. A model that chooses needs a way to be told."""
        if not self.switch or self.switch.form == "inside" or "force_thinking" in str(self.template):
            return self.template
        own, openings = str(self.template).removesuffix("\n"), self._usual
        if openings["auto"][1]:
            texts = {key: json.dumps(self.decode(getattr(self.switch, key))) for key in ("think", "direct", "shared")}
            return STOP % (texts | {"own": own})
        if openings["think"][1]:  # enable_thinking does it
            return self.template
        return own + FORCE % json.dumps(self.decode(self.lead + self.switch.think))

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        batch = (encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False))
        return [list(map(self._real_id.get, ids, ids)) for ids in batch]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def _jinja(self) -> jinja2.Template:
        require(self.template, "this model has no chat template: sft.py gives it one")
        extensions = [Generation, jinja2.ext.loopcontrols]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        return sandbox.from_string(str(self.template), self.names | {"raise_exception": raise_exception})

    def _hidden(self, value: Any) -> Any:
        """With each typed tag in it broken up."""
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hidden, value))
        return self._control.sub(lambda tag: BREAK.join(tag[0]), value) if isinstance(value, str) else value

    def _text(self, messages: list[Message], options: Row) -> str:
        """Messages through the model's template. Typed tags are hidden from it, then put back as text."""
        uses_tools = options.get("tools") or any("tool_calls" in m or m["role"] == "tool" for m in messages)
        require(not uses_tools or "tool" in str(self.template), "the model's chat template has no place for tools")
        try:
            usual = {"tools": None, "documents": None, "add_generation_prompt": False}  # as in transformers
            given = self._hidden(usual | options | {"messages": messages})
            text = self._jinja.render(given, strftime_now=self.now.strftime)
        except Exception as error:  # a template can raise anything
            raise UserError(f"the model's chat template failed: {error}") from error
        return self.marked(text).replace(BREAK, "")

    def marked(self, text: str) -> str:
        """Text from the template or the model, whose tags `encode` will then take as control tokens."""
        return self._control.sub(lambda tag: self._marked.get(tag[0], tag[0]), text)

    def render(self, messages: list[Message], **options: Any) -> list[int]:
        return self.encode(self._text(messages, options))

    def _prompt(self, messages: list[Message], mode: Mode, options: Row) -> tuple[list[int], list[int]]:
        options = options | ({} if mode == "auto" else {"enable_thinking": mode == "think"})
        return self._split(self.encode(self._text(messages, options | REPLYING)))

    def _split(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """A prompt, and the opening of the reply that it ends in: its last run of think tags and blank space."""
        require(ids, "the model's chat template gave an empty prompt")
        cut = len(ids)
        for index in reversed(range(len(ids))):
            if ids[index] in (self.think_id, self.end_think_id):
                cut = index
            elif self.decode([ids[index]]).strip():
                break
        return ids[:cut], ids[cut:]

    @cached_property
    def _usual(self) -> dict[Mode, tuple[list[int], list[int]]]:
        """A plain prompt and its reply's opening, in each mode."""
        return {mode: self._prompt([{"role": "user", "content": "?"}], mode, {}) for mode in get_args(Mode)}

    @cached_property
    def lead(self) -> list[int]:
        """Blank space that the model writes before either opening, as GLM does. We count it as part of the prompt."""
        auto, direct = (self._usual[mode][0][-1:] for mode in ("auto", "direct"))
        return direct if direct != auto and not self.decode(direct).strip() else []

    @cached_property
    def switch(self) -> Switch | None:
        """None if the template leaves the model no choice of mode."""
        if not self.template or None in (self.think_id, self.end_think_id):
            return None
        auto, think, direct = (self._usual[mode][1] for mode in ("auto", "think", "direct"))
        if self.end_think_id not in direct:
            return Switch("inside", [], [self.end_think_id]) if self.think_id in auto else None
        if self.end_think_id in think:
            return None
        if direct == [self.end_think_id]:
            return Switch("bare", [self.think_id], direct)
        blank = self.encode("\n") if direct[1:2] != [self.end_think_id] else []
        return Switch("empty-thought", think if think[1:] else [self.think_id, *blank], direct)

    @property
    def switch_position(self) -> int:
        """The number of tokens that come before the switch in a reply."""
        return len(self.switch.shared) if self.switch else 0

    @cached_property
    def no_thought_ids(self) -> list[int]:
        """The tokens that cannot begin a thought: blank space, and whatever would end it."""
        texts = self.tokenizer.decode_batch([[id] for id in range(self.vocab_size)])
        return sorted({id for id, text in enumerate(texts) if not text.strip()} | self.tags | set(self.stop_ids))

    @cached_property
    def newline(self) -> list[int]:
        """What stands between a thought and its </think>."""
        return [] if self.switch and self.switch.form == "bare" else self.encode("\n")

    @cached_property
    def closing(self) -> list[int]:
        """From </think> up to the answer."""
        if self.switch and self.switch.form != "inside":
            return self.switch.direct[self.switch.direct.index(self.end_think_id) :]
        return [self.end_think_id, *self.encode("\n\n")]

    def _opened(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """A hybrid's prompt, and any opening that the template adds, as SmolLM3's does after a /no_think."""
        assert self.switch
        ids, opening = (ids, []) if self.switch.form == "inside" else self._split(ids)
        unasked = opening == self.switch.think == self._usual["auto"][1]  # as Qwen3.5's is. We stop at the switch
        return ids + ([] if opening else self.lead), self.switch.shared if unasked else opening

    def prompt(
        self, messages: list[Message], mode: Mode = "auto", options: Row | None = None
    ) -> tuple[list[int], list[int]]:
        """The prompt's ids, and the opening of the reply. A hybrid sees the template's default prompt in any mode."""
        if not self.switch:
            return self._prompt(messages, mode, options or {})
        ids, opening = self._opened(self.encode(self._text(messages, (options or {}) | REPLYING)))
        return ids, opening if mode == "auto" else self.switch.opening(mode)

    def examples(self, batch: list[Demonstration]) -> Iterator[tuple[list[int], list[int]]]:
        """The ids of each one's prompt and reply, for a template with a switch."""
        switch, newline = self.switch, self.decode(self.newline)
        assert switch
        direct = self.closing if switch.form == "inside" else switch.direct
        prompts = self.encode_batch([self._text(row.messages, row.options | REPLYING) for row in batch])
        thoughts = self.encode_batch([row.thought and row.thought + newline for row in batch])
        answers = self.encode_batch([row.answer for row in batch])
        for prompt, thought, answer in zip(prompts, thoughts, answers, strict=True):
            start = [*switch.think, *thought, *self.closing] if thought else direct
            yield self._opened(prompt)[0], [*start, *answer, self.stop_ids[0]]

    def is_thinking(self, ids: list[int]) -> bool:
        """Is this reply (opening included) in the middle of a thought?"""
        opened = ids[0] == self.think_id or (self.switch is not None and self.switch.form == "inside")
        return opened and self.end_think_id not in ids and bool(self.visible(ids))

    def user_turn(self, earlier: list[Message], options: Row) -> list[int]:
        """The prompt up to the text of the user's next turn, from where the model can write that turn itself."""
        blank = uuid.uuid4().hex
        return self.encode(self._text([*earlier, {"role": "user", "content": blank}], options).partition(blank)[0])

    def visible(self, ids: list[int]) -> list[int]:
        """What to show of a reply as it grows: all of it, less the opening of a direct one."""
        direct = self.switch.direct if self.switch else []
        return ids[len(direct) :] if ids[: len(direct)] == direct[: len(ids)] else ids

    def parse(self, ids: list[int], asked: Mode = "auto") -> Reply:
        """The one rule for what in a reply (opening included) is thought, answer and format error."""
        if self.switch and self.switch.form == "inside":
            ids = [self.think_id, *ids]
        stopped = ids[-1] in self.stop_ids
        body = ids[:-1] if stopped else ids
        opened = ids[0] == self.think_id
        unclosed = opened and self.end_think_id not in body
        if opened:
            close = len(body) if unclosed else body.index(self.end_think_id)
            thought_ids, answer_ids = body[1:close], body[close + 1 :]
        else:
            thought_ids, answer_ids = [], body[1:] if ids[0] == self.end_think_id else body
        thought, answer = self.decode(thought_ids).strip(), self.decode(answer_ids).strip()
        thinks = bool(thought) or unclosed

        errors = {
            "cut off": not stopped,
            "no </think>": unclosed,
            "no switch token": self.switch and not opened and ids[0] != self.switch.direct[0],
            "stray tag": not self.tags.isdisjoint(thought_ids + answer_ids) or (asked == "direct" and thinks),
            "empty thought": asked == "think" and not thinks,
            "empty answer": not answer,
        }
        error = next((name for name, found in errors.items() if found), None)
        length = len(thought_ids) if thinks else 0
        return Reply("think" if thinks else "direct", thought, length, answer, "stop" if stopped else "length", error)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
