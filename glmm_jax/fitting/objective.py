"""The log likelihood and its gradient as a function of θ, computed in batches of tiles on every core or device."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.binding import Piece, bind
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.model import Model
from glmm_jax.engine.points import any_count
from glmm_jax.engine.precision import full_products
from glmm_jax.engine.processes import from_each_process
from glmm_jax.engine.rules import Rule, count_points, points_for
from glmm_jax.engine.shards import outline, parts
from glmm_jax.fitting import batches
from glmm_jax.fitting.batch_kernel import Outcome, evaluate_batch
from glmm_jax.fitting.batches import Work, send
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.point import Point
from glmm_jax.fitting.priors import bind_prior
from glmm_jax.fitting.threads import one_blas_thread

_MAX_SCORED = 100  # parameters; beyond it, per-subject scores cost more than they save
_MAX_SCORED_INTERMEDIATES = 4096
_PER_CORE = 2  # calls in flight. With fewer, idle XLA threads take pieces of a tile, and its cache lines with them
_FEEDERS = 3  # threads for each accelerator, and so the streamed batches that it holds at once
_seen_programs: set[int] = set()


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
        """`snug` tiles waste no work on padding, but their compiled code serves no other data."""
        self.model, self.data, self.evaluations = model.reparameterised(parameters.to_params, parameters.key), data, 0
        self.on_evaluation: Callable[[Point], None] = lambda point: None
        theta = parameters.start.astype(data.dtype)
        with full_products(data.dtype):
            self.problem = bind(self.model, theta, outline(data), reusable=not snug)
        self.prior = None if log_prior is None else bind_prior(log_prior, parameters, theta)
        self.weights: np.ndarray = np.asarray(data.weights)
        self.n_subjects = int(np.count_nonzero(self.weights))
        # What the sample size is to the likelihood's shape: the levels of the largest factor.
        self.n_groups = max(map(len, data.factors.subject.values())) if data.factors else self.n_subjects
        self._n_rows = max(data.n_rows, self.n_subjects)
        own = parts(data)
        self._workers = usable_cores() if on_cpu() else _FEEDERS * len(own)

        self._settings: dict[tuple[Rule, Effort], dict[Any, Any]] = {}
        shared = max(sum(t.size(t.varying) for t in piece.integrand.terms) for piece in self.problem.pieces)
        self._with_scores = 0 < len(theta) <= _MAX_SCORED and 0 < shared <= _MAX_SCORED_INTERMEDIATES
        share = -(-self._workers // len(own))
        by_part = [[job for piece in self.problem.pieces for job in batches.divide(piece, x, share)] for x in own]
        jobs = [job for turn in zip(*by_part, strict=True) for job in turn]  # so that every device has work at once
        if on_cpu() and not data.crossed:
            self._workers *= _PER_CORE
        self._pool, self._held = ThreadPoolExecutor(self._workers), ExitStack()
        self._work: list[Work] = self._map("data", lambda job: batches.prepare(self.problem.order, *job), jobs)

    def __enter__(self) -> "Objective":
        if self._with_scores and not self.data.crossed:  # otherwise some matrices are large enough for threads
            self._held.enter_context(one_blas_thread())
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._pool.shutdown(cancel_futures=True)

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
        pieces = {work.piece.block: (work.piece, len(work.weights)) for work in self._work}
        return list(pieces.values()) if self._with_scores and self.data.split is None else []

    def __call__(self, theta: np.ndarray, near: Point, rule: Rule | None = None) -> Point:
        return next(self.many([theta], near, rule))

    def many(self, thetas: Sequence[np.ndarray], near: Point, rule: Rule | None = None) -> Iterator[Point]:
        """Several points: together on small data, so that every core has work, and one at a time on large."""
        starts, at_once = [out.mode for out in near._outcomes], max(8 * self._workers // len(self._work), 1)
        at_once = 1 if self.data.spans_processes else at_once  # their numbers of cores may differ
        for first in range(0, len(thetas), at_once):
            requests = [(theta, starts) for theta in thetas[first : first + at_once]]
            yield from self._points(requests, rule or near.rule, Effort())

    def gradients(self, thetas: np.ndarray, near: Point, effort: Effort = Effort()) -> np.ndarray:
        """A row for each row of `thetas`; NaN where it fails. Nothing else is kept, and on small data calls are few."""
        room = min(work.copies for work in self._work) if self._with_scores else 1
        size = max(min(room, -(-len(thetas) // usable_cores())), 1)
        starts = [batches.repeated(out.mode, work) for out, work in zip(near._outcomes, self._work, strict=True)]
        requests = [(thetas[first : first + size], starts) for first in range(0, len(thetas), size)]
        found = np.full(thetas.shape, np.nan)
        for k, total in enumerate(self._evaluate(requests, near.rule, effort, keep=False)[0] if requests else ()):
            if np.isfinite((point := self._point(thetas[k], near.rule, total, [])).value):
                found[k] = point.gradient
        return found

    def from_modes(self, theta: np.ndarray, rule: Rule, modes: Sequence[Any], effort: Effort = Effort()) -> list[Point]:
        """One point for each set of starting modes, laid out like `Estimate.modes`.

        NaN, or None for them all, asks for the model's own start.
        """

        def by_batch(modes: Any) -> list[Any]:
            def placed(at: np.ndarray, x: np.ndarray) -> np.ndarray:
                return np.where(at[..., None] < 0, np.nan, x.take(at, 0, mode="clip")).astype(self.data.dtype)

            if modes is None:
                modes = jax.tree.map(lambda x: np.full((1, len(x)), np.nan), self.problem.default_start)
            return [jax.tree.map(placed, work.places, modes) for work in self._work]

        return self._points([(theta, by_batch(start)) for start in modes], rule, effort)

    def _points(self, requests: list[tuple[np.ndarray, list[Any]]], rule: Rule, effort: Effort) -> list[Point]:
        totals, outcomes = self._evaluate([(theta[None], starts) for theta, starts in requests], rule, effort)
        n = len(self._work)
        return [self._point(x, rule, totals[k], outcomes[k * n : (k + 1) * n]) for k, (x, _) in enumerate(requests)]

    def _evaluate(
        self, requests: list[tuple[np.ndarray, list[Any]]], rule: Rule, effort: Effort, keep: bool = True
    ) -> tuple[np.ndarray, list[Outcome]]:
        """The totals for each θ, and each call's outcome. A request has rows of θ, and each batch's starting modes."""
        settings, n, outcomes = self._settings_for(rule, effort), len(self._work), list[Outcome]()

        def run(job: tuple[Work, np.ndarray, Any]) -> tuple[Any, Any]:
            work, thetas, start = job
            batch, thetas = work.load(), thetas.astype(self.data.dtype)
            if len(thetas) > 1:
                batch = batch._replace(count=np.int32(len(thetas) * work.n_tiles))
            by_tile = np.arange(len(work.weights)) // work.n_tiles if self._with_scores else 0
            start = jax.tree.map(np.asarray, start) if on_cpu() else start
            theta, start = send((thetas.take(by_tile, 0, mode="clip"), start), work.device)
            code, inputs = work.piece.integrand, work.piece.inputs
            out = evaluate_batch(code, self._with_scores, theta, inputs, batch, start, *settings[work.device])
            totals = batches.totals(out, work, batch, len(thetas))
            # Waiting for a streamed batch frees its memory before this thread loads the next.
            out = jax.device_get(out) if self.data.streamed else out
            return out if keep else None, totals

        def own_totals() -> tuple[str, np.ndarray, np.ndarray]:
            jobs = [(w, thetas, x) for thetas, starts in requests for w, x in zip(self._work, starts, strict=True)]
            found, totals = zip(*self._map(jax.tree.structure(list(settings.values())), run, jobs), strict=True)
            outcomes.extend(found)
            with np.errstate(all="ignore"):
                sums = [sum(map(np.asarray, totals[k : k + n])) for k in range(0, len(totals), n)]
            return str(rule), np.concatenate([thetas for thetas, _ in requests]), np.concatenate(sums)

        # Every process adds the same numbers in the same order, and so takes the same decisions.
        rules, asked, totals = zip(*from_each_process(own_totals, self.data.spans_processes), strict=True)
        if len(set(rules)) > 1 or not all(
            x.shape == asked[0].shape and np.allclose(x, asked[0], 1e-9, 1e-12, True) for x in asked[1:]
        ):
            raise ValueError(
                "The processes are at different parameters or rules. Give each the same start and options."
            )
        with np.errstate(all="ignore"):
            return np.sum(totals, axis=0), outcomes

    def _settings_for(self, rule: Rule, effort: Effort) -> dict[Any, Any]:
        """The last arguments of `evaluate_batch`, on each device."""
        if (rule, effort) not in self._settings:
            points = points_for(rule, self.problem.order, self.model.coordinates.size, self.data.dtype)
            settings = self.problem.default_start, points and any_count(points), effort.numbers(self.data.dtype)
            devices = {work.device for work in self._work}
            self._settings[rule, effort] = {device: jax.device_put(settings, device) for device in devices}
        return self._settings[rule, effort]

    def _point(self, theta: np.ndarray, rule: Rule, total: np.ndarray, outcomes: list[Outcome]) -> Point:
        (log_prior,), (slope,) = self.prior(theta[None].astype(self.data.dtype)) if self.prior else ([0.0], [0.0])
        with np.errstate(all="ignore"):
            value, gradient = float(total[0]) + float(log_prior), total[1:] + np.asarray(slope)
            value = value if np.isfinite(value) and np.isfinite(gradient @ gradient) else -np.inf
        point = Point(theta, rule, value, gradient, float(log_prior), outcomes, self._work, self.data.spans_processes)
        self.evaluations += 1
        self.on_evaluation(point)
        return point

    def _map(self, program: Any, function: Callable[[Any], Any], jobs: list[Any]) -> list[Any]:
        """Run jobs on the workers. The first job of new code runs alone, so that it is not compiled on them all."""

        def in_worker(job: Any) -> Any:
            with jax.enable_x64(True), full_products(self.data.dtype):  # both are local to each thread
                return function(job)

        key = hash((program, *((piece.integrand, piece.block.shape) for piece in self.problem.pieces)))
        first = [in_worker(job) for job in jobs[: key not in _seen_programs or len(jobs) == 1]]
        _seen_programs.add(key)
        return [*first, *self._pool.map(in_worker, jobs[len(first) :])]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
