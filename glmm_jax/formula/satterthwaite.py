"""Satterthwaite's degrees of freedom, for t and F tests of a linear model's coefficients.

A contrast has variance v = aᵀ (XᵀV⁻¹X)⁻¹ a, and 2 v² / var(v) degrees of freedom, with var(v) by the delta method
in the variance parameters φ. The log likelihood is quadratic in β, so differences of its gradient g are exact: with
w = (XᵀV⁻¹X)⁻¹ a, ∂v/∂φ = g(β + w) + g(β - w) - 2 g(β). That holds for any random terms, and REML's term cancels.
"""

import numpy as np

from glmm_jax.inference.likelihood import reopened
lazy from glmm_jax.formula.result import FormulaFit


class Satterthwaite:
    """`covariance` is (XᵀV⁻¹X)⁻¹ over `fit.coef`, which takes the variance parameters as known."""

    def __init__(self, fit: FormulaFit) -> None:
        self._parts, mean = fit.for_totals, fit.submodels["mean"]
        self._transform, self._of_theta = mean.unit * mean.basis.transform, fit.entries.theta_covariance
        place = fit.quantities.places["mean"]
        self._embedding = np.eye(len(self._of_theta))[place]
        sizes = np.sqrt(np.diag(self._of_theta))[place]
        with reopened(*self._parts, with_prior=False) as (objective, peak):
            changes = peak.gradient - objective.gradients(peak.theta + sizes[:, None] * self._embedding, peak)
        information = changes[:, place] / sizes[:, None]
        self._working = np.linalg.inv((information + information.T) / 2)
        self.covariance = self._transform @ self._working @ self._transform.T

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """For each row of weights on `fit.coef`; NaN for a row of zeros."""
        rows = np.atleast_2d(contrasts) @ self._transform
        variances = ((rows @ self._working) * rows).sum(1)
        usable = variances > 0
        steps = (rows[usable] / np.sqrt(variances[usable, None])) @ self._working @ self._embedding  # so that v = 1
        found = np.full(len(rows), np.nan)
        changes = self._second_differences(steps)
        # With known variances there is nothing left but rounding, and the test is a z test.
        spread = ((changes @ self._of_theta) * changes).sum(1)
        with np.errstate(divide="ignore"):
            found[usable] = 2 / np.where(spread < 1e-15, 0, spread)
        return found

    def joint_df(self, contrasts: np.ndarray) -> float:
        """The denominator's, for an F test of independent rows: it matches the mean of a sum of squared t's."""
        df = self.df(np.linalg.eigh(contrasts @ self.covariance @ contrasts.T)[1].T @ contrasts)
        if df.min() <= 2 or np.isinf(df.min()):  # that mean does not exist, or is that of a χ²
            return float(df.min())
        return float(2 + len(df) / (1 / (df - 2)).sum())

    def _second_differences(self, steps: np.ndarray) -> np.ndarray:
        with reopened(*self._parts, with_prior=False) as (objective, peak):
            up, down = np.split(objective.gradients(peak.theta + np.vstack([steps, -steps]), peak) - peak.gradient, 2)
        return up + down
