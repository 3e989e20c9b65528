"""The combinations of log Γ that densities need, written so that no large terms cancel.

Stirling's series is reached from any x ≥ 0 by Γ(z) = (x + 1) ... (x + 7) Γ(x + 1), where z = x + 8. With w = 1 / z,

    log Γ(x + 1) = (x + ½) log z - z + ½ log 2π + S(z) - log (1 - w) (1 - 2 w) ... (1 - 7 w).

Every derivative has a closed form that ends in a division. XLA then computes it once, where it would copy other
arithmetic into each reader and take several times as long to compile and to run.
"""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from glmm_jax.engine.derivatives import moving_positions
from glmm_jax.engine.fast_math import polynomial

from ._special import LOG_2PI, falling

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)  # in 1/z, 1/z³, ...
_SHIFT = 8


@cache
def _in_log(scaled: Callable[..., Array], order: int = 0) -> Callable[..., Array]:
    """A function of (log x, *data), from `scaled(n, log x, *data)` = xⁿ f⁽ⁿ⁾(x), which stays in range for every x."""
    function = jax.custom_jvp(jax.jit(partial(scaled, order)))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, (log_x, *data), changes = function(*primals), primals, []
        if moving_positions(tangents[0]):
            following = _in_log(scaled, order + 1)(*primals)
            changes.append((order * value + following if order else following) * tangents[0])
        if moving_positions(tangents[1:]):  # seldom: as for a number of trials that is estimated
            changes.append(jax.jvp(partial(scaled, order, log_x), data, list(tangents[1:]))[1])
        return value, reduce(add, changes) if changes else jnp.zeros_like(value)

    return function


def _series(order: int, w: Array) -> Array:
    """zⁿ S⁽ⁿ⁾(z), for z = 1 / w ≥ 8."""
    return w * polynomial([c * falling(-2 * k - 1, order) for k, c in enumerate(_STIRLING)], w * w)


def _steps(w: Array) -> Array:
    """(1 - w) (1 - 2 w) ... (1 - 7 w)."""
    ends, square = 1 - _SHIFT * w, w * w
    return (ends + 7 * square) * (ends + 12 * square) * (ends + 15 * square) * (1 - 4 * w)


def _power_sum(order: int, w: Array, terms: int = _SHIFT - 1) -> tuple[Array, Array]:
    """The numerator and denominator of ½ + Σ (1 - j w)⁻ⁿ, for j from 1 to `terms`."""
    below = (1 - w) ** order
    above = 0.5 * below + 1
    for j in range(2, terms + 1):
        factor = (1 - j * w) ** order
        above, below = above * factor + below, below * factor
    return above, below


def _scaled_stirling_error(order: int, log_x: Array) -> Array:
    x = jnp.exp(log_x)
    small = x < _SHIFT
    z = jnp.where(small, x + _SHIFT, x)
    w = 1 / z
    if order == 0:
        return _series(0, w) + jnp.where(small, (x + 0.5) * (jnp.log(z) - log_x) - _SHIFT - jnp.log(_steps(w)), 0)
    ratio, (above, below), factor = x * w, _power_sum(order, w), falling(-1, order - 1)
    leading = jnp.log(z) - log_x if order == 1 else falling(-1, order - 2) * (ratio ** (order - 1) - 1)
    series = _series(order, w) * below
    shifted = ratio**order * (series - factor * above) + (x * leading - 0.5 * factor) * below
    return jnp.where(small, shifted, series) / below


def stirling_error(log_x: Array) -> Array:
    """S(x) = log Γ(x) - (x - ½) log x + x - ½ log 2π, given log x."""
    return _in_log(_scaled_stirling_error)(log_x)


def stirling_error_of_count(count: Array) -> Array:
    """S(n) for a whole number n ≥ 1, from a table and the series, which need no logarithm."""
    error = _series(0, 1 / count)
    for n in range(1, _SHIFT):
        error = jnp.where(count == n, math.lgamma(n) - (n - 0.5) * math.log(n) + n - 0.5 * LOG_2PI, error)
    return error


def log_factorial_excess(y: Array) -> Array:
    """log y! - y log y + y, for y > 0."""
    log_y = jnp.log(y)
    return 0.5 * (LOG_2PI + log_y) + stirling_error(log_y)


def _scaled_rising(order: int, log_x: Array, y: Array) -> Array:
    """Of log Γ(x + y) - log Γ(x) - y log y + y, for y ≥ 1."""
    x = jnp.exp(log_x)
    w, v = 1 / (x + _SHIFT), 1 / (x + (y + _SHIFT))
    if order == 0:
        leading = (x + 0.5) * jnp.log1p(y * w) + y * jnp.log1p((x + _SHIFT) / y)
        return leading + (_series(0, v) - _series(0, w)) + (log_x - jnp.log((x + y) * _steps(v) / _steps(w)))
    r, s, factor = x * w, x * v, falling(-1, order - 1)
    if order == 1:
        leading = x * jnp.log1p(y * w)
    else:  # x (sⁿ⁻¹ - rⁿ⁻¹), with the factor s - r taken out
        leading = -falling(-1, order - 2) * y * sum(r**k * s ** (order - k) for k in range(1, order))
    plain = leading + factor + s**order * _series(order, v) - r**order * _series(order, w)
    (r_above, r_below), (s_above, s_below) = _power_sum(order, w), _power_sum(order, v, _SHIFT)
    below = r_below * s_below
    return (plain * below + factor * (r**order * r_above * s_below - s**order * s_above * r_below)) / below


def log_multichoose(log_size: Array, y: Array) -> Array:
    """log Γ(size + y) - log Γ(size) - log y! for a count y, accurate for any ratio of size to y."""
    positive = jnp.where(y > 0, y, 1)
    return jnp.where(y > 0, _in_log(_scaled_rising)(log_size, positive) - log_factorial_excess(positive), 0)
