"""Poisson and negative binomial counts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc

from ._define import define_family
from ._links import Link
from ._log_gamma import log_factorial_excess, log_multichoose
from ._records import COUNTS, Family, Inputs, Limit
from ._special import log_gumbel_cdf, log_sigmoid_pair, log_softplus, sigmoid_pair

# Past this size betainc loses more digits than the limiting distribution does.
HUGE_SIZE = 1e8


def poisson_log_density(y: Array, log_mean: Array) -> Array:
    """Expanded about mean = y, so that large counts do not cancel."""
    centre = jnp.where(y > 0, y, 1)
    distance = log_mean - jnp.log(centre)
    return y * distance - centre * jnp.expm1(distance) - jnp.where(y > 0, log_factorial_excess(centre), 1)


def poisson_draw(key: Array, mean: Array) -> Array:
    """`jax.random.poisson` works in float32, so large means use the Cornish-Fisher quantile (error about 1/mean)."""
    small_key, large_key = jax.random.split(key)
    large = mean > 1e4
    z = jax.random.normal(large_key, mean.shape, mean.dtype)
    exact = jax.random.poisson(small_key, jnp.where(large, 1, mean))
    return jnp.where(large, jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6), exact)


def poisson(link: Link) -> Family:
    return define_family(
        "poisson",
        lambda y, row: poisson_log_density(y, link.log_mean(row.eta)),
        link=link,
        support=COUNTS,
        variance=lambda row: link.inverse(row.eta),
        cdf=lambda y, row: gammaincc(y + 1, link.inverse(row.eta)),
        survival=lambda y, row: gammainc(y + 1, link.inverse(row.eta)),
        sample=lambda key, row: poisson_draw(key, link.inverse(row.eta)),
        log_nonzero=lambda row: log_gumbel_cdf(link.log_mean(row.eta)),
        log_concave=link.name != "inverse",
    )


def _gamma_poisson(
    name: str, link: Link, logs: Callable[[Inputs], tuple[Array, Array]], dispersion: str, direction: int, concave: bool
) -> Family:
    """A Poisson count whose mean is gamma distributed; `logs` gives that gamma's log shape and log scale."""

    def log_density(y: Array, row: Inputs) -> Array:
        log_size, log_scale = logs(row)
        log_p, log_q = log_sigmoid_pair(log_scale)
        return y * log_p + jnp.exp(log_size) * log_q + log_multichoose(log_size, y)

    def survival(y: Array, row: Inputs) -> Array:
        log_size, log_scale = logs(row)
        size, (p, _) = jnp.exp(log_size), sigmoid_pair(log_scale)
        at_limit = (size > HUGE_SIZE) & (p < 1e-5)
        exact = betainc(y + 1, jnp.where(at_limit, 1, size), p)
        return jnp.where(at_limit, gammainc(y + 1, link.inverse(row.eta)), exact)

    def sample(key: Array, row: Inputs) -> Array:
        log_size, log_scale = logs(row)
        gamma_key, count_key = jax.random.split(key)
        return poisson_draw(count_key, jax.random.gamma(gamma_key, jnp.exp(log_size), row.rows) * jnp.exp(log_scale))

    def log_nonzero(row: Inputs) -> Array:
        log_size, log_scale = logs(row)
        return log_gumbel_cdf(log_size + log_softplus(log_scale))

    return define_family(
        name,
        log_density,
        link=link,
        support=COUNTS,
        dispersion=dispersion,
        variance=lambda row: link.inverse(row.eta) * (1 + jnp.exp(logs(row)[1])),
        survival=survival,
        sample=sample,
        log_nonzero=log_nonzero,
        log_concave=concave,
        limit=Limit("log_dispersion", direction, "poisson"),
    )


def negative_binomial(link: Link) -> Family:
    """variance = mean + mean² / theta."""

    def logs(row: Inputs) -> tuple[Array, Array]:
        return row.log_dispersion, link.log_mean(row.eta) - row.log_dispersion

    return _gamma_poisson("negative_binomial", link, logs, "theta", 1, link.name == "log")


def negative_binomial1(link: Link) -> Family:
    """variance = mean (1 + alpha)."""

    def logs(row: Inputs) -> tuple[Array, Array]:
        return link.log_mean(row.eta) - row.log_dispersion, row.log_dispersion

    return _gamma_poisson("negative_binomial1", link, logs, "alpha", -1, False)
