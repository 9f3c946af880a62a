"""Arena-Hard's style control: the win rate that a model would have if it wrote in the baseline's style.

A logistic regression explains each verdict by the model's strength and by the two replies' differences in length
and markdown. The result is the chance of a win where those differences are zero.
"""

import re

import numpy as np

from report import draws, with_interval
from text.rows import Row

# Roughly a GPT tokenizer's pieces. Chinese, Japanese and Korean count by the character.
TOKEN = re.compile(r"[^\W\d_\u2e80-\ud7ff]+|\d{1,3}|\n+| {2,}|[^\w\s]+|\S")
CODE = re.compile(r"```[^`]*```")
MARKDOWN = (r"(?m)^#{1,6}\s", r"(?m)^[^\S\n]*(?:\d+\.|[-*+])\s", r"\*\*[^*\n]+\*\*|__[^_\n]+__")
PENALTY = 0.1  # a Gaussian prior's precision: slight, but it keeps the fit finite when one side always wins


def features(text: str) -> list[float]:
    """The length in estimated tokens, then the headers, list items and bold spans outside code blocks."""
    prose = CODE.sub("", text)
    return [len(TOKEN.findall(text)), *(len(re.findall(pattern, prose)) for pattern in MARKDOWN)]


def differences(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Relative differences in length and in each kind of markdown per token. All are [replies, 4]."""
    length = (ours[:, :1] - theirs[:, :1]) / np.maximum(ours[:, :1] + theirs[:, :1], 1)
    our_density, their_density = (side[:, 1:] / (side[:, :1] + 1) for side in (ours, theirs))
    return np.hstack([length, (our_density - their_density) / (our_density + their_density + 1)])


def win_rate(inputs: np.ndarray, won: np.ndarray, games: np.ndarray) -> float:
    """Fit by Newton's method. The first input is a constant, so its coefficient is the model's strength."""
    coefficients = np.zeros(inputs.shape[1])
    for _ in range(50):
        chance = 1 / (1 + np.exp(-np.clip(inputs @ coefficients, -30, 30)))
        gradient = inputs.T @ (games * (won - chance)) - PENALTY * coefficients
        curvature = (inputs.T * (games * chance * (1 - chance))) @ inputs + PENALTY * np.eye(len(coefficients))
        step = np.linalg.solve(curvature, gradient)
        coefficients += step / max(1, np.abs(step).max())  # a long step can overshoot
        if np.abs(step).max() < 1e-4:
            break
    return float(1 / (1 + np.exp(-coefficients[0])))


def controlled(rows: list[Row]) -> tuple[float | None, list[float] | None]:
    """The style-controlled win rate, and its 95% interval from a bootstrap over whole prompts."""
    rows = [row for row in rows if row["reward"] is not None]
    if not rows:
        return None, None
    won, weight, ours, theirs, numbers = (
        np.array([row[name] for row in rows], dtype=float)
        for name in ("reward", "judge_weight", "style", "baseline_style", "prompt_number")
    )
    _, prompt, replies = np.unique(numbers, return_inverse=True, return_counts=True)
    games = 2 * weight / replies[prompt]  # as in the plain score, a prompt's replies share its two games

    # Arena-Hard centres these on all its models' mean. Centring on one model's own mean would undo the control.
    style = differences(ours, theirs)
    varies = style.std(axis=0) > 1e-9  # a constant difference cannot be told from strength
    inputs = np.column_stack([np.ones(len(rows)), style[:, varies] / style[:, varies].std(axis=0)])

    rates = [win_rate(inputs, won, games * times[prompt]) for times in draws(len(replies))]
    rate, *interval = with_interval(np.array(rates))
    return rate, interval
