"""Quasi-Newton ascent with a line search that treats a failed evaluation as a step too far."""

import numpy as np

from glmm_jax.fitting.folds import FoldWatch
from glmm_jax.fitting.metrics import Metric
from glmm_jax.fitting.objective import Objective, Point


def ascend(
    objective: Objective, point: Point, metric: Metric, tolerance: float, max_steps: int, watch: FoldWatch | None = None
) -> tuple[Point, int]:
    """Climb until the Newton decrement gᵀB⁻¹g is below `tolerance` or no step helps. Also returns the steps taken."""
    for taken in range(max_steps):
        step = metric.step(point)
        if not step @ point.gradient >= tolerance:
            return point, taken
        longest = 1 / np.abs(step / metric.reach(point)).max()
        new = line_search(objective, point, step, longest)
        if new is None:
            return point, taken
        if watch and (instead := watch.redirect(new)) is not None:
            if watch.trapped:
                return instead, taken
            point = instead
        else:
            metric.update(point, new)
            point = new
    return point, max_steps


def line_search(objective: Objective, point: Point, step: np.ndarray, longest: float) -> Point | None:
    slope, length, best, shortened = float(step @ point.gradient), min(1.0, longest), None, False
    noise = 1e3 * np.finfo(objective.data.dtype).eps * abs(point.value)
    for _ in range(30):
        trial = objective(point.theta + length * step, best or point)
        gain = trial.value - point.value
        remaining = float(step @ trial.gradient) / slope if np.isfinite(gain) else -np.inf
        # Where rounding hides the gain, a slope that has fallen shows it.
        improved = gain > 1e-4 * length * slope or (gain > -noise and abs(remaining) < 0.9)
        if best is not None and not (improved and trial.value > best.value):
            break
        if improved:
            best = trial
            if remaining < 0.8 or shortened or length >= longest:
                break
            length = min(length * max(4, 0.5 / max(abs(1 - remaining), 1e-3)), longest)
        elif length * slope < noise:
            break
        else:
            length *= np.clip(0.5 * length * slope / (length * slope - gain), 0.1, 0.5)
            shortened = True
    return best
