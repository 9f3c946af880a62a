"""A rule, written into spare neurons of the last block, and the model and the adapter that hold them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from routing.block import LastBlock, Neurons
from routing.exits import THRESHOLDS, Thought
from routing.neurons import fit_exit, fit_router
from routing.rule import Rule
from routing.source import EXIT_NEURON, Evidence, SourceModel
from routing.states import States
from text.rows import Row
from weights import checkpoint, export
from weights.card import card


@dataclass(frozen=True)
class Edit:
    cleared: list[int]  # the neurons of an earlier fit
    indices: list[int]
    neurons: Neurons  # in the dtype in which they will be saved. The exit's, if there is one, comes last
    has_exit: bool

    def applied(self, block: LastBlock, states: States) -> Tensor:
        """The residual stream as it would be with the edit."""
        return block.mlp[sorted({*self.cleared, *self.indices})].removed(states).x + self.neurons.output(states)


def router_weights(rule: Rule) -> tuple[Tensor, Tensor]:
    """The margin by which a direct reply is the better buy, and the guard's gate."""
    router = rule.curves.router
    margin = router.margin(rule.price).weights
    return margin, router.guard.weights if router.guard else torch.zeros_like(margin)


def write(source: SourceModel, rule: Rule, evidence: Evidence, thoughts: list[Thought]) -> Edit:
    """`thoughts` are those that the neurons may be fitted to."""
    assert source.chat.switch
    fitted, routing = evidence.fitted, 2 if evidence.guard else 1
    if thoughts:
        breaks = States.joined(evidence.strange_breaks, *(thought.breaks for thought in thoughts))
        fitted = replace(fitted, breaks=breaks, others=States.joined(fitted.others, *(one.others for one in thoughts)))
    cleared = source.block.written(fitted)
    indices = source.block.with_neurons(cleared).spare(fitted.elsewhere, routing + bool(rule.column))
    without = replace(fitted, at_switch=source.block.mlp[sorted({*cleared, *indices})].removed(fitted.at_switch))
    neurons = fit_router(source.block.head, source.chat.switch.direct_id, without, *router_weights(rule))[:routing]
    if rule.column and rule.curves.exit is not None:
        closers, shut = States.joined(*(one.closer for one in thoughts)), States.joined(fitted.others, fitted.at_switch)
        neurons += fit_exit(rule.curves.exit, THRESHOLDS[rule.column], fitted.breaks, closers, shut)
    return Edit(cleared, indices, neurons.to(source.block.mlp.gate.dtype), bool(rule.column))


def save(source: SourceModel, edit: Edit, folder: Path, settings: Row) -> None:
    """`settings` are for the cards."""
    base, block = source.checkpoint, source.block.with_neurons(edit.cleared).with_neurons(edit.indices, edit.neurons)
    mark = {EXIT_NEURON: edit.indices[-1]} if edit.has_exit else {}
    edited = replace(base, weights=base.weights | block.weights(), settings=base.settings | mark)
    generation = checkpoint.read_json(Path(str(base.folder), "generation_config.json"))
    settings = settings | {"early_exit": edit.has_exit}
    export.write(folder / "model", edited, generation, card("switch.py", settings, base.chat))
    export.write_adapter(folder / "adapter", base, block.adapter(source.block))
    (folder / "adapter/README.md").write_text(card("switch.py", settings, base.chat, adapter=True), encoding="utf-8")
