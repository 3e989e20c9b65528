"""The tolerances of float32 that docs/large.md states, where its sums are longest."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import glmm_jax as gj

START = {"beta": np.zeros(2), "log_sd": 0.0}
SIZES = {"a million subjects": np.full(10**6, 3), "a subject of 100,000 rows": np.append(10**5, np.full(500, 4))}


def log_likelihood(params, b, row):
    eta = params["beta"][0] + params["beta"][1] * row["x"] + b
    return row["y"] * eta - jnp.exp(eta)


MODEL = gj.Model(log_likelihood, lambda params, b: norm.logpdf(b, 0.0, jnp.exp(params["log_sd"])), 0.0, concave=True)


@cache
def simulated(shape):
    rng, sizes = np.random.default_rng(0), SIZES[shape]
    by, x = np.repeat(np.arange(len(sizes)), sizes), rng.normal(size=sizes.sum())
    return {"x": x, "y": rng.poisson(np.exp(-0.5 + 0.4 * x + rng.normal(0, 0.7, len(sizes))[by]))}, by


def both(shape):
    return [gj.group(*simulated(shape), dtype=dtype) for dtype in (np.float32, np.float64)]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SIZES)
def test_value_and_gradient(shape):
    def evaluate(data):
        function = jax.value_and_grad(lambda params, data: gj.log_marginal(MODEL, params, data, gj.Quadrature(3)))
        value, gradient = jax.jit(function)(START, data)
        return value, np.hstack(jax.tree.leaves(gradient))

    (single, slope), (double, exact) = map(evaluate, both(shape))
    assert single.dtype == np.float32
    assert_allclose(single, double, rtol=1e-6)
    assert np.linalg.norm(slope - exact) < 1e-5 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SIZES)
def test_fit(shape):
    single, double = (gj.fit(MODEL, START, data, gj.Laplace()) for data in both(shape))
    assert single.converged
    assert_allclose(single.log_likelihood, double.log_likelihood, rtol=1e-6)
    assert (np.abs(single.entries.values - double.entries.values) < 0.1 * double.entries.errors).all()
    assert_allclose(single.entries.errors, double.entries.errors, rtol=0.05)


def test_matrix_products_keep_single_precision():
    model = gj.Model(lambda w, b, row: -((row @ w - b) ** 2), lambda w, b: -(b**2), 0.0)
    data = gj.group(np.ones((4, 40)), [0, 0, 1, 1], dtype=np.float32)
    code = str(jax.make_jaxpr(lambda w: gj.log_marginal(model, w, data))(np.ones(40, np.float32)))
    assert code.count("dot_general[") == code.count("precision=(Precision.HIGHEST") > 0
