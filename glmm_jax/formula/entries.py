"""A formula's reported quantities, as intervals and tests see them."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from glmm_jax.fitting.restricted import slopes
from glmm_jax.formula.component_axes import correlation_axis, correlation_range, deviation_axis
from glmm_jax.formula.quantities import Quantities, Quantity
from glmm_jax.inference.axes import WHOLE_LINE, Axis, coordinate_axis, implicit_axis
from glmm_jax.inference.entries import Entries
lazy from glmm_jax.formula.result import FormulaFit
lazy from glmm_jax.formula.unreduced import unreduced_fit
lazy from glmm_jax.inference.result import Fit

_NEARLY_SINGULAR = 0.02  # in working units, where a typical standard deviation is one


class FormulaEntries(Entries):
    def __init__(self, fit: FormulaFit) -> None:
        self._quantities, self._parts = fit.quantities, (fit.design, fit.outcome, fit.submodels)
        self._family, self.estimate = fit.family, fit.estimate
        self.names, self.values = [entry.label for entry in fit.quantities.entries], fit.quantities.values
        self.free, self.jacobian = np.ones(len(self.names), bool), fit.quantities.jacobian

    def tree(self, numbers: np.ndarray) -> Any:
        return self._quantities.tree(numbers)

    def values_at(self, theta: np.ndarray) -> np.ndarray:
        return Quantities(replace(self.estimate, theta=theta), *self._parts).values

    def find(self, name: str) -> list[int]:
        """The section may be left out, and a coefficient of the mean then comes first."""
        short = [k for k, entry in enumerate(self._quantities.entries) if entry.name == name]
        return [self.names.index(name)] if name in self.names else short[:1] or super().find(name)

    @cached_property
    def ranges(self) -> np.ndarray:  # type: ignore[override]
        return np.reshape([self._range(entry) for entry in self._quantities.entries], (-1, 2))

    def _range(self, entry: Quantity) -> tuple[float, float]:
        if entry.component is not None:
            return (0, math.inf) if entry.section == "sd" else correlation_range(entry.component)
        if entry.section != "family" or self._family.absorbs_intercept:
            return WHOLE_LINE
        low, high = np.sort([self._family_axis(entry).value(end) for end in WHOLE_LINE])
        return (low, high) if low < high else WHOLE_LINE

    def axis(self, k: int) -> Axis | tuple[float, float]:
        entry, theta = self._quantities.entries[k], self.estimate.theta
        if entry.component is not None:
            if entry.section == "sd":
                return deviation_axis(entry.component, *entry.effects)
            # Beside a variance of zero, every correlation attains the maximum.
            return self._range(entry) if np.isnan(entry.value) else correlation_axis(entry.component, *entry.effects)
        if entry.section == "family" and not self._family.absorbs_intercept:
            return self._family_axis(entry)
        if entry.section == "family":
            return self._threshold_axis(entry)
        role = "mean" if entry.section == "coef" else entry.section
        submodel, place = self._quantities.submodels[role], self._quantities.places[role]
        value = submodel.coefficients(theta[place])[submodel.names.index(entry.name)]
        size = np.linalg.norm(entry.gradient)
        normal = entry.gradient[place] / size
        centre = normal @ theta[place]
        return implicit_axis(place, lambda x: (normal @ x, normal), lambda t: value + size * (t - centre))

    def profiled_in(self, fit: Fit, k: int) -> Fit:
        """A separated model is fitted at its limit, from which there is no way back to a finite coefficient."""
        reduced = any(submodel.separation is not None for submodel in self._quantities.submodels.values())
        return self._unreduced if reduced and not np.isfinite(self.values[k]) else fit

    @cached_property
    def _unreduced(self) -> Fit:
        return unreduced_fit(*self._parts, self.estimate.settings)

    def _family_axis(self, entry: Quantity) -> Axis:
        quantities, theta = self._quantities, self.estimate.theta
        if entry.name == self._family.dispersion:
            (j,), origin = quantities.places["dispersion"], quantities.submodels["dispersion"].origin[0]
            return coordinate_axis(j, lambda t: float(np.exp(min(origin + t, 700))) if t < math.inf else t)
        place, (which,) = quantities.places["shape"], entry.effects

        def value(t: float) -> float:
            return float(quantities.natural_shape(np.where(np.arange(len(place)) == which, t, theta[place]))[which])

        return coordinate_axis(place[which], value)

    def _threshold_axis(self, entry: Quantity) -> Axis:
        """A threshold is that of the centred columns, less the intercept that centring them implies."""
        quantities, (which,) = self._quantities, entry.effects
        shape, mean = quantities.places["shape"], quantities.places["mean"]

        def centred(x: np.ndarray) -> Any:
            return quantities.natural_shape(x)[which]

        def threshold(x: np.ndarray) -> tuple[float, np.ndarray]:
            own, intercept = x[: len(shape)], quantities.submodels["mean"].coefficients(x[len(shape) :])[0]
            return centred(own) - intercept, np.concatenate([slopes(centred, own), entry.gradient[mean]])

        return implicit_axis(np.concatenate([shape, mean]), threshold)

    def stuck(self, theta: np.ndarray) -> list[int]:
        """A singular covariance is stationary by symmetry, whether or not it is the maximum."""
        found = super().stuck(theta)
        for component in self._quantities.components:
            factor = component.effects.structure.factor(theta[component.coordinates])
            if np.linalg.svd(factor, compute_uv=False)[-1] < _NEARLY_SINGULAR:
                found += component.coordinates.tolist()
        return found
