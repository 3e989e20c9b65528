"""The options of `glmm`, its results and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, stats

import glmm_jax as gj
from tests.formula.frames import assert_same_fit, clustered, example

LAPLACE = gj.Laplace()


def test_missing_values_are_as_if_cleaned_by_hand():
    frame = clustered().assign(w=1.0 + np.arange(300) % 2, t=lambda f: np.exp(f.z / 5)).astype({"count": "Int64"})
    frame = frame.sample(frac=1, random_state=0).rename(index=lambda k: f"row{k}")
    for k, column in enumerate(["count", "x", "g", "w", "t"]):
        frame[column] = frame[column].mask(np.arange(300) == 7 * k)
    one, other = (
        gj.glmm("count ~ x + offset(log(t)) + (1 | g)", f, "poisson", frequency="w", method=LAPLACE)
        for f in (frame, frame.dropna())
    )
    assert_same_fit(one, other)
    assert one.n_dropped == 5 and one.index.equals(frame.dropna().index) and "Dropped 5 rows" in one.summary()
    pd.testing.assert_series_equal(one.predict(scale="link"), other.predict(frame.dropna(), scale="link"), atol=1e-4)


def test_aliased_columns_are_named_and_dropped():
    frame = clustered().assign(twice=lambda f: 2 * f.x, h=lambda f: np.where((f.z > 0) & (f.f != "c"), "v", "u"))
    fit = gj.glmm("y ~ x + twice + f * h + (1 | g)", frame)
    assert "'twice', 'f[T.c]:h[T.v]'" in fit.notes[0] and len(fit.coef) == 6
    by_hand = gj.glmm("y ~ x + cell + (1 | g)", frame.assign(cell=frame.f + frame.h))
    assert fit.aic == pytest.approx(by_hand.aic, abs=1e-6)


@pytest.mark.parametrize("reml", [False, True])
def test_frequencies_repeat_rows_and_group_weights_clone_groups(reml):
    frame, formula = clustered(), "y ~ x + z + (x | g)"
    halves = frame[np.arange(300) % 10 < 7].assign(w=np.tile([1, 2, 1, 3, 1, 1, 1], 30))
    weighted = gj.glmm(formula, halves, frequency="w", reml=reml)
    assert_same_fit(weighted, gj.glmm(formula, halves.loc[halves.index.repeat(halves.w)], reml=reml))
    assert weighted.n_obs == 300
    cloned = pd.concat([frame, frame[frame.g == 3].assign(g=99)])
    weighted = gj.glmm(formula, frame.assign(w=1 + (frame.g == 3)), group_weights="w", reml=reml)
    assert_same_fit(weighted, gj.glmm(formula, cloned, reml=reml))


def test_a_square_of_integers_and_a_double_bar_with_a_factor():
    frame = clustered().assign(k=np.arange(300) % 7)
    fit = gj.glmm("y ~ I(k^2) + (1 + f || g)", frame)
    dummies = frame.assign(square=frame.k**2.0, b=frame.f == "b", c=frame.f == "c")
    by_hand = gj.glmm("y ~ square + (1 + b + c || g)", dummies)
    assert fit.log_likelihood == pytest.approx(by_hand.log_likelihood, abs=1e-6)
    assert list(fit.variance_components) == ["group", "term", "sd"] and "correlation" not in fit.params
    assert fit.n_parameters == 6


def test_reml_with_precisions_and_a_dispersion_formula_matches_dense_algebra():
    frame = clustered(groups=8).assign(w=lambda f: 100 * np.exp(f.x / 2))
    fit = gj.glmm("y ~ x + (1 | g)", frame, dispersion="~ z", precision="w", reml=True)
    x, blocks = np.column_stack([np.ones(80), frame.x]), linalg.block_diag(*[np.ones((10, 10))] * 8)

    def restricted(p):
        v = p[0] ** 2 * blocks + np.diag(np.exp(2 * (p[1] + p[2] * frame.z)) / frame.w)
        information = x.T @ np.linalg.solve(v, x)
        beta = np.linalg.solve(information, x.T @ np.linalg.solve(v, frame.y))
        return (
            stats.multivariate_normal.logpdf(frame.y, x @ beta, v) - np.linalg.slogdet(information / 2 / np.pi)[1] / 2
        )

    best = optimize.minimize(lambda p: -restricted(p), [1, 2, 0], bounds=[(0, 3), (1, 4), (-1, 1)], tol=1e-13)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    np.testing.assert_allclose(fit.dispersion_coef, best.x[1:], atol=1e-4)


def test_no_random_term_is_least_squares():
    frame = clustered()
    fit, line = gj.glmm("y ~ x", frame, reml=True), stats.linregress(frame.x, frame.y)
    np.testing.assert_allclose(fit.coef, [line.intercept, line.slope], atol=1e-6)
    np.testing.assert_allclose(fit.coef_se, [line.intercept_stderr, line.stderr], rtol=1e-4)
    assert fit.variance_components.empty and fit.random_effects == {} and not fit.singular
    assert "exact" in fit.summary()


def test_a_censored_response_matches_direct_maximisation():
    frame = clustered().assign(low=lambda f: f.y.where(f.y > 0), high=lambda f: f.y.clip(lower=0))
    fit = gj.glmm("censored(low, high) ~ x", frame)

    def tobit(p):
        normal = stats.norm(p[0] + p[1] * frame.x, np.exp(p[2]))
        return -np.where(frame.y > 0, normal.logpdf(frame.y), normal.logcdf(0)).sum()

    assert fit.log_likelihood == pytest.approx(-optimize.minimize(tobit, np.zeros(3)).fun, abs=1e-6)


def test_a_hurdle_with_effects_in_both_parts_is_two_fits_and_takes_a_family_of_ones_own():
    exponential = gj.families.define_family(
        "exponential", lambda y, row: -row.eta - y * jnp.exp(-row.eta), link="log", support=gj.families.POSITIVE
    )
    frame = clustered().assign(y=lambda f: f.binary * np.random.default_rng(0).exponential(np.exp(f.eta)))
    both = gj.glmm(
        "y ~ x + (1 | g)", frame, exponential, hurdle=True, zero_inflation="~ x + z + (1 | g)", method=LAPLACE
    )
    zeros = gj.glmm("y == 0 ~ x + z + (1 | g)", frame, "binomial", method=LAPLACE)
    amounts = gj.glmm("y ~ x + (1 | g)", frame[frame.y > 0], exponential, method=LAPLACE)
    assert both.log_likelihood == pytest.approx(zeros.log_likelihood + amounts.log_likelihood, abs=1e-6)
    np.testing.assert_allclose(both.zero_inflation_coef, zeros.coef, atol=1e-4)
    effects = both.random_effects["g"]["zero_inflation: Intercept"]
    np.testing.assert_allclose(effects, zeros.random_effects["g"]["Intercept"], atol=1e-4)


def test_results_are_on_the_users_scale():
    frame = example("sleepstudy")
    with jax.enable_x64(False):
        fit = gj.glmm("Reaction ~ Days + (Days | Subject)", frame, reml=True)
        assert fit.random_effects["Subject"].loc[308].tolist() == pytest.approx([2.2586, 9.1990], abs=2e-3)  # lme4's
    assert fit.aic == pytest.approx(1755.628, abs=1e-3) and fit.n_obs == 180
    assert fit.parameter_names == [
        "coef.Intercept",
        "coef.Days",
        "sd.Intercept | Subject",
        "sd.Days | Subject",
        "correlation.Intercept, Days | Subject",
        "family.sigma",
    ]
    np.testing.assert_allclose(np.sqrt(np.diag(fit.covariance)), jax.tree.leaves(fit.standard_errors))
    # In this balanced design sigma is the root of a mean square with 144 degrees of freedom.
    assert fit.family_params_se["sigma"] == pytest.approx(25.5918 / np.sqrt(2 * 144), rel=1e-3)
    assert fit.data.labels.tolist() == sorted(set(frame.Subject))


def test_errors_of_variance_components_match_a_direct_parameterisation():
    frame = clustered()
    fit = gj.glmm("y ~ x + z + (x | g)", frame)
    x = np.column_stack([np.ones(300), frame.x, frame.z]).reshape(30, 10, 3)

    def log_likelihood(p):
        z = x[..., :2] * p[3:5]
        v = z @ [[1, p[5]], [p[5], 1]] @ z.mT + p[6] ** 2 * np.eye(10)
        r = (frame.y.to_numpy().reshape(30, 10) - x @ p[:3])[..., None]
        return -(np.linalg.slogdet(v)[1].sum() + (r * np.linalg.solve(v, r)).sum()) / 2

    best, steps = np.array(jax.tree.leaves(fit.params)), 1e-4 * np.eye(7)
    corners = [(a, b) for a in (1, -1) for b in (1, -1)]
    hessian = [[sum(a * b * log_likelihood(best + a * s + b * t) for a, b in corners) for s in steps] for t in steps]
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(hessian) * -4e-8, rtol=1e-3, atol=1e-6)


def test_labels_stay_text_in_a_notebook():
    fit = gj.glmm("y ~ f + (x | g)", clustered().replace({"f": {"c": "c<script>"}}))
    assert "<script>" not in fit.summary()._repr_html_() and "c&lt;script&gt;" in fit.summary()._repr_html_()


@pytest.mark.parametrize(
    "formula, options, message",
    [
        ("y ~ x + (1 | g) + (1 | I(9 - g))", {}, "'g' and 'I.*' split the rows into the same groups"),
        ("y ~ x + (1 | g) + (1 | I(0 * g))", {}, "has only one level"),
        ("y ~ x", {"family": "poisson"}, "'y' must be whole numbers from 0 under the poisson family.*row 0"),
        ("y ~ x", {"family": "gamma"}, "'y' must be positive"),
        ("count ~ x", {"family": "gamma"}, "'count' must be positive.*hurdle=True"),
        ("count ~ x", {"family": "binomial"}, "'count' must be 0 or 1.*cbind"),
        ("cbind(count, 1 - count) ~ x", {"family": "binomial"}, "not negative"),
        ("count ~ x", {"family": "binomial", "trials": "n"}, "must be a proportion"),
        ("I(binary / 7) ~ x", {"family": "binomial", "trials": "n"}, "whole number of successes"),
        ("f ~ x", {"family": "binomial"}, "'f' has 3 levels"),
        ("f ~ x", {}, "'f' holds the labels"),
        ("f ~ x", {"family": "ordinal"}, "alphabetical order"),
        ("y ~ x", {"family": "ordinal"}, "whole numbers or ordered labels"),
        ("count ~ 0 + x", {"family": "ordinal"}, "thresholds"),
        ("cbind(count, n) ~ x", {"family": "poisson"}, "needs a family with trials"),
        ("count ~ x", {"family": "poisson", "reml": True}, "reml=True needs a linear model"),
        ("count ~ x", {"family": "poisson", "dispersion": "~ x"}, "no dispersion parameter"),
        ("count ~ x", {"family": "poisson", "precision": "n"}, "no precision="),
        ("count ~ x", {"family": "poisson", "trials": "n"}, "no trials"),
        ("I(2 * x) ~ x + (1 | g)", {}, "fit it exactly"),
        ("y ~ xx + (1 | g)", {}, "Did you mean 'x'"),
    ],
)
def test_refusals_name_the_cause(formula, options, message):
    with pytest.raises((gj.FormulaError, gj.DataError), match=message):
        gj.glmm(formula, clustered().assign(n=20), **options)


def test_weights_explains_the_four_kinds():
    with pytest.raises(TypeError, match=r"(?s)trials=.*frequency=.*precision=.*group_weights="):
        gj.glmm("y ~ x", clustered(), weights="z")


def test_an_empty_formula_means_no_zero_inflation_and_no_dispersion():
    frame = clustered()
    assert_same_fit(
        gj.glmm("count ~ x", frame, "poisson", zero_inflation="~ 0"), gj.glmm("count ~ x", frame, "poisson")
    )
    with pytest.raises(gj.FormulaError, match="dispersion cannot be zero"):
        gj.glmm("y ~ x", frame, dispersion="~ 0")


def test_known_standard_errors_give_the_weighted_mean():
    frame = clustered().assign(se=lambda f: np.exp(f.z))
    fit = gj.glmm("y ~ 1", frame, dispersion="~ 0 + offset(log(se))")
    assert fit.coef["Intercept"] == pytest.approx(np.average(frame.y, weights=frame.se**-2), abs=1e-5)


def test_text_responses_are_in_reading_order():
    frame = clustered().assign(
        answer=lambda f: np.where(f.binary, "Yes", "no"), score=lambda f: 8 + f["count"].clip(0, 3)
    )
    assert_same_fit(gj.glmm("answer ~ x", frame, "binomial"), gj.glmm("binary ~ x", frame, "binomial"))
    assert_same_fit(*(gj.glmm("score ~ x", f, "ordinal") for f in (frame, frame.astype({"score": str}))))


def test_a_long_autoregression_matches_dense_algebra_and_takes_one_line():
    rng, lag = np.random.default_rng(0), np.abs(np.subtract.outer(range(30), range(30)))
    y = rng.multivariate_normal(np.ones(30), 4 * 0.7**lag + np.eye(30), 10)
    frame = {"y": y.ravel(), "t": np.tile(range(30), 10), "g": np.repeat(range(10), 30)}
    fit = gj.glmm("y ~ ar1(0 + factor(t) | g)", frame)

    def loss(p):
        return -stats.multivariate_normal(np.full(30, p[0]), p[1] ** 2 * p[2] ** lag + p[3] ** 2 * np.eye(30)).logpdf(y)

    best = optimize.minimize(lambda p: loss(p).sum(), [1, 2, 0.7, 1], bounds=[(0, 2), (1, 3), (0, 0.9), (0.1, 2)])
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-5)
    np.testing.assert_allclose(jax.tree.leaves(fit.params), best.x, atol=1e-3)
    assert str(fit.summary()).count("factor(t)[") == 2


def test_effects_that_take_a_mean_out_of_range_count_as_impossible():
    rng = np.random.default_rng(0)
    y = rng.poisson(6 + 1.5 * rng.normal(size=(40, 1)), (40, 3))
    fit = gj.glmm(
        "y ~ 1 + (1 | g)", {"y": y.ravel(), "g": np.arange(120) // 3}, "poisson", "identity", method=gj.Quadrature(31)
    )
    means, step = np.linspace(0, 30, 3001, retstep=True)
    prior = stats.norm.pdf(means, fit.coef["Intercept"], fit.variance_components["sd"][0])
    assert fit.log_likelihood == pytest.approx(
        np.log(stats.poisson.pmf(y[..., None], means).prod(1) @ prior * step).sum(), abs=1e-3
    )
    assert "count as impossible" in fit.notes[0]
