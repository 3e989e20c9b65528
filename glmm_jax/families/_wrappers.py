"""Truncation, zero inflation, hurdles and censoring, each a function from a family to a family."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._define import as_floats, within
from ._records import Family, Inputs
from ._sampling import Random, Recipe, as_recipe
from ._special import log_sigmoid_pair, softplus

# The same arguments give the same family, so code that was compiled for it is found again.
_remembered = lru_cache(maxsize=256)
_HALVINGS = 64


def _refuse_wrapped(family: Family, what: str) -> None:
    if family.takes_zero_logit or family.censored or family.absorbs_intercept:
        raise ValueError(f"{what} cannot be added to the {family.name} family.")


def _upper_quantile(family: Family, tail: Array, inputs: Inputs) -> Array:
    """The least y > 0 with P(Y > y) ≤ tail, by doubling and then bisection."""

    def short(y: Array) -> Array:
        return family.survival(y, inputs) > tail

    def double(state: tuple[Array, Array]) -> tuple[Array, Array]:
        high = jnp.where(state[1], 2 * state[0], state[0])
        return high, short(high)

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        step, low, high = state
        return (step < _HALVINGS) & jnp.any(high - low > family.support.discrete)

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, low, high = state
        middle = jnp.ceil((low + high) / 2) if family.support.discrete else (low + high) / 2
        move_up = short(middle)
        return step + 1, jnp.where(move_up, middle, low), jnp.where(move_up, high, middle)

    first = jnp.ceil(family.mean(inputs)) if family.support.discrete else family.mean(inputs)
    high, _ = jax.lax.while_loop(lambda state: state[1].any(), double, (first, jnp.ones(first.shape, bool)))
    return jax.lax.while_loop(unfinished, halve, (jnp.asarray(0), jnp.zeros_like(high), high))[2]


@_remembered
def truncated(family: Family) -> Family:
    """`family` given that the response is not zero. Eta and the dispersion describe it before truncation."""
    _refuse_wrapped(family, "Truncation")
    base = family.support
    if not base.mass_at_zero:
        raise ValueError(f"The {family.name} family has no zeros to truncate.")
    support = replace(base, expected=f"{base.expected}, but not 0", lower=float(base.discrete), atom=False)

    def nonzero(inputs: Inputs) -> Array:
        return jnp.exp(family.log_nonzero(inputs))

    def log_density(y: Any, inputs: Inputs) -> Array:
        return family.log_density(y, inputs) - family.log_nonzero(inputs) + jnp.where(jnp.asarray(y) > 0, 0, -jnp.inf)

    def mean(inputs: Inputs) -> Array:
        return family.mean(inputs) / nonzero(inputs)

    def variance(inputs: Inputs) -> Array:
        zero = -jnp.expm1(family.log_nonzero(inputs))
        return jnp.maximum(family.variance(inputs) / nonzero(inputs) - zero * mean(inputs) ** 2, 0)

    def survival(y: Any, inputs: Inputs) -> Array:
        y = jnp.asarray(y)
        under = y < 1 if base.discrete else y <= 0
        return jnp.where(under, 1, jnp.minimum(family.survival(y, inputs) / nonzero(inputs), 1))

    def sample(key: Array, inputs: Inputs) -> Array:
        tail = (1 - jax.random.uniform(key, inputs.rows)) * nonzero(inputs)
        return jnp.where(jnp.isnan(tail), jnp.nan, jnp.maximum(_upper_quantile(family, tail, inputs), support.lower))

    return replace(
        family,
        name=f"truncated_{family.name}",
        support=support,
        log_density=within(family.domain, log_density),
        mean=mean,
        variance=variance,
        cdf=lambda y, inputs: 1 - survival(y, inputs),
        survival=survival,
        sample=as_recipe(family.sample).positive or sample,
        log_nonzero=lambda inputs: jnp.zeros(inputs.rows),
        invalid=support.outside,
        ends=support.ends,
        # Truncation keeps an exponential family one, and so concave under its canonical link.
        log_concave=(family.name, family.link.name) in (("poisson", "log"), ("binomial", "logit")),
        limit=family.limit and family.limit._replace(family=f"truncated_{family.limit.family}"),
    )


def _with_zeros(family: Family, name: str) -> Family:
    """A mixture of a point mass at zero and `family`."""
    base, recipe = family.support, as_recipe(family.sample)
    shares_zero = base.mass_at_zero
    stand_in = 1.0 if base.discrete else 0.5
    expected = base.expected.removesuffix(", but not 0")
    if base.lower >= 0 and not shares_zero and expected == base.expected:
        expected = f"0 or {expected}"
    support = replace(base, expected=expected, lower=min(base.lower, 0.0), atom=base.lower == 0 and not base.discrete)

    def logit(inputs: Inputs) -> Array:
        if inputs.zero_logit is None:
            raise ValueError(f"The {name} family needs zero_logit.")
        return as_floats(inputs).zero_logit

    def kept(inputs: Inputs) -> Array:
        return jax.nn.sigmoid(-logit(inputs))

    def log_density(y: Any, inputs: Inputs) -> Array:
        zero, z = jnp.asarray(y) == 0, logit(inputs)
        log_zero, log_kept = log_sigmoid_pair(z)
        if shares_zero:
            value = family.log_density(y, inputs)
            return jnp.where(zero, log_zero + softplus(value - z), log_kept + value)
        return jnp.where(zero, log_zero, log_kept + family.log_density(jnp.where(zero, stand_in, y), inputs))

    def variance(inputs: Inputs) -> Array:
        return kept(inputs) * (family.variance(inputs) + jax.nn.sigmoid(logit(inputs)) * family.mean(inputs) ** 2)

    def cdf(y: Any, inputs: Inputs) -> Array:
        return kept(inputs) * family.cdf(y, inputs) + jax.nn.sigmoid(logit(inputs)) * (jnp.asarray(y) >= 0)

    def survival(y: Any, inputs: Inputs) -> Array:
        return kept(inputs) * family.survival(y, inputs) + jax.nn.sigmoid(logit(inputs)) * (jnp.asarray(y) < 0)

    def draw(random: Random, kept: Any, *rest: Any) -> Any:
        return random.xp.where(random.uniform() < kept, recipe.draw(random, *rest), 0)

    def start(y: Any, trials: Any = None) -> Inputs:
        y = np.asarray(y, float)
        rest = y != 0
        if not rest.any():
            raise ValueError(f"The {name} family needs a response that is not zero in every row.")
        inner = family.start(y[rest], None if trials is None else np.broadcast_to(trials, y.shape)[rest])
        eta = np.full(y.shape, inner.eta.mean())
        eta[rest] = inner.eta
        share = (np.sum(~rest) + 0.5) / (y.size + 1) * (0.5 if shares_zero else 1)
        return inner._replace(eta=eta, zero_logit=float(np.log(share / (1 - share))))

    def ends(y: Any, trials: Any = None) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = family.ends(y, trials)
        free_of_eta = (np.asarray(y) == 0) & (not shares_zero)
        return lower | free_of_eta, upper | free_of_eta

    return replace(
        family,
        name=name,
        support=support,
        log_density=within(family.domain, log_density) if shares_zero else log_density,
        mean=lambda inputs: kept(inputs) * family.mean(inputs),
        variance=variance,
        cdf=cdf,
        survival=survival,
        sample=Recipe(lambda inputs: (kept(inputs), *recipe.parameters(inputs)), draw, needs_key=recipe.needs_key),
        log_nonzero=lambda inputs: family.log_nonzero(inputs) - softplus(logit(inputs)),
        log_interval=None,
        invalid=lambda y, trials=None: (
            (support if base.discrete else base).outside(y, trials) & (base.discrete | (np.asarray(y) != 0))
        ),
        start=start,
        ends=ends,
        log_concave=family.log_concave and not shares_zero,
        takes_zero_logit=True,
    )


@_remembered
def zero_inflated(family: Family) -> Family:
    """Zero with probability σ(zero_logit), and otherwise `family`. Where that has no zeros, this is a hurdle."""
    _refuse_wrapped(family, "Zero inflation")
    return _with_zeros(family, f"zero_inflated_{family.name}") if family.support.mass_at_zero else hurdle(family)


@_remembered
def hurdle(family: Family) -> Family:
    """Zero with probability σ(zero_logit), and otherwise `family` without its zeros."""
    _refuse_wrapped(family, "A hurdle")
    positive = truncated(family) if family.support.mass_at_zero else family
    return _with_zeros(positive, f"hurdle_{family.name.removeprefix('truncated_')}")


@_remembered
def censored(family: Family) -> Family:
    """`family`, with each response given as bounds (lower, upper) on a last axis of length two.

    Equal bounds are an exact value; a lower bound of -inf is left censoring, and an upper bound of inf right censoring.
    The mean, variance, distribution function and sampler stay those of the uncensored response.
    """
    _refuse_wrapped(family, "Censoring")
    log_interval, base = family.log_interval, family.support
    if log_interval is None:
        raise ValueError(
            f"The {family.name} family cannot be censored. That takes gaussian, lognormal, "
            "or a continuous family of your own that is given cdf= or log_interval=."
        )

    def bounds(y: Any) -> tuple[Any, Any]:
        if y.shape[-1:] != (2,):
            raise ValueError(f"A censored response needs (lower, upper) on its last axis, but has shape {y.shape}.")
        return y[..., 0], y[..., 1]

    def log_density(y: Any, inputs: Inputs) -> Array:
        lower, upper = bounds(jnp.asarray(y))
        exact = lower == upper
        # The branch not taken gets bounds at which it is finite.
        point = family.log_density(jnp.where(exact, lower, 0.5), inputs)
        interval = log_interval(jnp.where(exact, -jnp.inf, lower), jnp.where(exact, jnp.inf, upper), inputs)
        return jnp.where(exact, point, interval)

    def invalid(y: Any, trials: Any = None) -> np.ndarray:
        lower, upper = bounds(np.asarray(y, float))
        overlaps = (lower < upper) & (upper > base.lower) & (lower < base.upper)
        return np.where(lower == upper, family.invalid(lower), ~overlaps)

    def ends(y: Any, trials: Any = None) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = bounds(np.asarray(y, float))
        return lower <= base.lower, upper >= base.upper

    def start(y: Any, trials: Any = None) -> Inputs:
        known = ~np.stack(ends(y), axis=-1)
        counts, totals = known.sum(-1), np.where(known, y, 0.0).sum(-1)
        if not counts.any():
            raise ValueError("A censored response needs a finite bound in some row.")
        return family.start(np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / counts.sum()))

    return replace(
        family,
        name=f"censored_{family.name}",
        support=replace(base, expected=f"{base.expected}, or bounds on them with the lower below the upper"),
        log_density=log_density,
        invalid=invalid,
        start=start,
        ends=ends,
        censored=True,
    )
