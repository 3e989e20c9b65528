"""Importance sampling: its points, proposals, standard error and diagnostics."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special
from scipy import stats as reference

import glmm_jax as gj
from glmm_jax.engine import sobol
from glmm_jax.engine.rules import key_words
from glmm_jax.engine.sampling_diagnostics import pareto_k
from tests.engine import models as m


@cache
def over_keys(q, points):
    """Estimates and standard errors, `(keys, subjects)`, for a binary model with q correlated effects."""
    rng = np.random.default_rng(q)
    z = np.column_stack([np.ones(160), rng.normal(size=(160, q - 1))]) / q**0.5
    data = gj.group({"z": z, "y": 1.0 * (rng.random(160) < 0.3)}, np.repeat(np.arange(16), 10))

    def row(_, b, row):
        return row["y"] * (row["z"] @ b) - jax.nn.softplus(row["z"] @ b)

    model = gj.Model(row, lambda _, b: stats.norm.logpdf(b, 0.0, 1.5).sum(), np.zeros(q))
    results = [
        gj.integrate(model, None, data, gj.Importance(1024, jax.random.key(k), points=points)) for k in range(100)
    ]
    return np.array([out.log_likelihood for out in results]), np.array([out.standard_error for out in results])


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize("points", ["sobol", "independent"])
@pytest.mark.parametrize("q", [1, 3, 8])
@pytest.mark.slow
def test_the_reported_error_is_the_real_one(q, points):
    estimates, errors = over_keys(q, points)
    assert rms(errors) == approx(rms(estimates.std(0, ddof=1)), rel=0.25)
    assert rms(np.linalg.norm(errors, axis=1)) == approx(estimates.sum(1).std(ddof=1), rel=0.25)


@pytest.mark.parametrize(("q", "gain"), [(1, 8), (3, 3.5), (8, 1.5)])
@pytest.mark.slow
def test_default_points_beat_independent_ones(q, gain):
    default, independent = (over_keys(q, points)[0] for points in ("sobol", "independent"))
    truth = default.mean(0)
    assert abs((independent - truth).mean()) < 4 * rms(independent - truth) / independent.size**0.5
    assert rms(independent - truth) > gain * rms(default - truth)


@pytest.mark.slow
def test_identical_subjects_get_independent_draws():
    n = 400
    data = gj.group(jax.tree.map(lambda x: np.tile(x[:10], n), m.ROWS), np.repeat(np.arange(n), 10))
    exact = m.direct_log_integral(m.poisson_h(m.PARAMS, m.ROWS, m.BY == 0))
    runs = [gj.integrate(m.POISSON, m.PARAMS, data, gj.Importance(256, jax.random.key(k))) for k in range(100)]
    errors = np.array([out.log_likelihood for out in runs]) - exact
    assert rms(errors.sum(1)) == approx(n**0.5 * rms(errors), rel=0.25)


def test_small_keys_labels_and_dimensions_never_share_a_stream():
    words = [sobol.streams(key_words(jax.random.key(k)), jnp.arange(20, dtype=jnp.uint32), 10) for k in range(10)]
    assert len(np.unique(words)) == np.size(words)


@pytest.mark.parametrize("labels", [np.arange(10) * 7, np.arange(10) / 2, np.array(list("abcdefghij"))], ids=str)
def test_draws_follow_the_label_through_subsets_and_batches(labels):
    data = gj.group(m.ROWS, labels[m.BY])
    everyone = gj.integrate(m.POISSON, m.PARAMS, data, m.IMPORTANCE).log_likelihood
    even = m.BY % 2 == 0
    for part in (gj.group(jax.tree.map(lambda x: x[even], m.ROWS), labels[m.BY[even]]), *data.batches(5, m.KEY)):
        out = gj.integrate(m.POISSON, m.PARAMS, part, m.IMPORTANCE)
        assert_allclose(out.log_likelihood, everyone[np.searchsorted(labels, part.labels)], rtol=1e-13)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 50, 1000])
def test_the_quantile_polynomials_are_as_accurate_as_stated(size):
    # The midpoint rule in the score s, where the uniform number is (1 ± √(1 - exp(-s²))) / 2.
    score = 4.56 * ((np.arange(1000) + 0.5) / 500 - 1)
    root = np.sqrt(-np.expm1(-(score**2)))
    mass = np.abs(score) * np.exp(-(score**2)) / root
    uniforms = np.full((size + 1, len(score)), 0.7)
    uniforms[0] = (1 + np.sign(score) * root) / 2
    draw = jax.jit(lambda sampler, uniforms: sampler(uniforms))
    for df in (1, 1.5, 2, 3, 4, 10, 100, 1e6, np.inf):
        z, log_density = map(np.asarray, draw(gj.StudentT(df).sampler(size, np.dtype(float)), uniforms))
        shift = special.logsumexp(reference.norm.logpdf(z).sum(0) - log_density, b=mass / mass.sum())
        assert abs(shift) < (3e-7 if df >= 4 else 1e-5)
    if size > 1:
        uniforms[1] = uniforms[0]
        z = np.asarray(draw(gj.Gaussian().sampler(size, np.dtype(float)), uniforms)[0])
        assert_allclose(z[0] / z[1], special.ndtri(uniforms[1]) / special.ndtri(0.7), rtol=1e-6)


def test_single_precision_uniforms_next_to_one_half_give_a_point():
    z, _ = jax.jit(gj.StudentT().sampler(2, np.dtype(np.float32)))(jnp.full((3, 1), 0.50001, np.float32))
    assert np.isfinite(z).all()


def standard_normal(draws, scale, points="sobol"):
    """200 standard normal integrands under a normal proposal. The weights' tail shape is 1 - scale²."""
    model = gj.Model(lambda _, b, row: row, lambda _, b: stats.norm.logpdf(b), 0.0)
    rule = gj.Importance(draws, proposal=gj.Gaussian(scale), points=points)
    return gj.integrate(model, None, gj.group(np.zeros(200), np.arange(200)), rule)


