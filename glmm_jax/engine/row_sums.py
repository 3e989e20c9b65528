"""Sums over a tile's rows, in the two forms that XLA's CPU compiler runs fastest.

It fuses a plain sum with the arithmetic before it. That suits a short expression on a small tile, but runs a long one
at a third of its speed. A product with ones is never fused.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from glmm_jax.engine.derivatives import is_float
from glmm_jax.engine.program import Node, Program, Values
from glmm_jax.engine.tiling import rows_per_tile

_LONG = 60  # steps


def over_rows(program: Program, values: Values, mask: jax.Array, summed: Sequence[bool] = ()) -> list[jax.Array]:
    """Each output of `program`, summed over the real rows of each strip; or only masked, where `summed` says no."""
    per_strip, per_row = program.split(n for n in program.inputs if program.depth(n, values[n]) == 2)
    fused = (len(per_row.steps) < _LONG and mask.size <= rows_per_tile()) or jax.default_backend() != "cpu"

    def repeated(node: Node, x: jax.Array) -> jax.Array:
        return _repeat(x, jnp.ones(len(mask), x.dtype)) if x.ndim == program.depth(node, x) == 1 and is_float(x) else x

    if fused:
        outputs = program.over_lanes(values)
    else:
        outputs = per_row.over_lanes(values | {n: repeated(n, x) for n, x in per_strip.stage(values).items()})

    def total(node: Node, x: jax.Array, wanted: bool) -> jax.Array:
        x = jnp.where(mask.reshape(mask.shape + (1,) * program.types[node].ndim), x, 0)
        return x if not wanted else x.sum(0) if fused else jnp.tensordot(jnp.ones(len(mask), x.dtype), x, 1)

    return list(map(total, program.outputs, outputs, summed or [True] * len(outputs)))


@jax.custom_jvp
def _repeat(x: jax.Array, ones: jax.Array) -> jax.Array:
    """A copy for each row. The tangent is a product, so that in reverse mode the cotangents' sum is one too."""
    return jnp.broadcast_to(x, ones.shape + x.shape)


_repeat.defjvp(lambda primals, tangents: (_repeat(*primals), jnp.tensordot(primals[1], tangents[0], 0)))
