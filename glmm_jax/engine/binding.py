"""Put a model, parameters and data together: trace the user's functions, check them, and lay out the tiles."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine import lapack, tiling
from glmm_jax.engine.curvature import Dense, Unrolled
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.derivatives import is_float, replacing
from glmm_jax.engine.factors import Order
from glmm_jax.engine.graph_layout import dense_sides, graph_blocks
from glmm_jax.engine.integrand import Integrand, Parts
from glmm_jax.engine.joint import JointIntegrand
from glmm_jax.engine.model import Model
from glmm_jax.engine.pure import around
from glmm_jax.engine.status import IntegrationWarning
from glmm_jax.engine.terms import Term, stage
from glmm_jax.engine.tracing import MAX_UNROLLED, trace

_NUMBERS_PER_ROW = 128  # what a tile may hold for each row of its budget in per-subject matrices and weights
_FEW_PARAMETERS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Piece:
    """The subjects that share one tile shape: their code, their layout and the inputs of the code's shared stage."""

    integrand: Integrand = field(metadata={"static": True})
    block: tiling.Block = field(metadata={"static": True})
    inputs: Parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """With several factors, `to_effects` and `default_start` are dicts, and `order` is that of elimination."""

    pieces: tuple[Piece, ...]
    to_effects: Any
    default_start: Any
    order: Order | None = field(default=None, metadata={"static": True})

    def effects(self, modes: Any) -> Any:
        """Modes on the user's scale."""
        return jax.tree.map(lambda u, to_effects: jax.vmap(to_effects)(u), modes, self.to_effects)


