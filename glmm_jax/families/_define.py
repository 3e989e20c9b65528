"""Completing a family from its log density and whatever else is known in closed form."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ._links import Link, get_link
from ._records import REAL, Family, Inputs, Limit, Support, trials_or_one
from ._sampling import as_recipe
from ._special import log1mexp
from ._tabulated import Tabulated

type RowFunction = Callable[..., Array]


def as_floats(inputs: Inputs) -> Inputs:
    """The inputs as arrays of eta's floating-point type."""
    dtype = jnp.result_type(jnp.asarray(inputs.eta), float)
    return Inputs(*(None if x is None else jnp.asarray(x, dtype) for x in inputs))


def within(domain: tuple[float, float], log_density: RowFunction) -> RowFunction:
    """`log_density`, but -inf with zero derivatives where eta is outside the open range `domain`."""
    lower, upper = domain
    if math.isinf(lower) and math.isinf(upper):
        return log_density
    inside = lower + 0.5 if math.isfinite(lower) else upper - 0.5

    def restricted(*arguments: Any) -> Array:
        *values, inputs = arguments
        outside = (inputs.eta <= lower) | (inputs.eta >= upper)
        value = log_density(*values, inputs._replace(eta=jnp.where(outside, inside, inputs.eta)))
        return jnp.where(outside, -jnp.inf, value)

    return restricted


def _domain(link: Link, support: Support) -> tuple[float, float]:
    if support.up_to_trials or (support.lower, support.upper) == (0, 1):
        return link.probability
    return link.positive if support.lower >= 0 else (-math.inf, math.inf)


def _rough_mean(y: np.ndarray, trials: Any, link: Link, support: Support) -> np.ndarray:
    """The response, moved to where the link is finite."""
    if support.up_to_trials:
        return (y + 0.5) / (np.asarray(trials_or_one(trials), float) + 1)
    if support.discrete:
        return y + 0.5
    if link.name == "identity" and not support.atom:
        return y
    return np.where(y > 0, y, 0.1 * (np.abs(y).mean() or 1.0))


def _everywhere(tail: RowFunction, support: Support, below: float) -> RowFunction:
    """Extend a tail probability, which is `below` under the range, from the support to all numbers."""

    def extended(y: Array, inputs: Inputs) -> Array:
        y = jnp.floor(y) if support.discrete else y
        under = y < support.lower if support.discrete or support.atom else y <= support.lower
        over = y >= (trials_or_one(inputs.trials) if support.up_to_trials else support.upper)
        value = tail(jnp.where(under | over, max(support.lower, 0) + 0.5, y), inputs)
        return jnp.where(under, below, jnp.where(over, 1 - below, jnp.clip(value, 0, 1)))

    return extended


def define_family(
    name: str,
    log_density: RowFunction,
    *,
    link: str | Link = "identity",
    support: Support = REAL,
    dispersion: str | None = None,
    shape: Mapping[str, tuple[float, Callable[[Array], Array]]] | None = None,
    mean: RowFunction | None = None,
    variance: RowFunction | None = None,
    cdf: RowFunction | None = None,
    survival: RowFunction | None = None,
    sample: RowFunction | None = None,
    log_nonzero: RowFunction | None = None,
    log_interval: RowFunction | None = None,
    start_dispersion: Callable[[np.ndarray], float] | None = None,
    precision_power: float | None = None,
    log_concave: bool = False,
    limit: Limit | None = None,
) -> Family:
    """Make a family from `log_density(y, inputs)`. See `Family` for the functions' signatures.

    Args:
        dispersion: the name of exp(inputs.log_dispersion), if the density uses it.
        shape: for each entry of `inputs.shape`, its name, its start and its map to the natural scale.
        mean: defaults to the inverse link, times the trials.
        variance, cdf, sample: default to numerical integration of the density, good to about four digits.
        survival, log_nonzero, log_interval: default to differences of `cdf` and the density, which lose the far tails.
        start_dispersion: a starting log dispersion from the response; defaults to 0.
        precision_power: a precision weight w multiplies exp(log_dispersion) by w to this power.

    Example:
        >>> exponential = define_family(
        ...     "exponential", lambda y, row: -row.eta - y * jnp.exp(-row.eta), link="log", support=POSITIVE
        ... )
    """
    the_link, shapes = get_link(link), dict(shape or {})
    domain = _domain(the_link, support)

    def prepare(inputs: Inputs) -> Inputs:
        inputs = as_floats(inputs)
        if shapes and inputs.shape.shape != (len(shapes),):
            raise ValueError(f"The {name} family needs a shape vector of length {len(shapes)} ({', '.join(shapes)}).")
        if inputs.trials is not None and not support.up_to_trials:
            raise ValueError(f"The {name} family takes no trials.")
        if inputs.precision is None:
            return inputs
        if precision_power is None:
            raise ValueError(f"The {name} family takes no precision weights.")
        weighted = inputs.log_dispersion + precision_power * jnp.log(inputs.precision)
        return inputs._replace(log_dispersion=weighted, precision=None)

    def public(function: RowFunction) -> RowFunction:
        def call(*arguments: Any) -> Array:
            inputs = prepare(arguments[-1])
            value = function(*(jnp.asarray(y, inputs.eta.dtype) for y in arguments[:-1]), inputs)
            return jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), inputs.rows))

        return call

    the_mean = mean or (lambda row: the_link.inverse(row.eta) * trials_or_one(row.trials))
    table = Tabulated(log_density, the_mean, support)
    lower_tail = _everywhere(cdf or ((lambda y, row: 1 - survival(y, row)) if survival else table.cdf), support, 0.0)
    upper_tail = _everywhere(survival, support, 1.0) if survival else lambda y, row: 1 - lower_tail(y, row)

    def nonzero_from_density(row: Inputs) -> Array:
        zero = jnp.zeros_like(row.eta)
        return log1mexp(log_density(zero, row)) if support.mass_at_zero else zero

    def interval_from_cdf(lower: Array, upper: Array, row: Inputs) -> Array:
        return jnp.log(lower_tail(upper, row) - lower_tail(lower, row))

    def describe(log_dispersion: Any, shape: Any = ()) -> dict[str, Array]:
        named = {dispersion: jnp.exp(log_dispersion)} if dispersion else {}
        return named | {key: natural(shape[k]) for k, (key, (_, natural)) in enumerate(shapes.items())}

    def start(y: Any, trials: Any = None) -> Inputs:
        y = np.asarray(y, float)
        eta = the_link.forward(_rough_mean(y, trials, the_link, support))
        log_dispersion = float(start_dispersion(y)) if start_dispersion else 0.0
        return Inputs(eta, log_dispersion, np.array([first for first, _ in shapes.values()], float))

    # The tabulated distribution function is piecewise linear, so it would give a fit the wrong curvature.
    smooth_cdf = (cdf or survival) and not (support.discrete or support.atom)
    interval = log_interval or (interval_from_cdf if smooth_cdf else None)
    return Family(
        name=name,
        link=the_link,
        support=support,
        log_density=public(within(domain, log_density)),
        mean=public(the_mean),
        variance=public(variance or table.variance),
        cdf=public(lower_tail),
        survival=public(upper_tail),
        sample=as_recipe(sample or table.sample).within(domain, prepare),
        log_nonzero=public(log_nonzero or nonzero_from_density),
        log_interval=public(within(domain, interval)) if interval else None,
        describe=describe,
        invalid=support.outside,
        start=start,
        ends=support.ends,
        domain=domain,
        dispersion=dispersion,
        takes_precision=precision_power is not None,
        absorbs_intercept=False,
        log_concave=log_concave,
        limit=limit,
    )
