"""Residuals, and checks that compare a statistic of the data with its values in simulated data."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from glmm_jax.fitting.progress import track
from glmm_jax.inference.responses import Responses, check_choice, check_count, generator

if TYPE_CHECKING:
    import pandas as pd

    from glmm_jax.inference.fit import Fit

_EFFECT_DRAWS = 20
_EDGE = 2.0**-53  # the least distance from 1 that a probability can have

Terms = Callable[[np.ndarray], np.ndarray]


def residuals(fit: "Fit", kind: str = "quantile", *, effects: str | None = None, seed: Any = 0) -> "pd.Series":
    """A residual for each row.

    Args:
        kind: "quantile" for P(Y < y) plus a random share of P(Y = y), which is uniform under a true model; "normal"
            for its normal score; "response" for y less its mean; "pearson" for that over its standard deviation.
        effects: one "sampled" draw given the data, the default for the first two kinds; the "conditional" modes, the
            default for the others; or "zero".
    """
    import pandas as pd
    from scipy.special import ndtri

    check_choice("kind", kind, ("quantile", "normal", "pearson", "response"))
    check_choice("effects", effects, (None, "sampled", "conditional", "zero"))
    responses, by_rank, rng = fit.responses, kind in ("quantile", "normal"), generator(seed)
    # Modes are shrunk towards the data. One draw from the effects' posterior is distributed as the true effects are.
    effects = effects or ("sampled" if by_rank else "conditional")
    held = next(responses.sample_effects(1, rng)) if effects == "sampled" else responses.effects(effects)
    if by_rank:
        lower, upper = responses.probabilities(held, rng)
        values = lower + rng.random(len(lower)) * (upper - lower)
        values = ndtri(values.clip(_EDGE, 1 - _EDGE)) if kind == "normal" else values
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


def check_dispersion(fit: "Fit", n: int = 1000, seed: Any = 0, *, progress: bool | None = None) -> "pd.Series":
    """The sum of squared Pearson residuals against `n` simulations: observed, expected, ratio, two-sided p_value."""
    responses = fit.responses

    def squared_residuals(effects: Any, rng: np.random.Generator) -> Terms:
        mean, variance = responses.moments(effects, rng)
        scale = _inverse_sd(variance)
        return lambda y: ((y - mean) * scale) ** 2

    return _check(responses, squared_residuals, n, seed, progress).rename("dispersion")


def check_zeros(fit: "Fit", n: int = 1000, seed: Any = 0, *, progress: bool | None = None) -> "pd.Series":
    """The number of zeros against those of `n` simulations: observed, expected, ratio and two-sided p_value."""
    return _check(fit.responses, lambda effects, rng: lambda y: 1.0 * (y == 0), n, seed, progress).rename("zeros")


def _check(
    responses: Responses,
    terms_at: Callable[[Any, np.random.Generator], Terms],
    n: int,
    seed: Any,
    progress: bool | None,
) -> "pd.Series":
    """A sum over rows, in the data and in replicates that share each of a few posterior draws of the effects."""
    import pandas as pd

    check_count("n", n, 2 * _EFFECT_DRAWS)
    if np.isnan(responses.observed).any():
        raise ValueError("Censored responses cannot be compared with simulated ones. Use quantile residuals.")
    rng, counts, observed, simulated = generator(seed), responses.counts, [], []
    sizes = np.diff(np.linspace(0, n, _EFFECT_DRAWS + 1).astype(int)).tolist()
    draws = zip(responses.sample_effects(_EFFECT_DRAWS, rng), sizes, strict=True)
    for effects, size in track(draws, n, "Simulating", progress, lambda draw: draw[1]):
        terms, total, spread = terms_at(effects, rng), 0.0, []
        for block in map(terms, responses.draw(size, rng, effects)):
            total += (block @ counts).sum()
            spread.append(block @ np.sqrt(counts))
        # A row that counts w times is drawn once: weights of √w give the variance of w independent draws.
        sums = np.concatenate(spread)
        simulated.append(sums + (total / size - sums.mean()) * (counts != 1).any())
        observed.append(np.full(size, terms(responses.observed) @ counts))
    ours, theirs = np.concatenate(observed), np.concatenate(simulated)
    tail = (1 + min((theirs >= ours).sum(), (theirs <= ours).sum())) / (n + 1)
    with np.errstate(all="ignore"):
        ratio = ours.mean() / theirs.mean()
    return pd.Series({"observed": ours.mean(), "expected": theirs.mean(), "ratio": ratio, "p_value": min(2 * tail, 1)})
