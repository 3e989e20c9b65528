"""Model matrices. Formulaic chooses each term's contrasts and names its columns; they are then filled in place."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.parser import types as formulaic_types

from glmm_jax.formula.aliasing import gram_of
from glmm_jax.formula.errors import DataError, listing
from glmm_jax.formula.evaluation import Evaluator, Variable
from glmm_jax.formula.factors import Factor
from glmm_jax.formula.terms import Term, term_name

MAX_FIXED_COLUMNS = 2_000
MAX_RANDOM_COLUMNS = 200
MAX_CELLS = 10**9


@dataclass(frozen=True, eq=False)
class Columns:
    """A model matrix, and what it takes to build the same columns from other rows."""

    matrix: np.ndarray  # rows x columns, float64, column-major
    names: tuple[str, ...]
    terms: tuple[str, ...]  # the term of each column
    aliased: tuple[str, ...]  # the columns of `spec` that were dropped
    levels: dict[str, pd.Index]  # of each factor, in the order used
    spec: Any  # a formulaic ModelSpec, which looks each computed variable up by its label

    @cached_property
    def gram(self) -> np.ndarray:
        return gram_of(self.matrix)

    @property
    def variables(self) -> list[str]:
        """The labels of the variables that the columns are built from."""
        products = (product for part in self.spec.structure for product in part.scoped_terms)
        return list(dict.fromkeys(scoped.factor.expr for product in products for scoped in product.factors))

    def without(self, aliased: np.ndarray) -> "Columns":
        if not aliased.any():
            return self
        return replace(
            self,
            matrix=np.asfortranarray(self.matrix[:, ~aliased]),
            names=tuple(itertools.compress(self.names, ~aliased)),
            terms=tuple(itertools.compress(self.terms, ~aliased)),
            aliased=tuple(itertools.compress(self.names, aliased)),
        )


def build_columns(terms: Sequence[Term], evaluator: Evaluator, limit: int) -> Columns:
    nodes = dict.fromkeys(node for term in terms for node in term)
    _require_distinct([node.label for node in nodes])
    variables = {node.label: evaluator.variable(node) for node in nodes}
    levels = {label: value.levels for label, value in variables.items() if isinstance(value, Factor)}
    for label, found in levels.items():
        if len(found) < 2:
            raise DataError(f"The factor {label!r} has only one level, {listing(found.tolist())}, in the rows used.")
        _require_distinct([f"{label}[{level}]" for level in found[:limit]])
    rows = len(evaluator.table.index)
    width = _check_size(terms, variables, rows, limit)
    spec = _model_spec(terms, variables)
    names = tuple(name for part in spec.structure for name in part.columns)
    _require_distinct(names)
    if len(names) != width:
        raise DataError(
            f"The levels of {listing(list(levels))} make unusable column names. Rename any with '__' or ']'."
        )
    owners = [term for term, part in zip(terms, spec.structure, strict=True) for _ in part.columns]
    matrix = fill_matrix(spec, variables, rows)
    for name, term, column in zip(names, owners, matrix.T, strict=True):
        if len(term) > 1:  # a product of finite numbers can overflow
            evaluator.require_finite(column, name)
    return Columns(matrix, names, tuple(map(term_name, owners)), (), levels, spec)


def fill_matrix(spec: Any, variables: Mapping[str, Variable], rows: int) -> np.ndarray:
    """All the columns of `spec`. Within an interaction the first variable changes fastest."""
    matrix = np.zeros((rows, len(spec.column_names)), order="F")
    start = 0
    for product in (product for part in spec.structure for product in part.scoped_terms):
        # A row is nonzero in one combination of levels at most: find that column and write there alone.
        stride, present = 1, np.True_
        place: Any = 0
        numeric: list[list[tuple[int, np.ndarray]]] = []
        for scoped in product.factors:
            value = variables[scoped.factor.expr]
            if isinstance(value, Factor):
                present = present & (value.codes >= scoped.reduced)
                place = place + stride * (value.codes - scoped.reduced)
            else:
                columns = value.values() if isinstance(value, dict) else [value]
                numeric.append([(stride * k, column) for k, column in enumerate(columns)])
            stride *= _width(value) - scoped.reduced
        where: Any = slice(None)
        if np.ndim(present):
            where, place = np.flatnonzero(present), place[present]
        for choice in itertools.product(*numeric):
            first, *others = [column[where] for _, column in choice] or [1.0]
            with np.errstate(over="ignore", invalid="ignore"):
                matrix[where, start + place + sum(shift for shift, _ in choice)] = math.prod(others, start=first)
        start += stride
    return matrix


def _width(value: Variable) -> int:
    return len(value.levels) if isinstance(value, Factor) else len(value) if isinstance(value, dict) else 1


def _require_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"Two columns of the model would be named {listing(repeated)}. Rename a column or a level.")


def _check_size(terms: Sequence[Term], variables: Mapping[str, Variable], rows: int, limit: int) -> int:
    """The number of columns, found before any is built. Each factor of a term is either absent or in contrasts."""
    pieces: dict[frozenset[str], int] = {}
    for term in terms:
        options = [
            [(node.label, _width(value) - 1), ("", 1)] if isinstance(value, Factor) else [(node.label, _width(value))]
            for node, value in ((node, variables[node.label]) for node in term)
        ]
        for choice in itertools.product(*options):
            pieces[frozenset(label for label, _ in choice if label)] = math.prod(count for _, count in choice)
    width = sum(pieces.values())
    if width > limit:
        sizes = {term_name(term): math.prod(_width(variables[node.label]) for node in term) for term in terms}
        widest = max(sizes, key=sizes.__getitem__)
        raise DataError(
            f"The design would have {width:,} columns and the limit is {limit:,}; its widest term, {widest!r}, spans "
            f"{sizes[widest]:,}. A factor with many levels usually belongs after a bar, as in (1 | g)."
        )
    if rows * width > MAX_CELLS:
        raise DataError(f"The design would have {rows:,} rows by {width:,} columns; the limit is {MAX_CELLS:,} cells.")
    return width


def _model_spec(terms: Sequence[Term], variables: Mapping[str, Variable]) -> Any:
    def outline(value: Variable) -> tuple[bool, tuple[Any, ...] | None]:
        if isinstance(value, Factor):
            return True, tuple(str(level) for level in value.levels)
        return False, tuple(value) if isinstance(value, dict) else None

    if "1" in variables:
        raise DataError("A predictor cannot be named '1', which stands for the intercept. Rename the column.")
    labels = tuple(tuple(node.label for node in term) for term in terms)
    return _layout(labels, tuple((label, *outline(value)) for label, value in variables.items()))


@lru_cache(maxsize=64)
def _layout(terms: tuple[tuple[str, ...], ...], variables: tuple[tuple[str, bool, Any], ...]) -> Any:
    """Formulaic's layout, from one stand-in row. It only looks variables up, and so evaluates no text.

    Each variable comes with whether it is a factor, and with its levels or the suffixes of its columns.
    """

    def stand_in(is_factor: bool, names: Any) -> Any:
        if is_factor:
            return pd.Series(pd.Categorical.from_codes([0], pd.Index(list(names))))
        return np.zeros(1) if names is None else {suffix: np.zeros(1) for suffix in names}

    def lookups(term: tuple[str, ...]) -> Any:
        factors = [formulaic_types.Factor(label, eval_method="lookup") for label in term]
        return formulaic_types.Term(factors or [formulaic_types.Factor("1", eval_method="literal")])

    spec = formulaic.ModelSpec(formulaic.SimpleFormula(map(lookups, terms)), output="numpy", na_action="ignore")
    context = {label: stand_in(*outline) for label, *outline in variables}
    return spec.get_model_matrix(pd.DataFrame(index=pd.RangeIndex(1)), context=context).model_spec
