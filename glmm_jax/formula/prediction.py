"""`FormulaFit.predict`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.arguments import check_choice, check_level
from glmm_jax.fitting.progress import track
from glmm_jax.formula.conditioned import Conditioned
from glmm_jax.formula.errors import count_rows, listing
from glmm_jax.formula.model import is_linear
from glmm_jax.formula.new_groups import condition_on
from glmm_jax.formula.rows import Rows, fitted_rows, new_rows
from glmm_jax.formula.rowwise import chunk_size
from glmm_jax.formula.simulation import level_values, response_sampler, weights_of
from glmm_jax.formula.targets import Predictors, Target, Values, predictors
from glmm_jax.inference.intervals import normal_quantile
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.prediction import EFFECTS, variance_along
from glmm_jax.inference.responses import generator
lazy from glmm_jax.formula.result import FormulaFit

_DRAWS = 4096  # behind each row's prediction interval
_ROWS_AT_ONCE = 64


def _kinds_of(fit: FormulaFit, effects: Any) -> dict[str, str]:
    """How each grouping factor's effects are treated."""
    groups = list(fit.design.groups)
    if not isinstance(effects, Mapping):
        check_choice("effects", effects, EFFECTS)
        return dict.fromkeys(groups, effects)
    if set(effects) != set(groups):
        raise ValueError(f"A dict of effects must have a key for each grouping factor, {listing(groups)}, and no more.")
    for name in groups:
        check_choice(f"effects[{name!r}]", effects[name], EFFECTS)
    return dict(effects)


def warn_if_open(undetermined: np.ndarray, index: pd.Index, stacklevel: int) -> None:
    if undetermined.any():
        warnings.warn(
            f"The data do not determine the prediction for {count_rows(int(undetermined.sum()))}, which are NaN: "
            f"{listing(index[undetermined][:6].tolist())}. They need a coefficient that is aliased or has no estimate, "
            "as in a combination of levels that the data lack.",
            FitWarning,
            stacklevel=stacklevel,
        )


def predict(
    fit: FormulaFit,
    frame: Any = None,
    effects: str | Mapping[str, str] = "conditional",
    *,
    scale: str = "response",
    interval: str | None = None,
    level: float = 0.95,
    given: Any = None,
    progress: bool | None = None,
) -> pd.Series | pd.DataFrame:
    """The response's mean for each row of `frame`, or each row used; for a binomial family, the probability.

    Args:
        effects: "conditional" for each group's own modes, which are zero for a new group; "zero"; or "marginal" to
            average over the effects' distribution. A dict gives one of these for each grouping factor.
        scale: "response", "link", "zero_inflation", "dispersion", or "probability" for each ordinal level.
        interval: "confidence" for the quantity itself, or "prediction" for a new observation. The result is then a
            frame of estimate, se, lower and upper.
        given: observed rows, from which their groups' effects are found afresh, as by `effects_for`.

    A row with a missing value gives NaN, and a new level of a fixed factor is an error.
    """
    kinds = _kinds_of(fit, effects)
    check_choice("interval", interval, (None, "confidence", "prediction"))
    check_level(level)
    needs_trials = Target(fit, scale).needs_trials
    if interval == "prediction" and scale != "response":
        raise ValueError('interval="prediction" is for a new observation, so it needs scale="response".')
    held, averaged = ([name for name in kinds if kinds[name] == kind] for kind in ("conditional", "marginal"))
    if given is not None and (frame is None or not held):
        raise ValueError('given= needs a frame to predict, and effects="conditional".')
    known = fit.conditioned if given is None else condition_on(fit, given)
    if frame is None:
        rows = fitted_rows(fit).with_labels_of(held)
    else:
        columns = ("trials", "precision") if interval == "prediction" else ("trials",) * needs_trials
        rows = new_rows(fit, frame, terms=held + averaged, labels=held, columns=columns, levels=known.levels)

    target, modes, parts = Target(fit, scale, chunk_size(len(rows))), known.effects_of(rows), []
    simulated = interval == "prediction" and not _is_normal(fit)
    width = len(fit.linear.theta) * (len(fit.linear.shape) + 1 if scale == "probability" else 1) if interval else 1
    chunks, rng = rows.chunks(width, _ROWS_AT_ONCE if simulated else 2**16), generator(0)
    for chunk in track(chunks, len(rows), "Predicting", progress, size=len):
        at = predictors(fit.linear, chunk, modes, averaged, interval is not None)
        values = target(at)
        columns_found = [values.estimate]
        if interval is not None:
            errors = _Errors(fit, known, chunk, at)
            if interval == "confidence":
                columns_found += errors.confidence(target, values, normal_quantile(level))
            else:
                columns_found += errors.new_observation(level, rng)
        parts.append(np.stack(columns_found, 1))
    found = np.concatenate(parts)
    if rows.sides:
        warn_if_open(np.isnan(found[:, 0, 0]), rows.index[rows.positions], 3)
        found[~np.isfinite(found[:, 0, 0]), 1:] = np.nan
    return _table(fit, rows.spread(found), rows.index, scale)


