"""What `dpo_tr.py --dry-run` prints."""

import math
from itertools import chain
from statistics import fmean

from runtime.log import describe, say
from text.prompts import Sample, sigmoid
from text.rows import domain, grouped
from training.metrics import rates
from training.pairs import Pair, thinking_wins
from training.variants import Variants


def forecast(groups: list[list[Sample]], pairs: list[Pair], variants: Variants) -> None:
    """Say which way each domain will move: towards thinking if it wins more than sigmoid(price) of its mixed pairs."""
    replies, alpha = list(chain(*groups)), variants.alpha(groups, pairs)
    mixed = [pair for pair in pairs if pair.mixed]
    parts = grouped(mixed, lambda pair: domain(pair.chosen.row).casefold())
    names = {domain(reply.row).casefold(): domain(reply.row) for reply in replies}
    for name, part in [*((names[key], parts.get(key, [])) for key in sorted(names)), ("all", mixed)]:
        if not part:
            say(f"{name}: no mixed pairs, so no forecast. A mode was never sampled, or the replies were malformed")
            continue
        wins = thinking_wins(part)
        thinking = (pair.chosen if pair.chosen.thinks else pair.rejected for pair in part)
        needed = fmean(sigmoid(variants.alpha_of(reply, alpha)) for reply in thinking)
        lead = wins["think_win_share"] - needed
        verdict = "thinks more" if lead > 0 else "thinks less" if lead < 0 else "stays"
        if abs(lead) < 2 * math.sqrt(needed * (1 - needed) / len(part)):
            verdict += " (within noise)"
        if wins["break_even_alpha"] is None:
            wins["break_even_alpha"] = math.copysign(math.inf, wins["think_win_share"] - 0.5)
        say(f"{name}: {describe({'mixed_pairs': len(part), **wins, 'share_needed': needed})}  -> {verdict}")
    say(f"Malformed and cut-off replies rank last: {describe(rates(replies))}")
