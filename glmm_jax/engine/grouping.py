"""From rows and labels, as users hold them, to `GroupedData`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from glmm_jax.engine import labels as labelling
from glmm_jax.engine.data import GroupedData, size_classes, take, to_device
from glmm_jax.engine.factors import Codes, Factors, check_distinct, coarsest_factor, components
from glmm_jax.engine.status import name_subjects

MAX_ROWS = 2**31 - 2**24  # row numbers are 32-bit


def group(rows: Any, by: Any, *, subjects: Any = None, weights: Any = None, dtype: Any = np.float64) -> GroupedData:
    """Sort rows by subject. Groups may have any sizes, and rows any order; within a subject it is kept.

    Args:
        rows: a data frame, or any pytree of arrays whose first axis runs over rows.
        by: each row's label: numbers, text, dates or tuples. For nested or crossed factors, a dict of such labels by
            factor name; subjects are then the connected components, under `GroupedData.subject_labels`.
        subjects: subject-level data, keyed by label: a data frame indexed by it, a dict from label to record, or a
            dict of columns, each a series or dict keyed by label or an array in sorted label order. A subject listed
            here may have no rows.
        weights: how many times each subject counts: a series or dict keyed by label, or an array in sorted label order.
        dtype: `float64`, or `float32` to work in single precision. Integers stay integers.
    """
    dtype = np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, not {dtype}.")
    levels, level_codes = _factors(by, subjects) if isinstance(by, Mapping) else ({}, {})
    if levels:
        codes, coarsest = components(level_codes), coarsest_factor(level_codes)
        first_level = np.full(codes.max() + 1, len(levels[coarsest]))
        np.minimum.at(first_level, codes, level_codes[coarsest])
        labels = levels[coarsest][first_level]
    else:
        labels, codes = _encode(by, "by")
    row_table = _row_table(rows, by)
    rows = _columns(rows, "rows", dtype, len(codes), "by has {} labels")
    if subjects is not None:
        everyone, subjects = _table(subjects, labels, dtype)
        labels, codes = everyone, labelling.positions(labels, everyone, "subjects")[codes]
    positions = np.arange(len(codes), dtype=np.int32)
    if (codes[1:] < codes[:-1]).any():
        positions = np.argsort(codes, kind="stable").astype(np.int32)
        rows, level_codes, codes = take((rows, level_codes, codes), positions)
    else:  # the device may share memory with its input, which the caller can still change
        rows = jax.tree.map(lambda leaf: leaf.copy(), rows)
    counts = np.bincount(codes, minlength=len(labels)).astype(np.int32)
    data = GroupedData(
        rows=rows,
        subjects=subjects,
        weights=_weights(weights, labels).astype(dtype),
        counts=counts,
        starts=(np.cumsum(counts) - counts).astype(np.int32),
        positions=positions,
        seeds=labelling.seeds(labels),
        label_index=np.arange(len(labels), dtype=np.int32),
        by_size=np.argsort(-counts, kind="stable").astype(np.int32),
        size_classes=size_classes(counts),
        has_empty_subjects=bool(counts.min() == 0),
        label_table=labelling.LabelTable(labels),
        dtype=dtype,
        factors=Factors(level_codes, jax.tree.map(labelling.seeds, levels), codes) if levels else None,
        level_tables=tuple((name, labelling.LabelTable(levels[name])) for name in sorted(levels)),
        row_table=row_table,
    )
    return to_device(data)


def _row_table(rows: Any, by: Any) -> labelling.LabelTable | None:
    """The index that all the pandas objects among the rows share, or else those among the labels."""
    for columns in (jax.tree.leaves(rows, is_leaf=_is_column), by.values() if isinstance(by, Mapping) else [by]):
        if indexes := [column.index for column in columns if hasattr(column, "iloc")]:
            labels = np.array(indexes[0])
            plain = labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))
            return None if plain or not all(map(indexes[0].equals, indexes[1:])) else labelling.LabelTable(labels)
    return None


def _encode(column: Any, argument: str) -> tuple[np.ndarray, np.ndarray]:
    labels, codes = labelling.encode(labelling.as_labels(column, argument), argument)
    if not 0 < len(codes) <= MAX_ROWS:
        raise ValueError(
            f"{argument} has {len(codes)} rows; the data must not be empty, and can have {MAX_ROWS} rows at most."
        )
    return labels, codes


def _factors(by: Mapping[Any, Any], subjects: Any) -> tuple[Codes, Codes]:
    """Each factor's sorted labels, and each row's position among them."""
    if not by or not all(isinstance(name, str) for name in by):
        raise TypeError("A dict in by= must map the names of grouping factors, as text, to one label for each row.")
    if subjects is not None:
        raise ValueError("subjects= needs one grouping factor. With several, put the levels' data into the rows.")
    encoded = {name: _encode(column, f"by[{name!r}]") for name, column in by.items()}
    if len(set((lengths := {name: len(codes) for name, (_, codes) in encoded.items()}).values())) > 1:
        raise ValueError(f"The factors in by must have one label for each row, but their lengths are {lengths}.")
    codes = {name: codes for name, (_, codes) in encoded.items()}
    check_distinct(codes)
    return {name: labels for name, (labels, _) in encoded.items()}, codes


def _is_column(node: Any) -> bool:
    """Lists of plain values are columns; lists of arrays or dicts are pytrees."""
    return isinstance(node, list) and (not node or _is_column(node[0]) or np.isscalar(node[0]) or node[0] is None)


def _columns(tree: Any, argument: str, dtype: np.dtype, length: int, expected: str) -> Any:
    if hasattr(tree, "columns"):
        tree = {name: tree[name] for name in tree.columns}

    def convert(path: Any, leaf: Any) -> Any:
        column = _numbers(leaf, argument + keystr(path), dtype)
        if column.shape[:1] != (length,):
            found = f"length {len(column)}" if column.ndim else "no first axis"
            raise ValueError(f"{argument}{keystr(path)} has {found}, but {expected.format(length)}.")
        return column

    if not jax.tree.leaves(tree, is_leaf=_is_column):
        raise ValueError(f"{argument} is empty: it holds no arrays.")
    return jax.tree.map_with_path(convert, tree, is_leaf=_is_column)


def _numbers(leaf: Any, name: str, dtype: np.dtype) -> Any:
    """Floats and integers at full width: JAX would compute on narrow ones in single precision, or overflow."""
    if isinstance(leaf, np.ma.MaskedArray):
        leaf = np.ma.filled(leaf.astype(dtype), np.nan)
    array = leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)
    if array.dtype.kind in "OUST":
        entries = [np.nan if labelling.is_missing(entry) else entry for entry in array.ravel().tolist()]
        try:
            if text := [entry for entry in entries if isinstance(entry, str | bytes)]:
                raise TypeError(f"it holds the text {text[0]!r}")
            numbers = np.array(entries)
            array = (numbers.astype(dtype) if numbers.dtype == object else numbers).reshape(array.shape)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} is not numeric: {error}. Code it as numbers or leave it out.") from None
    if array.dtype.kind in "Mmc":
        raise TypeError(f"{name} has dtype {array.dtype}. Convert it to real numbers or leave it out.")
    if array.dtype.kind not in "iu":
        return array if array.dtype == bool else array.astype(dtype, copy=False)
    integers = array.astype(f"i{dtype.itemsize}", copy=False)
    if isinstance(array, np.ndarray) and integers is not array and (integers != array).any():
        raise ValueError(f"{name} holds integers too large for {integers.dtype}. Convert it to floats.")
    return integers


def _keys(column: Any, argument: str) -> np.ndarray | None:
    """The labels of a dict, series or data frame."""
    if isinstance(column, Mapping):
        return labelling.as_labels(list(column), argument)
    return labelling.as_labels(column.index, argument) if hasattr(column, "iloc") else None


def _in_order(column: Any, labels: np.ndarray, argument: str, dtype: np.dtype) -> Any:
    """A keyed or positional column (or table) with one entry for each of `labels`."""
    keys = _keys(column, argument)
    if isinstance(column, Mapping):
        try:
            column = jax.tree.map(lambda *entries: np.array(entries), *column.values(), is_leaf=_is_column)
        except ValueError as error:
            raise ValueError(f"The entries of {argument} must all have the same fields and shapes: {error}") from None
    order = np.arange(len(labels)) if keys is None else labelling.positions(labels, keys, argument)
    return take(
        _columns(column, argument, dtype, len(labels if keys is None else keys), "there are {} subjects"), order
    )


def _table(table: Any, labels: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Any]:
    """Every subject's label, those without rows included, and the table in that order."""
    by_column = isinstance(table, Mapping) and all(isinstance(name, str) for name in table)
    by_column = by_column and not any(label in table for label in labels.tolist())
    columns = {f"subjects[{name!r}]": column for name, column in table.items()} if by_column else {"subjects": table}
    for argument, column in columns.items():
        if (keys := _keys(column, argument)) is not None:
            labelling.positions(labels, keys, argument)
            labels = labelling.encode(keys, argument)[0]
    ordered = [_in_order(column, labels, argument, dtype) for argument, column in columns.items()]
    return labels, dict(zip(table, ordered, strict=True)) if by_column else ordered[0]


def _weights(weights: Any, labels: np.ndarray) -> Any:
    if weights is None:
        return np.ones(len(labels))
    ordered = _in_order(weights, labels, "weights", np.dtype(np.float64))
    # A column of the rows' own data frame is keyed by row number, which integer labels could match by accident.
    if len(weights) != len(labels) or getattr(ordered, "ndim", None) != 1:
        raise ValueError(
            f"weights must hold one number for each of the {len(labels)} subjects, but has {len(weights)}."
        )
    if isinstance(ordered, np.ndarray):
        if (bad := ~(np.isfinite(ordered) & (ordered >= 0))).any():
            raise ValueError(f"weights must be finite and not negative, unlike that of {name_subjects(labels[bad])}.")
        if not ordered.any():
            raise ValueError("weights are all zero.")
    return ordered
