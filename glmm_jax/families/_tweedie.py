"""Tweedie's compound Poisson-gamma family: variance = phi mean^power, with 1 < power < 2.

The response is the sum of a Poisson number of gamma amounts. With power = 1 + σ(shape[0]), each amount has gamma shape
α = exp(-shape[0]), and the Poisson rate is λ = mean^(2 - power) / (phi (2 - power)).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc, logsumexp

from glmm_jax.engine.fast_math import polynomial

from ._counts import poisson_draw, poisson_log_density
from ._define import define_family
from ._links import Link
from ._records import NON_NEGATIVE, Family, Inputs
from ._special import LOG_2PI, exp_remainder, sigmoid_pair, softplus, stirling_error

_TERMS, _TERMS_BELOW_PEAK = 64, 30


def _log_rate(log_mean: Array, row: Inputs) -> Array:
    return sigmoid_pair(row.shape[0])[1] * log_mean - (row.log_dispersion - softplus(row.shape[0]))


def _stride(rate: Array, alpha: Array) -> Array:
    """The terms form a bell of variance λ / (1 + α), so a sum over every k-th is exact to about 1e-11."""
    return jnp.maximum(jnp.floor(jnp.sqrt(rate / (1 + alpha)) / 1.8), 1)


def _stirling_error_of_count(count: Array) -> Array:
    """From a table below 16 and four terms of the series above, which need no logarithm."""
    inverse = 1 / count
    error = inverse * polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680], inverse**2)
    for n in range(1, 16):
        error = jnp.where(count == n, math.lgamma(n) - (n - 0.5) * math.log(n) + n - 0.5 * LOG_2PI, error)
    return error


def _log_series(log_rate: Array, log_alpha: Array) -> Array:
    """log(y f(y)) where the mean equals y: the sum over the number of amounts, at a cost that does not grow with λ.

    With R(x) = exp(x) - 1 - x, the log of term n is -(1 + α) n R(log(λ / n)) - S(n) - S(n α). Moving log λ by δ adds
    λ R(δ) + (λ - n) δ to n R, so derivatives need no function of each term but the last.
    """
    here, alpha = jax.lax.stop_gradient(log_rate[..., None]), jnp.exp(log_alpha)
    rate, moved = jnp.exp(here), log_rate[..., None] - here
    stride = _stride(rate, jax.lax.stop_gradient(alpha))
    count = jnp.maximum(jnp.round(rate) - _TERMS_BELOW_PEAK * stride, 1) + stride * jnp.arange(_TERMS)
    # log(n / λ), measured from a point near the peak: a difference of logs would lose digits as λ grows.
    anchor, excess = jnp.maximum(rate, 1), count - rate
    distance = jnp.log1p((count - anchor) / anchor) - jnp.minimum(here, 0)
    deviance = count * distance - excess + (rate * exp_remainder(moved) - excess * moved)
    errors = _stirling_error_of_count(count) + stirling_error((distance + here) + log_alpha)
    return logsumexp(-(1 + alpha) * deviance - errors, axis=-1) + jnp.log(stride[..., 0]) + 0.5 * log_alpha - LOG_2PI


def tweedie(link: Link) -> Family:
    def log_density(y: Array, row: Inputs) -> Array:
        above_one, below_two = sigmoid_pair(row.shape[0])
        positive = y > 0
        log_y = jnp.log(jnp.where(positive, y, 1))
        log_rate = _log_rate(log_y, row)
        rate, distance = jnp.exp(log_rate), link.log_mean(row.eta) - log_y
        # The log density at mean = y, less half the scaled deviance; for a zero this reduces to -λ.
        grown = jnp.where(positive, jnp.expm1(below_two * distance), jnp.exp(below_two * distance))
        shrunk = jnp.expm1(jnp.where(positive, -above_one, 0) * distance)
        saturated = jnp.where(positive, _log_series(log_rate, -row.shape[0]) - log_y, 0)
        return saturated - rate * (grown + jnp.exp(-row.shape[0]) * shrunk)

    def compound(row: Inputs) -> tuple[Array, Array, Array]:
        """The Poisson rate, and the shape and scale of one amount."""
        rate, alpha = jnp.exp(_log_rate(link.log_mean(row.eta), row)), jnp.exp(-row.shape[0])
        return rate, alpha, link.inverse(row.eta) / (rate * alpha)

    def cdf(y: Array, row: Inputs) -> Array:
        rate, alpha, scale = compound(row)
        stride, reach = _stride(rate, alpha), 8 * jnp.sqrt(rate) + 12
        first = jnp.maximum(jnp.floor(rate - reach), 1)

        def add(k: Array, total: Array) -> Array:
            count = first + k * stride
            weight = stride * jnp.exp(poisson_log_density(count, jnp.log(rate)))
            return total + weight * gammainc(count * alpha, y / scale)

        terms = jnp.nanmax((rate + reach - first) / stride, initial=0).astype(int) + 1
        return jax.lax.fori_loop(0, terms, add, jnp.exp(-rate) + jnp.zeros_like(y))

    def sample(key: Array, row: Inputs) -> Array:
        rate, alpha, scale = compound(row)
        count_key, amount_key = jax.random.split(key)
        count = poisson_draw(count_key, rate)
        total = scale * jax.random.gamma(amount_key, alpha * jnp.maximum(count, 1))
        return jnp.where(count > 0, jnp.maximum(total, jnp.finfo(total.dtype).tiny), 0)

    def power(shape: Array) -> Array:
        return 1 + jax.nn.sigmoid(shape)

    return define_family(
        "tweedie",
        log_density,
        link=link,
        support=NON_NEGATIVE,
        dispersion="phi",
        shape={"power": (0.0, power)},
        variance=lambda row: jnp.exp(row.log_dispersion + power(row.shape[0]) * link.log_mean(row.eta)),
        cdf=cdf,
        sample=sample,
        start_dispersion=lambda y: np.log(y.var() / y.mean() ** 1.5) if y.var() else 0.0,
        precision_power=-1.0,
        log_concave=link.name == "log",
    )
