"""The data in batches of tiles, and the threads that run the compiled kernel on them, on every core or device."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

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
from glmm_jax.engine.rules import Rule, points_for
from glmm_jax.engine.shards import outline, parts
from glmm_jax.fitting import batches
from glmm_jax.fitting.batch_kernel import Batch, Outcome, evaluate_batch
from glmm_jax.fitting.batches import Work, send
from glmm_jax.fitting.threads import usable_cores

_MAX_SCORED = 100  # parameters; beyond it, per-subject scores cost more than they save
_MAX_SCORED_INTERMEDIATES = 4096
_PER_CORE = 2  # calls in flight. With fewer, idle XLA threads take pieces of a tile, and its cache lines with them
_FEEDERS = 3  # threads for each accelerator, and so the streamed batches that it holds at once
_seen_programs: set[int] = set()


class Request(NamedTuple):
    """One call for each batch."""

    thetas: np.ndarray  # up to `Runner.copies` rows
    starts: list[Any]  # each batch's starting modes


class Runner:
    def __init__(self, model: Model, theta: np.ndarray, data: GroupedData, snug: bool) -> None:
        """`snug` tiles waste no work on padding, but their compiled code serves no other data."""
        with full_products(data.dtype):
            self.problem = bind(model, theta, outline(data), reusable=not snug)
        self._data, self._effects, pieces, own = data, model.coordinates.size, self.problem.pieces, parts(data)
        self._settings: dict[tuple[Rule, Effort], dict[Any, Any]] = {}
        shared = max(sum(term.size(term.varying) for term in piece.integrand.terms) for piece in pieces)
        self.with_scores = 0 < len(theta) <= _MAX_SCORED and 0 < shared <= _MAX_SCORED_INTERMEDIATES
        self.workers = usable_cores() if on_cpu() else _FEEDERS * len(own)
        share = -(-self.workers // len(own))
        by_part = [[*batches.divide(piece, part, share, snug) for piece in pieces] for part in own]
        jobs = [*turn for turn in zip(*by_part, strict=True)]  # so that every device has work at once
        if on_cpu() and not data.crossed:
            self.workers *= _PER_CORE
        self._pool = ThreadPoolExecutor(self.workers)
        self._code = hash(tuple(map(_code_of, pieces)))
        self.work: list[Work] = self._map("cut", lambda job: batches.prepare(self.problem.order, *job), jobs)
        self._must_load = not data.streamed
        self.copies = min(work.copies for work in self.work) if self.with_scores else 1
        self.padded_rows = sum(piece.block.n_tiles * piece.block.width * piece.block.shape[-1] for piece in pieces)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def starts(self, modes: Any) -> list[Any]:
        """By batch, from modes laid out like `Estimate.modes`. NaN, or None for all, asks for the model's own start."""

        def placed(at: np.ndarray, x: np.ndarray) -> np.ndarray:
            return np.where(at[..., None] < 0, np.nan, x.take(at, 0, mode="clip")).astype(self._data.dtype)

        if modes is None:
            modes = jax.tree.map(lambda x: np.full((1, len(x)), np.nan), self.problem.default_start)
        return [jax.tree.map(placed, work.places, modes) for work in self.work]

    def __call__(
        self, requests: list[Request], rule: Rule, effort: Effort, keep: bool = True
    ) -> tuple[np.ndarray, list[list[Outcome]]]:
        """For each θ the log likelihood and then its gradient; and if they are to be kept, each request's outcomes."""
        settings, n, outcomes = self._settings_for(rule, effort), len(self.work), list[list[Outcome]]()

        def run(job: tuple[Work, np.ndarray, Any]) -> tuple[Any, Any]:
            (work, thetas, _), batch = job, job[0].load()
            out = evaluate_batch(*self._arguments(settings, *job, batch))
            totals = batches.totals(out, work, batch, len(thetas))
            # Waiting for a streamed batch frees its memory before this thread loads the next.
            out = jax.device_get(out) if self._data.streamed else out
            return out if keep else None, totals

        def own_totals() -> tuple[str, np.ndarray, np.ndarray]:
            if self._must_load:
                self._load(settings, requests[0])
            jobs = [(w, thetas, x) for thetas, starts in requests for w, x in zip(self.work, starts, strict=True)]
            found, totals = zip(*self._map(jax.tree.structure(list(settings.values())), run, jobs), strict=True)
            outcomes.extend(list(found[k : k + n]) for k in range(0, len(jobs), n))
            with np.errstate(all="ignore"):
                sums = [np.sum([np.asarray(x) for x in totals[k : k + n]], axis=0) for k in range(0, len(jobs), n)]
            return str(rule), np.concatenate([thetas for thetas, _ in requests]), np.concatenate(sums)

        # Every process adds the same numbers in the same order, and so takes the same decisions.
        rules, asked, totals = zip(*from_each_process(own_totals, self._data.spans_processes), strict=True)
        if len(set(rules)) > 1 or not all(
            x.shape == asked[0].shape and np.allclose(x, asked[0], 1e-9, 1e-12, True) for x in asked[1:]
        ):
            raise ValueError(
                "The processes are at different parameters or rules. Give each the same start and options."
            )
        with np.errstate(all="ignore"):
            return np.sum(totals, axis=0), outcomes

    def _arguments(self, settings: Any, work: Work, thetas: np.ndarray, start: Any, batch: Batch) -> tuple[Any, ...]:
        """Of `evaluate_batch`."""
        if len(thetas) > 1:
            batch = batch._replace(count=np.int32(len(thetas) * work.n_tiles))
        by_tile = np.arange(len(work.weights)) // work.n_tiles if self.with_scores else 0
        start = jax.tree.map(np.asarray, start) if on_cpu() else start
        theta, start = send((thetas.astype(self._data.dtype).take(by_tile, 0, mode="clip"), start), work.device)
        return work.piece.integrand, self.with_scores, theta, work.piece.inputs, batch, start, *settings[work.device]

    def _load(self, settings: Any, first: Request) -> None:
        """Keep every batch on its device. New code is traced meanwhile, for Python is idle while XLA compiles."""
        load = partial(self._map, "load", batches.loaded, self.work)
        if not self._is_new("load"):
            self.work = load()
        else:
            with ThreadPoolExecutor(1) as aside, full_products(self._data.dtype), ExitStack() as on_failure:
                on_failure.callback(self._pool.shutdown, wait=False, cancel_futures=True)
                shapes, loading = jax.eval_shape(self.work[0].load), aside.submit(load)
                evaluate_batch.trace(*self._arguments(settings, self.work[0], first.thetas, first.starts[0], shapes))
                self.work = loading.result()
                on_failure.pop_all()
        self._must_load = False

    def _settings_for(self, rule: Rule, effort: Effort) -> dict[Any, Any]:
        """The last arguments of `evaluate_batch`, on each device."""
        if (rule, effort) not in self._settings:
            points = points_for(rule, self.problem.order, self._effects, self._data.dtype)
            settings = self.problem.default_start, points and any_count(points), effort.numbers(self._data.dtype)
            devices = {work.device for work in self.work}
            self._settings[rule, effort] = {device: jax.device_put(settings, device) for device in devices}
        return self._settings[rule, effort]

    def _map(self, program: Any, function: Callable[[Any], Any], jobs: list[Any]) -> list[Any]:
        """Run jobs on the workers. The first job of new code runs alone, so that it is not compiled on them all."""

        def in_worker(job: Any) -> Any:
            with jax.enable_x64(True), full_products(self._data.dtype):  # both are local to each thread
                return function(job)

        first = [in_worker(job) for job in jobs[: self._is_new(program) or len(jobs) == 1]]
        _seen_programs.add(hash((program, self._code)))
        return [*first, *self._pool.map(in_worker, jobs[len(first) :])]

    def _is_new(self, program: Any) -> bool:
        return hash((program, self._code)) not in _seen_programs


def _code_of(piece: Piece) -> Hashable:
    return piece.integrand, piece.block.width, *(table.shape[1:] for table in jax.tree.leaves(piece.block.placements))
