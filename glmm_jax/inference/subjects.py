"""What each subject contributes to a fit: sandwich covariances and influence."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group
from glmm_jax.fitting.metrics import units
from glmm_jax.fitting.progress import track
from glmm_jax.fitting.records import Estimate
from glmm_jax.inference.intervals import Names, table
from glmm_jax.inference.likelihood import highest, reopened
lazy from glmm_jax.inference.result import Fit

MIN_SUBJECTS = 5


def single_rows(data: GroupedData, estimate: Estimate) -> tuple[GroupedData, Estimate]:
    """For a model without effects: each row is a subject, which counts as often as its frequency."""
    rows = jax.tree.map(np.asarray, data.rows)
    weights = rows.pop("frequency", None)
    return group(rows, np.arange(data.n_rows), weights=weights), replace(estimate, modes=np.zeros((data.n_rows, 1)))


def _independent_subjects(fit: Fit, purpose: str) -> tuple[GroupedData, Estimate, Any]:
    data, estimate, labels = fit._by_subject()
    if (count := np.count_nonzero(np.asarray(data.weights))) < MIN_SUBJECTS:
        raise ValueError(
            f"{purpose} needs at least {MIN_SUBJECTS} independent subjects, and these data have {count}. "
            "Nested factors count by the outermost one, and crossed factors tie all their rows into one."
        )
    return data, estimate, labels


def _scores(fit: Fit, data: GroupedData, estimate: Estimate) -> np.ndarray:
    """Each subject's gradient in θ, with an even share of that of a prior or of REML's term, so that they sum to 0."""
    errors = np.sqrt(np.diag(fit.entries.theta_covariance))
    with reopened(fit.model, data, estimate, with_prior=False) as (objective, peak):
        weights = objective.weights
        if peak.score_products is not None:
            scores = peak.per_subject("derivative").astype(float)
        else:  # the compiled code gives only the total gradient
            sizes = (0.1 if data.dtype == np.float32 else 1e-3) * np.minimum(errors, units(peak.theta))
            scores = np.empty((data.n_subjects, len(sizes)))
            for j, step in enumerate(np.diag(sizes)):
                up, down = objective.many([peak.theta + step, peak.theta - step], peak)
                scores[:, j] = (up.per_subject("log_likelihood") - down.per_subject("log_likelihood")) / (2 * sizes[j])
    scores[weights == 0] = 0
    return scores - weights @ scores / weights.sum()


def sandwich_covariance(fit: Fit) -> np.ndarray:
    """B⁻¹ (Σ weight · score scoreᵀ) B⁻¹ over the entries, with B the observed information."""
    data, estimate, _ = _independent_subjects(fit, "A sandwich covariance")
    shifts = _scores(fit, data, estimate) @ fit.entries.theta_covariance
    return fit.entries.covariance((shifts.T * np.asarray(data.weights)) @ shifts)


def influence(fit: Fit, parameters: Names, refit: int, progress: bool | None) -> pd.DataFrame:
    if not isinstance(refit, int | np.integer) or refit < 0:
        raise ValueError(f"refit must be a whole number of subjects, True for all or False for none, not {refit!r}.")
    entries, chosen = fit.entries, fit.entries.select(parameters)
    data, estimate, labels = _independent_subjects(fit, "Influence")
    weights = np.asarray(data.weights)
    shifts = (weights[:, None] * _scores(fit, data, estimate)) @ entries.theta_covariance
    changes = shifts @ entries.jacobian[chosen].T
    regular = entries.errors[chosen] > 0
    root, rank = _whitener(entries.covariance()[np.ix_(chosen[regular], chosen[regular])])

    def distances() -> np.ndarray:
        return ((changes[:, regular] @ root) ** 2).sum(1) / (rank or np.nan)

    largest = np.argsort(-distances(), kind="stable")[: None if refit is True else refit]
    refitted = np.isin(np.arange(len(weights)), largest) & (weights > 0)
    for subject in track(np.flatnonzero(refitted), int(refitted.sum()), "Leaving subjects out", progress):
        without = _values_without(fit, data, estimate, subject)
        with np.errstate(invalid="ignore"):  # an infinite estimate may stay so
            changes[subject] = (entries.values - without)[chosen]
    columns = {"cooks_distance": distances(), "refitted": refitted}
    columns |= {entries.names[k]: column for k, column in zip(chosen, changes.T, strict=True)}
    return table(columns, labels)


def _whitener(covariance: np.ndarray) -> tuple[np.ndarray, int]:
    """W such that W Wᵀ is a generalised inverse: a symmetric matrix of parameters lists some of them twice."""
    errors = np.sqrt(np.diag(covariance))
    sizes, axes = np.linalg.eigh(covariance / np.outer(errors, errors))
    kept = sizes > 1e-13
    return axes[:, kept] / np.sqrt(sizes[kept]) / errors[:, None], int(kept.sum())


def _values_without(fit: Fit, data: GroupedData, estimate: Estimate, subject: int) -> Any:
    weights = np.array(data.weights)
    weights[subject] = 0
    fewer = data.changed(weights=weights)
    settings = replace(estimate.settings, log_prior=fit._log_prior_on(fewer))
    with reopened(fit.model, fewer, replace(estimate, settings=settings)) as (objective, start):
        found = highest(objective, fit.entries, start, start.theta) if np.isfinite(start.value) else None
    return np.nan if found is None else fit.entries.values_at(found.theta)
