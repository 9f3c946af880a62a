"""Graded replies to reports: win rates, means, the frontier and figures. Every interval is from the bootstrap here."""

from collections.abc import Iterator

import numpy as np

RESAMPLES = 1000


def draws(count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """How often each of `count` items is taken: first once each, and then in each draw with replacement."""
    yield np.ones(count)
    rng = np.random.default_rng(seed)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(count, size=count), minlength=count).astype(float)


def with_interval(values: np.ndarray) -> list[float]:
    """The estimate, and the ends of its 95% interval, from values in the order of `draws`."""
    return [float(values[0]), *np.quantile(values[1:], [0.025, 0.975]).tolist()]
