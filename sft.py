"""Stage 1, hybrid SFT: teach a model to reply both with a thought and without one.

    torchrun --nproc-per-node 8 sft.py --model Qwen/Qwen3-4B-Base --data sft.jsonl

This is ordinary fine-tuning on data that holds each prompt twice, once in each mode. The switch
token is part of the reply and so, by default, of the loss: the model ends up thinking about half the time.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import runtime.threads  # noqa: F401

import torch
from torch import Tensor

from model import LanguageModel, balancing_loss
from ops.packing import Example
from runtime import flags, ranks
from runtime.device import now
from runtime.files import digest
from runtime.log import describe, progress, require, say
from text.chats import demonstration
from text.rows import read_rows
from training import sharding, speed
from training.batches import Terms, detached, micro_batches, reply_logprobs, totals
from training.corpus import Corpus, tokenize
from training.progress import training
from training.run import Run, prepare_if_lacking
from training.settings import Training
from training.sharding import backward, step
from weights import checkpoint, toy
from weights.hybrid import with_switch


@dataclass(frozen=True, kw_only=True)
class Config(Training):
    """Hybrid SFT. The defaults are for the paper's scale."""

    model: str
    """A Hugging Face folder, a hub id or a training run's folder. `random` is the tiny preset's toy model."""
    data: str
    """An SFT file: rows of `messages` that end in the reply to learn."""
    cache: str | None = None
    """Where the tokenized data is kept, at 4 bytes a token. Runs can share it. Default: OUT/tokens."""
    epochs: int = 2
    """Passes over the data."""
    max_steps: int | None = None
    """Stop after this many updates, if the epochs hold more. The schedule shrinks to fit."""
    lr: float = 0.0
    """Peak learning rate, reached by a linear warm-up and followed by a cosine decay.
    0 stands for 8e-5, or ten times that with --lora."""
    warmup: float = 0.1
    """The share of updates spent warming up."""
    clip: float = 1.0
    """Largest gradient norm."""
    batch_tokens: int = 1 << 20
    """Tokens in one update, over all ranks."""
    max_length: int = 20480
    """An example longer than this, or than the model's context, is dropped with its partner."""
    switch: Literal["auto", "empty-thought", "bare"] = "auto"
    """How a direct reply opens: with an empty thought, which every server reads rightly, or with a bare </think>.
    auto keeps the model's own template if that has a switch, and is otherwise empty-thought."""
    learn_switch: bool = True
    """--no-learn-switch leaves the switch token out of the loss, for a model whose mode is always given."""
    router_aux_loss_coef: float | None = None
    """For a mixture of experts, the weight of the loss that evens out their load. Default: the model's own."""
    val_share: float = 0.005
    """At most this share of the examples, and at most 1,024, are held out for the validation loss."""
    val_every: int = 100
    """Updates between validation losses."""
    seed: int = 0
    """Decides the held-out prompts and the order of examples."""

    table = "sft"  # of a preset, which a copy of this file reads too

    def __post_init__(self) -> None:
        super().__post_init__()
        self.default_lr(8e-5)
        flags.require_positive(self, "epochs", "max_steps", "lr", "clip", "batch_tokens", "max_length", "val_every")
        require(0 <= self.warmup <= 1 and 0 <= self.val_share < 1, "--warmup and --val-share must be between 0 and 1")
        require(0 <= (self.router_aux_loss_coef or 0) < math.inf, "--router-aux-loss-coef must be 0 or more")


def split(corpus: Corpus, limit: int, config: Config) -> tuple[list[int], list[int]]:
    """Training and validation rows, which share no prompt."""
    groups = corpus.groups(limit)
    require(groups, f"{config.data}: every example, or its partner, is longer than {limit} tokens")
    train: list[int] = []
    val: list[int] = []
    room = min(config.val_share * sum(map(len, groups)), 1024)
    for group in random.Random(config.seed).sample(groups, len(groups)):
        (val if len(val) + len(group) <= room else train).extend(group)
    dropped, thinking = len(corpus.lengths) - len(train) - len(val), corpus.index["thinks"][train].sum()
    say(f"Examples: {len(train)} for training, of which {thinking} think, and {len(val)} for validation.")
    say(f"{dropped} were dropped, as they or their partners are over {limit} tokens.")
    return train, val


