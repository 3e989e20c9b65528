"""Tell a maximum from a saddle, a ridge, or a plateau before a boundary: all have a small Newton decrement."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from glmm_jax.fitting.information import Information
from glmm_jax.fitting.metrics import DenseMetric, units
from glmm_jax.fitting.objective import Objective, Point

_MAX_EXAMINED = 30  # flat directions; a model with more, such as a network, is plainly redundant


class Flatness(Enum):
    BOUNDARY = "boundary"  # log L rises to a limit as the parameter runs off
    UNIDENTIFIED = "unidentified"


class _Change(NamedTuple):
    length: float
    point: Point


def leave_saddle(objective: Objective, point: Point, information: Information) -> Point | None:
    """A higher point along a direction of upward curvature, if there is one."""
    for direction in information.directions.T[information.signs < 0][:3]:
        direction = direction / max(np.abs(direction / np.minimum(units(point.theta), 2)).max(), 1)
        steps = [side * length * direction for length in (1, 0.2, 0.04, 0.008) for side in (1, -1)]
        best = max(objective.many([point.theta + step for step in steps], point), key=lambda trial: trial.value)
        if best.value > point.value + objective.negligible(point) and _is_real(objective, point, best):
            return best
    return None


def largest_plain_errors(theta: np.ndarray) -> np.ndarray:
    """Standard errors up to these need no second look."""
    size = units(theta)
    return np.where(size < 50, np.minimum(size, 5), size)


def examine_flat(
    objective: Objective, point: Point, information: Information, parked: np.ndarray
) -> tuple[dict[int, Flatness], Point | None]:
    """Look along each parameter whose standard error is large beside its size.

    Returns those that have no proper maximum, or else a higher point.
    """
    covariance, flat = information.covariance, dict[int, Flatness]()
    errors, size = np.sqrt(np.diag(covariance)), units(point.theta)
    examined: list[tuple[np.ndarray, Flatness | None]] = []
    for j in np.flatnonzero(errors > np.where(parked, 1, largest_plain_errors(point.theta))):
        verdicts = [verdict for correlation, verdict in examined if abs(correlation[j]) > 0.999]
        if not verdicts and len(examined) == _MAX_EXAMINED:
            verdicts = [Flatness.UNIDENTIFIED]
        if not verdicts:
            profile = covariance[j] / covariance[j, j]
            unit = profile / np.abs(profile / size).max()
            changes = [change for side in (1, -1) if (change := _first_change(objective, point, side * unit))]
            for change in changes:
                if change.point.value > point.value:
                    return {}, _follow(objective, point, change.point)
            verdicts = [_verdict([(c.length * unit[j] / errors[j], point.value - c.point.value) for c in changes])]
            examined.append((covariance[j] / errors / errors[j], verdicts[0]))
        if verdicts[0] is not None:
            flat[int(j)] = verdicts[0]
    return flat, None


def finish_parked(objective: Objective, point: Point, metric: DenseMetric, flat: dict[int, Flatness]) -> Point:
    """Collect the little that parked parameters left, if the likelihood is still computed accurately further on."""
    newton = metric.solve(point.gradient)
    left = newton @ point.gradient
    if left < 1e-9 or not metric.parked(point).any():
        return point
    lengths = [10 if flat.get(j) is Flatness.BOUNDARY else 1 for j in range(len(newton))]
    trial = objective(point.theta + lengths * newton, point)
    as_predicted = 0 < trial.value - point.value < 3 * left and abs(newton @ trial.gradient) < 0.1 * left
    return trial if as_predicted and _is_real(objective, point, trial) else point


def _first_change(objective: Objective, point: Point, unit: np.ndarray) -> _Change | None:
    """Cross a plateau in doubling strides. A fall may have jumped a rise, so close in on where it begins.

    Far out a model may overflow or drown in rounding, which is no evidence of a maximum.
    """
    visible, first = 3 * objective.negligible(point), max(min(2 / np.abs(unit).max(), 1), 1 / 16)
    level, beyond, found = 0.0, np.inf, None
    while level < 32 and beyond - level > 0.02 * max(level, first):
        length = max(2 * level, first) if beyond == np.inf else (level + beyond) / 2
        trial = objective(point.theta + length * unit, point)
        if abs(trial.value - point.value) < visible:
            level = length
        elif not np.isfinite(trial.value):
            beyond = length
        elif (found is None or trial.value > point.value) and not _is_real(objective, point, trial):
            break
        elif trial.value > point.value:
            return _Change(length, trial)
        else:
            beyond, found = length, _Change(length, trial)
    return found


def _follow(objective: Objective, point: Point, higher: Point) -> Point:
    """Go on while the rise keeps pace with the distance, as it does for a parameter of an unsuspected size."""
    while True:
        further = objective(point.theta + 4 * (higher.theta - point.theta), higher)
        if not 2 < (further.value - point.value) / (higher.value - point.value) < 5:
            return higher
        higher = further


def _is_real(objective: Objective, point: Point, trial: Point) -> bool:
    """Whether the change from `point` to `trial` stands clear of the roughness of the likelihood around `trial`."""
    nudge = 1e-3 * (trial.theta - point.theta)
    before, after = objective.many([trial.theta - nudge, trial.theta + nudge], trial)
    predicted = trial.gradient @ nudge
    roughness = abs(after.value - trial.value - predicted) + abs(before.value - trial.value + predicted)
    return bool(roughness < 0.05 * abs(trial.value - point.value))


def _verdict(falls: list[tuple[float, float]]) -> Flatness | None:
    """From the distance, in standard errors, and the size of the fall on each side that has one."""
    distances = sorted(abs(distance) for distance, _ in falls)
    # A straight probe leaves a curved plateau in the end, but much later than it meets the real edge.
    if len(falls) == 1 or (falls and distances[1] > 5 * distances[0]):
        return Flatness.BOUNDARY
    quadratic = falls and all(0.1 < drop / (distance**2 / 2) < 10 for distance, drop in falls)
    return None if quadratic else Flatness.UNIDENTIFIED
