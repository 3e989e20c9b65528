"""h(u) and its first two derivatives for every subject of a tile."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp

from glmm_jax.engine.curvature import Algebra, Dense, Unrolled, Vector
from glmm_jax.engine.data import take
from glmm_jax.engine.derivatives import guard, is_float, lanewise
from glmm_jax.engine.precision import sum_by_owner
from glmm_jax.engine.program import Program, Values
from glmm_jax.engine.row_sums import over_rows, stage_by_row
from glmm_jax.engine.terms import Term, expansion
from glmm_jax.engine.tiling import Tile, materialise

_MAX_PER_LANE = 64


@jax.tree_util.register_pytree_node_class
class Parts(tuple):
    """Something for each of h's terms.

    First comes the effects' density, with its Jacobian and any subject term: one lane for each subject. With several
    factors there is one for each. Last is the likelihood: one lane for each strip of rows.
    """

    def __new__(cls, *terms: Any) -> Parts:
        return super().__new__(cls, terms)

    @property
    def density(self) -> Any:
        return self[0]

    @property
    def likelihood(self) -> Any:
        return self[-1]

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return tuple(self), None

    @classmethod
    def tree_unflatten(cls, _: None, terms: Any) -> Parts:
        return cls(*terms)


@dataclass(frozen=True)
class Integrand:
    """The code of h, without its data. Hashable, and equal for models that compute the same thing.

    Whatever depends on parameters is copied to each subject's lane. Lanes then share nothing, which gives
    per-subject derivatives at no cost and keeps a failed subject's NaN out of the others' gradient.
    """

    terms: Parts
    algebra: Unrolled | Dense  # of one subject's effects
    whole_subjects: bool
    has_empty_subjects: bool

    def algebra_on(self, tile: Tile) -> Algebra:
        return self.algebra

    def at_mode(self, tile: Tile, values: Parts, mode: Vector) -> Tile:
        """The tile, with whatever its algebra needs to keep in order to factor and solve at this mode."""
        return tile

    def lanes(self, tile: Tile) -> list[tuple[Tile, Any]]:
        """For each term, a tile whose `owner` gives each lane's slot, and which lanes are real if some are not."""
        # The strip of a subject without rows holds another subject's row, which may be NaN.
        return [(tile._replace(owner=None), None), (tile, tile.mask[0] if self.has_empty_subjects else None)]

    def shared(self, inputs: Parts) -> Parts:
        return Parts(*(term.shared.stage(values) for term, values in zip(self.terms, inputs, strict=True)))

    def fixed(self, inputs: Parts, tile: Tile, rows: Any, subjects: Any) -> Parts:
        """All that depends on data alone, from a tile's `(width, strips)` rows and its slots' table entries."""
        if self.whole_subjects:
            rows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), (rows, tile.mask))
        data = Parts(*[subjects] * (len(self.terms) - 1), (rows, _to_strips(tile, subjects)))

        def run(term: Term, values: Values, data: Any) -> Values:
            leaves = dict(zip(term.data, jax.tree.leaves(data), strict=True))
            return term.fixed.stage({**term.constant.stage(values), **leaves})

        return Parts(*map(run, self.terms, inputs, data, strict=True))

    def hoist(self, shared: Parts, fixed: Parts, tile: Tile, keep: jax.Array | None = None) -> Parts:
        """The inputs of the inner stages. Derivatives flow only through the subjects in `keep`."""

        def run(term: Term, shared: Values, fixed: Values, lanes: tuple[Tile, Any]) -> Values:
            kept = _to_strips(lanes[0], keep)
            return _hoist(term, shared, fixed, lanes[0], kept if keep is None or lanes[1] is None else kept & lanes[1])

        *densities, values = map(run, self.terms, shared, fixed, self.lanes(tile), strict=True)
        # Stored, or a linear predictor would be summed again in everything that reads it.
        hoisted = self.terms.likelihood.hoisted
        made = {node: x for node, x in values.items() if node not in hoisted.inputs and hoisted.depth(node, x) == 2}
        return Parts(*densities, values | materialise(tile, {node: x for node, x in made.items() if is_float(x)}))

    def copy_to_lanes(self, tile: Tile, shared: Parts) -> Parts:
        """For `hoist`, from a caller that wants each lane's own derivatives."""

        def copy(values: Values, lanes: tuple[Tile, Any]) -> Values:
            return {node: jnp.broadcast_to(x, _lane_shape(lanes[0]) + x.shape) for node, x in values.items()}

        return Parts(*map(copy, shared, self.lanes(tile), strict=True))

    def sum_to_slots(self, tile: Tile, per_lane: Parts) -> jax.Array:
        """Over the lanes of every term that has an array."""

        def total(x: jax.Array, owner: Any) -> jax.Array:
            if owner is None or len(tile.live) == 1:
                return x if owner is None else x.sum(0, keepdims=True)
            return sum_by_owner(x, owner, len(tile.live))

        pairs = zip(per_lane, self.lanes(tile), strict=True)
        return reduce(add, (total(x, lanes.owner) for x, (lanes, _) in pairs if x is not None))

    def map_lanes(self, function: Callable[..., jax.Array], tile: Tile, per_subject: Any, values: Parts) -> Parts:
        """`function(x, per_subject)` for each value x that has lanes, with `per_subject` broadcast to match."""
        per_lane = Parts(per_subject, _to_strips(tile, per_subject))
        return Parts(*map(map_term_lanes, self.terms, (function, function), per_lane, values, strict=True))

    def heights(self, tile: Tile, values: Parts, u: Vector) -> Parts:
        """The two terms of h."""
        (density,), (likelihood,) = self._evaluate(lambda term, inputs: (term.inner, inputs), tile, values, u)
        return Parts(density, likelihood)

    def at_point(self, tile: Tile, frame: Any, points: Any, number: jax.Array, z: jax.Array) -> tuple[Any, ...]:
        """The two terms at one point of a rule, and the worst trouble in any inner integrals."""
        return *self.heights(tile, frame.values, self.place(frame, z)), 0

    def place(self, frame: Any, z: jax.Array) -> Vector:
        steps = self.algebra.colour(frame.root, self.algebra.from_array(z))
        return tuple(m + step for m, step in zip(frame.centre, steps, strict=True))

    def expand(self, tile: Tile, values: Parts, u: Vector) -> tuple[jax.Array, Vector, Any]:
        """h, its gradient and H = -∇²h."""
        q = self.algebra.size
        if isinstance(self.algebra, Dense):

            def slope(u: jax.Array) -> tuple[jax.Array, jax.Array]:
                height, pull = jax.vjp(lambda u: jnp.add(*self.heights(tile, values, (u,))), u)
                return pull(jnp.ones_like(height))[0], height

            def column(direction: jax.Array) -> Any:
                return jax.jvp(slope, u, (jnp.broadcast_to(-direction, u[0].shape),), has_aux=True)

            gradient, curvature, height = jax.vmap(column, out_axes=(None, 1, None))(jnp.eye(q, dtype=u[0].dtype))
            return height, (gradient,), curvature

        totals = [a + b for a, b in zip(*self._evaluate(expanded, tile, values, u), strict=True)]
        return totals[0], tuple(totals[1 : q + 1]), tuple(totals[q + 1 :])

    def _evaluate(
        self, choose: Callable[[Term, Values], tuple[Program, Values]], tile: Tile, values: Parts, u: Vector
    ) -> Parts:
        density, likelihood = self.terms
        u = materialise(tile, u)
        inputs = {**values.likelihood, **dict(zip(likelihood.effects, _to_strips(tile, u), strict=True))}
        if self.has_empty_subjects:  # their strips hold another subject's row
            inputs = map_term_lanes(likelihood, guarded, tile.mask[0], inputs)

        program, inputs = choose(likelihood, inputs)
        if self.whole_subjects:
            totals = [jnp.where(tile.mask[0], terms, 0) for terms in program.over_lanes(inputs)]
        else:
            totals = over_rows(program, inputs, tile.mask, apart=tile.owner is not None)
        if tile.owner is not None:
            stacked = jnp.stack(totals, axis=1)  # one scatter for them all
            totals = list(sum_by_owner(stacked, tile.owner, len(tile.live)).T)
        program, inputs = choose(density, {**values.density, **dict(zip(density.effects, u, strict=True))})
        per_subject = [jnp.broadcast_to(x, tile.live.shape) for x in program.over_lanes(inputs)]
        return Parts(per_subject, materialise(tile, totals))


