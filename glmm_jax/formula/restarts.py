"""Where else to start when a formula's fit cannot begin, or may have ended at a local maximum."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.rules import Laplace
from glmm_jax.families import Family
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.records import Estimate
from glmm_jax.fitting.scouting import OtherStarts
from glmm_jax.formula.components import Component, fitted_components
from glmm_jax.formula.submodels import Submodel

_SD = 0.35
_SMALL_ROWS, _SMALL_COST = 5000, 300_000  # the cost is rows times points
_SHRINKAGE = (1, 0.25, 0.05, 0.001)


def narrowing(estimate: Callable[[Any], Estimate], start: dict[str, Any], family: Family, concave: bool) -> Estimate:
    """The estimate from `start`, or if need be from narrower effects.

    Wide ones can put a group's mode on the edge of a link's domain, or lead to a pole of Laplace's approximation.
    """

    def shrunk(factor: float) -> Estimate:
        return estimate(start | {"random": jax.tree.map(lambda theta: factor * theta, start["random"])})

    if np.isfinite(family.domain).any():
        for factor in _SHRINKAGE[:-1]:
            with suppress(ValueError):
                return shrunk(factor)
        return shrunk(_SHRINKAGE[-1])
    found = estimate(start)
    if found.converged or concave or not isinstance(found.rule, Laplace):
        return found
    # Zero is a stationary point, which the fit then leaves only along the effects that the data ask for.
    return other if (other := shrunk(1e-20)).converged else found


def may_be_stuck(component: Component) -> bool:
    """Where a variance is zero, nothing moves a shared correlation, however large the data."""
    return component.singular and len(component.sd) > 1 and component.effects.structure.name in ("cs", "ar1")


def other_starts(submodels: dict[str, Submodel], start: dict[str, Any], n_rows: int) -> OtherStarts:
    """With few groups, the likelihood of a covariance that is near its boundary can have several maxima."""
    parameters = Parameters(start)
    first, places = parameters.start, parameters.places

    def starts(theta: np.ndarray, covariance: np.ndarray, points: int) -> list[np.ndarray]:
        found, small = [], n_rows <= _SMALL_ROWS and n_rows * points <= _SMALL_COST
        for component in fitted_components(submodels, places, theta, covariance):
            if may_be_stuck(component) or (small and component.near_singular):
                for own in component.effects.structure.other_starts(_SD):
                    found.append(first.copy())
                    found[-1][component.coordinates] = own
        return found

    return starts
