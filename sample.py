"""Sample replies: continuous batching over a paged KV cache.

    python sample.py --model M                      chat
    python sample.py --model M --prompt TEXT
    torchrun sample.py --model M --data F --out F
    from sample import load; load(M).generate(["31%7"])

Sequences wait in one queue, join the batch when the cache has room, and leave it when they end. If
the cache runs out of pages, the youngest sequence gives its own back and is recomputed later.
"""

import gc
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import runtime.threads  # noqa: F401

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from model import LanguageModel
from ops.cache import PAGE
from ops.draw import draw, exact_logits, log_odds_against
from ops.packing import padded
from ops.prefill import Entry, Prefixes, prefill
from runtime import flags, journal, ranks
from runtime.device import compute_dtype, device
from runtime.files import digest
from runtime.log import describe, progress, require, say
from runtime.outputs import Output, file_output
from runtime.settings import Mode, Preset, Reporting, Sampling
from text.chats import Message, prompt_row
from text.dial import Dial
from text.prompts import Prompt, Sample, Sequence, answers, closing_places, encode_prompts, job_groups, per_row, started
from text.rows import Row, read_rows, write_rows
from weights import checkpoint
from weights.frozen import PREFILL_TOKENS, FrozenModel, cache_for, compile_blocks


@dataclass(frozen=True, kw_only=True)
class Config(Preset, Reporting, Dial, Sampling):
    """Reply to a file of prompts or to one prompt. With neither, chat."""

    model: str
    """A Hugging Face folder, a hub id or a training run's folder."""
    prompt: str | None = None
    """One prompt."""
    data: str | None = None
    """A prompts file."""
    out: str | None = None
    """The samples file to write."""
    mode: Mode = "auto"
    """In auto the model decides whether to think."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_dial(self.mode)
        require(self.prompt is None or self.data is None, "give --prompt or --data, not both")
        require(self.out or not self.data, "--data needs --out, the file to write")
        require(self.data or self.think_rate is None, "--think-rate ranks the prompts of --data: try --think-bias")


BURST = 8  # steps that a GPU takes before the host looks at the tokens


class Sampler:
    """This rank's own whole copy of a model. Ranks decode for different lengths, so a sharded one would hang."""

    def __init__(self, source: checkpoint.Checkpoint, dtype: str = "auto", compile: bool = False) -> None:
        self.config, self.chat, self.dtype = source.config, source.chat, compute_dtype(dtype)
        self.compile = compile and device().type == "cuda"  # the compiler cannot read a CPU's packed weights
        if ranks.GLIBC and self.config.hidden_size > 1024:  # the freed memory that we keep would come to gigabytes
            ranks.GLIBC.mallopt(ranks.M_MMAP_MAX, 65536)  # which is its default
        with torch.device("meta"):
            outline = LanguageModel(self.config)
        self.set_weights(checkpoint.reader(source, outline))

    def set_weights(self, tensor_of: Callable[[str], Tensor]) -> None:
        self.release()
        self.model = FrozenModel(self.config, tensor_of, self.dtype)
        if self.compile:
            compile_blocks(self.model)

    def release(self) -> None:
        """Give the weights' memory back, until the next `set_weights`."""
        if vars(self).pop("model", None) and self.compile:
            gc.collect()  # a compiled block refers to itself

    def generate(self, prompts: list[str | Row], mode: Mode = "auto", **settings: Any) -> list[Row]:
        """Rows as in a samples file, for texts or prompt rows. `settings` are flags, such as k or temperature."""
        require(not isinstance(prompts, str | dict), "generate takes a list of prompts")
        rows = [prompt_row({"prompt": prompt} if isinstance(prompt, str) else prompt) for prompt in prompts]
        encoded, sampling = encode_prompts(rows, self.chat, self.config.context, mode), Sampling(**settings)
        keys = product(range(len(encoded)), range(sampling.k))
        sequences = [self.start(encoded[n], f"0 {n} {i}", sampling) for n, i in keys]
        for _ in Engine(self, sequences, sampling).run() if sequences else ():
            pass
        return [s.prompt.row | {"sample": n % sampling.k} | s.fields(self.chat) for n, s in enumerate(sequences)]

    def start(self, prompt: Prompt, key: str, settings: Sampling) -> Sequence:
        return started(prompt, key, settings, self.chat, self.config.context)


