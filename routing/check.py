"""Does the edit do what the rule says, and nothing else? Asked of text that the neurons were not fitted to."""

import torch
from torch import Tensor

from routing.block import divergence
from routing.edit import Edit, router_weights
from routing.exits import THRESHOLDS, Thought
from routing.probe import log_odds
from routing.rule import Rule
from routing.source import Evidence, SourceModel
from routing.states import States

# Each measure's limit, and what it means to be over it.
LIMITS = {
    "mismatch": (0.1, "the neurons do not follow the probe"),
    "first_token_kl": (0.05, "thoughts would begin differently"),
    "junk": (0.1, "some reply would open with junk"),
    "mean_kl": (1e-4, "the rest of a reply would change"),
    "largest_kl": (0.01, "some token of a reply would change"),
    "exit_mismatch": (0.15, "the exit does not follow its probe"),
    "break_junk": (0.01, "thoughts would go on with junk"),
    "strange_closes": (0.2, "unfamiliar thoughts would be cut short"),
}


def choice_at(source: SourceModel, edit: Edit, states: States, token: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where the edit decides on one token: that token's new probability, and two measures of harm to the others.

    One is the KL among them. The other is the probability of those that the model gave less than one in a million.
    """
    head, found = source.block.head, []
    for rows in torch.arange(len(states)).split(128):
        before = head.logits(source.block.mlp[edit.cleared].removed(states[rows]).x)
        after = head.logits(edit.applied(source.block, states[rows]))
        chosen = after.softmax(1)[:, token]
        before[:, token] = after[:, token] = -1e4
        junk = (after.softmax(1) * (before.softmax(1) < 1e-6)).sum(1)
        found.append(torch.stack([chosen, (1 - chosen) * divergence(before, after), (1 - chosen) * junk]))
    chosen, moved, junk = torch.cat(found, 1)
    return chosen, moved, junk


def closes(source: SourceModel, edit: Edit, thought: Thought) -> int | None:
    """The place at which the edited model would close this thought, if it does so early."""
    chances = choice_at(source, edit, thought.breaks, source.chat.end_think_id)[0].tolist()
    return next((place for place, chance in zip(thought.places, chances, strict=True) if chance > 0.5), None)


def at_switch(source: SourceModel, edit: Edit, rule: Rule, evidence: Evidence) -> dict[str, Tensor]:
    assert source.chat.switch
    unseen, fitted, common = evidence.unseen, evidence.fitted, evidence.fitted.copies > 1  # which will recur
    states = States.joined(unseen.at_switch, fitted.at_switch[common])
    traffic = torch.cat([unseen.copies, fitted.copies[common]])
    direct, moved, junk = choice_at(source, edit, states, source.chat.switch.direct_id)
    wanted = log_odds(*(states.n @ weights for weights in router_weights(rule))).sigmoid()
    mismatch = ((1 - direct - wanted).abs() * traffic).sum() / traffic.sum()
    return {"mismatch": mismatch, "first_token_kl": moved.mean(), "junk": junk.max()}


def at_breaks(source: SourceModel, edit: Edit, rule: Rule, breaks: States, strange: States) -> dict[str, Tensor]:
    assert rule.curves.exit is not None
    closing, _, junk = choice_at(source, edit, States.joined(breaks, strange), source.chat.end_think_id)
    wanted = (breaks.n @ rule.curves.exit > THRESHOLDS[rule.column]).float()
    measures = {"exit_mismatch": (closing[: len(breaks)] - wanted).abs().mean(), "break_junk": junk.mean()}
    return measures | {"strange_closes": closing[len(breaks) :].sum() / max(1, len(strange))}


def measure(
    source: SourceModel, edit: Edit, rule: Rule, evidence: Evidence, thoughts: list[Thought]
) -> dict[str, float]:
    """`thoughts` are those that the neurons were not fitted to."""
    untouched = evidence.unseen.others if edit.has_exit else evidence.unseen.elsewhere
    untouched = States.joined(untouched, *(thought.others for thought in thoughts))
    moved = source.block.head.divergence(untouched.x, edit.applied(source.block, untouched))
    measures = at_switch(source, edit, rule, evidence) | {"mean_kl": moved.mean(), "largest_kl": moved.max()}
    if edit.has_exit:
        breaks = States.joined(*(thought.breaks for thought in thoughts))
        measures |= at_breaks(source, edit, rule, breaks, evidence.unseen_strange_breaks)
    return {name: value.item() for name, value in measures.items()}


def failure(measures: dict[str, float]) -> str | None:
    for name, (limit, cause) in LIMITS.items():
        if not measures.get(name, 0) <= limit:
            found = f"{name} is {measures[name]:.2g}, over {limit:g}"
            return f"the edit failed its check, as {cause} ({found}). dpo_tr.py can train this model instead"
    return None
