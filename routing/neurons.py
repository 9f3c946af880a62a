"""The rule as neurons. The router's two act only at the switch, and the exit's only at a break in a thought.

    choice   opens at every switch. It undoes the model's own log-odds of thinking, and puts the probe's in their place
    guard    opens only on an unfamiliar prompt, and then outweighs the first
    exit     opens where the answer is settled, and adds the state in which the model closes a thought by itself

The first two push along one direction, which trades the direct token against a thought's first one.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.draw import log_odds_against
from routing.block import SHUT, Head, Neurons
from routing.probe import GUARD_PUSH, Probe, Ridge, log_odds, spread
from routing.states import ReplyStates, States

OPEN = 10.0  # the input of the choice neuron's gate at the switch
FOREIGN, FAMILIAR = 50.0, 0.97  # the guard's gate on an invented prompt, and the share of the user's that pass it
EXIT_SLOPE = 100.0  # the exit's gate for each unit of its probe
STEEPER, EXIT_PUSH = 8.0, 0.25  # see fit_exit


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    value = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([value], max_iter=steps, history_size=30, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        (result := loss(value)).backward()
        return result.detach()

    optimizer.step(evaluate)
    return value.detach()


def fit_gate(score: Tensor, own: Tensor, others: Tensor, depth: Tensor | float) -> Tensor:
    """The score, plus a term that is about 0 on the gate's `own` tokens and takes the others below `depth`."""
    penalty = 0.01 * spread(own).square()  # what a weight may add to the error on a new token of its own
    moments = sum(n.double().T @ n.double() / len(n) for n in (own, others)) + penalty.diag()
    whiten = torch.linalg.cholesky(moments).inverse().T.float()  # in whose terms the fit is well conditioned

    def loss(value: Tensor) -> Tensor:
        term = whiten @ value
        error = (own @ term).square().mean() + penalty @ term.square()
        return error + (others @ (score + term) - depth).relu().square().sum() / 100

    return score + whiten @ minimise(loss, torch.zeros_like(score), 200)


def fit_guard(familiar: States, invented: States, others: States) -> Probe | None:
    """The guard's gate, from a probe that tells the user's prompts from those that the model invented.

    None if significantly more than 5% of the user's own prompts would open it, as in a very narrow model.
    """
    count, both = len(familiar), torch.cat([familiar.n, invented.n])
    ridge = Ridge(both)
    probe, one = ridge.fit(FOREIGN * (torch.arange(len(both)) >= count)), ridge.fit(torch.ones(len(both)))
    score = probe.weights - probe.held_out[:count].quantile(FAMILIAR) * one.weights
    gate = fit_gate(score, both, others.n, SHUT - 1.5 * FOREIGN)  # deeper, as unfamiliar text raises the score too
    held_out = probe.held_out[:count] + familiar.n @ (gate - probe.weights)
    most = 0.05 * count + 1.645 * math.sqrt(0.05 * 0.95 * count)
    return Probe(gate, held_out) if (held_out > 0).sum() <= most else None


def fit_router(head: Head, direct_id: int, reading: ReplyStates, margin: Tensor, guard: Tensor) -> Neurons:
    """The states at the switch lack the output of the neurons that these will replace."""
    some = torch.arange(len(reading.copies)) % (1 + len(reading.copies) // 400) == 0
    some |= reading.copies > max(1, int(reading.copies.sum()) // 400)  # and every common prompt
    switch, others, copies = reading.at_switch[some], reading.elsewhere, reading.copies[some]
    sizes, logits, scale = head.size(switch.x), head.logits(switch.x), switch.scale[:, 0] / switch.scale.mean()
    ridge = Ridge(switch.n, copies.clamp(min=1e-3).numpy())
    one = ridge.fit(torch.ones(len(switch))).weights
    level = ridge.fit(OPEN / scale).weights  # it opens wider where a shared expert's own gate is narrow
    # Where the mode does not matter, the gate may be shut or open, but not far open.
    held = torch.cat([others.n, switch.n[copies == 0]])
    depths = torch.where(torch.arange(len(held)) < len(others), SHUT, OPEN)
    gates = torch.stack([fit_gate(level, switch.n.repeat_interleave(copies.clamp(max=32), 0), held, depths), guard])

    # A first guess, in which a unit along `down` takes one nat from the log-odds of thinking.
    opening = F.silu(switch.n @ gates[0]).clamp(min=1) * scale
    own = log_odds_against(logits, direct_id) * sizes[:, 0] / sizes.mean()
    up = ridge.fit(own / opening).weights + margin / opening.mean()
    direct = torch.tensor([direct_id])
    first_tokens = logits.index_fill(1, direct, -1e4).softmax(1)  # of a thought
    difference = head.rows[direct_id] - first_tokens.mean(0) @ head.rows
    down = difference * sizes.mean() / difference.square().sum() / switch.scale.mean()

    def nudged(change: Tensor) -> Neurons:
        ups = torch.stack([up + change[0] / (OPEN * spread(switch.n)), -GUARD_PUSH * one])
        return Neurons(gates, ups, (down + down.norm() * change[1]).expand(2, -1))

    # That guess fails where the two tokens' rows in the head are much alike: it lowers both, until junk holds the
    # probability. So fit the whole distribution: the router's odds, and a thought's first token as it was.
    thinks, unscaled = log_odds(switch.n @ margin, switch.n @ guard).sigmoid(), logits * sizes

    def loss(change: Tensor) -> Tensor:
        neurons = nudged(change)
        amounts, down = neurons.activity(switch).sum(1), neurons.down[0]
        after = torch.addr(unscaled, amounts, head.rows @ down) / head.size(torch.addr(switch.x, amounts, down))
        rest = after.index_fill(1, direct, -1e4)
        total = rest.logsumexp(1)
        missed = F.binary_cross_entropy_with_logits(total - after[:, direct_id], thinks, reduction="none")
        moved = 10 * thinks.where(copies > 0, 1) * (total - (first_tokens * rest).sum(1))
        return (copies * missed + copies.clamp(min=0.1) * moved).sum() / copies.sum() + 1e-3 * change[0].square().sum()

    return nudged(minimise(loss, torch.zeros(2, len(up)), 100))


def fit_exit(probe: Tensor, threshold: float, breaks: States, closers: States, others: States) -> Neurons:
    """A push along the head's row for </think> gives junk at any size, but the mean state of a real close does not.

    Just below 0, silu is negative and would push the other way. A steep gate makes that stretch narrow, and a small
    `up` makes it shallow.
    """
    some = breaks.n[:: 1 + len(breaks) // 4096]
    one = Ridge(some).fit(torch.ones(len(some))).weights
    gate = STEEPER * fit_gate(EXIT_SLOPE * (probe - threshold * one), some, others.n, -EXIT_SLOPE)
    return Neurons(gate[None], EXIT_PUSH * one[None], closers.x.mean(0, keepdim=True))
