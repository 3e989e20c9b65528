"""The highest likelihood on a surface in θ, such as that on which one quantity keeps a given value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from glmm_jax.fitting.ascent import ascend
from glmm_jax.fitting.metrics import DenseMetric
from glmm_jax.fitting.objective import Objective, Point

_TOLERANCE = 1e-7  # of the Newton decrement, which is twice the log likelihood still to gain
_MAX_STEPS = 60


class Surface(NamedTuple):
    """The entries `coordinates` of θ as a function of fewer numbers z. The other entries are free.

    `chart(z)` gives those entries and their Jacobian, or NaN where the surface does not reach.
    """

    coordinates: np.ndarray
    start: np.ndarray
    chart: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


WHOLE_SPACE = Surface(np.zeros(0, int), np.zeros(0), lambda z: (z, np.zeros((0, 0))))


def slopes(function: Callable[[np.ndarray], Any], theta: np.ndarray) -> np.ndarray:
    """Central differences on the host, which need no compilation. The last axis runs over `theta`."""
    if not len(theta):
        return np.zeros((*np.shape(function(theta)), 0))
    return np.stack(
        [(function(theta + step) - function(theta - step)) / 2e-6 for step in 1e-6 * np.eye(len(theta))], -1
    )


def level_set(
    function: Callable[[np.ndarray], tuple[float, np.ndarray]], level: float, coordinates: np.ndarray, near: np.ndarray
) -> Surface:
    """Where `function`, which gives a value and a gradient in `coordinates`, equals `level`.

    The surface is a graph over its tangent plane at `near`: Newton's method finds it along the normal.
    """
    gradient = function(near)[1]
    axes = np.linalg.qr(np.nan_to_num(gradient)[:, None], mode="complete").Q
    normal, plane = axes[:, 0], axes[:, 1:]

    def chart(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta = near + plane @ (z - plane.T @ near)
        for _ in range(50):
            value, gradient = function(theta)
            step = (level - value) / (gradient @ normal)
            if not np.isfinite(step):
                break
            theta = theta + step * normal
            if abs(step) < 1e-10 * (1 + np.abs(theta).max()):
                return theta, plane - np.outer(normal, gradient @ plane / (gradient @ normal))
        return np.nan * near, plane

    return Surface(coordinates, plane.T @ near, chart)


@dataclass(frozen=True)
class _OnSurface:
    """What an ascent reads of a `Point`, in the surface's coordinates."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    jacobian: np.ndarray
    point: Point
    score_products = None


class _Restricted:
    """What an ascent asks of an `Objective`, in the surface's coordinates: z, then the free entries of θ."""

    def __init__(self, objective: Objective, surface: Surface, size: int) -> None:
        self.objective, self.surface = objective, surface
        self.data, self.negligible = objective.data, objective.negligible
        self.free = np.setdiff1d(np.arange(size), surface.coordinates)

    def __call__(self, z: np.ndarray, near: _OnSurface) -> _OnSurface:
        return self.evaluate(z, near.point)

    def evaluate(self, z: np.ndarray, near: Point) -> _OnSurface:
        held, n_own = self.surface.coordinates, len(self.surface.start)
        theta, jacobian = np.empty(len(near.theta)), np.zeros((len(near.theta), len(z)))
        theta[self.free], jacobian[self.free, np.arange(n_own, len(z))] = z[n_own:], 1
        with np.errstate(all="ignore"):
            theta[held], jacobian[held, :n_own] = self.surface.chart(z[:n_own])
        if not (np.isfinite(theta).all() and np.isfinite(jacobian).all()):
            return _OnSurface(z, np.nan, 0 * z, jacobian, near)
        point = self.objective(theta, near)
        gradient = point.gradient @ jacobian if np.isfinite(point.value) else 0 * z
        return _OnSurface(z, point.value, gradient, jacobian, point)


def maximise_on(
    objective: Objective, surface: Surface, guess: np.ndarray, near: Point, information: np.ndarray
) -> Point | None:
    """Ascend from `guess`, with the curvature `information` in θ to begin with. None if the surface is out of reach."""
    restricted: Any = _Restricted(objective, surface, len(guess))
    found = restricted.evaluate(np.concatenate([surface.start, guess[restricted.free]]), near)
    if np.isnan(found.value):
        return None
    single = objective.data.dtype == np.float32
    # The curvature changes along the way, so the decrement may mislead: stop only when a fresh start gains nothing.
    for _ in range(5 if np.isfinite(found.value) and len(found.theta) else 0):
        metric, before = DenseMetric(found, restricted), found.value
        curvature = found.jacobian.T @ information @ found.jacobian
        # A chart may be stationary at an edge, where the likelihood's curvature comes from the chart's alone.
        metric.reset(found, curvature + np.diag(np.abs(found.gradient) / (1 + np.abs(found.theta)) + 1e-9))
        found, _ = ascend(restricted, found, metric, 1e-4 if single else _TOLERANCE, _MAX_STEPS)
        if found.value - before < 1e-4:
            break
    return found.point
