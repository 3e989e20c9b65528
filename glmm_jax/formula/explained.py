"""Intraclass correlations and R², as shares of the variance on the link scale (Nakagawa, Johnson and Schielzeth)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from glmm_jax.families import Family
from glmm_jax.formula.rows import fitted_rows
from glmm_jax.formula.rowwise import inputs_of, rowwise
from glmm_jax.formula.submodels import row_weights
lazy from glmm_jax.formula.result import FormulaFit

# The variance of the latent noise whose distribution function is the inverse link.
_LATENT = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}


def icc(fit: FormulaFit) -> pd.Series:
    """For each grouping factor, its share of the variance that the fixed effects leave."""
    _, random, residual = _variances(fit)
    return pd.Series(random, dtype=float, name="icc") / (sum(random.values()) + residual)


def r_squared(fit: FormulaFit) -> pd.Series:
    """The share of the variance that is due to the fixed effects (marginal), and to all effects (conditional)."""
    fixed, random, residual = _variances(fit)
    explained = fixed + sum(random.values())
    return pd.Series({"marginal": fixed, "conditional": explained}, name="r_squared") / (explained + residual)


def _on_link_scale(family: Family, row: dict[str, Any], shape: Any) -> Any:
    """A response's variance: that of a lognormal with its two moments under a log link, else by the delta method."""
    mean, slope = jax.jvp(
        lambda eta: family.mean(inputs_of(row | {"mean": eta}, shape)), [row["mean"]], [jnp.ones_like(row["mean"])]
    )
    variance = family.variance(inputs_of(row, shape))
    return jnp.log1p(variance / mean**2) if family.link.name == "log" else variance / slope**2


def _variances(fit: FormulaFit) -> tuple[float, dict[str, float], float]:
    """Of the fixed part, of each factor's effects averaged over the rows, and of the response given both."""
    linear, family, rows, weights = fit.linear, fit.family, fitted_rows(fit), row_weights(fit.design)
    if "mean" in rows.sides and np.isinf(rows.sides["mean"]).any():
        raise ValueError("Under separation the linear predictor has no finite variance to share out.")

    def average(x: np.ndarray) -> float:
        return float(np.average(x, weights=weights))

    etas, random = linear.fixed(rows), dict.fromkeys(fit.design.groups, 0.0)
    for part in linear.parts:
        if part.role == "mean":
            random[part.group] += average((linear.loadings(rows, part) ** 2).sum(1))
    eta = etas["mean"] - rows.offsets.get("mean", 0)
    fixed = average((eta - average(eta)) ** 2) * fit.n_obs / max(fit.n_obs - 1, 1)

    if (family.takes_trials or family.absorbs_intercept) and family.link.name not in ("identity", "log"):
        if family.link.name not in _LATENT:
            raise ValueError(f"The {family.link.name} link has no latent variance; logit, probit and cloglog do.")
        return fixed, random, _LATENT[family.link.name]
    centre = average(etas["mean"])
    if family.link.name == "log":  # the log of the average mean, to the order of a lognormal's
        centre += (average((etas["mean"] - centre) ** 2) + sum(random.values())) / 2
    row = etas | {"mean": np.full(len(rows), centre)}
    row |= {"precision": rows.columns["precision"]} if "precision" in rows.columns else {}
    return fixed, random, average(rowwise(_on_link_scale, family, row, linear.shape))
