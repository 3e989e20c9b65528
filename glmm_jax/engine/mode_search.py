"""A safeguarded Newton search for the mode of every lane at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine.curvature import Algebra, Ascent, Vector
from glmm_jax.engine.derivatives import lanewise, select
from glmm_jax.engine.status import Status

MAX_STEPS = 300
_RUNNING = -1

Expansion = Callable[[Vector], tuple[jax.Array, Vector, Any]]


class Search(NamedTuple):
    mode: Vector
    log_det: jax.Array  # one step before `mode`
    status: jax.Array


class _State(NamedTuple):
    point: Vector
    height: jax.Array  # -inf until a point has been accepted
    ascent: Ascent
    length: jax.Array  # the multiple of the ascent to try next
    status: jax.Array
    steps: jax.Array


def find_mode(
    expand: Expansion, algebra: Algebra, start: Vector, fallback: Vector, live: jax.Array, max_steps: Any = MAX_STEPS
) -> Search:
    """Maximise h from `start`, or from `fallback` where h is not finite there.

    Every pass evaluates h and its derivatives at one trial point per lane, and either moves there or shortens the
    step. A finished lane stays as it is, so no result depends on the other lanes.
    """
    dtype = start[0].dtype
    # Converged when the squared Newton decrement is this small; the last full step then leaves an error of that size.
    tolerance = float(jnp.finfo(dtype).eps) ** 0.75

    def advance(point: Vector, length: jax.Array, step: Vector) -> Vector:
        return tuple(x + lanewise(length, x) * dx for x, dx in zip(point, step, strict=True))

    def try_step(state: _State) -> _State:
        old = state.ascent
        trial = advance(state.point, state.length, old.step)
        height, gradient, curvature = expand(trial)
        new = algebra.ascent(gradient, curvature)
        running, started = state.status == _RUNNING, state.height > -jnp.inf
        finite = jnp.isfinite(height) & jnp.isfinite(new.slope) & jnp.isfinite(new.log_det)
        gain, predicted = height - state.height, state.length * old.slope
        # Near the mode rounding hides the gain in h, but not the collapse of the decrement.
        collapsed = new.definite & (old.slope < 1) & (16 * new.slope < old.slope) & (gain > -1)
        accept = running & finite & ((gain > 1e-4 * predicted) | collapsed)

        # Without a true mode (h = -b⁴, or -exp(b)) the decrement vanishes too, but log|H| never settles.
        settled = ~started | ((new.log_det - old.log_det) ** 2 * new.slope <= tolerance * old.slope)
        converged = accept & new.definite & (new.slope < tolerance) & settled
        at_noise = old.definite & (old.slope < tolerance**0.5)
        stalled = ~accept & started & (at_noise | (state.length * algebra.dot(old.step, old.step) ** 0.5 < 1e-14))
        unusable = ~accept & ~started & (state.steps > 0)
        verdicts = [
            (~running, state.status),
            (converged | (stalled & at_noise), Status.OK),
            ((height == jnp.inf) & (started | unusable), Status.INFINITE_DENSITY),
            (stalled & ~old.definite, Status.NOT_POSITIVE_DEFINITE),
            (stalled, Status.NOT_CONVERGED),
            (unusable & (height == -jnp.inf), Status.ZERO_AT_START),
            (unusable, Status.NAN_DENSITY),
        ]
        status = jnp.full_like(state.status, _RUNNING)
        for condition, code in reversed(verdicts):
            status = jnp.where(condition, jnp.asarray(code, status.dtype), status)

        # Down an exponential wall Newton gains one unit a step: lengthen while the slope stays steep.
        steep = started & (new.slope > 100) & (4 * algebra.dot(gradient, old.step) > old.slope)
        reach = 100 * jnp.sqrt((1 + algebra.dot(trial, trial)) / algebra.dot(new.step, new.step))
        longer = jnp.minimum(jnp.where(steep, jnp.maximum(2 * state.length, 1), 1), reach)
        parabola = jnp.clip(0.5 * predicted / (predicted - gain), 0.1, 0.5)
        shorter = state.length * jnp.where(finite & (parabola > 0), parabola, 0.1)
        return _State(
            select(accept, trial, select(started, state.point, fallback)),
            jnp.where(accept, height, state.height),
            select(accept, new, old),
            jnp.where(accept, longer, shorter),
            status,
            state.steps + 1,
        )

    zeros = jnp.zeros(live.shape, dtype)
    state = _State(
        start,
        zeros - jnp.inf,
        Ascent(jax.tree.map(jnp.zeros_like, start), zeros, zeros, jnp.zeros_like(live)),
        zeros,
        jnp.where(live, _RUNNING, int(Status.NOT_CONVERGED)).astype(jnp.int32),
        jnp.int32(0),
    )
    state = lax.while_loop(lambda s: (s.status == _RUNNING).any() & (s.steps < max_steps), try_step, state)
    status = jnp.where(state.status == _RUNNING, int(Status.NOT_CONVERGED), state.status)
    return Search(advance(state.point, zeros + 1, state.ascent.step), state.ascent.log_det, status)
