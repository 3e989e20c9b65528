"""What every saved fit holds, and the rest of a hand-written one. docs/saving.md describes the document."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from glmm_jax.engine import bijections
from glmm_jax.engine.binding import check_arguments
from glmm_jax.engine.data import GroupedData, take, to_device
from glmm_jax.engine.grouping import group
from glmm_jax.engine.labels import LabelTable
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import check_rule
from glmm_jax.fitting.estimation import check_settings
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.fitting.records import Estimate, Settings
from glmm_jax.inference import encoding
from glmm_jax.inference.archive import LoadError
from glmm_jax.inference.encoding import NotData
from glmm_jax.inference.likelihood import reopened

if TYPE_CHECKING:
    from glmm_jax.inference.fit import Fit

_CONSTRAINTS = {name: getattr(bijections, name) for name in ("real", "positive", "unit_interval", "covariance_matrix")}
_FACTS: dict[str, Any] = {
    "log_likelihood": float,
    "log_prior": float,
    "decrement": float,
    "converged": bool,
    "integration_error": float,
    "stopped_short": bool,
    "failed_check": str,
    "evaluations": int,
}


def _unless_code(encode: Callable[[Any], Any], value: Any) -> Any:
    try:
        return encode(value)
    except NotData:
        return None


def needed(given: Any, argument: str, what: str) -> Any:
    if given is None:
        raise LoadError(f"A file holds no code, and this fit has {what}. Pass it again: gj.load(path, {argument}=...).")
    return given


def result_record(fit: "Fit") -> dict[str, Any]:
    estimate = fit.estimate
    return {
        "names": fit.parameter_names,
        "estimates": fit.entries.values,
        "standard_errors": fit.entries.errors,
        "theta": estimate.theta,
        "covariance": estimate.covariance,
        "flat": [[j, kind.value] for j, kind in estimate.flat.items()],
        "modes": encoding.encode_tree(estimate.modes),
        "multimodal": np.flatnonzero(estimate.multimodal),
        "method": _unless_code(encoding.encode_method, estimate.settings.method),
        "rule": _unless_code(encoding.encode_method, estimate.rule),
        "max_steps": estimate.settings.max_steps,
        **{name: getattr(estimate, name) for name in _FACTS},
    }


def restored_estimate(
    record: dict[str, Any],
    model: Model,
    data: GroupedData,
    parameters: Parameters,
    order: np.ndarray,
    log_prior: Any,
    method: Any,
) -> Estimate:
    """`order` gives each entry of θ its place in the file. The likelihood is computed again, and must agree."""
    if record["rule"] is None:
        rule = needed(method, "method", "your own proposal")
    else:
        method, rule = encoding.decode_method(record["method"]), encoding.decode_method(record["rule"])
    check_rule(rule)
    settings = Settings(method, log_prior, None, record["max_steps"])
    check_settings(model, data, settings)
    if sorted(order) != list(range(len(record["theta"]))):
        raise LoadError(f"The file has {len(record['theta'])} free parameters, and the model has {len(order)}.")
    multimodal = np.zeros(data.n_subjects, bool)
    multimodal[record["multimodal"]] = True
    estimate = Estimate(
        parameters=parameters,
        theta=record["theta"][order],
        covariance=None if record["covariance"] is None else record["covariance"][np.ix_(order, order)],
        flat={order.tolist().index(j): Flatness(kind) for j, kind in record["flat"]},
        rule=rule,
        modes=encoding.decode_tree(record["modes"]),
        status=np.zeros(data.n_subjects, int),
        multimodal=multimodal,
        settings=settings,
        **{name: kind(record[name]) for name, kind in _FACTS.items()},
    )
    saved = estimate.log_likelihood + estimate.log_prior
    with reopened(model, data, estimate) as (objective, peak):
        # Room for another machine's rounding, and for another release's random draws.
        noise = 4 * np.nan_to_num(estimate.integration_error) if hasattr(rule, "draws") else 0
        if not abs(peak.value - saved) <= objective.negligible(peak) * 10 + noise:
            raise LoadError(
                f"The log likelihood was {saved:.4f} when the fit was saved, and is {peak.value:.4f} now. The model, "
                "data and functions must be the ones that were fitted."
            )
        return replace(estimate, status=np.where(objective.weights > 0, peak.per_subject("status"), 0))


def check_estimates(fit: "Fit", record: dict[str, Any]) -> None:
    same = fit.parameter_names == record["names"]
    for found, name in ((fit.entries.values, "estimates"), (fit.entries.errors, "standard_errors")):
        same = same and np.allclose(found, record[name], rtol=1e-4, atol=1e-9, equal_nan=True)
    if not same:
        raise LoadError("The estimates in the file are not those of its model with the arguments that were passed.")


def model_record(fit: "Fit") -> dict[str, Any]:
    start, constraints, fixed = fit.estimate.parameters.arguments()
    names = {bijection: name for name, bijection in _CONSTRAINTS.items()}
    leaves = jax.tree.leaves(start)
    return {
        "params": _unless_code(encoding.encode_tree, start),
        "leaves": [
            {"start": _unless_code(encoding.encode_tree, leaf), "constraint": names.get(constraint), "fixed": held}
            for leaf, constraint, held in zip(leaves, constraints, fixed, strict=True)
        ],
        "has_log_prior": fit.estimate.settings.log_prior is not None,
        "data": _unless_code(_data_record, fit.data),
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
