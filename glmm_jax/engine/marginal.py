"""Marginal likelihoods: the traceable front door of the engine."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.binding import Problem, bind, call_scalar, check_arguments
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.failures import describe_missing, is_concrete, report
from glmm_jax.engine.grouping import group
from glmm_jax.engine.kernel import integrate_peak
from glmm_jax.engine.model import Model
from glmm_jax.engine.points import Points
from glmm_jax.engine.precision import full_products
from glmm_jax.engine.rules import Laplace, Rule, check_rule, points_for
from glmm_jax.engine.shards import outline
from glmm_jax.engine.status import IntegrationWarning, Status
from glmm_jax.engine.sweep import sweep, total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integral:
    """One entry for each subject, in the order of `data.labels`.

    With several grouping factors there is one for each connected component, in the order of `data.subject_labels`,
    and `mode` is a dict with an entry for each of a factor's `data.labels`.

    Attributes:
        log_likelihood: the log marginal likelihood, without the subject's weight. NaN if the subject failed.
        mode: the mode of h, laid out like the model's effects.
        status: a `Status` code.
        log_height: h at the mode.
        log_det: log|H|, where H = -∇²h at the mode, in unconstrained coordinates.
        standard_error: the sampling error of `log_likelihood`. This and the rest are NaN except under `Importance`.
        ess: the effective sample size of the weights.
        max_weight: the largest weight, as a share of their sum.
        pareto_k: the tail shape of the weights. Above 0.7, the estimate and its standard error are unreliable.
    """

    log_likelihood: jax.Array
    mode: Any
    status: jax.Array
    log_height: jax.Array
    log_det: jax.Array
    standard_error: jax.Array
    ess: jax.Array
    max_weight: jax.Array
    pareto_k: jax.Array

    @property
    def ok(self) -> jax.Array:
        return self.status == Status.OK


def log_marginal(
    model: Model, params: Any, data: GroupedData, method: Rule = Laplace(), *, start: Any = None
) -> jax.Array:
    """The log likelihood Σ_i weight_i log ∫ p(y_i | b) p(b) db, with all constants. NaN if a subject fails.

    Works under `jit`, `grad`, `jvp`, `hessian` and `vmap`. Arguments are those of `integrate`, which tells why a
    subject failed. Outside `jit` a failure gives a warning, and one caused by NaN data an error.
    """
    value, status = _total(*prepare(model, params, data, method, start))
    if is_concrete(status, data) and (missing := describe_missing(data, np.asarray(status))):
        raise ValueError(missing)
    report(status, data)
    return value


def integrate(model: Model, params: Any, data: GroupedData, method: Rule = Laplace(), *, start: Any = None) -> Integral:
    """Each subject's log marginal likelihood, mode, status and diagnostics.

    Args:
        model: a `Model`.
        params: any pytree, handed to the model's functions. Leaves other than arrays and floats pass through.
        data: the result of `group`.
        method: `Laplace()`, `Quadrature(nodes)` or `Importance(draws, key)`.
        start: where to start the mode search, such as an earlier result's `mode`.

    A failed subject leaves the others alone: `jnp.where(out.ok, out.log_likelihood, 0).sum()` has finite gradients.
    """
    result = _integrate(*prepare(model, params, data, method, start))
    report(result.status, data)
    return result


def log_integral(
    h: Callable[[Any], jax.Array], start: Any, method: Rule = Laplace(), *, support: Any = None
) -> Integral:
    """log ∫ exp(h(b)) db for one scalar function, searched from `start`, which also gives the shape of `b`.

    The result is that of `integrate` without the axis over subjects, and is differentiable in whatever `h` captures.
    """
    if is_concrete(start) and not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(start)):
        raise ValueError("start must be finite: it is where the search for the mode begins.")
    model = Model(lambda _, b, row: call_scalar(h, "h", {"b": b}), lambda _, b: 0.0, start, support=support)
    data = group(np.zeros(1), by=np.zeros(1, int))
    result = jax.tree.map(lambda x: x[0], _integrate(*prepare(model, None, data, method, None)))
    if is_concrete(result.status) and not result.ok:
        code = Status(int(result.status))
        warnings.warn(f"In log_integral, {code.message} ({code.name}).", IntegrationWarning, stacklevel=2)
    return result


def prepare(
    model: Model, params: Any, data: GroupedData, method: Rule, start: Any
) -> tuple[Problem, GroupedData, Any, Points | None]:
    """The arguments of the jitted functions. Labels are left out, so that other labels need no new compilation."""
    check_rule(method)
    check_arguments(model, data)
    data = data.loaded() if data.streamed else data  # a trace cannot read files
    with full_products(data.dtype):
        problem = bind(model, params, outline(data))
    if start is not None:
        if problem.order and not (isinstance(start, dict) and set(start) == set(problem.order.names)):
            raise ValueError(f"start must be a dict with the keys {sorted(problem.order.names)}.")
        start = jax.tree.map(
            lambda part, at, b: part.from_effects(b, len(at), data.dtype), model.layout, data.subject_of, start
        )
    return problem, data.unlabelled(), start, points_for(method, problem.order, model.coordinates.size, data.dtype)


@jax.jit
def _integrate(problem: Problem, data: GroupedData, start: Any, points: Points | None) -> Integral:
    out = sweep(problem, data, start, partial(integrate_peak, points=points, with_tail=True))
    missing = jnp.full_like(out.log_likelihood, jnp.nan)
    diagnostics = [missing if value is None else value for value in out.diagnostics or [None] * 4]
    mode = problem.effects(out.mode)
    return Integral(out.log_likelihood, mode, out.status, out.log_height, out.log_det, *diagnostics)


_total = jax.jit(total)
