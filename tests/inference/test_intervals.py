"""Wald and profile intervals and derived quantities, against lme4 2.0, glmmTMB 1.1.14 and closed forms."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import glmm_jax as gj
from glmm_jax.inference.intervals import limits_within
from tests.formula.frames import example
from tests.inference import fits

FALL = stats.chi2.ppf(0.95, 1) / 2
# confint(lmer(Reaction ~ Days + (Days | Subject), sleepstudy, REML = FALSE))
SLEEP = [
    [237.680695, 265.129515],
    [7.358653, 13.575919],
    [14.381466, 37.715952],
    [3.801165, 8.753385],
    [-0.481501, 0.684986],
    [22.898266, 28.857997],
]


def limits(fit, parameters=None, method="profile", level=0.95):
    return fit.confint(method, level, parameters)[["lower", "upper"]].to_numpy()


def test_profiles_match_lmer_and_compile_nothing(caplog):
    fit = fits.sleep()
    with jax.enable_x64(False), jax.log_compiles():
        found = fit.confint("profile")
    assert list(found.index) == fit.parameter_names and "Compiling" not in caplog.text
    assert_allclose(found[["lower", "upper"]], SLEEP, rtol=1e-4)


def test_a_hand_written_model_has_the_same_profiles():
    found = fits.sleep_by_hand().confint("profile")[["lower", "upper"]]
    assert_allclose(found.loc[["beta[0]", "beta[1]", "sigma"]], np.array(SLEEP)[[0, 1, 5]], rtol=1e-4)
    assert_allclose(found.loc[["covariance[0, 0]", "covariance[1, 1]"]] ** 0.5, SLEEP[2:4], rtol=1e-4)
    assert_allclose(found.loc["covariance[0, 1]"], found.loc["covariance[1, 0]"], rtol=1e-4)


def test_profiles_from_a_variance_of_zero_match_lmer():
    """confint(lmer(Yield ~ 1 + (1 | Batch), Dyestuff2, REML = FALSE)). The variance leaves zero as the mean moves."""
    found = limits(fits.dyestuff())
    assert_allclose(found, [[4.312100, 7.019092], [0, 2.084043], [2.892831, 4.815833]], rtol=3e-4)


def test_crossed_profiles_match_lmer():
    """confint(lmer(diameter ~ 1 + (1 | plate) + (1 | sample), Penicillin, REML = FALSE))"""
    expected = [[21.266627, 24.677818], [0.633566, 1.182104], [1.095789, 3.556292], [0.485845, 0.629453]]
    assert_allclose(limits(fits.penicillin()), expected, rtol=2e-4)


def test_binomial_profiles_match_glmer_with_quadrature():
    """confint(glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial, nAGQ = 25))"""
    expected = [[-1.904684, -0.946213], [-1.616084, -0.406611], [-1.800408, -0.510450], [-2.500192, -0.799592]]
    assert_allclose(limits(fits.cbpp()), [*expected, [0.348802, 1.111297]], atol=2e-4)


def test_negative_binomial_profiles_match_glmmtmb():
    """confint(glmmTMB(count ~ mined + (1 | site), Salamanders, family = nbinom2), method = "profile", stepfac = 0.1)"""
    expected = [[0.422454, 1.144361], [-2.881311, -1.721203], *np.exp([[-1.197381, -0.154725], [-0.676367, -0.214234]])]
    assert_allclose(limits(fits.salamanders()), expected, atol=3e-4)


def test_a_rule_that_suits_a_zero_variance_is_refined_for_its_upper_limit():
    """Laplace is exact at the estimate, and far out at the limit."""
    frame = pd.DataFrame({"y": [0, 0, 1, 1] * 5 + [0, 1] * 12, "g": np.arange(44) // 2})
    fit = gj.glmm("y ~ 1 + (1 | g)", frame, "binomial")
    ((lower, upper),) = limits(fit, "sd", level=0.99)
    nodes, weights = np.polynomial.hermite_e.hermegauss(200)
    p = 1 / (1 + np.exp(-upper * nodes))  # the intercept stays at 0 by symmetry
    same, mixed = (weights @ x / weights.sum() for x in (p**2, p * (1 - p)))
    assert fit.method == gj.Laplace() and lower == 0
    assert_allclose(fit.log_likelihood - 10 * np.log(same) - 12 * np.log(mixed), stats.chi2.ppf(0.99, 1) / 2, atol=0.01)


def _unstructured(sds, r):
    return np.array([[1, r[0], r[1]], [r[0], 1, r[2]], [r[1], r[2], 1]]) * np.outer(sds, sds)


@pytest.mark.parametrize(
    ("term", "n_sds", "matrix"),
    [
        ("(0 + f | g)", 3, _unstructured),
        ("cs(0 + f | g)", 3, lambda sds, r: _unstructured(sds, [r[0]] * 3)),
        ("ar1(0 + f | g)", 1, lambda sds, r: _unstructured([sds[0]] * 3, [r[0], r[0] ** 2, r[0]])),
    ],
)
@pytest.mark.slow
def test_covariance_limits_are_where_the_exact_likelihood_has_fallen(term, n_sds, matrix):
    """Against a constrained search over SDs and correlations themselves."""
    rng, level = np.random.default_rng(1), np.arange(9) % 3
    y = rng.multivariate_normal(np.zeros(3), _unstructured([1, 0.8, 0.6], [0.6, 0.3, 0.5]), 25)[:, level]
    y += rng.normal(size=y.shape)
    frame = {"y": y.ravel(), "f": np.tile(np.array(list("abc"))[level], 25), "g": np.repeat(np.arange(25), 9)}
    fit = gj.glmm(f"y ~ 1 + {term}", frame)
    found, centre = limits(fit), fit.entries.values

    def covariance(x):
        return matrix(x[1 : 1 + n_sds], x[1 + n_sds : -1])

    def fall(x):
        variance, residuals = covariance(x)[np.ix_(level, level)] + x[-1] ** 2 * np.eye(9), y - x[0]
        if np.linalg.eigvalsh(variance)[0] < 0.1:
            return 1e3
        quadratic = np.sum(residuals.T * np.linalg.solve(variance, residuals.T))
        return fit.log_likelihood + (quadratic + 25 * np.linalg.slogdet(2 * np.pi * variance)[1]) / 2

    for k in range(1, len(centre) - 1):
        for limit in found[k]:
            bounds = np.clip(fit.entries.ranges, -5, 5)
            bounds[k], bounds[-1] = limit, (0.5, 2)
            proper = {"type": "ineq", "fun": lambda x: np.linalg.det(matrix(np.ones(3), x[1 + n_sds : -1]))}
            best = optimize.minimize(fall, np.clip(centre, *bounds.T), bounds=bounds, constraints=proper, tol=1e-7)
            assert best.fun < FALL if limit in fit.entries.ranges[k] else abs(best.fun - FALL) < 2e-3


def test_a_family_at_its_limit_has_one_finite_end():
    frame = example("salamanders").assign(count=np.random.default_rng(0).binomial(6, 0.5, 644))
    fit = gj.glmm("count ~ mined + (1 | site)", frame, "nbinom2", method=gj.Laplace())
    ((lower, upper),) = limits(fit, "theta")
    means = frame.groupby("mined")["count"].transform("mean")
    at_limit = stats.nbinom.logpmf(frame["count"], lower, lower / (lower + means)).sum()
    assert upper == np.inf and abs(fit.log_likelihood - at_limit - FALL) < 1e-3


def test_a_separating_coefficient_has_one_finite_end():
    fit, frame = fits.separated(), example("cbpp")
    ((lower, upper),) = limits(fit, "period[T.p4]")
    cases, size = frame[frame.period == "p1"][["incidence", "size"]].sum()
    last = frame[frame.period == "p4"]["size"].sum()

    def deviance(a, b):
        return size * np.logaddexp(0, a) - cases * a + last * np.logaddexp(0, a + b)

    held, free = (optimize.minimize_scalar(deviance, args=(b,)).fun for b in (upper, -np.inf))
    assert lower == -np.inf and abs(held - free - FALL) < 1e-3
    assert np.isfinite(fit.profile("period[T.p4]", points=4).value).sum() == 4


def test_ordinal_thresholds_have_the_limits_of_their_proportions():
    """Without predictors a threshold is the logit of a binomial proportion."""
    frame = example("wine")
    fit = gj.glmm("rating ~ 1", frame, "ordinal")
    for k, pair in enumerate(limits(fit), start=1):
        below = (frame.rating <= k).sum()
        values = stats.binom.logpmf(below, len(frame), [below / len(frame), *(1 / (1 + np.exp(-pair)))])
        assert_allclose(values[0] - values[1:], FALL, atol=1e-3)


@pytest.mark.parametrize("sd", [1.0, 1e-6])
def test_a_positive_parameter_on_its_boundary_is_profiled_from_zero(sd):
    frame = example("dyestuff2")
    normal = jax.scipy.stats.norm.logpdf
    model = gj.Model(lambda p, b, y: normal(y, p["mean"] + b, p["sigma"]), lambda p, b: normal(b, 0, p["sd"]), 0.0)
    with pytest.warns(gj.FitWarning, match="boundary"):
        start, positive = {"mean": 5.0, "sd": sd, "sigma": 3.0}, {"sd": gj.positive, "sigma": gj.positive}
        fit = gj.fit(model, start, gj.group(frame.Yield, frame.Batch), gj.Laplace(), constraints=positive)
    assert_allclose(limits(fit), limits(fits.dyestuff()), rtol=3e-4)


def test_profile_runs_from_limit_to_limit():
    fit = fits.sleep()
    curve = fit.profile("Days | Subject", level=0.95, points=4)
    assert len(curve) == 9 and curve.value.is_monotonic_increasing and curve.zeta.is_monotonic_increasing
    assert_allclose(curve.value.iloc[[0, 4, 8]], [SLEEP[3][0], fit.params["sd"]["Days | Subject"], SLEEP[3][1]], 1e-4)
    assert_allclose(curve.zeta**2 / 2, fit.log_likelihood - curve.log_likelihood, atol=1e-9)
    assert fits.dyestuff().profile("sd", points=3).value.gt(0).tolist() == [False, True, True, True]


def test_wald_intervals_stay_in_range():
    fit = fits.sleep()
    found, z = fit.confint(level=0.9), stats.norm.ppf(0.95) * np.array([-1, 1])
    value, error = fit.entries.values, fit.entries.errors
    assert_allclose(found.iloc[1, 1:], value[1] + z * error[1])
    assert_allclose(found.iloc[2, 1:], value[2] * np.exp(z * error[2] / value[2]))
    assert_allclose(found.iloc[4, 1:], np.tanh(np.arctanh(value[4]) + z * error[4] / (1 - value[4] ** 2)))
    assert np.isnan(limits(fits.dyestuff(), "sd", "wald")).all()


@given(st.floats(0.001, 0.999), st.floats(1e-6, 10), st.sampled_from([1, np.inf]))
def test_limits_surround_the_value_within_its_range(value, width, high):
    lower, upper = limits_within(np.array(value), np.array(width), 0, high)
    assert 0 <= lower < value < upper <= high


def test_fixed_parameters_are_left_out_unless_named():
    fit = fits.fit_slopes(example("sleepstudy"), fixed={"beta": np.array([False, True])})
    assert "beta[1]" not in fit.confint().index
    found = limits(fit, "beta")
    assert found[0, 0] < fit.params["beta"][0] < found[0, 1] and (found[1] == 10).all()


def test_derive_is_the_delta_method():
    fit = fits.sleep()
    (a, b), covariance = fit.coef, fit.covariance[:2, :2]
    found = fit.derive(
        lambda p: {"ratio": p["coef"]["Days"] / p["coef"]["Intercept"], "line": p["coef"]["Days"] * jnp.arange(2)}
    )
    gradient = np.array([-b / a**2, 1 / a])
    assert list(found.index) == ["ratio", "line[0]", "line[1]"]
    assert_allclose(found.se, [np.sqrt(gradient @ covariance @ gradient), 0, fit.coef_se["Days"]], rtol=1e-6)
    assert_allclose(found.upper - found.estimate, 1.959964 * found.se, rtol=1e-6)


def test_derive_agrees_between_parameterisations():
    def correlation(params):
        matrix = params["covariance"]
        return matrix[0, 1] / np.sqrt(matrix[0, 0] * matrix[1, 1])

    found, formula = fits.sleep_by_hand().derive(correlation), fits.sleep().entries
    assert_allclose(found[["estimate", "se"]], [[formula.values[4], formula.errors[4]]], rtol=1e-3)


def test_what_depends_on_a_boundary_has_no_standard_error():
    found = fits.dyestuff().derive(lambda p: [p["sd"]["Intercept | Batch"] ** 2, p["family"]["sigma"]])
    assert found.estimate.iloc[0] == 0 and found.se.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.confint("boot"), "method must be"),
        (lambda fit: fit.confint(level=95), "level must be"),
        (lambda fit: fit.confint(parameters="coef.Dayz"), "Did you mean 'coef.Days'"),
        (lambda fit: fit.confint(parameters=[1]), "by name"),
        (lambda fit: fit.profile(points=0), "points must be"),
        (lambda fit: fit.derive("Days"), "must take the parameters"),
        (lambda fit: fit.derive(lambda params: None), "must return a number"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fits.sleep())


def test_an_unconverged_fit_is_not_profiled():
    with warnings.catch_warnings(action="ignore", category=gj.FitWarning):
        fit = gj.glmm("Reaction ~ Days + (Days | Subject)", example("sleepstudy"), max_steps=1)
    with pytest.raises(ValueError, match="did not converge"):
        fit.confint("profile")
