"""Running estimates of the information matrix B ≈ -∇² log L, which turn a gradient into a step."""

from collections import deque

import numpy as np

from glmm_jax.fitting.objective import Objective, Point


def units(theta: np.ndarray) -> np.ndarray:
    """Each parameter's own size: the only scale there is where the likelihood is flat."""
    return 1 + np.abs(theta)


def inverse_root(information: np.ndarray) -> np.ndarray:
    """W with Wᵀ B W = I. Eigenvalues are found on a scale-free matrix, and kept positive."""
    scale = np.sqrt(np.abs(np.diagonal(information, axis1=-2, axis2=-1)))[..., None]
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(information / scale.swapaxes(-1, -2) / scale)
    return vectors / np.sqrt(np.maximum(np.abs(values), 1e-14))[..., None, :] / scale


class Metric:
    """Limited-memory BFGS, for more parameters than a dense matrix can hold."""

    def __init__(self, point: Point, objective: Objective) -> None:
        self._pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=20)
        self._first_scale = 1 / max(float(np.linalg.norm(point.gradient)), 1.0)
        self._boost = np.ones(len(point.theta))

    def reach(self, point: Point) -> np.ndarray:
        """How far each parameter may move in one step: its own size, and more while its slope stays the same.

        One that may be a logarithm on a plateau gets less: it would leap to where nothing but rounding is left.
        """
        size = units(point.theta)
        on_plateau = (size < 50) & (np.abs(point.gradient) * size < 1)
        return np.where(on_plateau, np.minimum(size, 2), size) * self._boost

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """B⁻¹ g."""
        step, shares = gradient.copy(), []
        for s, y in reversed(self._pairs):
            shares.append(s @ step / (s @ y))
            step -= shares[-1] * y
        if self._pairs:
            s, y = self._pairs[-1]
            step *= (s @ y) / (y @ y)
        else:
            step *= self._first_scale
        for (s, y), share in zip(self._pairs, reversed(shares), strict=True):
            step += (share - y @ step / (s @ y)) * s
        return step

    def step(self, point: Point) -> np.ndarray:
        return self.solve(point.gradient)

    def decrement(self, point: Point) -> float:
        """gᵀB⁻¹g: the squared distance to the maximum, in standard errors."""
        return float(point.gradient @ self.solve(point.gradient))

    def update(self, old: Point, new: Point) -> None:
        s, y = new.theta - old.theta, old.gradient - new.gradient
        held_back = (2 * np.abs(s) > self.reach(old)) & (2 * np.abs(y) < np.abs(old.gradient))
        self._boost = np.where(held_back, 4 * self._boost, 1)
        if s @ y > 1e-3 * abs(s @ old.gradient):
            self._pairs.append((s, y))


class DenseMetric(Metric):
    """BFGS on top of the outer product of the subjects' scores, which knows the parameters' scales from the start.

    Far from the optimum that base is renewed at every step. Near it the base stays, for scores vanish at a boundary.
    """

    def __init__(self, point: Point, objective: Objective) -> None:
        super().__init__(point, objective)
        self._objective, self._measured = objective, False
        self._fading = np.zeros(len(point.theta), bool)
        self.information = np.eye(len(point.theta)) / self._first_scale
        self._renew(point)

    def reset(self, point: Point, information: np.ndarray) -> None:
        """Start again from a measured curvature."""
        self.information, self._measured = information, True
        self._fading[:] = False
        if self.decrement(point) > 0.1:  # far from flat, so Newton's step is to be trusted whatever its length
            self._boost *= np.maximum(2 * np.abs(self.solve(point.gradient)) / self.reach(point), 1)

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        root = inverse_root(self.information)
        return root @ (root.T @ gradient)

    def parked(self, point: Point) -> np.ndarray:
        """The parameters that are running off to a boundary, with next to nothing left to gain.

        They stay where they are. Further on, a density such as a gamma's of shape 1e12 is all rounding error, and
        an ascent would climb that.
        """
        slope, step = np.abs(point.gradient), np.abs(self.solve(point.gradient))
        little = self._objective.negligible(point)
        spent = (slope * step < little) | (self._fading & (slope < little))
        return (spent & (step > 0.02 * units(point.theta))) | (slope * self.reach(point) < 1e-12)

    def decrement(self, point: Point) -> float:
        moving = ~self.parked(point)
        return float(np.sum((point.gradient[moving] @ inverse_root(self.information[np.ix_(moving, moving)])) ** 2))

    def step(self, point: Point) -> np.ndarray:
        """The quasi-Newton step. A parameter that would go too far is damped alone, so the others keep their pace."""
        reach, moving = self.reach(point), ~self.parked(point)
        reach, gradient, damped = reach[moving], point.gradient[moving], self.information[np.ix_(moving, moving)]
        step = np.zeros(len(moving))
        for _ in range(4):
            root = inverse_root(damped)
            step[moving] = root @ (root.T @ gradient)
            excess = np.abs(step[moving]) / reach
            if excess.max(initial=0) <= 1:
                break
            worst = excess.argmax()
            damped[worst, worst] += (1.1 * excess[worst] - 1) / (root[worst] @ root[worst])
        return step

    def update(self, old: Point, new: Point) -> None:
        newest = self._pairs[-1] if self._pairs else None
        super().update(old, new)
        learnt = bool(self._pairs) and self._pairs[-1] is not newest
        s, gain = new.theta - old.theta, new.value - old.value
        faded = (np.abs(s) > 0.2) & (1.5 * np.abs(new.gradient) < np.abs(old.gradient))
        self._fading = np.where(s == 0, self._fading, faded)
        if gain > 1 and s @ self.information @ s > 100 * (s @ old.gradient):
            # The line search went a hundred times further than told: scores inflated by a gross misfit say nothing.
            self.information = np.diag(np.abs(new.gradient) / self.reach(new))
            self._pairs.clear()
        elif learnt and (gain < 0.5 or self._measured or not self._renew(new)):
            self._absorb(*self._pairs[-1])

    def _renew(self, point: Point) -> bool:
        products = point.score_products
        if products is None or not self._objective.scores_inform(len(products)) or not np.isfinite(products).all():
            return False
        diagonal = np.diag(products)
        # Few subjects cannot span the parameters, and a score of zero says nothing.
        ridge = 0.1 * diagonal if self._objective.n_subjects < 2 * len(diagonal) else 0
        products = products + np.diag(np.where(diagonal > 1e-24, ridge, 1))
        agreement = 1.0
        if self._pairs:
            s, y = self._pairs[-1]
            agreement = (s @ y) / (s @ products @ s)
        if not 0.02 < agreement < 50:
            return False
        self.information = agreement * products
        for s, y in list(self._pairs)[-3:]:
            self._absorb(s, y)
        return True

    def _absorb(self, s: np.ndarray, y: np.ndarray) -> None:
        predicted = self.information @ s
        if s @ predicted > 0:
            self.information = (
                self.information + np.outer(y, y / (s @ y)) - np.outer(predicted, predicted / (s @ predicted))
            )
