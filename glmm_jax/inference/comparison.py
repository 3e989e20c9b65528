"""Likelihood ratio tests and information criteria for fits to the same data."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy
lazy import pandas as pd

from glmm_jax.engine.rules import Laplace, Rule
from glmm_jax.inference.intervals import table
from glmm_jax.inference.likelihood import highest, reopened
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.result import Fit


def compare(
    *fits: Fit, names: Sequence[str] | None = None, nested: bool | None = None, boundary: bool | None = None
) -> pd.DataFrame:
    """Information criteria of fits to the same rows, and a likelihood ratio test of each against the one before it.

    Rows are in order of size. Where the smaller model has a variance at zero, or is a family's limit, the statistic
    follows an even mixture of χ² on df - 1 and df degrees of freedom; lme4's `anova` uses the second alone. With
    several such boundaries the mixture bounds the p-value from above. Models that are not nested get no test.

    Args:
        names: a label for each fit; by default "model 1" and so on, in the order given.
        nested: whether each model is a special case of the next. Found from formulas; assumed of hand-written models.
        boundary: whether that case lies on a boundary. Found from formulas; for hand-written models, assumed if the
            larger has more effects, or frees a constrained parameter that the smaller holds at an end.
    """
    if len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits):
        raise TypeError("compare takes two fits or more, as in gj.compare(small, large).")
    labels = [f"model {k + 1}" for k in range(len(fits))] if names is None else list(names)
    if isinstance(names, str) or len(labels) != len(fits) or len(set(labels)) < len(fits):
        raise ValueError(f"names must hold a different label for each of the {len(fits)} fits, not {names!r}.")
    for argument, flag in {"nested": nested, "boundary": boundary}.items():
        if not isinstance(flag, bool | np.bool_ | None):
            raise TypeError(f"{argument} must be True, False or None, not {flag!r}.")
    ordered = sorted(zip(labels, fits, strict=True), key=lambda pair: pair[1].n_parameters)
    for (one_name, one), (other_name, other) in itertools.combinations(ordered, 2):
        reason = "one is a formula and one is hand-written" if type(one) is not type(other) else one._obstacle(other)
        if reason:
            raise ValueError(f"The likelihoods of {one_name} and {other_name} cannot be compared: {reason}.")
    # Laplace's error, shared, largely cancels from a ratio. Beside an accurate value it would pass for evidence.
    by_laplace = any(isinstance(fit.method, Laplace) and np.isnan(fit.integration_error) for fit in fits)
    rows: list[dict[str, object]] = []
    before = np.nan
    for k, (name, fit) in enumerate(ordered):
        if not fit.converged:
            warnings.warn(f"The fit of {name} did not converge, so the comparison is unreliable.", FitWarning, 2)
        value, rule = _laplace_maximum(fit) if by_laplace else (fit.log_likelihood, fit.method)
        shift = 2 * (fit.log_likelihood - value)
        row = {
            "n_parameters": fit.n_parameters,
            "log_likelihood": value,
            "aic": fit.aic + shift,
            "bic": fit.bic + shift,
        }
        test: dict[str, object] = {"statistic": np.nan, "df": np.nan, "p_value": np.nan, "null": ""}
        if k:
            smaller_name, smaller = ordered[k - 1]
            found, df = smaller._nesting_in(fit), fit.n_parameters - smaller.n_parameters
            test["null"] = "not nested"
            if df and (found.nested if nested is None else nested):
                if value < before - 1e-3 - 2 * np.nansum([fit.integration_error, smaller.integration_error]):
                    warnings.warn(
                        f"The log likelihood of {name} is below that of the smaller {smaller_name}: they are not "
                        "nested, or the larger fit is at a local maximum.",
                        FitWarning,
                        2,
                    )
                boundaries = found.boundaries if boundary is None else max(found.boundaries, 1) * bool(boundary)
                test = _ratio_test(2 * (value - before), df, boundaries)
        rows.append({**row, **test, "method": "exact" if getattr(fit, "exact", False) else str(rule)})
        before = value
    return table(rows, [name for name, _ in ordered], "model")


def _laplace_maximum(fit: Fit) -> tuple[float, Rule]:
    if isinstance(fit.method, Laplace):
        return fit.log_likelihood, fit.method
    with reopened(fit.model, fit.data, replace(fit.estimate, rule=Laplace())) as (objective, start):
        found = highest(objective, fit.entries, start, start.theta)
    return np.nan if found is None else found.value, Laplace()


def _ratio_test(statistic: float, df: int, boundaries: int) -> dict[str, object]:
    statistic = 0.0 if statistic < 1e-4 else statistic  # two maxima at one point differ by the fits' tolerance
    p_value, null = scipy.special.chdtrc(df, statistic), f"chi2({df})"
    if boundaries:
        p_value = (p_value + (scipy.special.chdtrc(df - 1, statistic) if df > 1 else statistic == 0)) / 2
        null = f"{'at most ' if boundaries > 1 else ''}(chi2({df - 1}) + chi2({df})) / 2"
    return {"statistic": statistic, "df": df, "p_value": float(p_value), "null": null}
