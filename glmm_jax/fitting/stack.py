"""The log likelihoods of several responses of one design, each at its own θ, by the compiled code of a single fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine import tiling
from glmm_jax.engine.binding import Piece
from glmm_jax.engine.data import take
from glmm_jax.engine.mode_search import MAX_STEPS
from glmm_jax.engine.points import any_count
from glmm_jax.engine.rules import Rule, points_for
from glmm_jax.engine.status import Status
from glmm_jax.fitting.batch_kernel import Batch, Outcome, evaluate_batch, precompute
from glmm_jax.fitting.objective import Objective, evaluate_prior


class Task(NamedTuple):
    """One response. The model's θ is `shift + matrix @ θ` in the response's own coordinates, which suit its scale."""

    columns: dict[str, np.ndarray]  # entries of `data.rows` to replace
    start: np.ndarray
    shift: np.ndarray
    matrix: np.ndarray  # a column of zeros is a coordinate that this response lacks


class Points(NamedTuple):
    """As `Point`, with responses on the first axis. `value` is -inf unless every subject's status is OK."""

    theta: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    log_prior: np.ndarray
    score_products: np.ndarray
    subjects: Outcome  # responses, then subjects in the order of the labels

    def take(self, which: Any) -> "Points":
        return jax.tree.map(lambda x: x[which], self)

    def put(self, which: Any, other: "Points") -> None:
        for old, new in zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=True):
            old[which] = new


class _Cut(NamedTuple):
    piece: Piece
    size: int  # tiles in a call
    tiles: tiling.Tile
    rows: np.ndarray
    weights: np.ndarray


class Layout:
    """A design's tiles, cut once for all responses."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.data = objective, jax.tree.map(np.asarray, objective.data)
        self.cuts = []
        for piece, size in objective.batch_sizes():
            placements = (take(piece.block.placements, k) for k in range(piece.block.n_tiles))
            parts = (tiling.cut(self.data, piece.block.width, placement) for placement in placements)
            tiles, rows = jax.tree.map(lambda *x: np.stack(x), *parts)
            self.cuts.append(_Cut(piece, size, tiles, rows, np.where(tiles.live, self.data.weights[tiles.subject], 0)))
        subjects = np.concatenate([np.where(cut.tiles.live, cut.tiles.subject, -1).ravel() for cut in self.cuts])
        self.slot_of_subject = np.argsort(subjects)[-self.data.n_subjects :]


class Stack:
    """Tile t of response r is unit `r * n_tiles + t`. Units share a call and nothing else."""

    def __init__(self, layout: Layout, tasks: Sequence[Task]) -> None:
        self.objective, self._layout = layout.objective, layout
        self._shift, self._matrix = np.array([task.shift for task in tasks]), np.array([task.matrix for task in tasks])
        self.free: np.ndarray = np.count_nonzero(self._matrix, axis=1) > 0
        self.evaluations = np.zeros(len(tasks), int)
        columns = {name: np.array([task.columns[name] for task in tasks]) for name in tasks[0].columns}
        self._fixed = [self._precompute(cut, columns, len(tasks)) for cut in layout.cuts]

    def __call__(
        self, which: np.ndarray, theta: np.ndarray, rule: Rule, modes: np.ndarray, max_steps: int = MAX_STEPS
    ) -> Points:
        """The responses `which`, which may repeat, with their searches started at `modes`."""
        objective, layout, matrix = self.objective, self._layout, self._matrix[which]
        points = points_for(rule, None, modes.shape[-1], objective.data.dtype)
        points = points and jax.device_put(any_count(points))
        settings = objective.problem.default_start, points, np.int32(max_steps)
        common = self._shift[which] + np.einsum("rij,rj->ri", matrix, theta)
        parts = [
            _evaluate(cut, fixed, which, common, modes, settings)
            for cut, fixed in zip(layout.cuts, self._fixed, strict=True)
        ]
        out = jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, layout.slot_of_subject], *parts)
        np.add.at(self.evaluations, which, 1)

        weights, log_prior = objective.weights, np.zeros(len(which))
        weighted = out.derivative.swapaxes(1, 2) * weights
        gradient = weighted.sum(2)
        if objective.prior is not None:
            log_prior, slopes = map(np.array, zip(*(evaluate_prior(objective.prior, x) for x in common), strict=True))
            gradient += slopes
        value, gradient = out.log_likelihood @ weights + log_prior, np.einsum("ri,rij->rj", gradient, matrix)
        products = matrix.swapaxes(1, 2) @ (weighted @ out.derivative) @ matrix
        usable = ((out.status == Status.OK) | (weights == 0)).all(1)
        usable &= np.isfinite(value + (gradient**2).sum(1) + (products**2).sum((1, 2)))
        errors = np.zeros_like(out.log_likelihood) if out.standard_error is None else out.standard_error
        subjects = out._replace(standard_error=errors, derivative=None)
        return Points(theta.copy(), np.where(usable, value, -np.inf), gradient, log_prior, products, subjects)

    def _precompute(self, cut: _Cut, columns: dict[str, np.ndarray], count: int) -> Any:
        data, n_tiles, parts = self._layout.data, len(cut.rows), []
        for _, units in _calls(count * n_tiles, cut.size):
            response, tile = np.divmod(units, n_tiles)
            tiles, index = take(cut.tiles, tile), cut.rows[tile]
            own = {name: column[response[:, None, None], index] for name, column in columns.items()}
            rows, subjects = take(data.rows, index) | own, take(data.subjects, tiles.subject)
            parts.append(precompute(cut.piece.integrand, cut.piece.inputs, tiles, rows, subjects))
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _calls(count: int, size: int) -> list[tuple[int, np.ndarray]]:
    """For each call, its number of real units and `size` unit numbers."""
    return [
        (min(size, count - first), np.minimum(first + np.arange(size), count - 1)) for first in range(0, count, size)
    ]


def _evaluate(cut: _Cut, fixed: Any, which: np.ndarray, theta: np.ndarray, modes: np.ndarray, settings: Any) -> Outcome:
    """An outcome with responses on the first axis, and all their slots on the second."""
    piece, n_tiles, outcomes = cut.piece, len(cut.rows), []
    for count, units in _calls(len(which) * n_tiles, cut.size):
        request, tile = np.divmod(units, n_tiles)
        tiles = take(cut.tiles, tile)
        batch = Batch(np.int32(count), tiles, take(fixed, which[request] * n_tiles + tile), cut.weights[tile])
        starts = modes[request[:, None], tiles.subject]
        out = evaluate_batch(piece.integrand, True, theta[request], piece.inputs, batch, starts, *settings)
        outcomes.append(jax.tree.map(np.asarray, out))

    def join(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts)[: len(which) * n_tiles].reshape(len(which), -1, *parts[0].shape[2:])

    return jax.tree.map(join, *outcomes)
