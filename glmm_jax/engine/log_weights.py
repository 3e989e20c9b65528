"""Arithmetic on weights that are held as logarithms.

A log weight of -inf is a weight of zero and leaves gradients finite. +inf and NaN are passed on, never hidden.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def safe_shift(largest: jax.Array) -> jax.Array:
    """What to subtract before exponentiating: the largest log weight, unless that would give inf - inf."""
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(largest), largest, 0))


def _shifted(log_weights: ArrayLike, axis: int) -> tuple[jax.Array, jax.Array]:
    log_weights = jnp.asarray(log_weights, dtype=jnp.result_type(jnp.asarray(log_weights), float))
    if log_weights.ndim == 0 or log_weights.shape[axis] == 0:
        raise ValueError(f"log_weights needs at least one entry along axis {axis}, but has shape {log_weights.shape}.")
    shift = safe_shift(log_weights.max(axis, keepdims=True))
    return log_weights - shift, shift.squeeze(axis)


def log_mean_exp(log_weights: ArrayLike, axis: int = -1) -> jax.Array:
    """`log(mean(exp(log_weights)))` without overflow or underflow: the log of an importance-sampling estimate."""
    shifted, shift = _shifted(log_weights, axis)
    return shift + jnp.log(jnp.exp(shifted).mean(axis))


def normalize_log_weights(log_weights: ArrayLike, axis: int = -1) -> jax.Array:
    """The logs of weights rescaled to sum to one. NaN where that is undefined: all weights zero, or one infinite."""
    shifted, _ = _shifted(log_weights, axis)
    return shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))


def effective_sample_size(log_weights: ArrayLike, axis: int = -1) -> jax.Array:
    """`(Σ w)² / Σ w²`: between 1 and the number of weights, or 0 when every weight is zero."""
    weights = jnp.exp(_shifted(log_weights, axis)[0])
    return kish_size(weights.sum(axis), (weights**2).sum(axis))


def kish_size(total: jax.Array, total_of_squares: jax.Array) -> jax.Array:
    return total**2 / jnp.where(total_of_squares == 0, 1, total_of_squares)
