"""Poisson and negative binomial counts."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc

from ._define import define_family
from ._links import Link
from ._log_gamma import log_factorial_excess, log_multichoose
from ._records import COUNTS, Family, Inputs, Limit
from ._sampling import Random, Recipe
from ._special import log_gumbel_cdf, log_sigmoid_pair, log_softplus, sigmoid_pair

# Past this size betainc loses more digits than the limiting distribution does.
HUGE_SIZE = 1e8


def poisson_log_density(y: Array, log_mean: Array) -> Array:
    """Expanded about mean = y, so that large counts do not cancel."""
    centre = jnp.where(y > 0, y, 1)
    distance = log_mean - jnp.log(centre)
    return y * distance - centre * jnp.expm1(distance) - jnp.where(y > 0, log_factorial_excess(centre), 1)


def _positive_poisson(random: Random, mean: Any, nonzero: Any) -> Any:
    """The first event of a Poisson process, given that it comes before time `mean`, and those that follow it."""
    first = -random.xp.log1p(-random.uniform() * nonzero)
    return 1 + random.poisson(random.xp.maximum(mean - first, 0))


def _positive_gamma_poisson(random: Random, size: Any, scale: Any, nonzero: Any) -> Any:
    """Likewise. No event comes before time t with probability (1 + t)^-size, and one at t updates the gamma rate."""
    first = random.xp.expm1(-random.xp.log1p(-random.uniform() * nonzero) / size)
    return 1 + random.poisson(random.gamma(size + 1) * random.xp.maximum(scale - first, 0) / (1 + first))


def poisson(link: Link) -> Family:
    def log_nonzero(row: Inputs) -> Array:
        return log_gumbel_cdf(link.log_mean(row.eta))

    positive = Recipe(lambda row: (link.inverse(row.eta), jnp.exp(log_nonzero(row))), _positive_poisson)
    return define_family(
        "poisson",
        lambda y, row: poisson_log_density(y, link.log_mean(row.eta)),
        link=link,
        support=COUNTS,
        variance=lambda row: link.inverse(row.eta),
        cdf=lambda y, row: gammaincc(y + 1, link.inverse(row.eta)),
        survival=lambda y, row: gammainc(y + 1, link.inverse(row.eta)),
        sample=Recipe(lambda row: (link.inverse(row.eta),), lambda random, mean: random.poisson(mean), positive),
        log_nonzero=log_nonzero,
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

    def log_nonzero(row: Inputs) -> Array:
        log_size, log_scale = logs(row)
        return log_gumbel_cdf(log_size + log_softplus(log_scale))

    def size_and_scale(row: Inputs) -> tuple[Array, ...]:
        return tuple(map(jnp.exp, logs(row)))

    positive = Recipe(lambda row: (*size_and_scale(row), jnp.exp(log_nonzero(row))), _positive_gamma_poisson)
    return define_family(
        name,
        log_density,
        link=link,
        support=COUNTS,
        dispersion=dispersion,
        variance=lambda row: link.inverse(row.eta) * (1 + jnp.exp(logs(row)[1])),
        survival=survival,
        sample=Recipe(size_and_scale, lambda random, size, scale: random.poisson(random.gamma(size) * scale), positive),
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
