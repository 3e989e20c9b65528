"""XᵀV⁻¹X, the information on a linear model's fixed effects, which the likelihood is quadratic in."""

from typing import Any

import jax
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.fitting.objective import KnownBlock
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.formula.least_squares import OneFactor, SeveralFactors
from glmm_jax.formula.submodels import Submodel

_MIN_SHARE = 1e-8  # of XᵀWX; less would be lost to cancellation


class Generalised:
    """`columns` are those of log σ, and `weights` the rows' at σ = 1. With one σ, `products` serve every θ."""

    def __init__(self, submodels: dict[str, Submodel], data: GroupedData) -> None:
        self.mean, self.dispersion = mean, dispersion = submodels["mean"], submodels["dispersion"]
        rows, n_rows = jax.tree.map(np.asarray, data.rows), data.n_rows

        def dense(role: str, name: str, constant: bool) -> np.ndarray:
            return np.hstack([np.ones((n_rows, int(constant))), rows[role].get(name, np.zeros((n_rows, 0)))])

        x = dense("mean", "x", mean.basis.constant)
        z = [dense("mean", f"z{k}", effects.basis.constant) for k, effects in enumerate(mean.effects)]
        self.problem = OneFactor(data, x, z) if data.factors is None else SeveralFactors(data, x, z, submodels)
        self.columns = dense("dispersion", "x", dispersion.basis.constant)
        self.weights = np.repeat(np.asarray(data.weights), np.asarray(data.counts))
        self.weights = self.weights * rows.get("frequency", 1.0) * rows.get("precision", 1.0)
        self.weights *= np.exp(-2 * rows["dispersion"].get("offset", 0.0))
        one_sigma = dispersion.basis.constant and dispersion.basis.size == 1
        self.products = self.problem.cross_products(self.weights) if one_sigma else None

    def information(self, params: Any) -> np.ndarray | None:
        """In the entries of θ. None where rounding would spoil it."""
        pairs = zip(self.mean.effects, params["random"]["mean"], strict=True)
        gamma, sigma, products = self.dispersion.origin + params["dispersion"], 1.0, self.products
        with np.errstate(all="ignore"):
            if products is None:
                products = self.problem.cross_products(self.weights * np.exp(-2 * self.columns @ gamma))
            else:
                sigma = np.exp(gamma[0])
            factors = [self.mean.unit / sigma * effects.structure.factor(theta)[None] for effects, theta in pairs]
            (matrix,), *_ = self.problem.solve(products, factors)
        if not np.isfinite(matrix).all() or np.linalg.eigvalsh(matrix)[0] < _MIN_SHARE * products[0].max():
            return None
        return (self.mean.unit / sigma) ** 2 * matrix


def fixed_block(submodels: dict[str, Submodel], data: GroupedData, start: dict[str, Any]) -> KnownBlock | None:
    if not (submodels["mean"].basis.size and submodels["mean"].effects):
        return None
    parameters, model = Parameters(start, None, None, data.dtype), Generalised(submodels, data)
    return KnownBlock(parameters.places["mean"], lambda theta: model.information(parameters.to_params(theta)))
