"""Moments, expectations and draws of each subject's effects, when there is one grouping factor."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glmm_jax.engine.binding import Problem
from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.derivatives import lanewise, select
from glmm_jax.engine.integrand import Integrand
from glmm_jax.engine.kernel import Peak, blank_unless, integrate_peak, rule_frame
from glmm_jax.engine.points import Draws, Points
from glmm_jax.engine.program import Traced
from glmm_jax.engine.reduction import Frame, fold
from glmm_jax.engine.status import has_value
from glmm_jax.engine.sweep import sweep
from glmm_jax.engine.tiling import Tile

_CHAIN_LENGTH = 64


def _average(integrand: Integrand, tile: Tile, peak: Peak, points: Points, f: Any, normal: bool) -> Any:
    """Σ w f(u) / Σ w over the rule's points, where `f` takes `(slots, q)`; and the status."""
    result = integrate_peak(integrand, tile, peak, None if normal else points)
    frame, log_volume = rule_frame(integrand, peak, points)
    log_total = lax.stop_gradient(jnp.where(has_value(result.status), result.log_likelihood - log_volume, jnp.inf))

    def term(k: jax.Array) -> Any:
        z, log_weight = points.point(k, tile)

        def weigh(u: Vector) -> jax.Array:
            h = peak.height - (z**2).sum(0) / 2 if normal else sum(integrand.heights(tile, frame.values, u))
            return jnp.exp(h + log_weight - log_total)

        # A point without weight is moved to the mode, where every derivative is finite.
        u = integrand.place(frame, z)
        trial = lax.stop_gradient(weigh(u))
        usable = (k < points.count) & (trial > 0) & jnp.isfinite(trial)
        u = select(usable, u, peak.frame.centre)
        weight = jnp.where(usable, weigh(u), 0)
        return weight, jax.tree.map(lambda x: lanewise(weight, x) * x, f(integrand.algebra.to_array(u).T))

    @jax.checkpoint
    def chunk(k: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(term)(k))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
    total, sums = fold(integrand, tile, points, lambda sums, k: jax.tree.map(jnp.add, sums, chunk(k)), zeros)
    return jax.tree.map(lambda x: x / lanewise(jnp.where(total > 0, total, 1), x), sums), result.status


@partial(jax.jit, static_argnames=("normal", "exact"))
def moments(problem: Problem, data: GroupedData, start: Any, points: Points, normal: bool, exact: bool) -> Any:
    def flat_effects(u: jax.Array) -> jax.Array:
        return jnp.concatenate([x.reshape(len(u), -1) for x in jax.tree.leaves(jax.vmap(problem.to_effects)(u))], 1)

    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> Any:
        algebra, root = integrand.algebra, peak.frame.root
        mode = algebra.to_array(peak.frame.centre).T
        centre = flat_effects(mode)

        def offsets(u: jax.Array) -> tuple[jax.Array, jax.Array]:
            offset = flat_effects(u) - centre  # about the mode, so that the variance does not cancel
            return offset, offset[:, :, None] * offset[:, None, :]

        def column(unit: jax.Array) -> jax.Array:
            return algebra.to_array(algebra.colour(root, algebra.from_array(unit[:, None])))

        if exact:
            columns = jax.vmap(column)(jnp.eye(algebra.size, dtype=mode.dtype))
            shift, second, status = 0 * centre, jnp.einsum("kit,kjt->tij", columns, columns), peak.status
        else:
            (shift, second), status = _average(integrand, tile, peak, points, offsets, normal)
        both = centre + shift, second - shift[:, :, None] * shift[:, None, :]
        return blank_unless(has_value(status), (*both, mode)), status

    (mean, covariance, modes), status = sweep(problem, data, start, finish)
    leaves, structure = jax.tree.flatten(jax.eval_shape(problem.to_effects, problem.default_start))
    parts = jnp.split(mean, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    mean = jax.tree.unflatten(
        structure, [part.reshape(-1, *leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    )
    return mean, covariance, status, modes


@partial(jax.jit, static_argnames="normal")
def expect(problem: Problem, data: GroupedData, modes: jax.Array, points: Points, f: Traced, normal: bool) -> Any:
    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> Any:
        average, status = _average(integrand, tile, peak, points, jax.vmap(f), normal)
        return blank_unless(has_value(status), average)

    return sweep(problem, data, modes, finish)


@partial(jax.jit, static_argnames=("n", "normal"))
def sample(
    problem: Problem, data: GroupedData, modes: jax.Array, points: Draws, key: jax.Array, n: int, normal: bool
) -> Any:
    length = 1 if normal else _CHAIN_LENGTH

    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> jax.Array:
        frame: Frame = rule_frame(integrand, peak, points)[0]
        keys = jax.vmap(partial(jax.random.fold_in, key))(tile.seeds)

        def chain(number: jax.Array) -> jax.Array:
            def step(state: tuple[Vector, jax.Array], k: jax.Array) -> Any:
                z, log_weight = points.point(k, tile)
                u = integrand.place(frame, z)
                log_weight = 0 * log_weight if normal else log_weight + sum(integrand.heights(tile, frame.values, u))
                slack = jax.vmap(lambda key: jax.random.exponential(jax.random.fold_in(key, k), (), z.dtype))(keys)
                return select(jnp.isfinite(log_weight) & (log_weight > state[1] - slack), (u, log_weight), state), None

            start = peak.frame.centre, jnp.full_like(peak.height, -jnp.inf)
            (u, _), _ = lax.scan(step, start, number * length + jnp.arange(length, dtype=jnp.int32))
            return integrand.algebra.to_array(u)

        return lax.map(chain, jnp.arange(n, dtype=jnp.int32), batch_size=8).transpose(2, 0, 1)

    draws = blank_unless(jnp.isfinite(modes).all(1), sweep(problem, data, modes, finish))
    return jax.vmap(jax.vmap(problem.to_effects), in_axes=1)(draws)
