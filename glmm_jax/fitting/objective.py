"""The log likelihood and its gradient as a function of θ."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.binding import Piece, Problem
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Rule, count_points
from glmm_jax.fitting import batches
from glmm_jax.fitting.batch_kernel import Outcome
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.point import Point
from glmm_jax.fitting.priors import bind_prior
from glmm_jax.fitting.runner import Request, Runner
from glmm_jax.fitting.threads import one_blas_thread, usable_cores

_COMPILING = 5e8  # rows times points that take about as long as compiling does


class KnownBlock(NamedTuple):
    """Entries of θ whose curvature has a closed form, so that no differences need be taken along them."""

    places: np.ndarray
    information: Callable[[np.ndarray], np.ndarray | None]  # of θ; None where it cannot be computed well


class Objective:
    """Use as a context manager, in 64-bit mode. Evaluations start from an earlier point's modes."""

    def __init__(
        self,
        model: Model,
        parameters: Parameters,
        data: GroupedData,
        log_prior: Callable[[Any], Any] | None,
        snug: bool = False,
    ) -> None:
        self.model, self.data, self.evaluations = model.reparameterised(parameters.to_params, parameters.key), data, 0
        self.on_evaluation: Callable[[Point], None] = lambda point: None
        self.known: KnownBlock | None = None
        self._theta = parameters.start.astype(data.dtype)
        self._runner, self._held = Runner(self.model, self._theta, data, snug), ExitStack()
        self.prior = None if log_prior is None else bind_prior(log_prior, parameters, self._theta)
        self.weights: np.ndarray = np.asarray(data.weights)
        self.n_subjects = int(np.count_nonzero(self.weights))
        # What the sample size is to the likelihood's shape: the levels of the largest factor.
        self.n_groups = max(map(len, data.factors.subject.values())) if data.factors else self.n_subjects
        self.n_groups -= data.n_stand_ins
        self._n_rows = max(data.n_rows, self.n_subjects)
        plain = on_cpu() and data.split is None
        self._may_tighten, self._wasted = plain and not snug and self._runner.padded_rows > 4 * self._n_rows, 0

    def __enter__(self) -> Objective:
        if self._runner.with_scores and not self.data.crossed:  # otherwise some matrices are large enough for threads
            self._held.enter_context(one_blas_thread())
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._runner.close()

    @property
    def problem(self) -> Problem:
        return self._runner.problem

    def scores_inform(self, size: int) -> bool:
        """Whether the scores tell of the curvature in `size` parameters. Nested and crossed data may have too few."""
        return self.problem.order is None or self.n_subjects >= 4 * size

    def negligible(self, point: Point) -> float:
        """A gain that is not worth having: far below any test's resolution, and above the rounding of a sum."""
        rounding = 10 * float(np.finfo(self.data.dtype).eps) * abs(point.value)
        return max(min(1e-5 * self.n_groups**0.5, 2e-3), rounding)

    def cost(self, rule: Rule) -> int:
        """Rows times points."""
        return self._n_rows * self.count_points(rule)

    def count_points(self, rule: Rule) -> int:
        return count_points(rule, self.model.coordinates.size, self.problem.order.depth if self.problem.order else 1)

    def batch_sizes(self) -> list[tuple[Piece, int]]:
        """Each piece with the tiles in one call of its compiled code; nothing if a call cannot take several θ."""
        pieces = {work.piece.block: (work.piece, len(work.weights)) for work in self._runner.work}
        return list(pieces.values()) if self._runner.with_scores and self.data.split is None else []

    def __call__(self, theta: np.ndarray, near: Point, rule: Rule | None = None) -> Point:
        return next(self.many([theta], near, rule))

    def many(self, thetas: Sequence[np.ndarray], near: Point, rule: Rule | None = None) -> Iterator[Point]:
        """Several points: together on small data, so that every core has work, and one at a time on large."""
        runner = self._runner_for(rule := rule or near.rule, len(thetas))
        starts, at_once = _starts(runner, near), max(8 * runner.workers // len(runner.work), 1)
        at_once = 1 if self.data.spans_processes else at_once  # their numbers of cores may differ
        for first in range(0, len(thetas), at_once):
            requests = [Request(theta[None], starts) for theta in thetas[first : first + at_once]]
            yield from self._points(runner, requests, rule, Effort())

    def gradients(self, thetas: np.ndarray, near: Point, effort: Effort = Effort()) -> np.ndarray:
        """A row for each row of `thetas`; NaN where it fails. Nothing else is kept, and on small data calls are few."""
        runner, found = self._runner_for(near.rule, len(thetas)), np.full(thetas.shape, np.nan)
        size = max(min(runner.copies, -(-len(thetas) // usable_cores())), 1)
        starts = list(map(batches.repeated, _starts(runner, near), runner.work, strict=True))
        requests = [Request(thetas[first : first + size], starts) for first in range(0, len(thetas), size)]
        for k, total in enumerate(runner(requests, near.rule, effort, keep=False)[0] if requests else ()):
            if np.isfinite((point := self._point(runner, thetas[k], near.rule, total, [])).value):
                found[k] = point.gradient
        return found

    def from_modes(self, theta: np.ndarray, rule: Rule, modes: Sequence[Any], effort: Effort = Effort()) -> list[Point]:
        """One point for each set of starting modes, as `Runner.starts` takes them."""
        runner = self._runner_for(rule, len(modes))
        return self._points(runner, [Request(theta[None], runner.starts(x)) for x in modes], rule, effort)

    def _runner_for(self, rule: Rule, count: int) -> Runner:
        """Small data in a full tile are mostly padding. Once that has cost what compiling would, they get their own."""
        self._wasted += count * self.count_points(rule) * (self._runner.padded_rows - self._n_rows)
        if self._may_tighten and self._wasted > _COMPILING:
            self._held.callback(self._runner.close)
            self._runner, self._may_tighten = Runner(self.model, self._theta, self.data, snug=True), False
        return self._runner

    def _points(self, runner: Runner, requests: list[Request], rule: Rule, effort: Effort) -> list[Point]:
        found = zip(requests, *runner(requests, rule, effort), strict=True)
        return [self._point(runner, request.thetas[0], rule, total, outcomes) for request, total, outcomes in found]

    def _point(
        self, runner: Runner, theta: np.ndarray, rule: Rule, total: np.ndarray, outcomes: list[Outcome]
    ) -> Point:
        (log_prior,), (slope,) = self.prior(theta[None].astype(self.data.dtype)) if self.prior else ([0.0], [0.0])
        with np.errstate(all="ignore"):
            value, gradient = float(total[0]) + float(log_prior), total[1:] + np.asarray(slope)
            value = value if np.isfinite(value) and np.isfinite(gradient @ gradient) else -np.inf
        point = Point(theta, rule, value, gradient, float(log_prior), outcomes, runner.work, self.data.spans_processes)
        self.evaluations += 1
        self.on_evaluation(point)
        return point


def _starts(runner: Runner, near: Point) -> list[Any]:
    return [out.mode for out in near.outcomes] if near.work is runner.work else runner.starts(near.per_subject("mode"))
