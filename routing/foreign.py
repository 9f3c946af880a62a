"""The states and the last block of a model that model.py cannot run. transformers runs it instead."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ops.packing import Example
from routing.block import PROJECTIONS, Head, LastBlock, Neurons
from routing.states import Reader, States
from runtime.device import compute_dtype, device
from runtime.log import UserError, optional_import, progress, require
from weights.checkpoint import Checkpoint

PLACES = ("mlp.shared_expert", "mlp.shared_experts", "mlp")  # of a gated MLP that every token passes
NO_PLACE = "a mixture of experts needs a shared expert, and any other model a gated MLP: use dpo_tr.py"


@torch.no_grad()
def states_of(decoder: Any, mlp: nn.Module, example: Example) -> States:
    seen = {"scale": torch.ones(len(example) - 1, 1)}
    hooks = [
        mlp.register_forward_pre_hook(lambda module, inputs: seen.update(n=inputs[0])),
        decoder.norm.register_forward_pre_hook(lambda module, inputs: seen.update(x=inputs[0])),
    ]
    if gate := getattr(decoder.layers[-1].mlp, "shared_expert_gate", None):
        hooks.append(gate.register_forward_hook(lambda module, inputs, output: seen.update(scale=output.sigmoid())))
    decoder(torch.tensor(example.ids[None, :-1], dtype=torch.long, device=device()), use_cache=False)
    for hook in hooks:
        hook.remove()
    return States(*(seen[name].flatten(0, -2)[-example.reply_length :].float().cpu() for name in ("n", "x", "scale")))


def read_states(decoder: Any, mlp: nn.Module, examples: list[Example]) -> Iterator[States]:
    return (states_of(decoder, mlp, example) for example in progress("states", len(examples), "texts", examples))


@torch.no_grad()
def behaves(model: Any, mlp: Any, block: LastBlock, example: Example) -> bool:
    """Do the head, and the loss of the MLP, have the effects that block.py computes?"""

    def close(found: Tensor, expected: Tensor, effect: Tensor) -> bool:
        return bool((found - expected).norm() <= 0.02 * effect.norm() + torch.finfo(model.dtype).eps * found.norm())

    logits = model(torch.tensor(example.ids[None, :-1], device=device())).logits[0, :, : len(block.head.rows)]
    before, down = states_of(model.get_decoder(), mlp, example), mlp.down_proj.weight
    mlp.down_proj.weight = nn.Parameter(torch.zeros_like(down))
    after = states_of(model.get_decoder(), mlp, example)
    mlp.down_proj.weight, predicted = down, block.head.logits(before.x)
    return close(logits.float().cpu(), predicted, predicted) and close(
        after.x, block.mlp.removed(before).x, before.x - after.x
    )


def stored_name(source: Checkpoint, ending: str, weight: Tensor) -> str:
    """A model's files may put its text part under another prefix than transformers does."""
    alike = (name for name, stored in source.weights.items() if name.endswith(ending))
    return next((name for name in alike if source.weights[name].to(weight).equal(weight)), ending)


@torch.no_grad()
def load(source: Checkpoint, dtype: str) -> tuple[Reader, LastBlock]:
    transformers = optional_import("transformers", f"the architecture {source.settings.get('model_type')}")
    try:
        options = {"dtype": compute_dtype(dtype), "trust_remote_code": False, "use_safetensors": True}
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder, output_loading_info=True, **options
        )
    except (ValueError, OSError, RuntimeError) as error:
        raise UserError(f"transformers cannot load {source.name}: {str(error).splitlines()[0]}") from error
    require(not found["missing_keys"], f"{source.name} has no tensor {min(found['missing_keys'], default='')}")
    otherwise = f"the last block of {source.name} is not a SwiGLU MLP straight before an RMS norm and a linear head"
    try:
        decoder = model.to(device()).get_decoder()
        parts = dict(decoder.layers[-1].named_modules())
        place = next((place for place in PLACES if f"{place}.gate_proj" in parts), None)
        require(place, NO_PLACE)
        mlp, prefix = parts[place], f"layers.{len(decoder.layers) - 1}.{place}"
        names = [stored_name(source, f"{prefix}.{name}.weight", getattr(mlp, name).weight) for name in PROJECTIONS]
        gate, up, down = (source.weights[name] for name in names)
        # The norm of a constant vector is its scale, whether that is its weight or 1 + its weight.
        scale = decoder.norm(torch.full([len(down)], 1024.0, device=device()))
        rows = model.get_output_embeddings().weight[: source.chat.vocab_size].cpu().float() * scale.cpu()
        block = LastBlock(names, Neurons(gate, up, down.T), Head(rows, decoder.config.rms_norm_eps))
    except (AttributeError, KeyError) as error:
        raise UserError(otherwise) from error
    trial = source.chat.prompt([{"role": "user", "content": "What is 17 times 23?"}], "think")[0]
    require(behaves(model, mlp, block, Example(np.array(trial), 1)), otherwise)
    return partial(read_states, decoder, mlp), block
