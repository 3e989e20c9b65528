"""The parametric bootstrap."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from scipy import stats

import glmm_jax as gj
from glmm_jax.inference.bootstrap import _spread
from tests.many.shared import POISSON, POSITIVE, SAMPLER, START, compilations, frame, genes, predictors

BINARY = "y ~ x + (1 | g)"


def binary(level):
    return frame().assign(y=np.random.default_rng(2).logistic(size=160) < level + predictors(1, 1.0, 7)[:, 0])


@pytest.fixture(scope="module")
def fit():
    return gj.glmm(BINARY, binary(0), "binomial")


def test_replicates_are_fits_of_the_simulated_responses_by_the_code_already_compiled(fit):
    simulated = fit.simulate(6, seed=3)
    with compilations() as compiled, jax.enable_x64(False):
        found = fit.bootstrap(6, seed=3)
    assert compiled == []
    assert list(found.replicates) == fit.parameter_names
    for k, y in simulated.items():
        refit = gj.glmm(BINARY, frame().assign(y=y), "binomial")
        np.testing.assert_allclose(found.replicates.loc[k], refit.entries.values, atol=1e-4)
    assert not fit.bootstrap(6, seed=4).replicates.equals(found.replicates)


def test_confint_is_the_bootstraps(fit):
    expected = fit.bootstrap(40, seed=1).confint(0.9).loc[["coef.x"], ["estimate", "lower", "upper"]]
    found = fit.confint(parameters="x", method="bootstrap", level=0.9, n=40, seed=1)
    pd.testing.assert_frame_equal(found, expected)
    assert found.attrs == {"n_replicates": 40, "n_failed": 0}


def test_a_balanced_layout_gives_its_exact_sampling_distributions():
    y = predictors(1, 2.0, 8)[:, 0] + np.random.default_rng(3).normal(size=160)
    fit = gj.glmm("y ~ 1 + (1 | g)", frame().assign(y=y), reml=True)
    (mean, sd, sigma), found = fit.entries.values, fit.bootstrap(500, seed=0).replicates.to_numpy().T
    between = 8 * sd**2 + sigma**2
    assert stats.kstest(found[0], stats.norm(mean, np.sqrt(between / 160)).cdf).pvalue > 0.01
    assert stats.kstest(19 * (8 * found[1] ** 2 + found[2] ** 2) / between, stats.chi2(19).cdf).pvalue > 0.01
    assert stats.kstest(140 * (found[2] / sigma) ** 2, stats.chi2(140).cdf).pvalue > 0.01


def test_failed_replicates_are_counted_reported_and_left_out():
    rare = gj.glmm(BINARY, frame().assign(y=np.isin(np.arange(160), [3, 50])), "binomial")
    empty = (rare.simulate(20, seed=0).sum() == 0).to_numpy()
    with pytest.warns(gj.FitWarning, match=f"{empty.sum()} of 20 bootstrap replicates failed"):
        found = rare.bootstrap(20, seed=0)
    assert found.n_failed == empty.sum() > 0
    np.testing.assert_array_equal(found.replicates.isna().all(axis=1), empty)
    assert found.confint().notna().all(axis=None)
    assert f"20 replicates, {empty.sum()} failed" in repr(found)


def test_a_row_with_a_frequency_is_drawn_that_many_times():
    half = binary(0).groupby("g").head(4)
    weighted = gj.glmm(BINARY, half.assign(w=2), "binomial", frequency="w", method=gj.Quadrature(7))
    repeated = gj.glmm(BINARY, half.loc[half.index.repeat(2)], "binomial", method=gj.Quadrature(7))
    pd.testing.assert_frame_equal(*(fit.bootstrap(5, seed=0).replicates for fit in (weighted, repeated)), atol=1e-4)


def test_a_hand_written_model_needs_a_sampler_and_then_refits_its_draws():
    data = gj.group({"x": frame().x, "y": genes(1, size=1e9)[:, 0]}, frame().g)
    fit = gj.fit(POISSON, START, data, constraints=POSITIVE)
    with pytest.raises(TypeError, match="needs a sampler"):
        fit.bootstrap(3)
    fit.sampler = SAMPLER
    found = fit.bootstrap(3, seed=5)
    for k, y in enumerate(np.asarray(fit.simulate(3, seed=5)).T):
        refit = gj.fit(POISSON, START, gj.group({"x": frame().x, "y": y}, frame().g), constraints=POSITIVE)
        np.testing.assert_allclose(found.replicates.loc[k], refit.entries.values, atol=1e-4)


def test_continuous_draws_are_not_rounded_to_the_type_of_the_data():
    model = gj.Model(
        lambda params, b, row: norm.logpdf(row["y"], params["level"] + b, 0.3),
        lambda params, b: norm.logpdf(b, 0, 0.1),
        effects=0.0,
        concave=True,
    )
    sampler = gj.Sampler(
        "y",
        lambda key, params, b, row: params["level"] + b + 0.3 * jax.random.normal(key),
        lambda key, params: 0.1 * jax.random.normal(key),
    )
    data = gj.group({"y": np.arange(160) % 2}, frame().g)
    fit = gj.fit(model, {"level": 0.0}, data, gj.Laplace(), sampler=sampler)
    means = np.mean(fit.simulate(4, seed=0), axis=0)  # the estimates, in a balanced layout
    np.testing.assert_allclose(fit.bootstrap(4, seed=0).replicates.level, means, atol=1e-7)


def test_progress_is_shown_on_request(fit, capsys):
    fit.bootstrap(3, seed=0, progress=True)
    assert "Bootstrap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"), [((0,), "n must be"), ((2.5,), "n must be"), ((10**7,), "limit"), ((3, "a"), "seed must")]
)
def test_bad_arguments_are_named(fit, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit.bootstrap(*arguments)


def test_what_cannot_be_simulated_is_refused():
    with pytest.raises(ValueError, match="stands for several groups"):
        gj.glmm(BINARY, binary(0).assign(w=2), "binomial", group_weights="w").bootstrap(3)
    with warnings.catch_warnings(action="ignore"):
        censored = gj.glmm("censored(x, upper) ~ 1", frame().assign(upper=frame().x + 1))
    with pytest.raises(ValueError, match="cannot simulate a censored"):
        censored.bootstrap(3)


@given(st.lists(st.floats(-1e6, 1e6), min_size=2).map(np.sort), st.floats(0.5, 0.999))
def test_limits_are_the_order_statistics_of_rank_n_plus_one_times_alpha(ordered, level):
    expected = np.quantile(ordered, [(1 - level) / 2, (1 + level) / 2], method="weibull")
    np.testing.assert_allclose(_spread(ordered, level)[1:], expected, atol=1e-2)


def test_infinite_replicates_count():
    ordered = np.array([-np.inf, *range(37), np.inf])
    assert _spread(ordered, 0.9) == [np.inf, 0, 36]
    assert _spread(ordered, 0.93) == [np.inf, -np.inf, np.inf]
