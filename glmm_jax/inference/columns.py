"""A table of responses, rows by responses, read a few columns at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy

_BLOCK = 2**20  # numbers read at once


class ResponseColumns:
    """From an array (memory-mapped too), a scipy.sparse matrix, a pandas or polars frame, or a dict of columns.

    Attributes:
        labels: the responses' names, or their numbers.
        whole: whether all are stored as integers.
    """

    def __init__(self, responses: Any, n_rows: int, index: pd.Index | None) -> None:
        """`index` labels the design's rows, if the user gave them labels."""
        if not isinstance(responses, pd.DataFrame) and (
            isinstance(responses, Mapping) or hasattr(responses, "columns")
        ):
            labelled = isinstance(responses, Mapping) and any(isinstance(x, pd.Series) for x in responses.values())
            responses, index = _as_frame(responses), index if labelled else None
        if isinstance(responses, pd.DataFrame):
            if index is not None and len(responses) == n_rows and not responses.index.equals(index):
                raise ValueError(
                    "responses has a different index from the other data. Align them, as with "
                    "responses.loc[frame.index], or pass responses.to_numpy() to match rows by position."
                )
        elif scipy.sparse.issparse(responses):
            responses = responses.tocsc() if responses.ndim == 2 else responses
        elif not isinstance(responses, np.ndarray):
            responses = np.asarray(responses)
        if responses.ndim != 2 or responses.shape[0] != n_rows or not responses.shape[1]:
            hint = " Transpose it." if responses.shape[1:] == (n_rows,) else ""
            raise ValueError(
                f"responses needs one row for each of the {n_rows:,} rows of the data and a column for each response, "
                f"but has shape {responses.shape}.{hint}"
            )
        self._source, framed = responses, isinstance(responses, pd.DataFrame)
        self.labels = responses.columns if framed else pd.RangeIndex(responses.shape[1], name="response")
        dtypes = list(responses.dtypes) if framed else [responses.dtype]
        for k, dtype in enumerate(dtypes):
            if dtype.kind not in "biuf" and not (dtype == np.dtype(object) and self._holds_numbers(k)):
                where = f"its column {self.labels[k : k + 1].tolist()[0]!r}" if framed else "it"
                raise TypeError(f"responses must hold numbers, but {where} has dtype {dtype}.")
        self.whole = all(isinstance(dtype, np.dtype) and dtype.kind in "iu" for dtype in dtypes)

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Each response in float64, with NaN where it is missing."""
        source, size = self._source, max(_BLOCK // self._source.shape[0], 1)
        for first in range(0, len(self), size):
            block = (source.iloc if isinstance(source, pd.DataFrame) else source)[:, first : first + size]
            yield from np.ascontiguousarray(_floats(block).T)

    def _holds_numbers(self, k: int) -> bool:
        values = self._source.iloc[:, k] if isinstance(self._source, pd.DataFrame) else self._source.ravel()
        numeric = ("integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty")
        return pd.api.types.infer_dtype(values, skipna=True) in numeric


def _as_frame(responses: Any) -> pd.DataFrame:
    names = responses if isinstance(responses, Mapping) else responses.columns
    columns = {name: responses[name] for name in names}
    try:
        return pd.DataFrame({name: x if isinstance(x, pd.Series) else np.asanyarray(x) for name, x in columns.items()})
    except ValueError as error:
        raise ValueError(f"The columns of responses must be one-dimensional and of one length: {error}") from None


def _floats(block: Any) -> np.ndarray:
    if scipy.sparse.issparse(block):
        return block.astype(float).toarray(order="F")
    if isinstance(block, pd.DataFrame):
        block = block.to_numpy()
    if block.dtype == object:  # pandas' NA is not a float
        block = np.where(pd.isna(block), np.nan, block)
    return np.asarray(np.ma.filled(block.astype(float), np.nan))
