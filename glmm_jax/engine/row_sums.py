"""Sums over a tile's rows, in the two forms that XLA's CPU compiler runs fastest.

It fuses a plain sum with the arithmetic before it. That suits a short expression on a small tile, but a long one is
then not vectorised, and runs at a fifth of its speed. A product with ones is never fused.
"""

from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.derivatives import is_float
from glmm_jax.engine.program import Node, Program, Step, Values
from glmm_jax.engine.tiling import rows_per_tile

_LONG = 35  # steps
# Each of these is a long expression in itself. The first marks those of `fast_math`.
_SPECIAL = frozenset({
    "bitcast_convert_type", "atan", "atan2", "cos", "digamma", "erf", "erfc", "exp", "expm1", "lgamma", "log", "log1p",
    "logistic", "pow", "sin", "tanh",
})  # fmt: skip


def over_rows(
    program: Program, values: Values, mask: jax.Array, summed: Sequence[bool] = (), apart: bool = False
) -> list[jax.Array]:
    """Each output of `program`, summed over the real rows of each strip; or only masked, where `summed` says no.

    `apart` asks for no fusing, where the sums are about to be stacked.
    """
    per_strip, per_row = _split(program, values)
    if on_cpu() and (apart or len(per_row.steps) >= _LONG or mask.size > rows_per_tile()):
        outputs = per_row.over_lanes(values | _repeated(per_row, per_strip.stage(values), len(mask)))
        unfused = [True] * len(outputs)
    else:
        outputs, unfused = program.over_lanes(values), [on_cpu() and x for x in _own_special_steps(per_row)]

    def total(node: Node, x: jax.Array, wanted: bool, unfused: bool) -> jax.Array:
        x = jnp.where(mask.reshape(mask.shape + (1,) * program.types[node].ndim), x, 0)
        return x if not wanted else jnp.tensordot(jnp.ones(len(mask), x.dtype), x, 1) if unfused else x.sum(0)

    return list(map(total, program.outputs, outputs, summed or [True] * len(outputs), unfused, strict=True))


def stage_by_row(program: Program, values: Values, width: int) -> Values:
    """`program.stage`. In reverse mode each strip's values get sums over rows, which are kept from long expressions.

    Those are the derivatives of special functions, and the cotangents that only one sum reads.
    """
    if not on_cpu():
        return program.stage(values)
    per_strip, per_row = _split(program, values)
    early = per_strip.stage(values)

    def sources(*nodes: Node) -> set[Node]:
        inputs = Program(per_row.steps, nodes, per_row.types).pruned().inputs
        return {node for node in inputs if node in early and per_row.depth(node, early[node]) == 1}

    apart = sources(*(*step.outputs for step in per_row.steps if step.operation.primitives & _SPECIAL))
    apart.update(*(found for node in per_row.outputs if node not in early and len(found := sources(node)) == 1))
    repeated = _repeated(per_row, {node: early[node] for node in apart}, width)
    return per_row.stage(values | early | repeated) | {node: x for node, x in early.items() if node in program.outputs}


def _split(program: Program, values: Values) -> tuple[Program, Program]:
    return program.split(n for n in program.inputs if program.depth(n, values[n]) == 2)


def _own_special_steps(program: Program) -> list[bool]:
    """For each output, whether it needs a special function that no other does. One that is shared is stored."""

    def special(node: Node) -> list[Step]:
        steps = Program(program.steps, (node,), program.types).pruned().steps
        return [step for step in steps if step.operation.primitives & _SPECIAL]

    needs = [special(node) for node in program.outputs]
    users = Counter([*steps for steps in needs])
    return [any(users[step] == 1 for step in steps) for steps in needs]


def _repeated(program: Program, per_strip: Values, width: int) -> Values:
    def repeated(node: Node, x: jax.Array) -> jax.Array:
        return _repeat(x, jnp.ones(width, x.dtype)) if x.ndim == program.depth(node, x) == 1 and is_float(x) else x

    return {node: repeated(node, x) for node, x in per_strip.items()}


@jax.custom_jvp
def _repeat(x: jax.Array, ones: jax.Array) -> jax.Array:
    """A copy for each row. The tangent is a product, so that in reverse mode the cotangents' sum is one too."""
    return jnp.broadcast_to(x, ones.shape + x.shape)


_repeat.defjvp(lambda primals, tangents: (_repeat(*primals), jnp.tensordot(primals[1], tangents[0], 0)))
