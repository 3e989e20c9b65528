"""The inverse and log determinant of symmetric positive definite matrices, without derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.curvature import Dense, safe_pivot
from glmm_jax.engine.derivatives import select

# Past this side, OpenBLAS wakes threads that go on spinning and halve the speed of whatever XLA does next.
_SMALL_BLOCK = 31
_LARGE_BLOCK = 4 * _SMALL_BLOCK
_MAX_SWEPT = 2500  # from here LAPACK's factorisation is long enough to be worth it


class Inverted(NamedTuple):
    inverse: jax.Array
    log_det: jax.Array
    definite: jax.Array  # where false, the other fields are those of the identity


def invert(matrices: jax.Array) -> Inverted:
    """Of the symmetric parts of `(lanes, side, side)` matrices."""
    dense = Dense(matrices.shape[-1])
    if dense.size <= _MAX_SWEPT and on_cpu():
        inverse, log_det, definite = _sweep(matrices)
    else:
        lower, log_det, definite = dense.cholesky(matrices)
        inverse = jax.scipy.linalg.cho_solve((lower, True), dense.identity(lower))
    return Inverted(select(definite, inverse, dense.identity(inverse)), jnp.where(definite, log_det, 0), definite)


def _sweep(matrices: jax.Array) -> Inverted:
    """Gauss-Jordan elimination by blocks, which leaves minus the inverse. Its pivots are Cholesky's."""
    lanes, side = matrices.shape[:2]
    largest = _LARGE_BLOCK if side > 4 * _LARGE_BLOCK else _SMALL_BLOCK
    size = max(n for n in range(1, largest + 1) if side % n == 0)  # the layout rounds sides, so there is a large one
    index = jnp.arange(side, dtype=jnp.int32)
    diagonal = jnp.diagonal(matrices, axis1=1, axis2=2)

    def step(k: jax.Array, state: Inverted) -> Inverted:
        def part(x: jax.Array, axis: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, k * size, size, axis)

        rows, inside = (part(state.inverse, 1) + part(state.inverse, 2).mT) / 2, index // size == k
        root = _inverse_root(part(rows, 2))
        pivots = jnp.diagonal(root, axis1=1, axis2=2) ** -2
        update = jnp.where(inside, -(part(index, 0)[:, None] == index).astype(rows.dtype), rows).mT @ root
        swept = jnp.where(inside[:, None] | inside, 0, state.inverse) - update @ update.mT
        definite = safe_pivot(pivots, part(diagonal, 1))[1].all(1)
        return Inverted(swept, state.log_det + jnp.log(pivots).sum(1), state.definite & definite)

    done = lax.fori_loop(
        0, side // size, step, Inverted(matrices, jnp.zeros(lanes, matrices.dtype), jnp.ones(lanes, bool))
    )
    return done._replace(inverse=-done.inverse)


def _inverse_root(matrices: jax.Array) -> jax.Array:
    """The upper triangular A with A Aᵀ = the inverse, by halves; NaN where there is none."""
    side = matrices.shape[-1]
    if side <= _SMALL_BLOCK:
        lower, identity = jnp.linalg.cholesky(matrices), Dense(side).identity(matrices)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)
    first = _inverse_root(matrices[:, : side // 2, : side // 2])
    coupling = first.mT @ matrices[:, : side // 2, side // 2 :]
    second = _inverse_root(matrices[:, side // 2 :, side // 2 :] - coupling.mT @ coupling)
    return jnp.block([[first, -first @ coupling @ second], [jnp.zeros_like(coupling.mT), second]])