def expanded(term: Term, inputs: Values) -> tuple[Program, Values]:
    """The term's `expansion`, and its inputs."""
    traced, nodes = expansion(term.inner, term.effects)
    renamed = {argument: inputs[node] for argument, node in zip(traced.arguments, nodes, strict=True)}
    return traced.program, {**traced.captured, **renamed}


def _lane_shape(tile: Tile) -> tuple[int, ...]:
    return tile.live.shape if tile.owner is None else tile.owner.shape


def _to_strips(tile: Tile, per_subject: Any) -> Any:
    if tile.owner is not None and len(tile.live) == 1:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, tile.owner.shape + x.shape[1:]), per_subject)
    return per_subject if tile.owner is None else take(per_subject, tile.owner)


def guarded(x: jax.Array, keep: jax.Array) -> jax.Array:
    return guard(keep, x) if is_float(x) else x


def map_term_lanes(term: Term, function: Callable[..., jax.Array], per_lane: Any, values: Values) -> Values:
    def apply(node: int, x: jax.Array) -> jax.Array:
        depth = term.inner.depth(node, x)
        return function(x, jax.tree.map(lambda y: lanewise(y, x, depth - 1), per_lane)) if depth else x

    return {node: apply(node, x) for node, x in values.items()}


def _hoist(term: Term, shared: Values, fixed: Values, tile: Tile, keep: jax.Array | None) -> Values:
    lanes = _lane_shape(tile)

    def with_lanes(values: Values, nodes: Any) -> Values:
        bare = [node for node in nodes if node in values and not term.inner.depth(node, values[node])]
        return {**values, **{node: jnp.broadcast_to(values[node], lanes + values[node].shape) for node in bare}}

    def with_guards(values: Values) -> Values:
        return values if keep is None else map_term_lanes(term, guarded, keep, values)

    given = any(term.inner.depth(node, x) for node, x in shared.items())  # by `copy_to_lanes`
    values = {**fixed, **shared}
    used = set(term.varying).intersection([*step.inputs for step in term.hoisted.steps])
    if given or term.size(used) <= _MAX_PER_LANE:
        return stage_by_row(term.hoisted, with_guards(with_lanes(values, term.varying)), len(tile.mask))
    if keep is not None:
        # Copying a network's weights would be slow. Instead a failed subject borrows a healthy lane's data.
        donor = jnp.where(keep, jnp.arange(len(keep)), keep.argmax())
        depths = {node: term.inner.depth(node, x) for node, x in values.items()}
        values = {
            node: x.take(donor, depths[node] - 1, mode="clip") if depths[node] else guarded(x, keep.any())
            for node, x in values.items()
        }
    return with_guards(with_lanes(term.hoisted.stage(values), term.varying))
