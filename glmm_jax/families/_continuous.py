"""Families on the real line and on the positive numbers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc, ndtr

from ._counts import HUGE_SIZE
from ._define import define_family
from ._links import PROBIT, Link, log_between
from ._log_gamma import stirling_error
from ._records import POSITIVE, Family, Inputs, Limit
from ._sampling import Random, Recipe, above_zero
from ._special import LOG_2PI, log_normal_cdf, softplus


def _log_spread(values: np.ndarray) -> float:
    return math.log(values.std() or 1.0)


def _standardised(value: Array, location: Array, row: Inputs) -> Array:
    return (value - location) * jnp.exp(-row.log_dispersion)


def _normal_log_density(value: Array, location: Array, row: Inputs) -> Array:
    return -0.5 * _standardised(value, location, row) ** 2 - (row.log_dispersion + 0.5 * LOG_2PI)


def _normal_log_interval(lower: Array, upper: Array, location: Array, row: Inputs) -> Array:
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    lower = _standardised(jnp.where(has_lower, lower, 0), location, row)
    upper = _standardised(jnp.where(has_upper, upper, 0), location, row)
    return log_between(PROBIT, lower, upper, has_lower, has_upper)


def _normal(random: Random, location: Any, sd: Any) -> Any:
    return location + sd * random.normal()


def gaussian(link: Link) -> Family:
    return define_family(
        "gaussian",
        lambda y, row: _normal_log_density(y, link.inverse(row.eta), row),
        link=link,
        dispersion="sigma",
        variance=lambda row: jnp.exp(2 * row.log_dispersion),
        cdf=lambda y, row: ndtr(_standardised(y, link.inverse(row.eta), row)),
        survival=lambda y, row: ndtr(-_standardised(y, link.inverse(row.eta), row)),
        sample=Recipe(lambda row: (link.inverse(row.eta), jnp.exp(row.log_dispersion)), _normal),
        log_interval=lambda lower, upper, row: _normal_log_interval(lower, upper, link.inverse(row.eta), row),
        start_dispersion=_log_spread,
        precision_power=-0.5,
        log_concave=link.name == "identity",
    )


def lognormal(link: Link) -> Family:
    """log(y) is Gaussian with standard deviation sigma; the inverse link gives the median of y."""

    def mean(row: Inputs) -> Array:
        return jnp.exp(link.log_mean(row.eta) + 0.5 * jnp.exp(2 * row.log_dispersion))

    def log_interval(lower: Array, upper: Array, row: Inputs) -> Array:
        return _normal_log_interval(jnp.log(jnp.maximum(lower, 0)), jnp.log(upper), link.log_mean(row.eta), row)

    return define_family(
        "lognormal",
        lambda y, row: _normal_log_density(jnp.log(y), link.log_mean(row.eta), row) - jnp.log(y),
        link=link,
        support=POSITIVE,
        dispersion="sigma",
        mean=mean,
        variance=lambda row: mean(row) ** 2 * jnp.expm1(jnp.exp(2 * row.log_dispersion)),
        cdf=lambda y, row: ndtr(_standardised(jnp.log(y), link.log_mean(row.eta), row)),
        survival=lambda y, row: ndtr(-_standardised(jnp.log(y), link.log_mean(row.eta), row)),
        sample=Recipe(
            lambda row: (link.log_mean(row.eta), jnp.exp(row.log_dispersion)),
            lambda random, location, sd: random.xp.exp(_normal(random, location, sd)),
        ),
        log_interval=log_interval,
        start_dispersion=lambda y: _log_spread(np.log(y)),
        precision_power=-0.5,
        log_concave=link.name == "log",
    )


def _uncensorable(build: Callable[[Link], Family]) -> Callable[[Link], Family]:
    """For families whose distribution function lacks the derivatives that a fit needs."""
    return lambda link: replace(build(link), log_interval=None)


@_uncensorable
def student_t(link: Link) -> Family:
    """(y - mean) / scale has Student's t distribution with df = exp(shape[0])."""

    def log_density(y: Array, row: Inputs) -> Array:
        log_df = row.shape[0]
        half, log_half, step = 0.5 * jnp.exp(log_df), log_df - math.log(2), softplus(-log_df)
        constant = half * step - 0.5 * (1 + LOG_2PI) + stirling_error(log_half + step) - stirling_error(log_half)
        ratio = ((y - link.inverse(row.eta)) * jnp.exp(-row.log_dispersion - 0.5 * log_df)) ** 2
        return (constant - row.log_dispersion) - (half + 0.5) * jnp.log1p(ratio)

    def variance(row: Inputs) -> Array:
        shrink = 1 - 2 * jnp.exp(-row.shape[0])
        return jnp.where(shrink > 0, jnp.exp(2 * row.log_dispersion) / shrink, jnp.inf)

    def cdf(y: Array, row: Inputs) -> Array:
        z, df = _standardised(y, link.inverse(row.eta), row), jnp.minimum(jnp.exp(row.shape[0]), HUGE_SIZE)
        central, outer = 1 - betainc(0.5, df / 2, z * z / (df + z * z)), betainc(df / 2, 0.5, df / (df + z * z))
        tail = 0.5 * jnp.where(jnp.abs(z) < 1, central, outer)
        return jnp.where(z < 0, tail, 1 - tail)

    def draw(random: Random, location: Any, scale: Any, half_df: Any) -> Any:
        return _normal(random, location, scale * random.xp.sqrt(half_df / random.gamma(half_df)))

    def log_robust_spread(y: np.ndarray) -> Any:
        deviations = np.abs(y - np.median(y))
        return np.log(1.35 * np.median(deviations) or deviations.mean() or 1.0)

    return define_family(
        "student_t",
        log_density,
        link=link,
        dispersion="scale",
        shape={"df": (math.log(5), jnp.exp)},
        variance=variance,
        cdf=cdf,
        sample=Recipe(
            lambda row: (link.inverse(row.eta), jnp.exp(row.log_dispersion), jnp.exp(row.shape[0]) / 2), draw
        ),
        start_dispersion=log_robust_spread,
        precision_power=-0.5,
        limit=Limit("shape", 1, "gaussian"),
    )


