"""How far an importance-sampling estimate can be trusted."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.log_weights import kish_size
from glmm_jax.engine.points import REPLICATES, Draws
from glmm_jax.engine.reduction import Sums

_MAX_TAIL = 96
_CANDIDATES = 32


class Diagnostics(NamedTuple):
    standard_error: Any
    ess: Any
    max_weight: Any
    pareto_k: Any


def diagnose(sums: Sums, draws: Draws) -> Diagnostics:
    assert sums.squares is not None and sums.replicates is not None
    count, ess = draws.count, kish_size(sums.total, sums.squares)
    if draws.directions is None:
        variance = jnp.maximum(count / ess - 1, 0) / (count - 1)
    else:
        # Sobol points are not independent, but the scrambles are. The error of log L is the relative error of L.
        sizes = jnp.ceil((count - jnp.arange(REPLICATES, dtype=count.dtype)) / REPLICATES)[:, None]
        variance = ((sums.replicates / sums.total - sizes / count) ** 2).sum(0) * REPLICATES / (REPLICATES - 1)
    shape = None
    if sums.tail is not None:
        assert draws.static_count is not None
        shape = pareto_k(sums.tail.T, draws.static_count)
    return Diagnostics(jnp.sqrt(variance), ess, 1 / sums.total, shape)


def pareto_k(log_weights: jax.Array, count: int) -> jax.Array:
    """The shape of a generalised Pareto fit to the largest weights, by Zhang and Stephens' posterior mean.

    Above 0.5 the weights have no variance; above 0.7 the estimate is unreliable. As in Pareto-smoothed importance
    sampling, it is shrunk towards 0.5 by ten notional weights. Equal weights give -inf, and under 25 draws NaN.
    """
    n = min(count // 5, math.ceil(3 * math.sqrt(count)), _MAX_TAIL)
    if n < 5:
        return jnp.full(len(log_weights), jnp.nan, log_weights.dtype)
    top = jax.lax.top_k(log_weights, n + 1)[0]
    weights = jnp.exp(top - top[:, :1])
    excess = jnp.maximum(weights[:, :n] - weights[:, n:], jnp.finfo(top.dtype).eps ** 2)
    quartile = excess[:, n - int(n / 4 + 0.5), None]
    spacing = (1 - np.sqrt(_CANDIDATES / np.arange(0.5, _CANDIDATES))).astype(top.dtype)
    candidates = 1 / excess[:, :1] + spacing / (3 * quartile)

    def shape(theta: jax.Array) -> jax.Array:
        return jnp.log(1 - theta[..., None] * excess[:, None, :]).mean(-1)

    shapes = shape(candidates)
    profile = n * (jnp.log(-candidates / shapes) - shapes - 1)
    theta = (jax.nn.softmax(jnp.where(jnp.isfinite(profile), profile, -jnp.inf)) * candidates).sum(-1, keepdims=True)
    flat = excess[:, 0] < jnp.finfo(top.dtype).eps ** 0.5
    return jnp.where(flat, -jnp.inf, (n * shape(theta)[:, 0] + 5) / (n + 10))
