"""Tweedie's compound Poisson-gamma family: variance = phi mean^power, with 1 < power < 2.

The response is the sum of a Poisson number of gamma amounts. With power = 1 + σ(shape[0]), each amount has gamma shape
α = exp(-shape[0]), and the Poisson rate is λ = mean^(2 - power) / (phi (2 - power)).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc

from ._counts import poisson_log_density
from ._define import define_family
from ._links import Link
from ._records import NON_NEGATIVE, Family, Inputs
from ._sampling import Random, Recipe, above_zero
from ._special import sigmoid_pair, softplus
from ._tweedie_series import log_series, stride_between_terms


def _log_rate(log_mean: Array, row: Inputs) -> Array:
    return sigmoid_pair(row.shape[0])[1] * log_mean - (row.log_dispersion - softplus(row.shape[0]))


def _total_amount(random: Random, rate: Any, alpha: Any, scale: Any) -> Any:
    count = random.poisson(rate)
    total = scale * random.gamma(alpha * random.xp.maximum(count, 1))
    return random.xp.where(count > 0, above_zero(random, total), 0)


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
        saturated = jnp.where(positive, log_series(log_rate, -row.shape[0]) - log_y, 0)
        return saturated - rate * (grown + jnp.exp(-row.shape[0]) * shrunk)

    def compound(row: Inputs) -> tuple[Array, Array, Array]:
        """The Poisson rate, and the shape and scale of one amount."""
        rate, alpha = jnp.exp(_log_rate(link.log_mean(row.eta), row)), jnp.exp(-row.shape[0])
        return rate, alpha, link.inverse(row.eta) / (rate * alpha)

    def cdf(y: Array, row: Inputs) -> Array:
        rate, alpha, scale = compound(row)
        stride, reach = stride_between_terms(rate, alpha), 8 * jnp.sqrt(rate) + 12
        first = jnp.maximum(jnp.floor(rate - reach), 1)

        def add(k: Array, total: Array) -> Array:
            count = first + k * stride
            weight = stride * jnp.exp(poisson_log_density(count, jnp.log(rate)))
            return total + weight * gammainc(count * alpha, y / scale)

        terms = jnp.nanmax((rate + reach - first) / stride, initial=0).astype(int) + 1
        return jax.lax.fori_loop(0, terms, add, jnp.exp(-rate) + jnp.zeros_like(y))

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
        sample=Recipe(compound, _total_amount),
        start_dispersion=lambda y: np.log(y.var() / y.mean() ** 1.5) if y.var() else 0.0,
        precision_power=-1.0,
        log_concave=link.name == "log",
    )
