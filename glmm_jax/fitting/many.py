"""Many responses of one design: the easy majority fitted together, in chunks, on every core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.data import GroupedData, to_device
from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Importance, Laplace, Rule
from glmm_jax.fitting.auto import Auto, Ladder, sampling_error
from glmm_jax.fitting.estimation import check_settings, estimate_with
from glmm_jax.fitting.lockstep import Lockstep, Runaway
from glmm_jax.fitting.objective import Objective
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.fitting.records import Estimate, Settings
from glmm_jax.fitting.replay import Checks
from glmm_jax.fitting.scouting import SCOUTING_TOLERANCE, OtherStarts, scouting_rule
from glmm_jax.fitting.stack import Layout, Stack, Task
from glmm_jax.fitting.threads import one_blas_thread, usable_cores

_MAX_CHUNK = 256  # responses
_CHUNK_NUMBERS = 2**22  # responses times rows times parameters squared, which bounds a chunk's memory
_MAX_LINKED_ROWS = 20_000  # with several factors; beyond it, a call holds too much work to gain from company
_MANY, _FEW_ROWS, _MANY_LINKED_ROWS = 1000, 4000, 10**6
_TOLERANCE = 1e-8  # of the Newton decrement; a last step with the measured curvature then squares what is left
_MAX_ROUNDS = 4
_MIN_STEPS = 200  # a lower `max_steps` is a wish to stop early, which only `estimate` grants
_FLAT_VARIANCE = 1e12

type Columns = dict[str, np.ndarray]


class Batcher:
    """Fits `count` responses that replace some columns of `data.rows`. Use in 64-bit mode."""

    def __init__(
        self,
        model: Model,
        parameters: Parameters,
        data: GroupedData,
        settings: Settings,
        count: int,
        runaway: Runaway | None = None,
    ) -> None:
        check_settings(model, data, settings)
        self.parameters, self._settings, self._runaway = parameters, settings, runaway
        self._method = Laplace() if isinstance(settings.method, Auto) and data.crossed else settings.method
        self._rule = Ladder.first_rule if isinstance(self._method, Auto) else self._method
        self._layout: Layout | None = None
        self.chunk_size = 1
        usual = settings.optimizer is None and settings.max_steps >= _MIN_STEPS and data.dtype == np.float64
        if not usual or (data.factors is not None and data.n_rows > _MAX_LINKED_ROWS):
            return
        with Objective(model, parameters, data, settings.log_prior, _want_own_tiles(data, count)) as objective:
            if objective.batch_sizes():
                # Compiled here, and not on every thread.
                objective.from_modes(parameters.start, self._rule, [None], Effort(0))
                self._layout, size = Layout(objective), len(parameters.start)
                each = data.n_rows * size + data.n_subjects * size**2
                self.chunk_size = int(np.clip(_CHUNK_NUMBERS // each, 1, _MAX_CHUNK))

    def __call__(self, tasks: Sequence[Task]) -> list[Estimate | None]:
        """An estimate for each task that plainly converged, over its free coordinates; None for the others."""
        if self._layout is None or not tasks:
            return [None] * len(tasks)
        with np.errstate(all="ignore"):
            starts = np.array([task.start for task in tasks])
            lockstep = Lockstep(Stack(self._layout, tasks), starts, self._rule, self._runaway)
            checks = Checks(lockstep, self._method)
            found = self._collect(lockstep, checks, _converge(lockstep, checks))
        return [found.get(k) for k in range(len(tasks))]

    def are_local(self, doubts: Sequence[tuple[Task, Estimate, OtherStarts]]) -> np.ndarray:
        """As `scout`: whether an ascent from some other start gets above the task's estimate."""
        found, by_rule = np.zeros(len(doubts), bool), dict[Rule, list[Any]]()
        for k, (task, estimate, other_starts) in enumerate(doubts):
            assert self._layout is not None and estimate.covariance is not None
            objective, climbed = self._layout.objective, isinstance(self._method, Auto)
            rule = self._rule if isinstance(estimate.rule, Laplace) else estimate.rule
            rule, embedding = scouting_rule(objective, rule, climbed), np.eye(len(task.start))[task.matrix.any(0)]
            for start in other_starts(estimate.theta, estimate.covariance, objective.count_points(rule)):
                by_rule.setdefault(rule, []).append((k, task, estimate.theta @ embedding, start @ embedding))
        for rule, trials in by_rule.items():
            for first in range(0, len(trials), self.chunk_size):
                which, tasks, peaks, starts = zip(*trials[first : first + self.chunk_size], strict=True)
                found[np.array(which)[self._get_higher(tasks, np.array(peaks), np.array(starts), rule)]] = True
        return found

    def _get_higher(self, tasks: Sequence[Task], peaks: np.ndarray, starts: np.ndarray, rule: Rule) -> np.ndarray:
        assert self._layout is not None
        with np.errstate(all="ignore"):
            lockstep = Lockstep(Stack(self._layout, tasks), starts, rule, self._runaway)
            lockstep.ascend(np.flatnonzero(np.isfinite(lockstep.points.value)), rule, SCOUTING_TOLERANCE)
            levels = lockstep.stack(np.arange(len(tasks)), peaks, rule, self._layout.cold_modes(len(tasks))).value
        return lockstep.points.value > levels + SCOUTING_TOLERANCE

    def _collect(self, lockstep: Lockstep, checks: Checks, which: np.ndarray) -> dict[int, Estimate]:
        if checks.ladders:
            which = np.array(
                [k for k in which if not (checks.ladders[k].stopped_short or checks.ladders[k].failed)], int
            )
        which = which[checks.are_peaks(which)]
        which = which[checks.have_one_mode(which)]
        points, weights, found = lockstep.points, lockstep.stack.objective.weights, {}
        root, steps, held = lockstep.root(which), lockstep.newton(which), (lockstep.free != lockstep.stack.free)[which]
        covariances = root @ root.swapaxes(1, 2) + _FLAT_VARIANCE * held[:, None] * np.eye(held.shape[1])
        thetas, decrements = points.theta[which] + steps, (steps * points.gradient[which]).sum(1).tolist()
        for j, k in enumerate(which.tolist()):
            own, rule, decrement = lockstep.stack.free[k], lockstep.rules[k], decrements[j]
            error = sampling_error(checks.point(k), weights) if isinstance(rule, Importance) else np.nan
            found[k] = Estimate(
                parameters=self.parameters,
                theta=thetas[j][own],
                covariance=covariances[j][own][:, own],
                flat=dict.fromkeys(held[j][own].nonzero()[0].tolist(), Flatness.BOUNDARY),
                log_likelihood=float(points.value[k] - points.log_prior[k]) + decrement / 2,
                log_prior=float(points.log_prior[k]),
                decrement=decrement,
                converged=True,
                rule=Laplace() if checks.ladders and rule == Ladder.first_rule else rule,
                integration_error=float(checks.ladders[k].error if checks.ladders else error),
                stopped_short=False,
                failed_check="",
                modes=checks.point(k).per_subject("mode"),
                status=np.zeros(len(weights), np.int32),
                multimodal=np.zeros(len(weights), bool),
                evaluations=int(lockstep.stack.evaluations[k]),
                settings=self._settings,
            )
        return found


