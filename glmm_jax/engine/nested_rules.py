"""Quadrature and sampling for nested factors, level by level.

Given its ancestors' effects, a node's children are independent, so its integral is

    I(node) = ∫ p(u) Π I(child | u) du,

down to the rows. Each one goes through the ordinary reduction, with points placed by the normal approximation to the
node's effects given its ancestors'. With one point at every level, that is Laplace's approximation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from glmm_jax.engine import sobol
from glmm_jax.engine.elimination import Columns, substitute_back
from glmm_jax.engine.graph import gather, scatter
from glmm_jax.engine.integrand import Parts, guarded, map_term_lanes
from glmm_jax.engine.joint import JointIntegrand, with_effects
from glmm_jax.engine.points import Points
from glmm_jax.engine.program import Traced, Values
from glmm_jax.engine.reduction import Frame, Sums, reduce_points
from glmm_jax.engine.row_sums import over_rows
from glmm_jax.engine.terms import Term
from glmm_jax.engine.tiling import Tile, materialise


class Tilt(NamedTuple):
    """Adds t · f(u, mode) to a factor's log density."""

    f: Traced
    t: jax.Array  # (entries of f, nodes)


class _Factor(NamedTuple):
    values: Values
    mode: jax.Array
    columns: Columns
    prior_at_mode: jax.Array
    tilt: Tilt | None


class _Subtree(NamedTuple):
    """What the integrals of one factor's nodes depend on."""

    factors: tuple[_Factor, ...]  # from the finest up to this one
    likelihood: Values
    modes_above: jax.Array  # the ancestors', for each node
    steps_above: jax.Array  # and how far their points lie from those
    shift: jax.Array | None = None  # of this factor's points, in z


def _prior(term: Term, values: Values, u: jax.Array, real: jax.Array) -> jax.Array:
    (density,) = term.inner.over_lanes(with_effects(term, values, guarded(u, real)))
    return jnp.where(real, density, 0)


@dataclass(frozen=True)
class _Level:
    """The integrand of the nodes of factor `k`, as the reduction sees it."""

    terms: Parts
    k: int

    def at_point(self, tile: Tile, frame: Frame, points: Points, number: jax.Array, z: jax.Array) -> tuple[Any, ...]:
        (*below, own), likelihood, modes, steps, shift = frame.values
        z = z if shift is None else z + shift
        graph, n_nodes = tile.graph, len(own.prior_at_mode)
        steps = substitute_back(own.columns, jnp.broadcast_to(z, own.mode.shape), steps)
        modes = jnp.concatenate([own.mode, modes])
        u = materialise(tile, modes + steps)
        prior = _prior(self.terms[self.k], own.values, u[: len(z)], graph.nodes[self.k].level >= 0)
        if own.tilt is not None:
            features = jax.vmap(lambda *at: ravel_pytree(own.tilt.f(*at))[0], 1, 1)(u[: len(z)], own.mode)
            prior += (own.tilt.t * features).sum(0)
        if not below:
            term = self.terms.likelihood
            (per_strip,) = over_rows(term.inner, with_effects(term, likelihood, gather(u, graph.leaf)), tile.mask)
            return prior, scatter(per_strip, graph.leaf, n_nodes), 0
        children = graph.nodes[self.k - 1]
        # New draws under each of the parent's keep the product of the children's estimates unbiased.
        seeds = sobol.descend(gather(tile.seeds, children.link), number, children.seeds)
        subtree = _Subtree(tuple(below), likelihood, gather(modes, children.link), gather(steps, children.link))
        assert points.inner is not None
        log_total, sums = _reduce(self.terms, False, tile._replace(seeds=seeds), points.inner, subtree)
        real = children.level >= 0
        severity = jnp.zeros(n_nodes, jnp.int32).at[children.link].max(jnp.where(real, sums.severity, 0))
        return prior, scatter(jnp.where(real, log_total, 0), children.link, n_nodes), severity

    def map_lanes(self, function: Callable[..., jax.Array], tile: Tile, per_node: Any, values: _Subtree) -> _Subtree:
        modes, steps = function(values.modes_above, per_node), function(values.steps_above, per_node)
        factors = []
        for k in reversed(range(self.k + 1)):
            own = values.factors[k]
            tilt = own.tilt and Tilt(own.tilt.f, function(own.tilt.t, per_node))
            geometry = own.mode, own.columns, own.prior_at_mode
            mode, columns, prior = jax.tree.map(lambda x, per_node=per_node: function(x, per_node), geometry)
            inputs = map_term_lanes(self.terms[k], function, per_node, own.values)
            factors.append(_Factor(inputs, mode, columns, prior, tilt))
            per_node = gather(per_node, tile.graph.nodes[k - 1].link if k else tile.graph.leaf)
        likelihood = map_term_lanes(self.terms.likelihood, function, per_node, values.likelihood)
        return _Subtree(tuple(factors[::-1]), likelihood, modes, steps, values.shift)


