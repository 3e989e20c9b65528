"""The distribution of each level's effects given the data, when there are several grouping factors."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from glmm_jax.engine import sobol
from glmm_jax.engine.binding import Problem
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.joint import JointIntegrand
from glmm_jax.engine.kernel import Peak, blank_unless
from glmm_jax.engine.nested_rules import Tilt, reduce_nested
from glmm_jax.engine.points import Draws, Points
from glmm_jax.engine.program import Traced
from glmm_jax.engine.status import Status, has_value
from glmm_jax.engine.sweep import sweep
from glmm_jax.engine.tiling import Tile

type ByFactor = dict[str, Any]


def _blank(integrand: JointIntegrand, tile: Tile, status: jax.Array, results: ByFactor) -> ByFactor:
    usable = integrand.algebra_on(tile).to_levels(has_value(status))
    return {name: blank_unless(usable[name], result) for name, result in results.items()}


@jax.jit
def normal_approximation(problem: Problem, data: GroupedData, start: Any) -> tuple[ByFactor, ByFactor, jax.Array]:
    """Each level's mode and block of H⁻¹, in unconstrained coordinates, and each component's status."""

    def finish(integrand: Any, tile: Tile, peak: Peak) -> Any:
        values, centre, _ = peak.frame
        algebra = integrand.algebra_on(integrand.at_mode(tile, values, centre))
        found = algebra.to_modes(centre), algebra.covariances(integrand.expand(tile, values, centre)[2])
        return *(_blank(integrand, tile, peak.status, part) for part in found), peak.status

    return sweep(problem, data, start, finish)


@jax.jit
def under_normal(f: Traced, modes: jax.Array, covariances: jax.Array, points: Points) -> Any:
    """E f(u, mode) for each level's normal distribution, by a rule's points."""
    roots = lax.map(jnp.linalg.cholesky, covariances)
    tile = Tile(jnp.zeros(1, jnp.int32), None, jnp.zeros(1, jnp.uint32), None, None)

    @jax.checkpoint
    def term(k: jax.Array) -> Any:
        z, log_weight = points.point(k, tile)
        weight = jnp.exp(log_weight - (z**2).sum() / 2).reshape(())
        return weight, jax.tree.map(lambda x: weight * x, jax.vmap(f)(modes + roots @ z[:, 0], modes))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
    total, sums = lax.fori_loop(
        0, points.static_count, lambda k, sums: jax.tree.map(jnp.add, sums, term(jnp.int32(k))), zeros
    )
    return jax.tree.map(lambda x: x / total, sums)


@jax.jit
def under_rule(
    problem: Problem, data: GroupedData, start: Any, points: Points, functions: dict[str, Traced]
) -> tuple[ByFactor, jax.Array]:
    """E f(u, mode) for each nested level, as the slope of log L in t when t · f is added to h; and the statuses."""
    examples = {name: ravel_pytree(f(*[problem.default_start[name]] * 2)) for name, f in functions.items()}

    def finish(integrand: Any, tile: Tile, peak: Peak) -> Any:
        names, nodes = integrand.order.names, dict(zip(integrand.order.names, tile.graph.nodes, strict=True))

        def log_total(tilts: ByFactor) -> tuple[jax.Array, jax.Array]:
            tilted = [Tilt(functions[name], tilts[name]) if name in tilts else None for name in names]
            value, sums = reduce_nested(integrand, False, tile, points, peak.frame, tilted)
            return value.sum(), jnp.where(peak.status == Status.OK, sums.status, peak.status)

        zeros = {name: jnp.zeros((len(x), len(nodes[name].slot)), x.dtype) for name, (x, _) in examples.items()}
        slopes, status = jax.grad(log_total, has_aux=True)(zeros)
        averages = {name: jax.vmap(examples[name][1])(x.T) for name, x in slopes.items()}
        return _blank(integrand, tile, status, averages), status

    return sweep(problem, data, start, finish)


@partial(jax.jit, static_argnames="n")
def normal_draws(problem: Problem, data: GroupedData, modes: Any, points: dict[str, Draws], n: int) -> ByFactor:
    """`(levels, n, q)` joint draws m + R⁻ᵀ z."""

    def finish(integrand: Any, tile: Tile, peak: Peak) -> ByFactor:
        algebra, order = integrand.algebra_on(tile), integrand.order

        def standard(k: jax.Array) -> Any:
            parts = []
            for position, (name, nodes) in enumerate(zip(order.names, tile.graph.nodes, strict=True)):
                seeds = sobol.descend(nodes.seeds, jnp.uint32(position), nodes.seeds)  # factors may share labels
                parts.append(points[name].point(k, tile._replace(seeds=seeds))[0])
            return algebra.from_factors(parts)

        colour = algebra.colouring(peak.frame.root)

        def draw(k: jax.Array) -> ByFactor:
            return algebra.to_modes(tuple(map(jnp.add, peak.frame.centre, colour(standard(k)), strict=True)))

        draws = lax.map(draw, jnp.arange(n, dtype=jnp.int32))
        return _blank(integrand, tile, peak.status, {name: x.swapaxes(0, 1) for name, x in draws.items()})

    return sweep(problem, data, modes, finish)
