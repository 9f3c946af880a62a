"""Running a model with only one block in memory at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from model import Block, rotation
from ops.attention import packed_attention
from ops.packing import flatten
from weights import checkpoint
from weights.checkpoint import EMBEDDING, Checkpoint


@torch.no_grad()
def hidden_states(
    outline: Checkpoint,
    read: Callable[[str], Tensor],
    texts: list[list[int]],
    device: torch.device,
    prepare: Callable[[Block], object] = lambda block: None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """What each block gives for the texts, end to end. `read` gives a tensor by name, and `prepare` sees each block."""
    config, dtype = outline.config, torch.bfloat16 if device.type == "cuda" else torch.float32
    tokens, positions = flatten(texts, device)
    attend = packed_attention([len(ids) for ids in texts], device)
    cos, sin = (part.to(dtype) for part in rotation(config.rope, config.head_dim, positions))
    x = read(EMBEDDING)[tokens.cpu()].to(device, dtype)
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}."
        weights = {name.removeprefix(prefix): read(name) for name in outline.weights if name.startswith(prefix)}
        with torch.device("meta"):
            block = Block(config, layer).to(dtype)
        prepare(checkpoint.load(block, replace(outline, weights=weights), device))
        x, load = block(x, cos, sin, attend)
        del block, weights
        yield x, load
