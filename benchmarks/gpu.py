"""One GPU, settled in one command: the tests that need it, the toy from end to end, and then speed.

Speed is measured on Qwen3's shapes with random weights. Toy sizes, without a GPU, show only that the parts run.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sft
from benchmarks.common import SHAPES, plain_logprobs, randn, random_examples, random_source
from benchmarks.timing import Rows, race, timed
from ops.attention import packed_attention, paged_attention
from ops.cache import FP8, PAGE
from ops.logprobs import token_logprobs
from ops.packing import Example
from runtime import flags
from runtime.device import device
from runtime.log import require
from runtime.settings import Sampling
from sample import Sampler, sample
from text.prompts import Prompt
from training import sharding, speed


@dataclass(frozen=True)
class Sizes:
    compile: bool
    served: str = "Qwen3-8B"
    trained: str = "Qwen3-4B"
    requests: int = 400
    prompt: int = 1024
    reply: int = 2048
    tokens: int = 16384  # in a micro-batch


def checks(sizes: Sizes) -> Rows:
    require((flags.ROOT / "tests").exists(), "the tests are only in a checkout")
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-n", "6", "-q", "--tb=short"]
    done = subprocess.run(command, cwd=flags.ROOT, capture_output=True, text=True)
    require(done.returncode == 0, done.stdout[-6000:] + done.stderr)
    yield "The tests", "`pytest -m gpu`", done.stdout.splitlines()[-1]


def toy(sizes: Sizes) -> Rows:
    """The tiny preset, in bf16."""
    short = {"sft": ["--max-steps=20"], "dpo_tr": ["--rounds=1"]} if sizes.trained == "toy" else {}
    os.chdir(mkdtemp())
    for name, out in {"sft": "runs/tiny/sft", "dpo_tr": "runs/tiny/sgt", "eval": "report"}.items():
        argv = ["--preset=tiny", "--dtype=bf16", f"--out={out}", *short.get(name, [])]
        import_module(name).main(flags.parse(import_module(name).Config, name, argv))
    for domain, part in json.loads(Path("report/summary.json").read_bytes())["by_domain"].items():
        yield "The toy", f"{domain} prompts", f"{part['score']:.0%} right, {part['think_rate']:.0%} thinking"


def attention(sizes: Sizes) -> Rows:
    """Bytes of keys and values a second. The pages lie in random order, and far outgrow the L2 cache."""
    shape = SHAPES[sizes.served]
    heads, kv_heads, head_dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    source, target = randn(2, sizes.tokens * 2**15)
    copy = timed(partial(target.copy_, source), calls=10, traffic=2 * source.nbytes)
    uneven = np.random.default_rng(0).lognormal(np.log(sizes.reply), 0.9, 128).clip(1, sizes.tokens).astype(int)
    for lengths in ([sizes.reply] * 192, sorted(uneven.tolist(), reverse=True), [sizes.tokens] * 8):
        counts = [-(-length // PAGE) for length in lengths]
        table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        span = "-".join(map(str, sorted({min(lengths), max(lengths)})))
        for dtype in (torch.bfloat16, FP8) if source.is_cuda else (torch.float32,):
            keys, values = randn(2, 1, sum(counts), kv_heads, PAGE, head_dim).to(dtype)
            attend = paged_attention(heads, keys, values, table.to(device()), torch.tensor(lengths, device=device()))
            query = randn(len(lengths), heads, head_dim).to(source.dtype if source.is_cuda else dtype)
            traffic = 2 * sum(lengths) * kv_heads * head_dim * dtype.itemsize
            work = f"Decode attention, {len(lengths)} x {span} tokens, {8 * dtype.itemsize} bits"
            yield from race(work, {"ours": timed(partial(attend, 0, query), calls=20, traffic=traffic), "a copy": copy})


def packed(sizes: Sizes) -> Rows:
    """Training's attention, beside a call of cuDNN's for each sequence. That builds a kernel for every new length."""
    shape = SHAPES[sizes.trained]
    heads = shape["num_attention_heads"], shape["num_key_value_heads"], shape["num_key_value_heads"]
    qkv = [randn(sizes.tokens, count, shape["head_dim"]).requires_grad_() for count in heads]

    def both_ways(count: int, on: torch.device) -> None:
        torch.autograd.grad(packed_attention([sizes.tokens // count] * count, on)(0, *qkv), qkv, qkv[0].detach())

    def cudnn(count: int) -> None:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            both_ways(count, torch.device("cpu"))  # a CPU's form is the loop, wherever the tensors are

    for count in (1, 4, 16):
        contenders = {"ours": timed(partial(both_ways, count, device())), "cuDNN": timed(partial(cudnn, count))}
        yield from race(f"Attention with backward, {count} x {sizes.tokens // count} tokens", contenders)


def logprobs(sizes: Sizes) -> Rows:
    width, vocabulary = (SHAPES[sizes.trained][key] for key in ("hidden_size", "vocab_size"))
    inputs = randn(sizes.tokens, width).requires_grad_(), (0.02 * randn(vocabulary, width)).requires_grad_()
    targets = torch.randint(vocabulary, (sizes.tokens,), device=device())
    plain = torch.compile(plain_logprobs) if targets.is_cuda else plain_logprobs
    ours = timed(lambda: torch.autograd.grad(token_logprobs(*inputs, targets).sum(), inputs))
    theirs = timed(lambda: torch.autograd.grad(plain(*inputs, targets).sum(), inputs))
    return race(f"Log-probs with backward, {sizes.tokens} tokens", {"ours": ours, "compiled torch": theirs})


def training(sizes: Sizes) -> Rows:
    """Whole updates of one micro-batch: forward, backward with recomputation, clipping and AdamW."""
    source = random_source(SHAPES[sizes.trained])
    model = sharding.load(source, recompute=True, compile=sizes.compile)
    optimizer, config = sharding.adamw(model, 1e-6), sft.Config(model="", data="", micro_batch_tokens=sizes.tokens)

    def update(examples: list[Example]) -> None:
        for terms in sft.losses(model, examples, config):
            sharding.backward(terms["loss"])
        sharding.step(model, optimizer, 1.0)

    for count in (1, 4, 16):
        batch = random_examples(source, [sizes.tokens // count] * count)
        ours = timed(partial(update, batch), tokens=sizes.tokens, flops=3 * speed.forward_flops(source.config, batch))
        yield from race(f"SFT of {sizes.trained}, {count} x {len(batch[0])} tokens", {"ours": ours})


def queue(sizes: Sizes) -> Rows:
    """More requests than the cache can hold. Prefills, preemptions and graph capture count, but not compilation."""
    source = random_source(SHAPES[sizes.served])
    sampler, examples = Sampler(source, compile=sizes.compile), random_examples(source, [sizes.prompt] * sizes.requests)
    prompts = [Prompt({}, "auto", example.ids.tolist(), []) for example in examples]
    sample(sampler, prompts[:16], Sampling(max_new_tokens=2))
    settings = Sampling(max_new_tokens=sizes.reply)
    ours = timed(partial(sample, sampler, prompts, settings), tokens=sizes.requests * sizes.reply)
    work = f"Sampling {sizes.served}, {sizes.requests} requests, {sizes.prompt} tokens in and {sizes.reply} out"
    return race(work, {"ours": ours}, repeats=1)


def batch(sizes: Sizes) -> Rows:
    """One short batch, which is what transformers can do in the time. The GPU holds one model at a time."""
    import transformers

    sizes, shape = replace(sizes, requests=sizes.requests // 25 * 4, reply=sizes.reply // 16), SHAPES[sizes.served]
    yield from queue(sizes)
    with device():
        settings = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
        ids = torch.randint(shape["vocab_size"], (sizes.requests, sizes.prompt))
    generate = partial(model.generate, ids, do_sample=True, temperature=0.7, top_k=0)
    # Not cuDNN's attention, which would build a kernel for every length that the cache passes through.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        generate(max_new_tokens=2)
        theirs = timed(partial(generate, max_new_tokens=sizes.reply), tokens=sizes.requests * sizes.reply)
        yield from race("The same", {"transformers": theirs}, repeats=1)


PARTS = {"checks": checks, "toy": toy, "attention": attention, "packed": packed, "logprobs": logprobs}
PARTS |= {"sft": training, "batch": batch, "queue": queue}
