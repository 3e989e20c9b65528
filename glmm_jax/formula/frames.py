"""Reads the columns that a formula uses from any accepted kind of data frame."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from glmm_jax.formula.errors import DataError, count_rows, listing, suggestion

CONSTANTS = {"pi": np.pi}  # a column of the same name comes first


@dataclass(frozen=True, eq=False)
class Table:
    """Columns that are matched by position, and the user's label of each row."""

    columns: dict[str, pd.Series]
    index: pd.Index

    def take(self, positions: np.ndarray) -> Table:
        columns = {name: pd.Series(column.array.take(positions), copy=False) for name, column in self.columns.items()}
        return Table(columns, self.index[positions])

    def copy(self) -> Table:
        """A table that later changes to the user's frame leave alone."""
        return Table({name: column.copy() for name, column in self.columns.items()}, self.index)

    def locate(self, faulty: np.ndarray, names: Iterable[str] = ()) -> str:
        """Words for the first faulty row: its label, its values in the named columns, and how many are like it."""
        first, others = int(np.argmax(faulty)), np.count_nonzero(faulty) - 1
        details = [f"{name} = {self.columns[name].iloc[first]}" for name in names if name in self.columns]
        place = f"row {self.index[first : first + 1].tolist()[0]!r}" + (f" ({', '.join(details)})" if details else "")
        return f"{place} and {count_rows(int(others))} more" if others else place


def read_table(frame: Any, names: Iterable[str], *, allow_none: bool = False) -> Table:
    """The named columns of a pandas or polars frame, or of a dict of arrays. `allow_none` is for row labels alone."""
    if not isinstance(frame, pd.DataFrame | Mapping):
        frame = nw.from_native(frame, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            raise DataError(
                f"The data must be a pandas or polars DataFrame or a dict of arrays, not {type(frame).__name__}."
            )
    keys: dict[str, list[Any]] = {}
    for key in frame if isinstance(frame, Mapping) else frame.columns:
        keys.setdefault(str(key), []).append(key)
    if not keys:
        raise DataError("The data is empty: it has no columns.")
    sources = {}
    for name in dict.fromkeys(names):
        if name in keys and len(keys[name]) > 1:
            raise DataError(f"The data has {len(keys[name])} columns named {name!r}. Keep one.")
        if name in keys:
            sources[name] = frame[keys[name][0]]
        elif name not in CONSTANTS:
            hint = suggestion(name, keys) or f" Its columns are {listing(list(keys), 20)}."
            raise DataError(f"The data has no column {name!r}.{hint}")
    if not sources and allow_none:
        first = frame[next(iter(keys.values()))[0]]
        return Table({}, first.index if isinstance(first, pd.Series | pd.DataFrame) else pd.RangeIndex(len(first)))
    if not sources:
        raise DataError("The formula uses no column of the data.")
    columns = {name: as_series(source, name) for name, source in sources.items()}
    first, *_ = columns
    indexes = [source.index for source in sources.values() if isinstance(source, pd.Series)]
    index = indexes[0] if indexes else pd.RangeIndex(len(columns[first]))
    for name, column in columns.items():
        if len(column) != len(columns[first]):
            raise DataError(
                f"Column {name!r} has {count_rows(len(column))}, but {first!r} has {len(columns[first]):,}."
            )
        if isinstance(sources[name], pd.Series) and not sources[name].index.equals(index):
            raise DataError(f"Column {name!r} has a different index from the other columns. Align them in a DataFrame.")
    if len(index) == 0:
        raise DataError("The data is empty: it has no rows.")
    return Table(columns, index)


def as_series(source: Any, name: str) -> pd.Series:
    """One column as a pandas Series with a default index, in which Python numbers have a numeric type."""
    if nw.dependencies.is_polars_series(source):
        source = nw.from_native(source, series_only=True)
    if isinstance(source, nw.Series):
        source = _from_narwhals(source)
    elif isinstance(source, pd.Series | pd.Index):
        source = source.array
    elif isinstance(source, list | tuple):
        source = np.array(source, dtype=object)  # NumPy alone would turn a NaN among labels into "nan"
    elif not isinstance(source, pd.api.extensions.ExtensionArray):
        source = np.asanyarray(source)
    if source.ndim != 1:
        raise DataError(f"Column {name!r} must hold one value per row, but its shape is {source.shape}.")
    if source.dtype.kind == "S":
        source = np.char.decode(np.asarray(source))
    column = pd.Series(source, copy=False)
    if column.dtype.kind == "c":
        raise DataError(f"Column {name!r} holds complex numbers.")
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype | pd.StringDtype):
        content = pd.api.types.infer_dtype(column, skipna=True)
        if content in ("integer", "boolean"):
            return pd.Series(pd.array(column.to_numpy()))  # convert_dtypes() would round long integers
        if content in ("floating", "mixed-integer-float", "decimal", "empty"):
            return pd.Series(column.to_numpy(np.float64, na_value=np.nan))
        if content.startswith("mixed") or content == "unknown-array":
            if not all(map(pd.api.types.is_scalar, column)):
                raise DataError(f"Column {name!r} must hold one value per row, but it holds lists or other objects.")
            return column.astype("string")
    # Nullable floats can hold a NaN that they do not count as missing.
    return pd.Series(column.to_numpy(np.float64), copy=False) if _is_nullable_float(column) else column


def _is_nullable_float(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and not isinstance(column.dtype, np.dtype)


def _from_narwhals(column: Any) -> Any:
    if column.dtype == nw.Enum:
        categories = column.cat.get_categories().to_list()
        return pd.Categorical(column.to_numpy(), categories=categories, ordered=True)
    if column.dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type
        return np.array(column.to_list(), dtype=object)
    if column.dtype.is_integer() and column.null_count():  # floats would merge labels above 2^53
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()
