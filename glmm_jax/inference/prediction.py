"""Prediction from a hand-written model, and the parts of it that formulas share."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.binding import check_arguments
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group
from glmm_jax.engine.marginal import integrate
from glmm_jax.engine.model import Model
from glmm_jax.engine.posterior import posterior
from glmm_jax.engine.rules import Importance, Quadrature
from glmm_jax.engine.status import has_value, name_subjects
from glmm_jax.inference.intervals import normal_quantile
from glmm_jax.inference.responses import check_choice, generator
from glmm_jax.inference.sampler import as_key, random_key
from glmm_jax.inference.user_rows import (
    at_rows,
    each_row,
    in_given_order,
    level_codes,
    on_device,
    row_index,
    subject_of_rows,
    zero_effects,
)

if TYPE_CHECKING:
    import pandas as pd

    from glmm_jax.inference.fit import Fit

EFFECTS = ("conditional", "zero", "marginal")
_STEP = 1e-3  # standard errors
_BATCHES, _BATCH = 64, 64  # of draws of the effects


def variance_along(gradients: np.ndarray, fit: "Fit") -> np.ndarray:
    """The delta method, for a gradient in θ in each row."""
    return np.maximum(np.einsum("ip,ip->i", gradients @ _covariance(fit), gradients), 0)


def _covariance(fit: "Fit") -> np.ndarray:
    if fit.estimate.covariance is None:
        raise ValueError("This fit has too many parameters for standard errors, so predictions have no intervals.")
    return fit.estimate.covariance


def predict(
    fit: "Fit",
    data: Any = None,
    effects: str = "conditional",
    *,
    mean: Any = None,
    interval: str | None = None,
    level: float = 0.95,
    given: Any = None,
) -> "pd.Series | pd.DataFrame":
    """`mean`, a function with the likelihood's arguments, for each row of grouped `data` or of the fit's own.

    Args:
        effects: "conditional" for each subject's modes, "zero", or "marginal" to average over their density.
        interval: "confidence" for a frame of estimate, se, lower and upper.
        given: grouped observations from which to find the subjects' effects, in place of the fit's data.
    """
    import pandas as pd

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

    def at_effects(theta: Any, b: Any, data: GroupedData, codes: Any) -> jax.Array:
        params = on_device(to_params(theta))
        values = each_row(fit.model, data, at_rows(b, codes), lambda key, *arguments: mean(params, *arguments))
        if values.ndim != 1:
            raise ValueError(f"mean must give one number for each row, not an array of shape {values.shape[1:]}.")
        return values

    with jax.enable_x64(True):
        compiled = jax.jit(lambda theta, b: at_effects(theta, b, data, codes))
        marginal = jax.jit(lambda theta: _marginal(fit.model, to_params(theta), data, mean))
        zero = zero_effects(fit.model, data)

        def value(at: np.ndarray) -> np.ndarray:
            if effects != "conditional":
                return np.asarray(compiled(at, zero) if effects == "zero" else marginal(at))
            known = at is theta and given is None
            start = fit.modes if given is None else None
            modes = fit.modes if known else integrate(fit.model, to_params(at), observed, start=start).mode
            return np.asarray(compiled(at, modes))

        estimate = value(theta)
        if interval is None:
            return pd.Series(in_given_order(estimate, data), row_index(data), name="estimate")
        variance = _delta_method(value, theta, _covariance(fit))
        if effects == "conditional":
            variance += _between_draws(fit, observed, lambda b: compiled(theta, b) - estimate)
    error = np.sqrt(variance)
    columns = {"estimate": estimate, "se": error, "lower": estimate - z * error, "upper": estimate + z * error}
    return pd.DataFrame({name: in_given_order(x, data) for name, x in columns.items()}, row_index(data))


def _places(labels: np.ndarray, known: np.ndarray) -> np.ndarray:
    import pandas as pd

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


def _between_draws(fit: "Fit", observed: GroupedData, change: Callable[[Any], jax.Array]) -> np.ndarray:
    """The mean squared `change` over the normal approximation to the effects."""
    given, rng = posterior(fit.model, fit.params, observed), generator(0)
    squares = jax.jit(lambda draws: jax.lax.map(lambda b: change(b) ** 2, draws).mean(0))
    return np.mean([squares(given.sample(as_key(random_key(rng)), _BATCH)) for _ in range(_BATCHES)], axis=0)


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
