"""A random term's fitted covariance on the user's scale, and whether it lies on the boundary."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from glmm_jax.fitting.restricted import slopes
from glmm_jax.formula.submodels import Effects, Submodel


@dataclass(frozen=True, eq=False)
class Component:
    """The effects are `factor @ u`. Standard deviations within the fit's tolerance of zero are exactly zero."""

    role: str
    effects: Effects
    coordinates: np.ndarray  # its entries of θ
    transform: np.ndarray  # from the working effects to the user's
    factor: np.ndarray
    singular: bool
    near_singular: bool  # within two standard errors of it
    sd: np.ndarray
    correlation: np.ndarray  # NaN off the diagonal where a standard deviation is zero
    sd_slopes: np.ndarray  # derivatives in those entries, on the last axis
    correlation_slopes: np.ndarray

    @property
    def names(self) -> list[str]:
        prefix = "" if self.role == "mean" else f"{self.role}: "
        return [prefix + name for name in self.effects.term.columns.names]

    @property
    def sd_names(self) -> list[str]:
        """A name for each free standard deviation; an autoregression has one."""
        names = self.names
        return [f"ar1({', '.join(names[:1] + names[1:][-1:])})"] if self.effects.structure.name == "ar1" else names

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """One pair of effects for each free correlation."""
        structure, size = self.effects.structure.name, len(self.sd)
        if structure == "us":
            return list(itertools.combinations(range(size), 2))
        if structure == "diag" or size == 1:
            return []
        first, second = (0, 1) if structure == "ar1" else np.argsort(-self.sd)[:2].tolist()
        return [(first, second)]


def fitted_components(
    submodels: dict[str, Submodel], places: dict[str, Any], theta: np.ndarray, covariance: np.ndarray | None
) -> list[Component]:
    """`places` is laid out like the parameters, and holds their positions in θ."""
    return [
        _component(role, effects, submodel.unit, place, theta, covariance)
        for role, submodel in submodels.items()
        for effects, place in zip(submodel.effects, places["random"][role], strict=True)
    ]


def _component(
    role: str, effects: Effects, unit: float, coordinates: np.ndarray, theta: np.ndarray, covariance: np.ndarray | None
) -> Component:
    theta, size = theta[coordinates], effects.basis.size
    working, transform = effects.structure.factor(theta), unit * effects.basis.transform
    if covariance is None:  # too many parameters for standard errors
        changes, covariance = np.zeros((size, size, 0)), np.zeros((0, 0))
    else:
        changes, covariance = slopes(effects.structure.factor, theta), covariance[np.ix_(coordinates, coordinates)]

    def errors(gradients: np.ndarray) -> np.ndarray:
        return np.sqrt(np.abs(((gradients @ covariance) * gradients).sum(-1)))

    def negligible(values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Small, and nearer to zero than convergence can tell: log L is higher there, or lower by about 1e-5."""
        return (values < 0.02) & (values <= (0.01 * errors(gradients) + 1e-12 if covariance.size else 1e-3))

    left, values, right = np.linalg.svd(working)
    value_slopes = np.einsum("ik,ijt,kj->kt", left, changes, right)
    null, near = negligible(values, value_slopes), bool((values < 2 * errors(value_slopes)).any())
    factor, changes = transform @ working, np.einsum("ik,kjt->ijt", transform, changes)
    sd, correlation, sd_slopes, correlation_slopes = spread_of(factor, changes)
    if singular := bool(null.any()):
        reach = np.linalg.norm(transform, axis=1)
        factor = transform @ (left * np.where(null, 0, values)) @ right
        factor[negligible(sd / reach, np.nan_to_num(sd_slopes) / reach[:, None])] = 0
        sd, correlation, _, _ = spread_of(factor, changes[..., :0])
    numbers = sd, correlation, sd_slopes, correlation_slopes
    return Component(role, effects, coordinates, transform, factor, singular, near, *numbers)


def spread_of(factor: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The SDs and correlations of `factor @ u`, and the slopes of both. Leading axes are for several factors.

    `changes` holds the factor's own slopes on a last axis. A row's length is an SD, and two rows' cosine a correlation.
    """
    sd = np.linalg.norm(factor, axis=-1)
    with np.errstate(all="ignore"):
        directions = factor / sd[..., None]
        sd_slopes = np.einsum("...ij,...ijt->...it", directions, changes)
        turns = (changes - directions[..., None] * sd_slopes[..., None, :]) / sd[..., None, None]
        half = np.einsum("...ijt,...kj->...ikt", turns, directions)
        correlation = np.where(np.eye(sd.shape[-1], dtype=bool), 1, np.clip(directions @ directions.mT, -1, 1))
        return sd, correlation, sd_slopes, half + half.swapaxes(-2, -3)
