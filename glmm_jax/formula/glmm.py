"""`glmm`: a formula, a data frame and a family, fitted by the engine."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from glmm_jax.engine.rules import Importance, Laplace, Rule, check_rule
from glmm_jax.families import Family, Link, get_family
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.estimation import estimate
from glmm_jax.fitting.threads import one_blas_thread
from glmm_jax.formula import report
from glmm_jax.formula.compression import compress, for_original
from glmm_jax.formula.design import Design, build_design
from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.formula.evaluation import Functions
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.model import build_data, build_model, is_linear, start_params
from glmm_jax.formula.outcome import Outcome, read_outcome, submodel_formula, with_zeros
from glmm_jax.formula.reml import restriction
from glmm_jax.formula.restarts import narrowing, other_starts
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.start import start_submodels
from glmm_jax.formula.submodels import build_submodels, row_weights
from glmm_jax.inference.likelihood import Fitted
from glmm_jax.inference.notes import FitWarning

_WEIGHTS = """There is no weights=, because lme4 and glmmTMB mean different things by it. Name the column in one of:
  trials=         the number of trials behind a binomial proportion
  frequency=      how many times a row was observed
  precision=      what a row's variance is divided by, as in lmer
  group_weights=  how many times a whole group counts"""


def glmm(
    formula: str,
    frame: Any,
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
    resume: Any = None,
    progress: bool | None = None,
) -> FormulaFit:
    """Fit a mixed model written as in lme4, such as `y ~ x + (1 + x | g)` or `y ~ x + (1 | a/b) + (1 | c)`.

    Unlike `lmer`, it uses maximum likelihood by default; unlike `glmer`, it goes beyond Laplace's approximation
    where that is inaccurate. Non-convergence, separation and unidentified parameters give a `FitWarning`.

    Args:
        frame: a pandas or polars DataFrame, or a dict of arrays.
        family: a name such as "binomial", or a `Family`.
        link: the family's usual one by default.
        method: `Auto()`, or a definite rule.
        zero_inflation: a formula such as "~ 1" for the logit of the probability of a structural zero.
        hurdle: whether all zeros come from `zero_inflation`, which then defaults to "~ 1".
        dispersion: a formula for the log of the family's dispersion parameter.
        reml: restricted maximum likelihood, for linear Gaussian and lognormal models.
        trials: the column with the number of trials behind a binomial proportion.
        frequency: the column with the number of times that each row was observed.
        precision: the column that divides each row's variance.
        group_weights: the column with the number of times that each group counts.
        weights: always an error, which explains the four above.
        functions: more functions that the formulas may call, by name.
        max_steps, resume, progress: as in `fit`.
    """
    columns = {"trials": trials, "frequency": frequency, "precision": precision, "group_weights": group_weights}
    check_options(method, hurdle, reml, weights)
    design, family = read_design(
        formula, frame, get_family(family, link), zero_inflation, hurdle, dispersion, columns, functions
    )
    fit = fit_design(design, read_outcome(design, family), method, bool(reml), max_steps, progress, resume)
    for problem in report.problems(fit):
        warnings.warn(problem, FitWarning, stacklevel=2)
    return fit


def check_options(method: Rule | Auto, hurdle: bool, reml: bool, weights: None) -> None:
    if weights is not None:
        raise TypeError(_WEIGHTS)
    for name, flag in {"hurdle": hurdle, "reml": reml}.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    if not isinstance(method, Auto):
        check_rule(method)


@one_blas_thread()
def read_design(
    formula: str,
    frame: Any,
    family: Family,
    zero_inflation: str | None,
    hurdle: bool,
    dispersion: str | None,
    columns: dict[str, str | None],
    functions: Functions | None,
) -> tuple[Design, Family]:
    """The design, and the family with its model of the zeros."""
    zero_inflation = submodel_formula(zero_inflation, "zero_inflation")
    family = with_zeros(family, zero_inflation, hurdle)
    design = build_design(
        formula,
        frame,
        zero_inflation="~ 1" if zero_inflation is None and family.takes_zero_logit else zero_inflation,
        dispersion=submodel_formula(dispersion, "dispersion"),
        columns=columns,
        functions=functions,
    )
    return design, family


def choose_method(design: Design, linear: bool, method: Rule | Auto, reml: bool) -> tuple[Rule | Auto, bool]:
    """The method to use, and whether it is exact."""
    if reml and not linear:
        raise FormulaError(
            "reml=True needs a linear model: gaussian with the identity link, or lognormal, "
            "without censoring, zero inflation or random effects in the dispersion."
        )
    counts = row_weights(design) if reml else None
    if counts is not None and counts.sum() <= len(design.predictors["mean"].fixed.names):
        raise DataError(
            f"reml=True needs more observations than fixed effects, but the weights add up to {counts.sum():g}. "
            "frequency= and group_weights= count observations; relative weights belong in precision=."
        )
    if not design.groups or (linear and isinstance(method, Auto)):
        method = Laplace()
    exact = (
        (linear or not design.groups) and not isinstance(method, Importance) and getattr(method, "grid", "") != "sinh"
    )
    return method, exact


def fit_design(
    design: Design,
    outcome: Outcome,
    method: Rule | Auto,
    reml: bool,
    max_steps: int,
    progress: bool | None,
    resume: Any = None,
) -> FormulaFit:
    with one_blas_thread():
        submodels, shape = start_submodels(design, outcome, build_submodels(design, outcome))
        linear = is_linear(outcome.family, submodels)
        method, exact = choose_method(design, linear, method, reml)
        model, data = build_model(outcome.family, submodels), build_data(design, outcome, submodels)
        start = start_params(submodels, shape)
        compressed = compress(outcome.family, submodels, data, start) if exact else None
        used, rows, start, generalised = compressed or (model, data, start, None)
        if generalised is None and (reml or (linear and exact and design.groups)):
            generalised = Generalised.of(submodels, data)

    log_prior = restriction(generalised) if generalised and reml else None
    known = generalised.known_block(start) if generalised and exact else None
    options: dict[str, Any] = {"log_prior": log_prior, "max_steps": max_steps, "resume": resume, "progress": progress}
    options |= {"other_starts": other_starts(submodels, start, data.n_rows), "known": known}
    found = narrowing(partial(estimate, used, data=rows, method=method, **options), start, outcome.family, used.concave)
    fit = FormulaFit(model, data, for_original(found, data), design, outcome, submodels, reml, exact)
    fit.for_totals = Fitted(used, rows, found)
    return fit
