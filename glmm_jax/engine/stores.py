"""Rows that are not one sorted array on one device: left in files or on the host, or split among devices."""

import mmap
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from glmm_jax.engine.bijections import namespace

SizeClasses = tuple[tuple[int, int], ...]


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

    def read(self, index: Any) -> Any:
        """Some of the sorted rows, without reading the rest."""
        xp = namespace(*(x for x in jax.tree.leaves((self, index)) if isinstance(x, jax.core.Tracer)))
        if self.order is None:
            index = xp.clip(index, 0, len(jax.tree.leaves(self.columns)[0]) - 1)
        else:
            index = xp.asarray(self.order).take(index, mode="clip")

        def gather(column: Any) -> Any:
            column = xp.asarray(column)
            # NumPy's `take` is the faster, but would first copy the whole of a strided or unaligned column.
            in_place = xp is np and column.flags.c_contiguous and column.flags.aligned
            entries = column.take(index, axis=0) if in_place else column[index]
            return entries.astype(working_type(column.dtype, self.dtype), copy=False)

        return jax.tree.map(gather, self.columns)

    def whole(self) -> Any:
        if self.split is not None and self.split.mesh.is_multi_process:
            raise ValueError(
                "This needs all the rows, which are split among several processes. Group this process's rows without "
                "devices=, and use them with the fitted parameters."
            )
        return self.read(np.arange(len(jax.tree.leaves(self.columns)[0] if self.order is None else self.order)))


def working_type(stored: np.dtype, dtype: np.dtype) -> np.dtype:
    """Floats and integers at full width: JAX would compute on narrow ones in single precision, or overflow."""
    return np.dtype({"b": bool, "i": f"i{dtype.itemsize}", "u": f"i{dtype.itemsize}"}.get(stored.kind, dtype))


def is_mapped(array: Any) -> bool:
    """Whether this is a memory-mapped array, or a view of one."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
