"""How a tile's rows and levels are linked when there are several grouping factors, and sums along those links.

A tile holds whole components, one to a slot. A *node* is one level of a factor. Padding comes last, is masked, and
points at position 0, which always belongs to slot 0: so nothing passes between components, not even a NaN.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Nodes(NamedTuple):
    """The nodes of one factor."""

    level: Any  # each node's place among the factor's labels; -1 for padding
    slot: Any
    seeds: Any
    link: Any  # in the chain, the parent node, or on top the slot; otherwise the first effect's dense position
    crowded: Any = None  # under nesting, which nodes have many descendants; None if none has


class Edges(NamedTuple):
    """The dense positions that the nodes of one chain factor meet, in strips of one node each."""

    node: Any  # (strips,)
    each_node: Any  # (width · strips,): the same for each edge, as XLA is slow to flatten a broadcast product
    position: Any  # (width, strips)
    parent: Any  # the same meeting among the next factor's flattened edges; None on top
    # W Wᵀ is summed over pairs of strips, or where nodes meet many positions, by dense products. The other is None.
    pairs: Any  # (chunks, 2, size): strips a ≥ b of one node
    panels: Any  # (chunks, size): the strips of each equal run of nodes; -1 for padding


class Crossing(NamedTuple):
    """The factors outside the chain. Their effects fill one `(slots, side)` array, indexed flat."""

    cell: Any  # (width, strips): each row's combination of their levels
    position: Any  # (dense effects of a row, cells)
    edge: Any  # (dense effects of a row, width, strips): its place among the finest factor's flattened edges
    edges: tuple[Edges, ...]
    unused: Any  # (slots, side)


class Graph(NamedTuple):
    nodes: tuple[Nodes, ...]  # in the order of elimination
    leaf: Any  # each strip's node of the finest factor
    rows: Any  # (width, strips) row numbers; padding repeats a row of the same node
    mask: Any
    crossing: Crossing | None
    inverted: Any = None  # the dense block at the mode, once that is found


def flat_index(index: jax.Array, shape: tuple[int, ...]) -> Any:
    """Where `x[..., index]` lies in the flattened x. XLA moves single numbers far faster than short slices."""
    leading, length = shape[:-1], shape[-1]
    starts = np.arange(math.prod(leading), dtype=np.int32 if math.prod(leading) * length < 2**31 else np.int64)
    return (length * starts).reshape(leading + (1,) * index.ndim) + index if leading else index


def gather(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[..., index]`."""
    if x.shape[-1] == 1:
        return jnp.broadcast_to(x.reshape(x.shape[:-1] + (1,) * index.ndim), x.shape[:-1] + index.shape)
    flat = flat_index(index, x.shape)
    return jnp.ravel(x).at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter(x: jax.Array, index: jax.Array, length: int) -> jax.Array:
    """The transpose of `gather`: sums over the trailing axes of `x`, which `index` covers."""
    shape = (*x.shape[: x.ndim - index.ndim], length)
    if length == 1:
        return x.reshape(*shape, -1).sum(-1)
    return add_at(jnp.zeros(math.prod(shape), x.dtype), flat_index(index, shape), x).reshape(shape)


def add_at(total: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
    return total.at[index.ravel()].add(x.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)


def sum_leading(x: jax.Array) -> Any:
    """`x.sum(0)`. XLA would not fuse a short sum with its neighbours."""
    return sum(x[1:], x[0]) if 0 < len(x) <= 8 else x.sum(0)
