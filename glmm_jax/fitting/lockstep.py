"""Quasi-Newton ascents of many responses, a step at a time for all of them, and their curvatures.

This is the easy road only. Whatever resists is left for `estimate`, which knows about saddles, ridges and plateaus.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from glmm_jax.engine.mode_search import NEARBY
from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.metrics import inverse_root, units
from glmm_jax.fitting.stack import Points, Stack

_MAX_STEPS = 40
_STEP = 3e-6  # of a difference, in standard errors: so short that one side will do
_MAX_ASYMMETRY = 1e-4  # of the measured curvature; more means that the gradient is too noisy for that step
_FAR = 25.0  # a logarithm at which the limit is reached, while the slope still stands clear of rounding
_FIRST_LEAP = 3.0


class Runaway(NamedTuple):
    """The logarithm of a parameter at whose end, in this direction, the model becomes a simpler one."""

    coordinate: int
    direction: int


class Lockstep:
    """`points`, `rules` and `information` hold each response's state. Methods take the responses to work on."""

    def __init__(self, stack: Stack, starts: np.ndarray, rule: Rule, runaway: Runaway | None) -> None:
        self.stack, self.runaway, count = stack, runaway, len(starts)
        self.points = stack(np.arange(count), starts, rule, stack.layout.cold_modes(count))
        self.rules = [rule] * count
        self.free = stack.free.copy()
        self.information = self._from_scores(self.points)
        self._next_leap = np.full(count, _FIRST_LEAP)

    def by_rule(self, which: np.ndarray) -> Iterator[tuple[Rule, np.ndarray]]:
        groups: dict[Rule, list[int]] = {}
        for k in which.tolist():
            groups.setdefault(self.rules[k], []).append(k)
        return ((rule, np.array(members)) for rule, members in groups.items())

    def root(self, which: np.ndarray, damping: np.ndarray | float = 0.0) -> np.ndarray:
        """W with W Wᵀ = B⁻¹ in the free coordinates, and zero in the others."""
        free, eye = self.free[which], np.eye(self.free.shape[1])
        matrix = self.information[which] + np.expand_dims(damping, -1) * eye
        return inverse_root(np.where(free[:, :, None] & free[:, None], matrix, eye)) * free[:, :, None]

    def newton(self, which: np.ndarray, damping: np.ndarray | float = 0.0) -> np.ndarray:
        root = self.root(which, damping)
        return np.einsum("rij,rj->ri", root, np.einsum("rij,ri->rj", root, self.points.gradient[which]))

    def decrement(self, which: np.ndarray) -> np.ndarray:
        return (self.newton(which) * self.points.gradient[which]).sum(1)

    def ascend(self, which: np.ndarray, rule: Rule, tolerance: float) -> None:
        """Until the Newton decrement is below `tolerance`, or no step helps."""
        points, length = self.points, np.ones(len(self.free))
        for _ in range(_MAX_STEPS + 2 * self.free.shape[1]):
            self._leap(which, rule)
            theta, gradient, value = points.theta[which], points.gradient[which], points.value[which]
            # Damping by the slope keeps each coordinate within reach, and vanishes at the maximum.
            reach = units(theta)
            step = self.newton(which, np.abs(gradient) / reach)
            # Where a standard error is large beside its parameter, the curvature changes within a small part of it.
            closeness = np.clip(tolerance / (2 * step / reach) ** 2, 1e-4, 1).min(1)
            going = ((step * gradient).sum(1) >= tolerance * closeness) & (length[which] > 1e-4)
            if not going.any():
                return
            which, theta, gradient, value = which[going], theta[going], gradient[going], value[going]
            # A scale that leapt over zero would end at the mirror image of its maximum.
            step, reach = step[going], reach[going]
            reach = np.where((step * theta < 0) & (np.abs(theta) > 0.3), 0.8 * np.abs(theta), reach)
            step *= (length[which] / np.maximum(np.abs(step / reach).max(1), 1))[:, None]
            trial = self.stack(which, theta + step, rule, points.modes(which))
            slope, gain = (step * gradient).sum(1), trial.value - value
            # Where rounding hides the gain, a slope that has fallen shows it.
            hidden = (gain > -1e-13 * np.abs(value)) & (np.abs((step * trial.gradient).sum(1)) < 0.9 * slope)
            better = (gain > 1e-4 * slope) | hidden
            length[which] = np.where(better, 1, length[which] * np.clip(0.5 * slope / (slope - gain), 0.1, 0.5))
            trial = trial.take(better)
            self._learn(which[better], trial, step[better], gradient[better] - trial.gradient, gain[better])
            points.put(which[better], trial)

    def measure(self, which: np.ndarray, rule: Rule) -> np.ndarray:
        """Set the information from differences of the gradient. True where it is accurate and positive definite."""
        here, free, size = self.points.take(which), self.free[which], self.free.shape[1]
        both, eye = free[:, :, None] & free[:, None], np.eye(size)
        # The symmetric root of the scale-free matrix leaves held coordinates out of the others' directions.
        root = self.root(which)
        scale = np.where(free, np.linalg.norm(root, axis=2), 1)
        left, values, _ = np.linalg.svd(root / scale[:, :, None])
        basis = np.where(both, scale[:, :, None] * (left * values[:, None]) @ left.swapaxes(1, 2), 0)
        basis /= np.maximum(np.abs(basis / units(here.theta)[:, :, None]).max(1, keepdims=True), 1)
        thetas = (here.theta[:, None] + _STEP * basis.swapaxes(1, 2)).reshape(-1, size)
        moved = self.stack(which.repeat(size), thetas, rule, self.points.modes(which.repeat(size)), NEARBY)
        computed = np.isfinite(moved.value).reshape(-1, size).all(1)
        curvature = (here.gradient[:, None] - moved.gradient.reshape(-1, size, size)) @ basis / _STEP
        curvature = np.where(both & computed[:, None, None], curvature, eye)
        values, vectors = np.linalg.eigh((curvature + curvature.swapaxes(1, 2)) / 2)
        dual = np.linalg.pinv(np.where(both, basis, eye)).swapaxes(1, 2) @ vectors
        self.information[which] = (dual * np.abs(values)[:, None]) @ dual.swapaxes(1, 2)
        smooth = np.abs(curvature - curvature.swapaxes(1, 2)).max((1, 2)) < _MAX_ASYMMETRY * values[:, 0]
        return computed & smooth & (values[:, 0] > 0.01) & (values[:, -1] < 100)

    def at_limit(self, which: np.ndarray) -> np.ndarray:
        return (self.free != self.stack.free)[which].any(1)

    def confirm_limit(self, which: np.ndarray, rule: Rule) -> np.ndarray:
        """False where a response went to the limit and should not have. It is brought back, for good."""
        confirmed = ~self.at_limit(which)
        if self.runaway is None or confirmed.all():
            return confirmed
        (j, direction), far = self.runaway, which[~confirmed]
        here = self.points.take(far)
        here.theta[:, j] -= direction
        # Towards a limit the slope falls as exp(-θ), which rounding error would not.
        nearer = self.stack(far, here.theta, rule, here.subjects.mode).gradient[:, j]
        rising = (direction * nearer > 0) & (np.abs(np.e * here.gradient[:, j] / nearer - 1) < 0.1)
        confirmed[~confirmed] = rising
        if (back := far[~rising]).size:
            theta = self.points.theta[back]
            theta[:, j] = direction * self._next_leap[back]
            self.points.put(back, self.stack(back, theta, rule, self.points.modes(back)))
            self.free[back, j], self._next_leap[back] = True, np.inf
            self.information[back] = self._from_scores(self.points.take(back), back)
        return confirmed

    def _leap(self, which: np.ndarray, rule: Rule) -> None:
        """An ascent gains one unit of a runaway logarithm a step. Try its far end instead, and hold it there."""
        if self.runaway is None:
            return
        points, (j, direction) = self.points, self.runaway
        outward = direction * points.theta[which, j] > self._next_leap[which]
        which = which[self.free[which, j] & outward & (direction * points.gradient[which, j] > 0)]
        if which.size:
            theta = points.theta[which]
            self._next_leap[which], theta[:, j] = direction * theta[:, j] + 1, direction * _FAR
            trial = self.stack(which, theta, rule, points.modes(which))
            better = (trial.value > points.value[which]) & (direction * trial.gradient[:, j] > 0)
            points.put(which[better], trial.take(better))
            self.free[which[better], j] = False

    def _from_scores(self, points: Points, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        eye = np.eye(self.free.shape[1])
        products = np.where(np.isfinite(points.value)[:, None, None], points.score_products, eye)
        diagonal = np.diagonal(products, axis1=1, axis2=2)
        # Few subjects cannot span the parameters, and a score of zero says nothing.
        ridge = 0.1 * diagonal if self.stack.objective.n_subjects < 2 * len(eye) else 0
        return products + np.where((diagonal > 1e-24) & self.free[which], ridge, 1)[:, None] * eye

    def _learn(self, which: np.ndarray, new: Points, s: np.ndarray, y: np.ndarray, gain: np.ndarray) -> None:
        """BFGS. Far from the maximum it starts again from the scores, scaled to agree with the last step."""
        y = y * self.free[which]
        products, curvature = self._from_scores(new, which), (s * y).sum(1)
        agreement = curvature / np.einsum("ri,rij,rj->r", s, products, s)
        renew = (gain > 0.5) & (agreement > 0.02) & (agreement < 50)
        products *= np.where(gain > 5, agreement, 1)[:, None, None]  # nearer in, one step misjudges their scale
        old = np.where(renew[:, None, None], products, self.information[which])
        predicted = np.einsum("rij,rj->ri", old, s)
        expected = (s * predicted).sum(1)
        # Powell's damping: where log L is flat or curves upward, the next step is longer, and B stays definite.
        share = np.where(curvature < 0.1 * expected, 0.9 * expected / (expected - curvature), 1)[:, None]
        y = share * y + (1 - share) * predicted
        updated = old + _outer(y, (s * y).sum(1)) - _outer(predicted, expected)
        self.information[which] = np.where(np.isfinite(updated).all((1, 2), keepdims=True), updated, old)


def _outer(vectors: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    return vectors[:, :, None] * (vectors / divisors[:, None])[:, None]
