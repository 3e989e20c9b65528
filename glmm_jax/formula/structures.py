"""A covariance structure's factor L at several values of θ at once, on the host."""

from functools import cache

import numpy as np

from glmm_jax.families import Covariance
from glmm_jax.fitting.restricted import slopes

LINEAR_STRUCTURES = ("us", "diag")  # in which L is linear in θ


@cache
def linear_basis(structure: Covariance) -> np.ndarray:
    """For one of `LINEAR_STRUCTURES`, the matrices of which θ weighs the sum that is L."""
    return np.array([structure.factor(step) for step in np.eye(structure.n_parameters)])


def factors_and_slopes(structure: Covariance, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L for each row of `thetas`, and its derivatives on a last axis, which the rows share if it is linear."""
    if structure.name in LINEAR_STRUCTURES:
        basis = linear_basis(structure)
        return np.tensordot(thetas, basis, 1), np.moveaxis(basis, 0, -1)
    return np.array([structure.factor(x) for x in thetas]), np.array([slopes(structure.factor, x) for x in thetas])
