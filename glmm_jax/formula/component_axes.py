"""Charts of a random term's covariance in which one standard deviation or correlation is a coordinate.

Each reaches the ends of its range exactly, where the quantity itself is not differentiable in θ. A standard deviation
that must keep its sign, lest a held correlation change its own, is the square of a coordinate.
"""

import math
from collections.abc import Callable

import numpy as np

from glmm_jax.fitting.restricted import Surface, slopes
from glmm_jax.formula.components import Component
from glmm_jax.inference.axes import Axis, coordinate_axis

_QUARTER = math.pi / 2


def correlation_range(component: Component) -> tuple[float, float]:
    return -1 / (len(component.sd) - 1) if component.effects.structure.name == "cs" else -1.0, 1.0


def deviation_axis(component: Component, k: int) -> Axis:
    """t is the standard deviation of effect k, in working units."""
    structure, coordinates = component.effects.structure, component.coordinates
    reach = float(np.linalg.norm(component.transform[k]))
    row, ends = component.transform[k] / reach, (0.0, math.inf)
    place = int(np.abs(row).argmax())

    def value(t: float) -> float:
        return reach * t

    def position(theta: np.ndarray) -> float:
        return float(np.linalg.norm(row @ structure.factor(theta[coordinates])))

    if structure.name in ("diag", "ar1") or structure.size == 1:
        return coordinate_axis(coordinates[place if structure.name == "diag" else 0], value, abs, ends)

    def hold_symmetric(t: float, theta: np.ndarray) -> Surface:
        own = theta[coordinates]
        others = np.delete(np.linalg.norm(structure.factor(own), axis=1), place)

        def chart(z: np.ndarray) -> np.ndarray:
            sds = np.insert(z[:-1] ** 2, place, t)
            rest = np.cumsum(sds[::-1])[::-1]
            angles = np.arctan2(np.sqrt(rest[1:]), np.sqrt(sds[:-1]))
            return np.concatenate([[math.copysign(sds.mean(), own[0])], angles, z[-1:]])

        return _surface(coordinates, np.append(np.sqrt(others), own[-1]), chart)

    def hold_unstructured(t: float, theta: np.ndarray) -> Surface:
        _, turned, restore = _turned(component, row[None], theta)
        return _surface(coordinates, turned[1:], lambda z: restore(np.append(t, z)))

    return Axis(position, value, hold_symmetric if structure.name == "cs" else hold_unstructured, ends)


def correlation_axis(component: Component, i: int, j: int) -> Axis:
    """t is an angle whose sine or squared cosine gives the correlation of effects i and j."""
    structure, coordinates, q = component.effects.structure, component.coordinates, len(component.sd)
    if structure.name == "ar1":
        return coordinate_axis(coordinates[1], math.sin, lambda x: math.asin(math.sin(x)), (-_QUARTER, _QUARTER))
    if structure.name == "cs":
        return coordinate_axis(
            coordinates[-1],
            lambda t: (q * math.cos(t) ** 2 - 1) / (q - 1),
            lambda x: abs(math.remainder(x, math.pi)),
            (0.0, _QUARTER),
        )
    rows = component.transform[[i, j]]

    def position(theta: np.ndarray) -> float:
        plane, (first, below, second, *_), _ = _turned(component, rows, theta)
        return math.atan2(plane[0, 1] / plane[1, 1] * first + below, second)

    def hold(t: float, theta: np.ndarray) -> Surface:
        plane, turned, restore = _turned(component, rows, theta)
        lean = plane[0, 1] / plane[1, 1]  # the user's second effect is the turned one plus this much of the first

        def chart(z: np.ndarray) -> np.ndarray:
            first, second = z[:2] ** 2
            return restore(np.concatenate([[first, second * math.sin(t) - lean * first, second * math.cos(t)], z[2:]]))

        sds = [turned[0], math.hypot(lean * turned[0] + turned[1], turned[2])]
        return _surface(coordinates, np.concatenate([np.sqrt(sds), turned[3:]]), chart)

    return Axis(position, math.sin, hold, (-_QUARTER, _QUARTER))


def _surface(coordinates: np.ndarray, start: np.ndarray, chart: Callable[[np.ndarray], np.ndarray]) -> Surface:
    return Surface(coordinates, start, lambda z: (chart(z), slopes(chart, z)))


def _orthogonalised(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A complete QR with no negative number on R's diagonal."""
    q, r = np.linalg.qr(matrix, mode="complete")
    signs = np.ones(len(q))
    signs[: min(r.shape)] = np.where(np.diag(r) < 0, -1, 1)
    return q * signs, r * signs[:, None]


def _turned(
    component: Component, rows: np.ndarray, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """An unstructured covariance on orthonormal axes, of which the first span `rows`.

    Returns `rows` on those axes as columns, the entries of the Cholesky factor there, and the map from these to θ.
    """
    structure = component.effects.structure
    axes, plane = _orthogonalised(rows.T)
    factor, lower = structure.factor(theta[component.coordinates]), np.tril_indices(structure.size)
    signs = np.where(np.diag(factor) < 0, -1, 1)

    def restore(entries: np.ndarray) -> np.ndarray:
        return np.asarray((_orthogonalised((axes @ structure.factor(entries)).T)[1].T * signs)[lower])

    return plane, _orthogonalised((axes.T @ factor).T)[1].T[lower], restore