def _table(fit: FormulaFit, found: np.ndarray, index: pd.Index, scale: str) -> pd.Series | pd.DataFrame:
    names, flat = ["estimate", "se", "lower", "upper"], found.reshape(len(found), -1)
    if scale == "probability":
        levels = fit.outcome.levels
        return pd.DataFrame(flat, index, levels if found.shape[1] == 1 else pd.MultiIndex.from_product([names, levels]))
    return pd.Series(flat[:, 0], index, name=names[0]) if found.shape[1] == 1 else pd.DataFrame(flat, index, names)


def _is_normal(fit: FormulaFit) -> bool:
    return is_linear(fit.family, fit.submodels) and fit.family.name == "gaussian"


class _Errors:
    """The error of a prediction has two parts: that of θ, which also moves the modes, and that of u at fixed θ."""

    def __init__(self, fit: FormulaFit, known: Conditioned, rows: Rows, at: Predictors) -> None:
        self._fit, self._known, self._rows, self._at = fit, known, rows, at

    def _variance(self, gradient: np.ndarray, slopes: dict[str, np.ndarray]) -> np.ndarray:
        through_modes, variance = self._known.uncertainty(self._rows, slopes)
        return variance + variance_along(gradient + through_modes, self._fit)

    def _of_predictor(self, role: str) -> np.ndarray:
        return self._variance(self._at.mean_slopes[role], {role: np.ones(len(self._rows))})

    def confidence(self, target: Target, values: Values, z: float) -> list[np.ndarray]:
        """The standard error and the limits."""
        blank = np.where(values.at_limit, np.nan, 1)
        if values.follows is not None:
            error = blank * np.sqrt(self._of_predictor(values.follows))
            limits = target.limits_through(values.follows, self._at, z * error)
            return [error[:, None] * np.abs(values.slopes[values.follows]), *(blank[:, None] * x for x in limits)]
        variances = [
            self._variance(values.gradient[:, k], {role: x[:, k] for role, x in values.slopes.items()})
            for k in range(values.estimate.shape[1])
        ]
        error = (blank * np.sqrt(variances)).T
        return [error, *target.limits(values.estimate, z * error)]

    def new_observation(self, level: float, rng: np.random.Generator) -> list[np.ndarray]:
        """The standard deviation of a new response, and its quantiles."""
        fit, at, weights = self._fit, self._at, weights_of(self._rows)
        if _is_normal(fit):
            noise = np.exp(2 * at.means["dispersion"]) / weights.get("precision", 1)
            sd = np.sqrt(self._of_predictor("mean") + at.variances.get("mean", 0) + noise)[:, None]
            return [sd, *(at.means["mean"][:, None] + side * normal_quantile(level) * sd for side in (-1, 1))]
        row = {name: x[:, None] for name, x in weights.items()}
        for role, mean in at.means.items():
            # Near its limit a dispersion or a zero inflation has a vast standard error, and normal draws of it would
            # land far from any value that the data allow. So their parameters stay at the estimates, like the shape.
            ones = {role: np.ones(len(mean))}
            variance = self._of_predictor(role) if role == "mean" else self._known.uncertainty(self._rows, ones)[1]
            variance = variance + at.variances.get(role, 0)
            row[role] = mean[:, None] + np.reshape(variance, (-1, 1)) ** 0.5 * rng.normal(size=(len(mean), _DRAWS))
        sample = response_sampler(fit.family, row, fit.linear.shape, chunk_size(512 * len(self._rows)))
        draws = sample(rng, row["mean"].shape) / row.get("trials", 1)
        draws = level_values(fit)[draws.astype(int)] if fit.family.absorbs_intercept else draws
        limits = np.nanquantile(draws, [(1 - level) / 2, (1 + level) / 2], 1, method="inverted_cdf", keepdims=True)
        return [np.nanstd(draws, 1, keepdims=True), *limits]
