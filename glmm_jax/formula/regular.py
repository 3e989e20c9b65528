"""The records of a chunk's regular fits, computed together: a `FormulaFit` each would take longer than the fitting.

A fit is regular here if it lies well away from every boundary, so that it has no notes. All others are left out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from glmm_jax.fitting.records import Estimate
from glmm_jax.formula.components import Component, spread_of
from glmm_jax.formula.many_starts import Started
from glmm_jax.formula.quantities import Quantity
from glmm_jax.formula.report import groups_at_ends
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.structures import LINEAR_STRUCTURES, linear_basis
from glmm_jax.formula.submodels import Submodel
from glmm_jax.inference.records import Record

_CLEAR_OF_ZERO = 0.05  # a factor's least singular value, in working units


def regular_records(
    fits: dict[int, tuple[Started, Estimate]], full_fit: Callable[[Started, Estimate], FormulaFit]
) -> dict[int, Record]:
    """The estimates must have plainly converged. One full fit gives the names and the layout for all."""
    fits = {k: fit for k, fit in fits.items() if _may_be_regular(*fit)}
    if not fits:
        return {}
    items, estimates = zip(*fits.values(), strict=True)
    example, theta = full_fit(items[0], estimates[0]), np.array([estimate.theta for estimate in estimates])
    quantities, regular = example.quantities, np.ones(len(fits), bool)
    units = {role: np.array([item.submodels[role].unit for item in items]) for role in example.submodels}
    found: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
    for role, submodel in example.submodels.items():
        origins, place = np.array([item.submodels[role].origin for item in items]), quantities.places[role]
        transform, unit = submodel.basis.transform, units[role][:, None]
        slopes = unit[..., None] * (transform @ np.eye(theta.shape[1])[place])
        found[role] = (origins + unit * theta[:, place]) @ transform.T, slopes
    for component in quantities.components:
        least, found[component] = _deviations_and_correlations(component, units[component.role], theta)
        regular &= least > _CLEAR_OF_ZERO
    columns = (_column(entry, found, example.submodels) for entry in quantities.entries)
    values, jacobians = (np.stack(part, 1) for part in zip(*columns, strict=True))
    covariances = jacobians @ np.array([estimate.covariance for estimate in estimates]) @ jacobians.swapaxes(1, 2)
    errors, names = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)), tuple(example.parameter_names)
    records = {}
    for j, (k, estimate) in enumerate(zip(fits, estimates, strict=True)):
        if regular[j]:
            log_likelihood = estimate.log_likelihood + estimate.log_prior
            error = float(np.spacing(abs(log_likelihood))) if example.exact else estimate.integration_error
            numbers = values[j], errors[j], covariances[j], log_likelihood, error
            records[k] = Record("ok", "", names, *numbers, estimate.rule, converged=True, entries=example.entries)
    return records


def _may_be_regular(item: Started, estimate: Estimate) -> bool:
    parts = item.submodels.values()
    return (
        not (estimate.flat or len(item.shape))
        and all(part.separation is None for part in parts)
        and all(effects.structure.name in LINEAR_STRUCTURES for part in parts for effects in part.effects)
        and not (item.design.groups and groups_at_ends(item.design, item.outcome))
    )


def _deviations_and_correlations(component: Component, units: np.ndarray, theta: np.ndarray) -> tuple[Any, Any]:
    """The factors' least singular values; and matrices of correlations, with SDs on the diagonal, and their slopes."""
    effects, diagonal = component.effects, np.arange(len(component.sd))
    basis = np.tensordot(np.eye(theta.shape[1])[:, component.coordinates], linear_basis(effects.structure), 1)
    working = np.tensordot(theta, basis, 1)
    changes = np.moveaxis(effects.basis.transform @ basis, 0, -1)
    sd, values, sd_slopes, slopes = spread_of(effects.basis.transform @ working, changes)
    values[:, diagonal, diagonal] = units[:, None] * sd
    slopes[:, diagonal, diagonal] = units[:, None, None] * sd_slopes
    return np.linalg.svd(working, compute_uv=False)[:, -1], (values, slopes)


def _column(entry: Quantity, found: dict[Any, Any], submodels: dict[str, Submodel]) -> tuple[np.ndarray, ...]:
    """One quantity's values and gradients."""
    if entry.component is not None:
        return tuple(part[:, entry.effects[0], entry.effects[-1]] for part in found[entry.component])
    if entry.section == "family":
        log, slopes = (part[:, 0] for part in found["dispersion"])
        return np.exp(log), np.exp(log)[:, None] * slopes
    role = "mean" if entry.section == "coef" else entry.section
    return tuple(part[:, submodels[role].names.index(entry.name)] for part in found[role])
