"""Working columns that span the same space as the user's, whatever their units, origins and order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from glmm_jax.formula.aliasing import gram_of, independence, triangle_of


@dataclass(frozen=True, eq=False)
class Basis:
    """The user's matrix times `transform` is `columns`, after a column of ones that is not stored if `constant`."""

    transform: np.ndarray
    columns: np.ndarray
    constant: bool

    @property
    def size(self) -> int:
        return self.transform.shape[1]

    def dense(self, rows: Any = slice(None)) -> np.ndarray:
        columns = self.columns[rows]
        return np.column_stack([np.ones(len(columns)), columns]) if self.constant else columns

    def times(self, coefficients: np.ndarray) -> np.ndarray:
        return self.columns @ coefficients[int(self.constant) :] + (coefficients[0] if self.constant else 0)


def name_key(name: str) -> tuple[bool, list[str]]:
    """Sorts the intercept first, and a:b with b:a."""
    return name != "Intercept", sorted(name.split(":"))


def canonical_order(names: tuple[str, ...]) -> np.ndarray:
    return np.array(sorted(range(len(names)), key=lambda j: name_key(names[j])), int)


def whiten(matrix: np.ndarray, order: np.ndarray, weights: np.ndarray | None, gram: np.ndarray | None = None) -> Basis:
    """Gram-Schmidt on the columns `order`, to a weighted mean square of one. `gram` is X'X, if it is at hand."""
    transform = np.zeros((matrix.shape[1], len(order)))
    if len(order):
        weighted = matrix if weights is None else matrix * np.sqrt(weights)[:, None]
        total = len(matrix) if weights is None else weights.sum()
        gram = gram_of(weighted) if gram is None or weights is not None else gram
        transform[order] = np.linalg.inv(_triangle(weighted, order, gram)) * np.sqrt(total)
    constant = len(order) > 0 and bool((matrix[:, order[0]] == 1).all())
    return Basis(transform, matrix @ transform[:, int(constant) :], constant)


def rescale(matrix: np.ndarray, order: np.ndarray) -> Basis:
    """Each column over the typical size of its nonzero entries, for covariances that mixing columns would change."""
    largest = np.abs(matrix).max(0)
    scales = largest * np.sqrt(((matrix / largest) ** 2).sum(0) / np.count_nonzero(matrix, axis=0))
    constant = bool((matrix[:, order[0]] == 1).all())
    stored = order[int(constant) :]
    return Basis(np.diag(1 / scales)[:, order], matrix[:, stored] / scales[stored], constant)


def _triangle(matrix: np.ndarray, order: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """R of QR with a positive diagonal."""
    if independence(gram := gram[np.ix_(order, order)]) > 1e-6:
        return np.linalg.cholesky(gram).T
    triangle = np.linalg.qr(triangle_of(matrix)[:, order], mode="r")
    return triangle * np.sign(np.diag(triangle))[:, None]
