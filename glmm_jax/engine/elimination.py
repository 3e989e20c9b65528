"""The curvature of nested and crossed effects, factored as H = R Rᵀ without ever being assembled.

Effects are eliminated from the finest factor of the chain upwards. A node meets only its ancestors and the dense
effects, so it carries a small *front* over itself and its ancestors, and hands what is left to its parent. The cost
is linear in the nodes. Nodes lie along the last axis of every array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine import fast_math, schur
from glmm_jax.engine.curvature import Ascent, Factor, Vector, push, safe_pivot
from glmm_jax.engine.factors import Order
from glmm_jax.engine.graph import Graph, gather, scatter, sum_leading
from glmm_jax.engine.inversion import invert
from glmm_jax.engine.schur import Schur

type Columns = tuple[jax.Array, ...]  # of R, for one factor's effects: each runs from its pivot to the top of the chain


class Curvature(NamedTuple):
    own: tuple[jax.Array, ...]  # (q, q, nodes) from each factor's density
    leaf: jax.Array  # the likelihood's part over the whole chain, for each node of the finest factor
    coupling: jax.Array | None  # between the chain's effects and the dense ones, on that factor's edges
    cells: jax.Array | None  # among the dense effects


class Root(NamedTuple):
    columns: tuple[Columns, ...]
    schur: Schur | None


def substitute_back(columns: Columns, z: jax.Array, above: jax.Array) -> jax.Array:
    """One factor's part of R⁻ᵀ z, stacked on that of its ancestors."""
    for column, entry in zip(columns[::-1], z[::-1], strict=True):
        above = jnp.concatenate([((entry - sum_leading(column[1:] * above)) / column[0])[None], above])
    return above


