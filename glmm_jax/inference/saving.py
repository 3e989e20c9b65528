"""What every saved fit holds: its estimate, which is checked on loading. docs/saving.md describes the document."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from glmm_jax.engine.data import GroupedData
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
lazy from glmm_jax.inference.result import Fit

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


def unless_code(encode: Callable[[Any], Any], value: Any) -> Any:
    try:
        return encode(value)
    except NotData:
        return None


def needed(given: Any, argument: str, what: str) -> Any:
    if given is None:
        raise LoadError(f"A file holds no code, and this fit has {what}. Pass it again: gj.load(path, {argument}=...).")
    return given


def result_record(fit: Fit) -> dict[str, Any]:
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
        "method": unless_code(encoding.encode_method, estimate.settings.method),
        "rule": unless_code(encoding.encode_method, estimate.rule),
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


def check_estimates(fit: Fit, record: dict[str, Any]) -> None:
    same = fit.parameter_names == record["names"]
    for found, name in ((fit.entries.values, "estimates"), (fit.entries.errors, "standard_errors")):
        same = same and np.allclose(found, record[name], rtol=1e-4, atol=1e-9, equal_nan=True)
    if not same:
        raise LoadError("The estimates in the file are not those of its model with the arguments that were passed.")
