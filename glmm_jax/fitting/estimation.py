"""The way into a fit: check what was asked, open the objective, and keep the best of the maxima reached."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.binding import check_arguments, elimination_order
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.processes import failing_together
from glmm_jax.engine.rules import Rule, points_for
from glmm_jax.fitting.ascent import ascend
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.objective import KnownBlock, Objective
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.progress import Progress
from glmm_jax.fitting.records import Estimate, Settings
from glmm_jax.fitting.resuming import Trail
from glmm_jax.fitting.rounds import Rounds
from glmm_jax.fitting.scouting import OtherStarts, scout
from glmm_jax.fitting.with_optax import OptaxAscent


def estimate(
    model: Model,
    params: Any,
    data: GroupedData,
    method: Rule | Auto,
    *,
    constraints: Any = None,
    fixed: Any = None,
    log_prior: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    max_steps: int = 2000,
    resume: Any = None,
    progress: bool | None = None,
    other_starts: OtherStarts | None = None,
    known: KnownBlock | None = None,
) -> Estimate:
    several = isinstance(data, GroupedData) and data.spans_processes
    with failing_together(several), jax.enable_x64(True):
        check_arguments(model, data)
        parameters = Parameters(params, constraints, fixed, data.dtype)
        trail = Trail(parameters, resume)
    settings = Settings(method, log_prior, optimizer, max_steps)
    with trail, failing_together(several):
        return estimate_with(model, parameters, data, settings, progress, trail, other_starts, known)


def check_settings(model: Model, data: GroupedData, settings: Settings) -> None:
    method, max_steps = settings.method, settings.max_steps
    if not isinstance(method, Auto | Rule):
        raise TypeError(
            f"method must be gj.Auto(), gj.Laplace(), gj.Quadrature(...) or gj.Importance(...), not {method!r}."
        )
    order = elimination_order(model, data)
    if not isinstance(method, Auto):
        points_for(method, order, model.coordinates.size, data.dtype)  # refuses what it must before any compiling
    if not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"max_steps must be a whole number, not {max_steps!r}.")


def estimate_with(
    model: Model,
    parameters: Parameters,
    data: GroupedData,
    settings: Settings,
    progress: bool | None = False,
    trail: Trail | None = None,
    other_starts: OtherStarts | None = None,
    known: KnownBlock | None = None,
) -> Estimate:
    check_settings(model, data, settings)
    method, optimizer, max_steps = settings.method, settings.optimizer, settings.max_steps
    with jax.enable_x64(True):
        climb = ascend if optimizer is None else OptaxAscent(optimizer, parameters, settings.log_prior)
        with Progress(progress) as bar, Objective(model, parameters, data, settings.log_prior) as objective:
            trail = trail or Trail(parameters)
            objective.on_evaluation, objective.known = trail.followed_by(bar), known
            begin = partial(Rounds, objective, parameters, method, climb, max_steps, trail)
            found = (first := begin()).run()
            if other_starts and found.covariance is not None and first.steps_left and not first.trapped:
                higher = scout(objective, first.point, found.covariance, other_starts, first.ladder is not None)
                other = higher and begin(higher).run()
                if other and other.converged and other.log_likelihood + other.log_prior > first.point.value:
                    found = other
            return replace(found, settings=settings, evaluations=objective.evaluations)
