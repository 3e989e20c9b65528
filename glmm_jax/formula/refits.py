"""Fits of many responses to one design.

All share one model, whose submodels have origin 0 and unit 1. Each response keeps the coordinates that a separate fit
would give it, through an affine map to that model's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, compress

import jax
import numpy as np

from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.lockstep import Runaway
from glmm_jax.fitting.many import Batcher, in_chunks
from glmm_jax.fitting.objective import Objective
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.records import Estimate, Settings
from glmm_jax.fitting.scouting import OtherStarts
from glmm_jax.fitting.stack import Task
from glmm_jax.formula import report
from glmm_jax.formula.design import Design
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.glmm import choose_method, fit_design
from glmm_jax.formula.many_satterthwaite import SharedSatterthwaite
from glmm_jax.formula.many_starts import Observed, Started, start_all, unless_constant
from glmm_jax.formula.model import build_data, build_model, is_linear, start_params
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.quantities import State
from glmm_jax.formula.regular import regular_records
from glmm_jax.formula.reml import restriction
from glmm_jax.formula.restarts import may_be_stuck, other_starts
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.structures import LINEAR_STRUCTURES, linear_basis
from glmm_jax.formula.submodels import Submodel, completed, whitened_predictors
from glmm_jax.inference.records import Record, record_of

_FAR = 200.0  # a separated row's predictor is at least about this far out
_FAST_LINKS = ("log", "logit", "probit", "cloglog")  # which are at their limits there


def fit_responses(
    design: Design, responses: Iterable[Observed | Record], count: int, method: Rule | Auto, reml: bool, max_steps: int
) -> Iterator[Record]:
    responses = map(unless_constant, responses)
    for first in responses:
        if isinstance(first, Record):
            yield first
            continue
        with jax.enable_x64(True):
            refitter = _Refitter(design, first.outcome, count, method, reml, max_steps)
        yield from in_chunks(refitter, chain([first], responses), refitter.batcher.chunk_size)


class _Refitter:
    def __init__(
        self, design: Design, example: Outcome, count: int, method: Rule | Auto, reml: bool, max_steps: int
    ) -> None:
        self._design, self._reml, self._max_steps = design, reml, max_steps
        family, trials = example.family, design.weights.get("trials", example.trials)
        self._whitened = whitened_predictors(design)
        self._common = completed(self._whitened, family)
        self._linear, offset = is_linear(family, self._common), self._common["mean"].offset
        y = np.zeros(len(design.index)) if offset is None else offset  # what a linear model fits at β = 0
        blank = Outcome(family, np.exp(y) if family.name == "lognormal" else y, trials)
        self._method, self._exact = choose_method(design, self._linear, method, reml)
        self._model, self._data = build_model(family, self._common), build_data(design, blank, self._common)
        self._order = np.asarray(self._data.positions)
        shape = np.array(family.start(example.y, example.trials).shape, float)
        self._parameters = parameters = _parameters(self._common, shape)
        self._places = parameters.places
        runaway = None
        if family.limit and family.limit.parameter == "log_dispersion" and "dispersion" not in design.predictors:
            runaway = Runaway(int(self._places["dispersion"][0]), family.limit.direction)
        log_prior = restriction(Generalised.of(self._common, self._data)) if reml else None
        settings = Settings(self._method, log_prior, None, max_steps)
        self.batcher = Batcher(self._model, parameters, self._data, settings, count, runaway)
        self._objective = cache(partial(Objective, self._model, parameters, self._data, None))

    def __call__(self, observed: list[Observed | Record]) -> list[Record]:
        chunk = start_all(self._design, self._whitened, observed)
        started = {k: item for k, item in enumerate(chunk) if isinstance(item, Started)}
        tasks = {k: task for k, item in started.items() if (task := self._task(item))}
        found = {k: e for k, e in zip(tasks, self.batcher(list(tasks.values())), strict=True) if e}
        doubted = list(compress(found, self._may_be_near_singular(list(found.values()))))
        local = self.batcher.are_local([(tasks[k], found[k], self._other_starts(started[k])) for k in doubted])
        for k in compress(doubted, local):
            del found[k]
        quick = regular_records({k: (started[k], estimate) for k, estimate in found.items()}, self._full_fit)
        return [
            item if isinstance(item, Record) else self._finish(item, tasks.get(k), found.get(k), quick.get(k))
            for k, item in enumerate(chunk)
        ]

    def _may_be_near_singular(self, estimates: list[Estimate]) -> np.ndarray:
        """A quick screen. A singular value of L has a variance of at most the sum of those of L's entries."""
        whole = np.array([len(estimate.theta) == len(self._parameters.start) for estimate in estimates], bool)
        near = ~whole
        if not whole.any():
            return near
        theta = np.array([estimate.theta for estimate in compress(estimates, whole)])
        variances = np.array([np.diagonal(np.asarray(estimate.covariance)) for estimate in compress(estimates, whole)])
        for role, submodel in self._common.items():
            for effects, place in zip(submodel.effects, self._places["random"][role], strict=True):
                if effects.structure.name not in LINEAR_STRUCTURES:
                    return np.ones(len(estimates), bool)
                factors = np.tensordot(theta[:, place], linear_basis(effects.structure), 1)
                near[whole] |= np.linalg.svd(factors, compute_uv=False)[:, -1] <= 2 * variances[:, place].sum(1) ** 0.5
        return near

    def _other_starts(self, item: Started) -> OtherStarts:
        return other_starts(item.submodels, start_params(item.submodels, item.shape), len(self._order))

    def _task(self, item: Started) -> Task | None:
        start, places = self._parameters.start.copy(), self._places
        if item.design is not self._design or len(item.shape) != len(places["shape"]):
            return None
        start[places["shape"]], shift, matrix = item.shape, np.zeros(len(start)), np.eye(len(start))
        for role, submodel in item.submodels.items():
            place = places[role]
            if submodel.separation is None:
                shift[place], matrix[place, place] = submodel.origin, submodel.unit
            elif (embedded := self._embed(role, item)) is None:
                return None
            else:
                shift[place], matrix[np.ix_(place, place)] = embedded
            for effects, place in zip(submodel.effects, places["random"][role], strict=True):
                scales = place if effects.structure.name in LINEAR_STRUCTURES else place[:1]  # the others are angles
                matrix[scales, scales] = submodel.unit
        return Task({"y": item.outcome.y[self._order]}, start, shift, matrix)

    def _embed(self, role: str, item: Started) -> tuple[np.ndarray, np.ndarray] | None:
        """A separated response has fewer coefficients. In the common model it lies far along the separating line."""
        submodel, family, transform = item.submodels[role], item.outcome.family, self._common[role].basis.transform
        separation = submodel.separation
        assert separation is not None
        if role == "mean" and (family.absorbs_intercept or family.link.name not in _FAST_LINKS):
            return None
        margins = self._design.predictors[role].fixed.matrix @ separation.direction
        nearest = (separation.sides * margins)[separation.sides != 0].min(initial=np.inf)
        if (
            not 1e-3 * np.abs(margins).max() < nearest
            or (np.abs(margins[separation.informative]) > 1e-12 * nearest).any()
        ):
            return None
        columns = np.zeros(transform.shape)
        columns[:, : submodel.basis.size] = submodel.unit * submodel.basis.transform
        origin = submodel.basis.transform @ submodel.origin + _FAR / nearest * separation.direction
        return np.linalg.solve(transform, origin), np.linalg.solve(transform, columns)

    def _finish(self, item: Started, task: Task | None, estimate: Estimate | None, record: Record | None) -> Record:
        submodels = item.submodels
        if record is None or estimate is None:
            try:
                fit = self._fit(item, estimate)
            except ValueError as error:
                return Record("failed", str(error))
            record, estimate, submodels = _record(fit), fit.estimate, fit.submodels
        if not self._linear or estimate.covariance is None:
            return record
        if task is None:  # it has rows of its own
            return record._replace(satterthwaite=lambda: fit.satterthwaite)
        coefficients = self._places["mean"], submodels["mean"].unit * submodels["mean"].basis.transform
        parts = estimate.theta, estimate.covariance, *coefficients, task.shift, task.matrix.diagonal().copy()
        objective = self._objective
        return record._replace(satterthwaite=lambda: SharedSatterthwaite(*parts, objective))

    def _fit(self, item: Started, found: Estimate | None) -> FormulaFit:
        if found is not None:
            fit = self._full_fit(item, found)
            if not any(map(may_be_stuck, fit.quantities.components)):
                return fit
        return fit_design(item.design, item.outcome, self._method, self._reml, self._max_steps, False)

    def _full_fit(self, item: Started, found: Estimate) -> FormulaFit:
        """Only to be read for its numbers: the model and data are the common ones."""
        design, outcome, submodels, shape = item
        if len(found.theta) < len(self._parameters.start):
            found = replace(found, parameters=_parameters(submodels, shape))
        return FormulaFit(self._model, self._data, found, design, outcome, submodels, self._reml, self._exact)


def _parameters(submodels: dict[str, Submodel], shape: np.ndarray) -> Parameters:
    return Parameters(start_params(submodels, shape))


def _record(fit: FormulaFit) -> Record:
    problems = report.problems(fit)
    record = record_of(fit, report.answers(fit) + problems)._replace(singular=fit.singular)
    if record.converged and record.status != "inaccurate" and fit.quantities.having(State.SEPARATED):
        return record._replace(status="separated")
    return record._replace(status="unidentified") if problems and record.status == "ok" else record
