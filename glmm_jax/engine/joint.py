"""h(u) and its first two derivatives for every component of a tile, when there are several grouping factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.elimination import Curvature, Elimination
from glmm_jax.engine.factors import Order
from glmm_jax.engine.graph import gather, scatter
from glmm_jax.engine.integrand import Integrand, Parts, expanded
from glmm_jax.engine.program import Values
from glmm_jax.engine.row_sums import over_rows
from glmm_jax.engine.terms import Term
from glmm_jax.engine.tiling import Tile, materialise


@dataclass(frozen=True)
class JointIntegrand(Integrand):
    """Its terms are each factor's density, with a lane for each node, and then the likelihood."""

    order: Order

    def algebra_on(self, tile: Tile) -> Elimination:
        return Elimination(self.order, tile.graph, len(tile.live))

    def at_mode(self, tile: Tile, values: Parts, mode: Vector) -> Tile:
        if not self.order.crossed:
            return tile
        curvature = self.expand(tile, *jax.lax.stop_gradient((values, mode)))[2]
        return tile._replace(graph=tile.graph._replace(inverted=self.algebra_on(tile).inverted(curvature)))

    def lanes(self, tile: Tile) -> list[tuple[Tile, Any]]:
        return [*((tile._replace(owner=nodes.slot), nodes.level >= 0) for nodes in tile.graph.nodes), (tile, None)]

    def expand(self, tile: Tile, values: Parts, u: Vector) -> tuple[jax.Array, Vector, Curvature]:
        algebra, graph, depth = self.algebra_on(tile), tile.graph, self.order.depth
        u = materialise(tile, u)
        heights, slopes, blocks = map(list, zip(*self._densities(tile, values, algebra.by_factor(u)), strict=True))

        effects = [gather(_ancestry(tile, u[:depth]), graph.leaf)]
        if crossing := graph.crossing:
            effects.append(gather(materialise(tile, gather(u[depth].ravel(), crossing.position)), crossing.cell))
        term, chained = self.terms.likelihood, len(effects[0])
        program, inputs = expanded(term, with_effects(term, values.likelihood, *effects))
        # Whatever concerns the chain alone is summed along strips; the rest goes its own way from every row.
        n = int(np.searchsorted(_starts(term), chained))
        summed = [True, *(i < n for i in range(len(term.effects)))]
        summed += [i < n for i in range(len(term.effects)) for _ in range(i + 1)]
        outputs = _Outputs(term, over_rows(program, inputs, tile.mask, summed))
        chain, dense, n_leaves = range(n), range(n, len(term.effects)), len(graph.nodes[0].slot)

        def to_leaves(x: jax.Array) -> jax.Array:
            return scatter(x, graph.leaf, n_leaves)

        heights[0] += to_leaves(outputs.height)
        slope = to_leaves(outputs.gradient(chain))
        for k, size in enumerate(self.order.sizes[:depth]):
            slopes[k], slope = slopes[k] + slope[:size], slope[size:]
            slope = scatter(slope, graph.nodes[k].link, len(graph.nodes[k + 1].slot)) if len(slope) else slope
        gradient, coupling, cells = algebra.from_factors(slopes), None, None

        if crossing:
            n_cells, shape = crossing.position.shape[1], crossing.edges[0].position.shape
            from_rows = scatter(outputs.gradient(dense), crossing.cell, n_cells)
            from_cells = scatter(from_rows, crossing.position, crossing.unused.size).reshape(crossing.unused.shape)
            gradient = (*gradient[:depth], gradient[depth] + from_cells)
            coupling = scatter(outputs.curvature(chain, dense), crossing.edge, shape[0] * shape[1]).reshape(-1, *shape)
            cells = scatter(outputs.curvature(dense, dense), crossing.cell, n_cells)
        curvature = Curvature(tuple(blocks), to_leaves(outputs.curvature(chain, chain)), coupling, cells)
        return algebra.per_slot(heights), gradient, curvature

    def _densities(self, tile: Tile, values: Parts, effects: list[jax.Array]) -> Any:
        """Each factor's log density, gradient and curvature. Padding has 0, 0 and, in the chain, the identity."""
        for k, (term, nodes, u) in enumerate(zip(self.terms, tile.graph.nodes, effects, strict=False)):
            program, inputs = expanded(term, with_effects(term, values[k], u))
            shapes = (program.types[node].shape for node in program.outputs)
            results = zip(program.over_lanes(inputs), shapes, strict=True)
            outputs = _Outputs(term, [jnp.broadcast_to(x, u.shape[1:] + shape) for x, shape in results])
            every, idle = range(len(term.effects)), np.eye(len(u), dtype=u.dtype)[..., None] * (k < self.order.depth)
            parts = (outputs.height, 0), (outputs.gradient(every), 0), (outputs.curvature(every, every), idle)
            yield [jnp.where(nodes.level >= 0, real, padding) for real, padding in parts]


def _ancestry(tile: Tile, chain: Sequence[jax.Array]) -> jax.Array:
    """For each node of the finest factor, its own entries and then its ancestors'."""
    stacked = chain[-1]
    for own, nodes in zip(chain[-2::-1], tile.graph.nodes[: len(chain) - 1][::-1], strict=True):
        stacked = jnp.concatenate([own, gather(stacked, nodes.link)])
    return stacked


def _starts(term: Term) -> np.ndarray:
    return np.cumsum([0, *(term.inner.types[node].size for node in term.effects)])


def with_effects(term: Term, values: Values, *effects: jax.Array) -> Values:
    """`values`, and the term's effects from arrays that hold them along their first axes."""
    inputs, arrays, used = dict(values), list(effects), 0
    for node in term.effects:
        shape = term.inner.types[node].shape
        inputs[node] = jnp.moveaxis(arrays[0][used : used + shape[0]], 0, -1) if shape else arrays[0][used]
        used += shape[0] if shape else 1
        if used == len(arrays[0]):
            arrays, used = arrays[1:], 0
    return inputs


class _Outputs:
    """The outputs of `expansion`, whether its effects are scalars or vectors, as blocks with lanes last."""

    def __init__(self, term: Term, outputs: list[jax.Array]) -> None:
        count = len(term.effects)
        self.height, self._slopes, self._lower = outputs[0], outputs[1 : count + 1], outputs[count + 1 :]
        vectors = bool(term.inner.types[term.effects[0]].shape)
        self._lead: Callable[[jax.Array, int], jax.Array] = lambda x, n: (
            jnp.moveaxis(x, range(-n, 0), range(n)) if vectors else x[(None,) * n]
        )

    def gradient(self, effects: range) -> jax.Array:
        return jnp.concatenate([self._lead(self._slopes[i], 1) for i in effects])

    def curvature(self, rows: range, columns: range) -> jax.Array:
        def block(i: int, j: int) -> jax.Array:
            return self._lead(self._lower[i * (i + 1) // 2 + j], 2) if i >= j else block(j, i).swapaxes(0, 1)

        return jnp.concatenate([jnp.concatenate([block(i, j) for j in columns], 1) for i in rows])