def bind(model: Model, params: Any, data: GroupedData, reusable: bool = False) -> Problem:
    """Trace all but `Pure` functions anew, so that no closure's values go stale. Compiled code is found by content.

    `reusable` asks for tiles whose shape does not depend on how many subjects there are.
    """
    check_arguments(model, data)
    if data.dtype == np.float64 and not jax.enable_x64.value:
        raise RuntimeError(
            'JAX is in 32-bit mode. Call jax.config.update("jax_enable_x64", True) first, '
            "or choose single precision with gj.group(..., dtype=jnp.float32)."
        )
    dtype, order, q = data.dtype, elimination_order(model, data), model.coordinates.size
    arrays, rebuild = _separate(params, dtype)
    algebra = Unrolled(q) if q <= MAX_UNROLLED else Dense(q)
    layouts = [model.layout[name] for name in order.names] if order else [model.layout]
    shapes = [[()] * part.size if q <= MAX_UNROLLED else [(part.size,)] for part in layouts]
    effects = [[jax.ShapeDtypeStruct(shape, dtype) for shape in part] for part in shapes]

    def entries(tree: Any, *leading: int) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape[1:]), leaf.dtype), tree)

    def flat(u: list[jax.Array]) -> jax.Array:
        return jnp.stack(u) if q <= MAX_UNROLLED else u[0]

    def table(subject: Any) -> dict[str, Any]:
        return {} if data.subjects is None else {"subject": subject}

    def density(k: int, function: Any, arrays: list[jax.Array], u: list[jax.Array], subject: Any) -> jax.Array:
        given = {"params": rebuild(arrays), "b": layouts[k].to_effects(flat(u)), **table(subject)}
        name = f"log_density[{order.names[k]!r}]" if order else "log_density"
        total = call_scalar(function, name, given) + layouts[k].log_jacobian(flat(u))
        if model.subject_term is not None:
            total += call_scalar(model.subject_term, "subject_term", given)
        return total.astype(dtype)

    def likelihood(function: Any, arrays: list[jax.Array], u: list[list[jax.Array]], rest: Any) -> jax.Array:
        rows = dict(zip(("rows", "mask"), rest[0], strict=True)) if model.whole_subjects else {"row": rest[0]}
        b = [layout.to_effects(flat(part)) for layout, part in zip(layouts, u, strict=True)]
        given = {"params": rebuild(arrays), "b": dict(zip(order.names, b, strict=True)) if order else b[0]}
        return call_scalar(function, "log_likelihood", given | rows | table(rest[1])).astype(dtype)

    keys = tuple(layout.key for layout in layouts)
    plain = all(keys) and model.subject_term is None and len(arrays) == len(jax.tree.leaves(params))
    key = (jax.tree.structure(params), keys, order and order.names, model.whole_subjects) if plain else None
    subject, budget = entries(data.subjects), tiling.rows_per_tile()
    densities: Any = model.log_density
    priors = [
        stage(around(function, partial(density, k), key and (key, k)), arrays, effects[k], subject, unroll_data=True)
        for k, function in enumerate([densities[name] for name in order.names] if order else [densities])
    ]

    def staged(rows: Any) -> tuple[Parts, Parts]:
        function = around(model.log_likelihood, likelihood, key)
        parts = *priors, stage(function, arrays, effects, (rows, subject), unroll_data=not model.whole_subjects)
        terms, inputs = Parts(*(term for term, _ in parts)), Parts(*(values for _, values in parts))
        _check_code(terms, inputs, dtype)
        return terms, inputs

    def piece(rows: Any, layout: Callable[..., tiling.Block], *shape: Any) -> Piece:
        terms, inputs = staged(rows)
        per_slot = 4 * q * q + sum(term.size(set(term.varying).intersection(term.inner.inputs)) for term in terms)
        batches = [lapack.max_batch(lapack.largest_side(term), q) for term in terms]
        # Every tile is as long as the largest subject.
        numbers = _NUMBERS_PER_ROW * max(budget, data.size_classes[0][0])
        slots = min(max(numbers // per_slot, 1), lapack.max_batch(q * (q > MAX_UNROLLED)), *batches)
        room = tiling.Room(budget if model.whole_subjects else min(budget, batches[1]), slots)
        cheap = not model.whole_subjects and _is_cheap(terms, q)
        block = layout(*shape, tiling.reusable(room, cheap, q) if reusable else room)
        return Piece(Integrand(terms, algebra, model.whole_subjects, data.has_empty_subjects), block, inputs)

    if order:
        terms, inputs = staged(entries(data.rows))
        joint = JointIntegrand(terms, algebra, False, False, order)
        rows = min(budget, _NUMBERS_PER_ROW * budget // q**2)
        blocks = graph_blocks(data.factors, order, rows, reusable and _is_cheap(terms, q))
        pieces = [Piece(joint, block, inputs) for block in blocks]
    elif model.whole_subjects:
        pieces = [
            piece((entries(data.rows, width), jax.ShapeDtypeStruct((width,), bool)), tiling.unsplit_block, width, *rest)
            for width, *rest in tiling.whole_subject_classes(data.size_classes)
        ]
    else:
        pieces = [piece(entries(data.rows), tiling.row_block, data.size_classes)]
    starts = jax.tree.map(lambda part: part.start.astype(dtype), model.layout)
    to_effects = jax.tree.map(lambda part, start: trace(part.to_effects, start), model.layout, starts)
    return Problem(tuple(pieces), to_effects, starts, order)


def _is_cheap(terms: Parts, effects: int) -> bool:
    def cheap(term: Term) -> bool:
        loops = not (term.hoisted.primitives | term.inner.primitives).isdisjoint({"while", "scan"})
        return not loops and not lapack.largest_side(term) and term.size(term.varying) <= _FEW_PARAMETERS

    return effects <= MAX_UNROLLED and all(map(cheap, terms))


def elimination_order(model: Model, data: GroupedData) -> Order | None:
    """None for one grouping factor. Refuses a dense part that is too large."""
    if data.factors is None:
        return None
    order = data.factors.order({name: part.size for name, part in model.layout.items()})
    dense_sides(data.factors, order)
    return order


def check_arguments(model: Any, data: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a gj.Model, not {type(model).__name__}.")
    if not isinstance(data, GroupedData):
        raise TypeError(f"data must come from gj.group(rows, by=labels), not be a {type(data).__name__}.")
    if model.subject_term is not None and data.subjects is None:
        raise ValueError("The model has a subject_term, so the data need a table: gj.group(..., subjects=table).")
    densities = sorted(model.log_density) if isinstance(model.log_density, dict) else None
    if densities != (factors := data.factors and list(data.factors.codes)):
        found = [f"the keys {names}" if names else "no dict" for names in (densities, factors)]
        raise ValueError(
            "With several grouping factors, log_density, effects and by= must be dicts under the same keys. "
            f"Here log_density has {found[0]} and by= has {found[1]}."
        )


def _separate(params: Any, dtype: np.dtype) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The arrays and floats of `params` at the working precision, and a way to put them back among the rest."""
    leaves = jax.tree.leaves(params)

    def promote(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return leaf.astype(dtype) if is_float(leaf) and leaf.dtype != dtype else leaf

    numeric = [k for k, leaf in enumerate(leaves) if is_numeric(leaf) and not isinstance(leaf, int)]
    return [promote(leaves[k]) for k in numeric], replacing(params, numeric)


def is_numeric(leaf: Any) -> bool:
    if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array):
        return np.asarray(leaf).dtype.kind in "biuf"
    return isinstance(leaf, jax.Array | float | int)


def call_scalar(function: Any, name: str, arguments: dict[str, Any]) -> jax.Array:
    """Call one of the user's functions, and explain the usual mistakes."""
    try:
        result = function(*arguments.values())
    except TypeError:
        try:
            inspect.signature(function).bind(*arguments.values())
        except TypeError:
            raise TypeError(f"{name} must take ({', '.join(arguments)}) for this model and these data.") from None
        raise
    if not is_numeric(result) or jnp.shape(result) != ():
        found = f"an array of shape {jnp.shape(result)}" if is_numeric(result) else type(result).__name__
        raise ValueError(f"{name} must return a scalar, but returned {found}. Sum the terms, or index b, as in b[0].")
    return jnp.asarray(result)


def _check_code(terms: Parts, inputs: Parts, dtype: np.dtype) -> None:
    for name, term, values in zip([*["log_density"] * (len(terms) - 1), "log_likelihood"], terms, inputs, strict=True):
        if "custom_vjp_call" in term.inner.primitives:
            raise TypeError(
                f"{name} uses a jax.custom_vjp function of the effects, which has no forward-mode derivative and so "
                "gives no curvature. With diffrax, pass adjoint=diffrax.DirectAdjoint() and throw=False to "
                "diffeqsolve; otherwise write the rule with jax.custom_jvp."
            )
        types = [term.inner.types[node] for step in term.shared.steps if not step.inputs for node in step.outputs]
        if dtype == np.float64 and any(is_float(x) and x.dtype != dtype for x in (*values.values(), *types)):
            warnings.warn(
                f"{name} has captured float32 arrays, which limit the result to single precision. Build them with "
                'NumPy, or call jax.config.update("jax_enable_x64", True) before creating them.',
                IntegrationWarning,
                stacklevel=2,
            )
