"""The inverse of the effects' sparse curvature, applied without being formed.

The engine eliminates in the same order, but inside a program that takes seconds to compile for each design, and offers
only the blocks of single levels. Prediction and REML need products with arbitrary sparse rows and columns.
"""

from collections.abc import Sequence

import numpy as np
import scipy

_DENSE_CELLS = 2**22
_USUAL_ITERATIONS = 40


class Inverse:
    """H⁻¹, for H = [[D, B], [Bᵀ, C]] over grouping factors whose `shapes` are (levels, q).

    The first factor's D is block diagonal, and eliminating it leaves S = C - Bᵀ D⁻¹ B. Under nesting the next factor's
    part of S is block diagonal again; what crossing leaves is dense. With D⁻¹ = R Rᵀ and E = D⁻¹ B,
    H⁻¹ = [R; 0] [R; 0]ᵀ + [-E; I] S⁻¹ [-E; I]ᵀ.
    """

    def __init__(self, matrix: scipy.sparse.csr_array, shapes: Sequence[tuple[int, int]]) -> None:
        (levels, q), *others = shapes
        self._size = size = levels * q
        first = (matrix[:size, :size] if others else matrix).tocoo()
        self._rest: Inverse | None = None
        if (first.row // q != first.col // q).any():
            self._size = matrix.shape[0]
            self._root = scipy.linalg.solve_triangular(scipy.linalg.cholesky(matrix.toarray()), np.eye(self._size))
            return
        blocks = np.zeros((levels, q, q))
        blocks[first.row // q, first.row % q, first.col % q] = first.data
        roots = np.linalg.inv(np.linalg.cholesky(blocks)).transpose(0, 2, 1)
        self._root = scipy.sparse.bsr_array((roots, np.arange(levels), np.arange(levels + 1)), (size, size)).tocsr()
        if others:
            whitened = self._root.T @ matrix[:size, size:]
            self._coupling = self._root @ whitened
            self._rest = Inverse((matrix[size:, size:] - whitened.T @ whitened).tocsr(), others)

    def solve(self, right: np.ndarray) -> np.ndarray:
        first, rest = right[: self._size], right[self._size :]
        solved = self._root @ (self._root.T @ first)
        return solved if self._rest is None else self._join(solved, self._rest.solve(rest - self._coupling.T @ first))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Columns of covariance H⁻¹, from standard normal ones."""
        first = self._root @ noise[: self._size]
        return first if self._rest is None else self._join(first, self._rest.colour(noise[self._size :]))

    def _join(self, first: np.ndarray, rest: np.ndarray) -> np.ndarray:
        return np.concatenate([first - self._coupling @ rest, rest])

    def variances(self, rows: scipy.sparse.csr_array) -> np.ndarray:
        """aᵀ H⁻¹ a for each row a."""
        if self._rest is not None:
            first, rest = rows[:, : self._size], rows[:, self._size :]
            return ((first @ self._root) ** 2).sum(1) + self._rest.variances(rest - first @ self._coupling)
        step = max(_DENSE_CELLS // self._size, 1) if isinstance(self._root, np.ndarray) else rows.shape[0]
        return np.concatenate([((rows[k : k + step] @ self._root) ** 2).sum(1) for k in range(0, rows.shape[0], step)])


def solve_once(
    matrix: scipy.sparse.csr_array, shapes: Sequence[tuple[int, int]], depth: int, right: np.ndarray
) -> np.ndarray:
    """H⁻¹ `right`, for a few columns. Factors from `depth` on are crossed, and make a dense block.

    Conjugate gradients on S may spend as long as that block's factorisation would, which follows if they fail.
    """
    size, side = shapes[0][0] * shapes[0][1], sum(levels * q for levels, q in shapes[depth:])
    affordable = int(side**3 / 10 / (matrix.nnz + 50_000) / max(right.shape[1], 1))
    if affordable < _USUAL_ITERATIONS:
        return Inverse(matrix, shapes).solve(right)
    top = matrix[:size]
    first, coupling, rest = Inverse(top[:, :size], shapes[:1]), top[:, size:], matrix[size:, size:]
    transposed, scale = coupling.T, scipy.sparse.diags_array(1 / rest.diagonal())
    schur = scipy.sparse.linalg.LinearOperator(
        rest.shape, lambda x: rest @ x - transposed @ first.solve(coupling @ x), dtype=float
    )
    solved = right[size:] - transposed @ first.solve(right[:size])
    for column in solved.T:
        column[:], failed = scipy.sparse.linalg.cg(schur, column.copy(), rtol=1e-12, maxiter=affordable, M=scale)
        if failed:
            return Inverse(matrix, shapes).solve(right)
    return np.concatenate([first.solve(right[:size] - coupling @ solved), solved])