@_uncensorable
def gamma(link: Link) -> Family:
    """variance = mean² / shape."""

    def log_density(y: Array, row: Inputs) -> Array:
        log_shape, distance = row.log_dispersion, jnp.log(y) - link.log_mean(row.eta)
        constant = 0.5 * (log_shape - LOG_2PI) - stirling_error(log_shape) - jnp.log(y)
        return jnp.exp(log_shape) * (distance - jnp.expm1(distance)) + constant

    def rate(row: Inputs) -> Array:
        return jnp.exp(row.log_dispersion - link.log_mean(row.eta))

    return define_family(
        "gamma",
        log_density,
        link=link,
        support=POSITIVE,
        dispersion="shape",
        variance=lambda row: link.inverse(row.eta) / rate(row),
        cdf=lambda y, row: gammainc(jnp.exp(row.log_dispersion), y * rate(row)),
        survival=lambda y, row: gammaincc(jnp.exp(row.log_dispersion), y * rate(row)),
        sample=Recipe(
            lambda row: (jnp.exp(row.log_dispersion), rate(row)),
            lambda random, shape, rate: above_zero(random, random.gamma(shape) / rate),
        ),
        start_dispersion=lambda y: -2 * _log_spread(y / y.mean()),
        precision_power=1.0,
        log_concave=link.name in ("log", "inverse"),
    )


@_uncensorable
def inverse_gaussian(link: Link) -> Family:
    """variance = phi mean³."""

    def log_density(y: Array, row: Inputs) -> Array:
        excess = y * jnp.exp(-link.log_mean(row.eta)) - 1
        constant = -0.5 * (LOG_2PI + row.log_dispersion + 3 * jnp.log(y))
        return constant - (0.5 * jnp.exp(-row.log_dispersion) / y) * excess**2

    def cdf(y: Array, row: Inputs) -> Array:
        mean, phi = link.inverse(row.eta), jnp.exp(row.log_dispersion)
        root = jax.lax.rsqrt(phi * y)
        return ndtr(root * (y / mean - 1)) + jnp.exp(2 / (phi * mean) + log_normal_cdf(-root * (y / mean + 1)))

    def draw(random: Random, mean: Any, phi: Any) -> Any:
        # Michael, Schucany and Haas: a chi-squared draw fixes y / mean up to its reciprocal.
        half = 0.5 * mean * phi * random.normal() ** 2
        ratio = 1 + half + random.xp.sqrt(half * (half + 2))
        return mean * random.xp.where(random.uniform() * (1 + ratio) < 1, ratio, 1 / ratio)

    return define_family(
        "inverse_gaussian",
        log_density,
        link=link,
        support=POSITIVE,
        dispersion="phi",
        variance=lambda row: jnp.exp(row.log_dispersion + 3 * link.log_mean(row.eta)),
        cdf=cdf,
        sample=Recipe(lambda row: (link.inverse(row.eta), jnp.exp(row.log_dispersion)), draw),
        start_dispersion=lambda y: 2 * _log_spread(y / y.mean()) - np.log(y.mean()),
        precision_power=-1.0,
        log_concave=link.name in ("inverse", "inverse_squared"),
    )
