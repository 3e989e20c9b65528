"""The observed information, from differences of the exact gradient.

Differences reuse the compiled gradient and warm modes, where a second derivative by autodiff would cost several
times the fit's whole compilation. Steps are fractions of a standard error, so the parameters' scales do not matter.
"""

from dataclasses import dataclass

import numpy as np

from glmm_jax.engine.mode_search import NEARBY, Effort
from glmm_jax.fitting.metrics import DenseMetric, inverse_root, units
from glmm_jax.fitting.objective import Objective, Point

MANY_GROUPS = 2000  # from here log L is so nearly quadratic that one-sided differences do
_MANY_POINTS = 10**7  # rows times points, from which they must


@dataclass(frozen=True)
class Information:
    """With V = `directions`, Vᵀ (-∇² log L) V = diag(`signs`)."""

    directions: np.ndarray
    signs: np.ndarray
    matrix: np.ndarray  # with every curvature made positive

    @property
    def covariance(self) -> np.ndarray:
        return self.directions @ self.directions.T


def first_metric(point: Point, objective: Objective) -> DenseMetric:
    """From the subjects' scores; or where they are too few to tell, from a rough measurement."""
    metric = DenseMetric(point, objective)
    if not objective.scores_inform(len(point.theta)):
        metric.information = np.diag(objective.data.n_rows / units(point.theta) ** 2)  # sets the steps
        measure(objective, point, metric, rough=True)
    return metric


def measure(objective: Objective, point: Point, metric: DenseMetric, rough: bool = False) -> Information:
    """Also resets `metric` to the result."""
    single = objective.data.dtype == np.float32
    large = objective.n_groups >= MANY_GROUPS or objective.cost(point.rule) >= _MANY_POINTS
    sides = (1,) if (large or rough) and not single else (1, -1)
    fraction, effort = 0.1 if single else 1e-3 * len(sides), NEARBY if large else Effort()
    places, block = np.zeros(0, int), np.zeros((0, 0))
    if objective.known and (exact := objective.known.information(point.theta)) is not None:
        places, block = objective.known.places, exact
    n = len(point.theta) - len(places)
    for _ in range(3):
        basis, flat = _basis(metric.information, units(point.theta), places)
        steps = np.concatenate([side * fraction * basis.T[:n] for side in sides])
        moved = objective.gradients(point.theta + steps, point, effort).reshape(len(sides), n, len(basis))
        changes = (moved - point.gradient) * np.array(sides)[:, None, None]
        found = np.isfinite(changes)
        curvature = -np.where(found, changes, 0).sum(0) / np.maximum(found.sum(0), 1) @ basis / fraction
        curvature = np.block([[curvature], [curvature[:, n:].T, basis[places, n:].T @ block @ basis[places, n:]]])
        # The slope along a flat direction is mostly rounding, so its cross terms come from stepping along it.
        curvature = np.where(~flat[:, None] & flat, curvature.T, curvature)
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        sizes = np.maximum(np.abs(values), 1e-14)
        dual = np.linalg.solve(basis.T, vectors) * np.sqrt(sizes)
        information = Information(basis @ vectors / np.sqrt(sizes), np.where(values < -1e-9, -1, 1), dual @ dual.T)
        metric.reset(point, information.matrix)
        if sizes.max(initial=0) < 100:  # otherwise the steps were too long
            break
    return information


def _basis(information: np.ndarray, size: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Conjugate directions of one standard error, and which were cut to the parameters' own size for being flat.

    They are triangular, best determined parameter first, so that a flat one has no part in the others' directions.
    The last directions move only the parameters `last`.
    """
    root = inverse_root(information)
    order = np.lexsort((-np.linalg.norm(root, axis=1) / size, np.isin(np.arange(len(size)), last)))
    basis = np.empty_like(root)
    basis[order] = np.linalg.qr(root[order].T).R.T
    excess = np.abs(basis / size[:, None]).max(axis=0, initial=0)
    return basis / np.maximum(excess, 1), excess > 1
