"""Whether two hand-written fits have comparable likelihoods, and whether one model is a special case of the other."""

import itertools
from typing import NamedTuple

import jax
import numpy as np

lazy from glmm_jax.inference.result import Fit


class Nesting(NamedTuple):
    """`boundaries` counts the effects and limits that the smaller model puts at an end of their range."""

    nested: bool
    boundaries: int


def obstacle(one: Fit, other: Fit) -> str:
    """Why two hand-written fits cannot be compared, as far as their data show."""
    if one.estimate.settings.log_prior or other.estimate.settings.log_prior:
        return "a fit with log_prior does not maximise the likelihood"
    first, second = one.data, other.data
    if first.n_rows != second.n_rows:
        return f"they were fitted to different rows ({first.n_rows:,} and {second.n_rows:,})"
    if np.asarray(first.weights) @ np.asarray(first.counts) != np.asarray(second.weights) @ np.asarray(second.counts):
        return "their subjects have different weights"
    # Which array is the response is the model's secret, but it must be in both.
    columns = [[np.sort(np.ravel(x)) for x in jax.tree.leaves(data.rows)] for data in (first, second)]
    if not any(np.array_equal(a, b, equal_nan=True) for a, b in itertools.product(*columns)):
        return "they were fitted to different rows, for their data have no array in common"
    return ""


def nesting(small: Fit, large: Fit) -> Nesting:
    held = {name: value for name, value, free in zip(*_facts(small), strict=True) if not free}
    freed = sum(
        free and held.get(name, np.nan) in ends and np.isfinite(held[name])
        for name, _, free, ends in zip(*_facts(large), large.entries.ranges, strict=True)
    )
    added = large.model.coordinates.size - small.model.coordinates.size
    return Nesting(True, int(max(freed, added)))


def _facts(fit: Fit) -> tuple[list[str], np.ndarray, np.ndarray]:
    return fit.entries.names, fit.entries.values, fit.entries.free
