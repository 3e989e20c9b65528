"""Linear algebra on the curvature H = -∇²h of every lane: written out for a few effects, by LAPACK for many.

Both forms hold a vector as a tuple of arrays with lanes first, and both give the upper triangular root A = R⁻ᵀ of
H⁻¹ = A Aᵀ, where H = R Rᵀ.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from glmm_jax.engine import fast_math
from glmm_jax.engine.derivatives import lanewise, select

type Vector = tuple[jax.Array, ...]


class Factor(NamedTuple):
    root: Any
    log_det: jax.Array
    volume: jax.Array
    definite: jax.Array  # where false, the other fields are finite but meaningless


class Ascent(NamedTuple):
    """A direction in which h rises: Newton's where H is positive definite."""

    step: Vector
    slope: jax.Array  # gradient · step; for Newton's step, the squared Newton decrement
    volume: jax.Array  # |H|^(-1/2) or a root of it, to see whether H has settled; 0 unless H is positive definite


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return reduce(add, terms)


def _floor(diagonal: jax.Array) -> jax.Array:
    """A pivot below this is rounding error."""
    return 16 * jnp.finfo(diagonal.dtype).eps * jnp.abs(diagonal)


def safe_pivot(pivot: jax.Array, diagonal: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A positive pivot of about the same size, and whether the true one was positive."""
    good = pivot > _floor(diagonal)
    pivot = jnp.where(good, pivot, jnp.maximum(-pivot, 1e-3 * jnp.abs(diagonal)))
    return jnp.where(pivot <= 0, 1, pivot), good


def push(whitened: jax.Array, negative: jax.Array) -> jax.Array:
    """Go at least one unit along a direction of negative curvature, which leaves a saddle or a minimum."""
    return jnp.where(negative, jnp.where(whitened < 0, -1, 1) * jnp.maximum(jnp.abs(whitened), 1), whitened)


class Algebra(Protocol):
    """All that the search, the implicit derivative and Laplace's formula need to know of the structure of H."""

    @property
    def size(self) -> Any:
        """Each slot's number of effects."""

    def from_modes(self, modes: Any) -> Vector:
        """From `(slots, q)`, or with several factors from `(nodes, q)` for each."""

    def to_modes(self, vector: Vector) -> Any: ...

    def to_entries(self, per_slot: jax.Array, vector: Vector) -> Vector:
        """A number for each slot, shaped to go with the entries of `vector`."""

    def to_levels(self, per_slot: jax.Array) -> Any:
        """The same, to go with the first axes of the modes."""

    def dot(self, a: Vector, b: Vector) -> jax.Array: ...

    def ascent(self, gradient: Vector, curvature: Any) -> Ascent: ...

    def factor(self, curvature: Any) -> Factor: ...

    def solve(self, curvature: Any, vector: Vector) -> Vector: ...

    def spread(self, root: Any) -> Vector: ...


class _BlockDiagonal:
    """One grouping factor: a block for each lane."""

    def from_modes(self: Any, modes: jax.Array) -> Vector:
        return self.from_array(modes.T)

    def to_modes(self: Any, vector: Vector) -> jax.Array:
        return self.to_array(vector).T

    def to_entries(self, per_slot: jax.Array, vector: Vector) -> Vector:
        return tuple(lanewise(per_slot, x) for x in vector)

    def to_levels(self, per_slot: jax.Array) -> jax.Array:
        return per_slot

    def solve(self: Any, curvature: Any, vector: Vector) -> Vector:
        root = self.factor(curvature).root
        return self.colour(root, self.whiten(root, vector))


@dataclass(frozen=True)
class Unrolled(_BlockDiagonal):
    """One array for each entry. H is its lower triangle, row by row; the root is held by columns."""

    size: int

    def from_array(self, array: jax.Array) -> Vector:
        """From `(size, lanes)`."""
        return tuple(array[i] for i in range(self.size))

    def to_array(self, vector: Vector) -> jax.Array:
        return jnp.stack(vector)

    def dot(self, a: Vector, b: Vector) -> jax.Array:
        return _total(x * y for x, y in zip(a, b, strict=True))

    def identity(self, like: jax.Array) -> Any:
        """The root of the identity for each lane of `like`."""
        return tuple(tuple(jnp.full_like(like, i == j) for i in range(j + 1)) for j in range(self.size))

    def _factor(self, curvature: Any) -> tuple[Factor, list[jax.Array]]:
        """Cholesky with each pivot replaced by its size, and where the first bad pivot is."""
        lower: list[list[jax.Array]] = []
        root: list[tuple[jax.Array, ...]] = []
        first_bad = []
        definite = jnp.ones(curvature[0].shape, bool)
        for i in range(self.size):
            entries = curvature[i * (i + 1) // 2 :]
            row: list[jax.Array] = []
            for j in range(i):
                row.append((entries[j] - sum(row[k] * lower[j][k] for k in range(j))) * root[j][j])
            pivot, good = safe_pivot(entries[i] - sum(entry * entry for entry in row), entries[i])
            first_bad.append(definite & ~good)
            definite &= good
            inverse = lax.rsqrt(pivot)
            lower.append(row)
            root.append((*(-inverse * _total(row[k] * root[k][j] for k in range(j, i)) for j in range(i)), inverse))
        volume = reduce(mul, (column[-1] for column in root))
        return Factor(tuple(root), -2 * fast_math.log(volume), volume, definite), first_bad

    def factor(self, curvature: Any) -> Factor:
        return self._factor(curvature)[0]

    def whiten(self, root: Any, vector: Vector) -> Vector:
        """Aᵀ v."""
        return tuple(_total(entry * v for entry, v in zip(column, vector, strict=False)) for column in root)

    def colour(self, root: Any, vector: Vector) -> Vector:
        """A v."""
        return tuple(_total(root[j][i] * vector[j] for j in range(i, self.size)) for i in range(self.size))

    def spread(self, root: Any) -> Vector:
        """The square roots of the diagonal of H⁻¹."""
        return tuple(jnp.sqrt(_total(root[j][i] ** 2 for j in range(i, self.size))) for i in range(self.size))

    def ascent(self, gradient: Vector, curvature: Any) -> Ascent:
        factor, first_bad = self._factor(curvature)
        whitened = self.whiten(factor.root, gradient)
        pushed = tuple(map(push, whitened, first_bad, strict=True))
        volume = jnp.where(factor.definite, factor.volume, 0)
        return Ascent(self.colour(factor.root, pushed), self.dot(whitened, pushed), volume)


@dataclass(frozen=True)
class Dense(_BlockDiagonal):
    """A vector is one `(lanes, size)` array; H and the root are `(lanes, size, size)`."""

    size: int

    def from_array(self, array: jax.Array) -> Vector:
        return (array.T,)

    def to_array(self, vector: Vector) -> jax.Array:
        return vector[0].T

    def dot(self, a: Vector, b: Vector) -> jax.Array:
        return (a[0] * b[0]).sum(-1)

    def identity(self, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.eye(self.size, dtype=like.dtype), (len(like), self.size, self.size))

    def _volume(self, log_det: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * log_det / self.size)

    def cholesky(self, curvature: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        lower = jnp.linalg.cholesky(curvature)
        pivots = jnp.diagonal(lower, axis1=1, axis2=2) ** 2
        return lower, jnp.log(pivots).sum(-1), (pivots > _floor(jnp.diagonal(curvature, axis1=1, axis2=2))).all(-1)

    def factor(self, curvature: jax.Array) -> Factor:
        identity = self.identity(curvature)
        definite = self.cholesky(lax.stop_gradient(curvature))[2]
        lower, log_det, _ = self.cholesky(select(definite, curvature, identity))
        root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True, transpose_a=True)
        return Factor(root, log_det, self._volume(log_det), definite)

    def whiten(self, root: jax.Array, vector: Vector) -> Vector:
        return ((root * vector[0][:, :, None]).sum(1),)

    def colour(self, root: jax.Array, vector: Vector) -> Vector:
        return (jnp.einsum("tij,tj->ti", root, jnp.broadcast_to(vector[0], root.shape[:2])),)

    def spread(self, root: jax.Array) -> Vector:
        return (jnp.sqrt((root**2).sum(-1)),)

    def ascent(self, gradient: Vector, curvature: jax.Array) -> Ascent:
        lower, log_det, definite = self.cholesky(curvature)
        newton = jax.scipy.linalg.cho_solve((lower, True), gradient[0][..., None])[..., 0]
        finite = jnp.isfinite(curvature).all((1, 2))

        def by_eigenvalues() -> jax.Array:
            values, vectors = jnp.linalg.eigh(select(finite, curvature, jnp.zeros_like(curvature)))
            sizes = jnp.maximum(jnp.abs(values), 1e-6 * jnp.abs(values).max(-1, keepdims=True))
            root = vectors / jnp.sqrt(jnp.where(sizes > 0, sizes, 1))[:, None, :]
            pushed = push(self.whiten(root, gradient)[0], jnp.arange(self.size) == 0)
            return select(definite | ~finite, newton, self.colour(root, (pushed,))[0])

        step = (lax.cond((definite | ~finite).all(), lambda: newton, by_eigenvalues),)
        return Ascent(step, self.dot(gradient, step), jnp.where(definite, self._volume(log_det), 0))
