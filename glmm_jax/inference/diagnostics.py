"""Residuals, and checks that compare a statistic of the data with its values in simulated data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
lazy import pandas as pd

from glmm_jax.engine.arguments import check_choice, check_count
from glmm_jax.fitting.progress import track
from glmm_jax.inference.responses import Responses, generator
lazy from glmm_jax.inference.result import Fit

_EFFECT_DRAWS = 20
_SCALING_DRAWS = 200  # rough moments will do, for the data and the simulations are scaled alike
_LEAST_SHARE = 0.25  # of a statistic's variance: so few draws cannot establish a smaller one
_EDGE = 2.0**-53  # the least distance from 1 that a probability can have

type Terms = Callable[[np.ndarray], np.ndarray]


def residuals(fit: Fit, kind: str = "quantile", *, effects: str | None = None, seed: Any = 0) -> pd.Series:
    """A residual for each row.

    Args:
        kind: "quantile" for P(Y < y) plus a random share of P(Y = y), which is uniform under a true model; "normal"
            for its normal score; "response" for y less its mean; "pearson" for that over its standard deviation.
        effects: one "sampled" draw given the data, the default for the first two kinds; the "conditional" modes, the
            default for the others; or "zero".
    """
    check_choice("kind", kind, ("quantile", "normal", "pearson", "response"))
    check_choice("effects", effects, (None, "sampled", "conditional", "zero"))
    responses, by_rank, rng = fit.responses, kind in ("quantile", "normal"), generator(seed)
    # Modes are shrunk towards the data. One draw from the effects' posterior is distributed as the true effects are.
    effects = effects or ("sampled" if by_rank else "conditional")
    held = next(responses.sample_effects(1, rng)) if effects == "sampled" else responses.effects(effects)
    if by_rank:
        lower, upper = responses.probabilities(held, rng)
        values = lower + rng.random(len(lower)) * (upper - lower)
        values = scipy.special.ndtri(values.clip(_EDGE, 1 - _EDGE)) if kind == "normal" else values
    else:
        mean, variance = responses.moments(held, rng)
        values = responses.observed - mean
        values = responses.on_response_scale(values) if kind == "response" else values * _inverse_sd(variance)
    return pd.Series(responses.in_order(values), responses.index, name=kind)


def _inverse_sd(variance: np.ndarray) -> np.ndarray:
    """Zero where a response is certain, as it is under separation."""
    if np.isinf(variance).any():
        raise ValueError("The fitted distribution has no finite variance. Use quantile residuals.")
    return np.where(variance > 0, variance, np.inf) ** -0.5


def check_dispersion(fit: Fit, n: int = 1000, seed: Any = 0, *, progress: bool | None = None) -> pd.Series:
    """The sum of squared Pearson residuals against `n` simulations: observed, expected, ratio, two-sided p_value."""
    responses = fit.responses

    def squared_residuals(effects: Any, rng: np.random.Generator) -> Terms:
        mean, variance = responses.moments(effects, rng, _SCALING_DRAWS)
        scale = _inverse_sd(variance)
        return lambda y: ((y - mean) * scale) ** 2

    return _check(responses, squared_residuals, 0, n, seed, progress).rename("dispersion")


def check_zeros(fit: Fit, n: int = 1000, seed: Any = 0, *, progress: bool | None = None) -> pd.Series:
    """The number of zeros against those of `n` simulations: observed, expected, ratio and two-sided p_value."""
    return _check(fit.responses, lambda effects, rng: lambda y: 1.0 * (y == 0), 1, n, seed, progress).rename("zeros")


def _check(
    responses: Responses,
    terms_at: Callable[[Any, np.random.Generator], Terms],
    step: int,
    n: int,
    seed: Any,
    progress: bool | None,
) -> pd.Series:
    """A sum over rows, in the data and in replicates that share each of a few posterior draws of the effects.

    `step` is the gap between the sum's possible values, within half of which two values tie.
    """
    check_count("n", n, 2 * _EFFECT_DRAWS)
    if np.isnan(responses.observed).any():
        raise ValueError("Censored responses cannot be compared with simulated ones. Use quantile residuals.")
    rng, counts, records = generator(seed), responses.counts, []
    # A row that counts w times is drawn once: weights of √w give the variance of w independent draws. The same goes
    # for the effects of a group that stands for several.
    weights = np.stack([counts, counts / np.sqrt(responses.copies), np.sqrt(counts)], 1)
    sizes = np.diff(np.linspace(0, n, _EFFECT_DRAWS + 1).astype(int)).tolist()
    draws = zip(responses.sample_effects(_EFFECT_DRAWS, rng), sizes, strict=True)
    for effects, size in track(draws, n, "Simulating", progress, lambda draw: draw[1]):
        terms = terms_at(effects, rng)
        sums = np.concatenate([terms(block) @ weights for block in responses.draw(size, rng, effects)])
        records.append((terms(responses.observed) @ weights, sums))
    observed, expected = np.array([(ours, sums.mean(0)) for ours, sums in records]).swapaxes(0, 1)
    deviations = np.concatenate([(sums - sums.mean(0)) * (1 - 1 / len(sums)) ** -0.5 for _, sums in records])
    excess = observed - expected
    # Under a true model the excess at any one draw varies as the replicates do. Its average over the draws lacks the
    # part of that variance which is due to the effects given the data.
    whole = deviations[:, 2].var()
    from_effects = excess[:, 1].var(ddof=1) - deviations[:, 1].var() * _EFFECT_DRAWS / n
    left = np.clip(whole - from_effects, _LEAST_SHARE * whole, whole) + excess[:, 0].var(ddof=1) / _EFFECT_DRAWS
    null = deviations[:, 2] * np.sqrt(left / (whole or 1)) - excess[:, 0].mean()
    tail = (1 + min((null >= -step / 2).sum(), (null <= step / 2).sum())) / (n + 1)
    ours, theirs = observed[:, 0].mean(), expected[:, 0].mean()
    with np.errstate(all="ignore"):
        return pd.Series({"observed": ours, "expected": theirs, "ratio": ours / theirs, "p_value": min(2 * tail, 1)})
