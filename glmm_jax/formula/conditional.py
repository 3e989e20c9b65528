"""The normal approximation to a fit's standard normal effects u, given the data, for each grouping factor."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from glmm_jax.engine.posterior import posterior

if TYPE_CHECKING:
    from glmm_jax.formula.result import FormulaFit


def modes(fit: "FormulaFit") -> dict[str, np.ndarray]:
    """`(levels, q)`, in the order of the factor's levels."""
    return dict.fromkeys(fit.design.groups, fit.estimate.modes)


def covariances(fit: "FormulaFit") -> dict[str, np.ndarray]:
    """`(levels, q, q)`: the diagonal blocks of the inverse curvature, at the estimated parameters."""
    with jax.enable_x64(True):
        found = posterior(fit.model, fit.working_params, fit.data, start=fit.estimate.modes).covariance
    return dict.fromkeys(fit.design.groups, np.asarray(found))
