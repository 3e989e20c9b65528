"""Run a function over every tile inside one traceable loop, and collect its results by subject."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.binding import Piece, Problem
from glmm_jax.engine.data import GroupedData, take
from glmm_jax.engine.derivatives import in_one_pass
from glmm_jax.engine.integrand import Integrand, Parts
from glmm_jax.engine.kernel import Peak, find_peak, integrate_peak
from glmm_jax.engine.points import Points
from glmm_jax.engine.precision import full_products
from glmm_jax.engine.reduction import SAVED
from glmm_jax.engine.shards import on_each_device
from glmm_jax.engine.tiling import Placement, Tile, cut, mode_places
from glmm_jax.engine.tracing import MAX_UNROLLED

type Finish = Callable[[Integrand, Tile, Peak], Any]
_MAX_ONE_PASS = 2**22  # numbers in all the tiles' gradients together


def sweep(problem: Problem, data: GroupedData, start: Any, finish: Finish) -> Any:
    """`finish` returns arrays with slots first; the result has subjects first, in the order of the labels.

    With several factors, a dict by factor holds arrays with nodes first, and comes back with levels first.
    """
    if data.split is not None:
        return on_each_device(lambda code, own, begin: (None, sweep(code, own, begin, finish)), problem, data, start)[1]

    def run(piece: Piece) -> Any:
        load = _loader(problem, piece, data, start)

        def one_tile(placement: Placement) -> Any:
            loaded = load(placement)
            return finish(piece.integrand, loaded.tile, find_peak(piece.integrand, *loaded))

        return jax.lax.map(_checkpointed(one_tile), _placements(piece))

    with full_products(data.dtype):
        return _by_subject(problem, data, [run(piece) for piece in problem.pieces])


def total(problem: Problem, data: GroupedData, start: Any, points: Points | None) -> Any:
    """The weighted sum of the log likelihoods, and each subject's status. Subjects of weight zero do not count."""
    if data.split is not None:
        return on_each_device(lambda x, own, begin: total(x[0], own, begin, x[1]), (problem, points), data, start)

    def run(piece: Piece) -> Any:
        load, integrand = _loader(problem, piece, data, start), piece.integrand

        def tile_total(arguments: tuple[_Loaded, jax.Array, Points | None]) -> tuple[jax.Array, jax.Array]:
            loaded, weights, points = arguments
            out = integrate_peak(integrand, loaded.tile, find_peak(integrand, *loaded), points)
            counts = weights > 0
            return (weights * jnp.where(counts, out.log_likelihood, 0)).sum(), jnp.where(counts, out.status, 0)

        small = piece.block.n_tiles * sum(term.size(term.varying) for term in piece.integrand.terms) <= _MAX_ONE_PASS

        def one_tile(placement: Placement) -> Any:
            loaded = load(placement)
            weights = jnp.where(loaded.tile.live, take(data.weights, loaded.tile.subject), 0)
            return (in_one_pass(tile_total) if small else tile_total)((loaded, weights, points))

        return jax.lax.map(one_tile if small else _checkpointed(one_tile), _placements(piece))

    with full_products(data.dtype):
        totals, status = zip(*map(run, problem.pieces), strict=True)
    return sum(part.sum() for part in totals), _by_subject(problem, data, status)


class _Loaded(NamedTuple):
    """The arguments of `find_peak`."""

    shared: Parts
    fixed: Parts
    tile: Tile
    start: Any
    default_start: Any


def _placements(piece: Piece) -> Placement:
    """A graph's tables are as large as the data, and the compiler would be slow to fold them into its code."""
    placements = piece.block.placements
    return placements if placements.graph is None else jax.lax.optimization_barrier(placements)


def _loader(problem: Problem, piece: Piece, data: GroupedData, start: Any) -> Callable[[Placement], _Loaded]:
    integrand, shared, default = piece.integrand, piece.integrand.shared(piece.inputs), problem.default_start

    def load(placement: Placement) -> _Loaded:
        tile, rows = cut(data, piece.block.width, placement)
        fixed = integrand.fixed(piece.inputs, tile, _take_rows(data.rows, rows), take(data.subjects, tile.subject))
        places = mode_places(tile, problem.order and problem.order.names)
        if start is None:
            begin = jax.tree.map(lambda at, x: jnp.broadcast_to(x, at.shape + x.shape), places, default)
        else:
            begin = jax.tree.map(take, start, places)
        return _Loaded(shared, fixed, tile, *jax.lax.stop_gradient((begin, default)))

    return load


def _checkpointed(one_tile: Callable[[Placement], Any]) -> Callable[[Placement], Any]:
    """Reverse mode keeps only modes and partial derivatives, and rebuilds the rest tile by tile."""
    return jax.checkpoint(one_tile, policy=jax.checkpoint_policies.save_only_these_names(SAVED), prevent_cse=False)


def _by_subject(problem: Problem, data: GroupedData, results: Any) -> Any:
    joined = jax.tree.map(lambda *parts: jnp.concatenate([x.reshape(-1, *x.shape[2:]) for x in parts]), *results)
    placements = [piece.block.placements for piece in problem.pieces]

    def in_order(tables: list[np.ndarray]) -> np.ndarray:
        """Where 0, 1, 2, ... stand in the joined tables."""
        numbers = np.concatenate([table.ravel() for table in tables])
        return np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :].astype(np.int32)

    slot_of_rank = in_order([placed.ranks for placed in placements])
    slots = jnp.zeros_like(data.by_size).at[data.by_size].set(slot_of_rank, unique_indices=True)
    if problem.order is None:
        return take(joined, slots)
    nodes = {name: in_order([p.graph.nodes[k].level for p in placements]) for k, name in enumerate(problem.order.names)}

    def collect(part: Any) -> Any:
        return {name: take(x, nodes[name]) for name, x in part.items()} if isinstance(part, dict) else take(part, slots)

    return jax.tree.map(collect, joined, is_leaf=lambda part: isinstance(part, dict))


def _take_rows(rows: Any, index: jax.Array) -> Any:
    """Narrow matrices go column by column, as they will be used: XLA gathers short slices slowly."""

    def gather(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 2 and 0 < leaf.shape[1] <= MAX_UNROLLED and leaf.size < 2**31:
            return jnp.stack([take(leaf.ravel(), index * leaf.shape[1] + j) for j in range(leaf.shape[1])], axis=-1)
        return take(leaf, index)

    return jax.tree.map(gather, rows)
