"""Score against think rate, from one forced set of replies in each mode.

A router ranks the prompts, and those at the top think. Every think rate is then a sum over replies
that exist already, so the whole curve costs no further sampling.
"""

from statistics import fmean

import numpy as np

from report.summary import all_tokens, random_router
from runtime.log import require
from text.rows import Row, grouped

RATES = np.linspace(0, 1, 101)
FRONTIER_FIELDS = ("asked", "think_logit", "tokens")
MODES = ("direct", "think")


def totals(replies: list[Row]) -> list[float]:
    """The mean weighted score, weight and tokens."""
    weights = np.array([row.get("judge_weight", 1) for row in replies])
    scores = weights * [row["reward"] for row in replies]
    return [scores.mean(), weights.mean(), fmean(all_tokens(row) or 0 for row in replies)]


def route(rank: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[rates, 3]: the mean of values [prompts, modes, 3] as more prompts think. A tie is its mean over all orders."""
    _, level, sizes = np.unique(-rank, return_inverse=True, return_counts=True)
    rates = np.append(0, sizes.cumsum()) / len(rank)
    gains = (np.append(0, np.bincount(level, column).cumsum()) for column in (values[:, 1] - values[:, 0]).T)
    return values[:, 0].mean(0) + np.array([np.interp(RATES, rates, gain) for gain in gains]).T / len(rank)


def frontier(rows: list[Row]) -> Row:
    """The curves of the model's own log-odds, a random router and an oracle, and the share of the gain each keeps."""
    graded = grouped([row for row in rows if row["reward"] is not None], lambda row: row["prompt_number"])
    prompts = [[[row for row in group if row["asked"] == mode] for mode in MODES] for group in graded.values()]
    prompts = [modes for modes in prompts if min(map(len, modes)) >= 2]
    require(prompts, "--frontier needs prompts with two graded replies in each mode")
    whole, even, odd = (
        np.array([[totals(replies[part]) for replies in modes] for modes in prompts])
        for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )

    def gain(values: np.ndarray) -> np.ndarray:
        return np.diff(values[..., 0] / values[..., 1])[:, 0].round(9)

    routers = {
        "dial": route(np.array([modes[0][0]["think_logit"] for modes in prompts]), whole),
        "random": random_router(whole[:, 0].mean(0), whole[:, 1].mean(0), RATES[:, None]),
        # An oracle scored on the replies that it chose by would count their luck as skill.
        "oracle": (route(gain(even), odd) + route(gain(odd), even)) / 2,
    }
    result: Row = {"prompts": len(prompts), "think_rate": RATES.round(2).tolist()}
    for name, curve in routers.items():
        scores = curve[:, 0] / curve[:, 1]
        whole_gain = scores[-1] - scores[0]
        kept = {str(n / 100): (scores[n] - scores[0]) / whole_gain if whole_gain > 1e-9 else None for n in (25, 50, 75)}
        result[name] = {"score": scores.tolist(), "mean_tokens": curve[:, 2].tolist(), "gain_kept": kept}
    return result
