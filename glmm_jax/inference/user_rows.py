"""Calls a user's function on every row of grouped data, as the engine calls the likelihood."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas as pd

from glmm_jax.engine.data import GroupedData, take
from glmm_jax.engine.model import Model
from glmm_jax.engine.program import Traced
from glmm_jax.engine.tracing import trace


def subject_of_rows(data: GroupedData) -> np.ndarray:
    return np.repeat(np.arange(data.n_subjects), np.asarray(data.counts))


def level_codes(data: GroupedData) -> Any:
    """Laid out like `data.labels`: each row's place among them."""
    return subject_of_rows(data) if data.factors is None else data.factors.codes


def at_rows(effects: Any, codes: Any) -> Any:
    """From the effects of each level to those of each row."""
    return jax.tree.map(lambda places, b: take(b, places), codes, effects)


def in_given_order(values: np.ndarray, data: GroupedData) -> np.ndarray:
    """From the order of `data.rows` to that in which the rows were passed to `group`."""
    return values[np.argsort(np.asarray(data.positions))]


def row_index(data: GroupedData) -> pd.Index:
    """The rows' labels in that order: the index of the pandas objects that held them, or 0, 1, 2, ..."""
    if data.row_table is None:
        return pd.RangeIndex(len(data.positions))
    labels = data.row_table.labels[np.sort(np.asarray(data.positions))]
    return pd.Index(labels.tolist() if labels.dtype == object else labels)


def on_device(params: Any) -> Any:
    """So that the user's functions can index them with traced values."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, params)


def with_subject(data: GroupedData, place: Any) -> tuple[Any, ...]:
    """The extra argument that the user's functions get when the data have a table of subjects."""
    return () if data.subjects is None else (take(data.subjects, place),)


_call = jax.jit(Traced.__call__)


def run_traced(function: Traced, *arguments: Any) -> Any:
    """By compiled code that later calls find again, with NumPy's arrays as the result."""
    return jax.tree.map(np.asarray, _call(function, *arguments))


def effects_at(model: Model, coordinates: Any) -> Any:
    """On the user's scale, from each level's unconstrained `(levels, q)`."""

    def convert(part: Any, u: np.ndarray) -> Any:
        return run_traced(trace(jax.vmap(part.to_effects), u), u)

    with jax.enable_x64(True):
        return jax.tree.map(convert, model.layout, coordinates)


def zero_effects(model: Model, data: GroupedData) -> Any:
    """For each level, zero in the unconstrained coordinates, which is 1 for positive effects."""
    return effects_at(model, jax.tree.map(lambda part, x: np.zeros((len(x), part.size)), model.layout, data.labels))


def effects_tables(data: GroupedData, effects: Any, covariances: Any = None) -> dict[str, pd.DataFrame]:
    """For each factor, a row for each label and a column for each entry: of `effects`, or their standard deviations."""

    def table(factor: str, labels: np.ndarray, b: Any, covariance: Any) -> pd.DataFrame:
        columns: dict[str, np.ndarray] = {}
        for path, leaf in jax.tree.leaves_with_path(b):
            stem = jax.tree_util.keystr(path, simple=True, separator=".") or "b"
            columns |= {stem + (str(list(k)) if k else ""): leaf[:, *k] for k in np.ndindex(leaf.shape[1:])}
        values = (
            np.column_stack(list(columns.values())) if covariance is None else np.einsum("lii->li", covariance) ** 0.5
        )
        return pd.DataFrame(values, pd.Index(labels, name=factor, tupleize_cols=False), list(columns))

    if data.factors is None:
        return {"subject": table("subject", data.labels, effects, covariances)}
    return {name: table(name, x, effects[name], covariances and covariances[name]) for name, x in data.labels.items()}


def as_key(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def each_row(model: Model, data: GroupedData, b: Any, function: Callable[..., Any], key: Any = None) -> jax.Array:
    """`function(key, b, row)`, or `function(key, b, rows, mask)` for whole subjects, given each row's effects `b`."""
    subject, key = subject_of_rows(data), as_key(np.zeros(2, np.uint32)) if key is None else key
    # Threefry's streams are independent even for consecutive keys, and splitting would cost as much as a draw.
    offsets = jnp.arange(len(subject), dtype=np.uint32)[:, None] * np.array([0, 1], np.uint32)
    keys = as_key(jax.random.key_data(key) + offsets)

    def one(key: jax.Array, place: Any, b: Any, *rows: Any) -> jax.Array:
        return jnp.asarray(function(key, b, *rows, *with_subject(data, place)))

    if not model.whole_subjects:
        return jax.vmap(one)(keys, subject, b, data.rows)
    # Subjects of like length go together, so that a long one does not pad the rest.
    counts, starts = np.asarray(data.counts), np.asarray(data.starts)
    classes, parts, places = np.frexp(counts)[1], [], []
    for size_class in np.unique(classes[counts > 0]):
        subjects = np.flatnonzero(classes == size_class)
        steps, first = np.arange(counts[subjects].max()), starts[subjects]
        mask, rows = steps < counts[subjects, None], first[:, None] + np.minimum(steps, counts[subjects, None] - 1)
        values = jax.vmap(one)(keys[first], subjects, take(b, first), take(data.rows, rows), mask)
        if values.shape[:2] != mask.shape:
            raise ValueError("A function of a whole subject's rows must return a value for each of them.")
        parts.append(values[mask])
        places.append(rows[mask])
    return jnp.concatenate(parts)[np.argsort(np.concatenate(places))]
