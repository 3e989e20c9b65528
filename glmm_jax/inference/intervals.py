"""Tables of intervals and profiles for a fit's parameters."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

import numpy as np
lazy import pandas as pd

from glmm_jax.engine.arguments import check_choice, check_count, check_level
from glmm_jax.inference.entries import Entries
from glmm_jax.inference.profiles import profile_limits, profile_rows
lazy from glmm_jax.inference.result import Fit

type Names = str | Iterable[str] | None


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval at `level` reaches."""
    check_level(level)
    return -NormalDist().inv_cdf((1 - float(level)) / 2)


def table(columns: Any, labels: Iterable[Any], name: str | None = None) -> pd.DataFrame:
    return pd.DataFrame(columns, labels if isinstance(labels, pd.Index) else pd.Index(labels, name=name))


def wald_limits(entries: Entries, errors: np.ndarray, level: float) -> np.ndarray:
    return limits_within(entries.values, normal_quantile(level) * errors, *entries.ranges.T).T


def limits_within(values: np.ndarray, half_width: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Lower and upper limits, formed on the log or logit scale where a range has ends, so that they stay inside it."""
    reach = np.stack([-half_width, half_width])
    with np.errstate(all="ignore"):
        above, below = values - low, high - values
        logarithmic = low + above * np.exp(reach / above)
        logistic = low + (high - low) / (1 + below / above * np.exp(-reach * (1 / above + 1 / below)))
        bounded = np.isfinite(low) & (half_width > 0)
        return np.select([bounded & np.isfinite(high), bounded], [logistic, logarithmic], values + reach)


def confint(
    fit: Fit, parameters: Names, method: str, level: float, n: int, seed: Any, progress: bool | None
) -> pd.DataFrame:
    entries, zeta = fit.entries, normal_quantile(level)
    check_choice("method", method, ("wald", "sandwich", "profile", "bootstrap"))
    chosen = entries.select(parameters)
    names, notes = [entries.names[k] for k in chosen], dict[str, int]()
    if method == "profile":
        limits = profile_limits(fit, chosen, zeta, progress)
    elif method == "bootstrap":
        percentiles = fit.bootstrap(n, seed, progress=progress).confint(level)
        limits, notes = percentiles[["lower", "upper"]].to_numpy()[chosen], percentiles.attrs
    else:
        limits = wald_limits(entries, np.sqrt(np.diag(covariance_of(fit, method == "sandwich"))), level)[chosen]
    found = table(
        {"estimate": entries.values[chosen], "lower": limits[:, 0], "upper": limits[:, 1]}, names, "parameter"
    )
    found.attrs.update(notes)
    return found


def profile(fit: Fit, parameters: Names, level: float, points: int, progress: bool | None) -> pd.DataFrame:
    check_count("points", points)
    rows = profile_rows(fit, fit.entries.select(parameters), normal_quantile(level), points, progress)
    return pd.DataFrame(rows, columns=["parameter", "value", "log_likelihood", "zeta"])


def covariance_of(fit: Fit, sandwich: bool) -> np.ndarray:
    return fit.sandwich_covariance if sandwich else fit.entries.covariance()
