"""What a rule gives the reduction: points z and log weights a, each made from its number when it is needed."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine import sobol
from glmm_jax.engine.tiling import Tile, materialise

MAX_NODES = 1023
REPLICATES = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grid:
    """The product of one rule in each dimension. Tables have one length, so any number of nodes fits one program."""

    nodes: Any
    count: Any
    locations: Any
    log_weights: Any
    size: int = field(metadata={"static": True})
    static_count: int | None = field(metadata={"static": True})
    inner: Points | None = None  # for the next level down of nested factors
    absolute = False

    def point(self, k: jax.Array, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """z as `(size, 1)`, and a."""
        digits = jax.lax.rem(jax.lax.div(k, self.nodes ** np.arange(self.size, dtype=np.int32)), self.nodes)
        return jnp.asarray(self.locations)[digits, None], jnp.asarray(self.log_weights)[digits].sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws:
    """Random points, different for every subject. Point k belongs to replicate k mod 8."""

    count: Any
    key: Any
    directions: Any  # Sobol's direction numbers; None for independent points
    sampler: Any
    uniforms: int = field(metadata={"static": True})
    absolute: bool = field(metadata={"static": True})  # points are effects, not steps from the mode
    static_count: int | None = field(metadata={"static": True})
    inner: Points | None = None

    def point(self, k: jax.Array, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """z as `(size, lanes)`, and a = -log g(z) - log M."""
        k = k.astype(jnp.uint32)
        streams = sobol.streams(self.key, tile.seeds, self.uniforms)
        if self.directions is None:
            bits = sobol.independent(streams, k)
        else:
            bits = sobol.scrambled(self.directions, streams, k % REPLICATES, k // REPLICATES)
        z, log_density = self.sampler(materialise(tile, sobol.to_unit_interval(bits, self.count.dtype)))
        return z, -log_density - jnp.log(self.count)


type Points = Grid | Draws


def any_count(points: Points) -> Points:
    """The same points, for a program that serves any number of them."""
    return replace(points, static_count=None, inner=points.inner and any_count(points.inner))


@lru_cache(maxsize=64)
def gauss_hermite(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Locations and log weights for ∫ f(z) dz, exact when f is a normal density times a polynomial of degree 2n - 1."""
    z = np.linalg.eigvalsh(np.diag(np.sqrt(np.arange(1.0, nodes)), -1))
    z = (z - z[::-1]) / 2
    # The weight is 1 / Σ p_k(z)² over orthonormal polynomials; rescale as they grow, for they overflow.
    previous, current, log_total = np.zeros(nodes), np.ones(nodes), np.zeros(nodes)
    for k in range(1, nodes):
        previous, current = current, (z * current - math.sqrt(k - 1) * previous) / math.sqrt(k)
        growth = 1 + current**2
        previous, current, log_total = previous / growth**0.5, current / growth**0.5, log_total + np.log(growth)
    return z, 0.5 * (z**2 + math.log(2 * math.pi)) - log_total


def sinh_trapezoid(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule in z = sinh(s), which reaches far into heavy tails with few points.

    The range balances the truncation of a z⁻⁴ tail, exp(-3 s), against the error of the spacing, exp(-5 / step).
    """
    end = min(0.9 * math.sqrt(nodes - 1), 12.0)
    s, step = np.linspace(-end, end, nodes, retstep=True)
    return np.sinh(s), np.log(step * np.cosh(s))
