"""Covariance structures of random effects, as b = L u with u standard normal.

Every boundary (a zero variance, a perfect correlation) lies at a finite theta, where L is smooth.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from glmm_jax.engine.bijections import namespace

from ._names import look_up

type Entries = dict[tuple[int, int], Array]


@dataclass(frozen=True)
class Covariance(ABC):
    """A structure for `size` effects. `theta` is an unconstrained vector."""

    size: int
    name: ClassVar[str]
    triangular: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"A covariance needs a size of 1 or more, not {self.size}.")

    @abstractmethod
    def start(self, sd: float = 1.0) -> np.ndarray:
        """The theta of independent effects with standard deviation `sd`."""

    def other_starts(self, sd: float = 1.0) -> list[np.ndarray]:
        """Dispersed starts, for when a maximum may be only local: a wide one, and some near parts of the boundary."""
        return [self.start(12 * sd), *(self._near_boundary(sd) if self.size > 1 else [])]

    @abstractmethod
    def _near_boundary(self, sd: float) -> list[np.ndarray]: ...

    @abstractmethod
    def _factor(self, theta: Any) -> Any:
        """L by whole-array operations, so that compiling it takes no longer for many effects than for few."""

    def _entries(self, theta: Array) -> Entries:
        factor = self._factor(theta)
        return {(i, j): factor[i, j] for i in range(self.size) for j in range(i + 1 if self.triangular else self.size)}

    @cached_property
    def n_parameters(self) -> int:
        return self.start().size

    def _checked(self, theta: Any) -> Any:
        theta = theta if isinstance(theta, np.ndarray) else jnp.asarray(theta)
        if theta.shape != (self.n_parameters,):
            raise ValueError(f"theta for {self} must have shape ({self.n_parameters},), not {theta.shape}.")
        return theta

    def entries(self, theta: Any) -> Entries:
        """The entries of L that are not structurally zero, by (row, column)."""
        return self._entries(self._checked(theta))

    def factor(self, theta: Any) -> Any:
        """The square matrix L; in NumPy if `theta` is."""
        return self._factor(self._checked(theta))

    def apply(self, theta: Any, u: Any) -> list[Array]:
        """L u as a list of scalars."""
        entries, indices = self.entries(theta), range(self.size)
        return [reduce(add, (entries[i, j] * u[j] for j in indices if (i, j) in entries)) for i in indices]

    def loadings(self, theta: Any, z: Any, scale: Any = 1.0) -> list[Array]:
        """(scale L)ᵀ z as a list of scalars: z · b = loadings · u, and the loadings do not depend on u."""
        entries, indices = {place: scale * entry for place, entry in self.entries(theta).items()}, range(self.size)
        return [reduce(add, (entries[i, j] * z[i] for i in indices if (i, j) in entries)) for j in indices]

    def matrix(self, theta: Any) -> Array:
        """The covariance L Lᵀ."""
        factor = self.factor(theta)
        return factor @ factor.T

    def standard_deviations(self, theta: Any) -> Array:
        return jnp.sqrt(jnp.diagonal(self.matrix(theta)))

    def correlations(self, theta: Any) -> Array:
        """The correlation matrix, with NaN off the diagonal where a variance is zero."""
        sd = self.standard_deviations(theta)
        return jnp.where(jnp.eye(self.size, dtype=bool), 1, self.matrix(theta) / jnp.outer(sd, sd))


class Unstructured(Covariance):
    """Any covariance. theta is the lower triangle of L, row by row."""

    name = "us"

    def start(self, sd: float = 1.0) -> np.ndarray:
        return sd * np.eye(self.size)[np.tril_indices(self.size)]

    def _near_boundary(self, sd: float) -> list[np.ndarray]:
        # Nearly of rank one, in four directions that are evenly spread in the plane of each pair of effects in turn.
        factors = np.tile(0.1 * sd * np.eye(self.size), (4, 1, 1))
        angles, k = np.pi / 8 * np.array([[1], [3], [5], [7]]), np.arange(self.size)
        factors[:, :, 0] = 2 * sd * np.cos((2 * (k // 2) + 1) * angles - k % 2 * np.pi / 2)
        return [factor[np.tril_indices(self.size)] for factor in factors]

    def _factor(self, theta: Any) -> Any:
        i, j = np.indices((self.size, self.size))
        return namespace(theta).tril(theta[i * (i + 1) // 2 + j])

    def _entries(self, theta: Array) -> Entries:
        return {(i, j): theta[i * (i + 1) // 2 + j] for i in range(self.size) for j in range(i + 1)}


class Diagonal(Covariance):
    """Independent effects. theta holds their standard deviations, up to sign."""

    name = "diag"

    def start(self, sd: float = 1.0) -> np.ndarray:
        return np.full(self.size, float(sd))

    def _near_boundary(self, sd: float) -> list[np.ndarray]:
        return list(sd * (0.1 + 2 * np.eye(min(self.size, 4), self.size)))

    def _factor(self, theta: Any) -> Any:
        return namespace(theta).diag(theta)

    def _entries(self, theta: Array) -> Entries:
        return {(i, i): theta[i] for i in range(self.size)}


class CompoundSymmetry(Covariance):
    """A standard deviation per effect and one correlation, from -1 / (size - 1) to 1.

    theta is the mean standard deviation (up to sign), size - 1 angles that share it out, and an angle for the
    correlation. A free sign on each standard deviation would let the correlations differ in sign.
    """

    name = "cs"
    triangular = False

    def start(self, sd: float = 1.0) -> np.ndarray:
        shares = [math.acos(left**-0.5) for left in range(self.size, 1, -1)]
        return np.array([sd, *shares, *shares[:1]], float)

    def _near_boundary(self, sd: float) -> list[np.ndarray]:
        # Strong correlations of either sign, with even standard deviations and with uneven ones.
        shares = np.vstack([np.ones(self.size), np.random.default_rng(0).exponential(size=(3, self.size))])
        left = np.cumsum(shares[:, ::-1], axis=1)[:, ::-1]
        angles = np.arccos(np.sqrt(shares / left))[:, :-1]
        return [np.array([sd, *row, correlation]) for row in angles for correlation in (0.3, 1.45)]

    def _factor(self, theta: Any) -> Any:
        q, xp = self.size, namespace(theta)
        if q == 1:
            return theta[:, None]
        left = xp.cumprod(xp.append(q * theta[0], xp.sin(theta[1:q]) ** 2))
        sds = left * xp.append(xp.cos(theta[1:q]) ** 2, 1)
        # The correlation matrix has eigenvalue along² on the vector of ones and across² beside it; their trace is q.
        along, across = math.sqrt(q) * xp.cos(theta[q]), math.sqrt(q / (q - 1)) * xp.sin(theta[q])
        common = (along - across) / q
        return sds[:, None] * (common + across * xp.eye(q, dtype=sds.dtype))


class Autoregressive(Covariance):
    """One standard deviation |theta[0]|, and correlation sin(theta[1])^k between effects k steps apart."""

    name = "ar1"

    def start(self, sd: float = 1.0) -> np.ndarray:
        return np.array([sd, 0.0][: self.size], float)

    def _near_boundary(self, sd: float) -> list[np.ndarray]:
        return [np.array([sd, angle]) for angle in (1.3, -1.3)]

    def _factor(self, theta: Any) -> Any:
        q, xp = self.size, namespace(theta)
        if q == 1:
            return theta[:, None]
        first = xp.cumprod(xp.append(theta[0], xp.full(q - 1, xp.sin(theta[1]))))
        i, j = np.indices((q, q))
        return xp.tril(first[abs(i - j)] * xp.where(j == 0, 1, xp.cos(theta[1])))


_STRUCTURES: dict[str, Any] = {kind.name: kind for kind in (Unstructured, Diagonal, CompoundSymmetry, Autoregressive)}


def get_covariance(name: str, size: int) -> Covariance:
    """The structure "us", "diag", "cs" or "ar1" for `size` effects."""
    return look_up("covariance", name, _STRUCTURES, {"unstructured": "us", "diagonal": "diag"})(size)
