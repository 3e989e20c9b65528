"""Run a function over every tile inside one traceable loop, and collect its results by subject."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.binding import Piece, Problem
from glmm_jax.engine.data import GroupedData, take
from glmm_jax.engine.integrand import Integrand
from glmm_jax.engine.kernel import Peak, find_peak
from glmm_jax.engine.reduction import SAVED
from glmm_jax.engine.tiling import Placement, Tile, cut


def sweep(
    problem: Problem, data: GroupedData, start: jax.Array | None, finish: Callable[[Integrand, Tile, Peak], Any]
) -> Any:
    """`finish` returns arrays with slots first; the result has subjects first, in the order of the labels."""
    data = jax.tree.map(jnp.asarray, data)

    def run(piece: Piece) -> Any:
        integrand, shared = piece.integrand, piece.integrand.shared(piece.inputs)

        # Reverse mode keeps only modes and partial derivatives, and rebuilds the rest tile by tile.
        def one_tile(placement: Placement) -> Any:
            tile, rows = cut(data, piece.block.width, placement)
            fixed = integrand.fixed(piece.inputs, tile, take(data.rows, rows), take(data.subjects, tile.subject))
            default = problem.default_start
            begin = (
                jnp.broadcast_to(default, (*tile.live.shape, *default.shape))
                if start is None
                else take(start, tile.subject)
            )
            return finish(integrand, tile, find_peak(integrand, shared, fixed, tile, begin, default))

        policy = jax.checkpoint_policies.save_only_these_names(SAVED)
        results = jax.lax.map(jax.checkpoint(one_tile, policy=policy, prevent_cse=False), piece.block.placements)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)

    by_slot = jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(run, problem.pieces))
    ranks = np.concatenate([piece.block.placements.ranks.ravel() for piece in problem.pieces])
    slot_of_rank = np.argsort(ranks, kind="stable")[-data.n_subjects :].astype(np.int32)
    return take(by_slot, jnp.zeros_like(data.by_size).at[data.by_size].set(slot_of_rank, unique_indices=True))
