"""Batched fits of a formula equal separate ones."""

import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import glmm_jax as gj
from glmm_jax.fitting import batches, stack
from glmm_jax.fitting.batch_kernel import evaluate_batch
from glmm_jax.formula import refits
from glmm_jax.inference.many_tests import false_discovery_rates
from tests.formula.test_awkward import awkward_fit
from tests.many.shared import COUNTS, RIGHT, assert_same_fit, compilations, frame, genes, predictors, separate_fits


def alone(y, right=RIGHT, **options):
    with warnings.catch_warnings(action="ignore", category=gj.FitWarning):
        return gj.glmm("y" + right, frame().assign(y=y), **(options or COUNTS))


def many(responses, data=None):
    return gj.glmm_many(RIGHT, frame() if data is None else data, responses, **COUNTS)


def assert_same_test(row, expected):
    columns = ["statistic", "df", "df_denominator"]
    np.testing.assert_allclose(row[columns], expected[columns].iloc[0], rtol=1e-3)
    assert np.log(row.p_value) == pytest.approx(np.log(expected.p_value.iloc[0]), rel=2e-3)


@pytest.fixture(scope="module")
def plain():
    return many(genes(6))


def test_regular_fits_and_boundaries_equal_separate_fits_and_are_settled_in_the_batch():
    responses = np.hstack([genes(4), genes(6, sd=0, seed=2), genes(6, size=1e9, seed=3), genes(4, 0, 1e9, seed=4)])
    with separate_fits() as runs:
        fits = many(responses)
    assert len(runs) <= 2
    assert fits.singular.sum() >= 3
    assert np.isinf(fits.family_params.theta).sum() >= 3
    for k, y in enumerate(responses.T):
        assert_same_fit(fits, k, fit := alone(y))
        assert fits.status[k] == ("boundary" if fit.boundary else "ok")
        assert fits.notes[k] == "\n".join(fit.notes)
    pd.testing.assert_series_equal(fits.coef_se.iloc[-1], fit.coef_se, check_names=False, rtol=1e-3)
    assert list(fits.variance_components) == ["sd.Intercept | g"]


def test_sparse_counts_with_a_nearly_flat_dispersion_are_settled_in_the_batch():
    responses = np.random.default_rng(3).binomial(genes(60), 0.04)
    fits = many(responses)
    vague = responses[:, (fits.family_params_se.theta / fits.family_params.theta).between(5, 30)]
    with separate_fits() as runs:
        fits = many(vague)
    assert len(fits) >= 2
    assert runs == []
    for k, y in enumerate(vague.T):
        assert_same_fit(fits, k, fit := alone(y))
        assert fits.notes[k] == "\n".join(fit.notes)


def test_separated_responses_are_settled_in_the_batch_with_no_new_code(plain):
    responses = genes(2) * (frame().f.to_numpy()[:, None] != ["a", "c"])
    with separate_fits() as runs, compilations() as compiled, pytest.warns(gj.FitWarning, match="2 separated"):
        fits = many(responses)
    assert runs == compiled == []
    assert fits.coef["f[T.c]"].tolist() == [np.inf, -np.inf]
    assert fits.test("f").p_value.isna().all()
    for k, y in enumerate(responses.T):
        assert_same_fit(fits, k, alone(y))


@pytest.mark.slow
@pytest.mark.parametrize("right", [RIGHT, "~ x + (1 | g / f)", "~ x + (1 | g) + (1 | f)"])
def test_an_accelerator_takes_responses_side_by_side(monkeypatch, right):
    expected, calls = [alone(y, right) for y in genes(3).T], []
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(batches, "_MAX_SIDE_BY_SIDE", 4)
    monkeypatch.setattr(stack, "evaluate_batch", lambda *given: calls.append(given[4].count) or evaluate_batch(*given))
    fits = gj.glmm_many(right, frame(), genes(3), **COUNTS)
    assert {3, 4} <= set(calls)
    for k, fit in enumerate(expected):
        assert_same_fit(fits, k, fit)


