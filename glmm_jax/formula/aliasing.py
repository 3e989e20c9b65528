"""Finds the columns of a matrix that are linear combinations of the columns before them."""

from typing import Any

import numpy as np

_ROUNDING = 1e-12  # of the size of the numbers that cancel
_SPREAD = 1e-7  # of the column's own variation
_CHUNK_ROWS = 8192


def aliased_columns(matrix: np.ndarray, gram: np.ndarray | None = None) -> np.ndarray:
    """A mask of the columns to drop, the later of each dependent set. `gram` is X'X, if it is at hand.

    A column is aliased when what the earlier ones leave of it is rounding error, or is negligible beside its spread.
    The spread is taken about the mean of its nonzero entries, so that neither the units nor the origin of x matter,
    in x or in its interaction with a factor.
    """
    width = matrix.shape[1]
    aliased = np.zeros(width, bool)
    if width == 0 or independence(gram_of(matrix) if gram is None else gram) > 1e-10:
        return aliased
    sizes, spreads = np.ones(width), np.zeros(width)
    for j, column in enumerate(matrix.T):
        if len(nonzero := column[column != 0]):
            sizes[j] = np.abs(nonzero).max()
            spreads[j] = np.std(nonzero / sizes[j]) * np.sqrt(len(nonzero))
    triangle = triangle_of(matrix, sizes)
    norms = np.linalg.norm(triangle, axis=0)
    basis = np.zeros((width, len(triangle)))  # orthonormal rows that span the kept columns
    recipes = np.zeros((width, width))  # basis = recipes @ triangle.T
    rank = 0
    for j in range(width):
        residual, recipe = triangle[:, j].copy(), np.eye(1, width, j)[0]
        for _ in range(2):  # Gram-Schmidt twice is orthogonal to rounding
            projection = basis[:rank] @ residual
            residual -= projection @ basis[:rank]
            recipe -= projection @ recipes[:rank]
        length = np.linalg.norm(residual)
        aliased[j] = length <= max(_ROUNDING * (np.abs(recipe) @ norms), _SPREAD * spreads[j])
        if not aliased[j]:
            basis[rank], recipes[rank] = residual / length, recipe / length
            rank += 1
    return aliased


def triangle_of(matrix: np.ndarray, sizes: Any = 1.0) -> np.ndarray:
    """R of X / sizes = QR. It has the lengths and angles of the columns, and needs one chunk of rows at a time."""
    triangle: Any = np.empty((0, matrix.shape[1]))
    for start in range(0, len(matrix), _CHUNK_ROWS):
        triangle = np.linalg.qr(np.vstack([triangle, matrix[start : start + _CHUNK_ROWS] / sizes]), mode="r")
    return triangle


def gram_of(matrix: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return matrix.T @ matrix


def independence(gram: np.ndarray) -> float:
    """The least eigenvalue of the columns' cosines, or 0 where their squares are out of range.

    It settles the usual case by one product. X'X squares the condition number, so it cannot settle the others.
    """
    norms = np.sqrt(np.diag(gram))
    in_range = np.all((norms > 1e-140) & (norms < 1e140))
    return float(np.linalg.eigvalsh(gram / np.outer(norms, norms))[0]) if in_range else 0.0
