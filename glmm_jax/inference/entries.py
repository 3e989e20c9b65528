"""The numbers that a fit reports, as one vector: all that intervals and tests need to know of a model."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from glmm_jax.fitting.metrics import inverse_root
from glmm_jax.fitting.records import MAX_DENSE, Estimate
from glmm_jax.fitting.restricted import slopes
from glmm_jax.inference.axes import Axis, coordinate_axis, implicit_axis
from glmm_jax.inference.notes import listing
lazy from glmm_jax.inference.result import Fit


class Entries(ABC):
    """Attributes, each with a row for every name:

    values: the estimates, on the user's scale.
    free: which were estimated.
    jacobian: their derivatives in θ: zero where fixed, and NaN where there is no standard error.
    ranges: the lowest and highest possible values.
    """

    estimate: Estimate
    names: list[str]
    values: np.ndarray
    free: np.ndarray
    jacobian: np.ndarray
    ranges: np.ndarray

    @abstractmethod
    def tree(self, numbers: np.ndarray) -> Any:
        """One number for each entry, laid out like the fit's `params`."""

    @abstractmethod
    def values_at(self, theta: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def axis(self, k: int) -> Axis | tuple[float, float]:
        """How to profile entry k; or its limits at every level, where the likelihood cannot be followed along it."""

    def profiled_in(self, fit: Fit, k: int) -> Fit:
        """The fit along whose likelihood entry k is profiled."""
        return fit

    def stuck(self, theta: np.ndarray) -> list[int]:
        """The entries of θ whose gradient may vanish here although the likelihood is higher elsewhere."""
        return list(self.estimate.flat)

    def find(self, name: str) -> list[int]:
        """The entry of this name, or all those of the array or section of this name."""
        if name in self.names:
            return [self.names.index(name)]
        return [k for k, full in enumerate(self.names) if full.startswith((f"{name}.", f"{name}["))]

    def select(self, parameters: str | Iterable[str] | None) -> np.ndarray:
        """The positions of the named entries; by default, of all the free ones."""
        if parameters is None:
            return np.flatnonzero(self.free)
        chosen: list[int] = []
        several = isinstance(parameters, Iterable) and not isinstance(parameters, str)
        for name in parameters if several else [parameters]:
            if not isinstance(name, str):
                raise TypeError(f"Parameters are chosen by name, as in {self.names[0]!r}, not by {name!r}.")
            if not (found := self.find(name)):
                close = difflib.get_close_matches(name, self.names, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The parameters are {listing(self.names, 20)}."
                raise ValueError(f"The fit has no parameter {name!r}. {hint}")
            chosen += found
        return np.array(list(dict.fromkeys(chosen)), int)

    @property
    def theta_covariance(self) -> np.ndarray:
        if self.estimate.covariance is None:
            raise ValueError(
                f"This needs standard errors, and a fit with more than {MAX_DENSE:,} free parameters has none."
            )
        return self.estimate.covariance

    @cached_property
    def information(self) -> np.ndarray:
        """In θ. Flat directions have vast variances, so the inverse is taken on a scale-free matrix."""
        root = inverse_root(self.theta_covariance)
        return root @ root.T

    def covariance(self, of_theta: np.ndarray | None = None) -> np.ndarray:
        """By the delta method, from the inverse information unless another covariance of θ is given."""
        return self.jacobian @ (self.theta_covariance if of_theta is None else of_theta) @ self.jacobian.T

    @cached_property
    def errors(self) -> np.ndarray:
        if self.estimate.covariance is None:
            return np.where(self.free, np.nan, 0)
        return np.sqrt(((self.jacobian @ self.estimate.covariance) * self.jacobian).sum(1))


class TreeEntries(Entries):
    """The numeric entries of a hand-written model's parameters."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate, self._parameters = estimate, estimate.parameters
        self.free, self.values = self._parameters.is_estimated, self.values_at(estimate.theta)

    def values_at(self, theta: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            return self._parameters.to_entries(theta)

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return self._parameters.names

    @cached_property
    def ranges(self) -> np.ndarray:  # type: ignore[override]
        return self._parameters.ranges

    @cached_property
    def jacobian(self) -> np.ndarray:  # type: ignore[override]
        jacobian = np.zeros((len(self.free), len(self.theta_covariance)))
        with jax.enable_x64(True):
            jacobian[self.free] = self._parameters.jacobian(self.estimate.theta)
        jacobian[self._parameters.moved_by(list(self.estimate.flat))] = np.nan
        return jacobian

    def tree(self, numbers: np.ndarray) -> Any:
        return self._parameters.from_entries(numbers)

    def axis(self, k: int) -> Axis | tuple[float, float]:
        coordinates, entry = self._parameters.entry_function(k)
        low, high = self.ranges[k]
        if len(coordinates) == 1:

            def value(t: float) -> float:
                known = np.isinf(t) and np.isfinite(low)  # the built-in maps stop short of their ends
                return (low if t < 0 else high) if known else entry(np.array([t]))

            return coordinate_axis(coordinates[0], value)
        position = (lambda x: np.log(entry(x))) if low == 0 else entry
        return implicit_axis(coordinates, lambda x: (position(x), slopes(position, x)), np.exp if low == 0 else float)
