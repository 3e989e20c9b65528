"""A fit's linear predictors on any rows, and their derivatives in the working parameters θ."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from glmm_jax.families import Covariance
from glmm_jax.fitting.restricted import slopes
from glmm_jax.formula.model import count_effects, effect_spans
from glmm_jax.formula.rows import Rows
lazy from glmm_jax.formula.result import FormulaFit

type Effects = dict[str, np.ndarray]  # by grouping factor, the standard normal u as `(..., levels, q)`


@dataclass(frozen=True, eq=False)
class RandomPart:
    """A random term adds `z @ factor @ u[code, span]` to the predictor of its role."""

    number: int
    role: str
    group: str
    names: list[str]
    span: slice
    factor: np.ndarray
    coordinates: np.ndarray  # its entries of θ
    theta: np.ndarray  # and their values
    structure: Covariance
    transform: np.ndarray  # from the working effects to the user's
    signs: np.ndarray  # by which the fitted L's columns were multiplied

    @cached_property
    def slopes(self) -> np.ndarray:
        """The derivatives of `factor` in its coordinates, on the last axis."""
        return np.einsum("ik,kjt,j->ijt", self.transform, slopes(self.structure.factor, self.theta), self.signs)


class Linear:
    """`places` gives the entries of θ behind each role's coefficients and the family's `shape`.

    Each column of a term's L fits equally well with either sign, and which one a fit ends on is chance. Here its
    diagonal is not negative, so that a seed gives the same draws after either. `signs` turn the engine's u into this u.
    """

    def __init__(self, fit: FormulaFit) -> None:
        self.theta, self.submodels, self.family = fit.estimate.theta, fit.submodels, fit.family
        self.roles = list(fit.submodels)
        self.places = fit.quantities.places
        self.shape = self.theta[self.places["shape"]]
        self.parts, counts = [], count_effects(fit.submodels)
        self.sizes = {name: counts[name] for name in fit.design.groups}
        self.signs = {name: np.ones(size) for name, size in self.sizes.items()}
        spans = effect_spans(fit.submodels).values()
        for k, (component, span) in enumerate(zip(fit.quantities.components, spans, strict=True)):
            structure, group, place = component.effects.structure, component.effects.term.group, component.coordinates
            self.signs[group][span] = signs = np.where(np.diag(structure.factor(self.theta[place])) < 0, -1.0, 1.0)
            working = component.factor * signs, place, self.theta[place], structure, component.transform, signs
            self.parts.append(RandomPart(k, component.role, group, component.names, span, *working))

    def user_effects(self, group: str) -> tuple[list[str], np.ndarray]:
        """The names of a factor's effects, and the matrix that makes them from u."""
        weights: dict[str, np.ndarray] = {}
        for part in (part for part in self.parts if part.group == group):
            for name, row in zip(part.names, part.factor, strict=True):  # ar1() may share a column with another term
                weights.setdefault(name, np.zeros(self.sizes[group]))[part.span] = row
        return list(weights), np.array(list(weights.values()))

    def fixed(self, rows: Rows) -> dict[str, np.ndarray]:
        """By role, with offsets."""
        etas = {}
        for role, submodel in self.submodels.items():
            beta = submodel.coefficients(self.theta[self.places[role]])
            eta = rows.fixed[role] @ beta if role in rows.fixed else np.full(len(rows), beta[0])
            eta = eta + rows.offsets[role] if role in rows.offsets else eta
            etas[role] = self.at_limits(role, eta, rows.sides[role]) if role in rows.sides else eta
        return etas

    def at_limits(self, role: str, eta: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """An infinite predictor goes so far out that the family is at its limit."""
        far = 1e60 if role == "mean" and self.family.link.name in ("cauchit", "identity") else 100.0
        return np.where(np.isinf(sides), np.copysign(far, sides), eta)

    def loadings(self, rows: Rows, part: RandomPart) -> np.ndarray:
        return rows.random[part.number] @ part.factor

    def predictors(self, rows: Rows, effects: Effects) -> dict[str, np.ndarray]:
        """By role, with the effects of the factors in `effects`. Leading axes of these stay in front of the rows."""
        etas = self.fixed(rows)
        for part in self.parts:
            if part.group in effects:
                u = effects[part.group][..., part.span].take(rows.codes[part.group], axis=-2)
                etas[part.role] = etas[part.role] + np.einsum("...ij,ij->...i", u, self.loadings(rows, part))
        return etas

    def jacobians(self, rows: Rows, effects: Effects) -> dict[str, np.ndarray]:
        """`(rows, θ)` for each role, with u held still."""
        found = {}
        for role, submodel in self.submodels.items():
            found[role] = np.zeros((len(rows), len(self.theta)))
            columns: Any = rows.fixed.get(role, np.ones((1, 1)))
            found[role][:, self.places[role]] = columns @ (submodel.unit * submodel.basis.transform)
        for part in self.parts:
            if part.group in effects:
                u = effects[part.group][rows.codes[part.group], part.span]
                found[part.role][:, part.coordinates] += self.along(rows, part, u)
        return found

    def along(self, rows: Rows, part: RandomPart, vectors: np.ndarray) -> np.ndarray:
        """The derivatives of `z @ factor @ vector` in the part's coordinates, for a vector in each row."""
        z = rows.random[part.number]
        return reduce(np.add, ((z[:, k, None] * vectors) @ part.slopes[k] for k in range(z.shape[1])))
