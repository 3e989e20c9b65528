"""Likelihoods written with control flow and with other libraries."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats
from numpy.testing import assert_allclose
from numpyro import distributions

import glmm_jax as gj
from tests.engine import models as m


def assert_same(ours, plain, params=m.PARAMS, data=m.DATA, method=m.LAPLACE, rtol=1e-10):
    def evaluate(model):
        value, gradient = jax.value_and_grad(lambda params: gj.log_marginal(model, params, data, method))(params)
        return np.append(value, gradient)

    assert_allclose(evaluate(ours), evaluate(plain), rtol=rtol, equal_nan=False)


def test_scan_over_a_subjects_rows():
    def log_likelihood(params, b, rows, mask):
        def step(total, entry):
            return total + jnp.where(entry[1], m.poisson_row(params, b, entry[0]), 0), None

        return lax.scan(step, 0.0, (rows, mask))[0]

    assert_same(gj.Model.per_subject(log_likelihood, m.normal_effects, np.zeros(1)), m.POISSON)


def test_cond_and_jax_scipy_stats():
    def row(params, b, row):
        mean = jnp.exp(params[0] + params[1] * row["x"] + b[0])
        return lax.cond(row["y"] == 0, lambda: -mean, lambda: stats.poisson.logpmf(row["y"], mean))

    assert_same(gj.Model(row, m.normal_effects, np.zeros(1)), m.POISSON)


@pytest.mark.slow
def test_a_bernoulli_probability_that_rounds_to_one():
    def row(params, b, row):
        return stats.bernoulli.logpmf(row["y"], jax.nn.sigmoid(params[0] + params[1] * row["x"] + b[0]))

    data = gj.group({"x": m.ROWS["x"], "y": np.ones(100)}, m.BY)
    assert_same(gj.Model(row, m.normal_effects, np.zeros(1)), m.BINARY, np.array([0.0, 0.1, 20.0]), data, m.QUADRATURE)


@pytest.mark.parametrize("params", [m.PARAMS, np.array([0.0, 0.0, 1.0])], ids=["anywhere", "at a logit of zero"])
def test_numpyro_distributions(params):
    def row(params, b, row):
        return distributions.Bernoulli(logits=params[0] + params[1] * row["x"] + b[0]).log_prob(row["y"])

    model = gj.Model(row, lambda params, b: distributions.Normal(0, params[2]).log_prob(b[0]), np.zeros(1))
    successes = np.arange(10) < np.array([0, 1, 2, 3, 4, 5, 5, 7, 9, 10])[:, None]  # five put the mode at zero too
    assert_same(model, m.BINARY, params, gj.group({"x": m.ROWS["x"], "y": 1.0 * successes.ravel()}, m.BY))


def decay_model(solve):
    def log_likelihood(params, b, rows, mask):
        level = solve(jnp.exp(params[0] + b[0]), rows["t"])
        return jnp.where(mask, stats.norm.logpdf(rows["y"], level + params[1], 0.3), 0).sum()

    return gj.Model.per_subject(log_likelihood, m.normal_effects, np.zeros(1))


def by_diffrax(**options):
    def solve(rate, times):
        term, saveat = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.SaveAt(ts=times)
        return diffrax.diffeqsolve(
            term, diffrax.Heun(), 0.0, 1.0, 1 / 15, 1.0, saveat=saveat, max_steps=16, **options
        ).ys

    return decay_model(solve)


DECAY = gj.group({"t": [0.2, 0.6, 1.0, 0.4, 1.0], "y": [0.5, 0.1, 0.0, 0.4, 0.2]}, [0, 0, 0, 1, 1])


@pytest.mark.slow
def test_diffrax_with_the_direct_adjoint():
    heun = decay_model(lambda rate, times: (1 - rate / 15 + (rate / 15) ** 2 / 2) ** (15 * times))
    assert_same(by_diffrax(adjoint=diffrax.DirectAdjoint(), throw=False), heun, data=DECAY, rtol=1e-8)


def test_diffraxs_default_adjoint_gets_advice():
    with pytest.raises(TypeError, match="DirectAdjoint"):
        gj.log_marginal(by_diffrax(), m.PARAMS, DECAY)
