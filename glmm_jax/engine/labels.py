"""Subject labels of any type: sorting, looking up and hashing them."""

import hashlib
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.status import name_subjects


def is_missing(value: Any) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas' NA has no truth value
        return True


def as_labels(values: Any, argument: str) -> np.ndarray:
    """A one-dimensional array of labels, none of them missing."""
    if isinstance(values, jax.core.Tracer):
        raise TypeError(f"{argument} is being traced. Group the data outside jit and pass the result in.")
    if isinstance(values, str):
        raise TypeError(f"{argument} takes the labels themselves, as in {argument}=frame[{values!r}], not a name.")
    if isinstance(values, Mapping):
        raise TypeError(f"{argument} must hold one label for each row, not be a {type(values).__name__}.")
    # Through objects, so that NumPy does not turn [1, "1"] into equal strings or tuples into a matrix.
    labels = np.fromiter(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"{argument} must be one-dimensional, but has shape {labels.shape}.")
    return labels


def encode(labels: np.ndarray, argument: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each entry's position among them."""
    if labels.dtype.kind in "OT":
        first_seen: dict[Any, int] = {}
        codes = np.fromiter((first_seen.setdefault(label, len(first_seen)) for label in labels.tolist()), int)
        distinct = list(first_seen)
        _refuse_missing(np.array([is_missing(label) for label in distinct], bool)[codes], argument)
        try:
            order = sorted(range(len(distinct)), key=distinct.__getitem__)
        except TypeError:
            kinds = " and ".join(sorted({type(label).__name__ for label in distinct}))
            raise TypeError(f"{argument} mixes labels of type {kinds}. Convert them to one type.") from None
        ordered = [distinct[k] for k in order]
        plain = all(isinstance(label, int | float | np.number) for label in ordered)
        return np.array(ordered) if plain else np.fromiter(ordered, object), np.argsort(order)[codes]
    _refuse_missing(labels != labels, argument)
    if labels.size and (labels[1:] >= labels[:-1]).all():
        bounds = np.flatnonzero(np.concatenate([[True], labels[1:] != labels[:-1], [True]]))
        return labels[bounds[:-1]], np.arange(len(bounds) - 1).repeat(np.diff(bounds))
    return np.unique(labels, return_inverse=True)


def _refuse_missing(missing: np.ndarray, argument: str) -> None:
    if missing.any():
        raise ValueError(
            f"{argument} has a missing label at position {missing.argmax()} ({missing.sum()} in all). "
            "Drop those rows or give them a label."
        )


def positions(labels: np.ndarray, keys: np.ndarray, argument: str) -> np.ndarray:
    """Where each of `labels` stands in `keys`."""
    if {labels.dtype.kind, keys.dtype.kind} in ({"M"}, {"M", "O"}):  # equal dates hash alike only in one unit
        labels, keys = np.split(np.concatenate([labels.astype("M8"), keys.astype("M8")]), [len(labels)])
    place = {key: k for k, key in enumerate(keys)}
    if len(place) < len(keys):
        distinct, codes = encode(keys, argument)
        raise ValueError(f"{argument} has more than one entry for {name_subjects(distinct[np.bincount(codes) > 1])}.")
    found = np.array([place.get(label, -1) for label in labels], int)
    if (found < 0).any():
        raise ValueError(
            f"{argument} has no entry for {name_subjects(labels[found < 0])}. It must be keyed by the labels in by= "
            f"(a data frame by its index), but its keys are {keys[:3].tolist()} and so on."
        )
    return found


def seeds(labels: np.ndarray) -> np.ndarray:
    """32 bits that depend on each label alone, so that a subject's draws do not depend on its neighbours."""
    if labels.dtype.kind == "f":  # 3.0 is the same label as 3; other floats go by their bits
        is_whole = (np.abs(labels) < 2.0**62) & (np.floor(labels) == labels)
        bits = labels.astype(np.float64).view(np.int64)
        labels = np.where(is_whole, np.where(is_whole, labels, 0).astype(np.int64), bits)
    if labels.dtype.kind in "iub":
        whole = labels.astype(np.int64)
        return (whole ^ ((whole >> 32) * 0x9E3779B1)).astype(np.uint32)
    return np.array([zlib.crc32(str(label).encode(errors="replace")) for label in labels.tolist()], np.uint32)


class LabelTable:
    """Labels as static data of a pytree: compared by content, and hashed once."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels

    @cached_property
    def _digest(self) -> tuple[np.dtype, bytes]:
        content = repr(self.labels.tolist()).encode() if self.labels.dtype.kind == "O" else self.labels.tobytes()
        return self.labels.dtype, hashlib.sha1(content, usedforsecurity=False).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LabelTable) and self._digest == other._digest
