"""Uniform points for each subject, computed from its seed and the point's number: nothing is stored."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

INDEX_BITS = 21


@lru_cache(maxsize=16)
def directions(dimensions: int, bits: int) -> np.ndarray:
    """Sobol's direction numbers for 2**bits points, as `(INDEX_BITS, dimensions)`, with the first digit lowest."""
    sequence = scipy.stats.qmc.Sobol(dimensions, scramble=False)
    table = np.zeros((INDEX_BITS, dimensions), np.uint32)
    for bit in range(bits):
        # In Gray-code order, point 2**(bit + 1) - 1 is that bit's direction.
        sequence.fast_forward(2 ** (bit + 1) - 1 - sequence.num_generated)
        table[bit] = sequence.random(1)[0] * 2**32
    return _reverse(table)


def streams(key: jax.Array, seeds: jax.Array, dimensions: int) -> jax.Array:
    """A random word for each dimension and subject.

    Keys, labels and dimensions are all small numbers as a rule. Hashing the key first keeps one from standing in for
    another, which would give two subjects or two keys the same words.
    """
    of_subjects = _mix(_mix(key[-1] + np.uint32(0x9E3779B9)) ^ key[0])
    of_dimensions = _mix(of_subjects ^ key[-1]) + np.arange(dimensions, dtype=np.uint32)
    return _mix(_mix(seeds ^ of_subjects) ^ _mix(of_dimensions)[:, None])


def descend(parents: jax.Array, number: jax.Array, seeds: jax.Array) -> jax.Array:
    """Seeds for nested levels, under point `number` of their parents."""
    return _mix(_mix(_mix(parents) + number.astype(jnp.uint32)) ^ seeds)


def scrambled(table: jax.Array, words: jax.Array, replicate: jax.Array, index: jax.Array) -> jax.Array:
    """Point `index` under a nested (Owen) scramble, by the hashing of Laine and Karras.

    Adding and multiplying let each bit depend on lower bits only, which are the earlier digits here.
    """
    chosen = (index >> np.arange(INDEX_BITS, dtype=np.uint32)) & 1
    x = lax.reduce(table * chosen[:, None], np.uint32(0), lax.bitwise_xor, (0,))[:, None]
    seed = _mix(words ^ _mix(replicate + 1))
    x = x ^ (x * np.uint32(0x3D20ADEA))
    x = (x + seed) * ((seed >> 16) | 1)
    for even in (0x05526C56, 0x53A22864):
        x ^= x * np.uint32(even)
    return _reverse(x)


def independent(words: jax.Array, index: jax.Array) -> jax.Array:
    return _mix(_mix(words ^ _mix(index + 1)) + words)


def to_unit_interval(bits: jax.Array, dtype: Any) -> jax.Array:
    """Midpoints of equal cells, so never 0, ½ or 1."""
    kept = min(31, jnp.finfo(dtype).nmant)
    return ((bits >> (32 - kept)).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-kept


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which every output bit depends on every input bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _reverse(x: Any) -> Any:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        x = ((x >> shift) & mask) | ((x & mask) << shift)
    return (x >> 16) | (x << 16)
