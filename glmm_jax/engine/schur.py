"""The dense block that is left once the chain is eliminated: S = C - Σ W Wᵀ, with W sparse, and its log determinant.

Each chain factor has a W of shape `(effects, strips, width)` on its `Edges`. As everywhere that JAX factors a matrix,
only the symmetric part of S counts, so each pair of strips is visited once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine.curvature import Dense
from glmm_jax.engine.derivatives import select, zero_tangent
from glmm_jax.engine.graph import Edges, Graph, add_at, gather, scatter, sum_leading


class Schur(NamedTuple):
    corner: jax.Array  # (slots, side, side)
    couplings: tuple[jax.Array, ...]


def _chain(graph: Graph, schur: Schur) -> Any:
    assert graph.crossing is not None
    return zip(graph.nodes, graph.crossing.edges, schur.couplings, strict=False)


def _pair(edges: Edges, coupling: jax.Array, pair: jax.Array, side: int) -> tuple[Any, ...]:
    """For a chunk of pairs: the two strips' values, the first weighted, and the `(size, width, width)` places in S."""
    weight = jnp.sign(pair[0] - pair[1]).astype(coupling.dtype) + 1
    a, b = (coupling.take(strip, 1, mode="clip") for strip in pair)
    rows, columns = (edges.position.take(strip, 0, mode="clip") for strip in pair)
    return a, b, weight[:, None], (rows * side)[:, :, None] + lax.rem(columns, jnp.int32(side))[:, None, :]


def _panel_places(edges: Edges, n_nodes: int, side: int) -> tuple[jax.Array, int]:
    return edges.node[:, None] * side + edges.position, n_nodes * side


def complement(graph: Graph, schur: Schur) -> jax.Array:
    total, side = schur.corner, schur.corner.shape[-1]
    for nodes, edges, coupling in _chain(graph, schur):
        if edges.pairs is None:
            panel = scatter(coupling, *_panel_places(edges, len(nodes.slot), side)).reshape(-1, side)
            total -= panel.T @ panel
            continue

        def subtract(flat: jax.Array, pair: jax.Array, edges: Edges = edges, coupling: Any = coupling) -> Any:
            a, b, weight, places = _pair(edges, coupling, pair, side)
            return add_at(flat, places, sum_leading((-weight * a)[..., None] * b[..., None, :])), None

        total = lax.scan(subtract, total.ravel(), edges.pairs)[0].reshape(total.shape)
    return total


def cholesky(graph: Graph, schur: Schur) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The lower factor of S, log|S|, and whether S is positive definite; where it is not, those of the identity."""
    dense = Dense(schur.corner.shape[-1])
    lower, log_det, definite = dense.cholesky(complement(graph, schur))
    return select(definite, lower, dense.identity(lower)), jnp.where(definite, log_det, 0), definite


def _inverse_times(inverse: jax.Array, n_nodes: int, edges: Edges, coupling: jax.Array) -> jax.Array:
    """The entries of S⁻¹ W on W's own pattern."""
    side = inverse.shape[-1]
    if edges.pairs is None:
        places, length = _panel_places(edges, n_nodes, side)
        product = scatter(coupling, places, length).reshape(-1, side) @ inverse[0]
        return gather(product.reshape(-1, length), places)

    def add(total: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
        a, b, weight, places = _pair(edges, coupling, pair, side)
        block = gather(inverse.ravel(), places)
        sums = (block * b[..., None, :]).sum(-1), (block * a[..., None]).sum(-2)
        return total.at[:, pair].add(jnp.stack(sums, 1) * (weight / 2), mode="clip", wrap_negative_indices=False), None

    return lax.scan(add, jnp.zeros_like(coupling), edges.pairs)[0]


@jax.custom_jvp
def log_det(graph: Graph, schur: Schur) -> tuple[jax.Array, jax.Array]:
    """log|S| for each slot, and whether S is positive definite."""
    return cholesky(graph, schur)[1:]


@log_det.defjvp
def _log_det_rule(primals: tuple[Graph, Schur], tangents: tuple[Any, Schur]) -> Any:
    """tr(S⁻¹ dS) = ⟨S⁻¹, dC⟩ - 2 Σ ⟨S⁻¹ W, dW⟩, which spares the derivative of the factorisation."""
    (graph, schur), change = primals, tangents[1]
    lower, value, definite = cholesky(graph, schur)
    inverse = jax.scipy.linalg.cho_solve((lower, True), Dense(lower.shape[-1]).identity(lower))
    slope = (inverse * change.corner).sum((1, 2))
    for (nodes, edges, coupling), dot in zip(_chain(graph, schur), change.couplings, strict=True):
        per_strip = sum_leading(_inverse_times(inverse, len(nodes.slot), edges, coupling) * dot).sum(-1)
        slope -= 2 * scatter(per_strip, gather(nodes.slot, edges.node), len(value))
    return (value, definite), (slope, zero_tangent(definite))
