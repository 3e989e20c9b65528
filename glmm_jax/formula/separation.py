"""Coefficients with no finite estimate: those that can push rows to an end of the response's range at no cost.

The likelihood's supremum is then the maximum of a smaller model, in which those rows are already at their ends.
"""

from dataclasses import dataclass

import numpy as np

from glmm_jax.formula.whitening import Basis, whiten

_SAMPLE_ROWS = 2000
_ZERO = 1e-7  # in a whitened row


@dataclass(frozen=True, eq=False)
class Separation:
    sides: np.ndarray  # for each row, the sign of the infinity that its predictor goes to; or 0
    informative: np.ndarray  # the rows whose likelihood still depends on the predictor
    undefined: np.ndarray  # the user's coefficients that those rows do not determine
    limits: np.ndarray  # where these go: -inf, inf, or NaN if any value will do
    direction: np.ndarray  # a change in the user's coefficients that takes every separated row to its side
    free: np.ndarray  # columns that span the changes which leave the informative rows alone


def find_separation(basis: Basis, lower: np.ndarray, upper: np.ndarray) -> Separation | None:
    """`lower` and `upper` mark the rows whose likelihood never falls as the predictor goes down, and up."""
    if not basis.size or not (lower.any() or upper.any()):
        return None
    if len(lower) > 2 * _SAMPLE_ROWS:  # what part of the rows determines, all of them do
        sample = np.random.default_rng(0).integers(len(lower), size=_SAMPLE_ROWS)
        if not _analyse(basis.dense(sample), lower[sample], upper[sample])[1].size:
            return None
    x = basis.dense()
    sides, free, direction = _analyse(x, lower, upper)
    if not free.size:
        return None
    reach = np.linalg.norm(basis.transform, axis=1)
    undefined = np.linalg.norm(basis.transform @ free, axis=1) > _ZERO * reach
    informative = (sides == 0) & ~(lower & upper)
    # Name no more coefficients than the separation needs.
    moves = np.where(undefined, basis.transform @ direction, 0)
    for j in sorted(np.flatnonzero(moves), key=lambda j: abs(moves[j]) / reach[j]):
        fewer = np.where(np.arange(len(moves)) == j, 0, moves)
        change = x @ np.linalg.solve(basis.transform, fewer)
        if (np.sign(change) * (np.abs(change) > _ZERO) == sides)[~(lower & upper)].all():
            moves = fewer
    limits = np.where(moves == 0, np.nan, np.copysign(np.inf, moves))
    return Separation(sides, informative, undefined, limits, moves, basis.transform @ free)


def find_ordinal_separation(x: np.ndarray, y: np.ndarray) -> Separation | None:
    """Over the thresholds, then the columns of `x`. A row gains as the thresholds on either side of it move away."""
    level, n_thresholds = y.astype(int), int(y.max())
    below, above = np.flatnonzero(level < n_thresholds), np.flatnonzero(level > 0)
    thresholds = np.concatenate([level[below], level[above] - 1])
    gaps = np.column_stack([thresholds[:, None] == np.arange(n_thresholds), -x[np.concatenate([below, above])]])
    upper = np.arange(len(gaps)) < len(below)
    return find_separation(whiten(gaps, np.arange(gaps.shape[1]), None), ~upper, upper)


def _analyse(x: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's side, the directions that the other rows leave free, and one of those that separates."""
    signs = upper.astype(float) - lower
    free = _null_space(x[~lower & ~upper])
    ends = np.flatnonzero(signs)
    if not free.size:
        return np.zeros(len(x)), free, np.zeros(x.shape[1])
    signed = signs[ends, None] * (x[ends] @ free)
    direction = _push_apart(signed)
    apart = signed @ direction > 8
    # Confirm exactly: the direction must leave every other row where it is, and move these the right way.
    while True:
        left = _null_space(signed[~apart])
        confirmed = left @ (left.T @ direction)
        wrong = apart & (signed @ confirmed < 1e-3)
        if not wrong.any():
            break
        apart &= ~wrong
    sides = np.zeros(len(x))
    sides[ends[apart]] = signs[ends[apart]]
    return sides, free @ left, free @ confirmed * apart.any()


def _null_space(x: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(x.T @ x)
    return vectors[:, values < 1e-12 * max(len(x), values[-1], 1)]


def _push_apart(signed: np.ndarray) -> np.ndarray:
    """Newton's method on Σ exp(-margin), which sends the margin of every row that can be separated to infinity."""
    direction, weights = np.zeros(signed.shape[1]), np.ones(len(signed))
    for _ in range(200):
        gradient, curvature = weights @ signed, (signed.T * weights) @ signed
        step = np.linalg.solve(curvature + (1e-15 * np.trace(curvature) + 1e-12) * np.eye(len(direction)), gradient)
        change = signed @ step
        # If no margin grows by 1, weights · (1 - change) are positive and balance the rows: none can be separated.
        if gradient @ step < 1e-7 or change.max() < 0.5:
            break
        for length in 0.5 ** np.arange(30):
            trial = np.exp(np.minimum(-signed @ (direction + length * step), 100))
            if trial.sum() < weights.sum():
                break
        direction, weights = direction + length * step, trial
    return direction
