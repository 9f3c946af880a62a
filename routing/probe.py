"""Linear probes of the state at the switch, and the curve of reward against tokens that they give.

Every judgement here uses leave-one-out predictions: each prompt's comes from a fit to all the other prompts.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

STRENGTHS = torch.logspace(-3, 3, 19).tolist()  # of the ridge penalty
SHUFFLES = 999
MARGIN = 15.0  # the root mean square of the margins, in nats
GUARD_PUSH = 4.0  # nats for each unit of the guard's gate


def spread(n: Tensor) -> Tensor:
    """How much each dimension varies over the rows. A large one also varies by its rounding."""
    return (n.var(0) + 0.003 * n.square().mean(0) + 1e-12).sqrt()


@dataclass(frozen=True)
class Probe:
    weights: Tensor  # [hidden_size]
    held_out: Tensor  # [prompts]: the leave-one-out predictions


class Ridge:
    """Ridge regression from these states. Their constant part serves as the intercept."""

    def __init__(self, n: Tensor, copies: np.ndarray | None = None, runs: list[int] | None = None) -> None:
        """A row weighs as much as its `copies`. `runs` counts each prompt's rows, if it has several."""
        self.runs = runs
        self.scale = spread(n).double() * n.shape[1] ** 0.5
        self.root = torch.as_tensor(np.ones(len(n)) if copies is None else copies).double().sqrt()[:, None]
        self.u, self.s, self.vh = torch.linalg.svd(self.root * n.double() / self.scale, full_matrices=False)

    def left_out(self, residuals: Tensor, shrink: Tensor) -> Tensor:
        """The errors that each prompt's rows would have in a fit without them, in closed form."""
        if self.runs is None:
            return residuals / (1 - self.u.square() @ shrink)
        parts = zip(self.u.split(self.runs), (self.root * residuals).split(self.runs), strict=True)
        return torch.cat([torch.linalg.solve(torch.eye(len(u)) - u @ (shrink * u.T), r) for u, r in parts]) / self.root

    def validated(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For targets [rows, sets]: the leave-one-out predictions, at each set's best strength."""
        projected, best = self.u.T @ (self.root * targets), torch.full_like(targets, torch.inf)
        strengths = targets.new_zeros(targets.shape[1])
        for strength in STRENGTHS:
            shrink = (self.s**2 / (self.s**2 + strength))[:, None]
            errors = self.left_out(targets - self.u @ (shrink * projected) / self.root, shrink)
            better = errors.square().sum(0) < best.square().sum(0)
            best, strengths = errors.where(better, best), strengths.masked_fill(better, strength)
        return targets - best, strengths

    def fit(self, values: Tensor | np.ndarray) -> Probe:
        targets = torch.as_tensor(values).double()[:, None]
        held_out, strength = self.validated(targets)
        weights = self.vh.T @ (self.s / (self.s**2 + strength) * (self.u.T @ (self.root * targets))[:, 0]) / self.scale
        return Probe(weights.float(), held_out[:, 0].float())

    def chance(self, gains: np.ndarray) -> float:
        """How often the same gains, dealt to the prompts at random, give a probe that is as good.

        A probe is as good as the area between its curve of reward by think rate and a random router's line.
        """
        rng = np.random.default_rng(0)
        dealt = torch.tensor(np.stack([gains, *(rng.permutation(gains) for _ in range(SHUFFLES))], axis=1))
        ranks = self.validated(dealt)[0].argsort(0).argsort(0)
        areas = (ranks * (dealt - dealt.mean())).sum(0)
        return (areas >= areas[0] - 1e-6).double().mean().item()


@dataclass(frozen=True)
class Router:
    """The rule "think if gain > price * cost, or if the prompt is unfamiliar". A price is in reward a token."""

    gain: Probe
    cost: Probe
    guard: Probe | None  # above 0 on an unfamiliar prompt

    def margin(self, price: float) -> Probe:
        """By how much a direct reply is the better buy."""
        held_out = price * self.cost.held_out - self.gain.held_out
        factor = MARGIN / held_out.square().mean().sqrt().clamp(min=1e-12)
        return Probe(factor * (price * self.cost.weights - self.gain.weights), factor * held_out)

    def thinks(self, price: float) -> np.ndarray:
        """Each prompt's probability of thinking."""
        guard = self.guard.held_out if self.guard else torch.zeros(())
        return log_odds(self.margin(price).held_out, guard).sigmoid().numpy()

    def prices(self) -> list[float]:
        """From one at which no familiar prompt thinks, down to one at which all do."""
        ratios = self.gain.held_out / self.cost.held_out.clamp(min=1)
        far = 1e3 * ratios.abs().max().item() + 1e-6
        between = torch.linspace(ratios.min(), ratios.max(), 100), ratios.quantile(torch.linspace(0, 1, 100))
        return [far, *torch.cat(between).sort(descending=True).values.tolist(), -far]


def log_odds(margin: Tensor, guard: Tensor) -> Tensor:
    return GUARD_PUSH * F.silu(guard) - margin
