"""Starting values, by least squares on the family's rough linear predictor."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from glmm_jax.families import Family, Inputs
from glmm_jax.formula.design import Design
from glmm_jax.formula.errors import DataError
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.submodels import Submodel
from glmm_jax.formula.whitening import Basis

_POWER_LINKS = ("identity", "inverse", "inverse_squared", "sqrt")
_SHRUNK = (("binomial", "logit"), ("poisson", "log"), ("negative_binomial", "log"), ("negative_binomial1", "log"))
_SAMPLE_ROWS = 8192


class Guess(NamedTuple):
    rough: Inputs
    origin: np.ndarray  # of the mean
    levels: dict[str, np.ndarray]  # for each other role, the origins of a predictor that is 0 and 1 in every row


def first_guesses(design: Design, outcomes: list[Outcome], submodels: dict[str, Submodel]) -> list[Guess]:
    """The part of a start that several responses with the same submodels can compute together."""
    family, trials, mean = outcomes[0].family, outcomes[0].trials, submodels["mean"]
    roughs = [family.start(outcome.y, trials) for outcome in outcomes]
    if family.absorbs_intercept and mean.offset is not None:
        shift = mean.offset.mean()
        roughs = [r._replace(eta=r.eta + shift, shape=r.shape + shift * np.eye(len(r.shape))[0]) for r in roughs]
    etas = np.array([rough.eta for rough in roughs])
    if _bounded(family):  # towards the edge of a link's domain only relative errors are comparable
        origins = np.array([_regress(mean, eta, 1 / (eta**2 + 1e-4 * np.median(eta**2))) for eta in etas])
    else:
        origins = _regress(mean, etas)
    if mean.separation is None and mean.basis.constant and (family.name, family.link.name) in _SHRUNK:
        origins = _unshrink(mean, origins, outcomes)
        if family.name == "negative_binomial" and len(design.groups) == 1:
            sizes = _log_sizes(design, mean, origins, outcomes)
            roughs = [rough._replace(log_dispersion=size) for rough, size in zip(roughs, sizes, strict=True)]
    constants = np.broadcast_to([[0.0], [1.0]], (2, etas.shape[1]))
    levels = {role: _regress(submodel, constants) for role, submodel in submodels.items() if role != "mean"}
    return [Guess(rough, origin, levels) for rough, origin in zip(roughs, origins, strict=True)]


def start_submodels(
    design: Design, outcome: Outcome, submodels: dict[str, Submodel], guess: Guess | None = None
) -> tuple[dict[str, Submodel], np.ndarray]:
    """The submodels with their origins and units, and the start of the family's shape parameters."""
    family, mean, bounded = outcome.family, submodels["mean"], _bounded(outcome.family)
    rough, origin, levels = guess or first_guesses(design, [outcome], submodels)[0]
    eta, shape = rough.eta, np.array(rough.shape, float)
    if bounded:
        origin = _inside_domain(mean, origin, eta, family)
    unit, log_dispersion = 1.0, rough.log_dispersion
    if family.link.name in _POWER_LINKS or not family.support.discrete:
        residuals = eta - _predict(mean, origin)
        unit = float(np.sqrt(np.mean(residuals[_informative(mean)] ** 2)))
        if unit <= 1e-13 * np.abs(eta).max():
            if family.dispersion and not (family.support.discrete or family.takes_zero_logit or family.censored):
                raise DataError(
                    f"The response {design.response.name!r} is constant, or the fixed effects fit it exactly, "
                    f"so no variation is left from which to estimate {family.dispersion}."
                )
            unit = float(np.abs(eta).max()) or 1.0
        between, within = _variance_shares(design, residuals)
        if family.dispersion in ("sigma", "scale") and (spread := eta.std()) > 0:
            log_dispersion += np.log(within * unit / spread)
            log_dispersion += np.log(design.weights.get("precision", 1.0)).mean() / 2
        if len(design.groups) > 1 and not bounded:  # their variances then differ widely
            lone = {e: between.get(e.term.group) for e in mean.effects if e.basis.constant and e.basis.size == 1}
            mean = replace(mean, effects=tuple(replace(e, start_sd=lone.get(e)) for e in mean.effects))
        if bounded:
            unit = min(unit, 0.3 * float(np.median(np.abs(eta))))
    started = {"mean": replace(mean, origin=origin, unit=unit)}
    for role, level in (("zero_inflation", rough.zero_logit), ("dispersion", log_dispersion)):
        if role in submodels:
            at_zero, at_one = levels[role]
            started[role] = replace(submodels[role], origin=at_zero + level * (at_one - at_zero))
    return started, shape


def _bounded(family: Family) -> bool:
    return any(map(math.isfinite, family.domain)) or family.link.name.startswith("inverse")


