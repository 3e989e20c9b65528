"""Models, data and reference calculations that the engine's tests share, so that they share compiled code too."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import integrate, optimize

import glmm_jax as gj

KEY = jax.random.key(0)
LAPLACE, QUADRATURE, IMPORTANCE = gj.Laplace(), gj.Quadrature(15), gj.Importance(1024, KEY)
METHODS = [LAPLACE, QUADRATURE, IMPORTANCE]


def name(method):
    return type(method).__name__


def poisson_row(params, b, row):
    eta = params[0] + params[1] * row["x"] + b[0]
    return row["y"] * eta - jnp.exp(eta) - jax.lax.lgamma(row["y"] + 1.0)


def binary_row(params, b, row):
    eta = params[0] + params[1] * row["x"] + b[0]
    return row["y"] * eta - jax.nn.softplus(eta)


def normal_effects(params, b):
    return stats.norm.logpdf(b, 0.0, params[2]).sum()


# The parameters are (intercept, slope, SD of the effects).
POISSON = gj.Model(poisson_row, normal_effects, np.zeros(1))
BINARY = gj.Model(binary_row, normal_effects, np.zeros(1))
PARAMS = np.array([0.3, -0.4, 0.8])


def simulate(sizes=(10,) * 10, params=PARAMS, binary=False, seed=0):
    """Rows and their labels."""
    rng = np.random.default_rng(seed)
    by = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(by))
    eta = params[0] + params[1] * x + params[2] * rng.normal(size=len(sizes))[by]
    y = rng.random(len(by)) < 1 / (1 + np.exp(-eta)) if binary else rng.poisson(np.exp(eta))
    return {"x": x, "y": y.astype(float)}, by


ROWS, BY = simulate()
DATA = gj.group(ROWS, BY)


def direct_log_integral(h, f=lambda b: 1.0):
    """log ∫ f exp(h) in one dimension, by QUADPACK around the mode."""
    peak = optimize.minimize_scalar(lambda b: -h(b), bracket=(-1, 1)).x
    edges = peak + np.array([-30, -3, -0.3, 0, 0.3, 3, 30])
    value = integrate.quad(lambda b: f(b) * np.exp(h(b) - h(peak)), *edges[[0, -1]], points=edges[1:-1], epsabs=0)[0]
    return h(peak) + np.log(value)


def poisson_h(params, rows, chosen):
    from scipy.stats import norm, poisson

    x, y = rows["x"][chosen], rows["y"][chosen]
    return lambda b: poisson.logpmf(y, np.exp(params[0] + params[1] * x + b)).sum() + norm.logpdf(b, 0, params[2])


def differences(f, x, step=1e-3):
    """The Jacobian of `f` by fourth-order central differences, with the inputs' axis last."""

    def along(d):
        return (8 * (np.asarray(f(x + d)) - f(x - d)) - (np.asarray(f(x + 2 * d)) - f(x - 2 * d))) / (12 * step)

    return np.stack([along(d) for d in step * np.eye(len(x))], axis=-1)


def gaussian_row(params, b, row, *_):
    return stats.norm.logpdf(row["y"], params[0] + params[1] * row["x"] + b[0], 1.0)


GAUSSIAN = gj.Model(gaussian_row, lambda params, b, *_: normal_effects(params, b), np.zeros(1))


def gaussian_exact(params, rows, by, n_subjects):
    """Each subject's log likelihood under GAUSSIAN, whose covariance is I + sd² 11ᵀ."""
    residual = rows["y"] - params[0] - params[1] * rows["x"]
    n, first, second = (jax.ops.segment_sum(residual**k, by, n_subjects) for k in range(3))
    inflation = 1 + n * params[2] ** 2
    return -0.5 * (n * np.log(2 * np.pi) + jnp.log(inflation) + second - params[2] ** 2 * first**2 / inflation)


def gamma_density(params, b):
    return stats.gamma.logpdf(b[0], params[2], scale=1 / params[2])


def frailty_row(params, b, row):
    return stats.poisson.logpmf(row["y"], b[0] * jnp.exp(params[0] + params[1] * row["x"]))


FRAILTY = gj.Model(frailty_row, gamma_density, np.ones(1), support=gj.positive)


def frailty_posterior(params):
    """The shape and rate of each subject's gamma posterior under FRAILTY and DATA."""
    means = jnp.exp(params[0] + params[1] * ROWS["x"])
    return params[2] + np.bincount(BY, ROWS["y"]), params[2] + means.reshape(10, 10).sum(1)


def up_to_hessian(f):
    """One compiled function for the value, gradient and Hessian."""

    def gradient(*arguments):
        value, slope = jax.value_and_grad(f)(*arguments)
        return slope, (value, slope)

    def all_three(*arguments):
        hessian, lower = jax.jacfwd(gradient, has_aux=True)(*arguments)
        return *lower, hessian

    return jax.jit(all_three)
