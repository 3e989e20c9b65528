"""Restricted maximum likelihood, as a term added to the log likelihood.

Integrating β out of a linear model gives log L(β̂, θ) - ½ log|XᵀV⁻¹X| + (p/2) log 2π. The added term is free of β, so
maximising over β and θ together finds β̂ as well.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.fitting.priors import OnHost
from glmm_jax.formula.reml_linked import LinkedRestriction
from glmm_jax.formula.submodels import Submodel


def restriction(submodels: dict[str, Submodel], data: GroupedData) -> Callable[[Any], Any]:
    mean, dispersion = submodels["mean"], submodels["dispersion"]
    rows, group_weights = jax.tree.map(np.asarray, (data.rows, data.weights))
    subject = np.repeat(np.arange(data.n_subjects), np.asarray(data.counts))

    def dense(role: str, name: str, constant: bool) -> np.ndarray:
        return np.column_stack(
            [np.ones((len(subject), int(constant))), rows[role].get(name, np.zeros((len(subject), 0)))]
        )

    x = dense("mean", "x", mean.basis.constant)
    terms = [dense("mean", f"z{k}", effects.basis.constant) for k, effects in enumerate(mean.effects)]
    d = dense("dispersion", "x", dispersion.basis.constant)
    weights = rows.get("frequency", 1.0) * rows.get("precision", 1.0) * np.ones(len(subject))
    weights *= np.exp(-2 * rows["dispersion"].get("offset", 0.0))
    # The last term turns the determinant of the working columns into that of the user's.
    constant = x.shape[1] / 2 * math.log(2 * math.pi) + np.linalg.slogdet(mean.basis.transform)[1]
    if data.factors is not None:
        return OnHost(LinkedRestriction(submodels, data, x, terms, d, weights * group_weights[subject], constant))
    products = partial(_cross_products, x, np.column_stack([x[:, :0], *terms]), group_weights[subject])
    if one_sigma := dispersion.basis.constant and dispersion.basis.size == 1:
        known = products(weights, lambda values: np.add.reduceat(values, np.asarray(data.starts)))
    unit, offset = np.array([mean.unit]), np.array([constant])  # as arrays, so that other data share the program

    def information(params: Any) -> Any:
        """XᵀV⁻¹X."""
        gamma = dispersion.origin + params["dispersion"]
        if one_sigma:
            xx, zx, zz = (jnp.exp(-2 * gamma[0]) * part for part in known)
        else:
            by_subject = partial(jax.ops.segment_sum, segment_ids=subject, num_segments=len(group_weights))
            xx, zx, zz = products(weights * jnp.exp(-2 * (d @ gamma)), by_subject)
        if not mean.effects:
            return xx
        blocks = [e.structure.factor(theta) for e, theta in zip(mean.effects, params["random"]["mean"], strict=True)]
        return xx - _explained(unit * jax.scipy.linalg.block_diag(*blocks), zx, zz, group_weights)

    return lambda params: (offset - jnp.log(jnp.diag(jnp.linalg.cholesky(information(params)))).sum())[0]


def _cross_products(x: Any, z: Any, counts: Any, weights: Any, by_subject: Callable[[Any], Any]) -> tuple[Any, ...]:
    """XᵀWX over all rows, and ZᵀWX and ZᵀWZ for each subject, with subjects on the last axis."""
    xp = np if isinstance(weights, np.ndarray) else jnp

    def with_z(other: Any) -> Any:
        parts = [by_subject((weights * column)[:, None] * other).T for column in z.T]
        return xp.stack(parts) if parts else np.zeros(0)

    return (x.T * (counts * weights)) @ x, with_z(x), with_z(z)


def _explained(factor: Any, zx: Any, zz: Any, group_weights: np.ndarray) -> Any:
    """Woodbury's Σ BᵀM⁻¹B, with B = LᵀZᵀWX and M = I + LᵀZᵀWZL, by elimination. Subjects are on the last axis."""
    b = jnp.einsum("ij,ipg->jpg", factor, zx)
    m = jnp.einsum("ij,ikg,kl->jlg", factor, zz, factor) + jnp.eye(len(factor))[..., None]
    total = 0.0
    while len(b):
        total += (b[0] * (group_weights / m[0, 0])) @ b[0].T
        shares = m[1:, :1] / m[0, 0]
        b, m = b[1:] - shares * b[0], m[1:, 1:] - shares * m[0, 1:]
    return total