def _unshrink(mean: Submodel, origins: np.ndarray, outcomes: list[Outcome]) -> np.ndarray:
    """Least squares on smoothed counts gives slopes that are too small. Take scoring steps on a sample of the rows."""
    outcome = outcomes[0]
    n_rows, logit = len(outcome.y), outcome.family.takes_trials
    rows: Any = slice(None)
    if n_rows > _SAMPLE_ROWS:
        rows = np.sort(np.random.default_rng(0).integers(n_rows, size=_SAMPLE_ROWS))
    x, y = mean.basis.dense(rows), np.array([each.y[rows] for each in outcomes])
    offset = 0.0 if mean.offset is None else mean.offset[rows]
    trials = 1.0 if outcome.trials is None else outcome.trials[rows]
    for _ in range(3):
        odds = np.exp(np.clip(origins @ x.T + offset, -50, 50))
        fitted = trials * odds / (1 + odds) if logit else odds
        variance = fitted / (1 + odds) if logit else fitted
        damping = 1 / (1 + variance)  # the effects' variance keeps large counts from ruling the fit
        curvatures = (x.T * (variance * damping)[:, None]) @ x + np.eye(x.shape[1])
        steps = np.linalg.solve(curvatures, ((damping * (y - fitted)) @ x)[..., None])[..., 0]
        origins = origins + steps / np.maximum(np.abs(steps @ x.T).max(1, keepdims=True) / 2, 1)
    if not mean.effects:
        return origins
    # From the population's curve to a typical group's, for effects of variance about a half.
    return 1.08 * origins if logit else origins - 0.25 * np.eye(1, x.shape[1])


def _log_sizes(design: Design, mean: Submodel, origins: np.ndarray, outcomes: list[Outcome]) -> np.ndarray:
    """Moment estimates of the negative binomial's log theta, from the spread within some of the groups."""
    (factor,) = design.groups.values()
    rows = np.flatnonzero(factor.codes < len(factor.levels) * _SAMPLE_ROWS / len(factor.codes))[: 8 * _SAMPLE_ROWS]
    y, offset = np.array([each.y[rows] for each in outcomes]), 0.0 if mean.offset is None else mean.offset[rows]
    cells = factor.codes[rows] + (factor.codes[rows].max() + 1) * np.arange(len(y))[:, None]
    fitted = np.exp(np.clip(origins @ mean.basis.dense(rows).T + offset, -50, 50))
    totals, expected = (np.bincount(cells.ravel(), x.ravel())[cells] for x in (y, fitted))
    # Given its group's total, a count has a variance of about (1 - share) (m + m² / theta).
    shares = fitted / expected
    fitted, weights = shares * totals, 1 / (2 + shares * totals) ** 2
    excess = (weights * ((y - fitted) ** 2 - (1 - shares) * fitted)).sum(1)
    scale = (weights * (1 - shares) * fitted * np.maximum(fitted - shares, 0)).sum(1)
    return -np.log(np.clip((excess + 1) / (scale + 1), 0.1, 3))  # little evidence leaves theta near 1


def _variance_shares(design: Design, residuals: np.ndarray) -> tuple[dict[str, float], float]:
    """Moment estimates of each factor's standard deviation, from the coarsest down, and of that within them all.

    They are relative to that of `residuals`. A factor with about one row a level has none, and leaves 0.7 of the rest.
    """
    found, within = dict[str, float](), 1.0
    residuals = residuals / (np.sqrt(np.mean(residuals**2)) or 1)
    for name, factor in sorted(design.groups.items(), key=lambda item: len(item[1].levels)):
        counts = np.bincount(factor.codes)
        residuals = residuals - (np.bincount(factor.codes, residuals) / counts)[factor.codes]

        if len(residuals) < len(counts) + 5 or not residuals.any():
            return found, 0.7 * within**0.5
        total, within = within, float(residuals @ residuals) / (len(residuals) - len(counts))
        found[name] = max(total - within, within / counts.mean(), 1e-4) ** 0.5
    return found, within**0.5


def _informative(submodel: Submodel) -> Any:
    separation = submodel.separation
    return separation.informative if separation is not None and separation.informative.any() else slice(None)


def _predict(submodel: Submodel, coefficients: np.ndarray) -> np.ndarray:
    fitted = submodel.basis.times(coefficients)
    return fitted if submodel.offset is None else fitted + submodel.offset


def _regress(submodel: Submodel, eta: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """`eta` may hold several responses, on its first axis."""
    basis: Basis = submodel.basis
    rows = _informative(submodel)
    x, target = basis.columns[rows], (eta if submodel.offset is None else eta - submodel.offset)[..., rows].T
    w = np.ones(len(x)) if weights is None else weights[rows]
    weighted = x.T if weights is None else x.T * w
    gram, moments = weighted @ x, weighted @ target
    if basis.constant:
        sums = w @ x
        gram, moments = np.block([[w.sum(), sums], [sums[:, None], gram]]), np.concatenate([[w @ target], moments])
    return (np.linalg.lstsq(gram, moments)[0] if basis.size else moments).T


def _inside_domain(mean: Submodel, origin: np.ndarray, eta: np.ndarray, family: Family) -> np.ndarray:
    """Shrink towards a constant predictor until every row's mean is valid, with room to spare."""
    low, high = family.domain
    level = np.median(eta)
    offset = np.zeros(len(eta)) if mean.offset is None else mean.offset
    worst = offset.min() if np.isfinite(low) else offset.max()
    flat = _regress(mean, level + offset - worst)
    for share in (1, 0.7, 0.5, 0.3, 0.1, 0):
        trial = flat + share * (origin - flat)
        fitted, room = _predict(mean, trial), 0.1 * share * min(level - low, high - level, abs(level))
        if ((fitted > low + room) & (fitted < high - room)).all():
            return trial
    raise DataError(
        f"No starting values give every row a valid mean under the {family.link.name} link. "
        "Add an intercept, or use the family's default link."
    )
