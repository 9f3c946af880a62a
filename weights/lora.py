"""LoRA (arXiv 2106.09685): a frozen weight W trains as W + scale * B @ A, where A and B are thin and B starts at 0."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import LanguageModel
from ops.layers import Linear
from ops.shards import gather

ALPHA = 32  # the scale is ALPHA / rank, so that one learning rate suits every rank


class Adapted(Linear):
    def __init__(self, base: Linear, rank: int, seed: int) -> None:
        super().__init__(base.in_features, base.out_features)
        self.weight, self.bias, self.scale, self.enabled = base.weight, base.bias, ALPHA / rank, True
        self.seed = seed  # of the rounding, when it is merged
        self.lora_a = nn.Parameter(torch.empty(rank, base.in_features))
        self.lora_b = nn.Parameter(torch.empty(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if not self.enabled:
            return y
        a, b = self.lora_a.to(x.dtype), self.lora_b.to(x.dtype)
        return torch.addmm(y, F.linear(x, a), b.T, alpha=self.scale)

    def merged(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The whole `weight` with the adapter added. All ranks call this."""
        b, a = gather(self.lora_b), gather(self.lora_a)
        return rounded_at_random(torch.addmm(weight.to(a), b, a, alpha=self.scale), dtype, self.seed)


def rounded_at_random(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Up or down, so as to be right on average. The nearest bf16 value would lose any small update whole."""
    near = exact.to(dtype)
    if dtype == exact.dtype:
        return near
    far = near.nextafter(torch.where(exact > near, torch.inf, -torch.inf).to(dtype))
    luck = torch.rand(exact.shape, device=exact.device, generator=torch.Generator(exact.device).manual_seed(seed))
    return far.where(luck < (exact - near) / (far.float() - near), near)


def adapt(model: LanguageModel, rank: int, seed: int) -> dict[str, Tensor]:
    """Give an adapter to each block's attention and dense MLP. Returns the adapters' first values, by name."""
    generator, starts = torch.Generator().manual_seed(seed), dict[str, Tensor]()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear) and name.endswith("_proj"):
            with torch.device("meta"):
                model.set_submodule(name, Adapted(layer, rank, len(starts)))
            bound = layer.in_features**-0.5
            starts[f"{name}.lora_a"] = torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=generator)
            starts[f"{name}.lora_b"] = torch.zeros(layer.out_features, rank)
    return starts


def without_adapters(model: LanguageModel) -> Callable[..., Tensor]:
    """The model as it was before training, on the same weights."""
    layers = [layer for layer in model.modules() if isinstance(layer, Adapted)]

    def forward(*inputs: Any) -> Tensor:
        for layer in layers:
            layer.enabled = False
        try:
            return model(*inputs)
        finally:
            for layer in layers:
                layer.enabled = True

    return forward
