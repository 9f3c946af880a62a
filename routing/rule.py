"""What the neurons are to do: the router's price and the exit's threshold, chosen on cross-validated curves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from routing import exits
from routing.exits import Thought
from routing.labels import Labels
from routing.probe import Ridge, Router
from routing.source import Evidence

KEEP = 0.95
SIGNIFICANT = 0.05  # the most often that noise may pass for a probe
ANYWAY = "To write one all the same, give --keep, --think-rate or --price"


@dataclass(frozen=True)
class Aim:
    """The flags that name a point on the curve. At most one is given."""

    keep: float | None = None
    think_rate: float | None = None
    price: float | None = None

    @property
    def named(self) -> bool:
        return self != Aim()


@dataclass(frozen=True)
class Curves:
    """Every choice of a price and a threshold. With no exit there is one threshold, which closes no thought."""

    labels: Labels
    router: Router
    chance: float  # how often noise gives a router as good
    exit: Tensor | None  # its probe's weights
    changes: np.ndarray  # [2, thresholds, prompts]: what the exit does to a thinking reply's reward and tokens

    @cached_property
    def prices(self) -> list[float]:
        return self.router.prices()

    @cached_property
    def thinks(self) -> np.ndarray:
        """[prices, prompts]: the probability of thinking."""
        return np.stack([self.router.thinks(price) for price in self.prices])

    def totals(self, thinks: np.ndarray) -> np.ndarray:
        """[2, prices, thresholds]: the mean gain and cost over never thinking."""
        whole = np.array([self.labels.gain_if_finished, self.labels.cost])[:, None]
        return (thinks * self.labels.weights()[0]) @ (whole + self.changes).mT


@dataclass(frozen=True)
class Rule:
    curves: Curves
    price: float  # in reward a token
    column: int  # of the exit's threshold. 0 is no exit

    @property
    def thinks(self) -> np.ndarray:
        return self.curves.router.thinks(self.price)


def curves_of(labels: Labels, evidence: Evidence, thoughts: list[Thought]) -> Curves:
    ridge = Ridge(evidence.familiar.n, labels.copies)
    router = Router(ridge.fit(labels.gain_if_finished), ridge.fit(labels.cost), evidence.guard)
    weights, changes = None, np.zeros((2, 1, len(labels.groups)))
    if found := exits.probe(thoughts, labels, evidence.strange_breaks):
        weights, changes = found[0], exits.changes(thoughts, labels, found[1], exits.THRESHOLDS)
    return Curves(labels, router, ridge.chance(labels.gain_if_finished), weights, changes)


def budget_changes(labels: Labels, thoughts: list[Thought]) -> np.ndarray:
    """As Curves.changes, for thinking budgets that close at the next break."""
    budgets = np.quantile([0, *(place for thought in thoughts for place in thought.places)], np.linspace(1, 0, 41))
    return exits.changes(thoughts, labels, [torch.tensor(thought.places) for thought in thoughts], budgets)


def choose(curves: Curves, aim: Aim) -> Rule:
    prices, traffic = curves.prices, curves.labels.weights()[0]
    if aim.price is not None:
        prices = [aim.price / 1000]
    elif aim.think_rate is not None:
        prices = [prices[np.abs(curves.thinks @ traffic - aim.think_rate).argmin()]]
    elif not aim.named and curves.chance > SIGNIFICANT and curves.exit is not None:
        prices = prices[-1:]  # the router cannot be trusted, so every prompt thinks and only the exit saves
    gains, costs = curves.totals(np.stack([curves.router.thinks(price) for price in prices]))
    if aim.price is not None:
        return Rule(curves, prices[0], int((gains - prices[0] * costs).argmax()))
    enough = gains >= min((KEEP if aim.keep is None else aim.keep) * gains.max(), gains.max())
    row, column = np.unravel_index(np.where(enough, costs, np.inf).argmin(), costs.shape)
    alike = np.flatnonzero(enough[row] & (costs[row] == costs[row, column]))  # the middle one is the least fragile
    return Rule(curves, prices[row], int(column and alike[len(alike) // 2]))


def doubt(rule: Rule) -> str | None:
    """Why the rule should not be trusted, unless the user has named a point."""
    curves, labels = rule.curves, rule.curves.labels
    gains = labels.weights() @ (curves.thinks * labels.gain_if_finished).T  # [draws, prices]
    if np.quantile(gains[1:, gains[0].argmax()], 0.025) <= 1e-6:
        return f"no point on the curve gains over never thinking, so turn thinking off for such prompts. {ANYWAY}"
    if curves.chance > SIGNIFICANT and not rule.column:
        return f"the probe finds where thinking gains no better than random, though more prompts may help. {ANYWAY}"
    return None
