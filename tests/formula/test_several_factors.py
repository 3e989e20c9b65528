"""Formulas with nested and crossed factors."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import glmm_jax as gj
from tests.formula.frames import assert_same_fit, example


def crossed(seed=0, rows=240):
    rng = np.random.default_rng(seed)
    s, i, x = rng.integers(20, size=rows), rng.integers(9, size=rows), rng.normal(size=rows)
    u, v = rng.normal(size=(20, 2)), rng.normal(size=(9, 2))
    y = 1 + x + u[s, 0] + (0.3 * u[s, 0] + 0.5 * u[s, 1]) * x + 0.8 * v[i, 0] + 0.6 * v[i, 1] * x
    return pd.DataFrame({"s": s, "i": i, "x": x, "w": rng.uniform(0.5, 2, rows), "y": rng.normal(y)})


@pytest.mark.slow
def test_the_order_of_terms_rows_and_labels_does_not_matter():
    frame = crossed()
    one = gj.glmm("y ~ x + (1 + x | s) + (1 + x || i)", frame)
    shuffled = frame.sample(frac=1, random_state=0).assign(s=lambda f: "subject " + f.s.astype(str))
    other = gj.glmm("y ~ (1 + x || i) + (1 + x | s) + x", shuffled)
    assert_same_fit(one, other)
    relabelled = one.random_effects["s"].rename(lambda s: f"subject {s}").sort_index()
    pd.testing.assert_frame_equal(other.random_effects["s"], relabelled, atol=1e-4)
    pd.testing.assert_frame_equal(other.random_effects["i"], one.random_effects["i"], atol=1e-4)


@pytest.mark.slow
def test_crossed_reml_with_weights_matches_dense_algebra():
    frame = crossed(rows=120)
    fit = gj.glmm("y ~ x + (1 | s) + (0 + x | i)", frame, reml=True, precision="w")
    x, y, s, i = np.column_stack([np.ones(120), frame.x]), *frame[["y", "s", "i"]].to_numpy().T
    kernels = s[:, None] == s, (i[:, None] == i) * np.outer(frame.x, frame.x), np.diag(1 / frame.w)

    def restricted(sd):
        inverse = np.linalg.inv(sum(value**2 * kernel for value, kernel in zip(sd, kernels, strict=True)))
        information = x.T @ inverse @ x
        residuals = y - x @ np.linalg.solve(information, x.T @ inverse @ y)
        log_dets = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        return (log_dets + residuals @ inverse @ residuals + 118 * np.log(2 * np.pi)) / 2

    best = minimize(restricted, np.ones(3))
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    sd = fit.variance_components.set_index("group")["sd"]
    np.testing.assert_allclose([sd["s"], sd["i"], fit.family_params["sigma"]], best.x, rtol=1e-3)


@pytest.mark.slow
def test_lognormal_reml_is_that_of_the_logs_in_any_units():
    frame, formula = crossed(rows=120), "y ~ x + (1 | s) + (0 + x | i)"
    logs = gj.glmm(formula, frame, reml=True, precision="w")
    fit = gj.glmm(formula, frame.assign(y=np.exp(frame.y + 25)), "lognormal", reml=True, precision="w")
    np.testing.assert_allclose(fit.coef_se, logs.coef_se, rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(logs.log_likelihood - (frame.y + 25).sum(), abs=1e-6)


def test_crossed_factors_refuse_other_rules():
    with pytest.raises(ValueError, match="'i', 's' are not all nested"):
        gj.glmm("y ~ x + (1 | s) + (1 | i)", crossed(), method=gj.Quadrature(3))


def test_nesting_is_found_from_the_labels():
    pastes = example("pastes").assign(sample=lambda f: f.batch + f.cask)
    spelt = gj.glmm("strength ~ 1 + (1 | batch/cask)", pastes)
    found = gj.glmm("strength ~ 1 + (1 | sample) + (1 | batch)", pastes)
    assert_same_fit(spelt, found)
    assert not found.data.crossed and found.data.subject_labels.tolist() == sorted(set(pastes.batch))


@pytest.mark.slow
def test_a_group_weight_is_a_clone_of_the_whole_component():
    pastes = example("pastes")
    cloned = pd.concat([pastes, pastes[pastes.batch == "C"].assign(batch="Z")])
    weighted = pastes.assign(w=1 + (pastes.batch == "C"))
    formula = "strength ~ 1 + (1 | batch/cask)"
    assert_same_fit(gj.glmm(formula, weighted, group_weights="w", reml=True), gj.glmm(formula, cloned, reml=True))


def test_auto_removes_the_bias_of_laplace_in_small_nested_binary_groups():
    rng = np.random.default_rng(3)
    child = np.arange(900) // 3
    x = rng.normal(size=900)
    eta = x + 1.5 * rng.normal(size=100)[child // 3] + 2 * rng.normal(size=300)[child]
    frame = {"family": child // 3, "child": child % 3, "x": x, "y": rng.binomial(1, 1 / (1 + np.exp(-eta)))}
    auto, fine, laplace = (
        gj.glmm("y ~ x + (1 | family/child)", frame, "binomial", method=method)
        for method in (gj.Auto(), gj.Quadrature(41), gj.Quadrature(1))
    )
    assert auto.log_likelihood == pytest.approx(fine.log_likelihood, abs=0.01)
    assert (abs(auto.coef - fine.coef) < 0.02 * fine.coef_se).all()
    assert abs(laplace.log_likelihood - fine.log_likelihood) > 1
    assert "level by level" in auto.summary() and not auto.notes
