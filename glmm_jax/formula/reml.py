"""Restricted maximum likelihood, as a term added to the log likelihood.

Integrating β out of a linear model gives log L(β̂, θ) - ½ log|A| + (p/2) log 2π, with A = XᵀV⁻¹X. The added term is free
of β, so maximising over β and θ together finds β̂ as well.

With b = Λu and row weights W, A = RᵀWR + UᵀU at the U that minimises it, where R = X - ZΛU. So its derivative is that
at fixed U, and all that is needed is one least-squares solution: NumPy does it, and nothing is compiled.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from glmm_jax.fitting.priors import OnHost
from glmm_jax.formula.generalised import Generalised, VaryingSigma
from glmm_jax.formula.structures import factors_and_slopes


def restriction(model: Generalised) -> OnHost:
    return OnHost(_Restriction(model))


class _Restriction:
    """Parameters, and all that follows from them, have a first axis for several values."""

    def __init__(self, model: Generalised) -> None:
        self.model, self.mean = model, model.mean
        # The last term turns the determinant of the working columns into that of the user's.
        basis = self.mean.basis
        self._constant = basis.size / 2 * math.log(2 * math.pi) + np.linalg.slogdet(basis.transform)[1]

    def __call__(self, params: Any) -> tuple[np.ndarray, Any]:
        gradient, gammas = jax.tree.map(np.zeros_like, params), self.model.dispersion.origin + params["dispersion"]
        pairs = zip(self.mean.effects, params["random"]["mean"], strict=True)
        found = [factors_and_slopes(effects.structure, thetas) for effects, thetas in pairs]
        factors = [self.mean.unit * factor for factor, _ in found]
        with np.errstate(all="ignore"):
            rows = self.model.varying_sigma
            evaluate = partial(self._by_rows, rows) if rows else self._by_one_sigma
            values, gradient["dispersion"], *in_factors = evaluate(gammas, factors)
            gradient["random"]["mean"] = [
                self.mean.unit * (outer[..., None] * inner).sum((1, 2))
                for outer, (_, inner) in zip(in_factors, found, strict=True)
            ]
        return self._constant + values, gradient

    def _by_one_sigma(self, gammas: np.ndarray, factors: list[np.ndarray]) -> list[np.ndarray]:
        """A(Λ, σ) = A(Λ / σ, 1) / σ²."""
        sigmas, size = np.exp(gammas)[..., None], self.mean.basis.size
        factors = [factor / sigmas for factor in factors]
        values, in_factors, _, _ = self._solve(self.model.products, factors)
        along = sum((slope * factor).sum((1, 2)) for slope, factor in zip(in_factors, factors, strict=True))
        in_gamma = np.broadcast_to(size - along, len(gammas))[:, None]
        return [values + size * gammas[:, 0], in_gamma, *(slope / sigmas for slope in in_factors)]

    def _by_rows(self, rows: VaryingSigma, gammas: np.ndarray, factors: list[np.ndarray]) -> list[np.ndarray]:
        parts = []
        for k, gamma in enumerate(gammas):
            weights, own = rows.weights(gamma), [factor[k : k + 1] for factor in factors]
            value, in_factors, inverse, effects = self._solve(rows.problem.cross_products(weights), own)
            residuals = rows.problem.residuals(effects[0])
            leverages = weights * ((residuals @ inverse[0]) * residuals).sum(1)
            parts.append([value, leverages[None] @ rows.columns, *in_factors])
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def _solve(self, products: Any, factors: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, Any]:
        """-½ log|A|, its derivatives in the factors, A⁻¹ and ΛU."""
        information, effects, scores = self.model.solve(products, factors)
        usable, eye = np.isfinite(information.sum((1, 2))), np.eye(information.shape[1])
        sizes, axes = np.linalg.eigh(np.where(usable[:, None, None], information, eye))
        inverse = (axes / sizes[:, None]) @ axes.swapaxes(1, 2)
        # A level's U is Lᵀ G, where G is its part of ZᵀWR.
        in_factors = [
            np.einsum("ripl,rjpl->rij", score, inverse[:, None] @ score) @ factor
            for score, factor in zip(scores, factors, strict=True)
        ]
        return np.where(usable, -np.log(sizes).sum(1) / 2, np.nan), in_factors, inverse, effects
