"""XᵀV⁻¹X, the information on a linear model's fixed effects, which the likelihood is quadratic in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.fitting.objective import KnownBlock
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.formula.least_squares import OneFactor, SeveralFactors, Solution
from glmm_jax.formula.submodels import Submodel

_MIN_SHARE = 1e-8  # of XᵀWX; less would be lost to cancellation


class VaryingSigma(NamedTuple):
    problem: OneFactor | SeveralFactors
    columns: np.ndarray  # of log σ
    unit_weights: np.ndarray  # the rows' at σ = 1

    def weights(self, gamma: np.ndarray) -> np.ndarray:
        return self.unit_weights * np.exp(-2 * self.columns @ gamma)


class Generalised(NamedTuple):
    """With one σ, the cross `products` at σ = 1 serve every θ. Otherwise the rows give them anew."""

    mean: Submodel
    dispersion: Submodel
    solve: Callable[[Any, list[np.ndarray]], Solution]
    products: Any
    varying_sigma: VaryingSigma | None = None

    @classmethod
    def of(cls, submodels: dict[str, Submodel], data: GroupedData) -> Generalised:
        mean, dispersion = submodels["mean"], submodels["dispersion"]
        rows, n_rows = jax.tree.map(np.asarray, data.rows), data.n_rows

        def dense(role: str, name: str, constant: bool) -> np.ndarray:
            return np.hstack([np.ones((n_rows, int(constant))), rows[role].get(name, np.zeros((n_rows, 0)))])

        x = dense("mean", "x", mean.basis.constant)
        z = [dense("mean", f"z{k}", effects.basis.constant) for k, effects in enumerate(mean.effects)]
        problem = OneFactor(data, x, z) if data.factors is None else SeveralFactors(data, x, z, submodels)
        weights = np.repeat(np.asarray(data.weights), np.asarray(data.counts))
        weights = weights * rows.get("frequency", 1.0) * rows.get("precision", 1.0)
        weights *= np.exp(-2 * rows["dispersion"].get("offset", 0.0))
        if dispersion.basis.constant and dispersion.basis.size == 1:
            return cls(mean, dispersion, problem.solve, problem.cross_products(weights))
        columns = dense("dispersion", "x", dispersion.basis.constant)
        return cls(mean, dispersion, problem.solve, None, VaryingSigma(problem, columns, weights))

    def matrices(self, params: Any) -> tuple[np.ndarray, np.ndarray]:
        """XᵀV⁻¹X in the entries of θ, and what it would be without random effects."""
        pairs = zip(self.mean.effects, params["random"]["mean"], strict=True)
        gamma = self.dispersion.origin + params["dispersion"]
        with np.errstate(all="ignore"):
            if (rows := self.varying_sigma) is None:
                products, unit = self.products, self.mean.unit / np.exp(gamma[0])
            else:
                products, unit = rows.problem.cross_products(rows.weights(gamma)), self.mean.unit
            factors = [unit * effects.structure.factor(theta)[None] for effects, theta in pairs]
            return unit**2 * self.solve(products, factors)[0][0], unit**2 * products[0]

    def known_block(self, start: dict[str, Any]) -> KnownBlock | None:
        if not (self.mean.basis.size and self.mean.effects):
            return None
        parameters = Parameters(start)

        def information(theta: np.ndarray) -> np.ndarray | None:
            matrix, plain = self.matrices(parameters.to_params(theta))
            usable = np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] >= _MIN_SHARE * plain.max()
            return matrix if usable else None

        return KnownBlock(parameters.places["mean"], information)
