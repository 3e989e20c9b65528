"""Restricted maximum likelihood, as a term added to the log likelihood.

Integrating β out of a linear model gives log L(β̂, θ) - ½ log|XᵀV⁻¹X| + (p/2) log 2π. The added term is free of β, so
maximising over β and θ together finds β̂ as well.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.marginal import integrate
from glmm_jax.families import get_family
from glmm_jax.formula.model import build_model, effect_spans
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
    z = np.column_stack([x[:, :0], *(dense("mean", f"z{k}", e.basis.constant) for k, e in enumerate(mean.effects))])
    d = dense("dispersion", "x", dispersion.basis.constant)
    weights = rows.get("frequency", 1.0) * rows.get("precision", 1.0) * np.ones(len(subject))
    weights *= np.exp(-2 * rows["dispersion"].get("offset", 0.0))
    products = partial(_cross_products, x, z, group_weights[subject])
    one_sigma = dispersion.basis.constant and dispersion.basis.size == 1 and data.factors is None
    if one_sigma:
        known = products(weights, lambda values: np.add.reduceat(values, np.asarray(data.starts)))
    # The last term turns the determinant of the working columns into that of the user's.
    constant = np.array([x.shape[1] / 2 * math.log(2 * math.pi) + np.linalg.slogdet(mean.basis.transform)[1]])
    unit = np.array([mean.unit])

    def information(params: Any) -> Any:
        """XᵀV⁻¹X."""
        gamma = dispersion.origin + params["dispersion"]
        blocks = [e.structure.factor(theta) for e, theta in zip(mean.effects, params["random"]["mean"], strict=True)]
        factor, precisions = unit * jax.scipy.linalg.block_diag(*blocks), weights * jnp.exp(-2 * (d @ gamma))
        if data.factors is not None:
            return _by_least_squares(submodels, data, params, x, z @ factor, precisions * group_weights[subject])
        if one_sigma:
            xx, zx, zz = (jnp.exp(-2 * gamma[0]) * part for part in known)
        else:
            by_subject = partial(jax.ops.segment_sum, segment_ids=subject, num_segments=len(group_weights))
            xx, zx, zz = products(precisions, by_subject)
        return xx - _explained(factor, zx, zz, group_weights) if mean.effects else xx

    return lambda params: (constant - jnp.log(jnp.diag(jnp.linalg.cholesky(information(params)))).sum())[0]


def _by_least_squares(
    submodels: dict[str, Submodel], data: GroupedData, params: Any, x: Any, loadings: Any, weights: Any
) -> Any:
    """XᵀV⁻¹X = (X - ZLU)ᵀW(X - ZLU) + UᵀU, where U = -∂mode/∂β minimises it.

    At a minimum, U's own change does not matter to the first derivative, which is the only one that this gives rightly.
    """
    assert data.factors is not None
    # U does not depend on the response, so take it where the response, the offset and β are zero, as is the mode.
    mean = replace(submodels["mean"], origin=0 * submodels["mean"].origin)
    model = build_model(get_family("gaussian"), submodels | {"mean": mean})
    columns = {name: column for name, column in data.rows["mean"].items() if name != "offset"}
    zeros = replace(data, rows=data.rows | {"y": jnp.zeros(len(x)), "mean": columns})

    def modes(beta: Any) -> Any:
        out = integrate(model, jax.lax.stop_gradient(params) | {"mean": beta}, zeros)
        return out.mode, out.ok.all()

    slopes, found = jax.jacfwd(modes, has_aux=True)(np.zeros(x.shape[1]))
    unit, residuals, total = np.array([mean.unit]), x, 0.0
    places = [
        (e.term.group, j)
        for e, span in zip(mean.effects, effect_spans(submodels).values(), strict=True)
        for j in range(span.start, span.stop)
    ]
    for loading, (name, j) in zip(loadings.T, places, strict=True):
        u = -slopes[name][:, j] / unit
        residuals = residuals - loading[:, None] * u[data.factors.codes[name]]
        total += (u.T * np.asarray(data.weights)[data.factors.subject[name]]) @ u
    return jnp.where(found, total + (residuals.T * weights) @ residuals, jnp.nan)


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
