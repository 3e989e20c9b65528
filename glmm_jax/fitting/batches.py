"""Batches of tiles: cut from the data, kept on their device or read anew each time, and summed."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine import tiling
from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.bijections import namespace
from glmm_jax.engine.binding import Piece
from glmm_jax.engine.curvature import Dense
from glmm_jax.engine.data import take
from glmm_jax.engine.factors import Order
from glmm_jax.engine.shards import Part
from glmm_jax.engine.status import has_value
from glmm_jax.fitting.batch_kernel import Batch, Outcome, precompute

_NUMBERS_PER_BATCH, _MAX_TILES = 2**20, 64  # enough that dispatch, which holds Python's lock, is a small part of a call
_NUMBERS_SIDE_BY_SIDE, _MAX_SIDE_BY_SIDE = 2**22, 256
_NUMBERS_PER_SLOT = 16  # about what a call returns for a subject


class Work(NamedTuple):
    """A batch. All but `load` is small: it grows with the subjects and not with their rows."""

    piece: Piece
    device: Any  # None for the default one
    load: Callable[[], Batch]
    n_tiles: int  # the rest repeat them
    subjects: np.ndarray  # each slot's position in the data; -1 for padding
    weights: np.ndarray
    places: Any  # where each mode stands among all; -1 for padding

    @property
    def copies(self) -> int:
        """Of its tiles, each of which can take another θ."""
        return len(self.weights) // self.n_tiles


def send(tree: Any, device: Any) -> Any:
    """Ready for a compiled call on `device`. The default CPU takes NumPy's arrays faster than it does a transfer."""
    return tree if device is None and on_cpu() else jax.device_put(tree, device)


def divide(piece: Piece, part: Part, workers: int, snug: bool) -> list[tuple[Piece, Part, np.ndarray, int]]:
    """Arguments of `prepare`: batches of about equal work, in a number that the workers can share evenly."""
    n_tiles, rows = piece.block.n_tiles, piece.block.shape[0] * piece.block.shape[-1]
    term, per = piece.integrand.terms.likelihood, piece.block.width if piece.integrand.whole_subjects else 1
    numbers = rows * max(term.size(term.data) // per, 8) + _NUMBERS_PER_SLOT * piece.block.shape[1]
    if on_cpu():
        size = min(max(_NUMBERS_PER_BATCH // numbers, 1), _MAX_TILES)
    else:
        size = _side_by_side(piece, numbers) if snug else 1
    count = min(-(-n_tiles // (size * workers)) * workers, n_tiles)
    piece = replace(piece, integrand=_first_seen(piece.integrand), inputs=send(piece.inputs, part.device))
    return [(piece, part, tiles, size) for tiles in np.array_split(np.arange(n_tiles), count)]


def _side_by_side(piece: Piece, numbers: int) -> int:
    """How many snug tiles, of as many responses, an accelerator takes at once."""
    if isinstance(piece.integrand.algebra, Dense):  # `vmap` would always take its rare and costly branch
        return 1
    graph = piece.block.placements.graph
    slots, side = graph.crossing.unused.shape[1:] if graph and graph.crossing else (0, 0)
    return min(max(_NUMBERS_SIDE_BY_SIDE // (numbers + slots * side**2), 1), _MAX_SIDE_BY_SIDE)


def prepare(order: Order | None, piece: Piece, part: Part, numbers: np.ndarray, size: int) -> Work:
    """The tiles `numbers`, padded to `size` tiles. Each call of its `load` reads their rows."""
    data, device = part.data, part.device

    def cut() -> tuple[tiling.Tile, np.ndarray]:
        return tiling.cut(data, piece.block.width, take(piece.block.placements, np.resize(numbers, size)))

    def load(tiles: tiling.Tile, rows: np.ndarray) -> Batch:
        given = send((tiles, data.read(rows), take(data.subjects, tiles.subject)), device)
        fixed = precompute(piece.integrand, piece.inputs, *given)
        return jax.device_put(Batch(np.int32(len(numbers)), given[0], fixed, of_all), device)

    tiles, rows = cut()
    live = tiles.live & (np.arange(size) < len(numbers))[:, None]
    of_all = np.where(tiles.live, data.weights[tiles.subject], 0)
    subjects, weights = np.where(live, part.members[tiles.subject], -1), np.where(live, of_all, 0)
    places = subjects
    if order is not None:
        places = jax.tree.map(lambda at: np.where(live[:, :1], at, -1), tiling.mode_places(tiles, order.names))
    read = (lambda: load(*cut())) if data.streamed else partial(load, tiles, rows)
    return Work(piece, device, read, len(numbers), subjects, weights, places)


def loaded(work: Work) -> Work:
    batch = work.load()
    return work._replace(load=lambda: batch)


def repeated(modes: Any, work: Work) -> Any:
    """The modes of a batch's tiles, for each copy of them too."""
    if work.copies == 1:
        return modes
    return take(jax.tree.map(np.asarray, modes), np.arange(len(work.weights)) % work.n_tiles)


def totals(out: Outcome, work: Work, batch: Batch, copies: int) -> Any:
    """For each copy, the weighted log likelihood and then its gradient."""
    numbers = out.log_likelihood, out.status, out.derivative
    if _sums_on_device(work):
        return _totals_on_device(*numbers, batch.weights)
    values, status, derivative = _first(copies * work.n_tiles, *numbers)
    with np.errstate(all="ignore"):
        return _totals(values, status, derivative, work.weights[: work.n_tiles])


def _sums_on_device(work: Work) -> bool:
    """An accelerator keeps the results of a whole tile, so that nothing waits for it. Small tiles are read back."""
    return not on_cpu() and len(work.weights) == 1


def _first(n_tiles: int, *arrays: Any) -> list[np.ndarray]:
    return [np.asarray(x)[: n_tiles if x.ndim > 1 else None] for x in arrays]


def _totals(values: Any, status: Any, derivative: Any, weights: Any) -> Any:
    """In double precision, whatever that of the terms."""
    xp = namespace(values)
    values, derivative, weights = (xp.asarray(x, np.float64) for x in (values, derivative, weights.ravel()))
    values, usable = values.reshape(-1, len(weights)), has_value(status).reshape(-1, len(weights))
    gradient = derivative[None] if derivative.ndim == 1 else weights @ derivative.reshape(*values.shape, -1)
    value = xp.where((usable | (weights == 0)).all(1), (weights * values).sum(1), -np.inf)
    return xp.concatenate([value[:, None], gradient], axis=1)


def score_products(out: Outcome, work: Work) -> Any:
    """Σ weight · score scoreᵀ, computed where the scores are."""
    if not _sums_on_device(work) or isinstance(out.derivative, np.ndarray):
        return _products(*_first(work.n_tiles, out.derivative, work.weights))
    return _products_on_device(out.derivative, work.load().weights)


def _products(scores: Any, weights: Any) -> Any:
    scores = namespace(scores).asarray(scores, np.float64).reshape(weights.size, -1)
    return (scores.T * weights.ravel()) @ scores


_totals_on_device, _products_on_device = jax.jit(_totals), jax.jit(_products)


@lru_cache(maxsize=64)
def _first_seen(code: Any) -> Any:
    """The equal object that compiled code is filed under, which spares each call a comparison by content."""
    return code
