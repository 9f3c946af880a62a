"""Does the edit do what the router says, and nothing else? Asked of prompts that the neurons were not fitted to."""

from torch import Tensor

from routing.block import Head, Neurons, divergence
from routing.states import Reading, States

# Each measure's limit, and what it means to be over it.
LIMITS = {
    "mismatch": (0.1, "the neurons do not follow the probe"),
    "first_token_kl": (0.05, "thoughts would begin differently"),
    "mean_kl": (1e-4, "the rest of a reply would change"),
    "largest_kl": (0.01, "some token of a reply would change"),
}


def measure(head: Head, direct_id: int, old: Neurons, new: Neurons, unseen: Reading, odds: Tensor) -> dict[str, float]:
    """`new` has the dtype in which it will be saved. `odds` are the log-odds of thinking that the router wants."""

    def edited(states: States) -> Tensor:
        return old.removed(states).x + new.output(states)

    before, after = head.logits(unseen.at_switch.x), head.logits(edited(unseen.at_switch))
    thinks = 1 - after.softmax(1)[:, direct_id]
    before[:, direct_id] = after[:, direct_id] = -1e4  # which leaves the tokens that open a thought, and any junk
    moved = head.divergence(unseen.others.x, edited(unseen.others))
    return {
        "mismatch": ((thinks - odds.sigmoid()).abs() * unseen.copies).sum().item() / unseen.copies.sum().item(),
        "first_token_kl": (thinks * divergence(before, after)).mean().item(),
        "mean_kl": moved.mean().item(),
        "largest_kl": moved.max().item(),
    }


def failure(measures: dict[str, float]) -> str | None:
    for name, (limit, cause) in LIMITS.items():
        if not measures[name] <= limit:
            found = f"{name} is {measures[name]:.2g}, over {limit:g}"
            return f"the edit failed its check, as {cause} ({found}). dpo_tr.py can train this model instead"
    return None
