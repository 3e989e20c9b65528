"""What single precision needs so as to keep its seven digits."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SHORT_SUM = 256


def full_products(dtype: np.dtype) -> AbstractContextManager[Any]:
    """For tracing. By default a GPU rounds the factors of a float32 matrix product to 11 bits."""
    return jax.default_matmul_precision("highest") if dtype == np.float32 else nullcontext()


def sum_by_owner(terms: jax.Array, owner: jax.Array, n_owners: int) -> jax.Array:
    """The sums of each owner's rows of `terms`.

    A scatter adds them one by one, and in single precision a long sum grows until it rounds away their last digits.
    So each is split into a multiple of the sum's last digit, which adds exactly, and a small rest.
    """

    def add(x: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, owner, n_owners, mode="promise_in_bounds")

    if terms.dtype != np.float32 or len(owner) - n_owners < _SHORT_SUM:
        return add(terms)
    large = 2 * add(jnp.abs(jax.lax.stop_gradient(terms)))[owner]
    coarse = (jax.lax.stop_gradient(terms) + large) - large
    coarse = jnp.where(jnp.isfinite(coarse), coarse, 0)
    exact, rest = jax.lax.optimization_barrier((add(coarse), add(terms - coarse)))  # or XLA would join the scatters
    return exact + rest