@dataclass(frozen=True)
class Elimination:
    """The algebra of one tile. A vector is `(q, nodes)` for each chain factor, then the dense `(slots, side)`."""

    order: Order
    graph: Graph
    n_slots: int

    @property
    def size(self) -> jax.Array:
        counts = (
            (nodes.level >= 0) * jnp.int32(q) for nodes, q in zip(self.graph.nodes, self.order.sizes, strict=True)
        )
        return jnp.maximum(self.per_slot(list(counts)), 1)

    def per_slot(self, per_node: list[Any]) -> Any:
        """The total over each slot's nodes, for as many factors as are given."""
        return sum(scatter(x, nodes.slot, self.n_slots) for x, nodes in zip(per_node, self.graph.nodes, strict=False))

    def _dense_positions(self, k: int) -> jax.Array:
        return schur.positions(self.graph.nodes[k], self.order.sizes[k])

    def by_factor(self, vector: Vector) -> list[jax.Array]:
        """`(q, nodes)` for every factor."""
        rest = range(self.order.depth, len(self.order.names))
        return [*vector[: self.order.depth], *(gather(vector[-1].ravel(), self._dense_positions(k)) for k in rest)]

    def from_factors(self, parts: list[jax.Array]) -> Vector:
        depth, crossing = self.order.depth, self.graph.crossing
        if crossing is None:
            return tuple(parts)
        flat = sum(
            scatter(jnp.where(self.graph.nodes[k].level >= 0, x, 0), self._dense_positions(k), crossing.unused.size)
            for k, x in enumerate(parts[depth:], depth)
        )
        return (*parts[:depth], jnp.reshape(flat, crossing.unused.shape))

    def from_modes(self, modes: dict[str, jax.Array]) -> Vector:
        return self.from_factors([modes[name].T for name in self.order.names])

    def to_modes(self, vector: Vector) -> dict[str, jax.Array]:
        return {name: x.T for name, x in zip(self.order.names, self.by_factor(vector), strict=True)}

    def to_entries(self, per_slot: jax.Array, vector: Vector) -> Vector:
        chain = (gather(per_slot, nodes.slot) for nodes in self.graph.nodes[: self.order.depth])
        return (*chain, per_slot[:, None])[: len(vector)]

    def to_levels(self, per_slot: jax.Array) -> dict[str, jax.Array]:
        return {
            name: gather(per_slot, nodes.slot) for name, nodes in zip(self.order.names, self.graph.nodes, strict=True)
        }

    def dot(self, a: Vector, b: Vector) -> jax.Array:
        """Over the chain, and over the dense effects if both vectors have them."""
        products, depth = [x * y for x, y in zip(a, b, strict=False)], self.order.depth
        return self.per_slot([sum_leading(x) for x in products[:depth]]) + sum(x.sum(1) for x in products[depth:])

    def _eliminate(self, curvature: Curvature) -> tuple[Root, jax.Array, list[jax.Array], jax.Array]:
        """The root with each pivot replaced by its size, the chain's log determinant, each node's first bad pivot,
        and whether there was none."""
        graph, front, coupling = self.graph, curvature.leaf, curvature.coupling
        levels, couplings, log_dets, first_bad, faults = [], [], [], [], []
        for k, own in enumerate(curvature.own[: self.order.depth]):
            edges = graph.crossing and graph.crossing.edges[k]
            front += jnp.pad(own, [(0, len(front) - len(own))] * 2 + [(0, 0)])
            diagonal = [front[j, j] for j in range(len(own))]
            columns, rows, bad, definite = [], [], [], jnp.ones(front.shape[-1], bool)
            for entry in diagonal:
                pivot, good = safe_pivot(front[0, 0], entry)
                bad.append(definite & ~good)
                definite &= good
                column = jnp.concatenate([pivot[None], front[1:, 0]]) / jnp.sqrt(pivot)
                front = front[1:, 1:] - column[1:, None] * column[None, 1:]
                columns.append(column)
                if edges and coupling is not None:
                    on_strips = gather(column, edges.node)[:, None]
                    rows.append(coupling[0] / on_strips[0])
                    coupling = coupling[1:] - on_strips[1:] * rows[-1]
            levels.append(tuple(columns))
            log_dets.append(2 * sum(fast_math.log(column[0]) for column in columns))
            first_bad.append(jnp.stack(bad))
            faults.append((~definite).astype(front.dtype))
            couplings += [jnp.stack(rows)] if rows else []
            if len(front):
                front = scatter(front, graph.nodes[k].link, len(graph.nodes[k + 1].slot))
                if graph.crossing and edges and coupling is not None:
                    shape = graph.crossing.edges[k + 1].position.shape
                    coupling = scatter(coupling, edges.parent, shape[0] * shape[1]).reshape(-1, *shape)
        rest = None
        if curvature.cells is not None:
            rest = Schur((curvature.cells, *curvature.own[self.order.depth :]), tuple(couplings))
        return Root(tuple(levels), rest), self.per_slot(log_dets), first_bad, self.per_slot(faults) == 0

    def _volume(self, root: Root, log_det: jax.Array) -> jax.Array:
        """From the chain's log determinant. The diagonal of S stands in for S, which the search never factors."""
        if root.schur is not None:
            log_det += jnp.log(jnp.abs(schur.diagonal(self.graph, root.schur))).sum(1)
        return jnp.exp(-0.5 * log_det / self.size.astype(log_det.dtype))

    def inverted(self, curvature: Curvature) -> Any:
        """What `factor` and `solve` expect to find in the graph, so that the costly part is done once for both."""
        rest = self._eliminate(curvature)[0].schur
        return rest and invert(schur.complement(self.graph, rest))

    def factor(self, curvature: Curvature) -> Factor:
        root, log_det, _, definite = self._eliminate(curvature)
        volume = self._volume(root, log_det)
        if root.schur is not None:
            known = self.graph.inverted
            log_det, definite = log_det + schur.log_det(self.graph, root.schur, known), definite & known.definite
        return Factor(root, log_det, volume, definite)

    def _forward(self, root: Root, vector: Vector) -> tuple[Vector, Vector]:
        """The chain's part of R⁻¹ v, and the right-hand side that is left for S, if there is one."""
        graph, depth, whitened = self.graph, self.order.depth, []
        front = jnp.zeros_like(root.columns[0][0])
        for k, columns in enumerate(root.columns):
            front += jnp.pad(vector[k], [(0, len(front) - len(columns)), (0, 0)])
            entries = []
            for column in columns:
                entries.append(front[0] / column[0])
                front = front[1:] - column[1:] * entries[-1]
            whitened.append(jnp.stack(entries))
            if len(front):
                front = scatter(front, graph.nodes[k].link, len(graph.nodes[k + 1].slot))
        if root.schur is None:
            return tuple(whitened), ()
        return tuple(whitened), (vector[depth] - schur.to_dense(graph, root.schur, whitened),)

    def _backward(self, root: Root, whitened: Vector, dense: Vector) -> Vector:
        """The chain's part of R⁻ᵀ z, given the dense part of that result."""
        graph, steps = self.graph, []
        above = whitened[-1][:0]
        if root.schur is not None:
            whitened = tuple(map(jnp.subtract, whitened, schur.to_chain(graph, root.schur, dense[0]), strict=True))
        for k in reversed(range(self.order.depth)):
            z = whitened[k]
            above = substitute_back(root.columns[k], z, gather(above, graph.nodes[k].link) if len(above) else above)
            steps.append(above[: len(z)])
        return (*steps[::-1], *dense)

    def solve(self, curvature: Curvature, vector: Vector) -> Vector:
        root = self._eliminate(curvature)[0]
        whitened, rest = self._forward(root, vector)
        if root.schur is not None:
            rest = (jnp.einsum("tij,tj->ti", schur.inverse(self.graph, root.schur, self.graph.inverted), rest[0]),)
        return self._backward(root, whitened, rest)

    def colouring(self, root: Root) -> Callable[[Vector], Vector]:
        """The map from v to R⁻ᵀ v."""
        depth = self.order.depth
        lowers = [] if root.schur is None else [jnp.linalg.cholesky(schur.complement(self.graph, root.schur))]
        solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, transpose_a=True)
        return lambda v: self._backward(root, v[:depth], tuple(solve(x, v[depth][..., None])[..., 0] for x in lowers))

    def spread(self, root: Root) -> Vector:
        """A scale for each effect: its standard deviation given those that are eliminated after it, or less."""
        chain = tuple(1 / jnp.stack([column[0] for column in columns]) for columns in root.columns)
        return chain if root.schur is None else (*chain, lax.rsqrt(schur.diagonal(self.graph, root.schur)))

    def ascent(self, gradient: Vector, curvature: Curvature) -> Ascent:
        root, log_det, first_bad, definite = self._eliminate(curvature)
        whitened, rest = self._forward(root, gradient)
        pushed = tuple(map(push, whitened, first_bad, strict=True))
        slope = self.dot(whitened, pushed)
        if root.schur is not None:
            step, also = schur.conjugate_gradients(self.graph, root.schur, rest[0])
            slope, definite, rest = slope + (step * rest[0]).sum(1), definite & also, (step,)
        return Ascent(self._backward(root, pushed, rest), slope, jnp.where(definite, self._volume(root, log_det), 0))

    def covariances(self, curvature: Curvature) -> dict[str, jax.Array]:
        """The `(nodes, q, q)` diagonal blocks of H⁻¹, which is the gradient of log|H|."""
        blocks = jax.grad(lambda own: self.factor(curvature._replace(own=own)).log_det.sum())(curvature.own)
        return {name: ((x + x.swapaxes(0, 1)) / 2).T for name, x in zip(self.order.names, blocks, strict=True)}
