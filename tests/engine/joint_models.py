"""Small nested and crossed problems, and Laplace's approximation over all their effects at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm

import glmm_jax as gj

PARAMS = np.array([0.3, -0.4, -0.5, 0.2])


def log_likelihood(params, b, row):
    """Poisson counts whose mean is not linear in the effects, so every block of the curvature is in play."""
    terms = [effect @ row["z"][: len(effect)] for _, effect in sorted(b.items())]
    eta = params[0] + params[1] * row["z"][1] + sum(terms) + 0.2 * jnp.sin(terms[0]) * terms[-1]
    return row["y"] * eta - jnp.exp(eta) - jax.scipy.special.gammaln(row["y"] + 1)


def normal(params, b):
    return norm.logpdf(b + params[3] * jnp.roll(b, 1), 0, jnp.exp(params[2])).sum()


def logistic(params, b):
    return jax.scipy.stats.logistic.logpdf(b, 0, 0.5 * jnp.exp(params[2] + params[3])).sum()


def model_of(sizes):
    densities = {name: (normal, logistic)[k % 2] for k, name in enumerate(sorted(sizes))}
    return gj.Model(log_likelihood, densities, {name: np.zeros(size) for name, size in sizes.items()})


def rows_for(n, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": rng.poisson(1.5, n).astype(float), "z": np.column_stack([np.ones(n), rng.normal(0, 0.5, (n, 7))])}


def dense_parts(model, rows, by):
    """h over one flat vector of all effects, that vector's zero, and the way back to effects by factor."""
    codes = {name: np.unique(labels, return_inverse=True)[1] for name, labels in by.items()}
    zero, unravel = ravel_pytree({k: np.zeros((c.max() + 1, len(model.effects[k]))) for k, c in codes.items()})

    def h(params, flat):
        b = unravel(flat)
        terms = jax.vmap(model.log_likelihood, (None, 0, 0))(params, {k: b[k][c] for k, c in codes.items()}, rows)
        return terms.sum() + sum(jax.vmap(model.log_density[k], (None, 0))(params, b[k]).sum() for k in b)

    return h, zero, unravel


def dense_laplace(model, rows, by):
    """A function from the parameters to the value, the modes by factor and H⁻¹."""
    from scipy.optimize import minimize

    h, zero, unravel = dense_parts(model, rows, by)
    expand = jax.jit(lambda p, u: (*jax.value_and_grad(h, 1)(p, u), -jax.hessian(h, 1)(p, u)))

    def laplace(params):
        u = minimize(lambda u: [-np.asarray(x) for x in expand(params, u)[:2]], zero, jac=True).x
        for _ in range(4):
            height, gradient, curvature = map(np.asarray, expand(params, u))
            u = u + np.linalg.solve(curvature, gradient)
        value = height + (len(u) * np.log(2 * np.pi) - np.linalg.slogdet(curvature)[1]) / 2
        return value, unravel(u), np.linalg.inv(curvature)

    return laplace


def differences(f, x, step=1e-3):
    """The derivative by five-point differences."""
    weights = {-2: 1, -1: -8, 1: 8, 2: -1}
    return np.array([sum(w * f(x + k * step * e) for k, w in weights.items()) for e in np.eye(len(x))]) / (12 * step)
