"""How fast training goes: seconds by phase, tokens a second and model FLOP utilisation (MFU)."""

import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from model import ModelConfig
from ops.packing import Example
from runtime import ranks
from runtime.device import compute_dtype, device, now

Figures = dict[str, float]
# Dense bf16 FLOP/s, from NVIDIA's data sheets. The first name that is part of the GPU's name counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H200 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


@contextmanager
def timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    began = now()
    yield
    seconds[name] = now() - began


def forward_flops(config: ModelConfig, examples: Sequence[Example]) -> int:
    """The products that a forward pass needs. Attention is causal, and only replies reach the head.

    Neighbours with the same prompt, like a pair's halves, need it once.
    """
    q_size, kv_size = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    width = config.num_experts_per_tok * config.moe_intermediate_size or config.intermediate_size  # of active experts
    block = config.hidden_size * (2 * q_size + 2 * kv_size + 3 * width + config.num_experts)
    products, previous = 0, b""
    for example in examples:
        prompt = example.ids[: example.prompt_length].tobytes()
        start, end = example.prompt_length if prompt == previous else 0, len(example)
        products += config.num_hidden_layers * ((end - start) * block + (end**2 - start**2) * q_size)
        products += example.reply_length * config.hidden_size * config.vocab_size
        previous = prompt
    return 2 * products


def matmul_flops(dtype: str) -> float:
    """FLOP/s in the fastest of ten large matrix products."""
    size = 8192 if torch.cuda.is_available() else 1024
    x = torch.ones(size, size, dtype=compute_dtype(dtype), device=device())
    return 2 * size**3 / min(timeit.repeat(lambda: x @ x, timer=now, repeat=10, number=1))


@cache
def peak_flops(dtype: str) -> float:
    """One rank's FLOP/s: from the data sheet for a GPU that we know, and otherwise measured."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return next((peak for model, peak in PEAKS.items() if model in name), None) or matmul_flops(dtype)


def rates(config: ModelConfig, dtype: str, examples: Sequence[Example], seconds: float, passes: int = 3) -> Figures:
    """Over all ranks. A backward pass counts as two forward `passes`, and recomputation does not count."""
    mfu = passes * forward_flops(config, examples) / (seconds * peak_flops(dtype) * ranks.size())
    return {"tokens_per_s": round(sum(map(len, examples)) / seconds), "mfu": mfu}


def round_rates(config: ModelConfig, dtype: str, seconds: Figures, sampled: int, trained: Sequence[Example]) -> Figures:
    """A DPO-tr round's. The reference's forward pass is part of the update, and makes a fourth pass."""
    phases = {"seconds": sum(seconds.values())} | {f"{phase}_seconds": value for phase, value in seconds.items()}
    sampling = {"sample_tokens_per_s": round(sampled / seconds["sample"])}
    return phases | sampling | rates(config, dtype, trained, seconds["update"], passes=4)
