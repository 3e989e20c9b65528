"""The range of k standard normal values over an independent estimate of their standard deviation: Tukey's statistic.

SciPy integrates each value adaptively, which takes minutes for a few hundred contrasts and loses small p-values.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import scipy
lazy from scipy.optimize.elementwise import find_root

_LONGEST = 50.0  # a range whose tail is about to underflow
_NODES = 801
_AT_ONCE = 1000


@lru_cache(maxsize=8)
def _log_tail(k: int) -> Any:
    """log P(range > w). Given the largest value z, some other must lie below z - w."""

    w = np.linspace(0, _LONGEST**0.5, 401) ** 2
    z = w[:, None] / 2 + np.linspace(-9, 9, 181)
    below = scipy.special.ndtr(z)
    with np.errstate(divide="ignore"):
        apart = -np.expm1((k - 1) * np.log1p(-np.minimum(scipy.special.ndtr(z - w[:, None]) / below, 1)))
    density = k * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) * below ** (k - 1)
    return scipy.interpolate.CubicSpline(w, np.log(0.1 * (density * apart).sum(1)))


def tail(q: np.ndarray, k: int, df: np.ndarray) -> np.ndarray:
    """P(Q > q), by the trapezoid rule in t, the log of the estimate."""

    def some(q: np.ndarray, df: np.ndarray) -> np.ndarray:
        lowest = -np.log1p(q**2 / (2 * df)) / 2 - 6 / df**0.5 - 22 / df  # a large q comes of a small estimate
        t = np.linspace(lowest, np.log1p(12 / df**0.5 + 60 / df) / 2, _NODES)
        log_weights, w = df * (t - np.expm1(2 * t) / 2), q * np.exp(t)
        tails = np.where(w > _LONGEST, -np.inf, _log_tail(k)(np.minimum(w, _LONGEST)))
        return np.exp(log_weights + tails).sum(0) / np.exp(log_weights).sum(0)

    parts = (np.split(x, range(_AT_ONCE, len(x), _AT_ONCE)) for x in (np.minimum(q, 1e100), np.minimum(df, 1e12)))
    return np.minimum(np.concatenate(list(map(some, *parts, strict=True))), 1)


def quantile(level: float, k: int, df: np.ndarray) -> np.ndarray:
    """It lies between those of one difference and of Bonferroni's bound."""
    df, places = np.unique(df, return_inverse=True)
    low, high = (-(2**0.5) * scipy.special.stdtrit(df, (1 - level) / tests) for tests in (2, k * (k - 1)))
    found = find_root(
        lambda x, df: np.log(tail(np.exp(x), k, df) / (1 - level)),
        (np.log(low / 2), np.log(2 * high)),
        args=(df,),
        tolerances={"xatol": 1e-9},
    )
    return np.exp(found.x)[places]
