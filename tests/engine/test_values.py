"""Marginal likelihoods against closed forms and direct integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special

import glmm_jax as gj
from glmm_jax.engine.points import gauss_hermite
from tests.engine import models as m


def test_poisson_by_all_three_methods():
    params = np.array([3.0, 0.0, 2.0])
    rows, by = m.simulate(params=params)
    exact = [m.direct_log_integral(m.poisson_h(params, rows, by == k)) for k in range(10)]
    laplace, quadrature, sampled = (gj.integrate(m.POISSON, params, gj.group(rows, by), rule) for rule in m.METHODS)
    assert_allclose(laplace.log_likelihood, exact, atol=0.03)  # Laplace's own error, for a group of few counts
    assert_allclose(quadrature.log_likelihood, exact, rtol=0, atol=1e-5)
    finer = gj.integrate(m.POISSON, params, gj.group(rows, by), gj.Quadrature(63))
    assert_allclose(finer.log_likelihood, exact, rtol=0, atol=1e-9)
    assert_allclose(sampled.log_likelihood, exact, atol=0.01)
    assert np.isnan(quadrature.standard_error).all()
    one_node = gj.integrate(m.POISSON, params, gj.group(rows, by), gj.Quadrature(1))
    assert_allclose(one_node.log_likelihood, laplace.log_likelihood, rtol=1e-12)


def linear_gaussian(q):
    """A model with a full covariance, its data, and its likelihood in closed form."""
    rng = np.random.default_rng(q)
    root = rng.normal(size=(q, q)) / q**0.5
    base, z, y = root @ root.T, rng.normal(size=(3, 5, q)), rng.normal(size=(3, 5))

    def covariance(params):
        return params[1] * base + 0.3 * np.eye(q)

    model = gj.Model(
        lambda params, b, row: stats.norm.logpdf(row["y"], params[0] + row["z"] @ b, params[2]),
        lambda params, b: stats.multivariate_normal.logpdf(b, jnp.zeros(q), covariance(params)),
        np.zeros(q),
    )

    def exact(params):
        marginal = z @ covariance(params) @ z.mT + params[2] ** 2 * np.eye(5)
        return jax.vmap(stats.multivariate_normal.logpdf)(y, jnp.full(y.shape, params[0]), marginal).sum()

    return model, gj.group({"z": z.reshape(15, q), "y": y.ravel()}, np.repeat(np.arange(3), 5)), exact


@pytest.mark.parametrize("q", [1, 2, 6, 7, 50])
@pytest.mark.slow
def test_linear_gaussian_value_gradient_and_hessian(q):
    model, data, exact = linear_gaussian(q)
    params = np.array([0.2, 0.7, 0.9])
    # Six is the most that is written out entry by entry, and its Hessian is slow to compile.
    derive = m.up_to_hessian if q != 6 else lambda f: jax.jit(jax.value_and_grad(f))
    found = derive(lambda params: gj.log_marginal(model, params, data))(params)
    for ours, theirs in zip(found, derive(exact)(params), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9)
    sampled = gj.integrate(model, params, data, m.IMPORTANCE)
    assert abs(sampled.log_likelihood.sum() - found[0]) < 4 * np.linalg.norm(sampled.standard_error) < 0.2
    if q in (2, 7):
        assert gj.log_marginal(model, params, data, gj.Quadrature(3)) == approx(float(found[0]), rel=1e-12)


@pytest.mark.slow
def test_gamma_frailty_tends_to_the_negative_multinomial():
    shape, rate = m.frailty_posterior(m.PARAMS)
    y, prior = m.ROWS["y"], m.PARAMS[2]
    rows = np.bincount(m.BY, y * (m.PARAMS[0] + m.PARAMS[1] * m.ROWS["x"]) - special.gammaln(y + 1))
    exact = rows + prior * np.log(prior) - special.gammaln(prior) + special.gammaln(shape) - shape * np.log(rate)
    rules = [m.LAPLACE, m.QUADRATURE, gj.Quadrature(127), gj.Importance(2**14)]
    results = [gj.integrate(m.FRAILTY, m.PARAMS, m.DATA, rule) for rule in rules]
    errors = [np.abs(out.log_likelihood - exact).max() for out in results]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 1e-9 and errors[3] < 2e-4
    assert_allclose(results[0].mode[:, 0], shape / rate, rtol=1e-10)  # the mode of log b, on the user's scale


def test_large_binary_groups_beside_a_single_row():
    data = gj.group(*m.simulate((3000, 1, 3000, 3000), binary=True))
    laplace, quadrature = (gj.integrate(m.BINARY, m.PARAMS, data, rule).log_likelihood for rule in m.METHODS[:2])
    assert np.isfinite(laplace).all() and np.isfinite(quadrature).all()
    assert_allclose(np.delete(laplace, 1), np.delete(quadrature, 1), rtol=0, atol=1e-3)


def test_the_sinh_grid_handles_heavy_tails():
    def error(grid):
        return abs(gj.log_integral(lambda b: stats.t.logpdf(b, 3), 1.0, gj.Quadrature(63, grid)).log_likelihood)

    assert error("sinh") < 1e-5 < 1e-4 < error("hermite")


@pytest.mark.parametrize("nodes", [1, 2, 15, 100, 1023])
def test_gauss_hermite_tables(nodes):
    z, log_weights = gauss_hermite(nodes)
    expected_z, weights = special.roots_hermitenorm(nodes)
    assert_allclose(z, expected_z, atol=1e-11)
    assert_allclose(np.exp(log_weights - z**2 / 2), weights, rtol=1e-8, atol=1e-200)


@pytest.mark.slow
def test_supports_on_pytree_effects_add_their_jacobians():
    above_two = gj.Bijection(lambda u: 2 + jax.nn.softplus(u), lambda b: jnp.log(jnp.expm1(b - 2)))

    def h(b):
        return stats.beta.logpdf(b["share"], 3, 5) + stats.gamma.logpdf(b["pair"] - 2, 4).sum() - b["free"] ** 2

    start = {"share": 0.0, "pair": np.full(2, 3.0), "free": 1.0}
    out = gj.log_integral(h, start, gj.Quadrature(21), support={"share": gj.unit_interval, "pair": above_two})
    assert out.log_likelihood == approx(np.log(np.pi) / 2, abs=1e-4)
    assert out.mode["share"] == approx(3 / 8) and out.mode["pair"].shape == (2,)


def test_a_heavy_tail_on_a_positive_support_does_not_gain_mass_at_far_points():
    out = gj.log_integral(lambda b: -2 * jnp.log1p(b), 1.0, gj.Quadrature(255, "sinh"), support=gj.positive)
    assert out.log_likelihood == approx(0, abs=1e-9)


def test_log_integral_is_differentiable_in_what_h_captures():
    def log_gamma(a):
        return gj.log_integral(lambda u: a * u - jnp.exp(u), 0.0, gj.Quadrature(63)).log_likelihood

    expected = special.gammaln(5), special.digamma(5), special.polygamma(1, 5)
    assert_allclose(m.up_to_hessian(log_gamma)(5.0), expected, rtol=1e-9)
