"""Replies from the user's own server. Prompts go as token ids, so both modes are forced just as they are here."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import torch

from ops.packing import Example
from routing.source import SourceModel
from runtime import journal, ranks
from runtime.log import UserError, progress, require, say
from runtime.settings import Sampling
from text.client import Client, Completion, Server, Store
from text.prompts import Prompt, Sample, Sequence, started
from text.rows import Row

TRIALS, TRIAL_TOKENS, AGREEMENT = 16, 32, 0.87  # greedy replies, and the share of their tokens that must be ours too
REPEATED = 12  # requests may fail however few there are: those of one prompt, in each mode
ROOM = 64  # tokens left free in the context. SGLang refuses a request that would fill it
UNANSWERED = "unanswered"  # in the row of a request that got no reply: the cause
NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
# What gives replies: a sampler or a server. It takes prompts, settings, a round's number and a journal.
Draw = Callable[[list[Prompt], Sampling, int, Path | None], list[Sample]]


class Refused(UserError):
    """The server does not take this one request, for instance because its prompt is too long."""


class Failed(Refused):
    """It took the request, and gave no reply."""


def read_text(body: Row) -> Completion:
    choice = body["choices"][0]
    error = {"stop": None, "length": "cut off"}.get(choice["finish_reason"], f"it ended as {choice['finish_reason']}")
    return Completion(answer=choice["text"] + "", error=error, usage={**(body.get("usage") or {})})


def listed_models(client: Client) -> dict[str, Row]:
    try:
        return {model["id"]: model for model in client.api.get("/models", cast_to=object)["data"]}
    except (client.openai.APIError, LookupError, TypeError) as error:
        cause = str(getattr(error, "status_code", "no answer"))
        raise UserError(f"--url lists no models ({cause}): it must end in /v1, and may need --key-variable") from error


class Served:
    def __init__(self, server: Server, name: str | None, source: SourceModel) -> None:
        self.client, self.source, self.chat = Client(server, name or "", Store(Path())), source, source.chat
        self.head, listed = source.block.head, listed_models(self.client)  # a model that cannot be edited shows first
        self.client.model = name or next(iter(listed), "")
        own = listed.get(self.client.model, {})
        base = listed.get(own.get("parent", ""), {})  # of an adapter
        limit = own.get("max_model_len") or base.get("max_model_len")
        self.context, self.checked = min(source.context, limit or source.context) - ROOM, False
        self.wanted: list[Prompt] = []  # the whole job in hand, of which a rerun asks for only a part

    def complete(self, prompt: list[int] | str, count: int, settings: Sampling, **more: object) -> Completion:
        # Servers differ in their defaults, and in the top_k that means every token, so nothing is left to them.
        fields = {"temperature": settings.temperature, "top_p": settings.top_p, "max_tokens": count} | NEUTRAL
        fields |= {"top_k": settings.top_k or self.chat.vocab_size}
        tags = [self.chat.decode([id]) for id in (self.chat.think_id, self.chat.end_think_id)]  # must reach the text
        more |= {"skip_special_tokens": False, "spaces_between_special_tokens": False, "preserved_tokens": tags}
        body = self.client.body(prompt=prompt, stop_token_ids=self.chat.stop_ids, **fields, **more)
        reply = self.client.post(body if self.checked else body | fields, "/completions", read_text)  # --request aside
        if reply.status in (400, 413):
            raise Refused(f"the server refused it: {reply.error}")
        if reply.error not in (None, "cut off"):
            raise Failed(f"the request failed: {reply.error}")
        return reply

    def finished(self, sequence: Sequence, settings: Sampling) -> Sequence:
        """Ask for each run of tokens that lies between those that the mode or the budget forces."""
        chat, switch, mode = self.chat, self.chat.switch, sequence.prompt.mode
        assert switch
        if len(sequence.ids) >= self.context:
            raise Refused(f"a prompt of {len(sequence.ids)} tokens fills the server's context of {self.context}")
        if mode != "think":
            sequence.deadline = 0  # there is no thought for a budget to close
        while not sequence.done:
            if sequence.forced:
                sequence.extend(list(sequence.forced), chat)
                continue
            count, bans = sequence.free_steps(chat.switch_position if mode == "think" else -1), {}
            if mode == "think" and sequence.has_replied(switch.shared):  # no token says "think"
                bans = dict.fromkeys(map(str, [switch.direct_id, *chat.closing, *chat.stop_ids]), -100)
            reply = self.complete(sequence.ids, count, settings, seed=sequence.rng.getrandbits(31), logit_bias=bans)
            text = reply.answer.rstrip("\N{REPLACEMENT CHARACTER}") if reply.error else reply.answer  # half of one
            ids = chat.tokenizer.encode(text, add_special_tokens=False).ids
            if text != reply.answer and sequence.deadline > len(sequence.ids):
                sequence.deadline = len(sequence.ids) + min(count, len(ids))
            sequence.extend(ids[:count] if reply.error else [*ids, chat.stop_ids[0]], chat)
            sequence.done |= not ids or (reply.usage.get("completion_tokens") or count) < count  # its context is full
        return sequence

    def sample(self, prompts: list[Prompt], settings: Sampling, round: int, saved: Path | None) -> list[Sample]:
        """One reply to each prompt. Before the first of the user's own, the server is checked."""
        if not self.checked and "prompt_number" in prompts[0].row:
            self.check(self.wanted or prompts)
        self.checked = True
        return self.replies(prompts, settings, saved)

    def replies(self, prompts: list[Prompt], settings: Sampling, saved: Path | None) -> list[Sample]:
        """A prompt that gets none has the cause in its row, and is not saved. Too many failures end the command."""
        halt, most = Event(), max(REPEATED, len(self.wanted or prompts) // 10)
        results: dict[int, tuple[Row, list[int]]] = {}
        failures: list[Failed] = []

        def reply(job: int) -> int | None:
            if halt.is_set():
                return None
            sequence = started(prompts[job], str(job), settings, self.chat, self.context)
            try:
                results[job] = self.finished(sequence, settings).fields(self.chat), sequence.ids
                return job
            except Refused as error:
                results[job] = {UNANSWERED: str(error)}, prompts[job].ids
                failures.extend([error] if isinstance(error, Failed) else [])
                require(len(failures) <= most, f"too many requests failed, and a rerun asks again: {error}")
                return None

        def work() -> Iterator[tuple[int, tuple[Row, list[int]]]]:
            with ThreadPoolExecutor(self.client.server.workers) as pool:
                try:
                    futures = [pool.submit(reply, job) for job in range(len(prompts))]
                    for future in progress("sample", len(prompts), "replies", as_completed(futures)):
                        if future.exception():
                            halt.set()  # those in flight are still saved
                        elif (job := future.result()) is not None:
                            yield job, results[job]
                finally:
                    halt.set()  # on Ctrl-C too
            for future in futures:
                future.result()

        def everything() -> list[tuple[Row, list[int]]]:
            journal.written(work(), saved)
            return [results[job] for job in range(len(prompts))]

        return [
            Sample.of(prompt, 0, *result, range(0))
            for prompt, result in zip(prompts, ranks.once(everything), strict=True)
        ]

    def check(self, prompts: list[Prompt]) -> None:
        """No API can prove weights, and the server's may be quantised. So this refuses only a plainly other model."""
        chat, greedy = self.chat, Sampling(temperature=0, max_new_tokens=TRIAL_TOKENS)
        text = "Unquestionably, 1234567 naïve koalas\n\n\tdef f(x): return x**2  # 思考 думать 🙂"
        counted = self.complete(text, 1, greedy).usage.get("prompt_tokens")
        is_alike = not counted or counted - len(chat.encode(text)) in (0, 1)  # it may add a first token
        require(is_alike, "the server's tokenizer is not that of --model")

        assert chat.switch
        distinct = list({tuple(prompt.ids): prompt for prompt in prompts}.values())[:TRIALS]
        trials = [replace(prompt, mode="think", opening=chat.switch.think) for prompt in distinct]
        sampled = self.replies(trials, greedy, None)
        replies = [reply.example for reply in sampled if UNANSWERED not in reply.row]
        require(replies, f"no prompt gets a reply: {sampled[0].row.get(UNANSWERED)}")
        # The switch was forced, and a server's text may not encode back to its tokens where a thought ends.
        # So compare what lies between.
        ends = [[*reply.ids[reply.prompt_length :], chat.end_think_id].index(chat.end_think_id) for reply in replies]
        drawn = [
            Example(reply.ids[: reply.prompt_length + end + 1], reply.prompt_length + chat.switch_position + 1)
            for reply, end in zip(replies, ends, strict=True)
            if end > chat.switch_position
        ]
        require(drawn, "the server holds another model, or a badly quantised one: it writes no thought")
        ours = torch.cat([self.head.logits(one.x).argmax(1) for one in self.source.states(drawn)]).numpy()
        share = np.mean(ours == np.concatenate([reply.ids[reply.prompt_length :] for reply in drawn]))
        found = f"--model finds {share:.0%} of the server's greedy tokens likeliest"
        require(share >= AGREEMENT, f"the server holds another model, or a badly quantised one: {found}")
        say(f"Sampling from {self.client.model}. {found}.")
