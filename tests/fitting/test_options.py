"""Fixed parameters, priors, other optimisers, precision, reuse of compiled code and the summary."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import glmm_jax as gj
from glmm_jax.fitting.threads import one_blas_thread
from tests.fitting import catalogue as c

ROWS, LABELS = c.gaussian_rows()


def fit_gaussian(start=c.GAUSSIAN_START, method=None, model=c.GAUSSIAN, **options):
    return gj.fit(model, start, gj.group(ROWS, LABELS), method or gj.Laplace(), constraints=c.BOTH_POSITIVE, **options)


def closed_form(beta, sd, sigma):
    return c.gaussian_log_likelihood(ROWS, LABELS, np.asarray(beta), sd, sigma)


def test_fixed_entries_keep_their_values():
    start = {"beta": [0.0, -0.8], "sd": 1, "sigma": 1.1, "note": "text"}
    model = gj.Model(
        lambda p, b, row: c.gaussian_row({**p, "beta": jnp.array(p["beta"])}, b, row), c.normal_effects, np.zeros(1)
    )
    as_array = {**start, "beta": np.array(start["beta"])}
    best, value, covariance = c.maximise(lambda x: closed_form([x[0], -0.8], x[1], 1.1), [2, 1])
    for params in (start, as_array):
        fit = fit_gaussian(params, model=model, fixed={"beta": [False, True], "sigma": True})
        assert fit.params["note"] == "text" and fit.n_parameters == 2
        assert fit.log_likelihood == pytest.approx(value, abs=1e-8)
        assert_allclose(
            [*fit.params["beta"], fit.params["sd"], fit.params["sigma"]], [best[0], -0.8, best[1], 1.1], atol=1e-5
        )
        assert_allclose(fit.standard_errors["beta"], [covariance[0, 0] ** 0.5, 0], atol=1e-5)
        assert "fixed" in fit.summary()


def test_everything_fixed_evaluates_the_likelihood():
    fit = fit_gaussian(method=gj.Auto(), fixed=True)
    assert fit.converged and fit.log_likelihood == pytest.approx(closed_form([0, 0], 1, 1), abs=1e-8)


def test_a_prior_moves_the_estimate_but_is_not_in_the_likelihood():
    best, value, covariance = c.maximise(lambda x: closed_form(x[:2], *x[2:]) - 50 * (x[2] - 1) ** 2, [2, -1, 1, 1])
    fit = fit_gaussian(log_prior=lambda params: -50 * (params["sd"] - 1) ** 2)
    assert_allclose(c.flat(fit.params), best, atol=1e-5)
    assert_allclose(fit.covariance, covariance, atol=1e-5)
    assert fit.log_likelihood == pytest.approx(closed_form(best[:2], *best[2:]), abs=1e-4)
    assert fit.log_likelihood + fit.log_prior == pytest.approx(value, abs=1e-8)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_optimisers_reach_the_same_fit(optimizer):
    def log_prior(params):
        return -sum((x**2).sum() for x in jax.tree.leaves(params)) / 20

    plain, fit = fit_gaussian(log_prior=log_prior), fit_gaussian(log_prior=log_prior, optimizer=optimizer)
    assert fit.converged
    assert fit.log_likelihood + fit.log_prior == pytest.approx(plain.log_likelihood + plain.log_prior, abs=1e-5)
    assert_allclose(c.flat(fit.standard_errors), c.flat(plain.standard_errors), rtol=2e-3)


def test_optax_under_auto_climbs_too():
    fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), constraints=c.POSITIVE, optimizer=optax.adam(0.1))
    assert fit.log_likelihood == pytest.approx(-625.3975, abs=1e-3)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1e-4)])
def test_too_few_steps_are_not_called_converged(optimizer):
    with pytest.warns(gj.FitWarning, match="did not converge"):
        fit = fit_gaussian(max_steps=2, optimizer=optimizer)
    assert not fit.converged and "NOT converged" in fit.summary()


@pytest.mark.parametrize("levels", [150, 1500])
def test_many_parameters(levels):
    # Each level is seen once by each subject, so its estimate is its mean and the rest is two-way analysis of variance.
    rng, n = np.random.default_rng(0), 6
    y = rng.normal(size=levels) + 2 * rng.normal(size=(n, 1)) + rng.normal(size=(n, levels))
    model = gj.Model(
        lambda p, b, row: norm.logpdf(row["y"], p["level"][row["level"]] + b[0], p["sigma"]),
        c.normal_effects,
        np.zeros(1),
    )
    data = gj.group({"y": y.ravel(), "level": np.tile(np.arange(levels), n)}, by=np.repeat(np.arange(n), levels))
    start = {"level": np.zeros(levels), "sd": 1.0, "sigma": 1.0}
    if levels > 1000:
        with pytest.warns(gj.FitWarning, match="Standard errors were not computed.*L-BFGS"):
            fit = gj.fit(model, start, data, constraints=c.BOTH_POSITIVE)
        assert fit.covariance is None and np.isnan(fit.standard_errors["level"]).all()
        assert "not computed" in fit.summary()
    else:
        fit = gj.fit(model, start, data, constraints=c.BOTH_POSITIVE)
        assert_allclose(
            fit.standard_errors["level"] ** 2, (fit.params["sd"] ** 2 + fit.params["sigma"] ** 2) / n, rtol=1e-3
        )
    residual = y - y.mean(0) - y.mean(1, keepdims=True) + y.mean()
    assert fit.converged
    assert_allclose(fit.params["level"], y.mean(0), atol=0.01)
    assert fit.params["sigma"] ** 2 == pytest.approx((residual**2).sum() / (n * (levels - 1)), rel=1e-4)


def test_fit_is_in_double_precision_whatever_the_mode():
    with jax.enable_x64(False):
        model = gj.Model(c.gaussian_row, c.normal_effects, jnp.zeros(1))
        fit = fit_gaussian({**c.GAUSSIAN_START, "beta": jnp.zeros(2)}, model=model)
        assert not jax.config.jax_enable_x64
        assert all(
            isinstance(x, np.ndarray | np.float64)
            for x in jax.tree.leaves((fit.params, fit.standard_errors, fit.modes))
        )
        assert "sigma" in fit.summary()
    assert fit.log_likelihood == pytest.approx(closed_form(**fit.params), abs=1e-10)


def test_single_precision_data_fit_to_a_fraction_of_a_standard_error():
    double = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), constraints=c.POSITIVE)
    single = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(dtype=jnp.float32), constraints=c.POSITIVE)
    assert_allclose((c.flat(single.params) - c.flat(double.params)) / c.flat(double.standard_errors), 0, atol=0.05)
    assert_allclose(c.flat(single.standard_errors), c.flat(double.standard_errors), rtol=0.02)


def test_a_changed_closure_is_never_stale():
    shift = {"array": np.zeros(2), "number": 0.0}

    def row(params, b, row):
        return c.gaussian_row(params, b, {**row, "y": row["y"] + row["x"] @ shift["array"] + shift["number"]})

    model = gj.Model(row, c.normal_effects, np.zeros(1))
    before = fit_gaussian(model=model).params["beta"]
    shift["array"][1] = 3.0
    assert_allclose(fit_gaussian(model=model).params["beta"] - before, [0, 3], atol=1e-5)
    shift["number"] = 5.0
    assert_allclose(fit_gaussian(model=model).params["beta"] - before, [5, 3], atol=1e-5)


def test_other_data_sizes_and_rungs_compile_nothing(caplog):
    def simulate(subjects, sd):
        rows, labels = c.gaussian_rows(subjects, subjects, sd=sd)
        return gj.group({**rows, "y": rows["y"] > 2}, labels)

    def run(data):
        model = gj.Model(lambda *a: c.logistic_row(*a), c.normal_effects, np.zeros(1))
        return gj.fit(model, {"beta": np.zeros(2), "sd": 1.0}, data, constraints=c.POSITIVE)

    small, large = simulate(1000, 0.5), simulate(7001, 2.0)
    with jax.log_compiles():
        first = run(small)
        assert 0 < caplog.text.count("Compiling") <= 2
        caplog.clear()
        second = run(large)
        assert "Compiling" not in caplog.text
    assert first.method != second.method


def test_progress_is_shown_only_when_asked_for(capsys):
    fit_gaussian()
    assert capsys.readouterr().err == ""
    fit_gaussian(progress=True)
    assert "evaluations" in capsys.readouterr().err


def test_summary_keeps_names_as_text_and_intervals_in_range():
    model = gj.Model(lambda p, b, row: c.gaussian_row({**p, "beta": p["<b>&"]}, b, row), c.normal_effects, np.zeros(1))
    fit = fit_gaussian({"<b>&": np.zeros(2), "sd": 1.0, "sigma": 1.0}, model=model)
    summary = fit.summary()
    assert "<b>&[1]" in summary and "&lt;b&gt;&amp;[1]" in summary._repr_html_() and "<b>" not in summary._repr_html_()
    assert repr(fit) == repr(summary) == pickle.loads(pickle.dumps(summary))
    sd, error = fit.params["sd"], fit.standard_errors["sd"]
    (line,) = [line for line in summary.splitlines() if line.startswith("sd")]
    expected = [sd, error, *(sd * np.exp(side * 1.96 * error / sd) for side in (-1, 1))]
    assert_allclose([float(cell) for cell in line.split()[1:]], expected, rtol=1e-3)


def test_blas_threads_are_given_back_after_overlapping_fits():
    def threads():
        return {library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]}

    with threadpool_limits(2):
        before, first, second = threads(), one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == before == {2}
