"""Merge models of one architecture, such as one trained to think and one trained to answer directly.

python merge.py --models runs/think runs/direct --weights 0.8 0.2 --out runs/merged
"""

import math
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Literal

import runtime.threads  # noqa: F401

import torch
from torch import Tensor

from merging import hc_smoe
from merging.methods import Source, check_alike, linear, ties
from runtime import flags
from runtime.files import digest, write_json
from runtime.log import require, say
from runtime.outputs import Output, Place, Record, Rules
from runtime.settings import Writing
from weights import checkpoint, export
from weights.architecture import Json
from weights.card import card
from weights.checkpoint import INDEX, read_json


@dataclass(frozen=True, kw_only=True)
class Config(Writing):
    """Merge models into one Hugging Face folder."""

    models: list[str]
    """Two or more Hugging Face folders, training runs or hub ids. The first gives the template."""
    weights: list[float] | None = None
    """One for each model; equal by default. They are normalised, so 8 2 means 0.8 0.2."""
    out: str
    """The folder to write."""
    method: Literal["linear", "ties", "hc-smoe"] = "linear"
    """A weighted mean; a mean of the large changes that agree in sign; or a mean of the experts that act alike."""
    base: str | None = None
    """For ties: the model that the others were trained from."""
    density: float = 0.2
    """For ties: the share of each tensor's changes to keep, largest first."""
    data: str | None = None
    """For hc-smoe: a prompts or SFT file, on whose first rows the experts are compared."""


SHARD_BYTES = 2**28  # a shard waits in memory until it is full


def check_flags(config: Config) -> list[float]:
    """The weights, normalised. Rounding makes every way to write one ratio the same merge."""
    count = len(config.models)
    weights = [1.0] * count if config.weights is None else config.weights
    require(count >= 2, "--models needs at least two models")
    require(len(weights) == count, f"{count} models need {count} --weights, not {len(weights)}")
    require(min(weights) >= 0 and 0 < sum(weights) < math.inf, "--weights must be finite, not negative and not all 0")
    require(0 < config.density <= 1, f"--density must be above 0 and at most 1, not {config.density}")
    require(config.method == "ties" or config.density == Config.density, "--density is only for --method ties")
    for method, flag in {"ties": "base", "hc-smoe": "data"}.items():
        require(getattr(config, flag) or config.method != method, f"--method {method} needs --{flag}")
        require(not getattr(config, flag) or config.method == method, f"--{flag} is only for --method {method}")
    return [round(weight / sum(weights), 12) for weight in weights]


class Merge(Output):
    """Its record lies beside the folder, so that the folder can appear whole."""

    def __init__(self, config: Config) -> None:
        weights, path = check_flags(config), Path(config.out).resolve()
        inputs = [checkpoint.digests(name) for name in filter(None, [*config.models, config.base])]
        data = config.data and digest(config.data)
        self.recipe: Json = {"method": config.method, "weights": weights, "data": data, "inputs": inputs}
        self.recipe["density"] = config.density if config.base else None
        names = [f"{path.name}/{name}" for name in ("config.json", "model.safetensors", INDEX)]
        contents = {"models": inputs[: len(weights)], "base": inputs[len(weights) :], "data": data}
        super().__init__(
            replace(config, weights=weights), __file__, contents, Place.within(path.parent, path.name), Rules(names)
        )

    def read_record(self) -> Record:
        """A merge that was moved, or made before there were records, is known by its recipe."""
        if self.place.record.exists() or read_json(self.path / "merge.json").get("recipe") != self.recipe:
            return super().read_record()
        return Record(self.asked, self.existing(self.rules.names), complete=True)


def outline_of(first: Source, models: list[Source]) -> checkpoint.Checkpoint:
    """The settings and template of `first`, every model's stop ids, and for each tensor the widest of their dtypes."""
    if any(model.chat.template != first.chat.template for model in models):
        say(f"The models' templates differ: keeping that of {first.name}.")
    chat, shapes = copy(first.chat), {}
    chat.stop_ids = list(dict.fromkeys(id for model in [first, *models] for id in model.chat.stop_ids))
    for name, tensor in first.outline.weights.items():
        shapes[name] = tensor.to(reduce(torch.promote_types, (model.outline.weights[name].dtype for model in models)))
    return replace(first.outline, chat=chat, weights=shapes)


def main(config: Config) -> None:
    weights, models = check_flags(config), [Source(name) for name in config.models]
    first = next((model for model in models if model.chat.template), models[0])
    # sft.py gives a base its switch tokens before training, so the changes are measured from there.
    form = first.chat.switch.form if first.chat.switch else None
    base = Source(config.base, "auto" if form == "inside" else form) if config.base else None
    check_alike(*models, *([base] if base else []))
    require(first.outline.config.num_experts or not config.data, f"hc-smoe needs experts, and {first.name} has none")
    output = Merge(config)
    if output.says_finished():
        return
    outline = outline_of(first, models)
    pool = (
        hc_smoe.pool(first.outline, [model.tensor for model in models], weights, config.data) if config.data else None
    )

    def merged(name: str) -> Tensor:
        result = torch.empty(outline.weights[name].shape, dtype=outline.weights[name].dtype)
        if pool and (match := hc_smoe.POOLED.fullmatch(name)):
            return result.copy_(pool.merged(match))
        tensors = [model.tensor(name) for model in models]
        if base:
            return ties(tensors, weights, base.tensor(name), config.density, result)
        return linear(tensors, weights, result)

    with output.claimed(), output.writing() as draft:
        folder, generation = draft / output.path.resolve().name, read_json(first.folder / "generation_config.json")
        export.write(folder, outline, generation, card("merge.py", asdict(config), first.chat), merged, SHARD_BYTES)
        write_json(folder / "merge.json", {"flags": asdict(config), "recipe": output.recipe})
    say(f"Saved {config.out}")


if __name__ == "__main__":
    flags.run(main, Config)
