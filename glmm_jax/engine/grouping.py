"""From rows and labels, as users hold them, to `GroupedData`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from glmm_jax.engine import labels as labelling
from glmm_jax.engine.data import GroupedData, take, to_device
from glmm_jax.engine.factors import Codes, Factors, check_distinct, coarsest_factor, components
from glmm_jax.engine.splitting import check_devices, split_among
from glmm_jax.engine.status import name_subjects
from glmm_jax.engine.stores import Store, is_mapped, working_type

MAX_ROWS = 2**31 - 2**24  # row numbers are 32-bit
_RESIDENT_SHARE = 0.2  # of a device's memory; a fit adds a padded copy of the rows, what it derives from them, and work


def group(
    rows: Any,
    by: Any,
    *,
    subjects: Any = None,
    weights: Any = None,
    dtype: Any = np.float64,
    devices: Any = None,
    stream: bool | None = None,
) -> GroupedData:
    """Sort rows by subject. Groups may have any sizes, and rows any order; within a subject it is kept.

    Args:
        rows: a data frame, a structured array, or any pytree of arrays whose first axis runs over rows.
        by: each row's label: numbers, text, dates or tuples. For nested or crossed factors, a dict of such labels by
            factor name; subjects are then the connected components, under `GroupedData.subject_labels`.
        subjects: subject-level data, keyed by label: a data frame indexed by it, a dict from label to record, or a
            dict of columns, each a series or dict keyed by label or an array in sorted label order. A subject listed
            here may have no rows.
        weights: how many times each subject counts: a series or dict keyed by label, or an array in sorted label order.
        dtype: `float64`, or `float32` to work in single precision. Integers stay integers.
        devices: JAX devices to split the subjects among, such as `jax.devices()`. If they belong to several processes,
            each process makes this call with its own subjects only, and gets data that stand for those of all.
        stream: whether `fit` reads the rows tile by tile for each evaluation, and keeps none on the device. By default
            it does for memory-mapped arrays, which are not copied and must not change, and for rows too large to keep.
    """
    if devices is None:
        return to_device(_on_host(rows, by, subjects, weights, dtype, stream, [None]))
    devices = check_devices(devices)
    local = [device for device in devices if device.process_index == jax.process_index()]
    return split_among(devices, lambda: _on_host(rows, by, subjects, weights, dtype, stream, local))


def group_on_host(rows: Any, by: Any, weights: Any = None) -> GroupedData:
    """`group` for arrays of our own that a fit will cut into tiles. They become read-only, and are not copied."""
    data = _on_host(rows, by, None, weights, np.float64, None, [None], copy=False)
    for column in jax.tree.leaves((rows, data.rows if data.is_plain else None)):
        column.flags.writeable = False
    return data


def _on_host(
    rows: Any,
    by: Any,
    subjects: Any,
    weights: Any,
    dtype: Any,
    stream: bool | None,
    devices: list[Any],
    copy: bool = True,
) -> GroupedData:
    if not isinstance(stream, bool | np.bool_ | None):
        raise TypeError(f"stream must be True, False or None, not {stream!r}.")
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
    rows = _columns(rows, "rows", dtype, len(codes), "by has {} labels", keep_mapped=True)
    stream = _should_stream(jax.tree.leaves(rows), dtype, devices) if stream is None else stream
    if subjects is not None:
        everyone, subjects = _table(subjects, labels, dtype)
        labels, codes = everyone, labelling.positions(labels, everyone, "subjects")[codes]
    order = _stable_order(codes) if (codes[1:] < codes[:-1]).any() else None
    if stream:
        rows = Store.of(jax.tree.map(lambda x: x if is_mapped(x) else x.copy(), rows), order, None, True, dtype)
    else:  # a copy, for the device may share memory with its input, which the caller can still change
        rows = jax.tree.map(lambda x: x.astype(working_type(x.dtype, dtype), copy=copy and order is None), rows)
        rows = rows if order is None else take(rows, order)
    positions = np.arange(len(codes), dtype=np.int32) if order is None else order
    counts = np.bincount(codes, minlength=len(labels)).astype(np.int32)
    data = GroupedData.of_subjects(labels, counts, _weights(weights, labels).astype(dtype), subjects, rows, positions)
    if levels:
        level_codes, codes = take((level_codes, codes), positions)
    return data.changed(
        factors=Factors(level_codes, jax.tree.map(labelling.seeds, levels), codes) if levels else None,
        level_tables=tuple((name, labelling.LabelTable(levels[name])) for name in sorted(levels)),
        row_table=row_table,
    )


def _stable_order(codes: np.ndarray) -> np.ndarray:
    """Sorting each code with its position in the low bits is several times faster than a stable `argsort`."""
    return np.sort(codes.astype(np.int64) << 32 | np.arange(len(codes))).astype(np.int32)


def _should_stream(columns: list[Any], dtype: np.dtype, devices: list[Any]) -> bool:
    if any(isinstance(column, jax.core.Tracer) for column in columns):
        return False
    size = sum(column.size * working_type(column.dtype, dtype).itemsize for column in columns)
    return any(map(is_mapped, columns)) or size > _RESIDENT_SHARE * sum(map(_memory_of, devices))


def _memory_of(device: Any) -> float:
    """In bytes. A CPU reports no limit."""
    return ((device or jax.local_devices()[0]).memory_stats() or {}).get("bytes_limit", np.inf)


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


def _columns(tree: Any, argument: str, dtype: np.dtype, length: int, expected: str, keep_mapped: bool = False) -> Any:
    if isinstance(tree, np.ndarray) and tree.dtype.names:
        tree = {name: tree[name] for name in tree.dtype.names}
    elif hasattr(tree, "columns"):
        tree = {name: tree[name] for name in tree.columns}

    def convert(path: Any, leaf: Any) -> Any:
        column = _numbers(leaf, argument + keystr(path), dtype, keep_mapped)
        if column.shape[:1] != (length,):
            found = f"length {len(column)}" if column.ndim else "no first axis"
            raise ValueError(f"{argument}{keystr(path)} has {found}, but {expected.format(length)}.")
        return column

    if not jax.tree.leaves(tree, is_leaf=_is_column):
        raise ValueError(f"{argument} is empty: it holds no arrays.")
    return jax.tree.map_with_path(convert, tree, is_leaf=_is_column)


def _numbers(leaf: Any, name: str, dtype: np.dtype, keep_mapped: bool) -> Any:
    """An array of the working type; or with `keep_mapped`, a memory-mapped one that can be converted to it."""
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
    if array.dtype.kind in "Mmc" or array.dtype.names:
        raise TypeError(f"{name} has dtype {array.dtype}. Convert it to real numbers or leave it out.")
    wanted = working_type(array.dtype, dtype)
    if wanted.kind == "i" and isinstance(array, np.ndarray) and not np.can_cast(array.dtype, wanted):
        limits = np.iinfo(wanted)
        if int(array.min(initial=0)) < limits.min or int(array.max(initial=0)) > limits.max:
            raise ValueError(f"{name} holds integers too large for {wanted}. Convert it to floats.")
    return array if keep_mapped and is_mapped(array) else array.astype(wanted, copy=False)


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
