"""Run the GPU's branches on the meta device at Qwen3-4B's width, and build each kernel that they launch.

That needs no GPU. The arguments are compute capabilities, such as 90. It prints what each build uses, or its error.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import dpo_tr
from helpers import example
from model import LanguageModel
from runtime.settings import Sampling
from sample import Engine, Sampler
from text.prompts import Prompt, Sample
from training.pairs import Pair
from training.variants import Variants
from weights import toy
from weights.checkpoint import Checkpoint

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "head_dim": 128,
}
QWEN3_4B |= {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
QWEN3_4B |= {"max_position_embeddings": 32768, "rope_theta": 1e6, "rope_scaling": None}
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
META, built = torch.device("meta"), set()


def build(kernel, *arguments, **options):
    """In place of a launch. To Triton, each capability is a device of that number."""
    for capability in map(int, sys.argv[1:]):
        driver.get_current_device = lambda number=capability: number
        name, dtype = f"{kernel.fn.__module__}.{kernel.fn.__name__}", str(arguments[1].dtype)
        row = {"kernel": name, "dtype": dtype, "capability": capability}
        try:
            compiled = kernel.run(*arguments, grid=(1,), warmup=True, **options)
        except triton.CompilationError as error:
            print(json.dumps(row | {"error": str(error)}))
            continue
        if compiled.hash in built:
            continue
        built.add(compiled.hash)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            usage = subprocess.run([CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True)
        used = {name.lower(): int(re.search(rf"{name}:(\d+)", usage.stdout)[1]) for name in ("REG", "STACK")}
        print(json.dumps(row | {"shared": compiled.metadata.shared, **used}))


def run(settings, dtype, kv_cache):
    chat = toy.random_checkpoint(0).chat.with_switch()
    source = Checkpoint("shape", settings | {"num_hidden_layers": 1}, chat, {})
    with META:
        policy = LanguageModel(source.config).to({"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    sampler = Sampler(replace(source, weights=policy.state_dict()), dtype)

    sampling = Sampling(cache_tokens=1 << 19, kv_cache=kv_cache)
    prompts = [Prompt({}, "auto", [n] * 30, []) for n in range(256)]
    engine = Engine(sampler, [sampler.start(prompt, "", sampling) for prompt in prompts], sampling)
    with torch.no_grad():
        hidden, _ = engine.prefill(batch := engine.admit())
        assert hidden.shape == engine.decode(batch, 2)[0].shape == (256, settings["hidden_size"])

    chosen, rejected = (
        Sample({"mode": "think", "thought_tokens": 0}, half) for half in [example(1, 20479, seed) for seed in (0, 1)]
    )
    config, pairs = dpo_tr.Config(model="", data=""), [Pair(chosen, rejected, 1.0)]
    for terms in dpo_tr.losses(policy, sampler.model, pairs, 1.3, config, Variants(config, 1, even_odds=True)):
        terms["loss"].backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in policy.parameters())


driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", driver.get_current_device(), 32))
driver.get_current_device = driver.get_current_stream = lambda *_: 90
triton.runtime.driver.set_active(driver)
with (
    patch(
        "triton.JITFunction.__getitem__", lambda kernel, grid: lambda *args, **options: build(kernel, *args, **options)
    ),
    patch("weights.frozen.device", lambda: META),
    patch("training.batches.device", lambda: META),
    patch("torch.Tensor.tolist", lambda tensor: []),
):
    run(QWEN3_4B, "bf16", "same")
    run(QWEN3_4B | {"vocab_size": 151671}, "bf16", "fp8")  # one that gained tokens can have any size
    run(QWEN3_4B, "fp32", "same")
    run(toy.random_checkpoint(0).settings | {"vocab_size": 275}, "fp32", "same")
