"""Predictions and their intervals, against glmmTMB 1.1.14, lme4 2.0.6, closed forms and direct integration."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import glmm_jax as gj
from glmm_jax.families import get_family
from glmm_jax.formula.averaging import expectation, rule_for
from glmm_jax.formula.rowwise import rowwise
from tests.formula.frames import example
from tests.prediction import fits

SLEEP, CBPP = example("sleepstudy"), example("cbpp")


def normal_average(function, mean, sd):
    def integrand(z):
        return function(mean + sd * z) * stats.norm.pdf(z)

    return integrate.quad(integrand, -20, 20, points=[np.clip(-mean / sd, -9, 9), sd], epsabs=0, limit=200)[0]


def averaged(family, link, mean, sd):
    rows = {"mean": np.array([mean])}, {"mean": np.array([sd])}, {}
    rules, nothing = {"mean": rule_for(link, np.array([sd]))}, np.zeros(0)
    return rowwise(expectation("response", False), get_family(family, link), rows, nothing, rules, nothing)[0].item()


def assert_like_r(table, estimates, errors):
    np.testing.assert_allclose(table["estimate"], estimates, rtol=1e-4)
    np.testing.assert_allclose(table["se"], errors, rtol=3e-4)


def test_standard_errors_match_glmmtmb():
    # predict(m, data[rows, ], se.fit = TRUE, type = "response"), and then with re.form = NA or type = "zprob"
    table = fits.sleep().predict(SLEEP.iloc[[0, 9, 14]], interval="confidence")
    assert_like_r(table, [254.22087, 430.10587, 218.64957], [12.9450375, 14.2688494, 7.9408423])
    table = fits.cbpp().predict(CBPP.iloc[[0, 1, 19]], interval="confidence")
    assert_like_r(table, [0.30820761, 0.14174829, 0.14199707], [0.080665916, 0.052336295, 0.050873982])
    table = fits.cbpp().predict({"period": ["p1", "p2"]}, "zero", scale="link", interval="confidence")
    assert_like_r(table, [-1.3985325, -2.3908648], [0.23247205, 0.31021398])
    table = fits.salamanders().predict(interval="confidence").iloc[[0, 3, 99]]
    assert_like_r(table, [0.21775226, 1.90307612, 0.56009792], [0.068336437, 0.291303443, 0.135859954])
    assert (table["lower"] * table["upper"]).tolist() == pytest.approx(table["estimate"] ** 2)
    table = fits.salamanders().predict(scale="zero_inflation", interval="confidence").iloc[[0, 3]]
    assert_like_r(table, [0.68783801, 0.25828565], [0.058581852, 0.031603533])


def test_conditional_deviations_match_lme4():
    # as.data.frame(ranef(m)), for lmer(REML = FALSE) and glmer
    fit = fits.sleep()
    np.testing.assert_allclose(fit.random_effects["Subject"].loc[309], [-40.0484854, -8.6440673], rtol=1e-4)
    np.testing.assert_allclose(fit.random_effects_sd["Subject"].loc[309], [11.8729542, 2.2710746], rtol=1e-4)
    found = fits.cbpp().random_effects_sd["herd"].loc[1:4, "Intercept"]
    np.testing.assert_allclose(found, [0.34826587, 0.36555977, 0.29731902, 0.41639018], rtol=2e-4)


def test_limits_are_those_of_the_link_scale():
    link, response = (fits.cbpp().predict(scale=s, interval="confidence", level=0.9) for s in ("link", "response"))
    np.testing.assert_allclose(link["upper"] - link["estimate"], 1.6448536 * link["se"])
    np.testing.assert_allclose(response[["lower", "upper"]], special.expit(link[["lower", "upper"]]))


def test_a_new_group_under_logit():
    assert averaged("binomial", "logit", -3.0, 0.0) == pytest.approx(0.047426, abs=5e-7)
    assert averaged("binomial", "logit", -3.0, 3.0) == pytest.approx(0.194386, abs=5e-7)
    fit, new = fits.cbpp(), {"period": ["p1"], "herd": [99]}
    eta, sd = fit.coef["Intercept"], fit.variance_components["sd"][0]
    assert fit.predict(new)[0] == fit.predict(new, "zero")[0] == pytest.approx(special.expit(eta))
    assert fit.predict(new, "marginal")[0] == pytest.approx(normal_average(special.expit, eta, sd), rel=1e-7)
    error = fit.predict(new, scale="link", interval="confidence")["se"][0]
    assert error == pytest.approx(np.hypot(fit.coef_se["Intercept"], sd))


@given(st.floats(-12, 12), st.floats(0.01, 12))
def test_averages_over_effects_are_accurate_at_any_spread(mean, sd):
    assert averaged("poisson", "log", mean, sd) == pytest.approx(np.exp(mean + sd**2 / 2), rel=1e-7)
    assert averaged("binomial", "probit", mean, sd) == pytest.approx(special.ndtr(mean / np.hypot(1, sd)), abs=1e-7)
    assert averaged("binomial", "logit", mean, sd) == pytest.approx(normal_average(special.expit, mean, sd), rel=1e-6)


def test_marginal_errors_include_those_of_the_variance():
    fit = fits.salamanders()

    def mean(p):
        kept = special.expit(-p["zero_inflation"]["Intercept"])
        return kept * np.exp(p["coef"]["Intercept"] + p["sd"]["Intercept | site"] ** 2 / 2)

    found = fit.predict({"mined": ["no"], "spp": ["DES_L"]}, "marginal", interval="confidence")
    np.testing.assert_allclose(found[["estimate", "se"]], fit.derive(mean)[["estimate", "se"]], rtol=1e-5)


def test_ordinal_scales():
    fit, new = fits.wine(), {"temp": ["warm"], "contact": ["no"]}
    eta, cuts = fit.coef["temp[T.warm]"], fit.family_params.to_numpy()
    link = fit.predict(new, "zero", scale="link", interval="confidence")
    assert link.loc[0, ["estimate", "se"]].tolist() == pytest.approx([eta, fit.coef_se["temp[T.warm]"]])
    sd = fit.variance_components["sd"][0]
    expected = np.diff([0, *(normal_average(special.expit, cut - eta, sd) for cut in cuts), 1])
    table = fit.predict(new, "marginal", scale="probability", interval="confidence")
    assert table["estimate"].loc[0].to_dict() == pytest.approx(dict(enumerate(expected, 1)), rel=1e-6)
    assert fit.predict(new, "marginal")[0] == pytest.approx(expected @ np.arange(1, 6))
    lowest = fit.derive(lambda p: special.expit(p["family"]["1|2"] - p["coef"]["temp[T.warm]"]))["se"].item()
    assert fit.predict(new, "zero", scale="probability", interval="confidence")["se", 1][0] == pytest.approx(
        lowest, 1e-4
    )


def test_prediction_intervals():
    fit, new = fits.sleep(), {"Days": [0], "Subject": ["new"]}
    parts = [fit.coef_se["Intercept"], fit.variance_components["sd"][0], fit.family_params["sigma"]]
    for effects in "conditional", "marginal":
        assert fit.predict(new, effects, interval="prediction")["se"][0] == pytest.approx(np.linalg.norm(parts))
    fit, new = fits.cbpp(), {"period": ["p1"], "incidence": [0], "size": [100]}
    found = fit.predict(new, "marginal", interval="prediction", level=0.8).loc[0]
    sd = np.hypot(fit.coef_se["Intercept"], fit.variance_components["sd"][0])
    for limit, share in (found["lower"], 0.1), (found["upper"], 0.9):
        below = normal_average(
            lambda eta, k=100 * limit + 0.1: stats.binom.cdf(k, 100, special.expit(eta)), -1.3985, sd
        )
        assert below == pytest.approx(share, abs=0.025)


def test_a_vanished_zero_inflation_adds_no_zeros_to_prediction_intervals():
    frame = example("salamanders").assign(count=np.random.default_rng(0).binomial(8, 0.4, 644))
    formula = "count ~ mined + spp + (1 | site)"
    with pytest.warns(gj.FitWarning, match="zero_inflation"):
        fit = gj.glmm(formula, frame, "poisson", zero_inflation="~ mined", method=gj.Laplace())
    assert fit.predict(scale="zero_inflation").max() < 1e-4
    found = fit.predict(frame[:3], interval="prediction", level=0.8)
    np.testing.assert_allclose(found["se"] ** 2, found["estimate"], rtol=0.1)
    assert (found["lower"] == 1).all()


def test_a_new_subjects_own_rows_give_its_effects():
    fit, own = fits.sleep(), SLEEP[SLEEP.Subject == 309]
    found = fit.effects_for(own.assign(Subject="new"))["Subject"]
    np.testing.assert_allclose(found["estimate"].loc["new"], fit.random_effects["Subject"].loc[309], rtol=1e-6)
    np.testing.assert_allclose(found["sd"].loc["new"], fit.random_effects_sd["Subject"].loc[309], rtol=1e-6)
    expected = fit.predict(own, interval="confidence")
    for label in 308, 1:  # these rows take the place of those that the fit has under the label
        renamed = own.assign(Subject=label)
        pd.testing.assert_frame_equal(fit.predict(renamed, interval="confidence", given=renamed), expected)


def test_rows_as_users_hold_them():
    fit, expected = fits.sleep(), fits.sleep().predict()
    shuffled = SLEEP.sample(frac=1, random_state=0)
    pd.testing.assert_series_equal(fit.predict(shuffled), expected[shuffled.index])
    for frame in pl.DataFrame(SLEEP.to_dict("list")), SLEEP.astype({"Subject": str}), SLEEP.astype(float):
        with jax.enable_x64(False):
            np.testing.assert_allclose(fit.predict(frame), expected, rtol=1e-14)
    gaps = SLEEP.assign(Days=SLEEP.Days.mask(SLEEP.index == 3), Subject=SLEEP.Subject.mask(SLEEP.index == 5))
    pd.testing.assert_series_equal(fit.predict(gaps), expected.mask(SLEEP.index.isin([3, 5])))


@cache
def transformed():
    frame = SLEEP.assign(f=np.tile(["a", "b", "c"], 60), t=np.linspace(1, 2, 180), x=np.cos(np.arange(180)))
    formula = "Reaction ~ scale(x) + poly(t, 2) + bs(Days, df=4) + relevel(f, 'b') + (1 | Subject)"
    return frame, gj.glmm(formula, frame)


def test_one_row_at_a_time_with_learnt_transformations():
    frame, fit = transformed()
    frame = frame.assign(f=pd.Categorical(frame.f, ["c", "z", "a", "b"]))
    found = pd.concat([fit.predict(frame.iloc[[k]]) for k in range(0, 180, 13)])
    pd.testing.assert_series_equal(found, fit.predict().iloc[::13], check_index_type=False, rtol=1e-12)
    with pytest.raises(gj.DataError, match="'z' in row 0 and 179 rows more, a level new to the fit"):
        fit.predict(frame.assign(f="z"))
    with pytest.raises(gj.DataError, match="'x' is used as a number"):
        fit.predict(frame.assign(x="one"))


@cache
def awkward():
    """An offset, a column twice another, an empty cell, and a level of c with only zeros."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {name: rng.choice(list(levels), 200) for name, levels in {"a": "pq", "b": "uv", "c": "klm"}.items()}
    )
    frame = frame.assign(t=rng.uniform(1, 2, 200), x=rng.normal(size=200)).query("a == 'p' or b == 'u'")
    frame = frame.assign(y=rng.poisson(3 * frame.t) * (frame.c != "m"), x2=2 * frame.x)
    with pytest.warns(gj.FitWarning, match="Separation"):
        return frame, gj.glmm("y ~ a * b + c + x + x2 + offset(log(t))", frame, "poisson")


