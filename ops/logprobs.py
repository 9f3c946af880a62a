"""log_softmax(hidden @ weight.T)[targets], without ever holding the [tokens, vocabulary] logits.

Forward keeps only each token's log-sum-exp. Backward recomputes the logits one slice of the
vocabulary at a time. It cannot be done early, in forward, as fused cross-entropy does it: DPO
knows a token's weight only once whole replies have been summed.
"""

from typing import Any

import torch
from torch import Tensor

import ops

SLICE = 4096  # vocabulary entries at a time


def logit_and_lse(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's target logit, and the log-sum-exp of all its logits."""
    if ops.use_triton(hidden):
        from ops import triton_logprobs

        return triton_logprobs.logit_and_lse(hidden, weight, targets)

    lse = torch.stack([(hidden @ part.T).float().logsumexp(1) for part in weight.split(SLICE)]).logsumexp(0)
    return (hidden.float() * weight[targets].float()).sum(1), lse


def logit_gradients(hidden: Tensor, part: Tensor, targets: Tensor, lse: Tensor, grad: Tensor) -> Tensor:
    """grad * (one_hot - softmax) for one slice of the weight, with `targets` counted from its start."""
    if ops.use_triton(hidden):
        from ops import triton_logprobs

        return triton_logprobs.logit_gradients(hidden, part, targets, lse, grad)

    weighted = (hidden @ part.T).float().sub_(lse[:, None]).exp_().mul_(-grad[:, None])
    here = (targets >= 0) & (targets < len(part))
    return weighted.scatter_add_(1, (targets * here)[:, None], (grad * here)[:, None]).to(hidden.dtype)


class TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        logit, lse = logit_and_lse(hidden, weight, targets)
        ctx.save_for_backward(hidden, weight, targets, lse)
        return logit - lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, targets, lse = ctx.saved_tensors
        grad = grad.contiguous()
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        size = 4 * SLICE if hidden.is_cuda else SLICE  # a GPU keeps no fp32 copies, and sums grad_hidden less often
        for start in range(0, len(weight), size):
            part = weight[start : start + size]
            grad_logits = logit_gradients(hidden, part, targets - start, lse, grad)  # [tokens, size]
            grad_hidden += grad_logits @ part
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[start : start + size])
        return grad_hidden.to(hidden.dtype), grad_weight, None


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """hidden: [tokens, width], weight: [vocabulary, width], targets: [tokens]. Returns fp32 [tokens]."""
    return TokenLogprobs.apply(hidden.contiguous(), weight.to(hidden.dtype).contiguous(), targets.contiguous())
