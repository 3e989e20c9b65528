"""Variance, distribution function and sampler of a family that supplies only its log density.

Each row's density is summed over cells that widen geometrically away from the mean, so no scale need be known.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._records import Inputs, Support, trials_or_one

_CELLS = 8192
_ROWS_AT_ONCE = 64


def _edges(support: Support, row: Inputs, mean: Array) -> Array:
    grid = jnp.linspace(-1.0, 1.0, _CELLS + 1)
    if support.discrete:  # cells hold one count each within about 250 of the mean
        top = trials_or_one(row.trials) if support.up_to_trials else support.upper
        return jnp.clip(jnp.round(mean + 50 * jnp.sinh(16 * grid)), support.lower - 1, top) + 0.5
    if math.isinf(support.lower):
        return jnp.minimum(mean + 1e-9 * (1e-3 + jnp.abs(mean)) * jnp.sinh(45 * grid), support.upper)
    ratio = jnp.exp(1e-5 * jnp.sinh(17 * grid))
    if math.isinf(support.upper):
        return support.lower + (mean - support.lower) * ratio
    odds = ratio * (mean - support.lower) / (support.upper - mean)
    return support.lower + (support.upper - support.lower) * odds / (1 + odds)


@dataclass(frozen=True)
class Tabulated:
    log_density: Callable[[Any, Inputs], Array]
    mean: Callable[[Inputs], Array]
    support: Support

    def _table(self, row: Inputs) -> tuple[Array, Array, Array]:
        """The cells' edges and middles, and the probability up to each edge."""
        edges = _edges(self.support, row, self.mean(row))
        middles, widths = (edges[1:] + edges[:-1]) / 2, jnp.diff(edges)
        density = jax.vmap(lambda y: jnp.exp(self.log_density(y, row)))
        if self.support.discrete:
            mass = widths * (density(jnp.floor(middles)) + density(jnp.ceil(middles))) / 2
        else:  # two-point Gauss-Legendre
            mass = widths * (density(middles - widths / 12**0.5) + density(middles + widths / 12**0.5)) / 2
        atom = density(jnp.full(1, self.support.lower)) if self.support.atom else jnp.zeros(1)
        cumulative = jnp.cumsum(jnp.concatenate([atom, jnp.where((widths > 0) & jnp.isfinite(mass), mass, 0)]))
        return edges, middles, cumulative / cumulative[-1]

    def _by_row(self, function: Callable[..., Array], value: Any, inputs: Inputs) -> Array:
        rows = jnp.broadcast_shapes(jnp.shape(value), inputs.rows)
        flat = jax.tree.map(lambda x: jnp.broadcast_to(x, rows).ravel(), (value, inputs._replace(shape=None)))

        def one(item: tuple[Array, Inputs]) -> Array:
            return function(item[0], *self._table(item[1]._replace(shape=inputs.shape)))

        return jax.lax.map(one, flat, batch_size=_ROWS_AT_ONCE).reshape(rows)

    def variance(self, inputs: Inputs) -> Array:
        def one(mean: Array, edges: Array, middles: Array, cumulative: Array) -> Array:
            return jnp.diff(cumulative) @ (middles - mean) ** 2 + cumulative[0] * (edges[0] - mean) ** 2

        return self._by_row(one, self.mean(inputs), inputs)

    def cdf(self, y: Array, inputs: Inputs) -> Array:
        edge = y + 0.5 if self.support.discrete else y
        return self._by_row(lambda at, edges, _, cumulative: jnp.interp(at, edges, cumulative), edge, inputs)

    def sample(self, key: Array, inputs: Inputs) -> Array:
        def one(u: Array, edges: Array, _: Array, cumulative: Array) -> Array:
            return jnp.where(u < cumulative[0], self.support.lower, jnp.interp(u, cumulative, edges))

        draws = self._by_row(one, jax.random.uniform(key, inputs.rows), inputs)
        return jnp.round(draws) if self.support.discrete else draws
