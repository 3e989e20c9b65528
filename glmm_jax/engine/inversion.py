"""The inverse and log determinant of symmetric positive definite matrices, without derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine.curvature import Dense, safe_pivot
from glmm_jax.engine.derivatives import select

# Past this side, OpenBLAS wakes threads that go on spinning and halve the speed of whatever XLA does next.
_BLOCK = 31
_MAX_SWEPT = 640  # from here the factorisation is long enough to be worth it


class Inverted(NamedTuple):
    inverse: jax.Array
    log_det: jax.Array
    definite: jax.Array  # where false, the other fields are those of the identity


def invert(matrices: jax.Array) -> Inverted:
    """Of the symmetric parts of `(lanes, side, side)` matrices."""
    dense = Dense(matrices.shape[-1])
    if dense.size <= _MAX_SWEPT and jax.default_backend() == "cpu":
        inverse, log_det, definite = _sweep((matrices + matrices.mT) / 2)
    else:
        lower, log_det, definite = dense.cholesky(matrices)
        inverse = jax.scipy.linalg.cho_solve((lower, True), dense.identity(lower))
    return Inverted(select(definite, inverse, dense.identity(inverse)), jnp.where(definite, log_det, 0), definite)


def _sweep(matrices: jax.Array) -> Inverted:
    """Gauss-Jordan elimination by blocks, which leaves minus the inverse. Its pivots are Cholesky's."""
    lanes, side = matrices.shape[:2]
    steps = -(-side // _BLOCK)
    block = Dense(-(-side // steps))
    index = jnp.arange(steps * block.size, dtype=jnp.int32)
    spare = len(index) - side
    matrices = jnp.pad(matrices, ((0, 0), (0, spare), (0, spare))) + jnp.diag(index >= side)
    diagonal = jnp.diagonal(matrices, axis1=1, axis2=2)

    def step(k: jax.Array, state: Inverted) -> Inverted:
        def part(x: jax.Array, axis: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, k * block.size, block.size, axis)

        rows, inside = part(state.inverse, 1), index // block.size == k
        root, log_det, _, definite = block.factor(part(rows, 2))
        definite &= safe_pivot(jnp.diagonal(root, axis1=1, axis2=2) ** -2, part(diagonal, 1))[1].all(1)
        units = (part(index, 0)[:, None] == index).astype(rows.dtype)
        update = jnp.where(inside, -units, rows).mT @ root
        swept = jnp.where(inside[:, None] | inside, 0, state.inverse) - update @ update.mT
        return Inverted(swept, state.log_det + log_det, state.definite & definite)

    done = lax.fori_loop(0, steps, step, Inverted(matrices, jnp.zeros(lanes, matrices.dtype), jnp.ones(lanes, bool)))
    return done._replace(inverse=-done.inverse[:, :side, :side])