def test_hopeless_responses_are_flagged_and_change_nothing(plain):
    zeros, halves = np.zeros((160, 1)), np.full((160, 1), 0.5)
    responses = np.hstack([zeros, genes(6)[:, :3], halves, np.nan * zeros, np.inf + zeros, genes(6)[:, 3:], zeros])
    with separate_fits() as runs, pytest.warns(gj.FitWarning, match="5 of 11 responses need attention"):
        fits = many(responses)
    good = fits.status == "ok"
    assert runs == []
    assert fits.status[~good].tolist() == ["constant", "invalid", "invalid", "invalid", "constant"]
    assert "row 'r" in fits.notes[4]
    assert fits.converged.equals(good)
    assert fits.params[~good].isna().all(axis=None)
    np.testing.assert_allclose(fits.params[good], plain.params, rtol=1e-10)
    np.testing.assert_allclose(fits.test("x").fdr[good], plain.test("x").fdr, rtol=1e-6)


def test_results_keep_their_order_across_chunks(plain):
    fits = many(np.tile(genes(6), 90))
    np.testing.assert_allclose(fits.params, np.tile(plain.params, (90, 1)), rtol=1e-10)


@pytest.mark.slow
def test_thousands_of_responses_on_tiles_of_their_own(plain):
    fits = many(np.tile(genes(6), 200))
    np.testing.assert_allclose(fits.params, np.tile(plain.params, (200, 1)), rtol=1e-8)
    np.testing.assert_allclose(fits.standard_errors, np.tile(plain.standard_errors, (200, 1)), rtol=1e-6)


def test_only_hopeless_responses():
    with pytest.warns(gj.FitWarning, match="2 constant"):
        fits = many(np.zeros((160, 2)))
    assert fits.coef.shape == (2, 4)
    with pytest.raises(ValueError, match="No response has a fit"):
        fits.test("x")


def test_auto_gives_each_response_its_own_rule():
    chance = 1 / (1 + np.exp(-np.hstack([predictors(3, sd, 5) for sd in (0.6, 1.5, 3)])))
    responses = np.random.default_rng(0).random(chance.shape) < chance
    with separate_fits() as runs:
        fits = gj.glmm_many("~ x + (1 | g)", frame(), responses, "binomial")
    assert runs == []
    assert fits.method.nunique() >= 3
    for k, y in enumerate(responses.T):
        rule = gj.Quadrature(getattr(fits.method[k], "nodes", 1))
        fit, exact = (alone(y, "~ x + (1 | g)", family="binomial", method=m) for m in (rule, gj.Quadrature(127)))
        assert_same_fit(fits, k, fit)
        assert (np.abs(fits.coef.iloc[k] - exact.coef) < 0.02 * exact.coef_se).all()
        assert abs(fits.log_likelihood[k] - exact.log_likelihood) < 2 * fits.integration_error[k] < 0.02


def test_reml_with_random_slopes_on_responses_of_any_scale():
    noise = np.random.default_rng(1).normal(size=(160, 6))
    responses = (predictors(6, 1, 6) * (1 + frame().x.to_numpy()[:, None] / 3) + noise + 50) * np.logspace(-5, 5, 6)
    with separate_fits() as runs:
        fits = gj.glmm_many("~ x + (x | g)", frame(), responses, reml=True)
    assert runs == []
    tests = [(contrast, fits.test(contrast)) for contrast in ("x", ["x", "Intercept"])]
    for k, y in enumerate(responses.T):
        assert_same_fit(fits, k, fit := alone(y, "~ x + (x | g)", reml=True))
        for contrast, found in tests:
            assert_same_test(found.iloc[k], fit.test(contrast))


def test_missing_values_drop_rows_as_in_a_separate_fit():
    responses, data = genes(3).astype(float), frame().assign(x=frame().x.mask(np.arange(160) == 5))
    responses[7, 1], responses[frame().f == "a", 2] = np.nan, np.nan
    with pytest.warns(gj.FitWarning, match="no estimate of f"):
        fits = many(responses, data)
    assert fits.status.tolist() == ["ok", "ok", "failed"]
    assert "Dropped 1 row" in fits.design_notes[0]
    for k in (0, 1):
        assert_same_fit(fits, k, gj.glmm("y" + RIGHT, data.assign(y=responses[:, k]), **COUNTS))


