"""Whether two formula fits have comparable likelihoods, and whether one model is a special case of the other."""

import numpy as np
import pandas as pd

from glmm_jax.families import Family
from glmm_jax.formula.aliasing import aliased_columns
from glmm_jax.formula.design import Design, Predictor, RandomTerm
from glmm_jax.formula.factors import Factor
from glmm_jax.inference.nesting import Nesting
lazy from glmm_jax.formula.result import FormulaFit

_FIT_BY_ML = "Fit both with reml=False"


def obstacle(one: FormulaFit, other: FormulaFit) -> str:
    """Why the likelihoods cannot be compared; empty if they can."""
    if one.reml != other.reml:
        return f"one is fitted by REML and one by maximum likelihood. {_FIT_BY_ML}"
    order = _matching_rows(one, other)
    if order is None:
        counts = len(one.index), len(other.index)
        if counts[0] != counts[1] or (set(one.index) != set(other.index)):
            return (
                f"they were fitted to different rows ({counts[0]:,} and {counts[1]:,} of them). If missing values "
                "are the cause, first drop the rows that either model lacks"
            )
        return "their rows have different responses or weights. A transformed response changes the likelihood's scale"
    if len({_measure(fit.family) for fit in (one, other)}) > 1 and _measures_differ(one, other):
        return f"a {one.family.name} and a {other.family.name} likelihood mix probabilities with densities"
    if one.reml:
        first, second = one.design.predictors["mean"].fixed.matrix, other.design.predictors["mean"].fixed.matrix[order]
        if not (first.shape == second.shape and lies_within(first, second)):
            return f"they are REML fits with different fixed effects, and so describe different residuals. {_FIT_BY_ML}"
        volumes = [np.linalg.slogdet(fit.submodels["mean"].basis.transform)[1] for fit in (one, other)]
        if abs(volumes[0] - volumes[1]) > 1e-6:
            return f"they are REML fits whose fixed effects are scaled differently, which shifts it. {_FIT_BY_ML}"
    return ""


def _measure(family: Family) -> tuple[bool, bool]:
    """Whether every value has a probability, and whether zero has."""
    return family.support.discrete, family.support.mass_at_zero or family.takes_zero_logit


def _measures_differ(one: FormulaFit, other: FormulaFit) -> bool:
    return one.family.support.discrete != other.family.support.discrete or not (
        one.family.support.discrete or one.outcome.y.all()
    )


def _observations(fit: FormulaFit) -> np.ndarray:
    """All that must agree, row by row."""
    ones, outcome = np.ones(len(fit.index)), fit.outcome
    counts = fit.design.weights.get("frequency", ones) * fit.design.weights.get("group_weights", ones)
    # An ordinal fit numbers its levels, where another family would read them as counts.
    y = fit.design.response.values if fit.family.absorbs_intercept else outcome.y
    return np.column_stack([y, counts])


def _matching_rows(one: FormulaFit, other: FormulaFit) -> np.ndarray | None:
    """For each row of `one`, its place in `other`: by label, or by content where the frame was reordered."""
    first, second = _observations(one), _observations(other)
    if first.shape != second.shape:
        return None
    if one.outcome.trials is not None and other.outcome.trials is not None:
        first, second = np.column_stack([first, one.outcome.trials]), np.column_stack([second, other.outcome.trials])
    same_labels = one.index.equals(other.index)
    order = np.arange(len(first))
    if not same_labels and one.index.is_unique and other.index.is_unique:
        order = other.index.get_indexer(one.index)
        same_labels = bool((order >= 0).all())
    if same_labels and np.array_equal(first, second[order]):
        return order
    if not same_labels and (one.n_dropped and other.n_dropped):
        return None
    shared = sorted(one.design.table.columns.keys() & other.design.table.columns.keys())
    keys = [
        pd.util.hash_pandas_object(
            pd.concat([pd.DataFrame(x), *(fit.design.table.columns[name] for name in shared)], axis=1), index=False
        ).to_numpy()
        for x, fit in ((first, one), (second, other))
    ]
    order = np.empty(len(first), int)
    order[np.argsort(keys[0], kind="stable")] = np.argsort(keys[1], kind="stable")
    return order if np.array_equal(keys[0], keys[1][order]) else None


def lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether the columns of `outer` span those of `inner`."""
    return not inner.shape[1] or bool(aliased_columns(np.column_stack([outer, inner]))[outer.shape[1] :].all())


def nesting(small: FormulaFit, large: FormulaFit) -> Nesting:
    order = _matching_rows(small, large)
    assert order is not None
    nested, boundaries = _families(small.family, large.family)
    ones = np.ones(len(order))
    precisions = small.design.weights.get("precision", ones), large.design.weights.get("precision", ones)[order]
    nested &= np.allclose(precisions[0] / precisions[1], precisions[0][0] / precisions[1][0])
    for role in large.submodels:
        inner, outer = (fit.design.predictors.get(role) for fit in (small, large))
        if role not in small.submodels:
            # At the limit, any other parameter of the vanished part has no meaning, and no χ² theory applies.
            nested &= outer is None or (outer.fixed.names == ("Intercept",) and not outer.random)
            continue
        (x, offset), (wider, other_offset) = _fixed_part(inner, len(order)), _fixed_part(outer, len(order))
        shift = offset - other_offset[order]
        nested &= lies_within(np.column_stack([x, shift]) if np.abs(shift).max() > 1e-10 else x, wider[order])
        terms, others = (predictor.random if predictor else () for predictor in (inner, outer))
        nested &= all(_term_within(term, small.design, others, large.design, order) for term in terms)
        for group, factor in large.design.groups.items():
            added = sum(len(term.columns.names) for term in others if term.group == group)
            added -= sum(len(t.columns.names) for t in terms if _same(small.design.groups[t.group], factor, order))
            boundaries += max(added, 0)
    return Nesting(bool(nested), boundaries)


def _families(small: Family, large: Family) -> Nesting:
    """The larger may add zero inflation, or have the smaller as its limit."""
    inner, outer, boundaries = small.name, large.name, 0
    if outer.startswith("zero_inflated_") and not inner.startswith("zero_inflated_"):
        outer, boundaries = outer.removeprefix("zero_inflated_"), 1
    if outer != inner and large.limit is not None:
        wrapper = next(
            (prefix for prefix in ("zero_inflated_", "hurdle_", "censored_") if outer.startswith(prefix)), ""
        )
        outer = wrapper + large.limit.family.removeprefix("truncated_" if wrapper else "")
        boundaries += 1
    return Nesting(inner == outer and small.link.name == large.link.name, boundaries)


def _fixed_part(predictor: Predictor | None, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """A dispersion without a formula is a constant."""
    if predictor is None:
        return np.ones((n_rows, 1)), np.zeros(n_rows)
    return predictor.fixed.matrix, np.zeros(n_rows) if predictor.offset is None else predictor.offset


def _same(factor: Factor, other: Factor, order: np.ndarray) -> bool:
    """Whether two factors divide the rows alike, whatever their names and labels."""
    pairs = np.unique(factor.codes.astype(np.int64) * len(other.levels) + other.codes[order])
    return len(factor.levels) == len(other.levels) == len(pairs)


def _term_within(
    term: RandomTerm, design: Design, others: tuple[RandomTerm, ...], wider: Design, order: np.ndarray
) -> bool:
    """Whether the larger model's terms for the same factor can give any covariance that `term` can."""
    hosts = [other for other in others if _same(design.groups[term.group], wider.groups[other.group], order)]

    def held(columns: np.ndarray, host: RandomTerm) -> bool:
        matrix, single = host.columns.matrix[order], columns.shape[1] == 1
        if host.covariance == "us" or (host.covariance == "cs" and matrix.shape[1] == 2):
            return lies_within(columns, matrix)
        if host.covariance == term.covariance and host.columns.names == term.columns.names:
            return True
        if host.covariance == "cs" and term.covariance == "diag":
            return set(term.columns.names) <= set(host.columns.names)
        # One effect is a column on its own, or all of them with a correlation of one.
        parts = [*(matrix.T if host.covariance != "ar1" else []), *([matrix.sum(1)] * (host.covariance != "diag"))]
        return single and any(lies_within(columns, part[:, None]) for part in parts)

    matrix = term.columns.matrix
    pieces = list(matrix.T[..., None]) if term.covariance == "diag" else [matrix]
    return all(any(held(piece, host) for host in hosts) for piece in pieces)
