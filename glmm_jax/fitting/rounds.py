"""A whole fit: ascend, settle the rule, look for other modes, measure the curvature, and go round until all agree."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from glmm_jax.engine.failures import describe_missing
from glmm_jax.engine.pure import Pure
from glmm_jax.engine.rules import Importance, Laplace, Quadrature, Rule
from glmm_jax.engine.status import describe, has_value
from glmm_jax.fitting import plateaus
from glmm_jax.fitting.ascent import ascend
from glmm_jax.fitting.auto import Auto, Ladder, sampling_error
from glmm_jax.fitting.folds import FoldWatch
from glmm_jax.fitting.information import MANY_GROUPS, Information, first_metric, measure
from glmm_jax.fitting.metrics import DenseMetric, Metric
from glmm_jax.fitting.objective import Objective, Point
from glmm_jax.fitting.other_modes import search_again
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.records import MAX_DENSE, Estimate
from glmm_jax.fitting.resuming import Trail

_CONVERGED = 1e-4  # a Newton decrement that leaves every estimate within 0.01 standard errors of the maximum
_MAX_ROUNDS = 20
_COSTLY = 10**6  # rows times points, from which a fit that will not settle is given up sooner


class Rounds:
    def __init__(
        self,
        objective: Objective,
        parameters: Parameters,
        method: Rule | Auto,
        climb: Callable[..., tuple[Point, int]],
        max_steps: int,
        trail: Trail,
        point: Point | None = None,
    ) -> None:
        self.objective, self.parameters, self.climb, self.steps_left = objective, parameters, climb, max_steps
        if isinstance(method, Auto) and objective.data.crossed:
            method = Laplace()
        self.ladder = Ladder(method, objective) if isinstance(method, Auto) else None
        data, size = objective.data, len(parameters.start)
        start, self.resumes_near_maximum = trail.start

        # Laplace's approximation leads most of the way to the maximum under a costly grid, in the same program.
        self.last_rule: Rule | None = None
        if isinstance(method, Quadrature) and objective.count_points(method) > 20 and objective.cost(method) > _COSTLY:
            self.last_rule = method if climb is ascend and max_steps > 100 and not self.resumes_near_maximum else None
        rule = Ladder.first_rule if isinstance(method, Auto) or self.last_rule else method
        self.point = point or self._first_point(start, rule)
        self.metric = self._first_metric()
        # Standard errors are measured where the ascent stops, and vary less with θ the more subjects there are.
        self.tolerance = float(np.clip(1e-11 * objective.n_groups, 1e-10, 1e-6))
        self.limit = _CONVERGED
        # With many groups log L is so nearly quadratic that the last Newton step needs no evaluation.
        self.extrapolates = objective.n_groups >= MANY_GROUPS and climb is ascend and objective.prior is None
        if self.extrapolates and size <= MAX_DENSE:
            self.tolerance = min(5e-10 * objective.n_groups, 1e-5)
        if data.dtype == np.float32:
            self.tolerance, self.limit = _CONVERGED, 100 * _CONVERGED
        self.multimodal = np.zeros(data.n_subjects, bool)
        self.information: Information | None = None
        self.flat: dict[int, plateaus.Flatness] = {}
        self.at_saddle = self.trapped = False

    def run(self) -> Estimate:
        if self.ladder is not None:
            self._ascend(np.inf if self.resumes_near_maximum else 0.1)
            self._climb_ladder()
        elif self.last_rule is not None:
            self._approach(self.last_rule)
        searches = 0 if self.objective.model.concave else 3
        for round_ in range(_MAX_ROUNDS):
            moved = self._ascend(self.tolerance)
            if searches:
                searches = searches - 1 if self._take_better_modes() else 0
                if searches:
                    continue
            self._measure()
            patience = _MAX_ROUNDS - 2 if self.objective.cost(self.point.rule) < _COSTLY else 5
            last = round_ >= patience or not self.steps_left or self.trapped
            short = self.metric.decrement(self.point) > min(10 * self.tolerance, self.limit / 2)
            unfinished = short and self.climb is ascend and (moved or not round_)
            if not last and (self._leave_false_maximum() or unfinished):
                continue
            if self.ladder is None or not self._climb_ladder():
                break
        else:
            self._measure()
        return self._result()

    def _first_point(self, start: np.ndarray, rule: Rule) -> Point:
        point = self._usable(*self.objective.from_modes(start, rule, [None]))
        if start.all() or isinstance(self.objective.model.log_likelihood, Pure):
            return point
        # Unlike our own families, some libraries' gradients are wrong at a logit of exactly zero.
        nudged = self.objective(start + 1e-30 * np.sqrt(np.arange(2, len(start) + 2)), point)
        return nudged if np.isfinite(nudged.value) else point

    def _approach(self, rule: Rule) -> None:
        start = self.point
        self._ascend(1.0)
        self.point = self.objective(self.point.theta, self.point, rule)
        if not np.isfinite(self.point.value):
            self.point = self._usable(self.objective(start.theta, start, rule))
            self.metric = self._first_metric()

    def _usable(self, start: Point) -> Point:
        if not np.isfinite(start.value):
            raise ValueError(
                f"The likelihood cannot be computed at the starting parameters.\n{self._explain_failure(start)}"
            )
        return start

    def _first_metric(self) -> Metric:
        return (first_metric if len(self.point.theta) <= MAX_DENSE else Metric)(self.point, self.objective)

    def _explain_failure(self, point: Point) -> str:
        data = self.objective.data
        status = np.where(self.objective.weights > 0, point.per_subject("status"), 0)
        if not has_value(status).all():
            return describe_missing(data, status) or describe(status, data.subject_labels)
        if not np.isfinite(point.log_prior):
            return f"log_prior is {point.log_prior}."
        names = np.array(self.parameters.names)[self.parameters.moved_by(~(np.abs(point.gradient) < 1e150))]
        return f"Its gradient is not finite in {', '.join(names[:10])}."

    def _ascend(self, tolerance: float) -> bool:
        # A long ascent has lost its way: a measured curvature sets it right.
        measurable = isinstance(self.metric, DenseMetric) and self.climb is ascend
        allowed = min(self.steps_left, 60 + 2 * len(self.point.theta)) if measurable else self.steps_left
        arguments = self.objective, self.point, self.metric, tolerance, allowed
        watch = FoldWatch(self.objective, self.point) if measurable else None
        self.point, taken = ascend(*arguments, watch) if watch else self.climb(*arguments)
        self.trapped = watch is not None and watch.trapped
        if self.trapped:  # what the metric learnt was the pole
            self.metric = first_metric(self.point, self.objective)
        self.steps_left -= taken
        return taken > 0

    def _climb_ladder(self) -> bool:
        assert self.ladder is not None
        before, self.point = self.point, self.ladder.climb(self.point, self.metric)
        return self.point is not before

    def _take_better_modes(self) -> bool:
        before = self.point
        self.multimodal, better = search_again(self.objective, before)
        if better is not None:
            (moved,) = self.objective.from_modes(before.theta, before.rule, [better])
            self.point = moved if np.isfinite(moved.value) else before
        elif self.multimodal.any() and self.ladder is not None:
            widened = self.ladder.widen(before)
            self.point = widened if np.isfinite(widened.value) else before
        return self.point is not before

    def _measure(self) -> None:
        if isinstance(self.metric, DenseMetric):
            self.information, self.flat = measure(self.objective, self.point, self.metric), {}

    def _leave_false_maximum(self) -> bool:
        if self.information is None or not isinstance(self.metric, DenseMetric):
            return False
        arguments = self.objective, self.point, self.information
        higher = plateaus.leave_saddle(*arguments)
        if higher is None and self.metric.decrement(self.point) < self.limit:
            self.flat, higher = plateaus.examine_flat(*arguments, self.metric.parked(self.point))
        self.at_saddle = higher is not None
        if higher is None or self.climb is not ascend:
            return False
        self.point, self.metric = higher, first_metric(higher, self.objective)
        return True

    def _result(self) -> Estimate:
        point, ladder, weights = self.point, self.ladder, self.objective.weights
        if self.climb is ascend and isinstance(self.metric, DenseMetric):
            point = plateaus.finish_parked(self.objective, point, self.metric, self.flat)
        error = sampling_error(point, weights) if isinstance(point.rule, Importance) else np.nan
        if ladder is not None:
            error = np.nan if self.multimodal.any() else ladder.error  # two rules may both miss a narrow mode
        decrement, failed = self.metric.decrement(self.point), ladder and ladder.failed
        converged = decrement < self.limit and not (self.at_saddle or self.trapped)
        regular = isinstance(self.metric, DenseMetric) and not (self.flat or self.metric.parked(self.point).any())
        if self.extrapolates and converged and regular:
            point = _after_newton_step(point, self.metric)
        return Estimate(
            parameters=self.parameters,
            theta=point.theta,
            covariance=self.information.covariance if self.information else None,
            flat=self.flat,
            log_likelihood=point.value - point.log_prior,
            log_prior=point.log_prior,
            decrement=decrement,
            converged=converged,
            rule=Laplace() if ladder is not None and point.rule == ladder.first_rule else point.rule,
            integration_error=float(error),
            stopped_short=ladder is not None and ladder.stopped_short,
            failed_check=f"{failed.rule}. {self._explain_failure(failed)}" if failed else "",
            modes=point.per_subject("mode"),
            status=np.where(weights > 0, point.per_subject("status"), 0),
            multimodal=self.multimodal,
            evaluations=self.objective.evaluations,
        )


def _after_newton_step(point: Point, metric: Metric) -> Point:
    step = metric.solve(point.gradient)
    return replace(point, theta=point.theta + step, value=point.value + step @ point.gradient / 2)
