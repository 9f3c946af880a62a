"""A model in training: fp32 master weights, sharded over the ranks by FSDP2, and its optimiser step."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from model import LanguageModel
from ops.shards import gather
from runtime import ranks
from runtime.device import compute_dtype, device
from runtime.log import is_main, require
from sample import Sampler
from weights import checkpoint, lora
from weights.frozen import compile_blocks


@cache
def mesh() -> DeviceMesh:
    """The ranks of one node share a model between them, over its fast links. Each node holds a copy."""
    nodes, uneven = divmod(ranks.size(), ranks.node_size())
    require(not uneven, "every node needs the same --nproc-per-node")
    sizes = {"replicate": nodes, "shard": ranks.node_size()} if nodes > 1 else {"shard": ranks.node_size()}
    # NCCL's groups keep their own timeout of ten minutes, so a hang does not hold the GPUs for long.
    backends: Any = dict.fromkeys(sizes, "nccl") if device().type == "cuda" else None
    shape, names = tuple(sizes.values()), tuple(sizes)
    return init_device_mesh(device().type, shape, mesh_dim_names=names, backend_override=backends)


def load(
    source: checkpoint.Checkpoint,
    dtype: str = "auto",
    recompute: bool = False,
    frozen: bool = False,
    compile: bool = False,
    adapters: int = 0,
    seed: int = 0,
) -> LanguageModel:
    """This rank's shard of a model. `adapters` is LoRA's rank. Weights that train are fp32: bf16 loses updates."""
    compute, fixed, saved = compute_dtype(dtype), frozen or adapters > 0, {w.dtype for w in source.weights.values()}
    held = torch.bfloat16 if adapters and saved == {torch.bfloat16} else compute  # exact, in half of fp32's memory
    with torch.device("meta"):
        model = LanguageModel(source.config).to(held if fixed else torch.float32).requires_grad_(not fixed)
    if adapters:
        source = replace(source, weights=source.weights | lora.adapt(model, adapters, seed))
        for layer in filter(None, (model.model.embed_tokens, model.lm_head)) if source.has_new_rows else ():
            layer.float().requires_grad_()  # no adapter can tell a new token from the one whose row it copied
    if compile:
        compile_blocks(model)
    if recompute:
        for block in model.model.layers:
            block.forward = partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)
    model.model.compute = compute
    if ranks.size() > 1:  # else FSDP would only make copies
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32)
        # By default the root stays gathered until a backward pass, and would go stale after validation.
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh(), mp_policy=precision, reshard_after_forward=True)
    return checkpoint.load(model, source, device())


def load_policy(source: checkpoint.Checkpoint, dtype: str, config: Any) -> LanguageModel:
    """The model to train, as a trainer's flags ask."""
    recompute = config.activation_checkpointing
    return load(source, dtype, recompute, compile=config.compile, adapters=config.lora, seed=config.seed)


def load_reference(
    policy: LanguageModel, source: checkpoint.Checkpoint, dtype: str, config: Any
) -> Callable[..., Tensor]:
    """The starting model, frozen."""
    return lora.without_adapters(policy) if config.lora else load(source, dtype, frozen=True, compile=config.compile)


def adamw(model: LanguageModel, lr: float) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=lr, weight_decay=0.0, fused=True)


def backward(loss: Tensor) -> None:
    """Add to the gradient of the loss summed over ranks. FSDP itself would take their mean."""
    (loss * ranks.size()).backward()


def step(model: LanguageModel, optimizer: torch.optim.Optimizer, clip: float) -> float:
    """Clip, update and clear the gradients. Returns their norm before clipping."""
    norm = gather(torch.nn.utils.clip_grad_norm_(model.parameters(), clip, foreach=True)).item()
    require(math.isfinite(norm), f"training diverged: the gradient's norm is {norm}. Try a lower --lr")
    optimizer.step()
    optimizer.zero_grad()
    return norm


@torch.no_grad()
def whole_weight(model: LanguageModel, name: str, dtype: torch.dtype, original: Tensor | None = None) -> Tensor:
    """With its adapter merged in. For a frozen weight, the `original` may be more exact. All ranks call this."""
    parameter, (path, _, kind) = model.get_parameter(name), name.rpartition(".")
    weight = gather(parameter.detach().to(dtype)) if parameter.requires_grad or original is None else original
    layer = model.get_submodule(path)
    return layer.merged(weight, dtype) if isinstance(layer, lora.Adapted) and kind == "weight" else weight.to(dtype)


def copy_weights(policy: LanguageModel, sampler: Sampler) -> None:
    sampler.set_weights(partial(whole_weight, policy, dtype=sampler.dtype))


def weights_to_save(model: LanguageModel, source: checkpoint.Checkpoint) -> dict[str, Tensor]:
    """The whole model in host memory, on rank 0 alone. All ranks call this."""
    # Rounding to bf16 would erase much of a short run's small updates, so a CPU's trained weights stay fp32.
    adapted = any(isinstance(layer, lora.Adapted) for layer in model.modules())
    dtype = source.weights[checkpoint.EMBEDDING].dtype if adapted or device().type == "cuda" else torch.float32
    weights = {}
    for name in (name for name, _ in model.named_parameters() if ".lora_" not in name):
        tensor = whole_weight(model, name, dtype, source.weights.get(name))
        if is_main():
            weights[name] = tensor.cpu()
    return checkpoint.per_expert(weights)