def load(model: str, dtype: str = "auto") -> Sampler:
    """For a notebook or a script. It needs no process group."""
    return Sampler(checkpoint.read(str(model)), dtype)


class Engine:
    """Runs some sequences to their ends."""

    def __init__(self, sampler: Sampler, sequences: list[Sequence], settings: Sampling) -> None:
        self.model, self.chat, self.settings = sampler.model, sampler.chat, settings
        self.waiting, self.device = deque(sequences), self.model.head.device
        self.running: list[Sequence] = []  # oldest first
        config, limits = sampler.config, sorted(sequence.limit for sequence in sequences)[-settings.max_batch :]
        self.cache = cache_for(self.model, limits, settings)
        self.graphs = None
        # Except on Hopper and Blackwell, the experts' grouped products wait for the host, which a graph cannot.
        if self.device.type == "cuda" and (not config.num_experts or torch.cuda.get_device_capability()[0] in (9, 10)):
            from ops.graphs import Graphs

            self.graphs = Graphs(padded(len(limits)), 2 + math.ceil(limits[-1] / PAGE), self.device)

    @torch.inference_mode()
    def run(self) -> Iterator[list[Sequence]]:
        """After each step or burst of steps, yields the sequences that grew."""
        while self.waiting or self.running:
            if admitted := self.admit():
                batch, (hidden, tokens) = list(admitted), self.prefill(admitted)
                self.running += batch
            else:
                steps = self.make_room()
                batch = self.running
                hidden, tokens = self.decode(batch, steps)
            self.choose_modes(batch, hidden)
            for sequence, drawn in zip(batch, tokens, strict=False):
                sequence.extend(drawn, self.chat)
                if sequence.done:
                    self.cache.release(sequence.pages)
            self.running = [sequence for sequence in self.running if not sequence.done]
            yield batch

    def admit(self) -> dict[Sequence, Entry]:
        """Take sequences from the queue while they fit, leaving each running one a page to grow into."""
        admitted: dict[Sequence, Entry] = {}
        tokens, room = 0, self.settings.max_batch - len(self.running)
        if not self.waiting or room < max(1, self.settings.max_batch // 8):  # a prefill stalls the batch
            return admitted
        prefixes = Prefixes(Entry(sequence.ids[:-1], sequence.pages) for sequence in self.running)
        while self.waiting and tokens < PREFILL_TOKENS and len(admitted) < room:
            sequence, spare = self.waiting[0], len(self.running) + len(admitted)
            shared, borrowed = prefixes.shared_with(sequence.ids)
            if not self.cache.grow(sequence.pages, len(sequence.ids), spare, shared):
                break
            admitted[self.waiting.popleft()] = prefixes.add(Entry(sequence.ids, sequence.pages, borrowed))
            tokens += admitted[sequence].cost
        return admitted

    def make_room(self) -> int:
        """Give each running sequence pages for its next steps, preempting the youngest if need be. How many steps?"""
        free = (sequence.free_steps(self.chat.switch_position) for sequence in self.running)
        steps = min(BURST, *free) if self.graphs else 1
        for sequence in self.running:
            while not self.cache.grow(sequence.pages, len(sequence.ids) + steps - 1):
                youngest = self.running.pop()
                self.cache.release(youngest.pages)
                self.waiting.appendleft(youngest)
                if youngest is sequence:
                    break
        return steps

    def prefill(self, admitted: dict[Sequence, Entry]) -> tuple[Tensor, list[list[int]]]:
        """Cache whole sequences, and return their last hidden states and next tokens."""
        hidden = prefill(self.model.model, self.cache, list(admitted.values()))
        drawn = self.draw(self.model.logits(hidden), self.uniforms(list(admitted), 1, len(admitted))[0])
        return hidden, drawn[:, None].tolist()

    def decode(self, batch: list[Sequence], steps: int) -> tuple[Tensor, list[list[int]]]:
        """The last hidden states, and each sequence's next few tokens. They go back in without leaving the device."""
        size, width = padded(len(batch)) if self.graphs else len(batch), max(len(s.pages) for s in batch)
        table = np.zeros((size, 2 + width), dtype=int)  # padding: token 0 at position 0 of page 0
        for row, sequence in zip(table, batch, strict=False):
            row[: 2 + len(sequence.pages)] = [sequence.ids[-1], len(sequence.ids) - 1, *sequence.pages]
        state, drawn = torch.tensor(table).to(self.device), []
        step = partial(self.graphs.replay, self.step) if self.graphs else self.step
        for uniforms in self.uniforms(batch, steps, size):
            hidden, tokens = step(state, uniforms)
            drawn.append(tokens.clone())
            state[:, 0] = tokens
            state[:, 1] += 1
        return hidden, torch.stack(drawn, dim=1).tolist()

    def step(self, state: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Each row of `state` is a token, its position, and then its sequence's pages."""
        tokens, positions, table = state[:, 0], state[:, 1], state[:, 2:]
        attend = self.cache.attention(self.model.config.num_attention_heads, table, positions)
        hidden = self.model.model(tokens, positions, attend)
        return hidden, self.draw(self.model.logits(hidden), uniforms)

    def uniforms(self, batch: list[Sequence], steps: int, size: int) -> Tensor:
        """[steps, size], in (0, 1]. Each sequence has its own stream, with one number a position."""
        numbers = np.ones((steps, size), dtype=np.float32)
        numbers[:, : len(batch)] = [[1 - sequence.rng.random() for sequence in batch] for _ in range(steps)]
        return torch.tensor(numbers).to(self.device)

    def draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        logits = logits[:, : self.chat.vocab_size]  # a model may have spare rows that stand for no text
        return draw(logits, uniforms, self.settings.temperature, self.settings.top_k, self.settings.top_p)

    def choose_modes(self, batch: list[Sequence], hidden: Tensor) -> None:
        """For the sequences that stand at the switch: note the odds of thinking, and let the dial choose."""
        if not (switch := self.chat.switch):
            return
        if not (rows := [row for row, sequence in enumerate(batch) if sequence.has_replied(switch.shared)]):
            return
        logits = exact_logits(hidden[rows], self.model.head[: self.chat.vocab_size])
        odds = log_odds_against(logits, switch.direct_id, switch.think[0] if switch.form == "bare" else None)
        for row, think_logit, own_logits in zip(rows, odds.tolist(), logits, strict=True):
            sequence, mode = batch[row], batch[row].prompt.mode
            sequence.think_logit = think_logit
            if choice := sequence.prompt.choice:
                thinks = choice.thinks(think_logit, 1 - sequence.rng.random(), self.settings.temperature)
                mode = "think" if thinks else "direct"
                sequence.forced = switch.opening(mode)[len(switch.shared) :]
            if mode == "think" and switch.think == switch.shared:  # no token says "think", so ban those that do not
                own_logits[self.chat.no_thought_ids] = -math.inf
                first = self.draw(own_logits[None], self.uniforms([sequence], 1, 1)[0])
                sequence.forced = first.tolist()


def sample(
    sampler: Sampler, prompts: list[Prompt], settings: Sampling, round: int = 0, saved: Path | None = None
) -> list[Sample]:
    """k replies to each prompt, in order. The ranks share the work, and all get every reply. `saved` is a journal."""
    k = settings.k

    def replies(own: Sampling, jobs: list[int]) -> Iterator[tuple[int, tuple[Row, np.ndarray]]]:
        numbers = {sampler.start(prompts[job // k], f"{round} {job // k} {job % k}", settings): job for job in jobs}
        for batch in Engine(sampler, list(numbers), own).run():
            for sequence in (sequence for sequence in batch if sequence.done):
                yield numbers[sequence], (sequence.fields(sampler.chat), np.array(sequence.ids, dtype=np.int32))
        torch.cuda.empty_cache()  # else optimiser state would settle in the cache's block and pin all of it

    def work(jobs: list[int]) -> Iterable[tuple[int, tuple[Row, np.ndarray]]]:
        results = replies(settings, jobs)
        if device().type == "cpu" and torch.get_num_threads() > 1:
            from weights.workers import on_cores

            results = on_cores(replies, settings, jobs, per_row(prompts, k), sampler.model)
        return progress("sample", len(jobs), "replies", results)

    results, samples = journal.share(work, job_groups(prompts, k), saved, partial(answers, prompts, k)), []
    for job, (fields, ids) in enumerate(results):
        budget = settings.think_budget if fields.get("budgeted") else None
        closing = closing_places(prompts[job // k], list(ids), sampler.chat, budget)
        samples.append(Sample.of(prompts[job // k], job % k, fields, ids, closing))
    return samples


def log_odds(sampler: Sampler, prompts: list[Prompt], settings: Sampling) -> list[float]:
    """Each prompt's log-odds of thinking."""
    assert sampler.chat.switch
    at_switch = [replace(prompt, opening=sampler.chat.switch.shared) for prompt in prompts]
    one_token = replace(settings.sampling(1), max_new_tokens=1, think_budget=None)
    return [reply.row["think_logit"] for reply in sample(sampler, at_switch, one_token)]


def with_dial(sampler: Sampler, prompts: list[Prompt], dial: Dial, settings: Sampling) -> list[Prompt]:
    if not dial.dialled:
        return prompts
    require(sampler.chat.switch, "the dial needs a hybrid model, and this one's template has no switch")
    choices = dial.choices(len(prompts), lambda: log_odds(sampler, prompts, settings), settings.seed)
    return [replace(prompt, choice=choice) for prompt, choice in zip(prompts, choices, strict=True)]


def status(row: Row) -> str:
    return "[" + describe({name: row[name] for name in ("mode", "p_think", "tokens", "format_error")}) + "]"


def converse(sampler: Sampler, config: Config) -> None:
    """Chat on the terminal, showing each token as it comes."""
    chat = sampler.chat
    messages: list[Message] = []
    print("Type a message, or Ctrl-D to leave.\n> ", end="", flush=True)
    for line in sys.stdin:
        if line.strip():
            messages.append({"role": "user", "content": line.strip()})
            prompts = encode_prompts([{"messages": messages}], chat, sampler.config.context, config.mode)
            sequence = sampler.start(with_dial(sampler, prompts, config, config)[0], f"turn {len(messages)}", config)
            stream, shown = DecodeStream(skip_special_tokens=True), 0
            for _ in Engine(sampler, [sequence], config).run():
                visible = chat.visible(sequence.reply)
                print(*(stream.step(chat.tokenizer, id) or "" for id in visible[shown:]), sep="", end="", flush=True)
                shown = len(visible)
            row = sequence.fields(chat)
            messages.append({"role": "assistant", "content": row["response"], "thought": ""})
            print("\n" + status(row))
        print("> ", end="", flush=True)


def output_of(config: Config) -> Output:
    inputs = {"model": checkpoint.identify(config.model), "data": config.data and digest(config.data)}
    return file_output(config, __file__, inputs)


@ranks.joined()
def main(config: Config) -> None:
    if config.data is None and config.prompt is None:
        require(ranks.size() == config.k == 1 and not config.out, "a chat has one process, one reply and no --out")
        return converse(Sampler(checkpoint.read(config.model), config.dtype, config.compile), config)
    rows = list(read_rows(config.data, prompt_row)) if config.data else [prompt_row({"prompt": config.prompt})]
    output = ranks.once(lambda: output_of(config)) if config.out else None
    if output and output.says_finished():
        return
    source = checkpoint.read(config.model, output.began if output else None)
    prompts = encode_prompts(rows, source.chat, source.config.context, config.mode, config.data)
    sampler = Sampler(source, config.dtype, config.compile)
    prompts = with_dial(sampler, prompts, config, config)
    if not output:
        for reply in sample(sampler, prompts, config):
            thought = f"<think>{reply.row['thought']}</think>" if reply.row["thought"] else ""
            say(f"{thought}{reply.row['response']}\n{status(reply.row)}")
        return
    with output.claimed():
        replies = sample(sampler, prompts, config, saved=output.journal("replies"))
        output.write(lambda draft: write_rows(draft / output.rules.names[0], (reply.row for reply in replies)))
    say(f"Wrote {len(replies)} rows to {config.out}")


if __name__ == "__main__":
    flags.run(main, Config)
