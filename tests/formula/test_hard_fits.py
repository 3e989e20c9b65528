"""Fits that go wrong in other software. Warnings are errors here, so each also asserts that there is none."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import glmm_jax as gj
from tests.formula.frames import assert_same_fit, clustered, example

LAPLACE = gj.Laplace()


def test_matched_pairs_give_the_conditional_estimate():
    pairs = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [42, 8, 18, 32], axis=0)
    frame = {"y": pairs.ravel(), "treated": np.tile([1, 0], 100), "pair": np.repeat(np.arange(100), 2)}
    for method, tolerance in [(gj.Auto(), 0.02 * 0.424918), (gj.Quadrature(63), 1e-5)]:
        fit = gj.glmm("y ~ treated + (1 | pair)", frame, "binomial", method=method)
        assert fit.coef["treated"] == pytest.approx(0.810930, abs=tolerance)
        assert fit.coef_se["treated"] == pytest.approx(0.424918, abs=tolerance)


def test_identical_groups_give_a_variance_of_zero():
    frame = {"y": np.tile(np.arange(10) == 0, 10), "g": np.repeat(np.arange(10), 10)}
    fit = gj.glmm("y ~ 1 + (1 | g)", frame, "binomial")
    assert fit.converged and fit.singular and fit.variance_components["sd"].tolist() == [0]
    assert fit.coef["Intercept"] == pytest.approx(np.log(1 / 9), abs=1e-5)
    assert fit.coef_se["Intercept"] == pytest.approx(1 / 3, rel=1e-4)
    assert fit.log_likelihood == pytest.approx(10 * np.log(0.1) + 90 * np.log(0.9), abs=1e-8)
    assert fit.boundary == ["sd.Intercept | g"] and "estimated at zero" in fit.summary()


@pytest.mark.parametrize("change", [lambda x: 1e6 * x, lambda x: 1e-6 * x, lambda x: x + 2000, lambda x: x + 1e8])
def test_units_and_origin_of_a_predictor_do_not_matter(change):
    frame = clustered()
    one, other = (gj.glmm("count ~ x + z + (x | g)", f, "poisson") for f in (frame, frame.assign(x=change(frame.x))))
    assert other.log_likelihood == pytest.approx(one.log_likelihood, abs=1e-6)
    assert other.converged and not other.singular and not other.notes
    scale = change(1.0) - change(0.0)
    assert other.coef_se["x"] * scale == pytest.approx(one.coef_se["x"], rel=1e-4)
    assert other.params["sd"]["x | g"] * scale == pytest.approx(one.params["sd"]["x | g"], rel=1e-4)


@pytest.mark.parametrize("scale, shift", [(1e8, 0), (1e-8, 0), (1, 1e7)])
def test_units_and_origin_of_a_gaussian_response_do_not_matter(scale, shift):
    frame = clustered()
    one, other = (gj.glmm("y ~ x + z + (x | g)", f) for f in (frame, frame.assign(y=scale * frame.y + shift)))
    assert other.converged and not other.singular
    assert other.log_likelihood + len(frame) * np.log(scale) == pytest.approx(one.log_likelihood, abs=1e-6)
    np.testing.assert_allclose(other.coef_se / scale, one.coef_se, rtol=1e-4)


def in_two_orders(method):
    frame = clustered()
    shuffled = frame.sample(frac=1, random_state=0).assign(g=lambda f: "g" + (f.g * 7 % 30).astype(str))
    one = gj.glmm("count ~ x + z + (0 + x + z | g)", frame, "poisson", method=method)
    return one, gj.glmm("count ~ (0 + z + x | g) + z + x", shuffled, "poisson", method=method)


def test_order_of_rows_terms_and_labels_does_not_matter():
    assert_same_fit(*in_two_orders(gj.Auto()))


@pytest.mark.slow
def test_under_sampling_the_order_matters_only_within_the_stated_error():
    one, other = in_two_orders(gj.Importance(1024))
    assert one.converged and other.converged and (one.singular, one.notes) == (other.singular, other.notes)
    error = np.hypot(one.integration_error, other.integration_error)
    assert abs(one.log_likelihood - other.log_likelihood) < 4 * error < 0.05


@pytest.mark.parametrize(
    "family, response, end, limit", [("binomial", "binary", 1, np.inf), ("poisson", "count", 0, -np.inf)]
)
def test_separation_is_named_and_the_rest_is_right(family, response, end, limit):
    frame = clustered()
    frame.loc[frame.f == "c", response] = end
    formula = f"{response} ~ x + f + (1 | g)"
    with pytest.warns(gj.FitWarning, match=r"no finite estimate of f\[T.c\]\."):
        fit = gj.glmm(formula, frame, family, method=LAPLACE)
    assert fit.coef["f[T.c]"] == limit and np.isnan(fit.coef_se["f[T.c]"]) and fit.boundary == ["coef.f[T.c]"]
    assert_same_fit(gj.glmm(formula, frame[frame.f != "c"], family, method=LAPLACE), fit)


def test_separation_of_the_reference_level_moves_every_contrast():
    frame = clustered()
    frame.loc[frame.f == "a", "count"] = 0
    with pytest.warns(gj.FitWarning, match=r"of Intercept, f\[T.b\], f\[T.c\]\."):
        fit = gj.glmm("count ~ x + f + (1 | g)", frame, "poisson", method=LAPLACE)
    rest = gj.glmm("count ~ x + f + (1 | g)", frame[frame.f != "a"], "poisson", method=LAPLACE)
    assert fit.coef.drop("x").tolist() == [-np.inf, np.inf, np.inf]
    assert (fit.coef["x"], fit.coef_se["x"]) == pytest.approx((rest.coef["x"], rest.coef_se["x"]), rel=1e-4)


@pytest.mark.slow
def test_ordinal_separation_between_middle_levels():
    wine = example("wine").assign(rating=lambda f: np.where(f.temp == "warm", 3, 1) + f.rating % 2)
    with pytest.warns(gj.FitWarning, match=r"no finite estimate of temp\[T.warm\], 2\|3, 3\|4\."):
        fit = gj.glmm("rating ~ temp + contact + (1 | judge)", wine, "ordinal", method=LAPLACE)
    binary = gj.glmm("rating %% 2 == 0 ~ temp + contact + (1 | judge)", wine, "binomial", method=LAPLACE)
    assert fit.log_likelihood == pytest.approx(binary.log_likelihood, abs=1e-5)
    assert fit.coef_se["contact[T.yes]"] == pytest.approx(binary.coef_se["contact[T.yes]"], rel=1e-3)


def test_groups_that_never_vary_get_a_warning():
    with pytest.warns(gj.FitWarning) as caught:
        gj.glmm("y ~ x + (1 | g)", clustered().assign(y=lambda f: f.g % 2), "binomial", method=LAPLACE)
    assert "nothing in the data bounds the variance" in str(caught[0].message)


@pytest.mark.parametrize("shape", [0.5, 3, 30])
def test_gamma_recovers_the_sd_in_any_units(shape):
    rng, frame = np.random.default_rng(1), clustered(groups=300)
    effects = rng.normal(size=300)
    frame["y"] = rng.gamma(shape, np.exp(0.5 * frame.x + 0.6 * (effects / effects.std())[frame.g]) / shape)
    one, other = (gj.glmm("y ~ x + (1 | g)", f, "gamma") for f in (frame, frame.assign(y=1000 * frame.y)))
    assert one.params["sd"]["Intercept | g"] == pytest.approx(0.6, abs=0.06)
    assert one.family_params["shape"] == pytest.approx(shape, rel=0.1)
    np.testing.assert_allclose(other.coef - one.coef, [np.log(1000), 0], atol=1e-6)
    np.testing.assert_allclose(other.variance_components["sd"], one.variance_components["sd"], rtol=1e-6)
    assert other.log_likelihood + 3000 * np.log(1000) == pytest.approx(one.log_likelihood, abs=1e-6)


def test_underdispersed_counts_reach_the_poisson_limit():
    frame = clustered()
    frame["count"] = np.random.default_rng(0).binomial(12, 1 / (1 + np.exp(-frame.eta)))
    fit, poisson = (gj.glmm("count ~ x + z + (1 | g)", frame, f, method=LAPLACE) for f in ("nbinom2", "poisson"))
    assert_same_fit(fit, poisson)
    assert fit.family_params["theta"] == np.inf and "Poisson limit" in fit.summary()


def test_a_second_response_does_not_see_the_first_but_reuses_its_code(caplog):
    gj.glmm("y ~ x + z + (x | g)", clustered(seed=1))
    frame = clustered(seed=2).assign(y=lambda f: 50 + 9 * f.y)
    with jax.log_compiles():
        fit = gj.glmm("y ~ x + z + (x | g)", frame)
    assert "Compiling" not in caplog.text
    sd, (r,) = np.array(list(fit.params["sd"].values())), fit.params["correlation"].values()
    total = 0
    for _, rows in frame.groupby("g"):
        x = np.column_stack([np.ones(10), rows.x, rows.z])
        v = (x[:, :2] * sd) @ [[1, r], [r, 1]] @ (x[:, :2] * sd).T + fit.family_params["sigma"] ** 2 * np.eye(10)
        total += stats.multivariate_normal.logpdf(rows.y, x @ fit.coef.to_numpy(), v)
    assert fit.converged and fit.log_likelihood == pytest.approx(total, abs=1e-8)


def test_a_perfect_correlation_is_singular():
    frame = clustered().assign(x=np.tile(np.linspace(-1, 1, 10), 30), z=np.tile(np.linspace(-1, 1, 10) ** 2, 30))
    rng = np.random.default_rng(0)
    line = np.column_stack([np.ones(10), frame.x[:10]])
    noise = rng.normal(size=(30, 10)) @ (np.eye(10) - line @ np.linalg.pinv(line))  # none along either effect
    frame["y"] = rng.normal(size=30)[frame.g] * (2 + frame.x) + noise.ravel()
    fit = gj.glmm("y ~ x + z + (x | g)", frame)
    assert fit.singular and fit.boundary == ["correlation.Intercept, x | g"]
    assert fit.params["correlation"]["Intercept, x | g"] == pytest.approx(1, abs=1e-12)
    flat = gj.glmm("y ~ x + z + (x | g)", frame.assign(y=noise.ravel()))
    assert flat.singular and flat.variance_components["sd"].tolist() == [0, 0] and not flat.unidentified


def test_a_variance_that_the_residual_hides_is_unidentified():
    frame = pd.DataFrame({"y": clustered().y, "row": np.arange(300)})
    with pytest.warns(gj.FitWarning, match=r"Not identified.*the SD of Intercept \| row, sigma"):
        fit = gj.glmm("y ~ 1 + (1 | row)", frame)
    assert fit.coef_se["Intercept"] == pytest.approx(frame.y.std(ddof=0) / np.sqrt(300), rel=1e-4)


@pytest.mark.parametrize("seed, structure, glmmtmb", [(7, "ar1", -148.021349), (11, "cs", -150.448795)])
@pytest.mark.slow
def test_a_singular_local_maximum_is_left_behind(seed, structure, glmmtmb):
    rng, g, f = np.random.default_rng(seed), np.repeat(np.arange(12), 8), np.arange(96) % 4
    x, sd, u = rng.normal(size=(2, 96))[0], rng.choice([0, 0.2, 0.6], 3), rng.normal(size=(12, 2))
    eta = 0.3 * x + sd[0] * u[g, 0] + sd[1] * u[g, 1] * x + sd[2] * rng.normal(size=(12, 4))[g, f]
    fit = gj.glmm(f"y ~ x + {structure}(0 + factor(f) | g)", {"y": rng.normal(eta), "x": x, "f": f, "g": g})
    assert fit.log_likelihood == pytest.approx(glmmtmb, abs=1e-3)
