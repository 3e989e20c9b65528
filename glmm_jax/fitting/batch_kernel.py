"""The compiled code of a fit: the engine's tile kernel and its gradient, over a fixed number of tiles.

Shapes depend on the tile alone, which follows the subjects' sizes and not their number or that of the points. So refits
and further rungs of `Auto` compile nothing.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine import lapack
from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.derivatives import select
from glmm_jax.engine.integrand import Integrand, Parts
from glmm_jax.engine.kernel import find_peak, integrate_peak
from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.points import Points
from glmm_jax.engine.program import Values
from glmm_jax.engine.tiling import Tile

THETA = 0  # the node of θ: the first argument of each traced function
# Wide vectors where the processor has them, and fewer copies of the loops' states.
_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_copy_insertion_use_region_analysis": True}


class Batch(NamedTuple):
    """Tiles along the first axis, of which the first `count` are real."""

    count: Any
    tiles: Tile
    fixed: Parts
    weights: Any


class Outcome(NamedTuple):
    """Tiles, then slots; or for the modes and spreads of several factors, dicts of tiles, then nodes."""

    log_likelihood: Any
    status: Any
    mode: Any
    spread: Any  # the standard deviations of the normal approximation
    standard_error: Any  # under sampling
    derivative: Any  # in θ: each subject's score, or without axes for tiles and slots, the weighted total


@partial(jax.jit, static_argnums=0)
def precompute(integrand: Integrand, inputs: Parts, tiles: Tile, rows: Any, subjects: Any) -> Parts:
    """The values that depend on the data alone."""
    if integrand.whole_subjects or any(map(lapack.largest_side, integrand.terms)):  # a tile is all that they should get
        return lax.map(lambda tile: integrand.fixed(inputs, *tile), (tiles, rows, subjects))
    return jax.vmap(partial(integrand.fixed, inputs))(tiles, rows, subjects)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=_OPTIONS)
def evaluate_batch(
    integrand: Integrand,
    with_scores: bool,
    theta: jax.Array,
    inputs: Parts,
    batch: Batch,
    starts: Any,
    default_start: Any,
    points: Points | None,
    effort: Effort,
) -> Outcome:
    """With scores, `theta` has a row for each tile, so that one call can serve several responses."""

    def share(theta: jax.Array) -> tuple[Parts, Parts]:
        shared = integrand.shared(Parts(*({**values, THETA: theta} for values in inputs)))
        varying = (
            {node: values[node] for node in term.varying} for term, values in zip(integrand.terms, shared, strict=True)
        )
        return Parts(*varying), shared

    if not with_scores:
        common_varying, pull_back, common = jax.vjp(share, theta, has_aux=True)

    def one_tile(index: jax.Array) -> Outcome:
        tile, fixed, weights, start = jax.tree.map(partial(_entry, index), (*batch[1:], starts))
        own = _entry(index, theta) if with_scores else theta
        varying, shared = share(own) if with_scores else (common_varying, common)

        def total(varying: Parts) -> tuple[jax.Array, Outcome]:
            merged = Parts(*({**old, **new} for old, new in zip(shared, varying, strict=True)))
            peak = find_peak(integrand, merged, fixed, tile, start, default_start, effort)
            out = integrate_peak(integrand, tile, peak, points)
            algebra = integrand.algebra_on(tile)
            spread = algebra.to_modes(algebra.spread(peak.frame.root))
            error = out.diagnostics and out.diagnostics.standard_error
            values = jnp.where(weights > 0, out.log_likelihood, 0)
            outcome = Outcome(values, out.status, out.mode, spread, error, None)
            return (values if with_scores else weights * values).sum(), outcome

        copies = integrand.copy_to_lanes(tile, varying) if with_scores else varying
        derivative, outcome = jax.grad(total, has_aux=True)(copies)
        if with_scores:
            slopes = jax.jacfwd(lambda t: share(t)[0])(own)
            derivative = integrand.sum_to_slots(tile, Parts(*map(_chain, derivative, slopes, strict=True)))
        return outcome._replace(derivative=derivative)

    def store(index: jax.Array, outcomes: Outcome) -> Outcome:
        return jax.tree.map(
            lambda stack, x: lax.dynamic_update_index_in_dim(stack, x, index, 0, allow_negative_indices=False),
            outcomes,
            one_tile(index),
        )

    if on_cpu() or len(batch.weights) == 1:
        one_tile = jax.jit(one_tile)  # traced once, for its shapes and for the loop
        shapes = jax.eval_shape(one_tile, jnp.int32(0))
        empty = jax.tree.map(lambda x: jnp.zeros((len(batch.weights), *x.shape), x.dtype), shapes)
        outcomes = lax.fori_loop(jnp.int32(0), batch.count, store, empty)
    else:  # an accelerator has room for them all at once
        indices = jnp.arange(len(batch.weights), dtype=jnp.int32)
        outcomes = jax.vmap(one_tile)(indices)
        outcomes = select(indices < batch.count, outcomes, jax.tree.map(jnp.zeros_like, outcomes))
    if not with_scores:
        return outcomes._replace(derivative=pull_back(jax.tree.map(lambda x: x.sum(0), outcomes.derivative))[0])
    return outcomes


def _entry(index: jax.Array, x: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def _chain(derivatives: Values, slopes: Values) -> jax.Array | None:
    """Each lane's derivative in θ, from those in the shared values and theirs in θ; None if there are none."""
    pairs = (
        (x.reshape(len(x), -1), slopes[node].reshape(-1, slopes[node].shape[-1])) for node, x in derivatives.items()
    )
    terms = [x * slope if len(slope) == 1 else x @ slope for x, slope in pairs]
    return sum(terms[1:], terms[0]) if terms else None
