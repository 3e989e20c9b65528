"""REML's term, a constant - ½ log|XᵀV⁻¹X|, and its gradient under several grouping factors, by sparse algebra.

With M = I + ΛᵀZᵀWZΛ, U = M⁻¹ΛᵀZᵀWX and R = X - ZΛU, the matrix is A = RᵀWR + UᵀU. U minimises it, so its derivative
is that at fixed U. No determinant of M is needed, and so M need not be factored as the likelihood factors it.
"""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from glmm_jax.engine.data import GroupedData
from glmm_jax.fitting.restricted import slopes
from glmm_jax.formula.elimination import solve_once
from glmm_jax.formula.model import count_effects, effect_spans
from glmm_jax.formula.submodels import Submodel

_MAX_DENSE = 150  # effects in all; up to here SciPy's sparse matrices cost more than they save


class LinkedRestriction:
    """`z` holds each random term's columns, and `d` the dispersion's. `weights` are the rows' at a dispersion of 1."""

    def __init__(
        self,
        submodels: dict[str, Submodel],
        data: GroupedData,
        x: Any,
        z: list[Any],
        d: Any,
        weights: np.ndarray,
        constant: float,
    ) -> None:
        assert data.factors is not None
        factors, sizes, self._mean = data.factors, count_effects(submodels), submodels["mean"]
        order, self._dispersion = factors.order(sizes), submodels["dispersion"]
        self._shapes, self._depth = [(len(factors.subject[k]), sizes[k]) for k in order.names], order.depth
        ends = np.cumsum([0, *(levels * q for levels, q in self._shapes)])
        # For each term, (levels, q): where its effects stand among all.
        self._places = []
        for effects, span in zip(self._mean.effects, effect_spans(submodels).values(), strict=True):
            k = order.names.index(effects.term.group)
            self._places.append(np.arange(ends[k], ends[k + 1]).reshape(self._shapes[k])[:, span])
        groups, copies = (e.term.group for e in self._mean.effects), np.asarray(data.weights)
        columns = np.hstack([at[factors.codes[name]] for at, name in zip(self._places, groups, strict=True)])
        starts = np.arange(len(x) + 1) * columns.shape[1]
        self._z = sparse.csr_array((np.hstack(z).ravel(), columns.ravel(), starts), (len(x), ends[-1]))
        # A group of weight zero has no rows to speak of, so any positive number will do for it.
        counts = [np.repeat(copies[factors.subject[name]], sizes[name]) for name in order.names]
        self._copies = np.where((counts := np.concatenate(counts)) > 0, counts, 1)
        self._x, self._d, self._weights, self._dense = x, d, weights, ends[-1] <= _MAX_DENSE
        self._constant, one_sigma = constant, self._dispersion.basis.constant and d.shape[1] == 1
        self._known = self._cross_products(weights) if one_sigma else None

    def __call__(self, params: Any) -> tuple[float, Any]:
        gradient = jax.tree.map(np.zeros_like, params)
        try:
            with np.errstate(all="ignore"):
                return self._constant + self._evaluate(params, gradient), gradient
        except np.linalg.LinAlgError:  # the parameters are so extreme that rounding has won
            return np.nan, gradient

    def _evaluate(self, params: Any, gradient: Any) -> float:
        gamma, thetas = self._dispersion.origin + params["dispersion"], params["random"]["mean"]
        if self._known is None:
            weights = self._weights * np.exp(-2 * self._d @ gamma)
            xx, zx, zz = self._cross_products(weights)
        else:
            xx, zx, zz = (np.exp(-2 * gamma[0]) * part for part in self._known)
        factor = self._factor(thetas)
        right, matrix = factor.T @ zx, factor.T @ (zz @ factor)
        if not (np.isfinite(matrix.sum()) and np.isfinite(xx).all()):
            return np.nan
        if self._dense:
            u = np.linalg.solve(matrix + np.diag(self._copies), right)
        else:
            u = solve_once((matrix + sparse.diags_array(self._copies)).tocsr(), self._shapes, self._depth, right)
        effects = factor @ u
        left = zx - zz @ effects  # ZᵀWR
        explained = (u.T * self._copies) @ u
        information = xx - zx.T @ effects - effects.T @ left + explained
        root = np.linalg.cholesky((information + information.T) / 2)
        inverse = np.linalg.inv(information)

        pull = u @ inverse
        for k, (term, at) in enumerate(zip(self._mean.effects, self._places, strict=True)):
            in_factor = self._mean.unit * np.einsum("lip,ljp->ij", left[at], pull[at])
            gradient["random"]["mean"][k] = np.tensordot(in_factor, slopes(term.structure.factor, thetas[k]), 2)
        if self._known is None:
            residuals = self._x - self._z @ effects
            gradient["dispersion"] = (weights * ((residuals @ inverse) * residuals).sum(1)) @ self._d
        else:
            gradient["dispersion"] = np.array([len(inverse) - (inverse * explained).sum()])
        return -np.log(np.diag(root)).sum()

    def _cross_products(self, weights: np.ndarray) -> tuple[Any, Any, Any]:
        weighted, zz = self._x * weights[:, None], (self._z.T @ (sparse.diags_array(weights) @ self._z)).tocsr()
        return self._x.T @ weighted, self._z.T @ weighted, zz.toarray() if self._dense else zz

    def _factor(self, thetas: list[np.ndarray]) -> Any:
        """Λ, with a term's L once for each level."""
        parts = []
        for term, at, theta in zip(self._mean.effects, self._places, thetas, strict=True):
            entries = self._mean.unit * term.structure.factor(theta), at[:, :, None], at[:, None]
            parts.append([x.ravel() for x in np.broadcast_arrays(*entries)])
        values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
        factor = sparse.coo_array((values, (rows, columns)), (len(self._copies),) * 2)
        return factor.toarray() if self._dense else factor.tocsr()
