"""The log likelihoods of several responses of one design, each at its own θ, by the compiled code of a single fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine import tiling
from glmm_jax.engine.binding import Piece
from glmm_jax.engine.data import take
from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.points import any_count
from glmm_jax.engine.rules import Rule, points_for
from glmm_jax.engine.status import Status
from glmm_jax.fitting.batch_kernel import Batch, Outcome, evaluate_batch, precompute
from glmm_jax.fitting.objective import Objective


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
    subjects: Outcome  # responses, then subjects or levels in the order of the labels

    def take(self, which: Any) -> Points:
        return jax.tree.map(lambda x: x[which], self)

    def modes(self, which: np.ndarray) -> Any:
        return take(self.subjects.mode, which)

    def put(self, which: Any, other: Points) -> None:
        for old, new in zip(jax.tree.leaves(self), jax.tree.leaves(other), strict=True):
            old[which] = new


class _Cut(NamedTuple):
    piece: Piece
    size: int  # tiles in a call
    tiles: tiling.Tile
    rows: np.ndarray
    weights: np.ndarray
    places: Any  # where each mode stands among all; -1 for padding
    resident: Any  # on the device, the tiles and weights of every call, if all calls have the same


class Layout:
    """A design's tiles, cut once for all responses."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.data = objective, jax.tree.map(np.asarray, objective.data.loaded())
        self.cuts, order = [], objective.problem.order
        for piece, size in objective.batch_sizes():
            tiles, rows = tiling.cut(self.data, piece.block.width, piece.block.placements)
            weights = np.where(tiles.live, self.data.weights[tiles.subject], 0)
            places, cycle = tiling.mode_places(tiles, order and order.names), np.arange(size) % len(rows)
            resident = None if size % len(rows) else jax.device_put(take((tiles, weights), cycle))
            piece = replace(piece, inputs=jax.device_put(piece.inputs))
            self.cuts.append(_Cut(piece, size, tiles, rows, weights, places, resident))
        self._slots = _inverse(*(tiling.mode_places(cut.tiles, None) for cut in self.cuts))
        self._nodes = jax.tree.map(_inverse, *(cut.places for cut in self.cuts))

    def cold_modes(self, count: int) -> Any:
        """Starts for `count` responses that ask for the model's own."""
        start = self.objective.problem.default_start
        return jax.tree.map(lambda at, x: np.full((count, len(at), len(x)), np.nan), self._nodes, start)

    def in_order(self, parts: list[Outcome]) -> Outcome:
        """From each cut's slots and nodes, on the second axis, to the order of the labels."""
        out = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *parts)
        mode, spread = (jax.tree.map(lambda x, at: x.take(at, 1), tree, self._nodes) for tree in (out.mode, out.spread))
        others = jax.tree.map(lambda x: x.take(self._slots, 1), out._replace(mode=None, spread=None))
        return others._replace(mode=mode, spread=spread)


def _inverse(*places: np.ndarray) -> np.ndarray:
    joined = np.concatenate([at.ravel() for at in places])
    return np.argsort(joined)[np.count_nonzero(joined < 0) :]


class Stack:
    """Tile t of response r is unit `r * n_tiles + t`. Units share a call and nothing else."""

    def __init__(self, layout: Layout, tasks: Sequence[Task]) -> None:
        self.objective, self.layout = layout.objective, layout
        self._shift, self._matrix = np.array([task.shift for task in tasks]), np.array([task.matrix for task in tasks])
        self.free: np.ndarray = np.count_nonzero(self._matrix, axis=1) > 0
        self.evaluations = np.zeros(len(tasks), int)
        columns = {name: np.array([task.columns[name] for task in tasks]) for name in tasks[0].columns}
        self._fixed = [self._precompute(cut, columns, len(tasks)) for cut in layout.cuts]

    def __call__(
        self, which: np.ndarray, theta: np.ndarray, rule: Rule, modes: Any, effort: Effort = Effort()
    ) -> Points:
        """The responses `which`, which may repeat, with their searches started at `modes`."""
        objective, layout, matrix = self.objective, self.layout, self._matrix[which]
        points = points_for(rule, objective.problem.order, objective.model.coordinates.size, objective.data.dtype)
        points = points and any_count(points)
        settings = jax.device_put((objective.problem.default_start, points, effort.numbers(objective.data.dtype)))
        common = self._shift[which] + np.einsum("rij,rj->ri", matrix, theta)
        parts = [
            _evaluate(cut, fixed, which, common, modes, settings)
            for cut, fixed in zip(layout.cuts, self._fixed, strict=True)
        ]
        out = layout.in_order(parts)
        np.add.at(self.evaluations, which, 1)

        weights, log_prior = objective.weights, np.zeros(len(which))
        weighted = out.derivative.swapaxes(1, 2) * weights
        gradient = weighted.sum(2)
        if objective.prior is not None:
            log_prior, slopes = objective.prior(common)
            gradient += slopes
        value, gradient = out.log_likelihood @ weights + log_prior, np.einsum("ri,rij->rj", gradient, matrix)
        products = matrix.swapaxes(1, 2) @ (weighted @ out.derivative) @ matrix
        usable = ((out.status == Status.OK) | (weights == 0)).all(1)
        usable &= np.isfinite(value + (gradient**2).sum(1) + (products**2).sum((1, 2)))
        errors = np.zeros_like(out.log_likelihood) if out.standard_error is None else out.standard_error
        subjects = out._replace(standard_error=errors, derivative=None)
        return Points(theta.copy(), np.where(usable, value, -np.inf), gradient, log_prior, products, subjects)

    def _precompute(self, cut: _Cut, columns: dict[str, np.ndarray], count: int) -> Any:
        data, n_tiles, parts = self.layout.data, len(cut.rows), []
        for _, units in _calls(count * n_tiles, cut.size):
            response, tile = np.divmod(units, n_tiles)
            tiles, index = take(cut.tiles, tile), cut.rows[tile]
            own = {name: column[response[:, None, None], index] for name, column in columns.items()}
            rows, subjects = take(data.rows, index) | own, take(data.subjects, tiles.subject)
            parts.append(precompute(cut.piece.integrand, cut.piece.inputs, tiles, rows, subjects))
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def _calls(count: int, size: int) -> list[tuple[int, np.ndarray]]:
    """For each call, its number of real units and `size` unit numbers."""
    return [(min(size, count - first), (first + np.arange(size)) % count) for first in range(0, count, size)]


def _evaluate(cut: _Cut, fixed: Any, which: np.ndarray, theta: np.ndarray, modes: Any, settings: Any) -> Outcome:
    """An outcome with responses on the first axis, and all their slots on the second."""

    def placed(x: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.where(places[..., None] < 0, np.nan, x.take(places, 1)).reshape(-1, places.shape[1], x.shape[2])

    piece, n_tiles, starts, outcomes = cut.piece, len(cut.rows), jax.tree.map(placed, modes, cut.places), []
    for count, units in _calls(len(which) * n_tiles, cut.size):
        request, tile = np.divmod(units, n_tiles)
        tiles, weights = cut.resident or take((cut.tiles, cut.weights), tile)
        batch = Batch(np.int32(count), tiles, take(fixed, which[request] * n_tiles + tile), weights)
        out = evaluate_batch(piece.integrand, True, theta[request], piece.inputs, batch, take(starts, units), *settings)
        outcomes.append(jax.tree.map(np.asarray, out))

    def join(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts)[: len(which) * n_tiles].reshape(len(which), -1, *parts[0].shape[2:])

    return jax.tree.map(join, *outcomes)
