"""Estimated marginal means: predictions averaged over a grid of the other predictors, and their differences."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy

from glmm_jax.engine.arguments import check_choice, check_level
from glmm_jax.fitting.progress import track
from glmm_jax.formula.grids import Grid, as_names
from glmm_jax.formula.prediction import warn_if_open
from glmm_jax.formula.rows import new_rows
from glmm_jax.formula.targets import Predictors, Target, predictors
from glmm_jax.inference import studentized_range
from glmm_jax.inference.prediction import variance_along
lazy from glmm_jax.formula.result import FormulaFit

MAX_PAIRS = 20_000


@dataclass(frozen=True)
class Averaging:
    """The options that `marginal_means` and `pairwise` share."""

    at: Mapping[str, Any] | None
    effects: str
    weights: str
    average: str
    progress: bool | None


class _Means:
    """One estimate for each cell of the grid, with its gradient in θ."""

    def __init__(self, fit: FormulaFit, variables: Any, scale: str, options: Averaging) -> None:
        check_choice("effects", options.effects, ("zero", "marginal"))
        check_choice("average", options.average, ("link", "response"))
        self.target, self._fit = Target(fit, scale), fit
        groups = list(fit.design.groups) if options.effects == "marginal" else []
        self.grid = grid = Grid(fit, variables, options.at, options.weights, groups)
        on_link, width = options.average == "link", len(fit.linear.theta) * (len(fit.linear.shape) + 1)
        sums: list[Any] = []
        for n_cells, frame in track(grid.frames(), len(grid.index), "Averaging", options.progress, lambda x: x[0]):
            rows, total = new_rows(fit, frame, terms=groups, labels=()), None
            if fit.outcome.trials is not None:
                rows = replace(rows, columns={"trials": np.full(len(rows), np.rint(fit.outcome.trials.mean()))})
            for chunk in rows.chunks(width, 2**16):
                cell, other = np.divmod(chunk.positions, len(grid.weights))
                places = cell, np.arange(len(chunk))
                shares = scipy.sparse.csr_array((grid.weights[other], places), (n_cells, len(chunk)))
                at = predictors(fit.linear, chunk, {}, groups, True)
                values = None if on_link else self.target(at)
                parts = vars(at) if values is None else (values.estimate, values.gradient, 1.0 - values.at_limit)
                parts = jax.tree.map(lambda x, w=shares: (w @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:]), parts)
                with np.errstate(invalid="ignore"):  # infinities of both signs leave a mean open
                    total = parts if total is None else jax.tree.map(np.add, total, parts)
            sums.append(total)
        joined = jax.tree.map(lambda *x: np.concatenate(x), *sums)
        self.at, self.follows = Predictors(**joined) if on_link else None, None
        if self.at is None:
            self.estimate, gradient, at_limit = joined[0], joined[1], joined[2] == 0
        else:
            values = self.target(self.at)
            self.estimate, gradient, at_limit = values.estimate, values.gradient, values.at_limit
            self.follows = values.follows
        warn_if_open(np.isnan(self.estimate[:, 0]), grid.index, 4)
        self.gradient = np.where((at_limit | np.isnan(self.estimate[:, 0]))[:, None, None], np.nan, gradient)

    def errors(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standard errors and degrees of freedom: Satterthwaite's, for a linear function of a linear model's β."""
        fit, linear = self._fit, self._fit.linear
        linear_scale = self.target.scale == "link" or (self.target.scale, fit.family.name) == ("response", "gaussian")
        if not linear_scale or fit.satterthwaite is None:
            return np.sqrt(variance_along(gradient, fit)), np.full(len(gradient), np.inf)
        submodel, known = linear.submodels["mean"], np.isfinite(gradient).all(1) & gradient.any(1)
        weights = np.linalg.solve(submodel.unit * submodel.basis.transform.T, gradient[:, linear.places["mean"]].T).T
        df = np.full(len(gradient), np.inf)
        df[known] = fit.satterthwaite.df(weights[known])
        return np.sqrt(((weights @ fit.satterthwaite.covariance) * weights).sum(1)), df


