"""`fit`, and the object it returns."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Rule
from glmm_jax.engine.status import describe
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.estimation import Estimate, estimate
from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.inference import notes, summary
from glmm_jax.inference.responses import Responses, simulate
from glmm_jax.inference.sampler import SampledResponses, Sampler


class FitWarning(UserWarning):
    """A fit's numbers need care. The same text is in `Fit.notes` and in the summary."""


class Fit:
    """A fitted model. Values are NumPy's, in double precision, on the user's scale.

    Attributes:
        params: the estimates, laid out like the start.
        log_likelihood: at the estimates, with all constants and without the prior.
        log_prior: the prior's log density there, or 0.
        converged: whether the estimates are within 0.01 standard errors of a maximum.
        method: the rule that was used, to pass to `integrate` or `posterior`.
        integration_error: an estimate of the error in `log_likelihood`; NaN where it was not measured.
        parameter_names: a name for every numeric entry of `params`, in pytree order.
        n_parameters: how many free parameters were estimated.
        sampler: a `Sampler`, which a hand-written model needs for simulation and residuals.
    """

    sampler: Sampler | None = None

    def __init__(self, model: Model, data: GroupedData, estimate: Estimate) -> None:
        self.model, self.data, self.estimate = model, data, estimate
        parameters = estimate.parameters
        with jax.enable_x64(True):
            self.params = parameters.to_params(estimate.theta)
            self._entries = parameters.to_entries(estimate.theta)
            self._jacobian = None if estimate.covariance is None else parameters.jacobian(estimate.theta)
        self.log_likelihood, self.log_prior = estimate.log_likelihood, estimate.log_prior
        self.converged, self.method = estimate.converged, estimate.rule
        self.integration_error = estimate.integration_error
        self.n_parameters = len(estimate.theta)

    @cached_property
    def parameter_names(self) -> list[str]:
        return self.estimate.parameters.names

    @cached_property
    def standard_errors(self) -> Any:
        """Laid out like `params`: 0 where fixed, and NaN on a boundary or where they were not computed."""
        return self.estimate.parameters.from_entries(self._errors)

    @cached_property
    def covariance(self) -> np.ndarray | None:
        """The inverse observed information over `parameter_names`, by the delta method; None if not computed."""
        if self._jacobian is None or self.estimate.covariance is None:
            return None
        free = self.estimate.parameters.is_estimated
        covariance = np.zeros((len(free), len(free)))
        covariance[np.ix_(free, free)] = self._jacobian @ self.estimate.covariance @ self._jacobian.T
        undefined = np.isnan(self._errors)
        covariance[undefined] = covariance[:, undefined] = np.nan
        return covariance

    @cached_property
    def modes(self) -> Any:
        """Each subject's most likely effects, in the order of `data.labels`."""
        with jax.enable_x64(True):
            return jax.tree.map(
                np.asarray, jax.vmap(self.model.coordinates.to_effects)(jax.device_put(self.estimate.modes))
            )

    @property
    def boundary(self) -> list[str]:
        """The parameters whose likelihood is highest at an end of their range, such as a variance of zero."""
        return self._names_of(Flatness.BOUNDARY)

    @property
    def unidentified(self) -> list[str]:
        """The parameters that the data do not determine."""
        return self._names_of(Flatness.UNIDENTIFIED)

    @property
    def notes(self) -> list[str]:
        """Whatever needs attention, in plain words. Empty for a good fit."""
        found = [*notes.on_parameters(self.boundary, self.unidentified), *notes.on_estimate(self.estimate, self.data)]
        return [*found, *describe(self.estimate.status, self.data.labels).splitlines()]

    def summary(self) -> summary.Summary:
        """A table of estimates with 95% Wald intervals, under the facts of the fit. Prints as text."""
        parameters, estimate = self.estimate.parameters, self.estimate
        lower = upper = np.full(len(self._entries), np.nan)
        if estimate.covariance is not None:
            with jax.enable_x64(True):
                lower, upper = parameters.wald_limits(
                    estimate.theta, np.sqrt(np.diag(estimate.covariance)), self._errors
                )
        table = summary.parameter_table(
            self.parameter_names, self._entries, self._errors, lower, upper, parameters.is_estimated
        )
        title = f"Mixed model fitted by maximum {'a posteriori' if estimate.log_prior else 'likelihood'}"
        return summary.Summary([title, *summary.facts(estimate, self.data)], [table], self.notes)

    @property
    def responses(self) -> Responses:
        return SampledResponses(self)

    def simulate(self, n: int = 1, seed: Any = None, *, effects: str = "new", progress: bool | None = None) -> Any:
        """Responses drawn at the estimates: a frame with a row for each of the data's, and `n` columns.

        `effects` are "new" for each column, or held at their "conditional" modes or at "zero".
        """
        return simulate(self.responses, n, seed, effects, progress)

    def __repr__(self) -> str:
        return str(self.summary())

    @cached_property
    def _errors(self) -> np.ndarray:
        free = self.estimate.parameters.is_estimated
        errors = np.where(free, np.nan, 0)
        if self._jacobian is not None and self.estimate.covariance is not None:
            errors[free] = np.sqrt(((self._jacobian @ self.estimate.covariance) * self._jacobian).sum(1))
            errors[self.estimate.parameters.moved_by(list(self.estimate.flat))] = np.nan
        return errors

    def _names_of(self, kind: Flatness) -> list[str]:
        coordinates = [j for j, found in self.estimate.flat.items() if found is kind]
        return [self.parameter_names[k] for k in np.flatnonzero(self.estimate.parameters.moved_by(coordinates))]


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
        progress: whether to show a progress bar; by default, on long fits in a terminal or notebook.
        sampler: a `Sampler`, for simulation, residuals and the bootstrap.

    With more than 1,000 free parameters it uses L-BFGS and computes no standard errors. Anything in `Fit.notes` is
    also given as a `FitWarning`.
    """
    options = {"constraints": constraints, "fixed": fixed, "log_prior": log_prior, "optimizer": optimizer}
    result = Fit(model, data, estimate(model, params, data, method, max_steps=max_steps, progress=progress, **options))
    result.sampler = sampler
    for note in result.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return result
