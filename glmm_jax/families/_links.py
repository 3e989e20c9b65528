"""Links between a mean and its linear predictor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from ._names import look_up
from ._special import log1mexp, log_gumbel_cdf, log_normal_cdf, log_sigmoid_pair, sigmoid_pair


@dataclass(frozen=True)
class Link:
    """A link function.

    Attributes:
        forward: mean to eta, in NumPy, for starting values.
        inverse: eta to mean.
        log_mean: eta to log(mean).
        log_pair: eta to log(mean) and log(1 - mean), where the mean is a probability.
        symmetric: whether inverse(-eta) = 1 - inverse(eta).
        positive: the open range of eta that gives a positive mean.
        probability: the open range of eta that gives a mean between 0 and 1.
    """

    name: str
    forward: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    inverse: Callable[[Array], Array] = field(repr=False)
    log_mean: Callable[[Array], Array] = field(repr=False)
    log_pair: Callable[[Array], tuple[Array, Array]] = field(repr=False)
    symmetric: bool = field(default=False, repr=False)
    positive: tuple[float, float] = field(default=(-math.inf, math.inf), repr=False)
    probability: tuple[float, float] = field(default=(-math.inf, math.inf), repr=False)


def _power(name: str, power: float, inverse: Callable[[Array], Array]) -> Link:
    """eta = mean^power."""
    return Link(
        name,
        lambda mean: mean**power,
        inverse,
        lambda eta: jnp.log(eta) / power,
        lambda eta: (jnp.log(eta) / power, jnp.log1p(-inverse(eta))),
        positive=(0.0, math.inf),
        probability=(0.0, 1.0) if power > 0 else (1.0, math.inf),
    )


def _symmetric(name: str, forward: Callable[..., Any], log_cdf: Callable[[Array], Array]) -> Link:
    return Link(name, forward, lambda x: jnp.exp(log_cdf(x)), log_cdf, lambda x: (log_cdf(x), log_cdf(-x)), True)


def _normal_quantile(mean: np.ndarray) -> np.ndarray:
    return scipy.special.ndtri(mean)


def _cloglog_pair(eta: Array) -> tuple[Array, Array]:
    largest = math.log(jnp.finfo(jnp.result_type(eta)).max) - 20  # no failures times an overflow would be NaN
    return log_gumbel_cdf(eta), -jnp.exp(jnp.minimum(eta, largest))


LOG = Link("log", np.log, jnp.exp, lambda eta: eta, lambda eta: (eta, log1mexp(eta)), probability=(-math.inf, 0.0))
LOGIT = Link(
    "logit",
    lambda mean: np.log(mean) - np.log1p(-mean),
    lambda eta: sigmoid_pair(eta)[0],
    lambda eta: log_sigmoid_pair(eta)[0],
    log_sigmoid_pair,
    symmetric=True,
)
PROBIT = _symmetric("probit", _normal_quantile, log_normal_cdf)
LINKS = {
    link.name: link
    for link in (
        _power("identity", 1, lambda eta: eta),
        LOG,
        _power("inverse", -1, jnp.reciprocal),
        _power("sqrt", 0.5, jnp.square),
        _power("inverse_squared", -2, jax.lax.rsqrt),
        LOGIT,
        PROBIT,
        Link(
            "cloglog",
            lambda mean: np.log(-np.log1p(-mean)),
            lambda eta: -jnp.expm1(-jnp.exp(eta)),
            log_gumbel_cdf,
            _cloglog_pair,
        ),
        _symmetric(
            "cauchit", lambda mean: np.tan(np.pi * (mean - 0.5)), lambda eta: jnp.log(jnp.arctan2(1, -eta) / math.pi)
        ),
    )
}


def get_link(link: str | Link) -> Link:
    """The link with this name, in any letter case."""
    return link if isinstance(link, Link) else look_up("link", link, LINKS, {"1/mu^2": "inverse_squared"})


def log_between(link: Link, lower: Array, upper: Array, has_lower: Array, has_upper: Array) -> Array:
    """log(F(upper) - F(lower)) for the inverse link F, from the tail in which it does not cancel.

    An absent bound counts as infinite; the value passed for it must be finite.
    """
    both = has_lower & has_upper
    if link is LOGIT:  # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b))
        ends = jnp.where(has_upper, link.log_mean(upper), 0) + jnp.where(has_lower, link.log_mean(-lower), 0)
        return ends + jnp.where(both, log1mexp(jnp.where(both, lower - upper, -1)), 0)
    from_above = has_lower & (~has_upper | (lower > 0))
    if link.symmetric:
        larger = link.log_mean(jnp.where(from_above, -lower, upper))
        smaller = link.log_mean(jnp.where(from_above, -upper, lower))
    else:
        (below_lower, above_lower), (below_upper, above_upper) = link.log_pair(lower), link.log_pair(upper)
        larger = jnp.where(from_above, above_lower, below_upper)
        smaller = jnp.where(from_above, above_upper, below_lower)
    share = jnp.where(both, log1mexp(jnp.where(both, smaller - larger, -1)), 0)
    return jnp.where(has_lower | has_upper, larger + share, 0)