def marginal_means(
    fit: FormulaFit,
    variables: str | list[str],
    *,
    at: Mapping[str, Any] | None = None,
    effects: str = "zero",
    scale: str = "response",
    weights: str = "equal",
    average: str = "link",
    level: float = 0.95,
    progress: bool | None = None,
) -> pd.DataFrame:
    """A mean for each combination of the columns `variables`: estimate, se, df, lower and upper.

    The defaults are those of R's `emmeans(type = "response")`.

    Args:
        at: the values to use for some columns. Other factors take all their levels, and other numbers their mean.
        effects: "zero" for a typical group, or "marginal" for the average over groups.
        scale: as in `predict`.
        weights: over the other factors' levels, "equal", or "proportional" to their counts; or "rows" to keep all
            other columns as they are in the data.
        average: whether to average on the "link" scale and then transform, or to average the "response".
    """
    check_level(level)
    means = _Means(fit, variables, scale, Averaging(at, effects, weights, average, progress))
    estimate, index = means.estimate.ravel(), means.grid.index
    error, df = means.errors(means.gradient.reshape(len(estimate), -1))
    quantile = scipy.special.stdtrit(df, (1 + level) / 2)
    if means.follows is None or means.at is None or np.isfinite(df).any():
        lower, upper = means.target.limits(estimate, quantile * error)
    else:
        spread = np.sqrt(variance_along(means.at.mean_slopes[means.follows], fit))
        limits = means.target.limits_through(means.follows, means.at, quantile * spread)
        lower, upper = (np.where(np.isnan(error), np.nan, x[:, 0]) for x in limits)
    if scale == "probability":
        levels = pd.DataFrame({fit.design.response.name: fit.outcome.levels})
        index = pd.MultiIndex.from_frame(index.to_frame(index=False).merge(levels, how="cross"))
    return pd.DataFrame({"estimate": estimate, "se": error, "df": df, "lower": lower, "upper": upper}, index)


def pairwise(
    fit: FormulaFit,
    variable: str | list[str],
    by: str | list[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    effects: str = "zero",
    scale: str = "link",
    weights: str = "equal",
    average: str = "link",
    adjust: str = "tukey",
    level: float = 0.95,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Each difference between the marginal means of `variable`, within each level of `by`, with a test.

    Args:
        scale: "link" or "response" for differences; "ratio" for the exponential of those on the link scale.
        adjust: "tukey", "bonferroni" or "none", for the p-values and limits within each level of `by`.

    The other arguments are those of `marginal_means`.
    """
    options = Averaging(at, effects, weights, average, progress)
    check_level(level)
    check_choice("scale", scale, ("link", "response", "ratio"))
    check_choice("adjust", adjust, ("tukey", "bonferroni", "none"))
    if scale == "ratio" and fit.family.link.name not in ("log", "logit", "cloglog"):
        raise ValueError(f'scale="ratio" needs a log, logit or cloglog link, not {fit.family.link.name}.')
    compared, strata = as_names(variable), as_names(by)
    means = _Means(fit, strata + compared, "link" if scale == "ratio" else scale, options)
    cells = means.grid.index.to_frame(index=False)
    k = len(cells[compared].drop_duplicates()) if compared else 1
    if k < 2 or (n_pairs := k * (k - 1) // 2) * (len(cells) // k) > MAX_PAIRS:
        raise ValueError(
            f"Pairwise contrasts need two means or more, and {MAX_PAIRS:,} pairs at most; there are {k:,}."
        )
    pairs = np.array(list(itertools.combinations(range(k), 2)))
    first, second = (np.arange(0, len(cells), k)[:, None, None] + pairs).reshape(-1, 2).T
    with np.errstate(invalid="ignore", divide="ignore"):
        estimate = means.estimate[first, 0] - means.estimate[second, 0]
        error, df = means.errors(means.gradient[first, 0] - means.gradient[second, 0])
        statistic = estimate / error
    p_value, quantile = _adjusted(
        np.abs(statistic), df, k if adjust == "tukey" else 2, n_pairs if adjust == "bonferroni" else 1, level
    )
    lower, upper = estimate - quantile * error, estimate + quantile * error
    if scale == "ratio":
        estimate, error, lower, upper = np.exp(estimate), np.exp(estimate) * error, np.exp(lower), np.exp(upper)
    names = [" ".join(map(str, cell)) for cell in cells[compared].itertuples(index=False)]
    sign = " / " if scale == "ratio" else " - "
    labels = (
        cells[strata]
        .iloc[first]
        .assign(contrast=[names[i] + sign + names[j] for i, j in zip(first, second, strict=True)])
    )
    columns = {"estimate": estimate, "se": error, "df": df, "lower": lower, "upper": upper}
    return pd.DataFrame(columns | {"statistic": statistic, "p_value": p_value}, labels.set_index(list(labels)).index)


def _adjusted(size: np.ndarray, df: np.ndarray, k: int, n_tests: int, level: float) -> tuple[np.ndarray, np.ndarray]:
    """P-values and critical values for the largest difference among `k` means, shared among `n_tests`."""
    if k == 2:
        p_values = np.minimum(2 * n_tests * scipy.special.stdtr(df, -size), 1)
        return p_values, -scipy.special.stdtrit(df, (1 - level) / (2 * n_tests))
    return studentized_range.tail(2**0.5 * size, k, df), studentized_range.quantile(level, k, df) / 2**0.5
