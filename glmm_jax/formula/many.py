"""`glmm_many`: one formula and data frame, and thousands of responses."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.rules import Rule
from glmm_jax.families import Family, Link, get_family
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.progress import track
from glmm_jax.formula.design import Design
from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.formula.evaluation import Functions
from glmm_jax.formula.frames import read_table
from glmm_jax.formula.glmm import check_options, read_design
from glmm_jax.formula.nesting import lies_within
from glmm_jax.formula.outcome import read_outcome
from glmm_jax.formula.refits import Observed, fit_responses
from glmm_jax.formula.response import Response
from glmm_jax.formula.terms import parse_formula
from glmm_jax.formula.weights import named_weights
from glmm_jax.inference.columns import ResponseColumns
from glmm_jax.inference.many import ManyFits, warn_of_trouble
from glmm_jax.inference.many_tests import ratio_tests
from glmm_jax.inference.records import Record


def _section(table: str, section: str) -> Any:
    def read(fits: FormulaFits) -> pd.DataFrame:
        names = [name for name in fits.parameter_names if name.startswith(f"{section}.")]
        return getattr(fits, table)[names].rename(columns=lambda name: name.removeprefix(f"{section}."))

    return property(read)


class FormulaFits(ManyFits):
    """All that `ManyFits` has, and `FormulaFit`'s estimates as frames with a row for each response.

    Attributes:
        coef, zero_inflation_coef, dispersion_coef, family_params: add `_se` for their standard errors.
        singular: whether a covariance of random effects is on its boundary.
        design_notes: what happened to the data, such as rows dropped or columns aliased.
    """

    coef, coef_se = _section("params", "coef"), _section("standard_errors", "coef")
    zero_inflation_coef = _section("params", "zero_inflation")
    zero_inflation_coef_se = _section("standard_errors", "zero_inflation")
    dispersion_coef, dispersion_coef_se = _section("params", "dispersion"), _section("standard_errors", "dispersion")
    family_params, family_params_se = _section("params", "family"), _section("standard_errors", "family")

    def __init__(self, records: Iterable[Record], labels: pd.Index, design: Design, options: dict[str, Any]) -> None:
        """`options` are all that a likelihood ratio test needs two sets of fits to share."""
        super().__init__(records, labels)
        self._design, self.design_notes, self.singular = design, list(design.notes), self._series("singular")
        self._options = options
        if not self.parameter_names:
            self.parameter_names = [f"coef.{name}" for name in design.predictors["mean"].fixed.names]

    @property
    def variance_components(self) -> pd.DataFrame:
        """The standard deviations and correlations of the random effects, named as in `params`."""
        return self.params[[name for name in self.parameter_names if name.startswith(("sd.", "correlation."))]]

    def test(self, contrast: Any, value: Any = 0.0) -> pd.DataFrame:
        """As `ManyFits.test`, where the name of a term stands for all its coefficients.

        Given the fits of a formula with fewer fixed effects to the same responses, it makes likelihood ratio tests,
        which also hold where a coefficient is infinite.
        """
        if isinstance(contrast, FormulaFits):
            if reason := self._obstacle(contrast) or ("such a test takes no value" if np.any(value) else ""):
                raise ValueError(f"These fits cannot be tested against the others: {reason}.")
            return ratio_tests(contrast._records, self._records, self.index)
        if isinstance(contrast, str | list | tuple):
            parts = [contrast] if isinstance(contrast, str) else contrast
            contrast = [*self._coefficients_of(part) for part in parts]
        return super().test(contrast, value)

    def _obstacle(self, small: FormulaFits) -> str:
        own, other = (fits._design.predictors["mean"].fixed.matrix for fits in (self, small))
        if not (self.index.equals(small.index) and self._design.index.equals(small._design.index)):
            return "they have different responses or rows"
        if self._options["reml"] or small._options["reml"]:
            return "REML likelihoods with different fixed effects are not comparable. Fit both with reml=False"
        if differing := [name for name, option in self._options.items() if option != small._options[name]]:
            return f"they must differ in their fixed effects alone, but differ in {', '.join(differing)}"
        if other.shape[1] >= own.shape[1] or not lies_within(other, own):
            return "the others' fixed effects must be a special case of these. Write large.test(small)"
        return ""

    def _coefficients_of(self, term: Any) -> list[Any]:
        columns = self._design.predictors["mean"].fixed
        owners = zip(columns.names, columns.terms, strict=True)
        return [name for name, owner in owners if isinstance(term, str) and owner == term] or [term]

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.design_notes])


def glmm_many(
    formula: str,
    frame: Any,
    responses: Any,
    family: str | Family = "gaussian",
    link: str | Link | None = None,
    *,
    method: Rule | Auto = Auto(),
    zero_inflation: str | None = None,
    hurdle: bool = False,
    dispersion: str | None = None,
    reml: bool = False,
    trials: str | None = None,
    frequency: str | None = None,
    precision: str | None = None,
    group_weights: str | None = None,
    weights: None = None,
    functions: Functions | None = None,
    max_steps: int = 2000,
    progress: bool | None = None,
) -> FormulaFits:
    """Fit `formula` to each of many responses, as `glmm` would one by one.

    A response that cannot be fitted gets a status and NaN, and leaves the others alone. One `FitWarning` counts those
    that need attention.

    Args:
        formula: with nothing before its "~", as in `~ x + (1 | g)`.
        responses: numbers, rows by responses: an array, a scipy.sparse matrix, a data frame or a dict of columns.
            They are read a few at a time.

    The other arguments are those of `glmm`.
    """
    check_options(method, hurdle, reml, weights)
    if parse_formula(formula).response is not None:
        raise FormulaError("glmm_many takes a formula with nothing before its '~', such as '~ x + (1 | g)'.")
    columns = {"trials": trials, "frequency": frequency, "precision": precision, "group_weights": group_weights}
    texts = {"formula": formula, "zero_inflation": zero_inflation, "dispersion": dispersion}
    variables = [*parse_formula(text, role).variables() for role, text in texts.items() if text is not None]
    names = [*(*variable.names() for variable in variables), *named_weights(columns).values()]
    table, name = read_table(frame, names, allow_none=True), "response"
    while name in names:
        name += "_"
    shared = pd.DataFrame(table.columns, pd.RangeIndex(len(table.index))).set_axis(table.index)
    source = ResponseColumns(responses, len(shared), table.index if isinstance(frame, pd.DataFrame) else None)
    options = get_family(family, link), zero_inflation, hurdle, dispersion, columns, functions

    def read(y: np.ndarray) -> tuple[Design, Family]:
        return read_design(f"{name} {formula}", shared.assign(**{name: y}), *options)

    design, full_family = read(np.zeros(len(shared)))
    observed = map(partial(_observed, design, full_family, read), source, source.labels, strict=True)
    records = fit_responses(design, observed, len(source), method, bool(reml), max_steps)
    parsed = parse_formula(formula)
    facts: dict[str, Any] = columns | {"family": (full_family.name, full_family.link.name), "reml": reml}
    facts |= {"zero_inflation": zero_inflation, "dispersion": dispersion, "offsets": set(parsed.offsets)}
    facts |= {"random effects": _random_terms(design), "method": "auto" if isinstance(method, Auto) else method}
    fits = FormulaFits(track(records, len(source), "Fitting", progress), source.labels, design, facts)
    if (fits.status == "invalid").all():
        raise DataError(f"No response suits the model. {fits.notes.iloc[0]}")
    warn_of_trouble(fits)
    return fits


def _observed(design: Design, family: Family, read: Any, y: np.ndarray, label: Any) -> Observed | Record:
    try:
        own = design
        if np.isnan(y[design.positions]).any():  # it loses rows, and so has a design of its own
            own, _ = read(y)
            if (columns := _columns(own)) != _columns(design):
                lost = [name for name in _columns(design) if name not in columns]
                return Record("failed", f"Without its missing rows, the response has no estimate of {', '.join(lost)}.")
        response = Response(str(label), "numeric", y[own.positions])
        return Observed(own, read_outcome(replace(own, response=response), family))
    except DataError as error:
        return Record("invalid", str(error))


def _random_terms(design: Design) -> set[Any]:
    return {(term.group, term.covariance, frozenset(term.columns.names)) for term in design.predictors["mean"].random}


def _columns(design: Design) -> list[str]:
    predictors = design.predictors.values()
    return [*part.names for p in predictors for part in (p.fixed, *(term.columns for term in p.random))]
