"""Residuals and checks: quiet under a true model, and loud under a false one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import glmm_jax as gj
from glmm_jax.formula.rows import fitted_rows
from glmm_jax.formula.simulation import FormulaResponses
from tests.formula.frames import example
from tests.prediction import fits


def test_pearson_and_response_residuals_match_lme4():
    # residuals(glmer(...), type)[1:3]
    np.testing.assert_allclose(fits.cbpp().residuals("pearson")[:3], [-1.33986273, 1.07509789, 2.87959763], rtol=2e-4)
    np.testing.assert_allclose(fits.cbpp().residuals("response")[:3], [-0.16535066, 0.1082496, 0.31848596], rtol=2e-4)


def test_gaussian_residuals_agree_with_one_another():
    fit = fits.sleep()
    raw = example("sleepstudy").Reaction - fit.predict()
    np.testing.assert_allclose(fit.residuals("response"), raw, atol=1e-9)
    np.testing.assert_allclose(fit.residuals("normal", effects="conditional"), raw / fit.family_params["sigma"], 1e-7)
    pd.testing.assert_series_equal(fit.residuals(), fit.residuals("quantile", effects="sampled", seed=0))


def test_quantile_residuals_of_true_models_are_uniform():
    """With three rows a group, residuals at the modes are far too narrow, so the test has power."""
    rng, g = np.random.default_rng(0), np.arange(6000) // 3
    frame = pd.DataFrame({"g": g, "x": rng.normal(size=6000)}, index=np.arange(6000)[::-1] * 2)
    eta = 0.5 + 0.3 * frame.x + rng.normal(size=2000)[g]
    frame = frame.assign(y=rng.poisson(np.exp(eta))).sample(frac=1, random_state=0)
    fit = gj.glmm("y ~ x + (1 | g)", frame, "poisson", method=gj.Laplace())
    residuals = fit.residuals()
    assert residuals.index.equals(frame.index)
    assert stats.kstest(residuals, "uniform").pvalue > 0.05
    assert stats.kstest(fit.residuals(effects="conditional"), "uniform").pvalue < 1e-4


def test_sampled_effects_follow_a_skewed_posterior():
    """The normal approximation centres on the modes, which lie above the means here."""
    fit, frame, u = fits.cbpp(), example("cbpp"), np.linspace(-6, 6, 241)
    eta = fit.predict(effects="zero", scale="link").to_numpy()[:, None] + fit.linear.parts[0].factor.item() * u
    terms = pd.DataFrame(stats.binom.logpmf(frame[["incidence"]], frame[["size"]], special.expit(eta)))
    means = special.softmax(terms.groupby(frame.herd).sum().to_numpy() - u**2 / 2, axis=1) @ u
    draws = [effects["herd"] for effects in fit.responses.sample_effects(300, np.random.default_rng(0))]
    assert abs(np.mean(draws) - means.mean()) < 0.02 < abs(fit.estimate.modes.mean() - means.mean()) / 2


def test_checks_pass_a_true_model():
    frame = example("cbpp").assign(incidence=fits.cbpp().simulate(1, 0)[0])
    fit = gj.glmm(fits.CBPP, frame, "binomial", method=gj.Laplace())
    assert fit.check_dispersion(200)["p_value"] > 0.1 and fit.check_zeros(200)["p_value"] > 0.1


def test_the_dispersion_check_sees_mild_overdispersion():
    # update(glmer(...), . ~ . + (1 | row)) lowers the AIC from 194.1 to 186.6.
    assert fits.cbpp().check_dispersion()["p_value"] < 0.05


def test_an_atom_at_zero_is_spread_evenly():
    fit = fits.salamanders()
    rows, rng = fitted_rows(fit), np.random.default_rng(0)
    rows = rows.take(np.tile(np.arange(len(rows)), 8))
    (drawn,) = next(FormulaResponses(fit, rows).draw(1, rng, {}))
    lower, upper = FormulaResponses(fit, replace(rows, columns={"y": drawn})).probabilities({}, rng)
    assert stats.kstest(rng.uniform(lower, upper), "uniform").pvalue > 0.05


def test_small_and_large_counts_have_the_binomials_probabilities():
    fit, y = fits.cbpp(), np.arange(56.0)
    rows = replace(fitted_rows(fit), columns={"y": y, "trials": np.full(56, 150.0)})
    found = FormulaResponses(fit, rows).probabilities({}, np.random.default_rng(0))
    np.testing.assert_allclose(found, stats.binom.cdf([y - 1, y], 150, fit.predict(effects="zero")), rtol=1e-10)


def test_checks_see_overdispersion_and_excess_zeros():
    rng, frame = np.random.default_rng(0), example("cbpp").assign(size=40)
    frame["incidence"] = rng.binomial(40, 0.3, 56) * (rng.random(56) < 0.7)
    fit = gj.glmm(fits.CBPP, frame, "binomial", method=gj.Laplace())
    dispersion, zeros = fit.check_dispersion(200), fit.check_zeros(200)
    assert dispersion["expected"] == pytest.approx(56, rel=0.05) and dispersion["ratio"] > 2
    assert zeros["observed"] == (frame.incidence == 0).sum() and zeros["ratio"] > 2
    assert dispersion["p_value"] == zeros["p_value"] == 2 / 201


def test_bad_arguments():
    with pytest.raises(ValueError, match="kind must be 'quantile', 'normal', 'pearson' or 'response', not 'deviance'"):
        fits.sleep().residuals("deviance")
    with pytest.raises(ValueError, match="n must be"):
        fits.sleep().check_zeros(5)