def test_offsets_aliasing_and_separation():
    frame, fit = awkward()
    fitted = fit.predict(frame)
    assert fitted.groupby(frame.c).sum().tolist() == pytest.approx(frame.groupby("c").y.sum().tolist(), 1e-5)
    pd.testing.assert_series_equal(fit.predict(frame.assign(t=2 * frame.t)), 2 * fitted)
    assert np.isneginf(fit.predict(scale="link")).equals(frame.c == "m")
    assert fit.predict(interval="confidence")["upper"].isna().equals(frame.c == "m")
    assert not fit.simulate(5, 0)[frame.c == "m"].to_numpy().any()
    with pytest.raises(gj.DataError, match="no column 't'"):
        fit.predict(frame.drop(columns="t"))
    with pytest.warns(gj.FitWarning, match="do not determine"):
        assert fit.predict(frame.assign(a="q", c="k")).isna().equals(frame.b == "v")
    with pytest.warns(gj.FitWarning, match="do not determine"):
        assert fit.simulate(1, 0, frame=frame.assign(a="q", c="k"))[0].isna().equals(frame.b == "v")
    with pytest.warns(gj.FitWarning, match="do not determine"):
        assert fit.marginal_means(["a", "b"], at={"c": "k"})["estimate"].isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"effects": "fixed"}, "effects must be"),
        ({"effects": {"herd": "zero"}}, "key for each grouping factor"),
        ({"scale": "zero_inflation"}, "scale must be"),
        ({"interval": True}, "interval must be"),
        ({"interval": "confidence", "level": 95}, "level must be"),
        ({"interval": "prediction", "scale": "link"}, "new observation"),
        ({"given": SLEEP}, "needs a frame"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fits.sleep().predict(**arguments)
