"""Each linear predictor in the working coordinates in which it is fitted."""

from dataclasses import dataclass, replace

import numpy as np

from glmm_jax.families import Covariance, Family, get_covariance
from glmm_jax.formula.aliasing import aliased_columns
from glmm_jax.formula.design import Design, Predictor, RandomTerm
from glmm_jax.formula.errors import FormulaError
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.separation import Separation, find_separation
from glmm_jax.formula.whitening import Basis, canonical_order, name_key, rescale, whiten


@dataclass(frozen=True, eq=False)
class Effects:
    """A random term. The user's effects are `unit · basis.transform @ L(θ) @ u`, with u standard normal."""

    term: RandomTerm
    structure: Covariance
    basis: Basis
    start_sd: float | None = None  # in units, where the data suggest one


@dataclass(frozen=True, eq=False)
class Submodel:
    """The user's coefficients are `basis.transform @ (origin + unit · θ)`, so θ starts at 0 and has no units."""

    names: tuple[str, ...]
    basis: Basis
    offset: np.ndarray | None
    effects: tuple[Effects, ...]
    separation: Separation | None
    origin: np.ndarray
    unit: float = 1.0

    def coefficients(self, theta: np.ndarray) -> np.ndarray:
        return self.basis.transform @ (self.origin + self.unit * theta)


def row_weights(design: Design) -> np.ndarray | None:
    """How many times each row counts."""
    kinds = [design.weights[kind] for kind in ("frequency", "group_weights") if kind in design.weights]
    return np.prod(kinds, axis=0) if kinds else None


def build_submodels(design: Design, outcome: Outcome, common: dict[str, Submodel] | None = None) -> dict[str, Submodel]:
    """By role: "mean", and "zero_inflation" and "dispersion" where the family reads them. Origins are still zero.

    `common` is the result of `whitened_predictors`, which responses of one design can share.
    """
    common = common or whitened_predictors(design)

    def submodel(role: str, lower: np.ndarray, upper: np.ndarray) -> Submodel:
        return _separated(common[role], predictors[role], lower, upper, weights)

    family, weights, predictors = outcome.family, row_weights(design), design.predictors
    lower, upper = _ends(outcome)
    mean = submodel("mean", lower, upper)
    submodels = {"mean": mean}
    at_limit = np.zeros(len(lower), bool) if mean.separation is None else mean.separation.sides != 0
    if family.takes_zero_logit:
        zero = outcome.y == 0  # a zero that the mean makes certain says nothing about the other source of zeros
        submodels["zero_inflation"] = submodel("zero_inflation", ~zero | at_limit, zero)
    if "dispersion" in predictors:
        silent = at_limit | (lower & upper)
        submodels["dispersion"] = submodel("dispersion", silent, silent)
    return completed(submodels, family)


def whitened_predictors(design: Design) -> dict[str, Submodel]:
    """The part of the submodels that depends on neither the response nor the family."""
    return {role: _submodel(predictor, row_weights(design)) for role, predictor in design.predictors.items()}


def completed(submodels: dict[str, Submodel], family: Family) -> dict[str, Submodel]:
    submodels = dict(submodels)
    if family.absorbs_intercept:
        submodels["mean"] = _without_intercept(submodels["mean"])
    if "dispersion" not in submodels and family.dispersion is not None:
        constant = Basis(np.ones((1, 1)), submodels["mean"].basis.columns[:, :0], True)
        submodels["dispersion"] = Submodel(("Intercept",), constant, None, (), None, np.zeros(1))
    return submodels


def _ends(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The rows that gain from an infinite predictor. A link may reach an end of the range at a finite value."""
    family: Family = outcome.family
    lower, upper = family.ends(outcome.y, outcome.trials)
    increasing = not family.link.name.startswith("inverse")
    down, up = (increasing and bool(np.isinf(end)) for end in family.domain)
    return lower & (upper | down), upper & (lower | up)


def _submodel(predictor: Predictor, weights: np.ndarray | None) -> Submodel:
    basis = whiten(predictor.fixed.matrix, canonical_order(predictor.fixed.names), weights, predictor.fixed.gram)
    terms = sorted(predictor.random, key=lambda term: (min(map(name_key, term.columns.names)), term.covariance))
    effects = tuple(_effects(term, weights) for term in terms)
    return Submodel(predictor.fixed.names, basis, predictor.offset, effects, None, np.zeros(basis.size))


def _separated(
    submodel: Submodel, predictor: Predictor, lower: np.ndarray, upper: np.ndarray, weights: np.ndarray | None
) -> Submodel:
    """Without the coefficients that have no finite estimate, if there are any."""
    if (separation := find_separation(submodel.basis, lower, upper)) is None:
        return submodel
    matrix, order, kept = predictor.fixed.matrix, canonical_order(predictor.fixed.names), separation.informative
    order = order[~aliased_columns(matrix[kept][:, order])] if kept.any() else order[:0]
    basis = whiten(matrix, order, kept * (1.0 if weights is None else weights))
    basis.columns[~kept] = 0
    return replace(submodel, basis=basis, separation=separation, origin=np.zeros(basis.size))


def _effects(term: RandomTerm, weights: np.ndarray | None) -> Effects:
    matrix, names = term.columns.matrix, term.columns.names
    order = np.arange(len(names)) if term.covariance == "ar1" else canonical_order(names)
    basis = whiten(matrix, order, weights, term.columns.gram) if term.covariance == "us" else rescale(matrix, order)
    return Effects(term, get_covariance(term.covariance, len(names)), basis)


def _without_intercept(mean: Submodel) -> Submodel:
    """The columns stay centred, so the user's intercept is not zero: it is subtracted from the thresholds later."""
    if mean.names[:1] != ("Intercept",):
        raise FormulaError("The thresholds of an ordinal model are its intercept, so remove the '0 +' or '- 1'.")
    basis = Basis(mean.basis.transform[:, 1:], mean.basis.columns, False)
    return replace(mean, basis=basis, origin=np.zeros(basis.size))
