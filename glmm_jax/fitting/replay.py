"""Run a single fit's checks of its rule, its plateaus and its modes on every response of a stack.

Each check is given an objective that only remembers answers. What the checks ask for is computed together, and they
are run again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.auto import Auto, Ladder
from glmm_jax.fitting.information import Information
from glmm_jax.fitting.lockstep import Lockstep
from glmm_jax.fitting.objective import Objective
from glmm_jax.fitting.other_modes import search_again
from glmm_jax.fitting.plateaus import examine_flat, largest_plain_errors
from glmm_jax.fitting.stack import Points

_MAX_EXCESS = 20  # over a plain standard error; beyond it, a separate fit might stop short on the plateau


@dataclass(frozen=True, eq=False)
class _Point:
    """One response of `points`, read as a `Point`."""

    points: Points
    place: int
    rule: Rule

    def __getattr__(self, name: str) -> Any:
        return getattr(self.points, name)[self.place]

    def per_subject(self, name: str) -> Any:
        field = getattr(self.points.subjects, name)
        return {factor: x[self.place] for factor, x in field.items()} if isinstance(field, dict) else field[self.place]


class _Unanswered(Exception):
    """Its arguments are the rule and the θ's that a check is waiting for."""


class _Memory:
    """Stands in for the `Objective` of one response."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.answers: dict[tuple[Rule, bytes], _Point] = {}
        self.searches: list[tuple[Sequence[np.ndarray], Rule, Effort]] = []
        self.found: list[list[_Point]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective, name)

    def __call__(self, theta: np.ndarray, near: _Point, rule: Rule | None = None) -> _Point:
        return self.many([theta], near, rule)[0]

    def many(self, thetas: Sequence[np.ndarray], near: _Point, rule: Rule | None = None) -> list[_Point]:
        try:
            return [self.answers[rule or near.rule, theta.tobytes()] for theta in thetas]
        except KeyError:
            raise _Unanswered(rule or near.rule, thetas) from None

    def from_modes(self, theta: np.ndarray, rule: Rule, modes: Sequence[np.ndarray], effort: Effort) -> list[_Point]:
        if self.found:
            return self.found.pop(0)
        self.searches.append((modes, rule, effort))
        return []


@dataclass(frozen=True)
class _Metric:
    root: np.ndarray

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self.root @ (gradient @ self.root)


class Checks:
    def __init__(self, lockstep: Lockstep, method: Rule | Auto) -> None:
        self._lockstep = lockstep
        self._memories: list[Any] = [_Memory(lockstep.stack.objective) for _ in lockstep.rules]
        self.ladders = [Ladder(method, memory) for memory in self._memories] if isinstance(method, Auto) else []

    def point(self, k: int) -> Any:
        return _Point(self._lockstep.points, k, self._lockstep.rules[k])

    def climb_ladders(self, which: np.ndarray) -> np.ndarray:
        """Move each response to the rule that its ladder confirms. True where that is the one it had."""
        lockstep = self._lockstep
        if not self.ladders:
            return np.ones(len(which), bool)
        before = self._snapshots(which)
        metrics: dict[int, Any] = dict(zip(before, map(_Metric, lockstep.root(which)), strict=True))
        after = self._run(before, lambda k: self.ladders[k].climb(before[k], metrics[k]))
        for k, point in after.items():
            if point is not before[k]:
                lockstep.points.put(k, point.points.take(point.place))
                lockstep.rules[k] = point.rule
        return np.array([after[k] is before[k] for k in before], bool)

    def are_peaks(self, which: np.ndarray) -> np.ndarray:
        """Whether the likelihood falls away on both sides of each parameter that has a large standard error."""
        root = self._lockstep.root(which)
        excess = (np.linalg.norm(root, axis=2) / largest_plain_errors(self._lockstep.points.theta[which])).max(1)
        peaks, doubtful = excess <= 1, (excess > 1) & (excess < _MAX_EXCESS)
        points, signs = self._snapshots(which[doubtful]), np.ones(root.shape[1])
        known = {
            k: Information(w, signs, self._lockstep.information[k]) for k, w in zip(points, root[doubtful], strict=True)
        }
        verdicts = self._run(points, lambda k: examine_flat(self._memories[k], points[k], known[k], signs < 0))
        peaks[doubtful] = [verdicts[k] == ({}, None) for k in points]
        return peaks

    def have_one_mode(self, which: np.ndarray) -> np.ndarray:
        lockstep, points = self._lockstep, self._snapshots(which)
        if lockstep.stack.objective.model.concave:
            return np.ones(len(which), bool)
        self._run(points, lambda k: search_again(self._memories[k], points[k]))  # to learn where the searches start
        for k in points:
            memory = self._memories[k]
            _, rule, effort = memory.searches[0]
            starts = [*modes for modes, *_ in memory.searches]
            own = np.full(len(starts), k)
            found = lockstep.stack(
                own, lockstep.points.theta[own], rule, jax.tree.map(lambda *x: np.stack(x), *starts), effort
            )
            trials = (_Point(found, place, rule) for place in range(len(starts)))
            memory.found = [[next(trials) for _ in modes] for modes, *_ in memory.searches]
        verdicts = (search_again(self._memories[k], point) for k, point in points.items())
        return np.array([better is None and not several.any() for several, better in verdicts], bool)

    def _snapshots(self, which: np.ndarray) -> dict[int, Any]:
        points = self._lockstep.points.take(which)
        return {k: _Point(points, place, self._lockstep.rules[k]) for place, k in enumerate(which.tolist())}

    def _run(self, points: dict[int, Any], check: Any) -> dict[int, Any]:
        lockstep, results = self._lockstep, dict[int, Any]()
        for k in points:
            self._memories[k].answers = {}
        while len(results) < len(points):
            waiting: dict[Rule, list[tuple[int, np.ndarray]]] = {}
            for k in [k for k in points if k not in results]:
                try:
                    results[k] = check(k)
                except _Unanswered as question:
                    rule, thetas = question.args
                    waiting.setdefault(rule, []).extend((k, theta) for theta in thetas)
            for rule, questions in waiting.items():
                which, thetas = map(np.array, zip(*questions, strict=True))
                answers = lockstep.stack(which, thetas, rule, lockstep.points.modes(which))
                for place, (k, theta) in enumerate(questions):
                    self._memories[k].answers[rule, theta.tobytes()] = _Point(answers, place, rule)
        return results
