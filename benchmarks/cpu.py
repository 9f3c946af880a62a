"""Sampling, SFT and a DPO round on a CPU, beside the fastest peers doing the same work at their best precision."""

import ctypes
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import mkdtemp
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import dpo_tr
import sft
from benchmarks.timing import Contender, Rows, Turn, race
from data.sources import Problem, read_gsm8k
from ops.packing import Example
from prepare import problem_pair
from runtime.device import now, precision
from runtime.log import require
from runtime.settings import Computing, Sampling
from sample import load, sample
from text.chats import conversation, demonstration
from text.prompts import encode_prompts
from text.rows import read_rows, write_rows
from training.pairs import Pair
from training.speed import forward_flops
from weights import checkpoint, export
from weights.hybrid import with_switch

BATCH = 8  # examples or pairs in an update
SAMPLING: dict[str, Any] = {"temperature": 0.7, "max_new_tokens": 192}


@dataclass(frozen=True, kw_only=True)
class Bench(Computing):
    cpu_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The chat model of the CPU benchmarks."""
    data: str | None = None
    """GSM8K problems. Default: from the hub."""
    peer_python: str = sys.executable
    """The interpreter of an environment with trl==1.10.0 and requests. TRL dropped online DPO later."""
    gguf: tuple[str, ...] = ()
    """--cpu-model as GGUF files, such as f16 and Q8_0. With them, sampling is timed beside openvino-genai too."""
    repeats: int = 3
    """Each CPU figure is the median of this many runs."""

    @cached_property
    def problems(self) -> list[Problem]:
        return read_gsm8k(self.data, "train")


@dataclass(frozen=True)
class Workload:
    title: str
    prompts: int
    k: int = 2  # for sampling: TRL's DPO always takes 2
    options: dict[str, Any] = field(default_factory=dict)  # over SAMPLING, by names that the peers share, such as top_p
    system: str = ""  # a system prompt, for sampling and DPO
    thoughts: int = 1  # for SFT: each thought is repeated this many times
    lora: int = 0  # for SFT and DPO
    model: str = ""  # in place of --cpu-model, and so without OpenVINO


def peer(bench: Bench, seed: int, **job: Any) -> Turn:
    ctypes.CDLL(None).malloc_trim(0)  # give it the memory that we have freed
    out = mkdtemp()
    job = {"dtype": precision(bench.dtype), "out": out, "seed": seed} | job
    command = [bench.peer_python, str(Path(__file__).with_name("peers.py"))]
    keep_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}  # as ranks.py does for us
    spin = {name: value for name, value in os.environ.items() if name not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, env=spin | keep_memory)
    require(done.returncode == 0, f"the peer failed: {done.stderr.decode(errors='replace')[-300:]}")
    return Turn(*json.loads(Path(out, "result.json").read_text()))


def trl_peers(bench: Bench, name: str, **job: Any) -> dict[str, Contender]:
    """In bf16 TRL can keep fp32 master weights, as we do, or hold everything in bf16, which loses small updates."""
    kinds = ["bf16", "mixed"] if precision(bench.dtype) == "bf16" else ["fp32"]
    return {f"{name}, {kind}": partial(peer, bench, **job, dtype=kind) for kind in kinds}


def train(command: ModuleType, bench: Bench, **flags: Any) -> tuple[float, str]:
    """The seconds that a trainer of ours logs, and its folder. Like the peers, it recomputes nothing."""
    torch.ones(1 << 30)  # have memory at hand, as peers.py does: the first touch of a page is slow
    out = mkdtemp()
    command.main(command.Config(out=out, dtype=bench.dtype, activation_checkpointing=False, **flags))
    return sum(row["seconds"] for row in read_rows(Path(out, "metrics.jsonl"), dict)), out


def sampling(work: Workload, bench: Bench) -> Rows:
    model, options = work.model or bench.cpu_model, SAMPLING | work.options
    sampler = load(model, bench.dtype)
    rows = [{"prompt": problem.prompt, "system": work.system} for problem in bench.problems[: work.prompts]]
    prompts = encode_prompts(rows, sampler.chat, sampler.config.context, "auto")

    def ours(seed: int) -> Turn:
        torch.ones(1 << 30)  # as in train
        began = now()
        replies = [reply.example for reply in sample(sampler, prompts, Sampling(k=work.k, seed=seed, **options))]
        seconds, tokens = now() - began, sum(reply.reply_length for reply in replies)
        return Turn(seconds, tokens, flops=forward_flops(sampler.config, replies), dtype=bench.dtype)

    theirs = partial(peer, bench, model=model, prompts=[prompt.ids for prompt in prompts], k=work.k, options=options)
    peers: dict[str, Contender] = {"transformers": partial(theirs, task="generate")}
    for gguf, cache in product(() if work.model else bench.gguf, (precision(bench.dtype).replace("fp", "f"), "u8")):
        name = f"OpenVINO GenAI, {Path(gguf).name}, {cache} cache"
        peers[name] = partial(theirs, task="openvino", gguf=gguf, cache=cache, shared=bool(work.system))
    return race(work.title, {"ours": ours} | peers, bench.repeats)


def training(work: Workload, bench: Bench) -> Rows:
    """Both sides get the same ids, learn the replies alone, and make about as many updates."""
    source = with_switch(checkpoint.read(work.model or bench.cpu_model))
    model, data = Path(mkdtemp(), "hybrid"), Path(mkdtemp(), "sft.jsonl")
    export.write(model, source, {}, "")
    problems = [replace(problem, thought=problem.thought * work.thoughts) for problem in bench.problems[: work.prompts]]
    write_rows(data, [problem_pair(problem)[n % 2] or {} for n, problem in enumerate(problems)])  # each mode in turn
    parts = list(source.chat.examples(list(read_rows(data, demonstration))))
    examples = [Example(np.array(prompt + reply), len(prompt)) for prompt, reply in parts]
    tokens = sum(map(len, examples))
    batch_tokens = math.ceil(tokens * BATCH / len(examples)) + max(map(len, examples)) // 2

    def ours(seed: int) -> Turn:
        flags = {"epochs": 1, "batch_tokens": batch_tokens, "val_share": 0, "lora": work.lora}
        seconds, _ = train(sft, bench, model=str(model), data=str(data), seed=seed, **flags)
        return Turn(seconds, tokens, flops=3 * forward_flops(source.config, examples), dtype=bench.dtype)

    rows = [{"input_ids": p + r, "completion_mask": [0] * len(p) + [1] * len(r)} for p, r in parts]
    rows.sort(key=lambda row: -len(row["input_ids"]))  # on so few rows TRL would sort only within a batch
    theirs = partial(trl_peers, bench, task="sft", model=str(model), rows=rows, lora=work.lora)
    grouped = theirs("TRL grouped by length", options={"train_sampling_strategy": "sequential", "max_length": None})
    packing = {"packing": True, "max_length": batch_tokens, "per_device_train_batch_size": 1}
    return race(work.title, {"ours": ours} | grouped | theirs("TRL packing", options=packing), bench.repeats)


def dpo_round(work: Workload, bench: Bench) -> Rows:
    """TRL trains on every pair, so here we too keep those that we would skip."""
    model, options, data = work.model or bench.cpu_model, SAMPLING | work.options, Path(mkdtemp(), "rows.jsonl")
    rows = [{"prompt": problem.prompt, "system": work.system} for problem in bench.problems[: work.prompts]]
    write_rows(data, [row | {"answer": "?"} for row in rows])

    def ours(seed: int) -> Turn:
        flags = options | {"k": 2, "rounds": 1, "prompts_per_round": len(rows), "pairs_per_update": BATCH, "alpha": 0}
        flags |= {"reward": "exact", "micro_batch_tokens": 1024, "lora": work.lora}
        with patch("dpo_tr.choose_pair", lambda group, rng: Pair(group[0], group[1], 1.0)):
            seconds, out = train(dpo_tr, bench, model=model, data=str(data), seed=seed, **flags)
        return Turn(seconds, sum(read_rows(Path(out, "samples/round-1.jsonl"), lambda row: row["tokens"])))

    chats, batch = [{"prompt": conversation(row)} for row in rows], {"per_device_train_batch_size": BATCH}
    job = {"task": "dpo", "model": model, "rows": chats, "options": options | batch, "lora": work.lora}
    peers = trl_peers(bench, "TRL OnlineDPOTrainer", **job)
    return race(work.title, {"ours": ours} | peers, bench.repeats)


LARGE = Workload("SmolLM3-3B, 16 prompts x 2, top-p, 64 tokens", prompts=16, model="HuggingFaceTB/SmolLM3-3B")
NUCLEUS = {"temperature": 0.6, "top_p": 0.95, "max_new_tokens": 64}
RULES = " ".join(f"Rule {n}: show each step of your working." for n in range(40))
PARTS = {
    "sample": partial(sampling, Workload("Sampling 16 prompts x 4, up to 192 tokens", prompts=16, k=4)),
    "one": partial(sampling, Workload("Sampling one reply", prompts=1, k=1)),
    "system": partial(sampling, Workload("16 x 2, long system prompt, top-p", 16, options=NUCLEUS, system=RULES)),
    "3b": partial(sampling, replace(LARGE, options=NUCLEUS)),
    "sft": partial(training, Workload("SFT on 32 examples", prompts=32)),
    "sft-long": partial(training, Workload("SFT on 8 examples, thoughts x 10", prompts=8, thoughts=10)),
    "dpo": partial(dpo_round, Workload("One online DPO round, 8 prompts x 2", prompts=8)),
    "dpo-lora": partial(dpo_round, Workload("One online DPO round with LoRA, 8 prompts x 2", prompts=8, lora=16)),
}
