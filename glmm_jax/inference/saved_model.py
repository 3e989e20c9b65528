"""A hand-written fit's parameters and data as a document, and back."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from glmm_jax.engine import bijections
from glmm_jax.engine.binding import check_arguments
from glmm_jax.engine.data import GroupedData, take, to_device
from glmm_jax.engine.grouping import group
from glmm_jax.engine.labels import LabelTable
from glmm_jax.engine.model import Model
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.records import Estimate
from glmm_jax.inference import encoding
from glmm_jax.inference.archive import LoadError
from glmm_jax.inference.saving import needed, restored_estimate, unless_code
lazy from glmm_jax.inference.result import Fit

_CONSTRAINTS = {name: getattr(bijections, name) for name in ("real", "positive", "unit_interval", "covariance_matrix")}


def model_record(fit: Fit) -> dict[str, Any]:
    start, constraints, fixed = fit.estimate.parameters.arguments()
    names = {bijection: name for name, bijection in _CONSTRAINTS.items()}
    leaves = jax.tree.leaves(start)
    return {
        "params": unless_code(encoding.encode_tree, start),
        "leaves": [
            {"start": unless_code(encoding.encode_tree, leaf), "constraint": names.get(constraint), "fixed": held}
            for leaf, constraint, held in zip(leaves, constraints, fixed, strict=True)
        ],
        "has_log_prior": fit.estimate.settings.log_prior is not None,
        "data": unless_code(_data_record, fit.data),
    }


def _data_record(data: GroupedData) -> dict[str, Any]:
    """The arguments of `group`, with rows in the order given."""
    host = jax.tree.map(np.asarray, data.loaded())
    subject = np.repeat(np.arange(data.n_subjects), host.counts)
    rows = (host.starts - np.cumsum(host.counts) + host.counts)[subject] + np.arange(len(subject))
    order = np.argsort(host.positions[rows])
    by: dict[Any, Any] = {None: (data.labels, subject)}
    if data.factors is not None:
        by = {name: (labels, data.factors.codes[name]) for name, labels in data.labels.items()}
    return {
        "rows": encoding.encode_tree(take(host.rows, rows[order])),
        "by": [
            {"name": name, "labels": encoding.encode_labels(labels), "codes": codes[order]}
            for name, (labels, codes) in by.items()
        ],
        "subjects": encoding.encode_tree(host.subjects),
        "weights": host.weights,
        "index": data.row_table and encoding.encode_labels(data.row_table.labels[host.positions[rows[order]]]),
    }


def _restored_data(record: dict[str, Any]) -> GroupedData:
    labels = {factor["name"]: encoding.decode_labels(factor["labels"]) for factor in record["by"]}
    by = {factor["name"]: labels[factor["name"]][factor["codes"]] for factor in record["by"]}
    rows, subjects = encoding.decode_tree(record["rows"]), encoding.decode_tree(record["subjects"])
    everyone = None if subjects is None else dict.fromkeys(labels[None], 0)  # those without rows too
    data = group(rows, by.get(None, by), subjects=everyone, weights=record["weights"], dtype=record["weights"].dtype)
    row_table = None if record.get("index") is None else LabelTable(encoding.decode_labels(record["index"]))
    return to_device(replace(data, subjects=subjects, row_table=row_table))


def restored_model(
    document: dict[str, Any], model: Any, params: Any, data: Any, constraints: Any, log_prior: Any, method: Any
) -> tuple[Model, GroupedData, Estimate]:
    record = document["model"]
    needed(model, "model", "a hand-written model")
    if record["has_log_prior"]:
        needed(log_prior, "log_prior", "a prior")
    elif log_prior is not None:
        raise LoadError("This fit was made without a prior, so leave log_prior out.")
    if record["data"] is not None and data is None:
        data = _restored_data(record["data"])
    check_arguments(model, needed(data, "data", "rows or labels of your own types"))
    if record["params"] is not None and params is None:
        params = encoding.decode_tree(record["params"])
    layout: Any
    given, layout = jax.tree.flatten(needed(params, "params", "parameters that hold your own types or functions"))
    if len(given) != len(record["leaves"]):
        raise LoadError(f"params has {len(given)} leaves, and the saved fit had {len(record['leaves'])}.")
    leaves = record["leaves"]
    start = [own if leaf["start"] is None else leaf["start"] for own, leaf in zip(given, leaves, strict=True)]
    if all(leaf["constraint"] for leaf in leaves):
        constraints = layout.unflatten([_CONSTRAINTS[leaf["constraint"]] for leaf in leaves])
    needed(constraints, "constraints", "a Bijection of your own among its constraints")
    fixed = layout.unflatten([leaf["fixed"] for leaf in leaves])
    parameters = Parameters(layout.unflatten(start), constraints, fixed, data.dtype)
    order = np.arange(len(parameters.start))
    return model, data, restored_estimate(document["result"], model, data, parameters, order, log_prior, method)
