"""The observed information, from differences of the exact gradient, and the directions in which it says nothing.

Differences reuse the compiled gradient and warm modes, where a second derivative by autodiff would cost several
times the fit's whole compilation. Steps are fractions of a standard error, so the parameters' scales do not matter.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from glmm_jax.fitting.metrics import DenseMetric, inverse_root
from glmm_jax.fitting.objective import Objective, Point

_MANY_SUBJECTS = 2000  # from here log L is so nearly quadratic that one-sided differences do
_GAIN = 1e-7  # a change in log L that is not rounding
_AT_ONCE = 16


@dataclass(frozen=True)
class Information:
    """With V = `directions`, Vᵀ (-∇² log L) V = diag(`signs`)."""

    directions: np.ndarray
    signs: np.ndarray
    matrix: np.ndarray  # with every curvature made positive

    @property
    def covariance(self) -> np.ndarray:
        return self.directions @ self.directions.T


class Flatness(Enum):
    BOUNDARY = "boundary"  # log L rises to a limit as the parameter runs off
    UNIDENTIFIED = "unidentified"


def measure(objective: Objective, point: Point, metric: DenseMetric) -> Information:
    """Also resets `metric` to the result."""
    single = objective.data.dtype == np.float32
    sides = (1,) if objective.n_subjects >= _MANY_SUBJECTS and not single else (1, -1)
    fraction = 0.1 if single else 1e-3 * len(sides)
    for _ in range(3):
        basis = inverse_root(metric.information)
        # No direction reaches further than a parameter's own size, however flat it is.
        basis /= np.maximum(np.abs(basis / metric.units(point.theta)[:, None]).max(axis=0, initial=0), 1)
        changes = np.array([_gradient_changes(objective, point, side * fraction * basis.T) / side for side in sides])
        known = np.isfinite(changes)
        curvature = -np.where(known, changes, 0).sum(0) / np.maximum(known.sum(0), 1) @ basis / fraction
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        sizes = np.maximum(np.abs(values), 1e-14)
        dual = np.linalg.solve(basis.T, vectors) * np.sqrt(sizes)
        information = Information(basis @ vectors / np.sqrt(sizes), np.where(values < -1e-9, -1, 1), dual @ dual.T)
        metric.reset(information.matrix)
        if sizes.max(initial=0) < 100:  # otherwise the steps were too long
            break
    return information


def _gradient_changes(objective: Objective, point: Point, steps: np.ndarray) -> np.ndarray:
    changes = np.full(steps.shape, np.nan)
    for first in range(0, len(steps), _AT_ONCE):
        for k, moved in enumerate(objective.many(list(point.theta + steps[first : first + _AT_ONCE]), point), first):
            if np.isfinite(moved.value):
                changes[k] = moved.gradient - point.gradient
    return changes


def leave_saddle(objective: Objective, point: Point, information: Information, units: np.ndarray) -> Point | None:
    """A higher point along a direction of upward curvature, if there is one."""
    for direction in information.directions.T[information.signs < 0][:3]:
        direction = direction / max(np.abs(direction / units).max(), 1)
        trials = [point.theta + side * length * direction for length in (1, 0.2, 0.04, 0.008) for side in (1, -1)]
        if (best := _best(objective.many(trials, point), point)) is not None:
            return best
    return None


def examine_flat(
    objective: Objective, point: Point, information: Information, units: np.ndarray
) -> tuple[dict[int, Flatness], Point | None]:
    """Look along each parameter whose standard error dwarfs its size, for there the decrement proves nothing.

    Returns those that have no proper maximum, or else a higher point.
    """
    covariance, flat = information.covariance, dict[int, Flatness]()
    errors = np.sqrt(np.diag(covariance))
    examined: list[tuple[np.ndarray, Flatness | None]] = []
    for j in np.flatnonzero(errors > 30 * units):
        correlation = covariance[j] / errors / errors[j]
        verdicts = [verdict for earlier, verdict in examined if abs(earlier[j]) > 0.999]
        if not verdicts:
            profile = covariance[j] / covariance[j, j]
            outward = profile / np.abs(profile / units).max() * (1 if point.theta[j] > 0 else -1)
            trials = objective.many([point.theta + t * outward for t in (1, -1, -0.8, -0.6, -0.4, -0.2)], point)
            if (best := _best(trials, point, 100 * _GAIN)) is not None:
                return {}, best
            verdicts = [_verdict(*(point.value - trial.value for trial in trials[:2]), outward[j] / errors[j])]
            examined.append((correlation, verdicts[0]))
        if verdicts[0] is not None:
            flat[int(j)] = verdicts[0]
    return flat, None


def _verdict(drop_outward: float, drop_inward: float, distance: float) -> Flatness | None:
    low, high = sorted((drop_outward, drop_inward))
    quadratic = distance**2 / 2
    if quadratic > _GAIN and quadratic / 2 < (low + high) / 2 < 2 * quadratic:
        return None
    # Far out the model may overflow, which is no evidence of a maximum.
    rises_to_limit = high > 100 * _GAIN and (low < 0.01 * min(high, 1) or drop_outward == np.inf)
    return Flatness.BOUNDARY if rises_to_limit else Flatness.UNIDENTIFIED


def _best(trials: list[Point], point: Point, margin: float = _GAIN) -> Point | None:
    best = max(trials, key=lambda trial: trial.value)
    return best if best.value > point.value + margin + 1e-12 * abs(point.value) else None
