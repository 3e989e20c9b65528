"""Columns and row labels as plain data, keeping their types: these decide the order and the names of levels."""

from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.inference.encoding import (
    decode_label,
    decode_labels,
    decode_zone,
    encode_label,
    encode_labels,
    encode_zone,
)

_NULLABLE = [
    "boolean",
    "string",
    "Float32",
    "Float64",
    *(f"{u}Int{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)),
]


def encode_column(column: pd.Series | pd.Index) -> dict[str, Any]:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = encode_column(dtype.categories)
        return {"categories": categories, "codes": column.array.codes, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"values": column.array.tz_convert(None).to_numpy(), "zone": encode_zone(dtype.tz)}
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return {"values": column.to_numpy()}
    codes, labels = pd.factorize(column)
    kind = str(dtype) if str(dtype) in ("object", *_NULLABLE) else None
    return {"labels": encode_labels(np.fromiter(labels, object)), "codes": _narrow(codes), "type": kind}


def _narrow(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.min_scalar_type(-int(codes.max(initial=0)) - 1))


def decode_column(record: dict[str, Any]) -> pd.Series:
    if "categories" in record:
        categories = _as_index(decode_column(record["categories"]))
        return pd.Series(pd.Categorical.from_codes(record["codes"], categories, record["ordered"]))
    if "values" in record:
        column = pd.Series(record["values"])
        return column.dt.tz_localize("UTC").dt.tz_convert(decode_zone(record["zone"])) if "zone" in record else column
    if record["type"] not in (None, "object", *_NULLABLE):
        raise ValueError(f"unknown column type {record['type']!r}")
    labels = pd.Series(decode_labels(record["labels"]).tolist(), dtype=record["type"])
    return pd.Series(labels.array.take(record["codes"], allow_fill=True), dtype=record["type"])


def _as_index(column: pd.Series) -> pd.Index:
    return pd.Index(column, dtype=column.dtype, tupleize_cols=False)


def encode_index(index: pd.Index) -> dict[str, Any]:
    names = list(map(encode_label, index.names))
    if isinstance(index, pd.RangeIndex):
        return {"names": names, "range": [index.start, index.stop, index.step]}
    return {"names": names, "levels": [encode_column(index.get_level_values(k)) for k in range(index.nlevels)]}


def decode_index(record: dict[str, Any], n_rows: int) -> pd.Index:
    if "range" in record:
        index = pd.RangeIndex(*record["range"])
    else:
        levels = [_as_index(decode_column(level)) for level in record["levels"]]
        index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    if len(index) != n_rows:
        raise ValueError("the row labels do not match the rows")
    return index.set_names(list(map(decode_label, record["names"])))
