"""Rows sorted by subject, as a pytree, and minibatches of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np

from glmm_jax.engine.factors import Factors, coarsest_factor
from glmm_jax.engine.labels import LabelTable, seeds
from glmm_jax.engine.stores import SizeClasses, Split, Store

Array = jax.Array | np.ndarray  # NumPy where data are built or cut on the host


class _Rows:
    """A field that may be given a `Store`, and reads as the sorted rows all the same."""

    def __set__(self, data: Any, rows: Any) -> None:
        vars(data)["store"] = rows

    def __get__(self, data: Any, owner: type) -> Any:
        if data is None:
            return self
        return data.store if data.is_plain else data.store.read()


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class GroupedData:
    """What `group` returns. Pass it to jitted functions as an argument, like any pytree.

    Attributes:
        rows: the rows, each subject's together and in their original order. Streamed or split rows are read anew.
        subjects: the table of subjects in the order of `labels`, or None.
        weights: each subject's weight in the total log likelihood.
        counts: each subject's number of rows.
        positions: where each of `rows` stood in the input.

    With several grouping factors a subject is a connected component: rows that are linked by sharing levels.
    """

    rows: Any
    subjects: Any
    weights: Array
    counts: Array
    starts: Array
    positions: Array
    seeds: Array
    label_index: Array
    # The layout: subjects from the largest to the smallest, and (room for rows, number of subjects) in that order.
    by_size: Array
    size_classes: SizeClasses = field(metadata={"static": True})
    has_empty_subjects: bool = field(metadata={"static": True})
    label_table: LabelTable | None = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    factors: Factors | None = field(default=None, metadata={"static": True})
    level_tables: tuple[tuple[str, LabelTable], ...] = field(default=(), metadata={"static": True})
    row_table: LabelTable | None = field(default=None, metadata={"static": True})  # pandas' index, unless 0, 1, 2, ...
    n_stand_ins: int = field(default=0, metadata={"static": True})  # last subjects, which stand for no group

    if TYPE_CHECKING:
        store: ClassVar[Any]  # the rows as they are held: a pytree of arrays, or a `Store`

    @classmethod
    def of_subjects(
        cls, labels: np.ndarray, counts: np.ndarray, weights: Any, subjects: Any, rows: Any, positions: np.ndarray
    ) -> GroupedData:
        """From sorted labels and rows. The weights' type is the working precision."""
        return cls(
            rows=rows,
            subjects=subjects,
            weights=weights,
            counts=counts,
            starts=(np.cumsum(counts) - counts).astype(np.int32),
            positions=positions,
            seeds=seeds(labels),
            label_index=np.arange(len(labels), dtype=np.int32),
            by_size=np.argsort(-counts, kind="stable").astype(np.int32),
            size_classes=size_classes(counts),
            has_empty_subjects=bool(counts.min() == 0),
            label_table=LabelTable(labels),
            dtype=weights.dtype,
        )

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        held = {**vars(self), "rows": self.store}
        return [held[name] for name in _ARRAYS], tuple(held[name] for name in _STATIC)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        arrays, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _ARRAYS), arrays, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Any) -> GroupedData:
        return cls(*arrays, *static)

    def changed(self, **changes: Any) -> GroupedData:
        """As `dataclasses.replace`, which would load streamed or split rows."""
        return replace(self, **{"rows": self.store, **changes})

    @property
    def is_plain(self) -> bool:
        """Whether the rows are sorted arrays, neither streamed nor split."""
        return not isinstance(self.store, Store)

    @property
    def streamed(self) -> bool:
        """Whether `fit` reads the rows anew for each evaluation."""
        return not self.is_plain and self.store.streamed

    @property
    def split(self) -> Split | None:
        return None if self.is_plain else self.store.split

    @property
    def spans_processes(self) -> bool:
        return self.split is not None and self.split.mesh.is_multi_process

    def loaded(self) -> GroupedData:
        """With all the rows as sorted arrays."""
        return self if self.is_plain else self.changed(rows=self.rows)

    def read(self, index: Any) -> Any:
        """Some of `rows`, without loading the rest."""
        return take(self.store, index) if self.is_plain else self.store.read(index)

    @property
    def labels(self) -> Any:
        """The subjects' labels, sorted, in the order of every result. With several factors, a dict of each one's."""
        return {name: table.labels for name, table in self.level_tables} or self.subject_labels

    @property
    def subject_labels(self) -> np.ndarray:
        """A label for each subject. A component has the first of its labels of the factor with the fewest levels."""
        assert self.label_table is not None
        return self.label_table.labels[np.asarray(self.label_index)]

    @property
    def subject_of(self) -> Any:
        """Laid out like `labels`: the position of the subject that each label belongs to."""
        return np.arange(self.n_subjects) if self.factors is None else dict(self.factors.subject)

    @property
    def crossed(self) -> bool:
        """Whether there are grouping factors that do not nest."""
        return self.factors is not None and self.factors.crossed

    def unlabelled(self) -> GroupedData:
        """For compiled code, which other labels should not make compile again."""
        return self.changed(label_table=None, factors=None, level_tables=(), row_table=None)

    def relabelled(self, labels: Any) -> GroupedData:
        """For data that were grouped by positions in `labels`, which is laid out like `self.labels`."""
        if self.factors is None:
            return self.changed(label_table=LabelTable(labels))
        coarsest = labels[coarsest_factor(self.factors.codes)]
        tables = tuple((name, LabelTable(labels[name])) for name, _ in self.level_tables)
        return self.changed(label_table=LabelTable(coarsest[self.subject_labels]), level_tables=tables)

    @property
    def n_subjects(self) -> int:
        return sum(count for _, count in self.size_classes)

    @property
    def n_rows(self) -> int:
        return int(np.sum(np.asarray(self.counts)))

    def __repr__(self) -> str:
        return f"GroupedData({self.n_subjects} subjects, {self.dtype})"

    def batches(self, size: int, key: jax.Array) -> Iterator[GroupedData]:
        """One pass over the subjects, in random minibatches of `size` subjects.

        Weights make each batch's log likelihood unbiased for the total, and their mean over a pass equal to it.
        A batch takes one subject from each of `size` strata of similar row counts. So all batches have one layout,
        whatever the key, and a jitted training step compiles once.
        """
        if self.factors is not None:
            raise ValueError("Minibatches need one grouping factor: these data were grouped by a dict of factors.")
        if self.spans_processes:
            raise ValueError("Minibatches need all the rows, and these are split among several processes.")
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"size must be a positive whole number of subjects, not {size!r}.")
        return self._batches(min(size, self.n_subjects), np.random.default_rng(np.asarray(jax.random.key_data(key))))

    def _batches(self, size: int, rng: np.random.Generator) -> Iterator[GroupedData]:
        host = jax.tree.map(np.asarray, self)
        strata = np.array_split(host.by_size, size)
        n_batches = len(strata[0])
        # A stratum that is one short repeats a subject, whose two visits share its weight.
        chosen = np.stack([rng.permutation(np.resize(rng.permutation(s), n_batches)) for s in strata], axis=1)
        weights = host.weights * n_batches / np.bincount(chosen.ravel())
        room = np.array([host.counts[stratum].max() for stratum in strata])
        starts = np.cumsum(room) - room
        slot = np.repeat(np.arange(size), room)
        offset = np.arange(len(slot)) - starts[slot]
        last_row = len(host.positions) - 1
        for subjects in chosen:
            rows = np.minimum(host.starts[subjects][slot] + offset, last_row)
            order = np.argsort(subjects)
            kept = subjects[order]
            yield to_device(
                replace(
                    self,
                    rows=host.read(rows),
                    positions=take(host.positions, rows),
                    subjects=take(host.subjects, kept),
                    weights=weights[kept].astype(self.dtype),
                    counts=host.counts[kept],
                    starts=starts[order].astype(host.starts.dtype),
                    seeds=host.seeds[kept],
                    label_index=host.label_index[kept],
                    by_size=np.argsort(order).astype(host.by_size.dtype),
                    size_classes=size_classes(room),
                )
            )


GroupedData.rows = _Rows()  # type: ignore[misc]  # in the class's body it would be the field's default
_ARRAYS, _STATIC = ([f.name for f in fields(GroupedData) if bool(f.metadata) == static] for static in (False, True))


def take(tree: Any, index: Any) -> Any:
    """Entries of every leaf along its first axis."""
    return jax.tree.map(lambda leaf: leaf.take(index, axis=0, mode="clip"), tree)


def size_classes(counts: np.ndarray) -> SizeClasses:
    sizes, how_many = np.unique(counts, return_counts=True)
    return tuple(zip(sizes[::-1].tolist(), how_many[::-1].tolist(), strict=True))


def to_device(data: GroupedData) -> GroupedData:
    """Move to the default device at full precision, whatever mode JAX is in and even inside a trace.

    Of streamed data only the table of subjects moves, which traced code indexes.
    """

    def move(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), tree)

    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return data.changed(subjects=move(data.subjects)) if data.streamed else move(data)
