"""What `fit` returns. Each method hands over to the module that does its work."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.engine.posterior import posterior
from glmm_jax.engine.status import describe
from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.fitting.records import Estimate
from glmm_jax.fitting.resuming import Checkpoint
from glmm_jax.inference import (
    archive,
    delta,
    diagnostics,
    hypotheses,
    integrand_plot,
    intervals,
    nesting,
    notes,
    plots,
    prediction,
    saved_model,
    saving,
    subjects,
    summary,
)
from glmm_jax.inference.entries import Entries, TreeEntries
from glmm_jax.inference.intervals import Names
from glmm_jax.inference.likelihood import Fitted
from glmm_jax.inference.responses import Responses, simulate
from glmm_jax.inference.sampler import SampledResponses, Sampler
from glmm_jax.inference.user_rows import effects_at, effects_tables
lazy from glmm_jax.inference.bootstrap import Bootstrap, bootstrap, sampled_replicates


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
        n_obs: the number of rows.
        sampler: a `Sampler`, which a hand-written model needs for simulation and residuals.
    """

    sampler: Sampler | None = None

    def __init__(self, model: Model, data: GroupedData, estimate: Estimate) -> None:
        self.model, self.data, self.estimate = model, data, estimate
        # For work that needs no subject's own terms, which a linear model does on compressed rows.
        self.for_totals = Fitted(model, data, estimate)
        with jax.enable_x64(True):
            self.params = estimate.parameters.to_params(estimate.theta)
        self.log_likelihood, self.log_prior = estimate.log_likelihood, estimate.log_prior
        self.converged, self.method = estimate.converged, estimate.rule
        self.integration_error = estimate.integration_error
        self.n_parameters, self.n_obs = len(estimate.theta), data.n_rows

    @cached_property
    def entries(self) -> Entries:
        return TreeEntries(self.estimate)

    @property
    def parameter_names(self) -> list[str]:
        return self.entries.names

    @property
    def checkpoint(self) -> Checkpoint:
        """What `resume=` reads."""
        return Checkpoint.at(self.estimate.parameters, self.estimate.theta, self.estimate.decrement < 1)

    @cached_property
    def standard_errors(self) -> Any:
        """Laid out like `params`: 0 where fixed, and NaN on a boundary or where they were not computed."""
        return self.entries.tree(self.entries.errors.copy())

    @cached_property
    def covariance(self) -> np.ndarray | None:
        """The inverse observed information over `parameter_names`, by the delta method; None if not computed."""
        return None if self.estimate.covariance is None else self.entries.covariance()

    @cached_property
    def sandwich_covariance(self) -> np.ndarray:
        """Like `covariance`, but valid under a wrong model of the variation within subjects, if there are many."""
        return subjects.sandwich_covariance(self)

    @property
    def sandwich_errors(self) -> Any:
        """Standard errors from `sandwich_covariance`, laid out like `params`."""
        return self.entries.tree(np.sqrt(np.diag(self.sandwich_covariance)))

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return float(np.log(self.n_obs) * self.n_parameters - 2 * self.log_likelihood)

    @cached_property
    def modes(self) -> Any:
        """Each subject's most likely effects, in the order of `data.labels`."""
        return effects_at(self.model, self.estimate.modes)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """`modes` as a frame for each grouping factor; a single factor is called "subject"."""
        return effects_tables(self.data, self.modes)

    @property
    def random_effects_sd(self) -> dict[str, pd.DataFrame]:
        """Laid out like `random_effects`: standard deviations given the data, by the normal approximation."""
        with jax.enable_x64(True):
            given = posterior(self.model, self.params, self.data, start=self.modes)
        return effects_tables(self.data, self.modes, given.covariance)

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
        return [*found, *describe(self.estimate.status, self.data.subject_labels).splitlines()]

    def summary(self) -> summary.Summary:
        """A table of estimates with 95% Wald intervals, under the facts of the fit. Prints as text."""
        entries, estimate = self.entries, self.estimate
        lower, upper = intervals.wald_limits(entries, entries.errors, 0.95).T
        table = summary.parameter_table(entries.names, entries.values, entries.errors, lower, upper, entries.free)
        title = f"Mixed model fitted by maximum {'a posteriori' if estimate.log_prior else 'likelihood'}"
        return summary.Summary([title, *summary.facts(estimate, self.data)], [table], self.notes)

    def confint(
        self,
        method: str = "wald",
        level: float = 0.95,
        parameters: Names = None,
        *,
        n: int = 1000,
        seed: Any = None,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Confidence intervals: a frame of estimate, lower and upper, indexed by `parameter_names`.

        Args:
            method: "wald", "sandwich" (Wald with sandwich errors), "profile" or "bootstrap".
            parameters: a name or several, of single entries or whole arrays and sections; by default all free ones.
            n, seed: the bootstrap's replicates and random seed.
        """
        return intervals.confint(self, parameters, method, level, n, seed, progress)

    def profile(
        self, parameters: Names = None, *, level: float = 0.99, points: int = 8, progress: bool | None = None
    ) -> pd.DataFrame:
        """Profile likelihoods, at `points` values on each side of each estimate, out to the limits at `level`.

        The columns are parameter, value, log_likelihood and zeta: the signed root of twice the fall from the peak.
        """
        return intervals.profile(self, parameters, level, points, progress)

    def derive(self, function: Callable[[Any], Any], *, level: float = 0.95, sandwich: bool = False) -> pd.DataFrame:
        """The estimate, se, lower and upper of `function(params)`, by the delta method.

        The function may use NumPy or JAX, and return a number, an array or a dict of them: each number gets a row.
        """
        return delta.derive(self, function, level, sandwich)

    def test(self, contrast: Any, value: Any = 0.0, *, sandwich: bool = False) -> pd.DataFrame:
        """A joint Wald test that `contrast` equals `value`: χ², or Satterthwaite's F for a linear model's coefficients.

        `contrast` is a name, a dict from name to weight, a list of either, a matrix, or a function as in `derive`.
        """
        return hypotheses.joint_test(self, contrast, value, sandwich)

    def influence(self, parameters: Names = None, *, refit: int = 30, progress: bool | None = None) -> pd.DataFrame:
        """For each subject, Cook's distance over `parameters`, and each estimate less its value without the subject.

        The `refit` most influential subjects (True for all) are left out in turn; the rest are first-order estimates.
        """
        return subjects.influence(self, parameters, refit, progress)

    @property
    def responses(self) -> Responses:
        return SampledResponses(self)

    def simulate(self, n: int = 1, seed: Any = None, *, effects: str = "new", progress: bool | None = None) -> Any:
        """Responses drawn at the estimates: a frame with a row for each of the data's, and `n` columns.

        `effects` are "new" for each column, or held at their "conditional" modes or at "zero".
        """
        return simulate(self.responses, n, seed, effects, progress)

    def bootstrap(self, n: int = 1000, seed: Any = None, *, progress: bool | None = None) -> Bootstrap:
        """The parametric bootstrap: `n` sets of responses simulated at the estimates, each fitted like the data."""
        return bootstrap(self, n, seed, progress)

    def _replicates(self, n: int, rng: np.random.Generator) -> Iterator[Any]:
        return sampled_replicates(self, n, rng)

    predict = prediction.predict
    residuals = diagnostics.residuals
    check_dispersion = diagnostics.check_dispersion
    check_zeros = diagnostics.check_zeros
    plot_residuals = plots.plot_residuals
    plot_random_effects = plots.plot_random_effects
    plot_profile = plots.plot_profile
    plot_integrand = integrand_plot.plot_integrand

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, with the data that it used, to a file that `gj.load` reads. It holds numbers and text only."""
        archive.write(path, {**self._record(), "result": saving.result_record(self)})

    def __repr__(self) -> str:
        return str(self.summary())

    def _record(self) -> dict[str, Any]:
        return {"model": saved_model.model_record(self)}

    def _reference(self, used: np.ndarray, sandwich: bool) -> tuple[np.ndarray, Callable[[np.ndarray], float] | None]:
        """For a test of some entries: their covariance, and any rule from contrasts to F's denominator df."""
        return intervals.covariance_of(self, sandwich)[np.ix_(used, used)], None

    def _by_subject(self) -> tuple[GroupedData, Estimate, Any]:
        """The data and estimates with a subject for each independent unit, and the units' labels."""
        return self.data, self.estimate, self.data.subject_labels

    def _log_prior_on(self, data: GroupedData) -> Callable[[Any], Any] | None:
        return self.estimate.settings.log_prior

    def _obstacle(self, other: Any) -> str:
        return nesting.obstacle(self, other)

    def _nesting_in(self, larger: Any) -> nesting.Nesting:
        return nesting.nesting(self, larger)

    def _effect_axes(self) -> list[tuple[str, np.ndarray]]:
        """A name for each effect, and its weights on the coordinates in which a subject is integrated."""
        scale = "" if self.model.support is None else ", unconstrained"
        return [(f"Effect {k}{scale}", row) for k, row in enumerate(np.eye(self.model.coordinates.size))]

    def _names_of(self, kind: Flatness) -> list[str]:
        coordinates = [j for j, found in self.estimate.flat.items() if found is kind]
        return [self.parameter_names[k] for k in np.flatnonzero(self.estimate.parameters.moved_by(coordinates))]
