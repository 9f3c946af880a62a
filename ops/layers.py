"""The model's layers, and the faster form of its linear ones for sampling.

A layer computes in its input's dtype. Weights that train are fp32, and are cast as they are used.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        """Weights always come from a checkpoint."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class Embedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        """In bf16 a CPU would stop adding up a token's gradients at 256."""
        trains = self.weight.is_cpu and self.weight.requires_grad
        return F.embedding(tokens, self.weight.float() if trains else self.weight)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Packed(nn.Module):
    """Layers that read the same input, as one product, for weights that will not change.

    With few rows, as in decoding, a CPU spends as long rearranging a weight as multiplying. Here it does so once.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        weights, biased = [layer.weight for layer in layers], getattr(layers[0], "bias", None) is not None
        self.sizes = [len(weight) for weight in weights]
        weight = torch.cat(weights) if weights[1:] else weights[0].detach()
        onednn = weight.is_cpu and torch.backends.mkldnn.is_available()
        if onednn and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # laid out for about 64 rows
        self.weight, self.bias = weight, torch.cat([layer.bias for layer in layers]) if biased else None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)
