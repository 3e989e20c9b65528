"""Boundaries, redundant parameters, saddles and bad input."""

from dataclasses import make_dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import glmm_jax as gj
from tests.fitting import catalogue as c

ROWS, LABELS = c.gaussian_rows()


def fit_gaussian(rows=ROWS, start=c.GAUSSIAN_START, **options):
    return gj.fit(c.GAUSSIAN, start, gj.group(rows, LABELS), **{"constraints": c.BOTH_POSITIVE, **options})


def test_a_variance_of_zero_is_a_boundary():
    data = gj.group({"x": np.ones((100, 1)), "y": np.arange(100) % 10 == 0}, by=np.arange(100) // 10)
    with pytest.warns(gj.FitWarning, match="On a boundary: sd"):
        fit = gj.fit(c.LOGISTIC, {"beta": np.zeros(1), "sd": 1.0}, data, constraints=c.POSITIVE)
    assert fit.converged and fit.boundary == ["sd"] and fit.params["sd"] < 1e-3 and np.isnan(fit.standard_errors["sd"])
    assert fit.log_likelihood == pytest.approx(10 * np.log(0.1) + 90 * np.log(0.9), abs=1e-7)
    assert_allclose([fit.params["beta"][0], fit.standard_errors["beta"][0]], [np.log(1 / 9), 1 / 3], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:On a boundary")
@pytest.mark.parametrize("seed", range(30))
def test_variances_near_zero_match_analysis_of_variance(seed):
    rows, _ = c.gaussian_rows(seed, sd=0.15)
    y = (rows["y"] - rows["x"] @ [2, -1]).reshape(30, 5)
    within, between = y.var(1, ddof=1).mean(), 5 * y.mean(1).var()
    sd, sigma = (np.sqrt((between - within) / 5), np.sqrt(within)) if between > within else (0, y.std())
    start = {"beta": np.array([0.0, -1.0]), "sd": 10.0 ** (seed % 5 - 3), "sigma": 10.0 ** (seed % 3 - 1)}
    fit = fit_gaussian(rows, start, fixed={"beta": [False, True]})
    assert fit.converged and fit.boundary == ([] if sd else ["sd"]) and not fit.unidentified
    assert fit.log_likelihood == pytest.approx(
        c.gaussian_log_likelihood(rows, LABELS, [2 + y.mean(), -1], sd, sigma), abs=1e-6
    )


@pytest.mark.parametrize("sd", [1e-12, 1e-6, 1e6])
def test_a_start_on_a_plateau_is_left(sd):
    fit = fit_gaussian(start={**c.GAUSSIAN_START, "sd": sd})
    assert fit.log_likelihood == pytest.approx(fit_gaussian().log_likelihood, abs=1e-7)


def test_a_start_at_a_saddle_is_left():
    def row(params, u, row):
        return c.gaussian_row(params, params["sd"] * u, row)

    model = gj.Model(row, lambda _, u: norm.logpdf(u[0]), np.zeros(1))
    fit = gj.fit(model, {**c.GAUSSIAN_START, "sd": 0.0}, gj.group(ROWS, LABELS), constraints={"sigma": gj.positive})
    assert fit.log_likelihood == pytest.approx(fit_gaussian().log_likelihood, abs=1e-7)


def test_separation_is_named_and_the_rest_is_right():
    rows, labels = c.toenail_rows()
    separated = (rows["y"] == 0) & (np.arange(len(labels)) % 20 == 0)
    rows["x"][:, 3] = separated
    with pytest.warns(gj.FitWarning, match=r"On a boundary: beta\[3\]"):
        fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, gj.group(rows, labels), gj.Quadrature(15), constraints=c.POSITIVE)
    rest = gj.group({"x": rows["x"][~separated, :3], "y": rows["y"][~separated]}, labels[~separated])
    limit = gj.fit(c.LOGISTIC, {"beta": np.zeros(3), "sd": 1.0}, rest, gj.Quadrature(15), constraints=c.POSITIVE)
    assert fit.log_likelihood == pytest.approx(limit.log_likelihood, abs=1e-6)
    assert_allclose(fit.standard_errors["beta"], [*limit.standard_errors["beta"], np.nan], rtol=1e-3)


def test_redundant_and_unused_parameters_are_named():
    rows = {**ROWS, "x": ROWS["x"][:, [0, 1, 1]] * [1, 1, 2]}
    with pytest.warns(gj.FitWarning, match="Not identified"):
        fit = fit_gaussian(rows, {**c.GAUSSIAN_START, "beta": np.zeros(3), "typo": 1.0})
    plain = fit_gaussian()
    assert fit.unidentified == ["beta[1]", "beta[2]", "typo"] and not fit.boundary
    assert fit.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-7)
    assert_allclose(fit.standard_errors["beta"], [plain.standard_errors["beta"][0], np.nan, np.nan], rtol=1e-3)


def test_an_unconstrained_scale_survives_steps_outside_its_range():
    fit = fit_gaussian(start={**c.GAUSSIAN_START, "sd": 20.0, "sigma": 20.0}, constraints=None)
    assert fit.log_likelihood == pytest.approx(fit_gaussian().log_likelihood, abs=1e-7)


