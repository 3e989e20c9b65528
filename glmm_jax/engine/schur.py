"""The dense block that is left once the chain is eliminated: S = C - Σ W Wᵀ, with C and W sparse.

C is a sum of small blocks. Each chain factor has a W of shape `(effects, width, strips)` on its `Edges`. Newton's
steps only multiply by S. It is formed and factored once, at the mode, for the determinant and the derivatives.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glmm_jax.engine.curvature import push
from glmm_jax.engine.derivatives import select
from glmm_jax.engine.graph import Edges, Graph, Nodes, add_at, flat_index, gather, scatter, sum_leading
from glmm_jax.engine.inversion import Inverted


class Schur(NamedTuple):
    blocks: tuple[jax.Array, ...]  # of C: the likelihood's for each cell, then each dense factor's density's
    couplings: tuple[jax.Array, ...]


def positions(nodes: Nodes, size: int) -> jax.Array:
    """`(size, nodes)`: where a dense factor's effects lie."""
    return nodes.link + np.arange(size, dtype=np.int32)[:, None]


def _unused(graph: Graph) -> jax.Array:
    assert graph.crossing is not None
    return graph.crossing.unused


def _chain(graph: Graph, schur: Schur) -> Iterator[tuple[Nodes, Edges, jax.Array]]:
    assert graph.crossing is not None
    return zip(graph.nodes, graph.crossing.edges, schur.couplings, strict=False)


def _corner(graph: Graph, schur: Schur) -> Iterator[tuple[jax.Array, jax.Array]]:
    """The positions that each of C's blocks joins, and the blocks."""
    assert graph.crossing is not None
    dense = graph.nodes[len(schur.couplings) :]
    places = graph.crossing.position, *map(positions, dense, map(len, schur.blocks[1:]), strict=True)
    return zip(places, schur.blocks, strict=True)


def _summed(graph: Graph, terms: Iterator[tuple[jax.Array, jax.Array]], dtype: Any) -> jax.Array:
    total = jnp.zeros(_unused(graph).size, dtype)
    for place, x in terms:
        total = add_at(total, place, x)
    return total.reshape(_unused(graph).shape)


def to_chain(graph: Graph, schur: Schur, x: jax.Array) -> list[jax.Array]:
    """Wᵀ x for each chain factor."""
    return [
        scatter(sum_leading((w * gather(x.ravel(), edges.position)).swapaxes(0, 1)), edges.node, len(nodes.slot))
        for nodes, edges, w in _chain(graph, schur)
    ]


def to_dense(graph: Graph, schur: Schur, ys: Sequence[jax.Array]) -> jax.Array:
    """Σ W y."""
    terms = (
        (edges.position, sum_leading(w.reshape(len(w), -1) * gather(y, edges.each_node)))
        for (_, edges, w), y in zip(_chain(graph, schur), ys, strict=True)
    )
    return _summed(graph, terms, ys[0].dtype)


def diagonal(graph: Graph, schur: Schur) -> jax.Array:
    dtype = schur.blocks[0].dtype
    own = _summed(graph, ((at, jnp.diagonal(block).T) for at, block in _corner(graph, schur)), dtype)
    lost = _summed(graph, ((edges.position, sum_leading(w**2)) for _, edges, w in _chain(graph, schur)), dtype)
    return own - lost + _unused(graph)


