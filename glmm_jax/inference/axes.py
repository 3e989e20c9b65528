"""How to move one reported quantity through its range while the rest of θ is free."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from glmm_jax.fitting.restricted import Surface, level_set

WHOLE_LINE = (-math.inf, math.inf)


@dataclass(frozen=True)
class Axis:
    """A scale t on which a quantity's profile is roughly a parabola.

    Attributes:
        position: t as a function of θ.
        value: the quantity as a monotone function of t, infinite t included.
        hold: from t and a nearby θ, the surface on which the quantity stays at t.
        ends: the range of t. The likelihood can be computed at a finite end.
    """

    position: Callable[[np.ndarray], float]
    value: Callable[[float], float]
    hold: Callable[[float, np.ndarray], Surface]
    ends: tuple[float, float] = WHOLE_LINE


def coordinate_axis(
    j: int,
    value: Callable[[float], float],
    fold: Callable[[float], float] = float,
    ends: tuple[float, float] = WHOLE_LINE,
) -> Axis:
    """For a quantity that depends on θ[j] alone. `fold`, of slope ±1, takes θ[j] to t, as `abs` does for an SD."""

    def hold(t: float, theta: np.ndarray) -> Surface:
        # Stay on the same fold: sampled likelihoods are symmetric only up to their noise.
        shifts = np.array([1, -1]) * (t - fold(theta[j]))
        entry = min(theta[j] + shifts, key=lambda candidate: round(abs(fold(candidate) - t), 12))
        return Surface(np.array([j]), np.zeros(0), lambda z: (np.array([entry]), np.zeros((1, 0))))

    return Axis(lambda theta: fold(theta[j]), value, hold, ends)


def implicit_axis(
    coordinates: np.ndarray,
    function: Callable[[np.ndarray], tuple[float, np.ndarray]],
    value: Callable[[float], float] = float,
) -> Axis:
    """For t given, with its gradient, by a smooth `function` of some entries of θ."""
    return Axis(
        lambda theta: function(theta[coordinates])[0],
        value,
        lambda t, theta: level_set(function, t, coordinates, theta[coordinates]),
    )
