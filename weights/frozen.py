"""What sampling keeps in memory: a whole copy of the model, arranged for speed, and a cache in the room left over."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from model import MLP, Attention, LanguageModel, ModelConfig
from ops import cache
from ops.cache import PAGE, PagedCache
from ops.layers import Packed
from runtime.device import device
from runtime.settings import Sampling

PREFILL_TOKENS = 8192  # a prefill takes no further sequence once it has this many
CPU_CACHE_BYTES = 4 << 30
INDUCTOR: dict[str, Any] = {"emulate_precision_casts": True}  # round as eager code does, whatever is fused


def compile_blocks(model: LanguageModel) -> None:
    """Fuse the small operations around the matrix products. All blocks share the compiled code."""
    torch._dynamo.config.recompile_limit = 64  # each of three models needs a few variants, by number of tokens
    for block, half in product(model.model.layers, ("before", "after")):
        setattr(block, half, torch.compile(getattr(block, half), dynamic=True, fullgraph=True, options=INDUCTOR))


class FusedAttention(Attention):
    """With q, k and v as one product."""

    def __init__(self, plain: Attention) -> None:
        nn.Module.__init__(self)
        self.head_dim, self.q_norm, self.k_norm = plain.head_dim, plain.q_norm, plain.k_norm
        self.qkv_proj, self.o_proj = Packed(plain.q_proj, plain.k_proj, plain.v_proj), Packed(plain.o_proj)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv_proj(x).split_with_sizes(self.qkv_proj.sizes, dim=1)


class FusedMLP(MLP):
    """With gate and up as one product."""

    def __init__(self, plain: MLP) -> None:
        nn.Module.__init__(self)
        self.gate_up_proj, self.down_proj = Packed(plain.gate_proj, plain.up_proj), Packed(plain.down_proj)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.gate_up_proj(x).chunk(2, dim=1)


class FrozenModel(LanguageModel):
    """A copy that only samples, with every weight packed. `tensor_of` gives each one by name."""

    def __init__(self, config: ModelConfig, tensor_of: Callable[[str], Tensor], dtype: torch.dtype) -> None:
        with torch.device("meta"):
            super().__init__(config)
        self.requires_grad_(False)

        def fill(module: nn.Module, prefix: str) -> None:
            unfilled = [name for name, weight in module.named_parameters() if weight.is_meta]
            weights = {name: tensor_of(prefix + name).detach().to(device(), dtype, copy=True) for name in unfilled}
            module.load_state_dict(weights, strict=False, assign=True)

        blocks: Any = self.model.layers
        for number, block in enumerate(blocks):  # one at a time, so that only one is ever held unpacked
            fill(block, f"model.layers.{number}.")
            block.self_attn = FusedAttention(block.self_attn)
            block.mlp = block.mlp if config.num_experts else FusedMLP(block.mlp)
        fill(self, "")
        self.packed_head = Packed(self.lm_head or self.model.embed_tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.packed_head(hidden)


def cpu_keys(model: LanguageModel) -> torch.dtype:
    """A CPU's attention scores get the keys' dtype. bf16 is too coarse, and so is fp16 for Qwen2's large biases."""
    return torch.float16 if model.head.dtype == torch.bfloat16 and "qkv" not in model.config.biased else torch.float32


def token_bytes(model: LanguageModel, fp8: bool = False) -> int:
    """One token's keys and values."""
    config, size = model.config, model.head.element_size()
    both = (2 if fp8 else 2 * size) if cache.is_gpu_layout(model.head) else cpu_keys(model).itemsize + size
    return both * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def working_bytes(model: LanguageModel, longest: int, batch: int) -> int:
    """What sampling needs beside weights and cache: the largest prefill, drawing from the logits, and some slack."""
    config = model.config
    width = (1 + config.num_experts_per_tok) * config.hidden_size + config.intermediate_size  # a row for each pick
    prefill = (PREFILL_TOKENS + longest) * 4 * width
    return prefill * model.head.element_size() + 48 * batch * config.vocab_size + (1 << 30)


def cache_for(model: LanguageModel, limits: list[int], settings: Sampling) -> PagedCache:
    """Room for a batch of sequences this long, as far as memory allows, and always for the longest alone."""
    config, fp8, room = model.config, settings.kv_cache == "fp8", CPU_CACHE_BYTES
    if model.head.is_cuda:
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0] - working_bytes(model, max(limits), len(limits))
    needs = [math.ceil(limit / PAGE) for limit in limits]
    allowed = (settings.cache_tokens or room // token_bytes(model, fp8)) // PAGE
    pages = max(*needs, min(allowed, sum(needs) + len(needs)))  # a sequence is admitted only with a page to spare
    shape = config.num_hidden_layers, pages, config.num_key_value_heads, config.head_dim
    return PagedCache(shape, model.head, cpu_keys(model), fp8)
