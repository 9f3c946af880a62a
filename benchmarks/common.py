"""Models of real shapes with random weights, and inputs for them."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model import LanguageModel
from ops.packing import Example
from runtime.device import device
from weights import toy
from weights.architecture import Json
from weights.checkpoint import EMBEDDING, HEAD, Checkpoint, per_expert

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 |= {"max_position_embeddings": 32768, "rope_theta": 1e6, "rope_scaling": None}
SHAPES: dict[str, Json] = {
    "Qwen3-0.6B": QWEN3 | dict(zip(KEYS, (1024, 3072, 28, 16, True), strict=True)),
    "Qwen3-4B": QWEN3 | dict(zip(KEYS, (2560, 9728, 36, 32, True), strict=True)),
    "Qwen3-8B": QWEN3 | dict(zip(KEYS, (4096, 12288, 36, 32, False), strict=True)),
    "Qwen3-30B-A3B": QWEN3
    | dict(zip(KEYS, (2048, 6144, 48, 32, False), strict=True))
    | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Llama-3-8B": QWEN3
    | dict(zip(KEYS, (4096, 14336, 32, 32, False), strict=True))
    | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192},
    "toy": QWEN3 | dict(zip(KEYS, (64, 96, 2, 8, True), strict=True)) | {"vocab_size": 512, "head_dim": 16},
}


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=device(), dtype=torch.bfloat16)


def random_source(settings: Json, head: str = "") -> Checkpoint:
    """A model of this shape, or with a `head` a reward model. It has no stop token, so replies run to the limit."""

    @cache
    def weight(shape: torch.Size) -> Tensor:
        return (0.02 * randn(*shape)).cpu() if len(shape) == 2 else torch.ones(shape)

    chat = toy.random_checkpoint(0).chat.with_switch()
    chat.vocab_size, chat.stop_ids = settings["vocab_size"], []
    source = Checkpoint("random", settings, chat, {})
    with torch.device("meta"):
        parameters = per_expert(LanguageModel(source.config).state_dict())
    weights = {key: weight(parameter.shape) for key, parameter in parameters.items() if not (head and key == HEAD)}
    return replace(source, weights=weights | ({f"{head}.weight": weights[EMBEDDING][:1]} if head else {}))


def random_examples(source: Checkpoint, lengths: list[int], prompt_length: int = 1) -> list[Example]:
    rng = np.random.default_rng(0)
    return [Example(rng.integers(source.chat.vocab_size, size=length), prompt_length) for length in lengths]


def transformers_model(settings: Json, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device():
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=dtype).eval()


def plain_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")