def test_an_unbounded_likelihood_is_not_called_converged():
    with pytest.warns(gj.FitWarning) as caught:
        fit = fit_gaussian({**ROWS, "y": ROWS["x"] @ [2.0, -1.0] + LABELS})
    assert not fit.converged and any("did not converge" in str(warning.message) for warning in caught)


def test_a_domain_edge_is_reported():
    def density(params, b):
        return jnp.where(b[0] > 0, 7 * jnp.log(b[0]) - 8 * b[0], -jnp.inf)

    y = stats.poisson(3).rvs(40, random_state=0)
    model = gj.Model(
        lambda p, b, y: y * (p["rate"] + jnp.log(jnp.abs(b[0]))) - jnp.exp(p["rate"]) * b[0], density, np.ones(1)
    )
    with pytest.warns(gj.FitWarning, match="support="):
        gj.fit(model, {"rate": 0.0}, gj.group(y, np.arange(40) // 2), gj.Quadrature(15))


def test_nan_data_names_the_column_and_subject():
    rows = {**ROWS, "y": np.where(np.arange(150) == 37, np.nan, ROWS["y"])}
    with pytest.raises(ValueError, match=r"rows\['y'\] holds NaN for subject 7"):
        fit_gaussian(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": {**c.GAUSSIAN_START, "beta": np.array([0, np.nan])}}, r"params\['beta'\] is not finite"),
        ({"start": {**c.GAUSSIAN_START, "sd": np.inf}}, r"params\['sd'\] is not finite"),
        ({"start": {**c.GAUSSIAN_START, "sd": 0}}, r"params\['sd'\] must start positive"),
        ({"start": {**c.GAUSSIAN_START, "sigma": 0}, "constraints": None}, "starting parameters.*\n.*NaN"),
        ({"constraints": {"SD": gj.positive}}, r"constraints\['SD'\] matches nothing"),
        ({"constraints": {"sd": "positive"}}, "gj.positive"),
        ({"constraints": {"beta": gj.covariance_matrix}}, "positive definite"),
        ({"fixed": {"sd": 2.0}}, r"fixed must give params\['sd'\] True"),
        ({"fixed": {"beta": [True] * 3}}, r"shape \(2,\)"),
        ({"method": "laplace"}, "method must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"max_steps": -1}, "max_steps"),
        ({"log_prior": lambda params: params["beta"]}, "log_prior must return a scalar"),
        ({"log_prior": lambda params: jnp.log(params["beta"][0])}, "log_prior is -inf"),
        ({"log_prior": lambda params: jnp.sqrt(params["beta"][1])}, r"gradient is not finite in beta\[1\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_gaussian(**options)


def test_a_curved_ridge_is_unidentified():
    data = gj.group({"x": np.ones((300, 1)), "y": np.random.default_rng(0).normal(size=300)}, by=np.arange(300))
    with pytest.warns(gj.FitWarning, match="Not identified by these data: sd, sigma"):
        fit = gj.fit(c.GAUSSIAN, {"beta": np.zeros(1), "sd": 0.5, "sigma": 2.0}, data, constraints=c.BOTH_POSITIVE)
    assert fit.standard_errors["beta"][0] == pytest.approx(
        np.hypot(fit.params["sd"], fit.params["sigma"]) / 300**0.5, rel=1e-4
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_shape_that_runs_off_stops_before_rounding_takes_over(seed):
    y = np.random.default_rng(seed).binomial(5, 0.6, 120)  # less variable than Poisson counts
    with pytest.warns(gj.FitWarning, match="On a boundary: shape"):
        fit = gj.fit(
            c.FRAILTY,
            {"log_rate": 0.0, "shape": 1.0},
            gj.group(y, np.arange(120) // 4),
            constraints={"shape": gj.positive},
        )
    assert fit.converged and fit.log_likelihood == pytest.approx(stats.poisson(y.mean()).logpmf(y).sum(), abs=1e-4)
    assert fit.standard_errors["log_rate"] == pytest.approx(y.sum() ** -0.5, rel=1e-3)


def test_a_singular_covariance_is_a_boundary():
    # The data's smaller principal variance is below the known residual one.
    y = np.random.default_rng(0).normal(size=(200, 2)) @ [[2, 1], [0, 0.2]]
    with pytest.warns(gj.FitWarning, match=r"On a boundary: cov\[1, 1\]"):
        fit = gj.fit(
            c.CORRELATED, {"cov": np.eye(2)}, gj.group(y, np.arange(200)), constraints={"cov": gj.covariance_matrix}
        )
    values, vectors = np.linalg.eigh(y.T @ y / 200)
    assert_allclose(fit.params["cov"], (values[1] - 0.25) * np.outer(vectors[:, 1], vectors[:, 1]), atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_single_precision_leaves_a_plateau_too(seed):
    rows, labels = c.gaussian_rows(seed)
    rows["y"] += 100
    single = gj.fit(c.GAUSSIAN, c.GAUSSIAN_START, gj.group(rows, labels, dtype=np.float32), constraints=c.BOTH_POSITIVE)
    assert single.log_likelihood == pytest.approx(fit_gaussian(rows).log_likelihood, abs=0.01)


def test_parameters_that_jax_cannot_see_are_refused():
    hidden = make_dataclass("Hidden", ["beta", "sd", "sigma"])(np.zeros(2), 1.0, 1.0)
    with pytest.raises(TypeError, match="register_dataclass"):
        fit_gaussian(start=hidden)
