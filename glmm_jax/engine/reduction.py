"""log Σ_k exp(h(m + A z_k) + a_k): the one reduction behind every rule.

Points are visited a few at a time under a running maximum, so memory does not grow with their number. The derivative
Σ_k w_k dh_k is gathered in the same pass, as one partial derivative per lane and input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.derivatives import lanewise, moving_positions, picked, replacing, zero_tangent
from glmm_jax.engine.integrand import Parts
from glmm_jax.engine.lapack import FACTORISATIONS
from glmm_jax.engine.log_weights import safe_shift
from glmm_jax.engine.points import REPLICATES, Draws, Grid, Points
from glmm_jax.engine.status import Status
from glmm_jax.engine.tiling import Tile, materialise, rows_per_tile

SAVED = "glmm_jax_saved"  # marks what a checkpoint keeps rather than recomputes
_TAIL_BINS = 1024
_SEVERITY = (Status.OK, Status.DOMAIN_EDGE, Status.INFINITE_DENSITY, Status.NAN_DENSITY)


class Frame(NamedTuple):
    """What h(m + A z) depends on."""

    values: Any
    centre: Vector
    root: Any


class Reducible(Protocol):
    """An `Integrand`, or one level of nested factors."""

    @property
    def terms(self) -> Parts: ...

    def at_point(
        self, tile: Tile, frame: Frame, points: Points, number: jax.Array, z: jax.Array
    ) -> tuple[Any, ...]: ...

    def map_lanes(self, function: Callable[..., jax.Array], tile: Tile, per_lane: Any, values: Any, /) -> Any: ...


class Sums(NamedTuple):
    """Running sums of the weights exp(h + a - largest)."""

    largest: jax.Array
    total: jax.Array
    severity: jax.Array
    squares: jax.Array | None  # this and the rest only under sampling
    replicates: jax.Array | None
    tail: jax.Array | None  # the largest log weight in each of 1,024 runs of consecutive points

    @property
    def status(self) -> jax.Array:
        return jnp.array(_SEVERITY, jnp.int32)[self.severity]


def chunk_size(integrand: Reducible, tile: Tile, points: Points) -> int:
    """A power of two that brings a small tile up to the usual amount of work."""
    if points.inner is not None or any(term.inner.primitives & FACTORISATIONS for term in integrand.terms):
        return 1  # points would multiply the inner level's, or LAPACK's batch
    wanted = min(max(rows_per_tile() // tile.mask.size, 1), points.static_count or 16, 256)
    if wanted < 8 and isinstance(points, Grid) and on_cpu():
        return 1  # the sums over a chunk cost more than so few points save
    return 1 << (wanted.bit_length() - 1)


def fold(integrand: Reducible, tile: Tile, points: Points, visit: Callable[[Any, jax.Array], Any], state: Any) -> Any:
    """Apply `visit(state, numbers)` to every chunk of point numbers. The last chunk may run past the count."""
    size = chunk_size(integrand, tile, points)
    count = points.static_count or points.count.astype(jnp.int32)

    def step(chunk: jax.Array, state: Any) -> Any:
        return visit(state, chunk.astype(jnp.int32) * size + jnp.arange(size, dtype=jnp.int32))

    return lax.fori_loop(0, (count + size - 1) // size, step, state)


def _with_largest(tail: jax.Array, points: Points, first: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Note a chunk's weights. A run of Sobol points is spread evenly, so the largest weights seldom share one."""
    assert points.static_count is not None
    run = 1 << ((points.static_count - 1) // _TAIL_BINS).bit_length()
    largest = log_weights.reshape(-1, min(run, len(log_weights)), log_weights.shape[1]).max(1)
    largest = jnp.maximum(lax.dynamic_slice_in_dim(tail, first // run, len(largest)), largest)
    return lax.dynamic_update_slice_in_dim(tail, largest, first // run, 0)


def _per_lane(
    integrand: Reducible,
    tile: Tile,
    frame: Frame,
    positions: list[int],
    function: Callable[..., jax.Array],
    per_subject: jax.Array,
    leaves: list[jax.Array],
) -> list[jax.Array]:
    """`function(leaf, per_subject)` for `leaves` shaped like the frame's at `positions`, matching lanes to subjects."""
    values, *geometry = replacing(frame, positions)(leaves)
    geometry = jax.tree.map(lambda x: function(x, lanewise(per_subject, x)), geometry)
    return picked(Frame(integrand.map_lanes(function, tile, per_subject, values), *geometry), positions)


def _accumulate(
    integrand: Reducible,
    with_tail: bool,
    positions: list[int],
    tile: Tile,
    points: Points,
    prior_at_mode: jax.Array,
    frame: Frame,
) -> tuple[Sums, list[jax.Array]]:
    """The sums, and Σ_k w_k ∂h_k in the frame's leaves at `positions`."""
    moving, rebuild = picked(frame, positions), replacing(frame, positions)

    def per_lane(function: Callable[..., jax.Array], per_subject: jax.Array, leaves: Any) -> list[jax.Array]:
        return _per_lane(integrand, tile, frame, positions, function, per_subject, leaves) if positions else []

    def evaluate(k: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        z, log_weight = points.point(k, tile)

        def height(moving: list[jax.Array]) -> tuple[jax.Array, Any]:
            prior, likelihood, inner = integrand.at_point(tile, rebuild(moving), points, k, z)
            return prior + likelihood, (prior, inner)

        h, pull, (prior, inner) = jax.vjp(height, moving, has_aux=True)
        log_weight = materialise(tile, log_weight + h)
        # Far out, overflow gives -inf or NaN where the true weight is nil. That is no fault of the model.
        remote = (jnp.isfinite(prior) & (prior < prior_at_mode - 30)) | (
            (z**2).sum(0) > (jnp.inf if points.absolute else 1e4)
        )
        usable = jnp.isfinite(log_weight) & (k < points.count)
        severity = jnp.where(log_weight < 0, 1, jnp.where(log_weight > 0, 2, 3)).astype(jnp.int32)
        severity = jnp.where(remote | (k >= points.count), 0, jnp.maximum(jnp.where(usable, 0, severity), inner))
        return jnp.where(usable, log_weight, -jnp.inf), severity, pull(jnp.ones_like(h))[0]

    def visit(state: tuple[Sums, list[jax.Array]], k: jax.Array) -> tuple[Sums, list[jax.Array]]:
        sums, partials = state
        if len(k) == 1:  # one of the two exponentials is then exp(0)
            log_weights, severity, slopes = jax.tree.map(lambda x: x[None], evaluate(k[0]))
            rises = log_weights[0] > sums.largest
            largest = jnp.where(rises, log_weights[0], sums.largest)
            ratio = jnp.exp(jnp.where(rises, sums.largest, log_weights[0]) - jnp.where(largest > -jnp.inf, largest, 0))
            weights, decay = jnp.where(rises, 1, ratio)[None], jnp.where(rises, ratio, 1)
        else:
            log_weights, severity, slopes = jax.vmap(evaluate)(k)
            largest = lax.stop_gradient(jnp.maximum(sums.largest, log_weights.max(0)))
            weights, decay = (jnp.exp(x - safe_shift(largest)) for x in (log_weights, sums.largest))
        weighted = jax.vmap(partial(per_lane, lambda slope, w: w * jnp.where(w > 0, slope, 0)))(weights, slopes)
        partials = [
            old + new.sum(0) for old, new in zip(per_lane(jnp.multiply, decay, partials), weighted, strict=True)
        ]
        sums = sums._replace(
            largest=largest,
            total=decay * sums.total + weights.sum(0),
            severity=jnp.maximum(sums.severity, severity.max(0)),
        )
        if sums.squares is not None and sums.replicates is not None:
            member = (k % REPLICATES == jnp.arange(REPLICATES)[:, None])[..., None]
            sums = sums._replace(
                squares=decay**2 * sums.squares + (weights**2).sum(0),
                replicates=decay * sums.replicates + jnp.where(member, weights, 0).sum(1),
            )
        if sums.tail is not None:
            sums = sums._replace(tail=_with_largest(sums.tail, points, k[0], lax.stop_gradient(log_weights)))
        return sums, partials

    zeros, sampled = jnp.zeros_like(prior_at_mode), isinstance(points, Draws)
    sums = Sums(
        largest=zeros - jnp.inf,
        total=zeros,
        severity=jnp.zeros(zeros.shape, jnp.int32),
        squares=zeros if sampled else None,
        replicates=jnp.zeros((REPLICATES, 1), zeros.dtype) + zeros if sampled else None,
        tail=jnp.full((_TAIL_BINS, *zeros.shape), -jnp.inf, zeros.dtype) if sampled and with_tail else None,
    )
    return fold(integrand, tile, points, visit, (sums, [jnp.zeros_like(x) for x in moving]))


def _log_total(sums: Sums) -> jax.Array:
    return sums.largest + jnp.log(jnp.where(sums.total > 0, sums.total, 1))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def reduce_points(
    integrand: Reducible, with_tail: bool, tile: Tile, points: Points, prior_at_mode: jax.Array, frame: Frame
) -> tuple[jax.Array, Sums]:
    """The log of the weighted sum, differentiable in `frame`, and the sums behind it."""
    sums, _ = _accumulate(integrand, with_tail, [], tile, points, prior_at_mode, frame)
    return _log_total(sums), sums


def _rule(integrand: Reducible, with_tail: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    tile, _, _, frame = primals
    positions = moving_positions(tangents[3])
    per_lane = partial(_per_lane, integrand, tile, frame, positions)
    sums, partials = _accumulate(integrand, with_tail, positions, *primals)
    partials = per_lane(jnp.divide, jnp.where(sums.total > 0, sums.total, 1), partials)
    log_total, sums, partials = jax.tree.map(lambda x: checkpoint_name(x, SAVED), (_log_total(sums), sums, partials))

    # Summing over each subject's lanes is the transpose of spreading a number over them.
    def spread(per_subject: jax.Array) -> list[jax.Array]:
        return per_lane(jnp.multiply, per_subject, partials)

    (change,) = jax.linear_transpose(spread, log_total)(picked(tangents[3], positions))
    return (log_total, sums), (change, jax.tree.map(zero_tangent, sums))


reduce_points.defjvp(_rule, symbolic_zeros=True)
