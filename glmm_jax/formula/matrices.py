"""Model matrices. Each column is filled in place, and no block of indicators is ever built apart."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.formula.aliasing import gram_of
from glmm_jax.formula.contrasts import Block, Piece, blocks, new_pieces, width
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
    aliased: tuple[str, ...]  # the columns of `layout` that were dropped
    levels: dict[str, pd.Index]  # of each factor, in the order used
    layout: tuple[Block, ...]

    @cached_property
    def gram(self) -> np.ndarray:
        return gram_of(self.matrix)

    @property
    def variables(self) -> list[str]:
        """The labels of the variables that the columns are built from."""
        return list(dict.fromkeys(part.label for block in self.layout for part in block.parts))

    @property
    def all_names(self) -> list[str]:
        """With the aliased ones."""
        return [*block.names for block in self.layout]

    def without(self, aliased: np.ndarray) -> Columns:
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
    nodes = dict.fromkeys([*term for term in terms])
    _require_distinct([node.label for node in nodes])
    variables = {node.label: evaluator.variable(node) for node in nodes}
    if "1" in variables:
        raise DataError("A predictor cannot be named '1', which stands for the intercept. Rename the column.")
    levels = {label: value.levels for label, value in variables.items() if isinstance(value, Factor)}
    for label, found in levels.items():
        if len(found) < 2:
            raise DataError(f"The factor {label!r} has only one level, {listing(found.tolist())}, in the rows used.")
        _require_distinct([f"{label}[{level}]" for level in found[:limit]])
    rows, labels = len(evaluator.table.index), [tuple(node.label for node in term) for term in terms]
    pieces = list(new_pieces(labels, variables))
    _check_size(terms, pieces, variables, rows, limit)
    by_term = [list(blocks(term, new, variables)) for term, new in zip(labels, pieces, strict=True)]
    layout = tuple(itertools.chain(*by_term))
    names = tuple([*block.names for block in layout])
    _require_distinct(names)
    owners = [term for term, own in zip(terms, by_term, strict=True) for block in own for _ in block.names]
    matrix = fill_matrix(layout, variables, rows)
    for name, term, column in zip(names, owners, matrix.T, strict=True):
        if len(term) > 1:  # a product of finite numbers can overflow
            evaluator.require_finite(column, name)
    return Columns(matrix, names, tuple(map(term_name, owners)), (), levels, layout)


def fill_matrix(layout: Sequence[Block], variables: Mapping[str, Variable], rows: int) -> np.ndarray:
    matrix = np.zeros((rows, sum(len(block.names) for block in layout)), order="F")
    start = 0
    for block in layout:
        # A row is nonzero in one combination of levels at most: find that column and write there alone.
        stride = 1
        present: Any = np.True_
        place: Any = 0
        numeric: list[list[tuple[int, np.ndarray]]] = []
        for label, reduced in block.parts:
            value = variables[label]
            if isinstance(value, Factor):
                present = present & (value.codes >= reduced)
                place = place + stride * (value.codes - reduced)
            else:
                columns = value.values() if isinstance(value, dict) else [value]
                numeric.append([(stride * k, column) for k, column in enumerate(columns)])
            stride *= width(value) - reduced
        where: Any = slice(None)
        if np.ndim(present):
            where, place = np.flatnonzero(present), place[present]
        for choice in itertools.product(*numeric):
            first, *others = [column[where] for _, column in choice] or [1.0]
            with np.errstate(over="ignore", invalid="ignore"):
                matrix[where, start + place + sum(shift for shift, _ in choice)] = math.prod(others, start=first)
        start += stride
    return matrix


def _require_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"Two columns of the model would be named {listing(repeated)}. Rename a column or a level.")


def _check_size(
    terms: Sequence[Term], pieces: list[list[Piece]], variables: Mapping[str, Variable], rows: int, limit: int
) -> None:
    """Before any column is named or built."""
    total = sum(math.prod(width(variables[x]) - reduced for x, reduced in piece) for new in pieces for piece in new)
    if total > limit:
        sizes = {term_name(term): math.prod(width(variables[node.label]) for node in term) for term in terms}
        widest = max(sizes, key=sizes.__getitem__)
        raise DataError(
            f"The design would have {total:,} columns and the limit is {limit:,}; its widest term, {widest!r}, spans "
            f"{sizes[widest]:,}. A factor with many levels usually belongs after a bar, as in (1 | g)."
        )
    if rows * total > MAX_CELLS:
        raise DataError(f"The design would have {rows:,} rows by {total:,} columns; the limit is {MAX_CELLS:,} cells.")
