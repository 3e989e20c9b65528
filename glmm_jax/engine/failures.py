"""Outside a trace, status codes become messages that name the subjects, and any NaN in their data."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from glmm_jax.engine.data import GroupedData, take
from glmm_jax.engine.processes import from_each_process
from glmm_jax.engine.shards import Part, parts
from glmm_jax.engine.status import IntegrationWarning, describe, has_value, name_subjects

_ROWS_AT_ONCE = 2**16


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def report(status: jax.Array, data: GroupedData) -> None:
    """Outside a trace, turn status codes into a warning that names the subjects."""
    if is_concrete(status, data) and (codes := np.asarray(status)).any():
        message = describe_missing(data, codes) or describe(codes, data.subject_labels)
        warnings.warn(message, IntegrationWarning, stacklevel=3)


def describe_missing(data: GroupedData, status: np.ndarray) -> str:
    """Name the columns in which failed subjects hold NaN. Columns that a model ignores or handles may hold it."""
    failed = ~has_value(status)
    if not failed.any():
        return ""
    found = from_each_process(lambda: [*_nan_holders(part) for part in parts(data)], data.spans_processes)
    holders: dict[str, np.ndarray] = {}
    for name, subjects in (*own for own in found):
        holders.setdefault(name, np.zeros_like(failed))[subjects] = True
    lines, explained = [], np.zeros_like(failed)
    for name, holds_nan in holders.items():
        if holds_nan.any() and failed[holds_nan].all():
            explained |= holds_nan
            lines.append(f"{name} holds NaN for {name_subjects(data.subject_labels[holds_nan])}.")
    if not lines:
        return ""
    lines.append("Drop or fill in the missing values, or handle them in the likelihood.")
    return "\n".join([*lines, describe(np.where(explained, 0, status), data.subject_labels)]).rstrip()


def _nan_holders(part: Part) -> Iterator[tuple[str, np.ndarray]]:
    """Columns' names with subjects that hold NaN in them. Rows are read a few at a time, and a name may recur."""
    data, real = part.data, part.members >= 0
    starts, counts = np.asarray(data.starts)[real], np.asarray(data.counts)[real]
    members, ends = part.members[real], np.cumsum(counts)
    shifts = starts + counts - ends

    def search(name: str, table: Any, subjects: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        for path, column in jax.tree.leaves_with_path(table):
            yield name + keystr(path), np.unique(subjects[np.isnan(column).any(tuple(range(1, column.ndim)))])

    for first in range(0, ends.max(initial=0), _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, ends[-1]))
        owners = np.searchsorted(ends, rows, side="right")
        yield from search("rows", data.read(rows + shifts[owners]), members[owners])
    yield from search("subjects", take(data.subjects, np.flatnonzero(real)), members)
