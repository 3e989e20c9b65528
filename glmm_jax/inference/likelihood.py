"""A finished fit's likelihood, opened again on the code that the fit compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Laplace
from glmm_jax.fitting.auto import Auto, Ladder
from glmm_jax.fitting.objective import Objective, Point
from glmm_jax.fitting.records import Estimate
from glmm_jax.fitting.restricted import WHOLE_SPACE, Surface, maximise_on
from glmm_jax.inference.entries import Entries


class Fitted(NamedTuple):
    """The arguments of `reopened`."""

    model: Model
    data: GroupedData
    estimate: Estimate


def climbing(estimate: Estimate, data: GroupedData) -> Auto | None:
    """The `Auto` that chose the rule, if there was a choice."""
    method = estimate.settings.method
    return method if isinstance(method, Auto) and not data.crossed else None


@contextmanager
def reopened(
    model: Model, data: GroupedData, estimate: Estimate, with_prior: bool = True
) -> Iterator[tuple[Objective, Point]]:
    """The objective, and its value at the estimates. JAX is in 64-bit mode inside."""
    # Auto computes Laplace's approximation in the program of its later rungs.
    rule = Ladder.first_rule if climbing(estimate, data) and isinstance(estimate.rule, Laplace) else estimate.rule
    log_prior = estimate.settings.log_prior if with_prior else None
    with jax.enable_x64(True), Objective(model, estimate.parameters, data, log_prior) as objective:
        (peak,) = objective.from_modes(estimate.theta, rule, [estimate.modes])
        yield objective, peak


def highest(
    objective: Objective,
    entries: Entries,
    near: Point,
    guess: np.ndarray,
    surface_near: Callable[[np.ndarray], Surface] = lambda theta: WHOLE_SPACE,
) -> Point | None:
    """The maximum on a surface, from `guess`; None if it is out of reach. What lands on a boundary is tried afresh."""

    def ascend_from(theta: np.ndarray) -> Point | None:
        with np.errstate(all="ignore"):
            surface = surface_near(theta)
        return maximise_on(objective, surface, theta, near, entries.information)

    point = ascend_from(guess)
    if point is None or not np.isfinite(point.value):
        point = ascend_from(near.theta)
    if point is not None and np.isfinite(point.value) and (stuck := entries.stuck(point.theta)):
        fresh = point.theta.copy()
        start = entries.estimate.parameters.start[stuck]
        fresh[stuck] = np.where(np.abs(start - fresh[stuck]) < 3, np.clip(start, -1, 1), start)  # it may be flat too
        if (other := ascend_from(fresh)) is not None and other.value > point.value:
            return other
    return point
