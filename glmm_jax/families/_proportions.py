"""Families whose mean is a probability: binomial, beta-binomial and beta."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc

from ._define import define_family
from ._links import Link
from ._log_gamma import log_multichoose, stirling_error
from ._records import SUCCESSES, UNIT_INTERVAL, Family, Inputs, Limit, trials_or_one
from ._sampling import Random, Recipe, above_zero
from ._special import LOG_2PI, log1mexp


def _bernoulli_variance(link: Link, row: Inputs) -> Array:
    log_p, log_q = link.log_pair(row.eta)
    return jnp.exp(log_p + log_q)


def _beta_shapes(link: Link, row: Inputs) -> tuple[Array, Array]:
    log_p, log_q = link.log_pair(row.eta)
    return jnp.exp(log_p + row.log_dispersion), jnp.exp(log_q + row.log_dispersion)


def _successes(random: Random, trials: Any, chance: Any) -> Any:
    if trials is None:  # the general sampler is many times slower
        return (random.uniform() < chance).astype(chance.dtype)
    return random.binomial(trials, chance)


def _beta_successes(random: Random, trials: Any, a: Any, b: Any) -> Any:
    return _successes(random, trials, random.beta(a, b))


def _proportion(random: Random, a: Any, b: Any) -> Any:
    draws = above_zero(random, random.beta(a, b))
    return random.xp.minimum(draws, 1 - np.finfo(draws.dtype).epsneg)


def binomial(link: Link) -> Family:
    def log_density(y: Array, row: Inputs) -> Array:
        if row.trials is None and link.symmetric:
            return link.log_mean((2 * y - 1) * row.eta)
        log_p, log_q = link.log_pair(row.eta)
        failures = trials_or_one(row.trials) - y
        kernel = y * log_p + failures * log_q
        return kernel if row.trials is None else kernel + log_multichoose(jnp.log1p(failures), y)

    return define_family(
        "binomial",
        log_density,
        link=link,
        support=SUCCESSES,
        variance=lambda row: trials_or_one(row.trials) * _bernoulli_variance(link, row),
        survival=lambda y, row: betainc(y + 1, trials_or_one(row.trials) - y, link.inverse(row.eta)),
        sample=Recipe(lambda row: (row.trials, link.inverse(row.eta)), _successes),
        log_nonzero=lambda row: log1mexp(trials_or_one(row.trials) * link.log_pair(row.eta)[1]),
        log_concave=link.name != "cauchit",
    )


def beta_binomial(link: Link) -> Family:
    """The success probability is Beta(mean phi, (1 - mean) phi)."""

    def log_density(y: Array, row: Inputs) -> Array:
        log_p, log_q = link.log_pair(row.eta)
        n, log_phi = jnp.asarray(trials_or_one(row.trials)), row.log_dispersion
        successes, failures = log_multichoose(log_p + log_phi, y), log_multichoose(log_q + log_phi, n - y)
        return successes + failures - log_multichoose(log_phi, n)

    def variance(row: Inputs) -> Array:
        n = trials_or_one(row.trials)
        return n * _bernoulli_variance(link, row) * (1 + (n - 1) / (1 + jnp.exp(row.log_dispersion)))

    def cdf(y: Array, row: Inputs) -> Array:
        n, (a, b) = trials_or_one(row.trials), _beta_shapes(link, row)

        def add(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (total, log_mass), k = state, step.astype(y.dtype)
            log_ratio = jnp.log((n - k) / (k + 1) * ((k + a) / (n - k - 1 + b)))
            return total + jnp.where(k <= y, jnp.exp(log_mass), 0), log_mass + log_ratio

        zero = jnp.zeros(jnp.broadcast_shapes(y.shape, row.rows), y.dtype)
        return jax.lax.fori_loop(0, jnp.nanmax(y, initial=0).astype(int) + 1, add, (zero, log_density(zero, row)))[0]

    return define_family(
        "beta_binomial",
        log_density,
        link=link,
        support=SUCCESSES,
        dispersion="phi",
        variance=variance,
        cdf=cdf,
        sample=Recipe(lambda row: (row.trials, *_beta_shapes(link, row)), _beta_successes),
        start_dispersion=lambda y: 2.0,
        limit=Limit("log_dispersion", 1, "binomial"),
    )


def beta(link: Link) -> Family:
    """Beta(mean phi, (1 - mean) phi)."""

    def log_density(y: Array, row: Inputs) -> Array:
        log_phi = row.log_dispersion
        total = 0.5 * (log_phi - LOG_2PI) + stirling_error(log_phi) - (jnp.log(y) + jnp.log1p(-y))
        for log_mean, log_y in zip(link.log_pair(row.eta), (jnp.log(y), jnp.log1p(-y)), strict=True):
            log_shape = log_mean + log_phi
            total += jnp.exp(log_shape) * (log_y - log_mean) + 0.5 * log_mean - stirling_error(log_shape)
        return total

    return define_family(
        "beta",
        log_density,
        link=link,
        support=UNIT_INTERVAL,
        dispersion="phi",
        variance=lambda row: _bernoulli_variance(link, row) / (1 + jnp.exp(row.log_dispersion)),
        cdf=lambda y, row: betainc(*_beta_shapes(link, row), y),
        sample=Recipe(lambda row: _beta_shapes(link, row), _proportion),
        start_dispersion=lambda y: np.log(y.mean() * (1 - y.mean()) / (y.var() or 1.0)),
    )
