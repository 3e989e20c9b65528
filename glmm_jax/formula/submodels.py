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


def build_submodels(design: Design, outcome: Outcome) -> dict[str, Submodel]:
    """By role: "mean", and "zero_inflation" and "dispersion" where the family reads them. Origins are still zero."""
    family, weights, predictors = outcome.family, row_weights(design), design.predictors
    lower, upper = _ends(outcome)
    mean = _submodel(predictors["mean"], lower, upper, weights)
    submodels = {"mean": _without_intercept(mean) if family.absorbs_intercept else mean}
    at_limit = np.zeros(len(lower), bool) if mean.separation is None else mean.separation.sides != 0
    if family.takes_zero_logit:
        zero = outcome.y == 0  # a zero that the mean makes certain says nothing about the other source of zeros
        submodels["zero_inflation"] = _submodel(predictors["zero_inflation"], ~zero | at_limit, zero, weights)
    if "dispersion" in predictors:
        silent = at_limit | (lower & upper)
        submodels["dispersion"] = _submodel(predictors["dispersion"], silent, silent, weights)
    elif family.dispersion is not None:
        constant = Basis(np.ones((1, 1)), np.zeros((len(lower), 0)), True)
        submodels["dispersion"] = Submodel(("Intercept",), constant, None, (), None, np.zeros(1))
    return submodels


def _ends(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The rows that gain from an infinite predictor. A link may reach an end of the range at a finite value."""
    family: Family = outcome.family
    lower, upper = family.ends(outcome.y, outcome.trials)
    increasing = not family.link.name.startswith("inverse")
    down, up = (increasing and bool(np.isinf(end)) for end in family.domain)
    return lower & (upper | down), upper & (lower | up)


def _submodel(predictor: Predictor, lower: np.ndarray, upper: np.ndarray, weights: np.ndarray | None) -> Submodel:
    matrix, order = predictor.fixed.matrix, canonical_order(predictor.fixed.names)
    basis = whiten(matrix, order, weights)
    separation = find_separation(basis, lower, upper)
    if separation is not None:
        kept = separation.informative
        order = order[~aliased_columns(matrix[kept][:, order])] if kept.any() else order[:0]
        basis = whiten(matrix, order, kept * (1.0 if weights is None else weights))
        basis.columns[~kept] = 0
    terms = sorted(predictor.random, key=lambda term: (min(map(name_key, term.columns.names)), term.covariance))
    effects = tuple(_effects(term, weights) for term in terms)
    return Submodel(predictor.fixed.names, basis, predictor.offset, effects, separation, np.zeros(basis.size))


def _effects(term: RandomTerm, weights: np.ndarray | None) -> Effects:
    matrix, names = term.columns.matrix, term.columns.names
    order = np.arange(len(names)) if term.covariance == "ar1" else canonical_order(names)
    basis = whiten(matrix, order, weights) if term.covariance == "us" else rescale(matrix, order)
    return Effects(term, get_covariance(term.covariance, len(names)), basis)


def _without_intercept(mean: Submodel) -> Submodel:
    """The columns stay centred, so the user's intercept is not zero: it is subtracted from the thresholds later."""
    if mean.names[:1] != ("Intercept",):
        raise FormulaError("The thresholds of an ordinal model are its intercept, so remove the '0 +' or '- 1'.")
    basis = Basis(mean.basis.transform[:, 1:], mean.basis.columns, False)
    return replace(mean, basis=basis, origin=np.zeros(basis.size))
