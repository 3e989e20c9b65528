"""Functions of one argument whose value and derivatives, to any order, stay accurate in the tails.

Each has a closed-form derivative rule: differentiating the stable expression itself would be slower, and would leak NaN
from the branch that was not taken.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

LOG_2PI = math.log(2 * math.pi)

# Stirling's series in 1/x, 1/x³, ..., used from x = 8.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_STIRLING_FROM = 8
# log(|x| Φ(x) / φ(x)) in 1/x², 1/x⁴, ..., used below x = -15.
_NORMAL_TAIL = (-1, 5 / 2, -37 / 3, 353 / 4, -4081 / 5, 55205 / 6, -854197 / 7, 14876033 / 8)
_NORMAL_TAIL_BELOW = -15.0
# Below this, exp(x) vanishes beside 1 in float64.
_NEGLIGIBLE = -37.0


def _polynomial(coefficients: Sequence[float], x: Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _falling(power: int, order: int) -> int:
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


@jax.custom_jvp
def exp_remainder(x: Array) -> Array:
    """exp(x) - 1 - x, to full relative precision near zero, as is its slope."""
    series = x * x * _polynomial([1 / math.factorial(k) for k in range(2, 8)], x)
    return jnp.where(jnp.abs(x) < 0.01, series, jnp.expm1(x) - x)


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
        terms = [c * _falling(-2 * k, order) for k, c in enumerate(_NORMAL_TAIL, 1)]
        series = _polynomial(terms, inverse**2) * inverse ** (order + 2)
        if order == 0:
            rest = jnp.where(far, series - 0.5 * (x * x + LOG_2PI), jnp.where(x < 0, 0, (1 - cdf) - beyond))
            return jnp.log(jnp.where(far, -inverse, cdf)) + rest
        # r = φ / Φ obeys r' = -x r - r², and Leibniz's rule gives the rest.
        r = [jnp.exp(-0.5 * (x * x + LOG_2PI)) / cdf]
        for n in range(order - 1):
            square = sum(math.comb(n, k) * r[k] * r[n - k] for k in range(n + 1))
            r.append(-x * r[n] - square - (n * r[n - 1] if n else 0))
        parabola = x if order == 1 else float(order == 2)
        return jnp.where(far, series - parabola - _falling(-1, order - 1) * inverse**order, r[-1])

    derivative.defjvps(lambda dx, _, x: _log_normal_cdf_derivative(order + 1)(x) * dx)
    return derivative


def log_normal_cdf(x: Array) -> Array:
    """log Φ(x). The third derivative of `jax.scipy.special.log_ndtr` is several percent wrong below -20."""
    return _log_normal_cdf_derivative(0)(x)


@cache
def _scaled_stirling_derivative(order: int) -> Callable[[Array], Array]:
    """xⁿ S⁽ⁿ⁾(x) as a function of log x, which stays in range for every x."""

    @jax.custom_jvp
    @jax.jit
    def derivative(log_x: Array) -> Array:
        # Small x moves up to z = x + 8 by Γ(z) = x (x + 1) ... (x + 7) Γ(x).
        x = jnp.exp(log_x)
        small = x < _STIRLING_FROM
        z = jnp.where(small, x + _STIRLING_FROM, x)
        inverse = 1 / z
        terms = [c * _falling(-2 * k - 1, order) for k, c in enumerate(_STIRLING)]
        series = _polynomial(terms, inverse**2) * inverse
        steps = [x + k for k in range(1, _STIRLING_FROM)]
        if order == 0:
            shift = (z - 0.5) * jnp.log(z) - (x + 0.5) * log_x - _STIRLING_FROM - jnp.log(math.prod(steps))
            return series + jnp.where(small, shift, 0)
        ratio = x * inverse
        logs = _falling(-1, order - 1) * (0.5 * ratio**order + 0.5 + sum((x / step) ** order for step in steps))
        leading = jnp.log(z) - log_x if order == 1 else _falling(-1, order - 2) * (ratio ** (order - 1) - 1)
        return jnp.where(small, series * ratio**order + x * leading - logs, series)

    derivative.defjvps(lambda dx, value, x: (order * value + _scaled_stirling_derivative(order + 1)(x)) * dx)
    return derivative


def stirling_error(log_x: Array) -> Array:
    """S(x) = log Γ(x) - (x - ½) log x + x - ½ log 2π, given log x.

    Densities written with S in place of log Γ have no large terms that cancel.
    """
    return _scaled_stirling_derivative(0)(log_x)


def log_factorial_excess(y: Array) -> Array:
    """log y! - y log y + y, for y > 0."""
    log_y = jnp.log(y)
    return 0.5 * (LOG_2PI + log_y) + stirling_error(log_y)


def log_multichoose(log_size: Array, y: Array) -> Array:
    """log Γ(size + y) - log Γ(size) - log y!, accurate for any ratio of size to y."""
    positive = jnp.where(y > 0, y, 1)
    log_share, log_rest = log_sigmoid_pair(jnp.log(positive) - log_size)
    errors = stirling_error(log_size - log_rest) - stirling_error(log_size)
    value = (0.5 - jnp.exp(log_size)) * log_rest - positive * log_share + errors - log_factorial_excess(positive)
    return jnp.where(y > 0, value, 0)
