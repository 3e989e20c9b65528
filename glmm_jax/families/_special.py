"""Functions of one argument whose value and derivatives, to any order, stay accurate in the tails.

Each has a closed-form derivative rule: differentiating the stable expression itself would be slower, and would leak NaN
from the branch that was not taken.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from glmm_jax.engine.fast_math import polynomial

LOG_2PI = math.log(2 * math.pi)
NEAR_ZERO = 0.01

# log(|x| Φ(x) / φ(x)) in 1/x², 1/x⁴, ..., used below x = -15.
_NORMAL_TAIL = (-1, 5 / 2, -37 / 3, 353 / 4, -4081 / 5, 55205 / 6, -854197 / 7, 14876033 / 8)
_NORMAL_TAIL_BELOW = -15.0
# Below this, exp(x) vanishes beside 1 in float64.
_NEGLIGIBLE = -37.0


def falling(power: int, order: int) -> int:
    """The factor that `order` derivatives bring down from x^power."""
    return math.prod(power - k for k in range(order))


@jax.custom_jvp
def sigmoid_pair(x: Array) -> tuple[Array, Array]:
    """σ(x) and 1 - σ(x), each to full relative precision."""
    small = jnp.exp(-jnp.abs(x))
    larger = 1 / (1 + small)
    smaller = small * larger
    return jax.lax.select(x > 0, larger, smaller), jax.lax.select(x > 0, smaller, larger)


@sigmoid_pair.defjvp
def _sigmoid_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    p, q = sigmoid_pair(*primals)
    change = p * q * tangents[0]
    return (p, q), (change, -change)


@jax.custom_jvp
def log_sigmoid_pair(x: Array) -> tuple[Array, Array]:
    """log σ(x) and log(1 - σ(x)), from one exp and one log."""
    small = jnp.exp(-jnp.abs(x))
    # log1p as a cheaper log plus what rounding lost; the maximum keeps XLA from cancelling (1 + small) - 1.
    rounded = jnp.maximum(1 + small, 1)
    shared = jnp.log(rounded) + (small - (rounded - 1))
    return jnp.minimum(x, 0) - shared, -jnp.maximum(x, 0) - shared


@log_sigmoid_pair.defjvp
def _log_sigmoid_pair_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    p, q = sigmoid_pair(*primals)
    return log_sigmoid_pair(*primals), (q * tangents[0], -p * tangents[0])


def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    return -log_sigmoid_pair(x)[1]


def log_softplus(x: Array) -> Array:
    """log(softplus(x)), also where softplus(x) underflows."""
    tiny = x < _NEGLIGIBLE
    return jnp.where(tiny, x, jnp.log(softplus(jnp.where(tiny, 0, x))))


def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x < 0."""
    return jnp.log(-jnp.expm1(x))


def exp_remainder_near_zero(x: Array) -> Array:
    """exp(x) - 1 - x by its series, for |x| below `NEAR_ZERO`."""
    return x * x * polynomial([1 / math.factorial(k) for k in range(2, 8)], x)


@jax.custom_jvp
def exp_remainder(x: Array) -> Array:
    """exp(x) - 1 - x, to full relative precision near zero, as is its slope."""
    return jnp.where(jnp.abs(x) < NEAR_ZERO, exp_remainder_near_zero(x), jnp.expm1(x) - x)


exp_remainder.defjvps(lambda dx, _, x: jnp.expm1(x) * dx)


def _gumbel_rate(x: Array) -> Array:
    return jnp.exp(jnp.clip(x, _NEGLIGIBLE, 7.0))  # exp(-exp(7)) is 0


@jax.custom_jvp
def log_gumbel_cdf(x: Array) -> Array:
    """log(1 - exp(-exp(x))): the log of the inverse cloglog link, and of a Poisson count being positive."""
    return jnp.where(x < _NEGLIGIBLE, x, log1mexp(-_gumbel_rate(x)))


@jax.custom_jvp
def _gumbel_slope(x: Array) -> Array:
    rate = _gumbel_rate(x)
    return -rate * jnp.exp(-rate) / jnp.expm1(-rate)


log_gumbel_cdf.defjvps(lambda dx, _, x: _gumbel_slope(x) * dx)
_gumbel_slope.defjvps(lambda dx, slope, x: slope * (1 - jnp.exp(jnp.minimum(x, 7.0)) - slope) * dx)


@cache
def _log_normal_cdf_derivative(order: int) -> Callable[[Array], Array]:
    @jax.custom_jvp
    @jax.jit
    def derivative(x: Array) -> Array:
        far = x < _NORMAL_TAIL_BELOW
        beyond = 0.5 * jax.lax.erfc(jnp.abs(x) * math.sqrt(0.5))
        cdf = jnp.where(x < 0, beyond, 1 - beyond)
        inverse = 1 / x
        terms = [c * falling(-2 * k, order) for k, c in enumerate(_NORMAL_TAIL, 1)]
        series = polynomial(terms, inverse**2) * inverse ** (order + 2)
        if order == 0:
            rest = jnp.where(far, series - 0.5 * (x * x + LOG_2PI), jnp.where(x < 0, 0, (1 - cdf) - beyond))
            return jnp.log(jnp.where(far, -inverse, cdf)) + rest
        # r = φ / Φ obeys r' = -x r - r², and Leibniz's rule gives the rest.
        r = [jnp.exp(-0.5 * (x * x + LOG_2PI)) / cdf]
        for n in range(order - 1):
            square = sum(math.comb(n, k) * r[k] * r[n - k] for k in range(n + 1))
            r.append(-x * r[n] - square - (n * r[n - 1] if n else 0))
        parabola = x if order == 1 else float(order == 2)
        return jnp.where(far, series - parabola - falling(-1, order - 1) * inverse**order, r[-1])

    derivative.defjvps(lambda dx, _, x: _log_normal_cdf_derivative(order + 1)(x) * dx)
    return derivative


def log_normal_cdf(x: Array) -> Array:
    """log Φ(x). The third derivative of `jax.scipy.special.log_ndtr` is several percent wrong below -20."""
    return _log_normal_cdf_derivative(0)(x)
