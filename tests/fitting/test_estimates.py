"""Estimates and standard errors against closed forms and other tools."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import glmm_jax as gj
from tests.fitting import catalogue as c


def test_toenail_by_default_is_the_exact_maximum():
    fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), constraints=c.POSITIVE)
    assert fit.converged and not fit.notes
    assert abs(fit.log_likelihood + 625.397516) <= max(2 * fit.integration_error, 1e-5) < 0.01
    assert_allclose(c.flat(fit.params), [-1.618287, -0.160772, -0.391002, -0.136791, 4.006591], atol=2e-4)
    assert gj.log_marginal(c.LOGISTIC, fit.params, fit.data, fit.method) == pytest.approx(fit.log_likelihood, abs=1e-8)
    assert_allclose(fit.modes, gj.integrate(c.LOGISTIC, fit.params, fit.data, fit.method).mode, atol=1e-8)


def test_toenail_by_laplace_matches_glmmtmb():
    fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), gj.Laplace(), constraints=c.POSITIVE)
    assert fit.log_likelihood == pytest.approx(-627.808934, abs=1e-6)
    assert fit.params["sd"] == pytest.approx(4.570887, abs=5e-4)
    assert_allclose(fit.standard_errors["beta"], [0.788270, 0.689956, 0.0470587, 0.0695863], rtol=2e-4)
    assert np.isnan(fit.integration_error)


def test_toenail_by_sampling_is_within_its_reported_error():
    fit = gj.fit(
        c.LOGISTIC, c.TOENAIL_START, c.toenail(), gj.Importance(256, jax.random.key(1)), constraints=c.POSITIVE
    )
    assert fit.converged
    assert abs(fit.log_likelihood + 625.397516) < 4 * fit.integration_error < 1
    assert fit.params["sd"] == pytest.approx(4.0066, abs=0.04)


@pytest.mark.parametrize(
    ("log_rates", "sd", "sigma"),
    [([-2, 0.5, -3], 0.5, 1.0), ([-1, 1, -2], 1.0, 5.0), ([-3.5, 2, -4], 0.1, 0.1), ([-2.5, -0.5, -3], 2.0, 1.0)],
)
def test_theoph_from_rough_starts(log_rates, sd, sigma):
    start = {"log_rates": np.array(log_rates, float), "sd": np.full(2, sd), "sigma": sigma}
    fit = gj.fit(c.ORAL_DOSE, start, c.theoph(), gj.Laplace(), constraints=c.BOTH_POSITIVE)
    assert fit.log_likelihood == pytest.approx(-177.870206, abs=1e-5)
    assert_allclose(fit.standard_errors["log_rates"], [0.0511600, 0.1975838, 0.0594393], rtol=1e-4)


@pytest.mark.parametrize("subjects", [3, 30, 2500])
def test_gaussian_estimates_and_covariance_are_the_closed_form(subjects):
    rows, labels = c.gaussian_rows(subjects=subjects, sd=3.0)
    best, value, covariance = c.maximise(
        lambda x: c.gaussian_log_likelihood(rows, labels, x[:2], *x[2:]), [2, -1, 2, 1]
    )
    fit = gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, gj.group(rows, labels), constraints=c.BOTH_POSITIVE)
    errors = np.sqrt(np.diag(covariance))
    assert fit.method == gj.Laplace() and 0 < fit.integration_error < 1e-8
    assert fit.parameter_names == ["beta[0]", "beta[1]", "sd", "sigma"]
    assert fit.log_likelihood == pytest.approx(value, abs=1e-6)
    assert_allclose((c.flat(fit.params) - best) / errors, 0, atol=2e-3)
    assert_allclose((fit.covariance - covariance) / np.outer(errors, errors), 0, atol=5e-4)
    assert_allclose(c.flat(fit.standard_errors), errors, rtol=3e-4)


@settings(max_examples=30)
@given(
    st.sampled_from([1e-6, 1e-3, 1.0, 1e6]),
    st.sampled_from([0.0, 2000.0]),
    st.sampled_from([1e-4, 1.0, 1e5]),
    st.integers(0, 100),
)
@pytest.mark.slow
def test_units_and_shifts_do_not_matter(x_scale, x_shift, y_scale, seed):
    rows, labels = c.gaussian_rows(seed)
    plain = gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, gj.group(rows, labels), constraints=c.BOTH_POSITIVE)
    changed = {"x": (rows["x"] + [0, x_shift]) * [1, x_scale], "y": y_scale * rows["y"]}
    fit = gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, gj.group(changed, labels), constraints=c.BOTH_POSITIVE)
    assert fit.log_likelihood + len(labels) * np.log(y_scale) == pytest.approx(plain.log_likelihood, abs=1e-6)
    assert fit.standard_errors["beta"][1] * x_scale / y_scale == pytest.approx(
        plain.standard_errors["beta"][1], rel=1e-3
    )


def test_binary_pairs_give_the_conditional_estimate():
    y = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [42, 8, 18, 32], axis=0).ravel()
    data = gj.group({"x": np.tile([[1.0, 1], [1, 0]], (100, 1)), "y": y}, by=np.arange(200) // 2)
    for method, tolerance in ((gj.Auto(), 0.02 * 0.424918), (gj.Quadrature(63), 1e-5)):
        fit = gj.fit(c.LOGISTIC, {"beta": np.zeros(2), "sd": 1}, data, method, constraints=c.POSITIVE)
        assert_allclose([fit.params["beta"][1], fit.standard_errors["beta"][1]], [0.810930, 0.424918], atol=tolerance)


def test_logistic_growth_with_a_random_asymptote_is_gaussian():
    rng, time = np.random.default_rng(0), np.linspace(100, 1600, 7)
    y = (190 + 30 * rng.normal(size=(8, 1))) / (1 + np.exp((720 - time) / 350)) + 8 * rng.normal(size=(8, 7))

    def closed_form(x):
        asymptote, middle, scale, sd, sigma = x
        curve = 1 / (1 + np.exp((middle - time) / scale))
        return (
            stats.multivariate_normal(asymptote * curve, sd**2 * np.outer(curve, curve) + sigma**2 * np.eye(7))
            .logpdf(y)
            .sum()
        )

    def row(params, b, row):
        mean = (params["asymptote"] + b) / (1 + jnp.exp((params["middle"] - row["time"]) / params["scale"]))
        return norm.logpdf(row["y"], mean, params["sigma"])

    _, value, covariance = c.maximise(closed_form, [190.0, 720, 350, 30, 8])
    start = {"asymptote": 100, "middle": 500, "scale": 200, "sd": 1, "sigma": 1}
    data = gj.group({"time": np.tile(time, 8), "y": y.ravel()}, by=np.arange(56) // 7)
    fit = gj.fit(gj.Model(row, c.normal_effects, 0.0), start, data, constraints=c.BOTH_POSITIVE)
    assert fit.log_likelihood == pytest.approx(value, abs=1e-6)
    assert_allclose(c.flat(fit.standard_errors), np.sqrt(np.diag(covariance)), rtol=1e-3)


def test_covariance_matrix_constraint_gives_the_sample_covariance():
    # With known residual variance and one observation of each effect, Σ + σ²I is estimated by the mean square.
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[400, 12], [12, 2]], 200)
    fit = gj.fit(
        c.CORRELATED, {"cov": np.eye(2)}, gj.group(y, np.arange(200)), constraints={"cov": gj.covariance_matrix}
    )
    total = y.T @ y / 200
    assert fit.n_parameters == 3
    assert_allclose(fit.params["cov"], total - 0.25 * np.eye(2), rtol=1e-5)
    assert_allclose(
        fit.standard_errors["cov"] ** 2, (total**2 + np.outer(np.diag(total), np.diag(total))) / 200, rtol=1e-4
    )


def test_numpyro_likelihood_started_at_zero():
    model = gj.Model(
        lambda params, b, row: dist.BernoulliLogits(row["x"] @ params["beta"] + b[0]).log_prob(row["y"]),
        lambda params, b: dist.Normal(0.0, jnp.exp(params["log_sd"])).log_prob(b[0]),
        np.zeros(1),
    )
    fit = gj.fit(model, {"beta": np.zeros(4), "log_sd": 0.0}, c.toenail())
    assert fit.log_likelihood == pytest.approx(-625.3975, abs=1e-3)
    assert np.exp(fit.params["log_sd"]) == pytest.approx(4.0066, abs=2e-3)


def test_weights_equal_cloned_subjects():
    rows, labels = c.gaussian_rows()
    weights = np.tile([2, 0, 1], 10)
    kept = np.concatenate([np.flatnonzero(labels == k) for k in np.repeat(np.arange(30), weights)])
    rows["y"][labels == 1] = np.nan  # of weight zero
    fits = [
        gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, data, constraints=c.BOTH_POSITIVE)
        for data in (gj.group(rows, labels, weights=weights), gj.group({k: v[kept] for k, v in rows.items()}, labels))
    ]
    assert fits[0].log_likelihood == pytest.approx(fits[1].log_likelihood, abs=1e-8)
    assert_allclose(fits[0].covariance, fits[1].covariance, atol=1e-6)


def test_ragged_subjects_across_several_batches():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(3001), [5000, *rng.geometric(0.1, 3000)]))
    x = np.column_stack([np.ones(len(labels)), rng.normal(size=len(labels))])
    rows = {"x": x, "y": x @ [2.0, -1.0] + rng.normal(size=3001)[labels] + rng.normal(size=len(labels))}
    sizes = np.bincount(labels)

    def closed_form(v):
        residual, variance = rows["y"] - x @ v[:2], v[3] ** 2 + sizes * v[2] ** 2
        squares = residual @ residual - v[2] ** 2 * (np.bincount(labels, residual) ** 2 / variance).sum()
        return -0.5 * (
            squares / v[3] ** 2 + np.log(variance / v[3] ** 2).sum() + len(x) * np.log(2 * np.pi * v[3] ** 2)
        )

    _, value, covariance = c.maximise(closed_form, [2, -1, 1, 1])
    fit = gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, gj.group(rows, labels), constraints=c.BOTH_POSITIVE)
    assert fit.log_likelihood == pytest.approx(value, abs=1e-5)
    assert_allclose(c.flat(fit.standard_errors), np.sqrt(np.diag(covariance)), rtol=1e-3)


def test_a_cholesky_factor_for_each_subject():
    # Large enough that jaxlib would spread one batch of factorisations over its threads, and wait for ever.
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.5, 1.5, (300, 30)), axis=1)
    gaps = np.abs(times[:, :, None] - times[:, None])
    y = (np.linalg.cholesky(np.exp(-gaps / 2) + 1) @ rng.normal(size=(300, 30, 1)))[..., 0]

    def subject(params, b, rows, mask):
        correlation = jnp.exp(-jnp.abs(rows["t"][:, None] - rows["t"]) / params["range"])
        return jax.scipy.stats.multivariate_normal.logpdf(rows["y"], b * mask, correlation)

    model = gj.Model.per_subject(subject, c.normal_effects, 0.0)
    data = gj.group({"t": times.ravel(), "y": y.ravel()}, by=np.arange(9000) // 30)
    fit = gj.fit(model, {"range": 1.0, "sd": 0.5}, data, gj.Laplace(), constraints=gj.positive)
    covariances = np.exp(-gaps / fit.params["range"]) + fit.params["sd"] ** 2
    assert fit.log_likelihood == pytest.approx(
        sum(stats.multivariate_normal(cov=v).logpdf(r) for v, r in zip(covariances, y, strict=True))
    )
    assert abs(fit.params["range"] - 2) < 3 * fit.standard_errors["range"]
