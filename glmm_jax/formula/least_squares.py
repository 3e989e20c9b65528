"""The fixed columns X regressed on the random ones, with the effects' density as the penalty.

U minimises RᵀWR + UᵀU, with R = X - ZΛU. A group that stands for c has c in its rows' weights W and in its penalty.
`solve` takes each term's L, with a first axis for several values, and gives for each value: that minimum; ΛU; and for
each term, ZᵀWR / √c as `(effects, columns of X, levels)`.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from glmm_jax.engine.data import GroupedData
from glmm_jax.formula.model import count_effects, effect_spans
from glmm_jax.formula.sparse_inverse import solve_once
from glmm_jax.formula.submodels import Submodel

_MAX_DENSE = 150  # effects in all; up to here SciPy's sparse matrices cost more than they save

type Solution = tuple[np.ndarray, np.ndarray, list[np.ndarray]]


def _copies(data: GroupedData) -> np.ndarray:
    """The rows of a group of weight zero count for nothing, so any penalty will do."""
    return np.where((weights := np.asarray(data.weights)) > 0, weights, 1)


def products_by_group(columns: list[np.ndarray], blocks: list[np.ndarray], bounds: np.ndarray) -> np.ndarray:
    """`(columns, the blocks' columns, groups)`: sums of products over the rows from each of `bounds` to the next."""
    shape = len(bounds) - 1, len(blocks[0])
    layout = np.arange(shape[1], dtype=np.int32), bounds.astype(np.int32)
    products = np.empty((len(columns), sum(block.shape[1] for block in blocks), shape[0]))
    for row, column in zip(products, columns, strict=True):
        sums = scipy.sparse.csr_array((column, *layout), shape)
        np.concatenate([(sums @ block).T for block in blocks], out=row)
    return products


def solve_by_level(products: Any, factors: list[np.ndarray]) -> Solution:
    """For one factor, whose levels each have a small system of their own."""
    xx, zx, zz = products
    (q, _, levels), count = zx.shape, len(factors[0]) if factors else 1
    ends = np.cumsum([0, *(block.shape[1] for block in factors)]).tolist()
    spans, factor = [slice(*pair) for pair in pairwise(ends)], np.zeros((count, q, q))
    for span, block in zip(spans, factors, strict=True):
        factor[:, span, span] = block

    def times(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
        width = x.shape[-2]
        return (matrix @ x.reshape(*x.shape[:-2], width * levels)).reshape(count, q, width, levels)

    left = factor.swapaxes(1, 2)
    u, matrix = times(left, zx), left[:, None] @ times(left, zz) + np.eye(q)[..., None]
    for k in range(q):  # Gauss-Jordan elimination
        pivot = 1 / matrix[:, k, k, None]
        u[:, k] *= pivot
        matrix[:, k, k + 1 :] *= pivot
        for others in slice(k), slice(k + 1, q):
            shares = matrix[:, others, k, None]
            u[:, others] -= shares * u[:, k, None]
            matrix[:, others, k + 1 :] -= shares * matrix[:, k, None, k + 1 :]
    effects = times(factor, u)
    scores = zx - np.einsum("ijl,rjpl->ripl", zz, effects)
    return xx - (effects @ zx.swapaxes(1, 2)).sum(1), effects, [scores[:, span] for span in spans]


class OneFactor:
    """Levels lie on the last axis."""

    def __init__(self, data: GroupedData, x: np.ndarray, z: list[np.ndarray]) -> None:
        self._x, self._z, self._copies = x, np.hstack([x[:, :0], *z]), _copies(data)
        self._bounds = np.concatenate([data.starts, [len(x)]])

    def cross_products(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """XᵀWX; and for each level, ZᵀWX / √c and ZᵀWZ / c."""
        products = products_by_group([weights * column for column in self._z.T], [self._z, self._x], self._bounds)
        zz, zx = np.split(products, [self._z.shape[1]], axis=1)
        return (self._x.T * weights) @ self._x, zx / self._copies**0.5, zz / self._copies

    solve = staticmethod(solve_by_level)

    def residuals(self, effects: np.ndarray) -> np.ndarray:
        by_row = np.repeat(effects / self._copies**0.5, np.diff(self._bounds), axis=2)
        return self._x - np.einsum("ni,ipn->np", self._z, by_row)


class SeveralFactors:
    """One sparse system over all effects. No determinant is needed, so it need not be factored."""

    def __init__(self, data: GroupedData, x: np.ndarray, z: list[np.ndarray], submodels: dict[str, Submodel]) -> None:
        assert data.factors is not None
        factors, sizes = data.factors, count_effects(submodels)
        order, groups = factors.order(sizes), [effects.term.group for effects in submodels["mean"].effects]
        self._shapes, self._depth = [(len(factors.subject[name]), sizes[name]) for name in order.names], order.depth
        ends = np.cumsum([0, *(levels * q for levels, q in self._shapes)])
        places = {name: np.arange(*ends[k : k + 2]).reshape(self._shapes[k]) for k, name in enumerate(order.names)}
        # For each term, (levels, q): where its effects stand among all.
        self._places = [
            places[name][:, span] for name, span in zip(groups, effect_spans(submodels).values(), strict=True)
        ]
        columns = np.hstack([at[factors.codes[name]] for at, name in zip(self._places, groups, strict=True)])
        copies = np.concatenate([np.repeat(_copies(data)[factors.subject[name]], sizes[name]) for name in order.names])
        entries = (np.hstack(z) / copies[columns] ** 0.5).ravel()
        starts = np.arange(len(x) + 1) * columns.shape[1]
        self._x, self._z = x, scipy.sparse.csr_array((entries, columns.ravel(), starts), (len(x), ends[-1]))

    def cross_products(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        weighted, zz = self._x * weights[:, None], (self._z.T @ (scipy.sparse.diags_array(weights) @ self._z)).tocsr()
        return self._x.T @ weighted, self._z.T @ weighted, zz.toarray() if zz.shape[0] <= _MAX_DENSE else zz

    def solve(self, products: Any, factors: list[np.ndarray]) -> Solution:
        found = [self._solve(products, blocks) for blocks in zip(*factors, strict=True)]
        information, effects, scores = map(np.array, zip(*found, strict=True))
        return information, effects, [np.moveaxis(scores[:, at], 1, -1) for at in self._places]

    def _solve(self, products: Any, blocks: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
        xx, zx, zz = products
        factor = self._factor(blocks, dense := isinstance(zz, np.ndarray))
        right, matrix = factor.T @ zx, factor.T @ (zz @ factor)
        try:
            if dense:
                u = np.linalg.solve(matrix + np.eye(len(zx)), right)
            else:
                u = solve_once((matrix + scipy.sparse.eye_array(len(zx))).tocsr(), self._shapes, self._depth, right)
        except ValueError:  # the parameters are so extreme that rounding or overflow has won
            u = np.nan * right
        effects = factor @ u
        scores = zx - zz @ effects
        return xx - zx.T @ effects - effects.T @ scores + u.T @ u, effects, scores

    def _factor(self, blocks: tuple[np.ndarray, ...], dense: bool) -> Any:
        """Λ, with a term's L once for each level."""
        size, pairs = self._z.shape[1], zip(self._places, blocks, strict=True)
        if dense:
            factor = np.zeros((size, size))
            for at, block in pairs:
                factor[at[:, :, None], at[:, None]] = block
            return factor
        parts = [np.broadcast_arrays(block, at[:, :, None], at[:, None]) for at, block in pairs]
        values, rows, columns = (np.concatenate(part, axis=None) for part in zip(*parts, strict=True))
        return scipy.sparse.csr_array((values, (rows, columns)), (size, size))

    def residuals(self, effects: np.ndarray) -> np.ndarray:
        return self._x - self._z @ effects