def learning_rate(step: int, steps: int, config: Config) -> float:
    """For updates numbered from 1. The rate is above zero at both ends, so no update is wasted."""
    warmup = max(1, round(config.warmup * steps))
    if step <= warmup:
        return config.lr * step / warmup
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup + 1))) / 2


def losses(model: LanguageModel, examples: list[Example], config: Config) -> Iterator[Terms]:
    """Each micro-batch's share of the mean loss over all reply tokens. Experts add a loss that evens out their load."""
    lengths, reply_tokens = [len(example) for example in examples], sum(example.reply_length for example in examples)
    for batch in micro_batches(examples, lengths, config.micro_batch_tokens):
        loads: list[Tensor] = []
        logprobs = reply_logprobs(model, batch.items, loads.append if model.config.num_experts else None)
        terms = {"loss": -logprobs.sum() * batch.weight / reply_tokens}
        if loads:
            terms["balancing_loss"] = balancing_loss(loads) * batch.weight * sum(map(len, batch.items)) / sum(lengths)
        yield terms


def objective(terms: Terms, model: LanguageModel, config: Config) -> Tensor:
    weight = model.config.router_aux_loss_coef if config.router_aux_loss_coef is None else config.router_aux_loss_coef
    return terms["loss"] + weight * terms.get("balancing_loss", 0)


def train(source: checkpoint.Checkpoint, corpus: Corpus, run: Run, config: Config) -> None:
    train_rows, val_rows = split(corpus, min(config.max_length, source.config.context), config)
    batches = corpus.batches(train_rows, config.epochs, config.batch_tokens, config.seed, config.max_steps)
    model = sharding.load_policy(source, run.dtype, config)
    optimizer = sharding.adamw(model, config.lr)

    with training(run, source, model, optimizer) as state:
        remaining = range(state.position.get("step", 0) + 1, len(batches) + 1)
        for number in progress("sft", len(remaining), "updates", remaining):
            # Sum the gradient over the update's micro-batches.
            examples, began, shares = corpus.examples(batches[number - 1]), now(), []
            for terms in losses(model, examples, config):
                backward(objective(terms, model, config))
                shares.append(detached(terms))

            # Step, at the rate that the schedule gives.
            lr = optimizer.param_groups[0]["lr"] = learning_rate(number, len(batches), config)
            metrics = {"step": number} | totals(shares) | {"lr": lr, "grad_norm": step(model, optimizer, config.clip)}
            metrics["seconds"] = now() - began
            metrics |= speed.rates(source.config, run.dtype, examples, metrics["seconds"])

            # Now and then, validate. Log, and save the state if that is due.
            if number % config.val_every == 0 or number == len(batches):
                if val_rows:
                    with torch.no_grad():
                        metrics["val_loss"] = totals(list(losses(model, corpus.examples(val_rows), config)))["loss"]
                say(describe(metrics))
            state.reached({"step": number}, metrics)
        state.finish()


def output_of(config: Config) -> Run:
    require(Path(config.data).is_file(), f"{config.data} is not a file")
    list(islice(read_rows(config.data, demonstration), 2000))  # a file in the wrong form shows before any download
    model = "random" if config.model == "random" else checkpoint.identify(config.model)
    return Run(config, __file__, "sft", {"data": digest(config.data), "model": model})


@ranks.joined()
def main(config: Config) -> None:
    prepare_if_lacking(config)
    run = ranks.once(lambda: output_of(config))
    if run.says_finished():
        return
    is_toy = config.model == "random"
    base = toy.random_checkpoint(config.seed) if is_toy else checkpoint.read(config.model, run.began)
    if config.router_aux_loss_coef:
        require(base.config.num_experts, "--router-aux-loss-coef needs a model with experts")
    source, cache = with_switch(base, run.identity["switch"]), Path(config.cache or run.folder / "tokens")
    tokens = ranks.once(lambda: tokenize(config.data, run.identity["data"], source.chat, cache))
    train(source, Corpus(tokens, 0 if config.learn_switch else source.chat.switch_position + 1), run, config)


if __name__ == "__main__":
    flags.run(main, Config)
