"""A model that writes the replies that a source lacks: through our sampler on all ranks, or behind a server.

Its replies go to a store, so generation that was stopped goes on where it was.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from runtime import ranks
from runtime.log import UserError
from runtime.settings import Mode, Sampling
from sample import Sampler, sample
from text.chats import END_THINK, Message
from text.client import Client, Completion, Server, Store, key_of
from text.prompts import Prompt
from text.rows import Row
from weights import checkpoint

Request = tuple[list[Message], int]  # a prompt, and a number that tells its copies apart
QWEN3: dict[str, Row] = {
    "think": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    "direct": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
REFUSALS = (400, 413, 422)
LABEL = "{request}\n\n---\nDo not answer the request above. Name its domain, as one of these and nothing else: {names}"


def checked(reply: Completion, mode: Mode) -> Completion:
    """Is the reply in the mode that was asked for?"""
    errors = {
        "empty thought": mode == "think" and not reply.thought,
        "stray tag": (mode == "direct" and reply.thought) or END_THINK in reply.answer,
        "empty answer": not reply.answer,
    }
    return replace(reply, error=reply.error or next((name for name in errors if errors[name]), None))


@dataclass
class Teacher:
    name: str
    server: Server
    cache: Path
    settings: Sampling

    def __post_init__(self) -> None:
        self.client = Client(self.server, self.name, Store(self.cache)) if self.server.url else None
        if client := self.client:
            chat = [{"role": "user", "content": "Say yes."}]
            trial = request(client, chat, "direct", replace(self.settings, **QWEN3["direct"]))
            ranks.once(lambda: client.probe("teacher", trial))

    @cached_property
    def origin(self) -> str:
        """Whose replies these are. The first weights or URL to use a name in a cache keep the plain name."""
        where, key = self.server.url or checkpoint.identify(self.name), key_of("origin", self.name)

        def first() -> str:
            if not (known := Store(self.cache).get([key])):
                Store(self.cache).put({key: Completion(answer=where)})
            return known[key].answer if known else where

        return self.name if ranks.once(first) == where else f"{self.name} {where}"

    @cached_property
    def source(self) -> checkpoint.Checkpoint:
        return checkpoint.read(self.name)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.source, self.settings.dtype)

    def replies(self, jobs: list[Request], mode: Mode, settings: Sampling | None = None) -> list[Completion]:
        """By default with the settings that Qwen advises for each mode."""
        settings = settings or replace(self.settings, **QWEN3[mode])
        limits = [settings.max_new_tokens, *([settings.think_budget] if settings.think_budget else [])]
        origin = self.origin, self.server.request, mode, settings.temperature, *limits, settings.seed
        keys = [key_of(*origin, *job) for job in jobs]
        chats = {key: messages for key, (messages, _) in zip(keys, jobs, strict=True)}
        if client := self.client:
            done = ranks.once(lambda: ask(client, chats, mode, settings))
        else:
            done = ranks.once(lambda: Store(self.cache).get(keys))
            new = self.generate({key: chat for key, chat in chats.items() if key not in done}, mode, settings)
            ranks.once(lambda: Store(self.cache).put(new))
            done |= new
        return [checked(done[key], mode) for key in keys]

    def generate(self, chats: dict[str, list[Message]], mode: Mode, settings: Sampling) -> dict[str, Completion]:
        prompts = {key: Prompt({}, mode, *self.source.chat.prompt(chat, mode)) for key, chat in chats.items()}
        prompts = {key: p for key, p in prompts.items() if len(p.ids) + len(p.opening) < self.source.config.context}
        result = dict.fromkeys(chats, Completion(error="prompt fills the context"))
        if prompts:
            stream = int(key_of(*prompts)[:12], 16)  # every batch draws numbers of its own
            samples = sample(self.sampler, list(prompts.values()), settings, stream)
            for key, row in zip(prompts, (reply.row for reply in samples), strict=True):
                result[key] = Completion(row["thought"], row["response"], row["format_error"])
        return result

    def domains(self, requests: list[str], names: tuple[str, ...]) -> list[str]:
        """Each request's domain, or `other` where the reply is not one of the names."""
        texts = [LABEL.format(request=request[:4000], names="; ".join(names)) for request in requests]
        jobs = [([{"role": "user", "content": text}], 0) for text in texts]
        known = {name.casefold(): name for name in names}
        labels = self.replies(jobs, "direct", Sampling(temperature=0, max_new_tokens=32))
        return [known.get(label.answer.strip(" .*\"'`").casefold(), "other") for label in labels]


def request(client: Client, chat: list[Message], mode: Mode, settings: Sampling) -> Row:
    fields = {"temperature": settings.temperature, "top_p": settings.top_p, "max_tokens": settings.max_new_tokens}
    return client.body(messages=chat, chat_template_kwargs={"enable_thinking": mode == "think"}, **fields)


def ask(client: Client, chats: dict[str, list[Message]], mode: Mode, settings: Sampling) -> dict[str, Completion]:
    def is_sound(reply: Completion) -> bool:
        """An empty reply, or one in the wrong mode, may be the server's fault, so it is not stored."""
        return checked(reply, mode).error in (None, "cut off")

    done = client.ask({key: request(client, chat, mode, settings) for key, chat in chats.items()}, is_sound)
    # A few refusals are their prompts' own fault. To drop a passing fault too would make the data depend on luck.
    errors = [checked(reply, mode) for reply in done.values() if not is_sound(reply)]
    failed = errors if len(errors) == len(done) else [one for one in errors if one.status not in (200, *REFUSALS)]
    if failed:
        raise UserError(f"{len(failed)} requests to the teacher failed, and a rerun asks again: {failed[0].error}")
    return {key: reply if reply.status == 200 else Completion(error="refused") for key, reply in done.items()}
