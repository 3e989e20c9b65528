"""Work on data whose subjects are split among devices: inside a trace by `shard_map`, or on the host part by part."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from glmm_jax.engine.bijections import namespace
from glmm_jax.engine.data import GroupedData, take

AXIS = "subjects"
EACH, ALL = PartitionSpec(AXIS), PartitionSpec()


class Part(NamedTuple):
    """What one of this process's devices works on."""

    device: Any  # None for the default one
    data: GroupedData  # on the host
    members: np.ndarray  # its subjects' positions among all; -1 for padding


def parts(data: GroupedData) -> list[Part]:
    if data.split is None:
        return [Part(None, jax.tree.map(np.asarray, data), np.arange(data.n_subjects, dtype=np.int32))]
    store, host = data.store, jax.tree.map(np.asarray, data.changed(rows=None))
    members, starts, found = np.asarray(data.split.members), np.asarray(data.split.starts), []
    for k, device in enumerate(data.split.mesh.devices):
        if device in data.split.mesh.local_devices:
            rows = replace(store, split=None) if store.streamed else _block(store.columns, device)
            found.append(Part(device, _local(host, rows, members[k], starts[k], data.split.size_classes), members[k]))
    return found


def _block(columns: Any, device: Any) -> Any:
    return jax.tree.map(lambda x: next(np.asarray(s.data) for s in x.addressable_shards if s.device == device), columns)


def _local(everyone: GroupedData, rows: Any, members: Any, starts: Any, size_classes: Any) -> GroupedData:
    """One device's subjects as data of their own. Padding has weight zero, and one row so that it is ordinary."""
    xp, real = namespace(members), members >= 0
    own = take((everyone.subjects, everyone.weights, everyone.counts, everyone.seeds, everyone.label_index), members)
    subjects, weights, counts, seeds, label_index = own
    return everyone.changed(
        rows=rows,
        subjects=subjects,
        weights=xp.where(real, weights, 0),
        counts=xp.where(real, counts, xp.minimum(counts, 1)),
        starts=starts,
        seeds=seeds,
        label_index=label_index,
        by_size=xp.arange(len(members), dtype=np.int32),
        size_classes=size_classes,
    )


def outline(data: GroupedData) -> GroupedData:
    """What `bind` needs, without reading the rows: their types, and the layout on one device."""
    if data.is_plain:
        return data
    store = data.store
    columns = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), store.columns)
    rows = replace(store, columns=columns, order=None, split=None).read()
    return data.changed(rows=rows, size_classes=(data.split or data).size_classes)


def on_each_device(
    function: Callable[[Any, GroupedData, Any], tuple[Any, Any]], common: Any, data: GroupedData, per_subject: Any
) -> tuple[Any, Any]:
    """`function(common, data, per_subject)` returns terms of a sum, and arrays with subjects first; as does this.

    Every device gets the whole of both.
    """
    split = data.split
    assert split is not None

    def on_one(shared: Any, rows: Any, members: jax.Array, starts: jax.Array) -> Any:
        common, everyone, per_subject = shared
        local = _local(everyone, rows, members[0], starts[0], split.size_classes)
        terms, results = function(common, local, take(per_subject, members[0]))
        return jax.tree.map(lambda x: x[None], terms), results

    mapped = jax.shard_map(on_one, mesh=split.mesh, in_specs=(ALL, EACH, EACH, EACH), out_specs=EACH, check_vma=False)
    everyone = data.changed(rows=None, positions=None)
    found = mapped((common, everyone, per_subject), data.store.columns, split.members, split.starts)
    terms, results = jax.lax.with_sharding_constraint(found, NamedSharding(split.mesh, ALL))
    return jax.tree.map(lambda x: x.sum(0), terms), take(results, split.slots)
