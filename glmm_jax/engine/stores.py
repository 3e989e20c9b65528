"""Rows that are not one sorted array on one device: left in files or on the host, or split among devices."""

import mmap
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from glmm_jax.engine.bijections import namespace

type SizeClasses = tuple[tuple[int, int], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Split:
    """Each device's subjects, from the largest to the smallest, in one layout that has room for any device's."""

    members: Any  # (devices, slots): positions among all subjects; -1 for padding
    starts: Any  # (devices, slots): each one's first row among those of its device, or if streamed of its process
    slots: Any  # where each subject stands in the flattened `members`
    size_classes: SizeClasses = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Store:
    """Sorted row i is entry `order[i]` of each column, or entry i where there is no order.

    Streamed columns are as the user gave them, in any type. Otherwise each device holds an equally long block of them.
    """

    columns: Any
    order: Any
    split: Split | None
    streamed: bool = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    types: tuple[np.dtype, ...] = field(metadata={"static": True})  # of the columns, as they were given

    @classmethod
    def of(cls, columns: Any, order: Any, split: Split | None, streamed: bool, dtype: np.dtype) -> Store:
        """`jit` takes only this machine's byte order, so a column in the other is held as bytes, along a last axis."""
        held = jax.tree.map(lambda x: x if x.dtype.isnative else x[..., None].view(np.uint8), columns)
        return cls(held, order, split, streamed, dtype, tuple(x.dtype for x in jax.tree.leaves(columns)))

    def read(self, index: np.ndarray | None = None) -> Any:
        """Some of the sorted rows, without reading the rest; or by default all of them, which a trace may ask for."""
        if self.split is not None and self.split.mesh.is_multi_process:
            raise ValueError(
                "This needs all the rows, which are split among several processes. Group this process's rows without "
                "devices=, and use them with the fitted parameters."
            )
        xp = namespace(*(x for x in jax.tree.leaves(self) if isinstance(x, jax.core.Tracer)))
        columns, layout = jax.tree.flatten(self.columns)
        if self.order is not None:
            index = xp.asarray(self.order) if index is None else np.asarray(self.order).take(index, mode="clip")
        elif index is not None:
            index = np.clip(index, 0, len(columns[0]) - 1)

        def gather(column: Any, given: np.dtype) -> Any:
            entries = xp.asarray(column)
            if index is not None:
                # NumPy's `take` is the faster, but would first copy the whole of a strided or unaligned column.
                in_place = xp is np and entries.flags.c_contiguous and entries.flags.aligned
                entries = entries.take(index, axis=0) if in_place else entries[index]
            with jax.enable_x64(True):
                entries = entries if given.isnative else _from_bytes(entries, given)
                return entries.astype(working_type(given, self.dtype), copy=index is None)

        return jax.tree.unflatten(layout, map(gather, columns, self.types, strict=True))


def _from_bytes(entries: Any, given: np.dtype) -> Any:
    if isinstance(entries, np.ndarray):
        return entries.view(given)[..., 0]
    return jax.lax.bitcast_convert_type(entries[..., ::-1], given.newbyteorder("="))


def working_type(stored: np.dtype, dtype: np.dtype) -> np.dtype:
    """Floats and integers at full width: JAX would compute on narrow ones in single precision, or overflow."""
    return np.dtype({"b": "?", "i": f"i{dtype.itemsize}", "u": f"i{dtype.itemsize}"}.get(stored.kind, dtype.name))


def is_mapped(array: Any) -> bool:
    """Whether this is a memory-mapped array, or a view of one."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
