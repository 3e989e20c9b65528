"""A failed subject leaves the others, and their derivatives, alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import glmm_jax as gj
from tests.engine import models as m

WEIGHTS = np.random.default_rng(0).normal(size=(2, 80))


def network_row(params, b, row, *_):
    hidden = jnp.tanh(params[1] * WEIGHTS[0] * row["x"] + params[0])
    return m.poisson_row((hidden @ (params[2] * WEIGHTS[1]) / 20, 0.0), b, row) + jnp.log1p(-1.0 * (row["x"] > 99))


def whole_subject(params, b, rows, mask, *_):
    return jnp.where(mask, m.poisson_row(params, b, rows), 0).sum()


def density(params, b, *_):
    return m.normal_effects(params, b)


ROW = gj.Model(lambda params, b, row, _: m.poisson_row(params, b, row), density, np.zeros(1))
NETWORK = gj.Model(network_row, density, np.zeros(1))
DENSE = gj.Model(lambda p, b, row, _: m.poisson_row(p, [b[0] + row["x"] * b.mean()], row), density, np.zeros(7))
EQUAL, WITH_EMPTY, RAGGED = (4, 4, 4, 4), (4, 0, 4, 4, 0), (3, 0, 90, 1, 2)
LAYOUTS = {
    "equal": (ROW, EQUAL, gj.Importance(64)),
    "empty neighbour": (ROW, WITH_EMPTY, m.LAPLACE),
    "ragged": (ROW, RAGGED, gj.Quadrature(3)),
    "per subject": (gj.Model.per_subject(whole_subject, density, np.zeros(1)), RAGGED, gj.Quadrature(3)),
    "network": (NETWORK, RAGGED, gj.Quadrature(3)),
    "network, empty neighbour": (NETWORK, WITH_EMPTY, m.LAPLACE),
    "dense": (DENSE, EQUAL, gj.Importance(16)),
}


def with_x(sizes, subject, value):
    """Data whose `subject` has `value` as its last x."""
    rows, by = m.simulate(sizes)
    rows["x"][np.flatnonzero(by == subject)[-1]] = value
    return gj.group(rows, by, subjects=dict.fromkeys(range(len(sizes)), 0.0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_masked_sum_has_the_derivatives_of_the_healthy_subjects(layout):
    model, sizes, method = LAYOUTS[layout]

    @m.up_to_hessian
    def masked(params, data, wanted):
        out = gj.integrate(model, params, data, method)
        return jnp.where(out.ok & wanted, out.log_likelihood, 0).sum()

    for bad in (0, 2):
        found = masked(m.PARAMS, with_x(sizes, bad, np.nan), np.ones(len(sizes), bool))
        expected = masked(m.PARAMS, with_x(sizes, bad, 0.5), np.arange(len(sizes)) != bad)
        for ours, theirs in zip(found, expected, strict=True):
            assert np.all(theirs != 0)
            assert_allclose(ours, theirs, rtol=1e-10, equal_nan=False)


def test_a_networks_failed_subject_gets_its_own_status():
    with pytest.warns(gj.IntegrationWarning, match="subject 2.*ZERO_AT_START"):
        gj.integrate(NETWORK, m.PARAMS, with_x(EQUAL, 2, 100.0))


def test_nan_data_are_named_and_the_rest_is_unchanged():
    labels = np.array(list("abcdefghij"))[m.BY]
    rows = {"x": np.where(np.arange(100) == 25, np.nan, m.ROWS["x"]), "y": m.ROWS["y"]}
    clean = gj.integrate(m.POISSON, m.PARAMS, m.DATA).log_likelihood
    message = r"rows\['x'\] holds NaN for subject 'c'"
    with pytest.warns(gj.IntegrationWarning, match=message):
        out = gj.integrate(m.POISSON, m.PARAMS, gj.group(rows, labels))
    np.testing.assert_array_equal(out.log_likelihood, clean.at[2].set(np.nan))
    with pytest.raises(ValueError, match=message):
        gj.log_marginal(m.POISSON, m.PARAMS, gj.group(rows, labels))

    dropped = gj.group(rows, labels, weights=1.0 * (np.arange(10) != 2))
    value, gradient = jax.value_and_grad(lambda params: gj.log_marginal(m.POISSON, params, dropped))(m.PARAMS)
    assert_allclose(value, np.delete(clean, 2).sum())
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("method", [gj.Quadrature(31), m.IMPORTANCE], ids=m.name)
@pytest.mark.slow
def test_points_outside_a_domain_get_no_weight_and_finite_derivatives(method):
    def run(shape):
        return gj.log_integral(lambda b: (shape[0] - 1) * jnp.log(b * (b > 0)) - b, 1.0, method)

    with pytest.warns(gj.IntegrationWarning, match="DOMAIN_EDGE"):
        assert_allclose(run(np.array([6.0])).log_likelihood, np.log(120), atol=5e-3)
    all_three = m.up_to_hessian(lambda shape: run(shape).log_likelihood)
    _, gradient, hessian = all_three(np.array([6.0]))
    assert_allclose(gradient, m.differences(lambda x: all_three(x)[0], np.array([6.0])), rtol=1e-6)
    assert_allclose(hessian, m.differences(lambda x: all_three(x)[1], np.array([6.0])), rtol=1e-5)
