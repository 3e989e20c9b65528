"""The normal approximation to a fit's standard normal effects u, given the data, for each grouping factor."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from glmm_jax.engine.posterior import posterior

if TYPE_CHECKING:
    from glmm_jax.formula.result import FormulaFit


def _by_factor(fit: "FormulaFit", found: Any) -> dict[str, np.ndarray]:
    return {name: np.asarray(found[name] if isinstance(found, dict) else found) for name in fit.design.groups}


def modes(fit: "FormulaFit") -> dict[str, np.ndarray]:
    """`(levels, q)`, in the order of the factor's levels."""
    return _by_factor(fit, fit.estimate.modes)


def covariances(fit: "FormulaFit") -> dict[str, np.ndarray]:
    """`(levels, q, q)`: the diagonal blocks of the inverse curvature, at the estimated parameters."""
    with jax.enable_x64(True):
        return _by_factor(fit, posterior(fit.model, fit.working_params, fit.data, start=fit.estimate.modes).covariance)
