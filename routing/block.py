"""The last block's MLP, as a place to keep one decision.

A neuron adds silu(gate . n) * (up . n) * down to the residual stream x, where n is the MLP's input. After the last
block come only the final norm and the head. So the effect of any such neuron on the next token can be computed from
n and x, without running the model again.
"""

from dataclasses import dataclass, replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from routing.states import ReplyStates, States
from weights.checkpoint import EMBEDDING, HEAD, Checkpoint

SHUT = -60.0  # our gates' input, at most, on the other tokens of a fit. So deep, it stays below 0 on new ones too
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Neurons:
    gate: Tensor  # each [neurons, hidden_size]
    up: Tensor
    down: Tensor

    def __getitem__(self, indices: list[int] | slice) -> "Neurons":
        return Neurons(self.gate[indices], self.up[indices], self.down[indices])

    def __add__(self, more: "Neurons") -> "Neurons":
        return Neurons(
            torch.cat([self.gate, more.gate]), torch.cat([self.up, more.up]), torch.cat([self.down, more.down])
        )

    def to(self, dtype: torch.dtype) -> "Neurons":
        return Neurons(self.gate.to(dtype), self.up.to(dtype), self.down.to(dtype))

    def activity(self, states: States) -> Tensor:
        """[tokens, neurons], with the input rounded as the weights are."""
        n, weights = states.n.to(self.gate.dtype).float(), self.to(torch.float32)
        return F.silu(n @ weights.gate.T) * (n @ weights.up.T) * states.scale

    def output(self, states: States) -> Tensor:
        return self.activity(states) @ self.down.float()

    def removed(self, states: States) -> States:
        """The states as they would be without these neurons."""
        return replace(states, x=states.x - self.output(states))


@dataclass(frozen=True)
class Head:
    """The final norm and the head, in fp32."""

    rows: Tensor  # [vocabulary, hidden_size], times the norm's weight
    eps: float

    def size(self, x: Tensor) -> Tensor:
        """What the norm divides by."""
        return (x.square().mean(1, keepdim=True) + self.eps).sqrt()

    def logits(self, x: Tensor) -> Tensor:
        return x @ self.rows.T / self.size(x)

    def narrowed(self, x: Tensor) -> "Head":
        """With only the tokens that are likely after some row of x, and so far quicker."""
        ids = torch.cat([self.logits(part).topk(8).indices for part in x.split(128)]).unique()
        return replace(self, rows=self.rows[ids])

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """Each row's KL between the next token's distributions."""
        parts = zip(before.split(128), after.split(128), strict=True)
        return torch.cat([divergence(self.logits(old), self.logits(new)) for old, new in parts])


def divergence(old_logits: Tensor, new_logits: Tensor) -> Tensor:
    old, new = old_logits.double().log_softmax(1), new_logits.double().log_softmax(1)
    return (old.exp() * (old - new)).sum(1)


@dataclass(frozen=True)
class LastBlock:
    names: list[str]  # of the gate's, up's and down's weights in the model's files
    mlp: Neurons  # as they are stored
    head: Head

    @staticmethod
    def of(source: Checkpoint) -> "LastBlock":
        prefix, weights = f"model.layers.{source.config.num_hidden_layers - 1}.mlp", source.weights
        names = [f"{prefix}.{name}.weight" for name in PROJECTIONS]
        gate, up, down = (weights[name] for name in names)
        rows = weights.get(HEAD, weights[EMBEDDING])[: source.chat.vocab_size].float() * weights["model.norm.weight"]
        return LastBlock(names, Neurons(gate, up, down.T), Head(rows, source.config.rms_norm_eps))

    def effects(self, states: States) -> Tensor:
        """[tokens, neurons]: the length of each neuron's output, as the final norm leaves it."""
        return self.mlp.activity(states).abs() / self.head.size(states.x) * self.mlp.down.float().norm(dim=1)

    def written(self, reading: ReplyStates) -> list[int]:
        """The neurons of an earlier fit: far shut on other tokens, and at work at the switch."""
        shut = (reading.others.n[:: 1 + len(reading.others) // 2048] @ self.mlp.gate.float().T).quantile(
            0.99, dim=0
        ) < -7.5
        return (shut & (self.effects(reading.at_switch).amax(0) > 0.01)).nonzero()[:, 0].tolist()

    def spare(self, others: States, count: int) -> list[int]:
        """The neurons whose loss changes these tokens least."""
        some = others[:: 1 + len(others) // 2048]
        quietest, head = self.effects(some).square().mean(0).argsort()[:24].tolist(), self.head.narrowed(some.x)
        quietest.sort(key=lambda index: head.divergence(some.x, self.mlp[[index]].removed(some).x).mean().item())
        return quietest[:count]

    def with_neurons(self, indices: list[int], neurons: Neurons | None = None) -> "LastBlock":
        """With these neurons in place of the old ones, or else with zeros."""
        gate, up, down = self.mlp.gate.clone(), self.mlp.up.clone(), self.mlp.down.clone()
        gate[indices], up[indices], down[indices] = (neurons.gate, neurons.up, neurons.down) if neurons else (0, 0, 0)
        return replace(self, mlp=Neurons(gate, up, down))

    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.names, (self.mlp.gate, self.mlp.up, self.mlp.down.T.contiguous()), strict=True))

    def adapter(self, old: "LastBlock") -> dict[str, Tensor]:
        """The change from `old` as a LoRA, with a rank for each neuron that differs. It is exact in fp32."""
        new, was = self.mlp.to(torch.float32), old.mlp.to(torch.float32)
        changed = ((new.gate != was.gate) | (new.up != was.up) | (new.down != was.down)).any(1).nonzero()[:, 0]
        which = F.one_hot(changed, len(new.gate)).float()  # [rank, neurons]
        factors = [((new.gate - was.gate)[changed], which.T), ((new.up - was.up)[changed], which.T.clone())]
        factors.append((which.clone(), (new.down - was.down)[changed].T))
        names = (name.replace(".weight", part) for name in self.names for part in (".lora_a", ".lora_b"))
        return dict(zip(names, chain(*factors), strict=True))