def test_a_limit_on_steps_is_kept():
    with pytest.warns(gj.FitWarning, match="2 not_converged"):
        fits = gj.glmm_many(RIGHT, frame(), genes(2), max_steps=1, **COUNTS)
    assert fits.test("x").p_value.isna().all()


NAMES = list("uvwxyz")
HOLDERS = {
    "csr": sparse.csr_matrix,
    "coo": lambda y: sparse.coo_array(y.astype(np.float32)),
    "narrow": lambda y: np.asfortranarray(y, np.uint8),
    "lists": lambda y: y.tolist(),
    "objects": lambda y: y.astype(object),
    "pandas": lambda y: pd.DataFrame(y, frame().index, NAMES).astype({"u": "Int32", "v": object, "w": "Sparse[int]"}),
    "polars": lambda y: pl.DataFrame(y, NAMES),
    "dict": lambda y: dict(zip(NAMES, y.T, strict=True)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_responses_as_users_hold_them(plain, holder):
    fits = many(HOLDERS[holder](genes(6)))
    np.testing.assert_array_equal(fits.params, plain.params)
    assert list(fits.coef.index) == (NAMES if holder in ("pandas", "polars", "dict") else list(range(6)))


def test_memory_mapped_responses_and_a_polars_frame(plain, tmp_path):
    np.save(tmp_path / "y.npy", genes(6))
    data = pl.DataFrame({name: column.tolist() for name, column in frame().items()})
    np.testing.assert_array_equal(many(np.load(tmp_path / "y.npy", mmap_mode="r"), data).params, plain.params)


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        (genes(2).T, "Transpose it"),
        (genes(2)[:, 0], "a column for each response"),
        (genes(2)[:, :0], "a column for each response"),
        (pd.DataFrame(genes(2)), "different index"),
        (pd.DataFrame({"y": 1, "name": "a"}, frame().index), "column 'name' has dtype"),
        (genes(2) + 0.5, "No response suits the model. The response '0' must be whole"),
    ],
)
def test_bad_responses_are_named(responses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        many(responses)


def test_a_formula_with_a_response_is_refused():
    with pytest.raises(gj.FormulaError, match="nothing before its '~'"):
        gj.glmm_many("x ~ f", frame(), genes(2))


@pytest.mark.parametrize(
    ("contrast", "single"),
    [
        ("x", "x"),
        ("f", ["f[T.b]", "f[T.c]"]),
        ({"f[T.b]": 1, "f[T.c]": -1}, None),
        ([[0, 1, 0, 0], [0, 0, 1, 1]], None),
    ],
)
def test_tests_equal_those_of_a_separate_fit(plain, contrast, single):
    tests, expected = plain.test(contrast, 0.1), alone(genes(6)[:, 2]).test(single or contrast, 0.1)
    assert_same_test(tests.iloc[2], expected)
    np.testing.assert_allclose(tests.fdr, stats.false_discovery_control(tests.p_value))


def test_likelihood_ratio_tests_reach_infinite_coefficients():
    responses = np.random.default_rng(0).random((160, 3)) < 1 / (1 + np.exp(-predictors(3, 1, 5)))
    responses[:, 1], responses[:, 2] = frame().x > 0, False
    options = {"family": "binomial", "method": gj.Quadrature(7)}
    with pytest.warns(gj.FitWarning):
        small, large = (gj.glmm_many(f"~ {x} + (1 | g)", frame(), responses, **options) for x in ("1", "x"))
    tests = large.test(small)
    expected = gj.compare(*(alone(responses[:, 0], f"~ {x} + (1 | g)", **options) for x in ("1", "x")))
    assert tests.p_value[0] == pytest.approx(expected.p_value.iloc[1], rel=1e-5)
    assert tests.statistic[1] == pytest.approx(-2 * small.log_likelihood[1])
    assert tests.iloc[2].isna().all()
    with pytest.raises(ValueError, match="special case"):
        small.test(large)
    with pytest.raises(ValueError, match="differ in family, method"):
        many(genes(3)).test(small)


def test_an_unknown_name_in_a_test_is_refused(plain):
    with pytest.raises(ValueError, match="no parameter 'z'"):
        plain.test("z")


@given(st.lists(st.floats(0, 1) | st.just(np.nan), min_size=1).map(np.array))
def test_false_discovery_rates_are_scipys_over_the_tests_made(p_values):
    rates, made = false_discovery_rates(p_values), ~np.isnan(p_values)
    assert np.isnan(rates[~made]).all()
    np.testing.assert_allclose(rates[made], stats.false_discovery_control(p_values[made]), atol=1e-300)


def test_several_factors_share_one_compiled_program():
    data, right = frame().assign(h=np.arange(160) % 7), "~ x + (1 | g) + (1 | h)"
    noise = np.random.default_rng(0).normal(size=(167, 3))
    responses = predictors(3, 1, 9) + noise[data.h] + noise[7:]
    first = gj.glmm("y" + right, data.assign(y=responses[:, 0]))
    with compilations() as compiled, separate_fits() as runs:
        fits = gj.glmm_many(right, data, responses)
        replicates = first.bootstrap(2, seed=0).replicates
    assert "jit(evaluate_batch)" not in compiled
    assert runs == []
    assert_same_fit(fits, 0, first)
    assert_same_test(fits.test("x").iloc[0], first.test("x"))
    assert_same_fit(fits, 2, gj.glmm("y" + right, data.assign(y=responses[:, 2])))
    refit = gj.glmm("y" + right, data.assign(y=first.simulate(2, seed=0)[1]))
    np.testing.assert_allclose(replicates.loc[1], refit.entries.values, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "options"),
    [
        ("~ x + (x + I(x^2) | g)", {"dispersion": "~ x"}),
        ("~ x + offset(x) + (x || g)", {}),
        ("~ x + f", {"family": "negative_binomial", "zero_inflation": "~ 1"}),
    ],
)
def test_regular_records_equal_those_of_full_fits(right, options, monkeypatch):
    rng, x = np.random.default_rng(0), frame().x.to_numpy()[:, None]
    responses = 1e3 * (sum(predictors(8, 1, k) * x**k for k in range(3)) + rng.normal(size=(160, 8)))
    if "family" in options:
        responses = genes(8) * (rng.random((160, 8)) < 0.7)
    counts, regular_records = [], refits.regular_records

    def counted(*arguments):
        counts.append(len(found := regular_records(*arguments)))
        return found

    monkeypatch.setattr(refits, "regular_records", counted)
    quick = gj.glmm_many(right, frame(), responses, **options)
    monkeypatch.setattr(refits, "regular_records", lambda *_: {})
    full = gj.glmm_many(right, frame(), responses, **options)
    assert sum(counts) >= 5
    for name in "params", "standard_errors":
        pd.testing.assert_frame_equal(getattr(quick, name), getattr(full, name), rtol=1e-7)
    for name in "log_likelihood", "integration_error", "status", "notes", "singular", "method":
        pd.testing.assert_series_equal(getattr(quick, name), getattr(full, name), check_exact=True)
    contrast = dict.fromkeys(full.parameter_names, 1.0)
    pd.testing.assert_frame_equal(quick.test(contrast), full.test(contrast), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("number", [177, 913])
def test_local_maxima_are_left_as_in_a_separate_fit(number):
    fit = awkward_fit(number)
    data = pd.DataFrame(fit.design.table.columns)
    right = "~" + fit.formula.partition("~")[2]
    fits = gj.glmm_many(right, data, fit.outcome.y[:, None], fit.family, method=fit.estimate.settings.method)
    assert_same_fit(fits, 0, fit)
