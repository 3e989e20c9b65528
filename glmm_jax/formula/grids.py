"""The reference grid of marginal means: cells of the chosen variables, crossed with values of all the others."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.arguments import check_choice
from glmm_jax.formula.errors import listing, suggestion
from glmm_jax.formula.factors import Factor, as_factor, interaction
from glmm_jax.formula.frames import as_series
from glmm_jax.formula.rows import Syntax
from glmm_jax.formula.submodels import row_weights
lazy from glmm_jax.formula.result import FormulaFit

MAX_CELLS = 10**5
MAX_COMBINATIONS = 10**6
MAX_ROWS = 10**9
_FEW_VALUES = 20
_ROWS_AT_ONCE = 2**16


def as_names(names: Any) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def predictor_columns(fit: FormulaFit, groups: Collection[str]) -> dict[str, bool]:
    """The data's columns that predictions read, and whether each is used as labels."""
    syntax, table = Syntax(fit), fit.design.table.columns
    labelled = {*syntax.nodes[label].names() for c in syntax.matrices(groups) for label in c.levels}
    names = dict.fromkeys(name for node in syntax.needed(groups) for name in node.names() if name in table)
    return {name: name in labelled or table[name].dtype.kind not in "iuf" for name in names}


class Grid:
    """Each cell of `index` is averaged over the same rows of the other variables, which have `weights`."""

    def __init__(self, fit: FormulaFit, variables: Any, at: Any, weights: str, groups: Collection[str]) -> None:
        check_choice("weights", weights, ("equal", "proportional", "rows"))
        if not isinstance(at, Mapping | None):
            raise TypeError('at takes a dict from columns to values, such as {"time": [0, 6]}.')
        names = as_names(variables)
        self._table, self._labelled = fit.design.table.columns, predictor_columns(fit, groups)
        self._counts = row_weights(fit.design)
        for name in [*names, *(at or {})]:
            if name not in self._labelled:
                hint = suggestion(str(name), self._labelled) or f" They are {listing(list(self._labelled), 20)}."
                raise ValueError(f"{name!r} is not among the columns that the model's predictors use.{hint}")
        if not names or len(set(names)) < len(names):
            raise ValueError(f"Name one column or more for the means, each once, not {names}.")
        chosen = {name: _chosen(name, values) for name, values in (at or {}).items()}
        cells = {name: chosen[name] if name in chosen else self._levels(name) for name in names}
        self._cells = _product(cells, MAX_CELLS)
        self.index = pd.DataFrame(self._cells).set_index(names).index
        others = [name for name in self._labelled if name not in names]
        self._others, counts = self._background(others, chosen, weights)
        self.weights = counts / counts.sum()
        if len(self.index) * len(counts) > MAX_ROWS:
            raise ValueError(
                f"{len(self.index):,} means over {len(counts):,} rows each pass the limit of {MAX_ROWS:,}."
            )

    def frames(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Some cells at a time: how many, and their rows, cell by cell."""
        size = len(self.weights)
        for cells in np.split(np.arange(len(self.index)), range(0, len(self.index), max(_ROWS_AT_ONCE // size, 1))[1:]):
            own, others = np.repeat(cells, size), np.tile(np.arange(size), len(cells))
            frame = {name: values.take(own) for name, values in self._cells.items()}
            yield len(cells), frame | {name: values.take(others) for name, values in self._others.items()}

    def _levels(self, name: str) -> pd.Index:
        levels = as_factor(self._table[name]).levels
        if not self._labelled[name] and len(levels) > _FEW_VALUES:
            raise ValueError(f"{name!r} has {len(levels):,} values. Choose some, as in at={{{name!r}: [0, 1]}}.")
        return levels

    def _background(self, names: list[str], chosen: dict[str, pd.Index], weights: str) -> tuple[dict[str, Any], Any]:
        """The values of `names` that are crossed, times those that are taken from the data, and their counts."""
        crossed, observed = {name: chosen[name] for name in names if name in chosen}, []
        for name in (name for name in names if name not in chosen):
            column = self._table[name]
            if weights != "rows" and not self._labelled[name] and not has_two_values(column):
                crossed[name] = pd.Index([np.average(column.to_numpy(float), weights=self._counts)])
            elif weights == "equal":
                crossed[name] = as_factor(column).levels
            else:
                observed.append(name)
        values = _product(crossed, MAX_COMBINATIONS)
        counts: np.ndarray = np.ones(1)
        size, examples = math.prod(map(len, crossed.values())), np.zeros(1, int)
        if observed and weights == "rows":
            examples = np.arange(len(self._table[observed[0]]))
            counts = np.ones(len(examples)) if self._counts is None else self._counts
        elif observed:
            numbered = [as_factor(self._table[name]) for name in observed]
            codes = interaction([Factor(f.codes, pd.RangeIndex(len(f.levels))) for f in numbered], observed).codes
            counts, examples = np.bincount(codes, self._counts), np.empty(codes.max() + 1, int)
            examples[codes] = np.arange(len(codes))
        if size > 1 and size * len(counts) > 100 * MAX_COMBINATIONS:
            raise ValueError(f"at crosses {size:,} combinations with {len(counts):,} rows. Choose fewer values.")
        values = {name: x.repeat(len(counts)) for name, x in values.items()}
        values |= {name: self._table[name].array.take(np.tile(examples, size)) for name in observed}
        return values, np.tile(counts, size)


def has_two_values(column: pd.Series) -> bool:
    values = column.to_numpy(float)
    return bool(((values == values.min()) | (values == values.max())).all())


def _chosen(name: str, values: Any) -> pd.Index:
    column = as_series(list(values) if np.ndim(values) else [values], name)
    if column.empty or column.isna().any():
        raise ValueError(f"at[{name!r}] must hold one value or more, none of them missing.")
    return pd.Index(column.to_numpy()).unique()


def _product(values: dict[str, pd.Index], limit: int) -> dict[str, pd.Index]:
    """Every combination, with the last variable changing fastest."""
    sizes = [len(x) for x in values.values()]
    if math.prod(sizes) > limit:
        raise ValueError(
            f"{listing(list(values), 10)} make {math.prod(sizes):,} combinations, and the limit is {limit:,}. "
            'Choose fewer with at=, or average over those in the data with weights="proportional".'
        )
    codes = np.unravel_index(np.arange(math.prod(sizes)), sizes) if sizes else ()
    return {name: x.take(places) for (name, x), places in zip(values.items(), codes, strict=True)}
