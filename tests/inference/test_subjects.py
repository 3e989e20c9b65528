"""Sandwich errors and influence, against glmmTMB 1.1.14, sandwich 3.1, lme4 2.0 and refits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import glmm_jax as gj
from glmm_jax.fitting import runner
from tests.formula.frames import example
from tests.inference import fits


def errors(fit):
    return np.sqrt(np.diag(fit.sandwich_covariance))


def test_sandwich_errors_match_glmmtmb():
    """sqrt(diag(vcovHC(model, full = TRUE))), which is on the log scale for an SD and for theta."""
    assert_allclose(errors(fits.cbpp(gj.Laplace()))[:4], [0.28623963, 0.45431437, 0.51321436, 0.36181706], rtol=1e-5)
    fit = fits.salamanders()
    scale = np.append([1, 1], fit.entries.values[2:])
    assert_allclose(errors(fit) / scale, [0.09534419, 0.33389913, 0.31755450, 0.17051308], rtol=1e-5)
    assert_allclose(fits.sleep_by_hand().sandwich_errors["beta"], [6.6323603, 1.5022411], rtol=1e-4)


@pytest.mark.slow
def test_without_effects_each_row_is_a_subject():
    """sqrt(diag(sandwich(glm(cbind(incidence, size - incidence) ~ period, binomial, cbpp))))"""
    assert_allclose(errors(fits.cbpp_without_herds()), [0.27502607, 0.39922596, 0.50811290, 0.42637376], rtol=1e-5)
    frame, formula = example("cbpp").assign(n=np.arange(56) % 3 + 1), fits.cbpp_without_herds().formula
    weighted = gj.glmm(formula, frame, "binomial", frequency="n")
    assert_allclose(
        errors(weighted), errors(gj.glmm(formula, frame.loc[frame.index.repeat(frame.n)], "binomial")), 1e-4
    )


def test_a_weighted_group_counts_as_its_clones():
    frame = example("cbpp")
    weighted = gj.glmm(fits.HERDS, frame.assign(w=1 + (frame.herd == 1)), "binomial", group_weights="w")
    cloned = gj.glmm(fits.HERDS, pd.concat([frame, frame[frame.herd == 1].assign(herd=99)]), "binomial")
    assert_allclose(errors(weighted), errors(cloned), rtol=1e-4)


def test_scores_by_differences_where_the_kernel_gives_none(monkeypatch):
    expected = errors(fits.sleep())
    monkeypatch.setattr(runner, "_MAX_SCORED", 0)
    assert_allclose(errors(gj.glmm(fits.sleep().formula, example("sleepstudy"))), expected, rtol=1e-4)


def test_influence_matches_lme4():
    """i <- influence(model, "Subject"); -dfbeta(i); cooks.distance(i), which has a further factor (n - p) / n."""
    found = fits.sleep().influence("coef")
    assert found.index.name == "Subject" and found.refitted.all()
    assert_allclose(
        found.loc[[308, 309], ["coef.Intercept", "coef.Days"]], [[-0.42426, 0.66455], [-2.72648, -0.48268]], 3e-4
    )
    assert_allclose(found.cooks_distance.iloc[:3] * 16 / 18, [0.0869815, 0.1397935, 0.1040256], rtol=1e-3)


def test_influence_under_reml_is_that_of_a_refit():
    fit, frame = fits.uneven_sleep(True), fits.uneven_sleep_frame()
    found = fit.influence(refit=1)
    (label,) = found.index[found.refitted]
    without = gj.glmm(fit.formula, frame[frame.Subject != label], reml=True)
    change = found.loc[label, fit.parameter_names].to_numpy(float)
    assert_allclose(
        change / fit.entries.errors, (fit.entries.values - without.entries.values) / fit.entries.errors, atol=2e-3
    )


def test_first_order_influence_of_a_balanced_mean_is_short_by_one_in_n():
    first, exact = (fits.sleep_by_hand().influence("beta", refit=refit) for refit in (False, True))
    assert not first.refitted.any()
    assert_allclose(first["beta[1]"] * 18 / 17, exact["beta[1]"], atol=1e-3)
    assert np.isfinite(fits.sleep_by_hand().influence(refit=0).cooks_distance).all()


def test_crossed_factors_have_too_few_independent_subjects():
    fit = fits.penicillin()
    for call in (fit.influence, lambda: fit.confint("sandwich")):
        with pytest.raises(ValueError, match="at least 5 independent subjects, and these data have 1"):
            call()
