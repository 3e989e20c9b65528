"""Deal subjects out to devices, and agree on them with the other processes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from glmm_jax.engine import labels as labelling
from glmm_jax.engine.data import GroupedData, size_classes, take, to_device
from glmm_jax.engine.processes import from_each_process
from glmm_jax.engine.shards import ALL, AXIS, EACH, outline
from glmm_jax.engine.status import name_subjects
from glmm_jax.engine.stores import Split, Store


class _Holding(NamedTuple):
    """What a process tells the others of its data."""

    labels: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    subjects: Any
    form: dict[str, str]  # what must be the same everywhere


def check_devices(devices: Any) -> list[Any]:
    if not (isinstance(devices, Sequence | np.ndarray) and len(devices)):
        raise TypeError(f"devices must be a list of JAX devices, such as jax.devices(), not {devices!r}.")
    devices = list(np.ravel(devices))
    if not all(isinstance(device, jax.Device) for device in devices) or len(set(devices)) < len(devices):
        raise TypeError(f"devices must be distinct JAX devices, such as jax.devices(), not {devices!r}.")
    if {device.process_index for device in devices} not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise ValueError("devices must all belong to this process, or include some of every process.")
    counts = list(Counter(device.process_index for device in jax.devices()).values())
    if len({device.process_index for device in devices}) > 1 and len(set(counts)) > 1:
        raise ValueError(f"JAX needs as many devices in each process, but they have {counts}.")
    return devices


def split_among(devices: list[Any], build: Callable[[], GroupedData]) -> GroupedData:
    """`build` gives this process's data, on the host."""
    mesh, built = Mesh(np.array(devices), (AXIS,)), []

    def describe() -> _Holding:
        built.append(data := build())
        return _holding(data, devices)

    holdings, own = from_each_process(describe, mesh.is_multi_process), built[0]
    everyone, places = _joined(holdings) if mesh.is_multi_process else (own, [np.arange(own.n_subjects)])
    holder = np.array([device.process_index * mesh.is_multi_process for device in devices])
    counts, device_of = np.asarray(everyone.counts), np.empty(everyone.n_subjects, int)
    starts = np.empty_like(counts)
    for number, place in enumerate(places):
        largest_first, choices = place[np.argsort(-counts[place], kind="stable")], np.flatnonzero(holder == number)
        device_of[largest_first] = choices[np.arange(len(place)) % len(choices)]  # in turn: one layout then suits all
        starts[place] = np.cumsum(counts[place]) - counts[place]

    by_size = np.asarray(everyone.by_size)
    members = np.full((len(devices), np.bincount(device_of).max()), -1, np.int32)
    for k in range(len(devices)):
        chosen = by_size[device_of[by_size] == k]
        members[k, : len(chosen)] = chosen
    sizes, starts = (np.where(members >= 0, x[members], 0).astype(np.int32) for x in (counts, starts))
    slots = np.argsort(members.ravel())[np.count_nonzero(members < 0) :].astype(np.int32)
    split = Split(members, starts, slots, size_classes(sizes.max(0)), mesh)
    if not own.is_plain:
        return to_device(everyone.changed(rows=replace(own.store, split=split)))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return _replicated(everyone.changed(rows=None), mesh).changed(rows=_placed(own, split, sizes))


def _holding(data: GroupedData, devices: list[Any]) -> _Holding:
    if data.factors is not None:
        raise ValueError("devices= needs one grouping factor: nested and crossed factors are not split.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(data)):
        raise TypeError("With devices=, group the data outside jit and pass the result in.")
    form = {"dtype": str(data.dtype), "stream": str(not data.is_plain), "devices": str([d.id for d in devices])}
    for name, table in (("rows", outline(data).rows), ("subjects", data.subjects)):
        for path, x in jax.tree.leaves_with_path(table):
            form[name + jax.tree_util.keystr(path)] = f"{x.dtype} with entries of shape {x.shape[1:]}"
    return _Holding(data.labels, np.asarray(data.counts), np.asarray(data.weights), data.subjects, form)


def _joined(holdings: list[_Holding]) -> tuple[GroupedData, list[np.ndarray]]:
    """All subjects without their rows, and where each process's stand among them."""
    first = holdings[0].form
    for number, holding in enumerate(holdings):
        for name in sorted(first.keys() | holding.form.keys()):
            if (here := holding.form.get(name, "absent")) != (there := first.get(name, "absent")):
                raise ValueError(f"The processes disagree: {name} is {there} in process 0 and {here} in {number}.")
    lists = [holding.labels for holding in holdings]
    if len(kinds := {x.dtype.kind for x in lists}) > 1 and not kinds <= set("if"):  # NumPy would make 1 into "1"
        lists = [x.astype(object) for x in lists]
    labels, codes = labelling.encode(np.concatenate(lists), "by")
    if len(labels) < len(codes):
        raise ValueError(
            f"More than one process holds {name_subjects(labels[np.bincount(codes) > 1])}. Give each subject's rows, "
            "weight and entry in subjects= to one process only, under a label that no other uses."
        )
    columns = jax.tree.map(lambda *x: np.concatenate(x), *((h.counts, h.weights, h.subjects) for h in holdings))
    counts, weights, subjects = take(columns, np.argsort(codes))
    everyone = GroupedData.of_subjects(labels, counts, weights, subjects, None, np.zeros(0, np.int32))
    return everyone, np.split(codes, np.cumsum([len(x) for x in lists])[:-1])


def _replicated(tree: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, NamedSharding(mesh, ALL), x.__getitem__), tree)


def _placed(own: GroupedData, split: Split, sizes: np.ndarray) -> Store:
    """Give each device its subjects' rows, padded to one length with copies of a row."""
    mesh, room, starts = split.mesh, max(int(sizes.sum(1).max()), 1), np.cumsum(sizes, 1, np.int32) - sizes
    sources, order = {}, np.empty(own.n_rows, np.int64)
    for k, device in enumerate(mesh.devices):
        if device in mesh.local_devices:
            rows = np.repeat(split.starts[k] - starts[k], sizes[k]) + np.arange(sizes[k].sum())
            order[rows] = k * room + np.arange(len(rows))
            sources[device] = np.pad(rows, (0, room - len(rows)))

    def place(column: np.ndarray) -> jax.Array:
        blocks = [jax.device_put(column[rows], device) for device, rows in sources.items()]
        shape = (mesh.size * room, *column.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, EACH), blocks)

    split = _replicated(replace(split, starts=np.where(split.members < 0, 0, starts)), mesh)
    return Store.of(jax.tree.map(place, own.rows), None if mesh.is_multi_process else order, split, False, own.dtype)
