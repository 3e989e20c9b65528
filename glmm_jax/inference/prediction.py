"""Prediction from a hand-written model, and the parts of it that formulas share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas as pd

from glmm_jax.engine.arguments import check_choice
from glmm_jax.engine.binding import check_arguments
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group
from glmm_jax.engine.marginal import integrate
from glmm_jax.engine.model import Model
from glmm_jax.engine.points import gauss_hermite
from glmm_jax.engine.posterior import posterior
from glmm_jax.engine.program import Traced
from glmm_jax.engine.rules import Importance, Quadrature
from glmm_jax.engine.status import has_value, name_subjects
from glmm_jax.engine.tracing import trace
from glmm_jax.inference.intervals import normal_quantile
from glmm_jax.inference.responses import generator
from glmm_jax.inference.sampler import random_key
from glmm_jax.inference.user_rows import (
    as_key,
    at_rows,
    each_row,
    in_given_order,
    level_codes,
    on_device,
    row_index,
    run_traced,
    subject_of_rows,
    zero_effects,
)
lazy from glmm_jax.inference.result import Fit

EFFECTS = ("conditional", "zero", "marginal")
_STEP = 1e-3  # standard errors
_NODES = {1: 31, 2: 15, 3: 7, 4: 5}  # in each dimension, by the number of effects
_BATCHES, _BATCH = 64, 64  # of draws of the effects


def variance_along(gradients: np.ndarray, fit: Fit) -> np.ndarray:
    """The delta method, for a gradient in θ in each row."""
    return np.maximum(np.einsum("ip,ip->i", gradients @ fit.entries.theta_covariance, gradients), 0)


def predict(
    fit: Fit,
    data: Any = None,
    effects: str = "conditional",
    *,
    mean: Any = None,
    interval: str | None = None,
    level: float = 0.95,
    given: Any = None,
) -> pd.Series | pd.DataFrame:
    """`mean`, a function with the likelihood's arguments, for each row of grouped `data` or of the fit's own.

    Args:
        effects: "conditional" for each subject's modes, "zero", or "marginal" to average over their density.
        interval: "confidence" for a frame of estimate, se, lower and upper.
        given: grouped observations from which to find the subjects' effects, in place of the fit's data.
    """
    check_choice("effects", effects, EFFECTS)
    check_choice("interval", interval, (None, "confidence"))
    z = normal_quantile(level)
    if not callable(mean):
        raise TypeError("A hand-written model needs mean=f(params, b, row): the value to predict for one row.")
    if given is not None and effects != "conditional":
        raise ValueError('given= needs effects="conditional".')
    data, observed = (fit.data if x is None else x for x in (data, given))
    for argument in data, observed:
        check_arguments(fit.model, argument)
    to_params, theta = fit.estimate.parameters.to_params, fit.estimate.theta
    codes = level_codes(data)
    if effects == "conditional":
        codes = jax.tree.map(lambda own, known, codes: _places(own, known)[codes], data.labels, observed.labels, codes)

    def modes_at(at: np.ndarray) -> Any:
        if given is None and at is theta:
            return fit.modes
        return integrate(fit.model, to_params(at), observed, start=fit.modes if given is None else None).mode

    with jax.enable_x64(True):
        if effects == "marginal":
            value = partial(run_traced, trace(lambda theta: _marginal(fit.model, to_params(theta), data, mean), theta))
        else:
            b = zero_effects(fit.model, data) if effects == "zero" else modes_at(theta)
            at_effects = trace(partial(_at_effects, fit, data, mean, codes), theta, b)

            def value(at: np.ndarray) -> np.ndarray:  # type: ignore[misc]
                return run_traced(at_effects, at, b if effects == "zero" or at is theta else modes_at(at))

        estimate = value(theta)
        if interval is None:
            return pd.Series(in_given_order(estimate, data), row_index(data), name="estimate")
        variance = _delta_method(value, theta, fit.entries.theta_covariance)
        if effects == "conditional":
            variance += _mean_square_change(fit, observed, at_effects, estimate)
    error = np.sqrt(variance)
    columns = {"estimate": estimate, "se": error, "lower": estimate - z * error, "upper": estimate + z * error}
    return pd.DataFrame({name: in_given_order(x, data) for name, x in columns.items()}, row_index(data))


def _at_effects(fit: Fit, data: GroupedData, mean: Callable[..., Any], codes: Any, theta: Any, b: Any) -> jax.Array:
    params = on_device(fit.estimate.parameters.to_params(theta))
    values = each_row(fit.model, data, at_rows(b, codes), lambda key, *arguments: mean(params, *arguments))
    if values.ndim != 1:
        raise ValueError(f"mean must give one number for each row, not an array of shape {values.shape[1:]}.")
    return values


def _places(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    places = pd.Index(known).get_indexer(pd.Index(labels))
    if (places < 0).any():
        raise ValueError(
            f"There are no observations of {name_subjects(labels[places < 0])}. Pass some as given=, "
            'or use effects="zero" or "marginal".'
        )
    return places


def _delta_method(value: Callable[[np.ndarray], np.ndarray], theta: np.ndarray, covariance: np.ndarray) -> Any:
    """Central differences along the columns of a square root of the covariance, which reuse compiled code."""
    variances, directions = np.linalg.eigh(covariance)
    total = 0.0
    for direction, sd in zip(directions.T, np.sqrt(np.maximum(variances, 1e-300)), strict=True):
        step = min(_STEP * sd, _STEP * (1 + np.abs(theta) @ np.abs(direction)))
        total += (sd * (value(theta + step * direction) - value(theta - step * direction)) / (2 * step)) ** 2
    return total


def _mean_square_change(fit: Fit, observed: GroupedData, at_effects: Traced, estimate: np.ndarray) -> np.ndarray:
    """From `estimate`, over the normal approximation to the effects: on a grid where they are few, or else by draws."""
    model, theta, rng = fit.model, fit.estimate.theta, generator(0)
    given = posterior(model, fit.params, observed, start=fit.modes if observed is fit.data else None)
    if observed.factors is not None or model.support is not None or (size := model.coordinates.size) not in _NODES:
        draws = (given.sample(as_key(random_key(rng)), _BATCH) for _ in range(_BATCHES))
        return np.asarray(sum(np.asarray(_mean_over_draws(at_effects, theta, b, estimate)) for b in draws)) / _BATCHES
    locations, log_weights = gauss_hermite(_NODES[size])
    places = np.array(list(np.ndindex(size * (_NODES[size],))))
    z, weights = locations[places], np.exp(log_weights - locations**2 / 2)[places].prod(1)
    modes = np.column_stack([np.reshape(x, (len(x), -1)) for x in map(np.asarray, jax.tree.leaves(given.mean))])
    roots = np.linalg.cholesky(np.where(np.isnan(given.covariance), np.eye(size), given.covariance))  # NaN if failed
    to_effects = trace(jax.vmap(model.coordinates.to_effects), modes)
    return np.asarray(
        _mean_over_grid(at_effects, to_effects, theta, modes, roots, z, weights / weights.sum(), estimate)
    )


@jax.jit
def _mean_over_draws(at_effects: Traced, theta: jax.Array, draws: Any, centre: jax.Array) -> jax.Array:
    return jax.lax.map(lambda b: (at_effects(theta, b) - centre) ** 2, draws).mean(0)


@jax.jit
def _mean_over_grid(
    at_effects: Traced, to_effects: Traced, theta: Any, modes: Any, roots: Any, z: Any, weights: Any, centre: Any
) -> jax.Array:
    def add(k: jax.Array, total: jax.Array) -> jax.Array:
        b = to_effects(modes + (roots @ z[k]).astype(modes.dtype))
        return total + weights[k] * (at_effects(theta, b) - centre) ** 2

    return jax.lax.fori_loop(0, len(z), add, jnp.zeros(centre.shape))


def _marginal(model: Model, params: Any, data: GroupedData, mean: Callable[..., Any]) -> jax.Array:
    """E[mean] is the derivative of log ∫ exp(t · mean) p(b) db at t = 0, which the engine gives for every row."""

    def tilted(params: Any, b: Any, row: Any, *rest: Any) -> jax.Array:
        terms = row["t"] * mean(params, b, row["row"], *rest)
        return jnp.where(rest[0], terms, 0).sum() if model.whole_subjects else terms

    def joint_density(params: Any, b: Any) -> Any:
        return sum(densities[name](params, b[name]) for name in densities)

    densities: Any = model.log_density
    several, n_rows = isinstance(densities, dict), len(jax.tree.leaves(data.rows)[0])
    prior = replace(
        model, log_likelihood=tilted, subject_term=None, log_density=joint_density if several else densities
    )
    if several:  # each row takes its own effects of every factor
        data = group(jax.tree.map(np.asarray, data.rows), np.arange(n_rows), dtype=data.dtype)
    nodes = min(int(4096 ** (1 / model.coordinates.size) + 1e-9), 127)
    rule = Quadrature(nodes) if nodes >= 7 else Importance(8192)

    def total(t: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = integrate(prior, params, replace(data, rows={"t": t, "row": data.rows}), rule)
        return found.log_likelihood.sum(), has_value(found.status)

    averages, integrated = jax.grad(total, has_aux=True)(jnp.zeros(n_rows, data.dtype))
    return jnp.where(integrated[subject_of_rows(data)], averages, jnp.nan)
