"""Replies from the user's own server. Prompts go as token ids, so both modes are forced just as they are here."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import torch

from ops.packing import Example
from routing.source import SourceModel
from runtime import journal
from runtime.log import UserError, progress, require, say
from runtime.settings import Sampling
from text.client import Client, Completion, Server, Store
from text.prompts import Prompt, Sample, Sequence, answers, started
from text.rows import Row

TRIALS, TRIAL_TOKENS, AGREEMENT = 16, 32, 0.87  # greedy replies, and the share of their tokens that must be ours too


class Refused(UserError):
    """The server will never take this one request, for instance because its prompt is too long."""


def read_text(body: Row) -> Completion:
    choice = body["choices"][0]
    error = {"stop": None, "length": "cut off"}.get(choice["finish_reason"], f"it ended as {choice['finish_reason']}")
    return Completion(answer=choice["text"] + "", error=error, usage=body["usage"])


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
        self.context = min(source.context, listed.get(self.client.model, {}).get("max_model_len") or source.context)

    def complete(self, prompt: list[int] | str, count: int, settings: Sampling, **more: object) -> Completion:
        # Servers differ in their defaults, and in the top_k that means every token, so nothing is left to them.
        fields = {"temperature": settings.temperature, "top_p": settings.top_p, "min_p": 0, "max_tokens": count}
        fields |= {"top_k": settings.top_k or self.chat.vocab_size}
        tags = [self.chat.decode([id]) for id in (self.chat.think_id, self.chat.end_think_id)]  # must reach the text
        more |= {"skip_special_tokens": False, "spaces_between_special_tokens": False, "preserved_tokens": tags}
        body = self.client.body(prompt=prompt, stop_token_ids=self.chat.stop_ids, **fields, **more)
        reply = self.client.post(body, "/completions", read_text)
        if reply.status in (400, 413):
            raise Refused(f"the server refused it: {reply.error}")
        require(reply.error in (None, "cut off"), f"a request failed, and a rerun asks again: {reply.error}")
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
            ids = chat.tokenizer.encode(reply.answer, add_special_tokens=False).ids
            sequence.extend(ids[:count] if reply.error else [*ids, chat.stop_ids[0]], chat)
            sequence.done |= not ids or reply.usage["completion_tokens"] < count  # the server's context is full
        return sequence

    def sample(self, prompts: list[Prompt], settings: Sampling, round: int, saved: Path | None) -> list[Sample]:
        """One reply to each prompt. Before the user's own prompts, which are round 0, the server is checked."""
        if round == 0:
            self.check(prompts)
        return self.replies(prompts, settings, round, saved)

    def replies(self, prompts: list[Prompt], settings: Sampling, round: int, saved: Path | None) -> list[Sample]:
        """A refused one has `refused` in its row. If any fails, the rest are still saved."""
        halt = Event()

        def reply(job: int) -> tuple[int, tuple[Row, list[int]]] | None:
            sequence = started(prompts[job], f"{round} {job} 0", settings, self.chat, self.context)
            if halt.is_set():
                return None
            try:
                return job, (self.finished(sequence, settings).fields(self.chat), sequence.ids)
            except Refused as error:
                return job, ({"refused": str(error)}, prompts[job].ids)
            except UserError:
                halt.set()
                raise

        def work(jobs: list[int]) -> Iterator[tuple[int, tuple[Row, list[int]]]]:
            with ThreadPoolExecutor(self.client.server.workers) as pool:
                try:
                    futures = [pool.submit(reply, job) for job in jobs]
                    done = progress("sample", len(jobs), "replies", as_completed(futures))
                    yield from filter(None, (future.result() for future in done if not future.exception()))
                finally:
                    halt.set()  # on Ctrl-C too
            for future in futures:
                future.result()

        results = journal.share(work, list(range(len(prompts))), saved, partial(answers, prompts, 1))
        return [Sample.of(p, 0, fields, ids, range(0)) for p, (fields, ids) in zip(prompts, results, strict=True)]

    def check(self, prompts: list[Prompt]) -> None:
        """No API can prove weights, and the server's may be quantised. So this refuses only a plainly other model."""
        chat, greedy = self.chat, Sampling(temperature=0, max_new_tokens=TRIAL_TOKENS)
        text = "Unquestionably, 1234567 naïve koalas\n\n\tdef f(x): return x**2  # 思考 думать 🙂"
        extra = self.complete(text, 1, greedy).usage["prompt_tokens"] - len(chat.encode(text))
        require(extra in (0, 1), "the server's tokenizer is not that of --model")  # it may add a first token

        trials = [prompt for prompt in prompts if prompt.mode == "think"][:TRIALS]
        replies = [reply.example for reply in self.replies(trials, greedy, 0, None) if "refused" not in reply.row]
        require(replies, "the server refuses the prompts: is its context too short for them?")
        # The switch was forced, and a server's text may not encode back to its tokens where a thought ends.
        # So compare what lies between.
        ends = [[*reply.ids[reply.prompt_length :], chat.end_think_id].index(chat.end_think_id) for reply in replies]
        drawn = [
            Example(reply.ids[: reply.prompt_length + end + 1], reply.prompt_length + chat.switch_position + 1)
            for reply, end in zip(replies, ends, strict=True)
        ]
        ours = torch.cat([self.head.logits(one.x).argmax(1) for one in self.source.states(drawn)]).numpy()
        share = np.mean(ours == np.concatenate([reply.ids[reply.prompt_length :] for reply in drawn]))
        found = f"--model finds {share:.0%} of the server's greedy tokens likeliest"
        require(share >= AGREEMENT, f"the server holds another model, or a badly quantised one: {found}")
        say(f"Sampling from {self.client.model}. {found}.")
