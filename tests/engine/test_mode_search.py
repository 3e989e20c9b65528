"""Hard searches find the mode; integrands without one give a status, never a number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from pytest import approx

import glmm_jax as gj
from tests.engine import models as m


def from_starts(h, starts, method=m.LAPLACE):
    """One subject for each start. Under jit, failures are codes alone."""
    starts = np.asarray(starts, float)
    model = gj.Model(lambda _, b, row: h(b), lambda _, b: 0.0, starts[0])
    data = gj.group(np.zeros(len(starts)), np.arange(len(starts)))
    return jax.jit(lambda: gj.integrate(model, None, data, method, start=starts))()


@pytest.mark.parametrize("mean", [1e2, 1e6, 1e9])
def test_large_poisson_means_from_zero(mean):
    data = gj.group({"x": m.ROWS["x"], "y": np.full(100, mean)}, m.BY)
    out = gj.integrate(m.POISSON, np.array([0.0, 0.0, 10.0]), data)
    assert_allclose(np.exp(out.mode), mean - out.mode / 1000, rtol=1e-12)


@pytest.mark.parametrize("q", [1, 2, 7])
def test_student_t_from_where_h_is_convex_and_from_a_minimum(q):
    def h(b):
        return (stats.t.logpdf(b - 8, 3) + stats.t.logpdf(b + 8, 3) - b**2 / 2e4).sum()

    out = from_starts(h, np.outer([0, 3, -4, 30, 1e3], np.ones(q)))
    assert out.ok.all()
    gradients, hessians = jax.jit(jax.vmap(lambda b: (jax.grad(h)(b), jax.hessian(h)(b))))(out.mode)
    assert_allclose(gradients, 0, atol=1e-10)
    assert (np.linalg.eigvalsh(hessians) < 0).all()
    assert_allclose(out.log_det, np.linalg.slogdet(-hessians)[1], atol=1e-10)


def test_a_start_at_a_saddle_moves_off_it():
    out = from_starts(lambda b: 5 * b[0] * b[1] - (b**4 + b**2 / 2).sum(), [[0, 0]])
    assert_allclose(np.abs(out.mode), 1)
    assert out.log_det[0] == approx(np.log(13**2 - 5**2))


def test_the_objective_does_not_depend_on_the_starting_modes():
    params = np.array([-1.5, 0.4, 4.5])
    data = gj.group(*m.simulate((7,) * 300, params, binary=True))
    starts = [scale * np.random.default_rng(1).normal(size=(300, 1)) for scale in (0, 1, 30, np.nan)]
    values = [gj.log_marginal(m.BINARY, params, data, start=start) for start in starts]
    assert np.ptp(values) < 1e-8


def test_start_is_on_the_users_scale_and_falls_back_outside_the_support():
    cold = gj.integrate(m.FRAILTY, m.PARAMS, m.DATA)
    for start in (cold.mode, np.array([50.0]), -cold.mode):
        assert_allclose(gj.integrate(m.FRAILTY, m.PARAMS, m.DATA, start=start).mode, cold.mode, rtol=1e-11)


def test_start_chooses_between_modes():
    assert_allclose(from_starts(lambda b: -((b**2 - 4) ** 2), [-3, 3]).mode, [-2, 2])


DEGENERATE = {
    "flat top": (1, lambda b: -(b[0] ** 4)),
    "no maximum": (1, lambda b: -jnp.exp(b[0])),
    "separation": (1, lambda b: -jax.nn.softplus(b[0])),
    "unbounded": (1, lambda b: b[0] ** 2),
    "constant": (1, lambda b: 0 * b[0]),
    "kink": (1, lambda b: -jnp.abs(b[0]) - b[0] ** 2),
    "offset kink": (1, lambda b: -jnp.abs(b[0] - 0.3) - b[0] ** 2),
    "ridge": (2, lambda b: -((0.1 * b[0] + 0.7 * b[1] - 1) ** 2)),
    "ring": (2, lambda b: -((b @ b - 1) ** 2)),
    "one flat top": (7, lambda b: -(b[0] ** 4) - b[1:] @ b[1:]),
    "dense ridge": (7, lambda b: -(jnp.diff(b * np.linspace(0.3, 1.7, 7)) ** 2).sum()),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.slow
def test_no_plausible_number_without_a_regular_mode(case):
    q, h = DEGENERATE[case]
    scales = np.repeat([0, 1e-9, 1e-4, 0.1, 1, 5, 50], 8)[:, None]
    out = from_starts(h, scales * np.random.default_rng(0).normal(size=(len(scales), q)))
    assert not out.ok.any()
    assert np.isnan(out.log_likelihood).all() and np.isnan(out.log_det).all() and np.isnan(out.mode).all()


@pytest.mark.parametrize("method", m.METHODS[1:], ids=m.name)
def test_non_finite_densities_at_the_start_or_at_a_point(method):
    model = gj.Model(lambda _, b, row: jnp.where(b > row[0], row[1], -(b**2)), lambda _, b: 0.0, 0.0)
    rows = np.array([[edge, value] for edge in (-9.0, 1.0) for value in (-np.inf, np.inf, np.nan)])
    with pytest.warns(gj.IntegrationWarning, match="subject 3.*DOMAIN_EDGE"):
        out = gj.integrate(model, None, gj.group(rows, np.arange(6)), method)
    at_start = ["ZERO_AT_START", "INFINITE_DENSITY", "NAN_DENSITY"]
    assert [gj.Status(code).name for code in out.status.tolist()] == [*at_start, "DOMAIN_EDGE", *at_start[1:]]
    z, weights = np.polynomial.hermite.hermgauss(15)
    inside = weights[z < 1].sum() if method is m.QUADRATURE else np.pi**0.5 * stats.norm.cdf(2**0.5)
    assert_allclose(out.log_likelihood, [np.nan, np.inf, np.nan, np.log(inside), np.inf, np.nan], atol=0.005)


def test_log_integral_warns_when_it_fails():
    with pytest.warns(gj.IntegrationWarning, match="NOT_POSITIVE_DEFINITE"):
        assert np.isnan(gj.log_integral(lambda b: 0 * b, 0.0).log_likelihood)
