"""From the working parameters to those that a user reads, with their derivatives and what is known of their limits."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum
from typing import Any

import jax
import numpy as np

from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.fitting.records import Estimate
from glmm_jax.fitting.restricted import slopes
from glmm_jax.formula.components import Component, fitted_components
from glmm_jax.formula.design import Design
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.separation import Separation, find_ordinal_separation
from glmm_jax.formula.submodels import Submodel


class State(Enum):
    """Only a regular quantity has a standard error."""

    REGULAR = "regular"
    SINGULAR = "singular"  # a standard deviation of zero, or a correlation that is perfect or undefined
    LIMIT = "limit"  # the family has become a simpler one
    SEPARATED = "separated"
    BOUNDARY = "boundary"
    UNIDENTIFIED = "unidentified"


@dataclass
class Quantity:
    section: str
    name: str
    value: float
    gradient: np.ndarray  # in θ
    state: State = State.REGULAR
    component: Component | None = None
    effects: tuple[int, ...] = ()  # its places in the component, or in the family's shape

    @property
    def label(self) -> str:
        return f"{self.section}.{self.name}"


def _mark_separated(entries: list[Quantity], separation: Separation | None) -> None:
    if separation is not None:
        for j in np.flatnonzero(separation.undefined):
            entries[j].value = separation.limits[j]
            entries[j].state = State.SEPARATED if np.isinf(separation.limits[j]) else State.UNIDENTIFIED


class Quantities:
    """`entries` in the sections coef, zero_inflation, dispersion, sd, correlation and family."""

    def __init__(self, estimate: Estimate, design: Design, outcome: Outcome, submodels: dict[str, Submodel]) -> None:
        self._estimate, self._outcome, self.submodels = estimate, outcome, submodels
        theta = estimate.theta
        self.places = estimate.parameters.places
        self.components = fitted_components(submodels, self.places, theta, estimate.covariance)
        coefficients = {role: self._coefficients(role) for role in submodels}
        one_dispersion = "dispersion" in submodels and "dispersion" not in design.predictors
        family = self._dispersion(*coefficients.pop("dispersion")) if one_dispersion else []
        family += self._shapes(coefficients["mean"].pop(0) if outcome.family.absorbs_intercept else None)
        if outcome.family.absorbs_intercept:
            _mark_separated(family + coefficients["mean"], self._ordinal_separation(design))
        self.entries = [*entries for entries in coefficients.values()]
        self.entries += [*self._deviations(component) for component in self.components]
        self.entries += [*self._correlations(component) for component in self.components]
        self.entries += family
        self._mark_flat()
        self.values = np.array([entry.value for entry in self.entries])
        rows = [entry.gradient if entry.state is State.REGULAR else np.nan * theta for entry in self.entries]
        self.jacobian = np.reshape(rows, (len(rows), len(theta)))

    def tree(self, numbers: np.ndarray) -> Any:
        """One number for each entry, by section and name. Ordered dicts keep their order as pytrees."""
        tree: Any = OrderedDict()
        for entry, number in zip(self.entries, numbers, strict=True):
            tree.setdefault(entry.section, OrderedDict())[entry.name] = number
        return tree

    def having(self, *states: State) -> list[Quantity]:
        return [entry for entry in self.entries if entry.state in states]

    def _gradient(self, place: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        gradient = np.zeros(len(self._estimate.theta))
        gradient[place[: len(slopes)]] = slopes
        return gradient

    def _coefficients(self, role: str) -> list[Quantity]:
        submodel, place, section = self.submodels[role], self.places[role], "coef" if role == "mean" else role
        values, rows = submodel.coefficients(self._estimate.theta[place]), submodel.unit * submodel.basis.transform
        entries = [
            Quantity(section, name, value, self._gradient(place, row))
            for name, value, row in zip(submodel.names, values, rows, strict=True)
        ]
        if not (role == "mean" and self._outcome.family.absorbs_intercept):
            _mark_separated(entries, submodel.separation)
        return entries

    def _ordinal_separation(self, design: Design) -> Separation | None:
        """Thresholds can also part from one another, which leaves no smaller model: the fit just goes far out."""
        covariance = self._estimate.covariance
        if self.submodels["mean"].separation is None and (covariance is None or np.diag(covariance).max() < 25):
            return None
        return find_ordinal_separation(design.predictors["mean"].fixed.matrix[:, 1:], self._outcome.y)

    def _deviations(self, component: Component) -> list[Quantity]:
        names, group = component.sd_names, component.effects.term.group
        return [
            Quantity(
                "sd",
                f"{name} | {group}",
                component.sd[k],
                self._gradient(component.coordinates, component.sd_slopes[k]),
                State.REGULAR if component.sd[k] else State.SINGULAR,
                component,
                (k,),
            )
            for k, name in enumerate(names)
        ]

    def _correlations(self, component: Component) -> list[Quantity]:
        entries, names, structure = [], component.names, component.effects.structure.name
        for i, j in component.pairs:
            name = f"{names[i]}, {names[j]}" if structure == "us" else f"{structure}({names[0]}, {names[-1]})"
            value = component.correlation[i, j]
            # A shared correlation is what makes a term singular, unless one of its standard deviations is zero.
            extreme = not abs(value) < 1 - 1e-9 or (structure != "us" and component.sd.all())
            state = State.SINGULAR if component.singular and extreme else State.REGULAR
            gradient = self._gradient(component.coordinates, component.correlation_slopes[i, j])
            name = f"{name} | {component.effects.term.group}"
            entries.append(Quantity("correlation", name, value, gradient, state, component, (i, j)))
        return entries

    def _at_limit(self, parameter: str, place: np.ndarray) -> bool:
        limit = self._outcome.family.limit
        if limit is None or limit.parameter != parameter or place[0] not in self._estimate.flat:
            return False
        return bool(limit.direction * self._estimate.theta[place[0]] > 3)

    def _dispersion(self, log: Quantity) -> list[Quantity]:
        family, value = self._outcome.family, np.exp(log.value)
        entry = Quantity("family", str(family.dispersion), value, value * log.gradient)
        if family.limit and self._at_limit("log_dispersion", self.places["dispersion"]):
            entry.value, entry.state = np.exp(family.limit.direction * np.inf), State.LIMIT
        return [entry]

    def _describe(self, shape: np.ndarray) -> dict[str, Any]:
        family = self._outcome.family
        with jax.enable_x64(True):
            return {name: x for name, x in family.describe(0.0, shape).items() if name != family.dispersion}

    def natural_shape(self, shape: np.ndarray) -> np.ndarray:
        return np.concatenate([np.ravel(np.asarray(x)) for x in self._describe(shape).values()])

    def _shapes(self, intercept: Quantity | None) -> list[Quantity]:
        family, place, levels = self._outcome.family, self.places["shape"], self._outcome.levels
        if not len(place):
            return []

        shape = self._estimate.theta[place]
        names, natural = list(self._describe(shape)), self.natural_shape
        if intercept is not None and levels is not None:
            names = [f"{below}|{above}" for below, above in itertools.pairwise(levels)]
        entries = [
            Quantity("family", name, value, self._gradient(place, row), effects=(k,))
            for k, (name, value, row) in enumerate(zip(names, natural(shape), slopes(natural, shape), strict=True))
        ]
        if intercept is not None:
            for entry in entries:
                entry.value, entry.gradient = entry.value - intercept.value, entry.gradient - intercept.gradient
        if family.limit and self._at_limit("shape", place):
            entries[0].value, entries[0].state = natural(shape + family.limit.direction * np.inf)[0], State.LIMIT
        return entries

    def _mark_flat(self) -> None:
        """A flat entry of θ stands for a direction, its column of the covariance. Mark what moves along it."""
        # At a zero scale, angles and rotations are free but change nothing.
        harmless = {*component.coordinates for component in self.components if component.singular}
        for j, flatness in self._estimate.flat.items():
            if j in harmless or self._estimate.covariance is None:
                continue
            direction = self._estimate.covariance[j] / np.linalg.norm(self._estimate.covariance[j])
            for entry in self.having(State.REGULAR):
                if abs(entry.gradient @ direction) > 1e-3 * np.linalg.norm(entry.gradient) or not entry.gradient.any():
                    entry.state = State.BOUNDARY if flatness is Flatness.BOUNDARY else State.UNIDENTIFIED
