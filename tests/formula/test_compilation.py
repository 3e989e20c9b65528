"""Compiling is the largest cost of a fit, so recompiling is a regression."""

import gc
import weakref

import jax
import numpy as np
import pytest
from jax.scipy.stats import norm

import glmm_jax as gj
from glmm_jax.fitting import objective
from tests.formula.frames import clustered
from tests.many.shared import compilations


def ragged(seed, groups):
    frame = clustered(seed, groups)
    return frame.assign(g=np.repeat(np.arange(groups // 5), np.resize([90, 10], groups // 5)))


@pytest.mark.parametrize("simulate", [clustered, pytest.param(ragged, marks=pytest.mark.slow)])
def test_a_fit_compiles_two_programs_and_what_follows_it_none(simulate):
    def fit(frame, **options):
        return gj.glmm("binary ~ x + z + I(x * z) + (1 | g)", frame, "binomial", link="cloglog", **options)

    with compilations() as compiled:
        first = fit(simulate(0, 40))
        str(first.summary())
        assert sorted(compiled) == ["jit(evaluate_batch)", "jit(precompute)"]
        assert first.method != gj.Quadrature(9)
        for groups in (20, 700, 9000):
            assert fit(simulate(1, groups)).converged
        assert fit(simulate(2, 40), method=gj.Quadrature(9)).converged
        assert np.isfinite(first.confint("profile", parameters="x").to_numpy()).all()
        assert len(compiled) == 2


def test_linear_models_share_code_whatever_the_sizes_of_their_groups():
    def fit(frame):
        return gj.glmm("y ~ x + z + (1 | g)", frame).converged

    assert fit(clustered(0, 40))
    with compilations() as compiled:
        assert fit(clustered(1, 9000)) and fit(ragged(2, 40))
    assert compiled == []


@pytest.mark.slow
@pytest.mark.parametrize(("second", "sizes"), [("g // 4", (20, 3000)), ("index % 7", (20, 100))])
def test_nested_and_small_crossed_models_compile_nothing_for_other_sizes(second, sizes):
    def fit(groups):
        frame = clustered(groups, groups).eval(f"k = {second}")
        return gj.glmm("binary ~ x + (1 | g) + (1 | k)", frame, "binomial").converged

    assert fit(40)
    with compilations() as compiled:
        assert all(map(fit, sizes))
    assert compiled == []


def test_a_kept_trace_holds_no_numbers_of_its_data():
    frame = clustered(0, 40)
    first, second = (gj.glmm("y ~ x + z + (1 | g)", frame.assign(y=k * frame.y + k)) for k in (1, 50))
    np.testing.assert_allclose(second.coef, 50 * first.coef, rtol=1e-6)
    np.testing.assert_allclose(second.log_likelihood, first.log_likelihood - len(frame) * np.log(50), atol=1e-8)


def test_a_family_of_the_user_is_traced_anew():
    known = {"sd": 1.0}
    family = gj.families.define_family(
        "censored_gamma", lambda y, row: norm.logpdf(y, row.eta, known["sd"]), log_concave=True
    )
    errors = []
    for known["sd"] in (1.0, 3.0):
        errors.append(gj.glmm("y ~ 1", clustered(0, 40), family).coef_se.iloc[0])
    np.testing.assert_allclose(errors, np.array([1, 3]) / np.sqrt(len(clustered(0, 40))), rtol=1e-6)


def test_small_data_get_a_tile_of_their_own_once_padding_has_cost_a_compilation(monkeypatch):
    def fit():
        return gj.glmm("binary ~ x + (1 | g)", clustered(0, 12), "binomial", method=gj.Quadrature(15))

    padded = fit()
    monkeypatch.setattr(objective, "_COMPILING", 5 * 15 * 2000)
    with compilations() as compiled:
        snug = fit()
    assert compiled.count("jit(evaluate_batch)") == 1
    np.testing.assert_allclose(snug.log_likelihood, padded.log_likelihood, rtol=1e-12)
    np.testing.assert_allclose(snug.covariance, padded.covariance, rtol=1e-6)
    np.testing.assert_allclose(snug.random_effects["g"], padded.random_effects["g"], rtol=1e-7)


def test_a_kept_trace_holds_neither_data_nor_tracers():
    fit = gj.glmm("y ~ 0 + z + (1 | g)", clustered(0, 40), "gaussian")
    with jax.enable_x64(True), jax.checking_leaks():
        value = jax.jit(lambda params, fit=fit: gj.log_marginal(fit.model, params, fit.data, gj.Laplace()))
        np.testing.assert_allclose(value(fit.working_params), fit.log_likelihood, rtol=1e-12)
    data = [weakref.ref(fit.data), weakref.ref(fit.for_totals.data)]
    del fit, value
    gc.collect()
    assert [each() for each in data] == [None, None]
