"""The log likelihood and its gradient as a function of θ, computed in batches of tiles on every core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine import tiling
from glmm_jax.engine.binding import Piece, bind, call_scalar
from glmm_jax.engine.data import GroupedData, take
from glmm_jax.engine.factors import Order
from glmm_jax.engine.mode_search import MAX_STEPS
from glmm_jax.engine.model import Model
from glmm_jax.engine.points import any_count
from glmm_jax.engine.program import Traced
from glmm_jax.engine.rules import Rule, count_points, points_for
from glmm_jax.engine.status import has_value
from glmm_jax.engine.tracing import trace
from glmm_jax.fitting.batch_kernel import Batch, Outcome, evaluate_batch, precompute
from glmm_jax.fitting.parameters import Parameters

_TILES_PER_BATCH = 8  # enough that dispatch, which holds Python's lock, is a small part of a call
_MAX_SCORED = 100  # parameters; beyond it, per-subject scores cost more than they save
_MAX_SCORED_INTERMEDIATES = 4096
_seen_programs: set[int] = set()


class _Work(NamedTuple):
    piece: Piece
    batch: Batch
    live: np.ndarray  # the slots that hold a subject
    subjects: np.ndarray  # their positions in the data
    weights: np.ndarray
    places: Any  # where each mode stands among all; -1 for padding


@dataclass(frozen=True)
class Point:
    """The objective at one θ under one rule. `value` includes the prior, and is -inf if any subject failed."""

    theta: np.ndarray
    rule: Rule
    value: float
    gradient: np.ndarray
    log_prior: float
    _outcomes: list[Outcome]
    _work: list[_Work]

    def per_subject(self, name: str) -> Any:
        """A field of `Outcome`, in the order of the labels."""
        fields = [getattr(out, name) for out in self._outcomes]
        if isinstance(fields[0], dict):
            return {k: _in_order([x[k] for x in fields], [work.places[k] for work in self._work]) for k in fields[0]}
        return _in_order(fields, [np.where(work.live, work.batch.tiles.subject, -1) for work in self._work])

    @cached_property
    def score_products(self) -> np.ndarray | None:
        """Σ weight · score scoreᵀ, which estimates the information; None where scores were not computed."""
        if self._outcomes[0].derivative.ndim == 1:
            return None
        scores = (np.asarray(out.derivative).reshape(-1, len(self.theta)) for out in self._outcomes)
        return np.sum([(s.T * work.weights.ravel()) @ s for s, work in zip(scores, self._work, strict=True)], axis=0)


class Objective:
    """Use as a context manager, in 64-bit mode. Evaluations start from an earlier point's modes."""

    def __init__(
        self, model: Model, parameters: Parameters, data: GroupedData, log_prior: Callable[[Any], Any] | None
    ) -> None:
        self.model, self.data, self.evaluations = model.reparameterised(parameters.to_params), data, 0
        self.on_evaluation: Callable[[Point], None] = lambda point: None
        theta = parameters.start.astype(data.dtype)
        self.problem = bind(self.model, theta, data)
        self.prior = None if log_prior is None else _trace_prior(log_prior, parameters, theta)
        host = jax.tree.map(np.asarray, data)
        self.weights: np.ndarray = host.weights
        self.n_subjects = int(np.count_nonzero(self.weights))
        # What the sample size is to the likelihood's shape: the levels of the largest factor.
        self.n_groups = max(map(len, data.factors.subject.values())) if data.factors else self.n_subjects
        self._n_rows = max(data.n_rows, self.n_subjects)
        on_cpu = jax.default_backend() == "cpu"
        self._workers = usable_cores() if on_cpu else 1
        self._pool = ThreadPoolExecutor(self._workers)
        shared = max(sum(t.size(t.varying) for t in piece.integrand.terms) for piece in self.problem.pieces)
        self._with_scores = 0 < len(theta) <= _MAX_SCORED and 0 < shared <= _MAX_SCORED_INTERMEDIATES
        jobs = [job for piece in self.problem.pieces for job in self._divide(piece, on_cpu)]
        self._work: list[_Work] = self._map("data", lambda job: _load(host, self.problem.order, *job), jobs)

    def __enter__(self) -> "Objective":
        return self

    def __exit__(self, *_: object) -> None:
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
        pieces = {work.piece.block: (work.piece, len(work.live)) for work in self._work}
        return list(pieces.values()) if self._with_scores else []

    def __call__(self, theta: np.ndarray, near: Point, rule: Rule | None = None) -> Point:
        return next(self.many([theta], near, rule))

    def many(self, thetas: Sequence[np.ndarray], near: Point, rule: Rule | None = None) -> Iterator[Point]:
        """Several points: together on small data, so that every core has work, and one at a time on large."""
        starts, at_once = [out.mode for out in near._outcomes], max(4 * self._workers // len(self._work), 1)
        for first in range(0, len(thetas), at_once):
            requests = [(theta, starts) for theta in thetas[first : first + at_once]]
            yield from self._evaluate(requests, rule or near.rule, MAX_STEPS)

    def from_modes(
        self, theta: np.ndarray, rule: Rule, modes: Sequence[Any], max_steps: int = MAX_STEPS
    ) -> list[Point]:
        """One point for each set of starting modes, laid out like `Estimate.modes`.

        NaN, or None for them all, asks for the model's own start.
        """

        def by_batch(modes: Any) -> list[Any]:
            def placed(at: np.ndarray, x: np.ndarray) -> np.ndarray:
                return np.where(at[..., None] < 0, np.nan, x.take(at, 0, mode="clip")).astype(self.data.dtype)

            if modes is None:
                modes = jax.tree.map(lambda x: np.full((1, len(x)), np.nan), self.problem.default_start)
            return [jax.tree.map(placed, work.places, modes) for work in self._work]

        return self._evaluate([(theta, by_batch(start)) for start in modes], rule, max_steps)

    def _evaluate(self, requests: list[tuple[np.ndarray, list[Any]]], rule: Rule, max_steps: int) -> list[Point]:
        points = points_for(rule, self.problem.order, self.model.coordinates.size, self.data.dtype)
        points = points and jax.device_put(any_count(points))
        settings = self.problem.default_start, points, np.int32(max_steps)

        def run(job: tuple[_Work, np.ndarray, Any]) -> tuple[Outcome, float, np.ndarray]:
            (piece, batch, _, _, weights, _), theta, start = job
            theta, start = theta.astype(self.data.dtype), jax.tree.map(np.asarray, start)
            theta = np.tile(theta, (len(weights), 1)) if self._with_scores else theta
            out = evaluate_batch(piece.integrand, self._with_scores, theta, piece.inputs, batch, start, *settings)
            values, derivative = np.asarray(out.log_likelihood, np.float64), np.asarray(out.derivative, np.float64)
            with np.errstate(all="ignore"):
                gradient = np.einsum("gt,gtp->p", weights, derivative) if self._with_scores else derivative
                failed = not (has_value(np.asarray(out.status)) | (weights == 0)).all()
                return out, -np.inf if failed else float((weights * values).sum()), gradient

        jobs = [
            (work, theta, start) for theta, starts in requests for work, start in zip(self._work, starts, strict=True)
        ]
        results, n = self._map(jax.tree.structure(points), run, jobs), len(self._work)
        return [self._point(theta, rule, results[k * n : (k + 1) * n]) for k, (theta, _) in enumerate(requests)]

    def _point(self, theta: np.ndarray, rule: Rule, results: list[tuple[Outcome, float, np.ndarray]]) -> Point:
        outcomes, values, gradients = zip(*results, strict=True)
        log_prior, slope = evaluate_prior(self.prior, theta.astype(self.data.dtype)) if self.prior else (0.0, 0.0)
        with np.errstate(all="ignore"):
            value, gradient = sum(values) + float(log_prior), np.sum(gradients, axis=0) + np.asarray(slope)
            usable = np.isfinite(value) and np.isfinite(gradient @ gradient)
        point = Point(theta, rule, value if usable else -np.inf, gradient, float(log_prior), list(outcomes), self._work)
        self.evaluations += 1
        self.on_evaluation(point)
        return point

    def _divide(self, piece: Piece, on_cpu: bool) -> list[tuple[Piece, np.ndarray, int]]:
        """Batches of about equal work, in a number that the workers can share evenly."""
        n_tiles, rows = piece.block.n_tiles, piece.block.shape[0] * piece.block.shape[-1]
        size = _TILES_PER_BATCH if on_cpu and rows < 8 * tiling.rows_per_tile() else 1
        size *= 4 if on_cpu and 4 * rows <= tiling.rows_per_tile() else 1  # room for other responses' tiles
        count = min(-(-n_tiles // (size * self._workers)) * self._workers, n_tiles)
        return [(piece, tiles, size) for tiles in np.array_split(np.arange(n_tiles), count)]

    def _map(self, program: Any, function: Callable[[Any], Any], jobs: list[Any]) -> list[Any]:
        """Run jobs on the workers. The first job of new code runs alone, so that it is not compiled on them all."""

        def in_worker(job: Any) -> Any:
            with jax.enable_x64(True):  # the mode is local to each thread
                return function(job)

        key = hash((program, *((piece.integrand, piece.block.shape) for piece in self.problem.pieces)))
        first = [function(job) for job in jobs[: key not in _seen_programs or len(jobs) == 1]]
        _seen_programs.add(key)
        return [*first, *self._pool.map(in_worker, jobs[len(first) :])]


def _load(host: GroupedData, order: Order | None, piece: Piece, numbers: np.ndarray, size: int) -> _Work:
    """Cut some tiles from the data, padded to `size` tiles, and put what they need on the device."""
    piece = replace(piece, integrand=_first_seen(piece.integrand))
    placements = [take(piece.block.placements, number) for number in np.resize(numbers, size)]
    tiles, rows = jax.tree.map(lambda *x: np.stack(x), *(tiling.cut(host, piece.block.width, p) for p in placements))
    live = tiles.live & (np.arange(size) < len(numbers))[:, None]
    weights = np.where(live, host.weights[tiles.subject], 0)
    fixed = precompute(piece.integrand, piece.inputs, tiles, take(host.rows, rows), take(host.subjects, tiles.subject))
    places = tiling.mode_places(tiles, order and order.names)
    places = jax.tree.map(lambda at: np.where(live[:, :1], at, -1), places)
    batch = jax.device_put(Batch(np.int32(len(numbers)), tiles, fixed, weights))
    return _Work(piece, batch, live, tiles.subject[live], weights, places)


def _in_order(parts: list[Any], places: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate([np.asarray(part)[at >= 0] for part, at in zip(parts, places, strict=True)])
    ordered = np.empty_like(joined)
    ordered[np.concatenate([at[at >= 0] for at in places])] = joined
    return ordered


@lru_cache(maxsize=64)
def _first_seen(code: Any) -> Any:
    """The equal object that compiled code is filed under, which spares each call a comparison by content."""
    return code


def _trace_prior(log_prior: Callable[[Any], Any], parameters: Parameters, theta: np.ndarray) -> Traced:
    def of_theta(theta: jax.Array) -> jax.Array:
        return call_scalar(log_prior, "log_prior", {"params": parameters.to_params(theta)}).astype(theta.dtype)

    return trace(of_theta, theta)


@jax.jit
def evaluate_prior(prior: Traced, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(prior)(theta)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
