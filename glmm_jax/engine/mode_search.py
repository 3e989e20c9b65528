"""A safeguarded Newton search for the mode of every lane at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glmm_jax.engine.curvature import Algebra, Ascent, Vector
from glmm_jax.engine.derivatives import select
from glmm_jax.engine.status import Status
from glmm_jax.engine.tiling import Tile, materialise

type Expansion = Callable[[Vector], tuple[jax.Array, Vector, Any]]


class Effort(NamedTuple):
    """How hard to search. A start whose squared Newton decrement is under `near` needs just its one full step."""

    max_steps: Any = 300
    near: Any = 0.0

    def numbers(self, dtype: Any) -> Effort:
        """As an argument of compiled code."""
        return Effort(np.int32(self.max_steps), dtype.type(self.near))


# For differences of the gradient, which that step leaves with an error of second order.
NEARBY = Effort(near=1e-6)


class Search(NamedTuple):
    mode: Vector
    volume: jax.Array  # as in `Ascent`, one step before `mode`
    status: jax.Array


class _State(NamedTuple):
    point: Vector
    height: jax.Array  # until a point is accepted, what was wrong with the start: -inf, +inf or NaN
    ascent: Ascent
    length: jax.Array  # the multiple of the ascent to try next; 0 once finished
    steps: jax.Array


def find_mode(
    expand: Expansion, algebra: Algebra, tile: Tile, start: Vector, fallback: Vector, effort: Effort = Effort()
) -> Search:
    """Maximise h from `start`, or from `fallback` where h is not finite there.

    Every pass evaluates h and its derivatives at one trial point per lane, and either moves there or shortens the
    step. A finished lane stays as it is, so no result depends on the other lanes.
    """
    dtype = start[0].dtype
    # Converged when the squared Newton decrement is this small; the last full step then leaves an error of that size.
    tolerance = float(jnp.finfo(dtype).eps) ** 0.75

    def advance(point: Vector, length: jax.Array, step: Vector) -> Vector:
        return tuple(x + t * dx for x, t, dx in zip(point, algebra.to_entries(length, point), step, strict=True))

    def choose(condition: jax.Array, if_true: Vector, if_false: Vector) -> Vector:
        return tuple(map(jnp.where, algebra.to_entries(condition, if_true), if_true, if_false, strict=True))

    def at_noise(ascent: Ascent) -> jax.Array:
        return (ascent.volume > 0) & (ascent.slope < tolerance**0.5)

    def try_step(state: _State) -> _State:
        old = state.ascent
        trial = advance(state.point, state.length, old.step)
        height, gradient, curvature = expand(trial)
        new = materialise(tile, algebra.ascent(gradient, curvature))
        running, started = state.length > 0, jnp.isfinite(state.height)
        gain, predicted = height - state.height, state.length * old.slope
        # Near the mode rounding hides the gain in h, but not the collapse of the decrement.
        hidden = jnp.maximum(tolerance * jnp.abs(height), 1)
        collapsed = (new.volume > 0) & (old.slope < hidden) & (16 * new.slope < old.slope) & (gain > -hidden)
        accept = running & jnp.isfinite(height + new.slope) & (~started | (gain > 1e-4 * predicted) | collapsed)
        accept = materialise(tile, accept.astype(dtype)) > 0

        # Without a true mode (h = -b⁴, or -exp(b)) the decrement vanishes too, but the curvature never settles.
        settled = ~started | ((new.volume - old.volume) ** 2 * new.slope <= tolerance * old.slope * new.volume**2)
        converged = (new.volume > 0) & (new.slope < jnp.maximum(tolerance, effort.near * ~started)) & settled
        # Down an exponential wall Newton gains one unit a step: lengthen while the slope stays steep.
        steep = started & (new.slope > 100) & (4 * algebra.dot(gradient, old.step) > old.slope)
        reach = 100 * jnp.sqrt((1 + algebra.dot(trial, trial)) / algebra.dot(new.step, new.step))
        longer = jnp.minimum(jnp.where(steep, jnp.maximum(2 * state.length, 1), 1), reach)

        negligible = state.length**2 * algebra.dot(old.step, old.step) < 1e-28 * algebra.dot(trial, trial) + 1e-36
        stalled = jnp.where(started, at_noise(old) | negligible, state.steps > 0) | ~running
        parabola = 0.5 * predicted / (predicted - gain)
        shorter = state.length * jnp.where(parabola > 0.1, jnp.minimum(parabola, 0.5), 0.1)
        return _State(
            choose(accept, trial, choose(started, state.point, fallback)),
            jnp.where(accept, height, jnp.where(started, state.height, jnp.where(jnp.isinf(height), height, jnp.nan))),
            Ascent(choose(accept, new.step, old.step), *select(accept, new[1:], old[1:])),
            jnp.where(accept, jnp.where(converged, 0, longer), jnp.where(stalled, 0, shorter)),
            state.steps + 1,
        )

    zeros = jnp.zeros(tile.live.shape, dtype)
    still = Ascent(jax.tree.map(jnp.zeros_like, start), zeros, zeros)
    state = _State(start, zeros - jnp.inf, still, tile.live.astype(dtype), jnp.int32(0))
    state = lax.while_loop(lambda s: (s.length.max() > 0) & (s.steps < effort.max_steps), try_step, state)
    finished, definite = state.length == 0, state.ascent.volume > 0
    status = jnp.where(finished & ~definite, int(Status.NOT_POSITIVE_DEFINITE), int(Status.NOT_CONVERGED))
    status = jnp.where(state.height == -jnp.inf, int(Status.ZERO_AT_START), status)
    status = jnp.where(state.height == jnp.inf, int(Status.INFINITE_DENSITY), status)
    status = jnp.where(jnp.isnan(state.height), int(Status.NAN_DENSITY), status)
    status = jnp.where(finished & at_noise(state.ascent), int(Status.OK), status).astype(jnp.int32)
    return Search(advance(state.point, zeros + 1, state.ascent.step), state.ascent.volume, status)
