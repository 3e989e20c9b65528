"""Textbook arithmetic of Laplace's approximation and of log weights, to the last printed digit but one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from pytest import approx

import glmm_jax as gj


def printed(value):
    return approx(value, abs=3e-5)


def two_counts(b):
    return 2 * b - 2 * jnp.exp(b) + stats.norm.logpdf(b, 0.0, 2.0)


def quadratic(height, curvature):
    height, curvature = np.array([height]), np.asarray(curvature, float)
    return gj.log_integral(lambda b: height[0] - b @ curvature @ b / 2, np.ones(len(curvature)))


def test_poisson_random_intercept_ledger():
    model = gj.Model(
        lambda sd, b, y: stats.poisson.logpmf(y, jnp.exp(b)), lambda sd, b: stats.norm.logpdf(b, 0.0, sd), 1.0
    )
    data = gj.group([1, 1], by=[0, 0])
    out = gj.integrate(model, 2.0, data)
    assert out.mode[0] == approx(0, abs=1e-11)
    assert out.log_height[0] == printed(-3.61209)
    assert np.exp(out.log_det[0]) == approx(2.25)
    assert out.log_likelihood[0] == printed(-3.09862)
    assert np.exp(out.log_likelihood[0]) == approx(0.0451, abs=1e-4)
    # The normaliser depends on the SD: log L = -2 - log sd - ½ log(2 + 1/sd²).
    assert jax.grad(lambda sd: gj.log_marginal(model, sd, data))(2.0) == approx(-1 / 2 + 1 / 8 / 2.25)


def test_omitting_the_normaliser_shifts_the_value():
    assert gj.log_integral(lambda b: 2 * b - 2 * jnp.exp(b) - b**2 / 8, 1.0).log_likelihood == printed(-1.48653)


@pytest.mark.parametrize(("log_jacobian", "expected"), [(np.log(2), -3.09861), (0.0, -3.09861 - 0.69315)])
def test_rescaled_coordinates(log_jacobian, expected):
    shift = np.array([log_jacobian])
    out = gj.log_integral(lambda z: two_counts(2 * z) + shift[0], 1.0)
    assert np.exp(out.log_det) == approx(9)
    assert out.log_likelihood == printed(expected)


def test_two_dimensional_curvature():
    out = quadratic(-5.0, [[2, 0], [0, 8]])
    assert (out.log_likelihood, -out.log_det / 2) == printed((-4.54842, -1.38629))
    assert out.log_likelihood + out.log_det / 2 == printed(-3.16212)


def test_laplace_exercises():
    assert quadratic(-2.4, [[4]]).log_likelihood == printed(-2.17421)
    assert -quadratic(0.0, [[4, 1], [1, 4]]).log_det / 2 == printed(-1.35403)  # eigenvalues 3 and 5
    tripled = gj.log_integral(lambda b: -(b**2), 1.0, support=gj.Bijection(lambda z: 3 * z, lambda b: b / 3))
    assert (tripled.log_height, np.exp(tripled.log_det)) == printed((1.09861, 18))
    assert tripled.log_likelihood == approx(np.log(np.pi) / 2)


def test_log_mean_exp_examples():
    assert gj.log_mean_exp([-20.0, -21, -25]) == approx(-20.7804, abs=1e-4)
    assert np.exp(gj.log_mean_exp([-20.0, -21, -25])) == approx(9.4443e-10, abs=1e-13)
    assert gj.log_mean_exp([-1000.0, -1001, -1010]) == approx(-1000.7853, abs=1e-4)
    assert gj.log_mean_exp([-3, -5]) == approx(-3.566, abs=1e-3)


def test_normalising_large_log_weights():
    weights = np.exp(gj.normalize_log_weights([1000.0, 999, 998]))
    assert weights == approx([0.6652, 0.2447, 0.0900], abs=1e-4)
    assert gj.effective_sample_size([1000.0, 999, 998]) == approx(1 / (weights**2).sum())


def test_a_common_shift_moves_only_the_estimate():
    log_weights = np.random.default_rng(0).normal(size=(3, 4))
    assert gj.log_mean_exp(log_weights + 900, axis=0) == approx(np.log(np.exp(log_weights).mean(0)) + 900, rel=1e-14)
    assert np.allclose(gj.normalize_log_weights(log_weights + 900), gj.normalize_log_weights(log_weights))


def test_zero_weights_are_ignored_with_finite_gradients():
    log_weights = jnp.array([0.0, -np.inf, 0.0])
    assert gj.log_mean_exp(log_weights) == approx(np.log(2 / 3))
    assert gj.effective_sample_size(log_weights) == approx(2)
    assert jax.grad(gj.log_mean_exp)(log_weights) == approx(np.array([0.5, 0, 0.5]))
    assert jax.grad(gj.effective_sample_size)(log_weights) == approx(np.zeros(3))
    assert jax.grad(lambda x: gj.normalize_log_weights(x)[0])(log_weights) == approx(np.array([0.5, 0, -0.5]))


def test_other_non_finite_log_weights_are_passed_on():
    assert gj.log_mean_exp([-np.inf, -np.inf]) == -np.inf
    assert gj.effective_sample_size([-np.inf, -np.inf]) == 0
    assert gj.log_mean_exp([np.inf, 0.0]) == np.inf
    assert np.isnan(gj.log_mean_exp([np.nan, 0.0]))
    assert np.isnan(gj.normalize_log_weights([-np.inf, -np.inf])).all()
    with pytest.raises(ValueError, match="at least one entry"):
        gj.log_mean_exp([])
