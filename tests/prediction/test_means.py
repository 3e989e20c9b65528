"""Marginal means and contrasts against emmeans on glmmTMB fits, and shares of variance against their definitions."""

import numpy as np
import pytest

from tests.formula.frames import example
from tests.prediction import fits

COLUMNS = ["estimate", "se", "lower", "upper"]


def assert_rows(table, rows):
    np.testing.assert_allclose(table[COLUMNS[: len(rows[0])]].iloc[: len(rows)], rows, rtol=5e-4)


def test_means_and_odds_ratios():
    # e = emmeans(m, "period", type = "response"); summary(pairs(e), infer = TRUE)
    means = fits.cbpp().marginal_means("period")
    assert means.index.tolist() == ["p1", "p2", "p3", "p4"]
    assert_rows(
        means, [[0.19804909, 0.03692252, 0.13538412, 0.28031581], [0.08387196, 0.02383605, 0.04747681, 0.14395077]]
    )
    ratios = fits.cbpp().pairwise("period", scale="ratio")
    assert ratios.index[[0, 5]].tolist() == ["p1 / p2", "p3 / p4"]
    assert_rows(ratios, [[2.6975185, 0.82717382, 1.22698259, 5.9304886], [3.0915460, 1.00981582, 1.33579736, 7.15502]])
    np.testing.assert_allclose(ratios["p_value"], [0.0066, 0.0031, 0.0012, 0.9843, 0.5947, 0.7873], atol=1e-4)


def test_differences_of_probabilities():
    # summary(pairs(regrid(e)), infer = TRUE, adjust = "bonferroni")
    table = fits.cbpp().pairwise("period", scale="response", adjust="bonferroni")
    assert_rows(table, [[0.114177128, 0.035284747, 0.021086888, 0.207267368]])
    np.testing.assert_allclose(table["p_value"], [0.0073, 0.0029, 0.0003, 1, 1, 1], atol=1e-4)


def test_averaging_over_other_factors():
    # emmeans(m, "mined"); emmeans(m, "spp", weights = "proportional"); emmeans(m, "spp", component = "response")
    fit = fits.salamanders()
    assert_rows(fit.marginal_means("mined", scale="link"), [[0.88789855, 0.11109085], [-0.38351437, 0.25418769]])
    table = fit.marginal_means("spp", scale="link", weights="proportional")
    assert_rows(table, [[0.92802131, 0.14920399], [0.41769806, 0.15974539]])
    assert_rows(fit.marginal_means("spp", average="response"), [[1.9265181, 0.23175076], [1.1564917, 0.15982612]])


def test_means_over_the_rows_and_the_effects():
    fit, frame = fits.salamanders(), example("salamanders")
    table = fit.marginal_means("spp", effects="marginal", weights="rows", average="response")
    assert table.loc["DF", "estimate"] == pytest.approx(fit.predict(frame.assign(spp="DF"), "marginal").mean())


def test_contrasts_within_strata():
    fit = fits.salamanders()
    table = fit.pairwise("mined", by="spp", at={"spp": ["PR", "DF"]})
    assert table.index.tolist() == [("PR", "no - yes"), ("DF", "no - yes")]
    assert_rows(table, 2 * [[-fit.coef["mined[T.yes]"], fit.coef_se["mined[T.yes]"]]])


def test_linear_models_use_satterthwaite():
    fit = fits.sleep()
    means = fit.marginal_means("Days", at={"Days": [0, 1]})
    # Balanced, so by maximum likelihood there are as many degrees of freedom as subjects; qt(0.975, 18) = 2.100922.
    assert means["df"].tolist() == pytest.approx([18, 18], rel=1e-3)
    assert means.loc[0, "upper"] == pytest.approx(fit.coef["Intercept"] + 2.100922 * fit.coef_se["Intercept"], 1e-5)
    assert_rows(fit.pairwise("Days", at={"Days": [1, 0]}), [[fit.coef["Days"], fit.coef_se["Days"]]])


def test_ordinal_probabilities_by_level():
    table = fits.wine().marginal_means("temp", scale="probability")
    assert table.index.names == ["temp", "rating"]
    assert table["estimate"].groupby("temp").sum().tolist() == pytest.approx([1, 1])


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'period'"):
        fits.cbpp().marginal_means("Period")
    with pytest.raises(ValueError, match="a level new to the fit"):
        fits.cbpp().marginal_means("period", at={"period": "p9"})
    with pytest.raises(ValueError, match="two means or more"):
        fits.cbpp().pairwise("period", at={"period": "p1"})
    with pytest.raises(ValueError, match="needs a log"):
        fits.sleep().pairwise("Days", scale="ratio")


def test_shares_of_variance():
    fit = fits.cbpp()
    between = fit.variance_components["sd"][0] ** 2
    assert fit.icc["herd"] == pytest.approx(between / (between + np.pi**2 / 3))
    fit, days = fits.sleep(), example("sleepstudy").Days
    (first, second), rho = fit.variance_components["sd"], fit.variance_components["corr[Days]"][0]
    random = (first**2 + 2 * rho * first * second * days + second**2 * days**2).mean()
    fixed, total = (fit.coef["Days"] * days).var(), random + fit.family_params["sigma"] ** 2
    assert fit.r_squared.tolist() == pytest.approx(np.array([fixed, fixed + random]) / (fixed + total))
