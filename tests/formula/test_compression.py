"""Compressed rows must give the fit that all the rows give."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import glmm_jax as gj
from glmm_jax.formula import compression, generalised
from glmm_jax.inference.likelihood import reopened


def frame(between=1.0, groups=300):
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(groups), rng.choice([1, 2, 9, 30, 150], groups)))
    x, u = rng.normal(size=(2, len(g))), between * rng.normal(size=(3, groups))
    x[0, g % 7 == 0] = 1.5  # these groups' slopes are one with their intercepts
    level, w = rng.normal(size=groups)[g], rng.uniform(0.5, 2, len(g))
    y = 3 + x[0] - x[1] + level + u[0, g] + 0.4 * u[1, g] * x[0] + rng.normal(size=len(g)) / np.sqrt(w)
    counts = {"n": rng.integers(1, 4, len(g)), "copies": rng.uniform(0.5, 3, groups)[g]}
    return pd.DataFrame({"y": y, "x": x[0], "v": x[1], "level": level, "g": g, "w": w, **counts})


def both(monkeypatch, *arguments, **options):
    fit = gj.glmm(*arguments, **options)
    monkeypatch.setattr(compression, "_MAX_COLUMNS", -1)
    monkeypatch.setattr(generalised, "_MIN_SHARE", np.inf)
    return fit, gj.glmm(*arguments, **options)


def assert_same(fit, whole):
    assert fit.converged and whole.converged and whole.for_totals.data is whole.data
    assert_allclose(fit.log_likelihood, whole.log_likelihood, rtol=0, atol=1e-6)
    assert_allclose(fit.entries.values / fit.entries.errors, whole.entries.values / fit.entries.errors, atol=1e-3)
    assert_allclose(fit.entries.errors, whole.entries.errors, rtol=2e-4)
    assert_allclose(fit.random_effects["g"], whole.random_effects["g"], rtol=1e-3, atol=1e-4)


def test_a_loaded_fit_is_compressed_too(tmp_path):
    fit = gj.glmm("y ~ x + v + level + (1 + x | g)", frame(), reml=True)
    fit.save(tmp_path / "fit")
    loaded = gj.load(tmp_path / "fit")
    assert loaded.for_totals.data.n_rows < fit.n_obs / 5
    assert_allclose(loaded.coef_table(), fit.coef_table(), rtol=1e-6)
    assert_allclose(loaded.random_effects["g"], fit.random_effects["g"], rtol=1e-9)


def test_ragged_groups_with_dependent_columns(monkeypatch):
    fit, whole = both(monkeypatch, "y ~ x + v + level + (1 + x | g)", frame())
    assert fit.for_totals.data.n_rows < fit.n_obs / 5
    assert_same(fit, whole)
    assert_allclose(*(f.confint("profile", parameters="level") for f in (fit, whole)), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("exp(y) ~ x + offset(v) + (1 + x || g)", {"family": "lognormal", "precision": "w", "frequency": "n"}),
        ("y ~ 1 + (0 + x | g)", {"group_weights": "copies", "precision": "w"}),
        ("y ~ 0 + (1 | g)", {}),
        ("y ~ x * factor(n) + (1 | g)", {"reml": True}),
    ],
)
def test_weights_offsets_and_other_forms(monkeypatch, formula, options):
    fit, whole = both(monkeypatch, formula, frame(), **options)
    assert fit.for_totals.data.n_rows < fit.n_obs / 5
    assert_same(fit, whole)


def test_rows_stay_whole_where_cross_products_would_cancel():
    fit = gj.glmm("y ~ x + v + level + (1 + x | g)", frame(between=1e4))
    assert fit.converged and fit.for_totals.data is fit.data
    assert_allclose(fit.family_params["sigma"], np.sqrt(np.log(4) / 1.5), rtol=0.03)


def test_stand_ins_have_the_cross_products_and_a_normal_fourth_moment():
    factor = np.triu(np.random.default_rng(0).normal(size=(4, 4)))
    rows, shares = compression._stand_ins(factor)
    assert_allclose((rows.T * shares) @ rows, factor.T @ factor, atol=1e-14)
    residuals = rows @ np.linalg.inv(factor)[:, -1]
    assert_allclose([shares @ residuals**k for k in range(5)], [1, 0, 1, 0, 3], atol=1e-12)


def test_fixed_effects_cost_no_evaluations():
    fit = gj.glmm("y ~ x + v + level + (1 + x | g)", frame(groups=2500))
    assert fit.converged and fit.estimate.evaluations < len(fit.estimate.theta) + 4


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + level + (1 | g) + (1 | n)", {"precision": "w"}),
        pytest.param(
            "exp(y) ~ 0 + x + v + (1 + x | g)",
            {"family": "lognormal", "dispersion": "~ v", "group_weights": "copies", "frequency": "n", "reml": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_whole_rows_have_the_information_that_differences_give(monkeypatch, formula, options):
    fit = gj.glmm(formula, frame(groups=30), **options)
    monkeypatch.setattr(generalised, "_MIN_SHARE", np.inf)
    by_differences = gj.glmm(formula, frame(groups=30), **options)
    assert fit.estimate.evaluations < by_differences.estimate.evaluations
    assert_same(fit, by_differences)


def test_stand_ins_do_not_count_as_groups_and_rows_cannot_be_changed():
    fit = gj.glmm("y ~ x + v + level + (1 + x | g)", frame(groups=20))
    with reopened(*fit.for_totals) as (objective, _):
        assert (objective.n_groups, objective.n_subjects) == (20, 32)
    with pytest.raises(ValueError, match="read-only"):
        fit.data.rows["y"][:] = 0


def test_reml_refuses_weights_that_leave_no_observations():
    with pytest.raises(gj.DataError, match="weights add up to"):
        gj.glmm("y ~ x + (1 | g)", frame(groups=20).assign(share=1e-4), reml=True, group_weights="share")