def test_weight_diagnostics_against_closed_forms():
    equal = standard_normal(1024, 1.0)
    assert_allclose((equal.ess, 1 / equal.max_weight), 1024)
    assert_allclose((equal.log_likelihood, equal.standard_error), 0, atol=1e-12)
    assert (equal.pareto_k == -np.inf).all()
    wide = standard_normal(1024, 2.0)  # w = 2 exp(-3 z² / 8), so E w² = 4 / √7
    assert_allclose(wide.ess, 1024 * 7**0.5 / 4, rtol=0.01)
    assert_allclose(wide.max_weight, 2 / 1024, rtol=0.01)
    assert (wide.pareto_k < 0).all()


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = reference.genpareto(shape).rvs((200, 1024), random_state=0)
    found = jax.jit(pareto_k, static_argnums=1)(np.log(weights), 1024)
    assert found.mean() == approx((96 * shape + 5) / 106, abs=0.04)


@pytest.mark.parametrize(("draws", "points"), [(1024, "sobol"), (2**14, "sobol"), (5000, "independent")])
@pytest.mark.slow
def test_pareto_k_sees_the_largest_weights_however_many_are_drawn(draws, points):
    for scale in (0.9, 0.4):
        z = scale * np.random.default_rng(0).normal(size=(200, draws))
        expected = jax.jit(pareto_k, static_argnums=1)(z**2 / 2 * (scale**-2 - 1), draws).mean()
        assert standard_normal(draws, scale, points).pareto_k.mean() == approx(float(expected), abs=0.05)


def logistic_pair(uniforms):
    return jnp.where(uniforms[1] < 0.5, 0.0, 8.0) + 2 * jax.scipy.special.logit(uniforms[:1])


@pytest.mark.parametrize(
    "proposal",
    [
        gj.Mixture([0.0, 8.0]),
        gj.Mixture([[0.5], [7.0]], scale=[1.0, 2.0], weights=[3, 1], df=3),
        gj.Proposal(logistic_pair, lambda b: jnp.log(stats.logistic.pdf(b, np.array([0.0, 8.0]), 2).mean()), 1, True),
    ],
    ids=["mixture", "uneven mixture", "own"],
)
def test_two_modes_by_a_mixture_proposal(proposal):
    y = np.array([0.0, 0.0, 8.0, 8.0])
    model = gj.Model(lambda _, b, y: stats.t.logpdf(y - b, 3), lambda _, b: stats.norm.logpdf(b, 4.0, 10.0), 0.0)
    exact = m.direct_log_integral(lambda b: reference.t.logpdf(y - b, 3).sum() + reference.norm.logpdf(b, 4, 10))
    out = gj.integrate(model, None, gj.group(y, np.zeros(4)), gj.Importance(4096, m.KEY, proposal=proposal))
    assert abs(out.log_likelihood[0] - exact) < 4 * out.standard_error[0] < 0.01


def test_an_own_proposal_in_standard_units():
    proposal = gj.Proposal(jax.scipy.special.logit, lambda z: stats.logistic.logpdf(z).sum())
    out = gj.integrate(m.GAUSSIAN, m.PARAMS, m.DATA, gj.Importance(1001, m.KEY, proposal=proposal))
    assert_allclose(out.log_likelihood, m.gaussian_exact(m.PARAMS, m.ROWS, m.BY, 10), atol=0.01)
