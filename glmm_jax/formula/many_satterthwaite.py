"""Satterthwaite's degrees of freedom for each of many linear fits, without their responses.

The second differences of the gradient in β depend on the variance parameters alone, so one objective on a made-up
response serves all fits.
"""

from collections.abc import Callable

import jax
import numpy as np

from glmm_jax.engine.rules import Laplace
from glmm_jax.fitting.objective import Objective
from glmm_jax.formula.satterthwaite import Satterthwaite


class SharedSatterthwaite(Satterthwaite):
    """`objective` gives the common model's, on a response that β = 0 fits exactly. Its θ is `shift + scales · θ`."""

    def __init__(
        self,
        theta: np.ndarray,
        covariance: np.ndarray,
        place: np.ndarray,
        transform: np.ndarray,
        shift: np.ndarray,
        scales: np.ndarray,
        objective: Callable[[], Objective],
    ) -> None:
        """`transform` takes the entries `place` of θ to the user's coefficients."""
        self._transform, self._of_theta = transform, covariance
        self._embedding, rest = np.eye(len(shift))[place], np.delete(np.arange(len(shift)), place)
        cross = covariance[place][:, rest]  # XᵀV⁻¹X is the information's block for β
        self._working = covariance[place][:, place] - cross @ np.linalg.lstsq(covariance[rest][:, rest], cross.T)[0]
        self.covariance = self._transform @ self._working @ self._transform.T
        self._centre, self._scales, self._objective = shift + scales * theta, scales, objective
        self._centre[place] = 0

    def _second_differences(self, steps: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            objective = self._objective()
            (centre,) = objective.from_modes(self._centre, Laplace(), [None])
            changes = objective.gradients(self._centre + self._scales * steps, centre) - centre.gradient
        # With no residuals, the slope in β is odd in the step and the others are even.
        return 2 * changes * self._scales * ~self._embedding.any(0)