def _reduce(terms: Parts, with_tail: bool, tile: Tile, points: Points, subtree: _Subtree) -> tuple[jax.Array, Sums]:
    level, prior = _Level(terms, len(subtree.factors) - 1), subtree.factors[-1].prior_at_mode
    if tile.graph.nodes[level.k].crowded is not None:
        subtree = subtree._replace(shift=_recentre(level, tile, points, lax.stop_gradient(subtree)))
    return reduce_points(level, with_tail, tile, points, prior, Frame(subtree, (), None))


class _Secant(NamedTuple):
    steps: Any
    z: jax.Array
    step: jax.Array  # the latest
    slope: jax.Array  # where that step began
    moving: jax.Array


def _recentre(level: _Level, tile: Tile, points: Points, subtree: _Subtree) -> jax.Array:
    """The z at which each crowded node's integrand peaks, by secant steps; 0 for the others and for a single point.

    Each child pulls that peak a little way from the joint mode, so n of them move it by about √n / 6 in small binary
    groups. Such an integrand is all but normal, so its integral hardly depends on the centre, which is held fixed.
    """

    def height(z: jax.Array) -> jax.Array:
        prior, likelihood, _ = level.at_point(tile, Frame(subtree, (), None), points, jnp.int32(-1), z)
        return (prior + likelihood).sum()

    def advance(last: _Secant) -> _Secant:
        slope = jax.grad(height)(last.z)
        curvature = ((last.slope - slope) * last.step).sum(0) / (last.step**2).sum(0)
        step = slope / jnp.where(last.steps == 0, 1, jnp.clip(curvature, 0.25, 4))
        step = jnp.where(last.moving & jnp.isfinite(step).all(0), step, 0)
        return _Secant(last.steps + 1, last.z + step, step, slope, (step**2).sum(0) > 1e-4)

    zeros = jnp.zeros_like(subtree.factors[-1].mode)
    start = _Secant(0, zeros, zeros, zeros, tile.graph.nodes[level.k].crowded & (points.count > 1))
    return lax.while_loop(lambda state: state.moving.any() & (state.steps < 20), advance, start).z


def reduce_nested(
    integrand: JointIntegrand,
    with_tail: bool,
    tile: Tile,
    points: Points,
    frame: Frame,
    tilts: Sequence[Tilt | None] = (),
) -> tuple[jax.Array, Sums]:
    """`reduce_points` for each slot, which is one node of the coarsest factor."""
    parts = zip(integrand.terms, tile.graph.nodes, frame.values, frame.centre, frame.root.columns, strict=False)
    tilts = tilts or [None] * integrand.order.depth
    factors = tuple(
        _Factor(values, mode, columns, lax.stop_gradient(_prior(term, values, mode, nodes.level >= 0)), tilt)
        for (term, nodes, values, mode, columns), tilt in zip(parts, tilts, strict=True)
    )
    nothing = jnp.zeros((0, len(tile.live)), frame.centre[0].dtype)
    whole = _Subtree(factors, frame.values.likelihood, nothing, nothing)
    return _reduce(integrand.terms, with_tail, tile, points, whole)
