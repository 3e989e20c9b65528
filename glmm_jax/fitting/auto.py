"""Choosing the cheapest rule that is accurate enough, by comparing each with the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from glmm_jax.engine.points import MAX_NODES
from glmm_jax.engine.proposals import Gaussian
from glmm_jax.engine.rules import Importance, Quadrature, Rule, key_words
from glmm_jax.fitting.metrics import Metric
from glmm_jax.fitting.objective import Objective, Point

_MAX_POINTS = 2**17
_MAX_GRID_EFFECTS = 4
_FIRST_DRAWS = 256
_DOUBLING = (1, 3, 7, 15, 31, 63, 127, 255, 511, MAX_NODES)
_SLOWER = (1, 3, 5, 7, 11, 15, 23, 31, 47, 71)  # in three or four dimensions, doubling costs 8 or 16 times as much


@dataclass(frozen=True, eq=False)
class Auto:
    """Let `fit` choose the rule: Laplace, then quadrature with 3, 7, 15, ... nodes, or sampling in many dimensions.

    It stops when the next rule would move no estimate by more than `tolerance` standard errors, and the log
    likelihood by under `tolerance / 2` for each 1,000 subjects (or for fewer). Under sampling the first test decides.
    Nested factors climb the same ladder, level by level. Crossed factors stay with Laplace.

    Args:
        tolerance: in standard errors.
        budget: the most rows times points that one evaluation of the likelihood may take.
        key: the JAX random key for importance sampling; that of seed 0 if not given.
    """

    tolerance: float = 0.02
    budget: float = 2e9
    key: Any = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "budget"):
            if not (isinstance(value := getattr(self, name), int | float | np.number) and value > 0):
                raise ValueError(f"{name} must be a positive number, not {value!r}.")
        key_words(self.key)


class Ladder:
    """After `climb`, `error` estimates what is left in the log likelihood, and `stopped_short` tells of the budget."""

    first_rule = Quadrature(1)  # Laplace, in the program that the later rungs use

    def __init__(self, auto: Auto, objective: Objective) -> None:
        self._auto, self._objective = auto, objective
        self._size, order = objective.model.coordinates.size, objective.problem.order
        # For each nested level, a grid over one or two effects is no larger than the draws.
        self._by_grid = self._size <= _MAX_GRID_EFFECTS or (order is not None and max(order.sizes) <= 2)
        self._value_tolerance = auto.tolerance / 2 * max(objective.weights.sum() / 1000, 1)
        self._nodes = _DOUBLING if self._size <= 2 else _SLOWER
        self._changes: dict[Rule, float] = {}
        self.error, self.stopped_short = np.nan, False
        self._easily_confirmed: Point | None = None
        self._before_last: Rule | None = None
        self.failed: Point | None = None  # a finer rule that could not be computed

    def climb(self, point: Point, metric: Metric) -> Point:
        """The same θ under the lowest rule, from the present one up, that the next one confirms."""
        if self._still_confirmed(point):
            return point
        self.error, self.stopped_short, self.failed = np.nan, False, None
        if not self._by_grid and point.rule == self.first_rule and self._is_gaussian(point, metric):
            return point
        coarser, rule = None, self._next(point.rule)
        while rule is not None:
            finer = self._objective(point.theta, point, rule)
            if not np.isfinite(finer.value):
                self.error, self.failed = np.nan, finer
                return point
            settled, self.error = self._compare(point, finer, metric)
            if settled and rule == Quadrature(3) and self.error > 1e-6 * self._value_tolerance:
                # Three nodes can share Laplace's leading error, as they do for counts: ask the rule after them.
                rule = self._next(rule)
            elif settled:
                easily = self.error < self._value_tolerance / 2 and not self._moves_estimates(point, finer, metric, 0.5)
                self._easily_confirmed = point if easily else None
                return point
            else:
                coarser, point = point, self._try_sinh(point, finer) or finer
                rule = self._next(point.rule)
        self._judge_last(point, coarser, metric)
        return point

    def _judge_last(self, point: Point, coarser: Point | None, metric: Metric) -> None:
        """With no finer rule to be had, the rule before bounds the error, loosely."""
        self._before_last = coarser.rule if coarser else self._before_last
        self.error, self.stopped_short = np.nan, True
        if self._before_last is not None:
            coarser = coarser or self._objective(point.theta, point, self._before_last)
            if np.isfinite(coarser.value):
                settled, self.error = self._compare(coarser, point, metric)
                self.stopped_short = not settled
        if isinstance(point.rule, Importance):
            self.error = sampling_error(point, self._objective.weights)

    def _still_confirmed(self, point: Point) -> bool:
        """A rule's error changes slowly with θ, so one with room to spare needs no second, costly check nearby.

        With few subjects a standard deviation can double for little gain, and Laplace's error goes as its fourth power.
        """
        earlier = self._easily_confirmed
        if earlier is None or earlier.rule != point.rule or self._objective.n_subjects < 1000:
            return False
        return abs(point.value - earlier.value) < 0.005 * self._objective.weights.sum()

    def widen(self, point: Point) -> Point:
        """Move to a rule that reaches distant modes, where one is affordable."""
        rule = Quadrature(127, "sinh")
        wide_enough = isinstance(point.rule, Quadrature) and point.rule.grid == "sinh" and point.rule.nodes >= 127
        if self._affordable(rule) and not wide_enough:
            return self._objective(point.theta, point, rule)
        return point

    def _affordable(self, rule: Rule) -> bool:
        return self._objective.count_points(rule) <= _MAX_POINTS and self._objective.cost(rule) <= self._auto.budget

    def _next(self, rule: Rule) -> Rule | None:
        if isinstance(rule, Quadrature) and self._by_grid:
            finer = [Quadrature(nodes, rule.grid) for nodes in self._nodes if nodes > rule.nodes]
            if finer and self._affordable(finer[0]):
                return finer[0]
            if self._size <= 2:
                return None
        inner = self._objective.count_points(Importance(_FIRST_DRAWS)) // _FIRST_DRAWS
        draws = 2 << (self._objective.count_points(rule) // inner).bit_length()
        sampled = Importance(max(_FIRST_DRAWS, draws), self._auto.key)
        return sampled if self._affordable(sampled) else None

    def _change(self, point: Point, finer: Point) -> np.ndarray:
        return self._objective.weights * (finer.per_subject("log_likelihood") - point.per_subject("log_likelihood"))

    def _moves_estimates(self, point: Point, finer: Point, metric: Metric, share: float = 1) -> bool:
        """√(ΔgᵀB⁻¹Δg) bounds the shift, in standard errors, of every parameter and function of them."""
        change = finer.gradient - point.gradient
        return bool(change @ metric.solve(change) > (share * self._auto.tolerance) ** 2)

    def _compare(self, point: Point, finer: Point, metric: Metric) -> tuple[bool, float]:
        steady, change = not self._moves_estimates(point, finer, metric), self._change(point, finer)
        if isinstance(point.rule, Importance):
            return steady, sampling_error(point, self._objective.weights)
        if isinstance(finer.rule, Importance):
            noise, difference = sampling_error(finer, self._objective.weights), abs(change.sum())
            return steady and difference < max(2 * noise, self._value_tolerance), float(np.hypot(difference, noise))
        # Errors of opposite sign must not cancel, and a slow sequence has further to go than its last step.
        self._changes[point.rule] = float(np.abs(change).sum())
        error = self._changes[point.rule] / (1 - min(self._rate(point.rule), 0.75))
        return steady and error < self._value_tolerance, max(error, np.spacing(abs(point.value)))

    def _rate(self, rule: Any) -> float:
        """By what factor the last rung cut the change."""
        fewer = [nodes for nodes in self._nodes if 3 <= nodes < rule.nodes]
        earlier = self._changes.get(Quadrature(fewer[-1], rule.grid)) if fewer else None
        return self._changes[rule] / earlier if earlier else 0.0

    def _try_sinh(self, point: Point, finer: Point) -> Point | None:
        """Gauss-Hermite is slow on heavy tails. When doubling stops paying, see whether the other grid does better."""
        if not (isinstance(rule := point.rule, Quadrature) and isinstance(finer.rule, Quadrature)):
            return None
        coarse, fine = Quadrature(max(rule.nodes, 3), "sinh"), Quadrature(finer.rule.nodes, "sinh")
        if rule.grid == "sinh" or rule.nodes < 15 or self._rate(rule) < 0.2:
            return None
        points = [self._objective(point.theta, point, rule) for rule in (coarse, fine)]
        self._changes[coarse] = float(np.abs(self._change(*points)).sum())
        return points[1] if self._changes[coarse] < 2 * self._changes[point.rule] else None

    def _is_gaussian(self, point: Point, metric: Metric) -> bool:
        """Where Laplace is exact, a normal proposal confirms it without noise. Student's t would only add some."""
        probe = Importance(64, self._auto.key, proposal=Gaussian())
        if not self._affordable(probe) or not np.isfinite((finer := self._objective(point.theta, point, probe)).value):
            return False
        error = float(np.abs(self._change(point, finer)).sum())
        if error > self._value_tolerance / 10 or self._moves_estimates(point, finer, metric):
            return False
        self.error = max(error, np.spacing(abs(point.value)))
        return True


def sampling_error(point: Point, weights: np.ndarray) -> float:
    """The root mean square error of the total: independent noise, and the bias of the log of an unbiased estimate."""
    errors = np.where(weights > 0, point.per_subject("standard_error"), 0)
    rms = np.hypot(np.sqrt(((weights * errors) ** 2).sum()), (weights * errors**2).sum() / 2)
    return max(float(rms), np.spacing(abs(point.value)))