class _Iterate(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array  # of the residual, squared and scaled by the diagonal
    definite: jax.Array


def conjugate_gradients(graph: Graph, schur: Schur, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """S⁻¹ `target` to about five digits, and whether all the curvature that was met is positive.

    At the first that is not, a slot takes one more step as if it were, of at least a unit, which leaves a saddle.
    """
    pivots = diagonal(graph, schur)
    scale = 1 / jnp.where(pivots == 0, 1, jnp.abs(pivots))

    def times(x: jax.Array) -> jax.Array:
        own = ((at, sum_leading(block * gather(x.ravel(), at)[:, None])) for at, block in _corner(graph, schur))
        return _summed(graph, own, x.dtype) - to_dense(graph, schur, to_chain(graph, schur, x))

    first = (scale * target**2).sum(1)

    # No step needs to be known to 1e-9 standard deviations, unless it is so small that it may start from a saddle.
    eps = float(jnp.finfo(target.dtype).eps)
    enough = jnp.maximum(eps**0.64 * first, jnp.where(first > eps**2, eps**1.2, 0))

    def running(state: _Iterate) -> jax.Array:
        return state.definite & (state.size > enough)

    def step(counted: tuple[int, _Iterate]) -> tuple[int, _Iterate]:
        count, old = counted
        image = times(old.direction)
        curvature = (old.direction * image).sum(1)
        unit = lax.rsqrt(jnp.maximum(jnp.abs(curvature), 1e-30 * old.size))
        length = (unit * push(old.size * unit, curvature < 0))[:, None]
        residual = old.residual - length * image
        size = (scale * residual**2).sum(1)
        direction = scale * residual + (size / old.size)[:, None] * old.direction
        new = _Iterate(old.x + length * old.direction, residual, direction, size, curvature > 0)
        return count + 1, select(running(old), new, old)

    start = _Iterate(jnp.zeros_like(target), target, scale * target, first, jnp.ones(len(target), bool))
    _, last = lax.while_loop(lambda s: running(s[1]).any() & (s[0] < 3 * target.shape[1] + 20), step, (0, start))
    return jnp.where(jnp.isfinite(first)[:, None], last.x, jnp.nan), last.definite & (pivots > 0).all(1)


def _places(rows: jax.Array, columns: jax.Array, side: int) -> jax.Array:
    """Where every pair of the leading positions lies in the flattened S."""
    return (rows * side)[:, None] + lax.rem(columns, jnp.int32(side))


def _strips(pairs: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The two strips of each pair, and its weight: only the symmetric part of S counts, so one order will do."""
    first, second = pairs
    return jnp.maximum(first, 0), second, jnp.sign(first - second).astype(dtype) + 1


def _panel(nodes: Nodes, edges: Edges, coupling: jax.Array, strips: jax.Array, side: int) -> tuple[jax.Array, ...]:
    """One run of nodes' part of W as a dense `(side, effects · nodes)` matrix, and where its entries went."""
    n_effects, n_nodes, real = len(coupling), len(nodes.slot) // len(edges.panels), jnp.maximum(strips, 0)
    column = lax.rem(gather(edges.node, real), jnp.int32(n_nodes))
    column += n_nodes * np.arange(n_effects, dtype=np.int32)[:, None, None]
    places = gather(edges.position, real) * (n_effects * n_nodes) + column
    values = jnp.where(strips < 0, 0, gather(coupling, real))
    return scatter(values, places, side * n_effects * n_nodes).reshape(side, -1), places


def _subtract_products(total: jax.Array, nodes: Nodes, edges: Edges, coupling: jax.Array, side: int) -> jax.Array:
    """The flat `total` less W Wᵀ."""

    def by_panel(total: jax.Array, strips: jax.Array) -> tuple[jax.Array, None]:
        panel, _ = _panel(nodes, edges, coupling, strips, side)
        return total - (panel @ panel.T).ravel(), None

    def by_pairs(total: jax.Array, pairs: jax.Array) -> tuple[jax.Array, None]:
        first, second, weight = _strips(pairs, total.dtype)
        a, b = -weight * gather(coupling, first), gather(coupling, second)
        places = _places(gather(edges.position, first), gather(edges.position, second), side)
        return add_at(total, places, sum_leading(a[:, :, None] * b[:, None])), None

    step, chunks = (by_panel, edges.panels) if edges.pairs is None else (by_pairs, edges.pairs)
    return lax.scan(step, total, chunks)[0]


def complement(graph: Graph, schur: Schur) -> jax.Array:
    unused, dtype = _unused(graph), schur.blocks[0].dtype
    side = unused.shape[1]
    total = (unused[:, None] * jnp.eye(side, dtype=dtype)).ravel()
    for at, block in _corner(graph, schur):
        total = add_at(total, _places(at, at, side), block)
    for nodes, edges, coupling in _chain(graph, schur):
        total = _subtract_products(total, nodes, edges, coupling, side)
    return total.reshape(-1, side, side)


@jax.custom_jvp
def inverse(graph: Graph, schur: Schur, known: Inverted) -> jax.Array:
    """S⁻¹, whose value is `known`, as a function of S."""
    return known.inverse


@inverse.defjvp
def _inverse_rule(primals: tuple[Graph, Schur, Inverted], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    (graph, schur, _), value = primals, inverse(*primals)
    _, change = jax.jvp(lambda schur: complement(graph, schur), (schur,), (tangents[1],))
    return value, -value @ ((change + change.mT) / 2) @ value


def _inverse_times(inverse: jax.Array, nodes: Nodes, edges: Edges, coupling: jax.Array) -> jax.Array:
    """The entries of S⁻¹ W on W's own pattern."""
    side = inverse.shape[-1]

    def by_panel(total: jax.Array, strips: jax.Array) -> tuple[jax.Array, None]:
        panel, places = _panel(nodes, edges, coupling, strips, side)
        entries = jnp.where(strips < 0, 0, gather((inverse[0] @ panel).ravel(), places))
        return add_at(total, flat_index(jnp.maximum(strips, 0), coupling.shape), entries), None

    def by_pairs(total: jax.Array, pairs: jax.Array) -> tuple[jax.Array, None]:
        first, second, weight = _strips(pairs, total.dtype)
        block = gather(inverse.ravel(), _places(gather(edges.position, first), gather(edges.position, second), side))
        a, b = (gather(coupling, strip) * weight / 2 for strip in (first, second))
        by_columns, by_rows = (block * b[:, None]).transpose(2, 0, 1, 3), (block * a[:, :, None]).swapaxes(0, 1)
        for strip, sums in ((first, sum_leading(by_columns)), (second, sum_leading(by_rows))):
            total = add_at(total, flat_index(strip, coupling.shape), sums)
        return total, None

    step, chunks = (by_panel, edges.panels) if edges.pairs is None else (by_pairs, edges.pairs)
    return lax.scan(step, jnp.zeros(coupling.size, coupling.dtype), chunks)[0].reshape(coupling.shape)


@jax.custom_jvp
def log_det(graph: Graph, schur: Schur, known: Inverted) -> jax.Array:
    """log|S| for each slot, whose value is `known`, as a function of S."""
    return known.log_det


@log_det.defjvp
def _log_det_rule(primals: tuple[Graph, Schur, Inverted], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """tr(S⁻¹ dS) = ⟨S⁻¹, dC⟩ - 2 Σ ⟨S⁻¹ W, dW⟩, which spares the derivative of the factorisation."""
    (graph, schur, _), change, value, matrix = primals, tangents[1], log_det(*primals), inverse(*primals)
    side, slope = matrix.shape[-1], jnp.zeros_like(value)
    for at, dot in _corner(graph, change):
        products = gather(matrix.ravel(), _places(at, at, side)) * dot
        slope += scatter(products.sum((0, 1)), lax.div(at[0], jnp.int32(side)), len(value))
    for (nodes, edges, coupling), dot in zip(_chain(graph, schur), change.couplings, strict=True):
        per_strip = sum_leading(sum_leading(_inverse_times(matrix, nodes, edges, coupling) * dot))
        slope -= 2 * scatter(per_strip, gather(nodes.slot, edges.node), len(value))
    return value, slope
