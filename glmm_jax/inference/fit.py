"""`fit`: a hand-written model and grouped data, fitted by maximum likelihood."""

import warnings
from collections.abc import Callable
from typing import Any

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.estimation import estimate
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.result import Fit
from glmm_jax.inference.sampler import Sampler


def fit(
    model: Model,
    params: Any,
    data: GroupedData,
    method: Rule | Auto = Auto(),
    *,
    constraints: Any = None,
    fixed: Any = None,
    log_prior: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    max_steps: int = 2000,
    resume: Any = None,
    progress: bool | None = None,
    sampler: Sampler | None = None,
) -> Fit:
    """Maximise the marginal likelihood, in double precision whatever JAX's mode, on every core.

    Args:
        model: a `Model`.
        params: where to start: any pytree. Every number in it is estimated unless `fixed` says otherwise.
        data: the result of `group`.
        method: `Auto()`, or a definite rule.
        constraints: a `Bijection` such as `positive` for the leaves that need one, as in `{"sd": gj.positive}`.
        fixed: True, or an array of booleans, for the leaves to hold at their start, as in `{"df": True}`.
        log_prior: `f(params)`, added to the objective on the user's scale, without a Jacobian.
        optimizer: an optax optimiser to use in place of the built-in quasi-Newton method.
        max_steps: the most optimiser steps.
        resume: an `Interrupted`, which Ctrl-C raises, or an earlier fit: its free parameters replace the start.
        progress: whether to show a progress bar; by default, on long fits in a terminal or notebook.
        sampler: a `Sampler`, for simulation, residuals and the bootstrap.

    With more than 1,000 free parameters it uses L-BFGS and computes no standard errors. Anything in `Fit.notes` is
    also given as a `FitWarning`.
    """
    options = {"constraints": constraints, "fixed": fixed, "log_prior": log_prior, "optimizer": optimizer}
    found = estimate(model, params, data, method, max_steps=max_steps, resume=resume, progress=progress, **options)
    result = Fit(model, data, found)
    result.sampler = sampler
    for note in result.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return result