def _want_own_tiles(data: GroupedData, count: int) -> bool:
    """Whether `count` responses lose more to the padding of a single fit's tiles than it takes to compile their own."""
    linked = data.factors is not None and count * data.n_rows > _MANY_LINKED_ROWS
    return (count > _MANY and data.n_rows < _FEW_ROWS) or linked or not on_cpu()


def _converge(lockstep: Lockstep, checks: Checks) -> np.ndarray:
    """The responses that reach a maximum, with a measured curvature and under a confirmed rule."""
    done = np.zeros(len(lockstep.rules), bool)

    def pending() -> np.ndarray:
        return np.flatnonzero(np.isfinite(lockstep.points.value) & ~done)

    if checks.ladders:
        lockstep.ascend(pending(), Ladder.first_rule, 0.1)
        checks.climb_ladders(pending())
    for _ in range(_MAX_ROUNDS):
        for rule, which in list(lockstep.by_rule(pending())):
            lockstep.ascend(which, rule, _TOLERANCE)
            if (which := which[lockstep.confirm_limit(which, rule)]).size:
                which = which[lockstep.measure(which, rule)]
                which = which[lockstep.decrement(which) < 10 * _TOLERANCE]
                done[which] = checks.climb_ladders(which)
    return np.flatnonzero(done)


def estimate_many(
    model: Model,
    parameters: Parameters,
    data: GroupedData,
    settings: Settings,
    responses: Iterable[Columns | None],
    count: int,
) -> Iterator[Estimate | ValueError | None]:
    """As `estimate_with` on each response's columns, which are in the order of `data.rows`. None passes through."""
    with jax.enable_x64(True):
        batcher, size = Batcher(model, parameters, data, settings, count), len(parameters.start)

    def alone(columns: Columns) -> Estimate | ValueError:
        try:
            return estimate_with(model, parameters, to_device(replace(data, rows=data.rows | columns)), settings)
        except ValueError as error:
            return error

    def fit_chunk(chunk: list[Columns | None]) -> list[Estimate | ValueError | None]:
        found = iter(batcher([Task(own, parameters.start, np.zeros(size), np.eye(size)) for own in chunk if own]))
        return [next(found) or alone(own) if own else None for own in chunk]

    return in_chunks(fit_chunk, responses, batcher.chunk_size)


def in_chunks[Item, Result](
    function: Callable[[list[Item]], list[Result]], items: Iterable[Item], size: int
) -> Iterator[Result]:
    """`function` over lists of `size` items, on every core. Items are read only as they are needed."""

    def in_worker(chunk: list[Item]) -> list[Result]:
        with jax.enable_x64(True), one_blas_thread():  # the mode is local to each thread
            return function(chunk)

    items, workers = iter(items), usable_cores()
    if size == 1:  # nothing is compiled yet, and every thread would do it
        yield from in_worker(list(islice(items, 1)))
    pool, running = ThreadPoolExecutor(workers), deque[Future[list[Result]]]()
    try:
        while chunk := list(islice(items, size)):
            running.append(pool.submit(in_worker, chunk))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        while running:
            yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
