"""The modes of a fit's standard normal effects u, given the data, for each grouping factor."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from glmm_jax.formula.result import FormulaFit


def modes(fit: "FormulaFit") -> dict[str, np.ndarray]:
    """`(levels, q)`, in the order of the factor's levels."""
    found = fit.estimate.modes
    return {name: found[name] if isinstance(found, dict) else found for name in fit.design.groups}
