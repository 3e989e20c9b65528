"""The normalising series of Tweedie's density: a sum over the number of gamma amounts.

With D(n) = n log(n / λ) - n + λ and Stirling's error S, the log of term n is -(1 + α) D(n) - S(n) - S(n α). A loop adds
the terms that matter, and their derivatives in the same pass. There are about 60 at most, whatever λ is.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from glmm_jax.engine.tracing import trace

from ._log_gamma import stirling_error, stirling_error_of_count
from ._special import LOG_2PI, NEAR_ZERO, exp_remainder, exp_remainder_near_zero

_DEPTH = 32  # terms this far below the largest, in logs, are left out


class _Window(NamedTuple):
    """The terms n = first, first + stride, ... up to last. It has no derivatives."""

    first: Array
    stride: Array
    last: Array
    log_rate: Array
    rate: Array
    least: Array  # of D over the counts


def stride_between_terms(rate: Array, alpha: Array) -> Array:
    """The terms form a bell of variance λ / (1 + α), so a sum over every k-th is exact to about 1e-11."""
    return jnp.maximum(jnp.floor(jnp.sqrt(rate / (1 + alpha)) / 1.8), 1)


def _distance_and_deviance(count: Array, log_rate: Array, rate: Array) -> tuple[Array, Array]:
    """log(n / λ) and D(n), from a point near the peak: a difference of logs would lose digits as λ grows."""
    anchor = jnp.maximum(rate, 1)
    distance = jnp.log1p((count - anchor) / anchor) - jnp.minimum(log_rate, 0)
    near, far = count * exp_remainder_near_zero(-distance), count * distance - (count - rate)
    return distance, jnp.where(jnp.abs(distance) < NEAR_ZERO, near, far)


def _window(log_rate: Array, log_alpha: Array) -> _Window:
    """By the bounds D(λ - t) ≥ t² / 2λ and D(λ + t) ≥ t² / (2λ + 2t / 3)."""
    rate, alpha = jnp.exp(log_rate), jnp.exp(log_alpha)
    peak, depth = jnp.maximum(rate, 1), _DEPTH / (1 + alpha)
    first = jnp.maximum(jnp.floor(peak - jnp.sqrt(2 * depth * peak)), 1)
    last = peak + depth / 3 + jnp.sqrt(depth * (depth / 9 + 2 * peak)) + 1
    nearest = jnp.floor(peak), jnp.floor(peak) + 1
    least = jnp.minimum(*(_distance_and_deviance(n, log_rate, rate)[1] for n in nearest))
    return _Window(first, stride_between_terms(rate, alpha), last, log_rate, rate, least)


def _term(count: Array, window: _Window, moved: Array, log_alpha: Array) -> list[Array]:
    """Where log λ has moved from the window's by δ, which adds λ (exp δ - 1 - δ) - (n - λ) δ to D.

    The first part is the same for all terms and is left out, as is the least D.
    """
    distance, deviance = _distance_and_deviance(count, window.log_rate, window.rate)
    deviance = deviance - window.least - (count - window.rate) * moved
    errors = stirling_error_of_count(count) + stirling_error(distance + window.log_rate + log_alpha)
    return [jnp.exp(-(1 + jnp.exp(log_alpha)) * deviance - errors)]


def _with_slopes(terms: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """The values, then their derivatives in δ, then those in log α."""

    def extended(count: Array, window: _Window, moved: Array, log_alpha: Array) -> list[Array]:
        values, in_rate = jax.jvp(lambda x: terms(count, window, x, log_alpha), (moved,), (jnp.ones_like(moved),))
        _, in_alpha = jax.jvp(lambda x: terms(count, window, moved, x), (log_alpha,), (jnp.ones_like(log_alpha),))
        return [*values, *in_rate, *in_alpha]

    return extended


@cache
def _summed(terms: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Sums over a window. Their derivatives are such sums too, for reverse mode cannot pass through the loop."""
    extended = _with_slopes(terms)

    @jax.custom_jvp
    @jax.jit
    def sums(window: _Window, *parameters: Array) -> list[Array]:
        if terms is _term:
            # A fit asks for the value and then for its gradient. While both read the same sums, XLA runs one loop.
            value, in_rate, in_alpha = _summed(extended)(window, *parameters)
            return [value + 0 * (in_rate + in_alpha)]
        fast = trace(terms, window.first, window, *parameters, unroll=range(4))

        def add(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            step, totals = state
            found = fast(window.first + step * window.stride, window, *parameters)
            return step + 1, [total + value for total, value in zip(totals, found, strict=True)]

        steps, zero = (window.last - window.first) / window.stride, jnp.zeros_like(window.first)
        start = zero, [zero] * len(fast.program.outputs)
        return lax.while_loop(lambda state: jnp.any(state[0] <= steps), add, start)[1]

    @sums.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        found = _summed(extended)(*primals)
        n = len(found) // 3
        return found[:n], [a * tangents[1] + b * tangents[2] for a, b in zip(found[n:-n], found[-n:], strict=True)]

    return sums


def log_series(log_rate: Array, log_alpha: Array) -> Array:
    """log(y f(y)) where the mean equals y."""
    window = _window(lax.stop_gradient(log_rate), lax.stop_gradient(log_alpha))
    moved = log_rate - window.log_rate
    (total,) = _summed(_term)(window, moved, log_alpha)
    common = (1 + jnp.exp(log_alpha)) * (window.least + window.rate * exp_remainder(moved))
    return jnp.log(window.stride * total) - common + 0.5 * log_alpha - LOG_2PI
