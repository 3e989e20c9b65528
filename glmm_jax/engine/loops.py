"""Keep custom derivative rules alive inside loops.

When JAX 0.10 meets a `scan` in reverse mode, it rewrites the body to move invariant work out. That discards the body's
custom rules, which makes second derivatives wrong, and stores inner loops' invariants for every step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine.derivatives import perturbed

type Function = Callable[[Any], Any]


def sealed(body: Function, *captured: Any) -> Function:
    """The body of a loop that is differentiated, inside a branch that is always taken.

    A branch is left whole if its condition varies with the loop. This one seems to vary with the argument, and with
    `captured`, which a caller's own loop may change.
    """
    body = jax.jit(body, inline=True)  # traced once, for its shapes and its code

    def run(argument: Any) -> Any:
        true, _ = lax.optimization_barrier((True, lax.stop_gradient((argument, captured))))
        shapes = jax.eval_shape(body, argument)
        return lax.cond(true, body, lambda _: jax.tree.map(jnp.zeros_like, shapes), argument)

    return run


def opaque(function: Function) -> Function:
    """`function` as one operation, which hides its loops until it is differentiated. It must capture no tracer."""

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> Any:
        moving, dots, rebuild = perturbed(primals[0], tangents[0])
        return jax.jvp(lambda moving: function(rebuild(moving)), (moving,), (dots,))

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
