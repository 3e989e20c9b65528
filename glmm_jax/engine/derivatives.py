"""Helpers for custom derivative rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def guard(keep: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with its derivatives cut where `keep` is false.

    Masking an output is not enough: its zero cotangent times a NaN partial derivative is NaN. Selecting at the input
    discards that NaN before it is summed with other subjects' gradients.
    """
    return x


@guard.defjvp
def _guard_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    keep, x = primals
    return guard(keep, x), jnp.where(keep, tangents[1], 0)


def already(known: jax.Array, x: jax.Array) -> jax.Array:
    """`known`, which equals `x`, with the derivatives of `x`. The compiler would compute both."""
    return _already(known, x) if is_float(x) and known is not x else x


@jax.custom_jvp
def _already(known: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(known, x.shape)


_already.defjvp(lambda primals, tangents: (_already(*primals), tangents[1]))


def perturbed(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array], Callable[[list[Any]], Any]]:
    """The leaves that really move, their tangents, and a function that puts new values back in their places.

    Differentiating the rest would waste time, and could give 0 × inf, as for the square root of a time of zero.
    """
    positions = moving_positions(tangents)
    return picked(primals, positions), picked(tangents, positions), replacing(primals, positions)


def moving_positions(tangents: Any) -> list[int]:
    return [k for k, dot in enumerate(jax.tree.leaves(tangents)) if not isinstance(dot, SymbolicZero) and is_float(dot)]


def picked(tree: Any, positions: list[int]) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [leaves[k] for k in positions]


def replacing(tree: Any, positions: list[int]) -> Callable[[list[Any]], Any]:
    """A function from new values for the leaves at `positions` to the whole tree."""
    leaves, structure = jax.tree.flatten(tree)

    def rebuild(values: list[Any]) -> Any:
        new = dict(zip(positions, values, strict=True))
        return jax.tree.unflatten(structure, [new.get(k, leaf) for k, leaf in enumerate(leaves)])

    return rebuild


def in_one_pass(function: Callable[[Any], tuple[jax.Array, Any]]) -> Callable[[Any], tuple[jax.Array, Any]]:
    """Differentiate a scalar by finding its gradient along with its value, so nothing is kept or recomputed later.

    `function` returns the scalar and something without derivatives, and must capture nothing that has them.
    """

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> Any:
        moving, dots, rebuild = perturbed(primals[0], tangents[0])
        (value, rest), gradient = jax.value_and_grad(lambda moving: function(rebuild(moving)), has_aux=True)(moving)
        change = sum(((slope * dot).sum() for slope, dot in zip(gradient, dots, strict=True)), jnp.zeros_like(value))
        return (value, rest), (change, jax.tree.map(zero_tangent, rest))

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def zero_tangent(x: jax.Array) -> Any:
    return jnp.zeros_like(x) if is_float(x) else np.zeros(x.shape, jax.dtypes.float0)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def lanewise(per_lane: jax.Array, x: jax.Array, axis: int = 0) -> jax.Array:
    """`per_lane`, shaped to broadcast along `axis` of `x`."""
    return per_lane.reshape(per_lane.shape + (1,) * (x.ndim - axis - 1))


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane between two pytrees with lanes first."""
    return jax.tree.map(lambda a, b: jnp.where(lanewise(condition, a), a, b), if_true, if_false)
