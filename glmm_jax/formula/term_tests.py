"""Tests of a formula's coefficients, one at a time and term by term."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy

from glmm_jax.engine.arguments import check_level
from glmm_jax.formula.matrices import Columns
from glmm_jax.inference.hypotheses import COLUMNS, linear_test
from glmm_jax.inference.intervals import table
lazy from glmm_jax.formula.result import FormulaFit


def coef_table(fit: FormulaFit, level: float, sandwich: bool) -> pd.DataFrame:
    check_level(level)
    values = fit.coef.to_numpy()
    covariance, denominator = fit._reference(np.arange(len(values)), sandwich)
    errors, df = np.sqrt(np.diag(covariance)), np.full(len(values), np.inf)
    if denominator is not None and fit.satterthwaite is not None:
        df = fit.satterthwaite.df(np.eye(len(values)))
    reach, ratios = -scipy.special.stdtrit(df, (1 - level) / 2) * errors, values / errors
    columns = {"estimate": values, "se": errors, "lower": values - reach, "upper": values + reach}
    columns |= {"statistic": ratios, "df": df, "p_value": 2 * scipy.special.stdtr(df, -np.abs(ratios))}
    return table(columns, fit.coef.index)


def anova(fit: FormulaFit, sandwich: bool) -> pd.DataFrame:
    """Type II: each term is tested beside all others but those that contain it, so no choice of contrasts matters."""
    rows, places = {}, {name: k for k, name in enumerate(fit.entries.names)}
    for role, predictor in fit.design.predictors.items():
        section, prefix = ("coef", "") if role == "mean" else (role, f"{role}: ")
        for term, *columns in _terms(predictor.fixed):
            own, containing = ([places[f"{section}.{name}"] for name in names] for names in columns)
            covariance, _ = fit._reference(np.array(own + containing), sandwich)
            matrix, n = np.eye(len(places))[own], len(own)
            if containing and not np.isfinite(covariance).all():
                rows[prefix + term] = [np.nan, n, np.nan, np.nan]
                continue
            # The term's estimates as they would be with the containing terms' at zero.
            matrix[:, containing] = -np.linalg.solve(covariance[n:, n:], covariance[n:, :n]).T
            rows[prefix + term] = linear_test(fit, matrix, 0, sandwich)
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="term"), COLUMNS)


def _terms(columns: Columns) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each term but the intercept, its columns, and those of the terms that contain it."""
    variables = {name: set(block.term) for block in columns.layout for name in block.names}
    for term in dict.fromkeys(columns.terms):
        own = [name for name, owner in zip(columns.names, columns.terms, strict=True) if owner == term]
        if variables[own[0]]:
            yield term, own, [name for name in columns.names if variables[name] > variables[own[0]]]
