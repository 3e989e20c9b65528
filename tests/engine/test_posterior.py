"""Posterior moments, expectations and draws against conjugate models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import glmm_jax as gj
from tests.engine import models as m


@pytest.mark.parametrize(
    ("q", "method", "tolerance"),
    [(2, m.LAPLACE, 1e-11), (2, gj.Quadrature(3), 1e-11), (2, gj.Importance(2**14), 5e-3), (7, m.LAPLACE, 1e-11)],
)
@pytest.mark.slow
def test_linear_gaussian_moments(q, method, tolerance):
    z = np.random.default_rng(0).normal(size=(10, 10, q))
    model = gj.Model(
        lambda _, b, row: -((row["y"] - row["z"] @ jnp.append(b["first"], b["rest"])) ** 2) / 2,
        lambda _, b: -(b["first"] ** 2 + b["rest"] @ b["rest"]) / 2,
        {"first": 0.0, "rest": np.zeros(q - 1)},
    )
    post = gj.posterior(model, None, gj.group({"z": z.reshape(100, q), "y": m.ROWS["y"]}, m.BY), method)
    covariance = np.linalg.inv(z.mT @ z + np.eye(q))
    mean = (covariance @ z.mT @ m.ROWS["y"].reshape(10, 10, 1))[..., 0]
    assert_allclose(np.column_stack([post.mean["first"], post.mean["rest"]]), mean, atol=tolerance)
    assert_allclose(post.covariance, covariance, atol=tolerance)
    second = post.expect(lambda b: b["first"] * b["rest"])
    assert_allclose(second, covariance[:, 0, 1:] + mean[:, :1] * mean[:, 1:], atol=tolerance)


@pytest.mark.slow
def test_gamma_posterior_and_its_derivatives_on_the_users_scale():
    def ours(params):
        post = gj.posterior(m.FRAILTY, params, m.DATA, gj.Quadrature(127))
        return (post.mean + 2 * post.covariance[:, 0] + post.expect(lambda b: params[0] * jnp.log(b))).sum()

    def exact(params):
        shape, rate = m.frailty_posterior(params)
        return (shape / rate + 2 * shape / rate**2 + params[0] * (jax.lax.digamma(shape) - jnp.log(rate))).sum()

    for found, expected in zip(m.up_to_hessian(ours)(m.PARAMS), m.up_to_hessian(exact)(m.PARAMS), strict=True):
        assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.slow
def test_laplace_with_a_support_is_log_normal():
    shape, rate = m.frailty_posterior(m.PARAMS)
    post = gj.posterior(m.FRAILTY, m.PARAMS, m.DATA)
    assert_allclose(post.mean[:, 0], shape / rate * np.exp(0.5 / shape), rtol=1e-10)
    standardised = np.log(post.sample(m.KEY, 2000)[..., 0] * rate / shape) * shape**0.5
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 0.01


@pytest.mark.slow
def test_draws_follow_the_exact_posterior_and_are_independent():
    shape, rate = m.frailty_posterior(m.PARAMS)
    draws = gj.posterior(m.FRAILTY, m.PARAMS, m.DATA, m.QUADRATURE).sample(m.KEY, 2000)
    assert draws.shape == (2000, 10, 1)
    uniform = stats.gamma.cdf(draws[..., 0] * rate, shape)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(np.column_stack([uniform[1:], uniform[:-1]]).T) - np.eye(20)).max() < 0.09


@pytest.mark.slow
def test_failed_subjects_are_nan_and_leave_gradients_finite():
    def row(params, b, row):
        return m.gaussian_row(params, b, row) + jnp.where(b[0] > row["edge"], np.nan, 0)

    model = gj.Model(row, m.normal_effects, np.zeros(1))
    # The first fails at its mode, the second only at some points.
    data = gj.group({"x": [np.nan, 0, 0], "y": np.zeros(3), "edge": [np.inf, 1, np.inf]}, np.arange(3))
    with pytest.warns(gj.IntegrationWarning):
        post = gj.posterior(model, m.PARAMS, data, m.QUADRATURE)
    assert np.isnan(post.mean[:, 0]).tolist() == [True, True, False]
    assert (np.isnan(post.sample(m.KEY, 3)[..., 0]) == np.array([True, True, False])).all()

    def masked(params):
        post = gj.posterior(model, params, data, m.QUADRATURE)
        return jnp.where(post.ok, post.expect(lambda b: params[2] * b[0]), 0).sum()

    expected = jax.grad(lambda p: -p[0] * p[2] ** 3 / (1 + p[2] ** 2))(m.PARAMS)
    assert_allclose(jax.jit(jax.grad(masked))(m.PARAMS), expected, atol=1e-12)
