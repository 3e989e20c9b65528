"""Ordered categories 0, 1, ...: P(y ≤ k) = inverse_link(thresholds[k] - eta).

`shape` holds the first threshold and the logs of the gaps between the others, which keeps them in order.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._define import define_family
from ._links import Link, log_between
from ._records import Family, Inputs, Support

_LEVELS = Support("level numbers from 0", 0.0, discrete=True)


def _thresholds(shape: Any) -> Array:
    shape = jnp.asarray(shape)
    if shape.ndim != 1 or not shape.size:
        raise ValueError("The ordinal family needs a shape vector with one entry fewer than there are levels.")
    return jnp.cumsum(jnp.concatenate([shape[:1], jnp.exp(shape[1:])]))


def _ends(y: Any, trials: Any = None) -> tuple[np.ndarray, np.ndarray]:
    y = np.asarray(y, float)
    return y == 0, y == y.max()


def ordinal(link: Link) -> Family:
    def threshold(level: Array, row: Inputs) -> Array:
        return _thresholds(row.shape)[jnp.clip(level, 0, row.shape.size - 1).astype(int)] - row.eta

    def log_density(y: Array, row: Inputs) -> Array:
        return log_between(link, threshold(y - 1, row), threshold(y, row), y > 0, y < row.shape.size)

    def above(row: Inputs) -> Array:
        """P(y > k), with k on the last axis."""
        return jnp.exp(link.log_pair(_thresholds(row.shape) - row.eta[..., None])[1])

    def variance(row: Inputs) -> Array:
        return (above(row) @ (2.0 * jnp.arange(row.shape.size) + 1)) - above(row).sum(-1) ** 2

    def start(y: Any, trials: Any = None) -> Inputs:
        levels = np.asarray(y).astype(int)
        counts = np.bincount(levels)
        if counts.size < 2 or not counts.all():
            raise ValueError("An ordinal response needs two levels or more, numbered from 0 and each with some rows.")
        cumulative = np.cumsum(counts) / levels.size
        cuts, middles = link.forward(cumulative[:-1]), link.forward(cumulative - 0.5 * counts / levels.size)
        return Inputs(middles[levels] - middles[levels].mean(), 0.0, np.append(cuts[0], np.log(np.diff(cuts))))

    family = define_family(
        "ordinal",
        log_density,
        link=link,
        support=_LEVELS,
        mean=lambda row: above(row).sum(-1),
        variance=variance,
        cdf=lambda y, row: jnp.where(y < row.shape.size, link.inverse(threshold(y, row)), 1),
        sample=lambda key, row: (jax.random.uniform(key, (*row.rows, 1)) < above(row)).sum(-1, dtype=row.eta.dtype),
        log_concave=link.name != "cauchit",
    )
    return replace(
        family,
        describe=lambda log_dispersion, shape: {"thresholds": _thresholds(shape)},
        start=start,
        ends=_ends,
        absorbs_intercept=True,
    )
