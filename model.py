"""Qwen3, Qwen3-MoE, Qwen2, SmolLM3 and Llama, under Hugging Face's parameter names.

The model sees one flat row of tokens, with no batch dimension and no padding. Which token may look
at which is the business of `attend`: training passes packed attention, and the sampler passes a
function that closes over its KV cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ops.attention import Attend
from ops.layers import Embedding, Linear, RMSNorm
from ops.logprobs import token_logprobs

LoadHook = Callable[[Tensor], None]  # is given the load on each block's experts


@dataclass(frozen=True)
class Rope:
    rope_theta: float = 10000.0
    rope_type: str = "default"  # or linear, llama3 or yarn, which the remaining fields describe
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    qk_norm: bool  # all that sets Qwen3 apart from Llama
    biased: frozenset[str]  # the groups of layers that have a bias, of qkv, o and mlp. Qwen2 has the first
    context: int  # the longest sequence, in tokens
    rope: Rope
    unrotated: frozenset[int] = frozenset()  # the layers that get no positions: every fourth of SmolLM3's
    num_experts: int = 0  # 0 for a dense model, which has no use for the remaining fields
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = False
    router_aux_loss_coef: float = 0.0


def rotation(rope: Rope, head_dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cos and sin, [tokens, 1, head_dim], by which each pair of dimensions turns. The sin has its sign."""
    pair = torch.arange(head_dim // 2, device=positions.device)
    frequency = 1 / rope.rope_theta ** (2 * pair / head_dim)
    window, gain = rope.original_max_position_embeddings, 1.0

    # To lengthen the context, frequencies are slowed by `factor`. Llama 3 and YaRN keep the high ones.
    if rope.rope_type == "linear":
        frequency = frequency / rope.factor
    elif rope.rope_type == "llama3":
        turns = window * frequency / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequency = torch.lerp(frequency / rope.factor, frequency, kept.clamp(0, 1))
    elif rope.rope_type == "yarn":

        def pair_that_makes(turns: float) -> float:
            return head_dim / 2 * math.log(window / (2 * math.pi * turns), rope.rope_theta)

        first, last = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
        first, last = (math.floor(first), math.ceil(last)) if rope.truncate else (first, last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = (pair - first) / max(last - first, 1e-3)
        frequency = torch.lerp(frequency, frequency / rope.factor, slowed.clamp(0, 1))
        gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))

    angle = positions[:, None, None] * frequency
    angle = torch.cat([-angle, angle], dim=-1)
    return gain * angle.cos(), gain * angle.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = x.roll(x.shape[-1] // 2, dims=-1)  # dimension i pairs with i + head_dim / 2
    return torch.addcmul(x * cos, partners, sin)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, q_size, "qkv" in config.biased)
        self.k_proj = Linear(config.hidden_size, kv_size, "qkv" in config.biased)
        self.v_proj = Linear(config.hidden_size, kv_size, "qkv" in config.biased)
        self.o_proj: nn.Module = Linear(q_size, config.hidden_size, "o" in config.biased)
        norm = RMSNorm if config.qk_norm else nn.Identity
        self.q_norm = norm(config.head_dim, config.rms_norm_eps)
        self.k_norm = norm(config.head_dim, config.rms_norm_eps)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in self.project(x))
        return self.q_norm(q), self.k_norm(k), v


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, "mlp" in config.biased)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, "mlp" in config.biased)
        self.down_proj: nn.Module = Linear(config.intermediate_size, config.hidden_size, "mlp" in config.biased)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.gate_proj(x), self.up_proj(x)

    def gated(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        return F.silu(gate) * up


class Experts(nn.Module):
    """Stacked, so that an expert with no tokens still has a gradient, as FSDP needs on every rank."""

    def __init__(self, experts: int, hidden_size: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.zeros(experts, 2 * width, hidden_size))  # gate rows first
        self.down_proj = nn.Parameter(torch.zeros(experts, hidden_size, width))

    def forward(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """x: [picks, hidden_size] and weights: [picks], sorted by expert. Expert e's rows stop at ends[e]."""
        gate, up = F.grouped_mm(x, self.gate_up_proj.to(x.dtype).mT, offs=ends).chunk(2, dim=1)
        gated = F.silu(gate) * up * weights[:, None]  # weighted here, where the rows are narrowest
        return F.grouped_mm(gated, self.down_proj.to(x.dtype).mT, offs=ends)


class MoE(nn.Module):
    """A router picks k experts for each token. The picks are sorted by expert, so one grouped product serves all.

    No pick is dropped, and no shape depends on the picks, so a CUDA graph can replay the step.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.k, self.normalize = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = Linear(config.hidden_size, config.num_experts)  # the router
        self.experts = Experts(config.num_experts, config.hidden_size, config.moe_intermediate_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the load, [2, experts]: each expert's picks per token, and its mean probability."""
        probabilities = self.gate(x).softmax(1, dtype=torch.float32)
        weights, picks = probabilities.topk(self.k)  # [tokens, k]
        if self.normalize:
            weights = weights / weights.sum(1, keepdim=True)
        picks, order = picks.flatten().sort(stable=True)
        bounds = torch.searchsorted(picks, torch.arange(self.gate.out_features + 1, device=x.device), out_int32=True)
        load = torch.stack([bounds.diff() / len(x), probabilities.mean(0)])

        # Rows move only by permutation, so no sum, forward or backward, depends on the order of threads.
        rows = x.repeat_interleave(self.k, dim=0).index_select(0, order)
        rows = self.experts(rows, weights.flatten().index_select(0, order).to(x.dtype), bounds[1:])
        return rows.index_select(0, order.argsort()).view(len(x), self.k, -1).sum(1), load


def balancing_loss(loads: list[Tensor]) -> Tensor:
    """Switch Transformer's equation 4 as in transformers, with the layers pooled first. An even load gives k."""
    picks, probabilities = torch.stack(loads).mean(0)
    return len(picks) * (picks * probabilities).sum()


class Block(nn.Module):
    """Two halves with `attend` between them. The halves are plain tensor functions, so they compile."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.rotates = layer, layer not in config.unrotated
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MoE(config) if config.num_experts else MLP(config)

    def before(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.self_attn.qkv(self.input_layernorm(x))
        return (rotate(q, cos, sin), rotate(k, cos, sin), v) if self.rotates else (q, k, v)

    def after(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.self_attn.o_proj(attended.flatten(1))
        normed = self.post_attention_layernorm(x)
        return x, self.mlp.gated(normed) if isinstance(self.mlp, MLP) else normed

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """The new hidden states, and the load on the experts if there are any."""
        x, inner = self.after(x, attend(self.layer, *self.before(x, cos, sin)))
        if isinstance(self.mlp, MLP):
            return x + self.mlp.down_proj(inner), None  # outside the compiled half, so that recomputation can skip it
        mixed, load = self.mlp(inner)  # outside it too: torch compiles grouped products only in bf16
        return x + mixed, load


class Backbone(nn.Module):
    """Tokens to hidden states. The language model and the reward model each put a head on it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.compute: torch.dtype | None = None  # the dtype to compute in, if it is not that of the weights
        unfilled = torch.empty(config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding.from_pretrained(unfilled, freeze=False)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, record: LoadHook | None = None) -> Tensor:
        x = self.embed_tokens(tokens).to(self.compute or self.norm.weight.dtype)  # [tokens, hidden_size]
        cos, sin = (part.to(x.dtype) for part in rotation(self.config.rope, self.config.head_dim, positions))
        for block in self.layers:
            x, load = block(x, cos, sin, attend)
            if record:
                record(load)
        return self.norm(x)


class LanguageModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.model = Backbone(config)
        # A tied model has no head module at all, so nothing can untie it.
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).weight

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head.to(hidden.dtype))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
        targets: Tensor | None = None,
        record: LoadHook | None = None,
        temperature: float = 1,
    ) -> Tensor:
        """What follows the tokens at `rows` (default: all): logits, or the log-probs of `targets`.

        Log-probs are taken here because FSDP gathers the head's weight only during this call.
        """
        hidden = self.model(tokens, positions, attend, record)
        if rows is not None:
            hidden = hidden.index_select(0, rows)
        hidden = hidden / temperature
        return self.logits(hidden) if targets is None else token_logprobs(hidden, self.head, targets)
