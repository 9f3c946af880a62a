"""The model's layers, and the faster form of its linear ones for sampling.

A layer computes in its input's dtype. Weights that train are fp32, and are cast as they are used.
"""

from collections.abc import Callable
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


def fits_fp16(weight: Tensor) -> bool:
    """As weights that were saved in 16 bits do, to within fp16's smallest step. The first row settles most others."""
    return all((part.half().float() - part).abs().max() <= 2**-25 for part in (weight[:1], weight))


class Packed(nn.Module):
    """Layers that read the same input, as one product, for weights that will not change.

    With few rows, as in decoding, a CPU spends as long rearranging a weight as multiplying. Here it does so once.
    It also waits for memory, so where it computes in fp32 it reads the weights in 16 bits, if that loses nothing.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        weights, biased = [layer.weight for layer in layers], getattr(layers[0], "bias", None) is not None
        self.sizes = [len(weight) for weight in weights]
        bias = torch.cat([one.bias for one in layers]) if biased else None
        weight, mkldnn = torch.cat(weights) if weights[1:] else weights[0].detach(), torch.ops.mkldnn
        onednn, wide = weight.is_cpu and torch.backends.mkldnn.is_available(), weight.dtype == torch.float32
        self.product: Callable[..., Tensor] = F.linear
        self.operands: tuple = weight, bias
        if weight.is_cpu and wide and torch.backends.quantized.engine == "x86" and fits_fp16(weight):
            self.product = torch.ops.quantized.linear_dynamic_fp16
            self.operands = (torch.ops.quantized.linear_prepack_fp16(weight, bias),)
        elif onednn and (wide or mkldnn._is_mkldnn_bf16_supported()):
            self.product = mkldnn._linear_pointwise
            self.operands = mkldnn._reorder_linear_weight(weight, 64), bias, "none", [], ""  # for about 64 rows

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, *self.operands)
