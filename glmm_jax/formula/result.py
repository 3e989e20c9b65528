"""What `glmm` returns."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.model import Model
from glmm_jax.fitting.records import Estimate
from glmm_jax.formula import curves, explained, means, nesting, new_groups, prediction, report, term_tests
from glmm_jax.formula.conditioned import Conditioned
from glmm_jax.formula.design import Design
from glmm_jax.formula.entries import FormulaEntries
from glmm_jax.formula.errors import DataError
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.linear import Linear
from glmm_jax.formula.model import is_linear
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.quantities import Quantities, State
from glmm_jax.formula.reml import restriction
from glmm_jax.formula.rows import fitted_rows, new_rows
from glmm_jax.formula.satterthwaite import Satterthwaite
from glmm_jax.formula.simulation import FormulaResponses
from glmm_jax.formula.submodels import Submodel
from glmm_jax.inference.nesting import Nesting
from glmm_jax.inference.responses import simulate
from glmm_jax.inference.result import Fit
from glmm_jax.inference.subjects import single_rows
from glmm_jax.inference.summary import Summary
lazy from glmm_jax.formula.replicates import replicates
lazy from glmm_jax.formula.saved_formula import formula_record


class FormulaFit(Fit):
    """A fitted formula: all that any `Fit` has, under the names of the data's columns.

    Attributes:
        params, standard_errors: numbers by section and name, as in `params["coef"]["Days"]`. The sections are coef,
            zero_inflation, dispersion, sd, correlation and family; `covariance` runs over all their entries.
        working_params: the estimates as `model` takes them, for `integrate` and `posterior` on `data`.
        log_likelihood: the restricted one under REML.
        exact: whether the integral over the effects has no error.
        singular: whether a covariance of random effects is on its boundary, as with a variance of zero.
        n_obs: the rows used, each counted `frequency` times.
        n_dropped, index: how many rows were dropped, and the labels of the others.
    """

    def __init__(
        self,
        model: Model,
        data: GroupedData,
        estimate: Estimate,
        design: Design,
        outcome: Outcome,
        submodels: dict[str, Submodel],
        reml: bool,
        exact: bool,
    ) -> None:
        super().__init__(model, data, estimate)
        self.design, self.outcome, self.reml, self.exact = design, outcome, reml, exact
        self.formula, self.family = design.predictors["mean"].formula, outcome.family
        self.submodels = submodels
        self.quantities = Quantities(estimate, design, outcome, submodels)
        self.working_params, self.params = self.params, self.quantities.tree(self.quantities.values)
        self.log_likelihood, self.log_prior = estimate.log_likelihood + estimate.log_prior, 0.0
        if exact:
            self.integration_error = float(np.spacing(abs(self.log_likelihood)))
        self.singular = any(component.singular for component in self.quantities.components)
        # A coefficient at infinity was estimated too.
        self.n_parameters = len(self.quantities.entries)
        self.n_obs = int(design.weights["frequency"].sum()) if "frequency" in design.weights else len(design.index)
        self.n_dropped, self.index = design.n_dropped, design.index

    @cached_property
    def entries(self) -> FormulaEntries:
        return FormulaEntries(self)

    @cached_property
    def satterthwaite(self) -> Satterthwaite | None:
        """Degrees of freedom for contrasts of `coef`; None unless the model is linear and Gaussian."""
        linear = is_linear(self.family, self.submodels)
        return Satterthwaite(self) if linear and self.estimate.covariance is not None else None

    @property
    def coef(self) -> pd.Series:
        """The mean's coefficients; infinite where they separate the response."""
        return _series(self.params, "coef")

    @property
    def coef_se(self) -> pd.Series:
        return _series(self.standard_errors, "coef")

    @property
    def zero_inflation_coef(self) -> pd.Series:
        """Coefficients for the logit of the probability of a structural zero, or of any zero under a hurdle."""
        return _series(self.params, "zero_inflation")

    @property
    def zero_inflation_coef_se(self) -> pd.Series:
        return _series(self.standard_errors, "zero_inflation")

    @property
    def dispersion_coef(self) -> pd.Series:
        """Coefficients for the log of the family's dispersion parameter, where it has a formula."""
        return _series(self.params, "dispersion")

    @property
    def dispersion_coef_se(self) -> pd.Series:
        return _series(self.standard_errors, "dispersion")

    @property
    def family_params(self) -> pd.Series:
        """The family's own parameters on their natural scale, such as sigma, theta, df or the ordinal thresholds."""
        return _series(self.params, "family")

    @property
    def family_params_se(self) -> pd.Series:
        return _series(self.standard_errors, "family")

    @property
    def variance_components(self) -> pd.DataFrame:
        """A row for each effect: group, term, sd, and `corr[name]` for each effect that it is correlated with."""
        rows = []
        for component in self.quantities.components:
            for k, name in enumerate(component.names):
                row = {"group": component.effects.term.group, "term": name, "sd": component.sd[k]}
                if component.pairs:
                    row |= {f"corr[{other}]": component.correlation[k, j] for j, other in enumerate(component.names)}
                rows.append(row)
        return pd.DataFrame(rows, columns=None if rows else ["group", "term", "sd"]).astype({"sd": float})

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For each grouping factor, the conditional modes: a row for each label and a column for each effect."""
        return {name: self.conditioned.modes_table(name) for name in self.design.groups}

    @property
    def random_effects_sd(self) -> dict[str, pd.DataFrame]:
        """Laid out like `random_effects`: the conditional standard deviations, as from lme4's `condVar`."""
        return {name: self.conditioned.deviations_table(name) for name in self.design.groups}

    @property
    def boundary(self) -> list[str]:
        at_end = self.quantities.having(State.SINGULAR, State.LIMIT, State.SEPARATED, State.BOUNDARY)
        return [entry.label for entry in at_end]

    @property
    def unidentified(self) -> list[str]:
        return [entry.label for entry in self.quantities.having(State.UNIDENTIFIED)]

    @property
    def notes(self) -> list[str]:
        """What happened to the data, any boundary, and whatever `glmm` warned of, in plain words."""
        return [*self.design.notes, *report.answers(self), *report.problems(self)]

    @cached_property
    def linear(self) -> Linear:
        return Linear(self)

    @cached_property
    def conditioned(self) -> Conditioned:
        rows, found = fitted_rows(self), self.estimate.modes
        modes = {k: signs * (found[k] if isinstance(found, dict) else found) for k, signs in self.linear.signs.items()}
        return Conditioned(self.linear, modes, rows.levels, [rows])

    @property
    def responses(self) -> FormulaResponses:
        return FormulaResponses(self, fitted_rows(self))

    def simulate(
        self, n: int = 1, seed: Any = None, *, effects: str = "new", frame: Any = None, progress: bool | None = None
    ) -> pd.DataFrame:
        """Responses drawn at the estimates: a row for each row used, or each row of `frame`, and `n` columns.

        `effects` are "new" for each column, or held at their "conditional" modes or at "zero".
        """
        if frame is None:
            return simulate(self.responses, n, seed, effects, progress)
        groups = [] if effects == "zero" else list(self.design.groups)
        rows = new_rows(self, frame, terms=groups, labels=groups, columns=("trials", "precision"))
        prediction.warn_if_open(undetermined := rows.undetermined(), rows.index[rows.positions], 3)
        if undetermined.all():
            raise DataError("The data do not determine the mean of any of these rows.")
        return simulate(FormulaResponses(self, rows.take(~undetermined)), n, seed, effects, progress)

    def _replicates(self, n: int, rng: np.random.Generator) -> Iterator[Any]:
        return replicates(self, n, rng)

    predict = prediction.predict  # type: ignore[assignment]
    effects_for = new_groups.effects_for
    marginal_means = means.marginal_means
    pairwise = means.pairwise
    icc = property(explained.icc)
    r_squared = property(explained.r_squared)
    plot_curve = curves.plot_curve

    def summary(self) -> Summary:
        """The facts of the fit, variance components, and coefficients with 95% Wald intervals and p-values."""
        return report.summarise(self)

    def _effect_axes(self) -> list[tuple[str, np.ndarray]]:
        (group,) = self.design.groups
        names, rows = self.linear.user_effects(group)
        return [(f"{name} | {group}", row * self.linear.signs[group]) for name, row in zip(names, rows, strict=True)]

    def coef_table(self, *, level: float = 0.95, sandwich: bool = False) -> pd.DataFrame:
        """Intervals and tests of `coef`: by t on Satterthwaite's df in a linear Gaussian model, and otherwise by z."""
        return term_tests.coef_table(self, level, sandwich)

    def anova(self, *, sandwich: bool = False) -> pd.DataFrame:
        """A joint type II test of each term: Satterthwaite's F in a linear Gaussian model, and otherwise Wald's χ²."""
        return term_tests.anova(self, sandwich)

    def _record(self) -> dict[str, Any]:
        return {"formula": formula_record(self)}

    def _reference(self, used: np.ndarray, sandwich: bool) -> tuple[np.ndarray, Callable[[np.ndarray], float] | None]:
        n_coef = len(self.coef)  # they are the first entries
        if sandwich or (used >= n_coef).any() or (exact := self.satterthwaite) is None:
            return super()._reference(used, sandwich)
        return exact.covariance[np.ix_(used, used)], lambda contrasts: exact.joint_df(contrasts[:, :n_coef])

    def _by_subject(self) -> tuple[GroupedData, Estimate, Any]:
        if not self.design.groups:
            return *single_rows(self.data, self.estimate), self.index
        factor, *others = self.design.groups.values()
        return self.data, self.estimate, self.data.subject_labels if others else factor.levels

    def _log_prior_on(self, data: GroupedData) -> Callable[[Any], Any] | None:
        return restriction(Generalised.of(self.submodels, data)) if self.reml else None

    def _obstacle(self, other: Any) -> str:
        return nesting.obstacle(self, other)

    def _nesting_in(self, larger: Any) -> Nesting:
        return nesting.nesting(self, larger)


def _series(tree: Any, section: str) -> pd.Series:
    return pd.Series(tree.get(section, {}), dtype=float)
