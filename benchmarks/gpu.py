"""One GPU, settled in one command: checks of its results, the toy from end to end, and then speed.

Speed is measured on Qwen3's shapes with random weights. Toy sizes, without a GPU, show only that the parts run.
The parts come in order of use, and are sized for about 8 minutes on an H100, which is an estimate.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sft
from benchmarks.common import SHAPES, plain_logprobs, randn, random_examples, random_source, transformers_model
from benchmarks.timing import Rows, race, timed
from ops.attention import packed_attention, paged_attention
from ops.cache import FP8, PAGE
from ops.logprobs import token_logprobs
from ops.packing import Example, joined
from ops.shards import gather
from reward import RewardModel
from runtime import flags
from runtime.device import device, has_fp8
from runtime.log import UserError, require
from runtime.settings import Sampling
from sample import Sampler, sample
from text.prompts import Prompt
from training import sharding, speed
from training.batches import reply_logprobs
from weights.checkpoint import EMBEDDING, HEAD

SHORT = {"sft": ["--max-steps=100"], "switch": ["--think-rate=0.5"], "dpo_tr": ["--rounds=1"]}  # the toy, on a CPU


@dataclass(frozen=True)
class Sizes:
    compile: bool
    served: str = "Qwen3-8B"
    trained: str = "Qwen3-4B"
    requests: int = 256
    prompt: int = 1024
    reply: int = 2048
    tokens: int = 16384  # in a micro-batch


def within(limit: float, case: str, errors: Tensor) -> tuple[str, str, str]:
    largest = errors.abs().max().item()
    require(largest <= limit, f"{case}: the error beside transformers is {largest:.2g}, over {limit}")
    return "The largest error beside transformers", case, f"{largest:.2g}, of {limit} allowed"


def checks(sizes: Sizes) -> Rows:
    """Sampling, training and scoring in bf16, held to transformers in fp32, on two layers of a real width."""
    torch.manual_seed(0)
    source = random_source(SHAPES[sizes.trained] | {"num_hidden_layers": 2})
    theirs, embedding = transformers_model(source.settings, torch.float32), source.weights[EMBEDDING]
    theirs.load_state_dict(source.weights | {HEAD: embedding})

    def last_logits(ids: Sequence[int] | np.ndarray, count: int) -> Tensor:
        return theirs(torch.tensor(ids, device=device()).long()[None], logits_to_keep=count).logits[0]

    # Of hundreds of draws, the least likely lies at the edge of the nucleus.
    prompts = [Prompt({}, "auto", example.ids.tolist(), []) for example in random_examples(source, [1, 99, 700])]
    settings = Sampling(k=3, top_p=0.3, max_new_tokens=40)
    examples = [reply.example for reply in sample(Sampler(source, "bf16", sizes.compile), prompts, settings)]
    logits = torch.cat([last_logits(example.ids[:-1], example.reply_length) for example in examples])
    drawn = joined([example.ids[example.prompt_length :] for example in examples], device())
    masses = (logits.detach() / settings.temperature).softmax(1)
    likelier = (masses * (masses > masses.gather(1, drawn[:, None]))).sum(1)
    yield within(0.05, "top-p", likelier.max() - settings.top_p)

    model = sharding.load(source, "bf16", recompute=True, compile=sizes.compile)
    ours, expected = reply_logprobs(model, examples), -F.cross_entropy(logits, drawn, reduction="none")
    yield within(0.15, "log-probs", ours - expected)
    (ours + expected).sum().backward()
    found = {name: gather(weight.grad) for name, weight in model.named_parameters() if weight.grad is not None}
    pairs = [(found[name], weight.grad) for name, weight in theirs.named_parameters()]
    yield within(0.1, "gradients, relative", torch.stack([(a - b).norm() / b.norm() for a, b in pairs]))

    # With this head, a reward is the logit of token 0.
    judge = RewardModel(replace(source, weights=source.weights | {"score.weight": embedding[:1]}), "bf16")
    rows = [{"prompt": "?", "response": text} for text in ("Yes", "No. " * 99)]
    rewards = torch.tensor([row["reward"] for row in judge(rows)], device=device())
    logits = torch.cat([last_logits(judge.encode(row), 1) for row in rows])
    yield within(0.1, "rewards, relative", (rewards - logits[:, 0]) / logits.std())


def tests(sizes: Sizes) -> Rows:
    """Finer checks, which need pytest and a checkout. Those of torch.compile are slow, and run only with --compile."""
    result = "not run: they need pytest, and a checkout"
    if find_spec("pytest") and (flags.ROOT / "tests").exists():
        options = ["-m", "gpu", "-k", "" if sizes.compile else "not compiled", "-q", "--tb=short"]
        command = [
            sys.executable,
            "-m",
            "pytest",
            *options,
            "tests/core/test_kernels.py",
            "tests/benchmarks/test_gpu.py",
        ]
        done = subprocess.run(command, cwd=flags.ROOT, capture_output=True, text=True)
        require(done.returncode == 0, done.stdout[-6000:] + done.stderr)
        result = done.stdout.splitlines()[-1]
    yield "The tests", "`pytest -m gpu`", result


def toy(sizes: Sizes) -> Rows:
    """The tiny preset in bf16 where the hardware has it, routed by switch.py and by DPO-tr."""

    def run(name: str, *argv: str) -> None:
        short = SHORT.get(name, []) if sizes.trained == "toy" else []
        module = import_module(name)
        module.main(flags.parse(module.Config, name, ["--preset=tiny", "--dtype=auto", *argv, *short]))

    os.chdir(mkdtemp())
    run("sft")
    for name in ("switch", "dpo_tr"):
        try:
            run(name, f"--out={name}")
        except UserError as error:  # a toy that is cut short is half trained, and switch.py may rightly refuse it
            require(sizes.trained == "toy" and str(error).startswith("no model was written"), str(error))
            yield f"The toy after {name}.py", "refused", str(error)
            continue
        run("eval", f"--model={name}", f"--out=eval-{name}")
        for domain, part in json.loads(Path(f"eval-{name}/summary.json").read_bytes())["by_domain"].items():
            yield f"The toy after {name}.py", domain, f"{part['score']:.0%} right, {part['think_rate']:.0%} thinking"


def attention(sizes: Sizes) -> Rows:
    """Bytes of keys and values a second. The pages lie in random order, and far outgrow the L2 cache."""
    shape = SHAPES[sizes.served]
    heads, kv_heads, head_dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    source, target = randn(2, sizes.tokens * 2**15)
    copy = timed(partial(target.copy_, source), calls=10, traffic=2 * source.nbytes)
    dtypes = [torch.bfloat16, FP8] if has_fp8() else [torch.bfloat16]
    uneven = np.random.default_rng(0).lognormal(np.log(sizes.reply), 0.9, 128).clip(1, sizes.tokens).astype(int)
    for lengths in ([sizes.reply] * 192, sorted(uneven.tolist(), reverse=True), [sizes.tokens] * 8):
        counts = [-(-length // PAGE) for length in lengths]
        table = torch.nn.utils.rnn.pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        span = "-".join(map(str, sorted({min(lengths), max(lengths)})))
        for dtype in dtypes if source.is_cuda else [torch.float32]:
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
    sizes, shape = replace(sizes, requests=sizes.requests // 4, reply=sizes.reply // 16), SHAPES[sizes.served]
    yield from queue(sizes)
    model = transformers_model(shape, torch.bfloat16)
    ids = torch.randint(shape["vocab_size"], (sizes.requests, sizes.prompt), device=device())
    generate = partial(model.generate, ids, do_sample=True, temperature=0.7, top_k=0)
    # Not cuDNN's attention, which would build a kernel for every length that the cache passes through.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        generate(max_new_tokens=2)
        theirs = timed(partial(generate, max_new_tokens=sizes.reply), tokens=sizes.requests * sizes.reply)
        yield from race("The same", {"transformers": theirs}, repeats=1)


PARTS = {"checks": checks, "tests": tests, "toy": toy, "attention": attention, "queue": queue, "sft": training}
PARTS |= {"logprobs": logprobs, "batch": batch, "packed": packed}
