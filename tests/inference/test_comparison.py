"""Likelihood ratio tests: their null distributions, and what is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import glmm_jax as gj
from tests.formula.frames import example
from tests.inference import fits

INTERCEPT = "Reaction ~ Days + (1 | Subject)"


def last(*models, **options):
    return gj.compare(*models, **options).iloc[-1]


def test_a_random_slope_is_on_a_boundary():
    """anova(lmer(Reaction ~ Days + (1 | Subject), sleepstudy), lmer(Reaction ~ Days + (Days | Subject), sleepstudy))"""
    found = gj.compare(fits.sleep(), fits.sleep("(1 | Subject)"), names=["slopes", "intercepts"])
    assert list(found.index) == ["intercepts", "slopes"] and list(found.n_parameters) == [4, 6]
    assert_allclose(found[["aic", "bic"]], [[1802.0786, 1814.8505], [1763.9393, 1783.0971]], atol=1e-3)
    assert_allclose(found.statistic.iloc[1], 42.1393, atol=1e-3)
    assert_allclose(found.p_value.iloc[1], stats.chi2.sf(42.1393, [1, 2]).mean(), rtol=1e-3)
    assert_allclose(last(fits.sleep(), fits.sleep("(1 | Subject)"), boundary=False).p_value, 7.0724e-10, rtol=1e-3)


def test_a_correlation_is_not_on_a_boundary():
    found = gj.compare(fits.sleep("(1 | Subject)"), fits.sleep("(Days || Subject)"), fits.sleep())
    assert list(found["null"]) == ["", "(chi2(0) + chi2(1)) / 2", "chi2(1)"]
    assert_allclose(found.p_value.iloc[1:], stats.chi2.sf(found.statistic.iloc[1:], 1) * [0.5, 1])


def test_a_variance_estimated_at_zero_is_no_evidence():
    found = last(gj.glmm("Yield ~ 1", example("dyestuff2")), fits.dyestuff())
    assert (found.statistic, found.p_value) == (0, 1)


def test_poisson_is_the_negative_binomial_s_boundary():
    poisson = gj.glmm("count ~ mined + (1 | site)", example("salamanders"), "poisson", method=gj.Laplace())
    assert last(poisson, fits.salamanders())["null"] == "(chi2(0) + chi2(1)) / 2"


def test_beside_a_laplace_fit_an_accurate_one_is_maximised_by_laplace():
    accurate, rough = fits.cbpp(), fits.cbpp(gj.Laplace())
    assert accurate.log_likelihood - rough.log_likelihood > 0.04
    assert_allclose(gj.compare(accurate, rough)[["log_likelihood", "aic"]], [[rough.log_likelihood, rough.aic]] * 2)


def test_models_that_are_not_nested_get_criteria_but_no_test():
    frame = example("sleepstudy")
    small, large = gj.glmm("Reaction ~ sqrt(Days) + (1 | Subject)", frame), fits.sleep()
    found = last(small, large)
    assert found["null"] == "not nested" and np.isnan(found.p_value) and found.aic == large.aic
    assert last(small, large, nested=True).p_value < 1e-9
    assert last(gj.glmm("Reaction ~ I(2 * Days + 1) + (1 | Subject)", frame), large).df == 2


def test_the_order_and_labels_of_rows_do_not_matter():
    shuffled = example("sleepstudy").sample(frac=1, random_state=0)
    for frame in (shuffled, shuffled.reset_index(drop=True)):
        assert_allclose(last(gj.glmm(INTERCEPT, frame), fits.sleep()).statistic, 42.1393, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.assign(Days=frame.Days.mask(frame.index == 3)), r"different rows \(179 and 180"),
        (lambda frame: frame.assign(Reaction=np.log(frame.Reaction)), "different responses"),
    ],
)
def test_other_data_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        gj.compare(gj.glmm(INTERCEPT, change(example("sleepstudy"))), fits.sleep())


def test_as_many_rows_with_the_same_responses_may_still_be_other_rows():
    frame = example("sleepstudy")
    frame.loc[:1, "Reaction"] = 250
    one, other = (gj.glmm(INTERCEPT, frame.assign(Days=frame.Days.mask(frame.index == k))) for k in (0, 1))
    with pytest.raises(ValueError, match="different rows"):
        gj.compare(one, other)


def test_reml_fits_need_the_same_fixed_effects():
    frame, large = example("sleepstudy"), fits.sleep(reml=True)
    assert last(fits.sleep("(1 | Subject)", reml=True), large).df == 2
    for fixed, message in {"sqrt(Days)": "different fixed effects", "I(Days / 7)": "scaled differently"}.items():
        with pytest.raises(ValueError, match=f"REML.*{message}.*reml=False"):
            gj.compare(gj.glmm(f"Reaction ~ {fixed} + (1 | Subject)", frame, reml=True), large)
    with pytest.raises(ValueError, match="one is fitted by REML"):
        gj.compare(fits.sleep(), large)


def test_a_density_is_not_compared_with_a_probability():
    gaussian = gj.glmm("count ~ 1", example("salamanders"))
    with pytest.raises(ValueError, match="probabilities with densities"):
        gj.compare(gaussian, fits.salamanders())


def test_hand_written_models():
    frame, large = example("sleepstudy"), fits.sleep_by_hand()
    small = fits.fit_slopes(frame, fixed={"beta": np.array([False, True])})
    found = last(small, large)
    assert found["null"] == "chi2(1)" and found.statistic == 2 * (large.log_likelihood - small.log_likelihood)
    assert last(small, large, boundary=True).p_value == found.p_value / 2
    with pytest.raises(ValueError, match="different rows"):
        gj.compare(small, fits.fit_slopes(frame[frame.Subject != 308]))
    with pytest.raises(ValueError, match="one is a formula"):
        gj.compare(small, fits.sleep())
    with pytest.raises(TypeError, match="two fits or more"):
        gj.compare(small)
