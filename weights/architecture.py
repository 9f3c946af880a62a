"""A config.json, from transformers 4 or 5, to a ModelConfig. What model.py cannot run is refused by name."""

import math
from dataclasses import fields
from typing import Any

from model import ModelConfig, Rope
from runtime.log import UserError, require

Json = dict[str, Any]
FAMILIES = ("qwen3", "qwen3_moe", "qwen2", "smollm3", "llama")

# Settings that would change the arithmetic, each with the one value that model.py implements.
FIXED: Json = {"hidden_act": "silu", "use_sliding_window": False, "mlp_only_layers": [], "decoder_sparse_step": 1}
FIXED |= {"rope_interleaved": False, "partial_rotary_factor": 1}


def text_part(settings: Json) -> Json:
    """A multimodal model keeps its text model's settings apart."""
    return settings.get("text_config") or settings


def is_ours(settings: Json) -> bool:
    """Can model.py run it?"""
    try:
        return bool(model_config(version_4(settings)))
    except (UserError, KeyError):
        return False


def version_4(settings: Json) -> Json:
    settings = {key: value for key, value in settings.items() if key != "dtype"}
    if "num_local_experts" in settings:
        settings["num_experts"] = settings.pop("num_local_experts")
    rope = (settings.pop("rope_parameters", None) or {}) | (settings.get("rope_scaling") or {})
    theta = rope.pop("rope_theta", settings.get("rope_theta", 10000.0))
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return settings | {"rope_theta": theta, "rope_scaling": None if rope == {"rope_type": "default"} else rope}


def model_config(settings: Json) -> ModelConfig:
    family = str(settings.get("model_type"))
    require(family in FAMILIES, f"the architecture {family} is not supported, only {', '.join(FAMILIES)}")
    for key, value in FIXED.items():
        require(settings.get(key) in (None, value), f"{key} = {settings.get(key)} is not supported")
    require(set(settings.get("layer_types") or []) <= {"full_attention"}, "layer_types must all be full_attention")

    scaling = {key: value for key, value in (settings["rope_scaling"] or {}).items() if value is not None}
    context, kind = settings["max_position_embeddings"], scaling.get("rope_type", "default")
    require(kind in ("default", "dynamic", "linear", "llama3", "yarn"), f"the rope type {kind} is not supported")
    require(kind == "default" or "factor" in scaling, f"{kind} rope needs a factor")
    require(scaling.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor is not supported")
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        slope = 0.1 * math.log(max(scaling["factor"], 1))
        own, whole = (1 + slope * scaling[name] for name in ("mscale", "mscale_all_dim"))
        scaling.setdefault("attention_factor", own / whole)
    # transformers ignores other keys too. Dynamic rope differs from the default only past the context.
    known = {key: value for key, value in scaling.items() if key in {field.name for field in fields(Rope)}}
    rope = Rope(settings["rope_theta"], **{"original_max_position_embeddings": context} | known)
    if rope.rope_type == "yarn":
        context = max(context, int(rope.factor * rope.original_max_position_embeddings))

    heads, attention_bias = settings["num_attention_heads"], family != "qwen2" and settings.get("attention_bias")
    biases = {
        "qkv": attention_bias or family == "qwen2",
        "o": attention_bias,
        "mlp": family in ("llama", "smollm3") and settings.get("mlp_bias"),
    }
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        hidden_size=settings["hidden_size"],
        intermediate_size=settings["intermediate_size"],
        num_hidden_layers=settings["num_hidden_layers"],
        num_attention_heads=heads,
        num_key_value_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or (128 if family == "qwen3" else settings["hidden_size"] // heads),
        rms_norm_eps=settings.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=settings.get("tie_word_embeddings", family == "smollm3"),
        qk_norm=family.startswith("qwen3"),
        biased=frozenset(name for name in biases if biases[name]),
        context=context,
        rope=rope,
        unrotated=unrotated_layers(settings) if family == "smollm3" else frozenset(),
        **(expert_settings(settings) if family == "qwen3_moe" else {}),
    )


def unrotated_layers(settings: Json) -> frozenset[int]:
    """Despite its name, no_rope_layers has a 1 for each layer that does rotate."""
    every, layers = settings.get("no_rope_layer_interval", 4), range(settings["num_hidden_layers"])
    rotates = settings.get("no_rope_layers") or [(layer + 1) % every for layer in layers]
    require(len(rotates) >= len(layers), "no_rope_layers needs an entry for each layer")
    return frozenset(layer for layer in layers if not rotates[layer])


def expert_settings(settings: Json) -> Json:
    sizes = {key: settings[key] for key in ("num_experts", "num_experts_per_tok", "moe_intermediate_size")}
    require(0 < sizes["num_experts_per_tok"] <= sizes["num_experts"], "num_experts_per_tok must be 1 to num_experts")
    for key in ("hidden_size", "moe_intermediate_size"):  # a grouped product's rows are multiples of 16 bytes
        require(settings[key] % 8 == 0, f"{key} = {settings[key]} is not supported: experts need a multiple of 8")
    defaults = {"norm_topk_prob": False, "router_aux_loss_coef": 0.001}
    return sizes | {key: settings.get(key, default) for key, default in defaults.items()}
