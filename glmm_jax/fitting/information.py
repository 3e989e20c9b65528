"""The observed information, from differences of the exact gradient, and the directions in which it says nothing.

Differences reuse the compiled gradient and warm modes, where a second derivative by autodiff would cost several
times the fit's whole compilation. Steps are fractions of a standard error, so the parameters' scales do not matter.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from glmm_jax.fitting.metrics import DenseMetric, inverse_root, units
from glmm_jax.fitting.objective import Objective, Point

_MANY_SUBJECTS = 2000  # from here log L is so nearly quadratic that one-sided differences do
_GAIN = 1e-7  # a change in log L that is not rounding
_VISIBLE = 1e-5  # and one that is not what the ascent left undone
_MAX_EXAMINED = 30  # flat directions; a model with more, such as a network, is plainly redundant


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
        basis /= np.maximum(np.abs(basis / units(point.theta)[:, None]).max(axis=0, initial=0), 1)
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
    for k, moved in enumerate(objective.many(list(point.theta + steps), point)):
        if np.isfinite(moved.value):
            changes[k] = moved.gradient - point.gradient
    return changes


def leave_saddle(objective: Objective, point: Point, information: Information) -> Point | None:
    """A higher point along a direction of upward curvature, if there is one."""
    for direction in information.directions.T[information.signs < 0][:3]:
        direction = direction / max(np.abs(direction / units(point.theta)).max(), 1)
        trials = [point.theta + side * length * direction for length in (1, 0.2, 0.04, 0.008) for side in (1, -1)]
        if (best := _best(objective.many(trials, point), point)) is not None:
            return best
    return None


def examine_flat(
    objective: Objective, point: Point, information: Information
) -> tuple[dict[int, Flatness], Point | None]:
    """Look along each parameter whose standard error dwarfs its size, for there the decrement proves nothing.

    Returns those that have no proper maximum, or else a higher point.
    """
    covariance, flat = information.covariance, dict[int, Flatness]()
    errors = np.sqrt(np.diag(covariance))
    examined: list[tuple[np.ndarray, Flatness | None]] = []
    # Along a curved ridge, differences find a little curvature, but the variance is still hugely inflated.
    limits = np.where(errors**2 * np.diag(information.matrix) > 1e3, 1, 30) * units(point.theta)
    for j in np.flatnonzero(errors > limits):
        correlation = covariance[j] / errors / errors[j]
        verdicts = [verdict for earlier, verdict in examined if abs(earlier[j]) > 0.999]
        if not verdicts and len(examined) == _MAX_EXAMINED:
            verdicts = [Flatness.UNIDENTIFIED]
        if not verdicts:
            profile = covariance[j] / covariance[j, j]
            unit = profile / np.abs(profile / units(point.theta)).max()
            sides = [_first_change(objective, point, side * unit) for side in (1, -1)]
            if (best := _best([trial for _, trial in sides], point, _VISIBLE)) is not None:
                return {}, best
            drops = [(length * unit[j] / errors[j], point.value - trial.value) for length, trial in sides]
            verdicts = [_verdict([(distance, drop) for distance, drop in drops if drop > _VISIBLE])]
            examined.append((correlation, verdicts[0]))
        if verdicts[0] is not None:
            flat[int(j)] = verdicts[0]
    return flat, None


def _first_change(objective: Objective, point: Point, unit: np.ndarray) -> tuple[float, Point]:
    """Cross a plateau in doubling strides. A fall may have jumped a rise, so close in on where it begins."""
    level, beyond, found = 0.0, np.inf, (0.0, point)
    while level < 32 and beyond - level > 0.02 * max(level, 1):
        length = max(2 * level, 1) if beyond == np.inf else (level + beyond) / 2
        trial = objective(point.theta + length * unit, point)
        if _best([trial], point, _VISIBLE) is not None:
            return length, trial
        if trial.value > point.value - _VISIBLE:
            level = length
        else:
            beyond = length
            if np.isfinite(trial.value):  # far out the model may overflow, which is no evidence of a maximum
                found = length, trial
    return found


def _verdict(falls: list[tuple[float, float]]) -> Flatness | None:
    """From the distance, in standard errors, and the size of the fall on each side that has one."""
    if len(falls) == 1:
        return Flatness.BOUNDARY
    quadratic = falls and all(0.2 < drop / (distance**2 / 2) < 5 for distance, drop in falls)
    return None if quadratic else Flatness.UNIDENTIFIED


def _best(trials: Iterable[Point], point: Point, margin: float = _GAIN) -> Point | None:
    best = max(trials, key=lambda trial: trial.value)
    return best if best.value > point.value + margin + 1e-12 * abs(point.value) else None
