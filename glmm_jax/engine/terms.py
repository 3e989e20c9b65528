"""One of the user's log densities, cut into stages by what each step depends on.

Only the last stage runs inside the loops over Newton steps and integration points. So a linear predictor, a Cholesky
factor or a log factorial costs nothing there, however the function was written.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from glmm_jax.engine.derivatives import is_float
from glmm_jax.engine.program import Node, Program, Traced, Values
from glmm_jax.engine.tracing import trace


@dataclass(frozen=True)
class Term:
    shared: Program  # parameters and captured arrays alone: once for all subjects
    fixed: Program  # data without parameters: once for a whole fit
    hoisted: Program  # data and parameters: once for each evaluation
    inner: Program  # whatever depends on the effects
    constant: Program  # the part of `shared` that `fixed` needs
    varying: tuple[Node, ...]  # the outputs of `shared` that have derivatives
    data: tuple[Node, ...]
    effects: tuple[Node, ...]

    def size(self, nodes: Any) -> int:
        return sum(self.inner.types[node].size for node in nodes)


def stage(
    function: Callable[..., Any], params: list[jax.Array], effects: Any, data: Any, unroll_data: bool
) -> tuple[Term, Values]:
    """Stage `function(params, effects, data)`, and return the inputs of its `shared` stage beside it."""
    traced = trace(function, params, effects, data, unroll=(1, 2) if unroll_data else (1,))
    n_params, n_effects = len(params), len(jax.tree.leaves(effects))
    parameter_nodes = traced.arguments[:n_params]
    effect_nodes = traced.arguments[n_params : n_params + n_effects]
    # A captured tracer may be differentiated by the caller, so it counts as a parameter.
    moving = *parameter_nodes, *(n for n, value in traced.captured.items() if isinstance(value, jax.core.Tracer))
    term = _cut(traced.program, moving, effect_nodes, traced.arguments[n_params + n_effects :])
    inputs = {**traced.captured, **dict(zip(parameter_nodes, params, strict=True))}
    return term, {node: inputs[node] for node in term.shared.inputs}


@lru_cache(maxsize=128)
def _cut(program: Program, moving: tuple[Node, ...], effects: tuple[Node, ...], data: tuple[Node, ...]) -> Term:
    outside, inner = program.split(effects)
    shared, per_row = outside.split(data)
    from_parameters = program.descendants(moving)
    fixed, hoisted = per_row.split(from_parameters)
    constant = Program(shared.steps, tuple(node for node in fixed.inputs if node not in data), shared.types).pruned()
    varying = tuple(node for node in shared.outputs if node in from_parameters and is_float(shared.types[node]))
    return Term(shared, fixed, hoisted, inner, constant, varying, data, effects)


@lru_cache(maxsize=64)
def expansion(inner: Program, effects: tuple[Node, ...]) -> tuple[Traced, tuple[Node, ...]]:
    """A program for h, its gradient and the lower triangle of -∇²h in scalar or vector effects; and its inputs."""
    others = tuple(node for node in inner.inputs if node not in effects)

    def expand(u: list[jax.Array], values: list[jax.Array]) -> list[jax.Array]:
        def height(u: Any) -> jax.Array:
            return inner(dict(zip((*effects, *others), (*u, *values), strict=True)))[0]

        pairs = [(i, j) for i in range(len(u)) for j in range(i + 1)]
        if u[0].shape:
            blocks = jax.jacfwd(jax.grad(height))(u)
            return [height(u), *jax.grad(height)(u), *(-blocks[i][j] for i, j in pairs)]
        if inner.primitives & {"while", "scan"}:  # one vectorised copy of a solver, not one for each pair

            def slopes(u: jax.Array) -> tuple[jax.Array, Any]:
                gradient, value = jax.jacfwd(lambda u: (height(u),) * 2, has_aux=True)(u)
                return gradient, (value, gradient)

            hessian, (value, gradient) = jax.jacfwd(slopes, has_aux=True)(jnp.stack(u))
            return [value, *gradient, *(-hessian[pair] for pair in pairs)]
        first = [_partial(height, i) for i in range(len(u))]
        return [height(u), *(slope(u) for slope in first), *(-_partial(first[j], i)(u) for i, j in pairs)]

    examples = [[inner.types[node] for node in nodes] for nodes in (effects, others)]
    return trace(expand, *examples), (*effects, *others)


def _partial(function: Callable[[Any], jax.Array], i: int) -> Callable[[Any], jax.Array]:
    """The derivative in entry i alone, so that the others' zero tangents never enter the arithmetic."""

    def derivative(u: Any) -> jax.Array:
        return jax.jvp(lambda x: function([*u[:i], x, *u[i + 1 :]]), (u[i],), (u[i].dtype.type(1),))[1]

    return derivative
