"""Fits of public data against lme4, glmmTMB and ordinal; each case in reference.json names its source."""

import json
from pathlib import Path

import numpy as np
import pytest

import glmm_jax as gj
from tests.formula.frames import example

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_matches_r(case):
    method = gj.Quadrature(case["nodes"]) if case["nodes"] else gj.Laplace()
    fit = gj.glmm(case["formula"], example(case["data"]), method=method, **case["options"])
    assert fit.converged and fit.singular == case["singular"]
    assert fit.log_likelihood == pytest.approx(case["log_likelihood"], abs=2e-3)
    for part in ("coef", "zero_inflation_coef"):
        assert getattr(fit, part).to_dict() == pytest.approx(case[part], rel=1e-3, abs=1e-3)
        assert getattr(fit, f"{part}_se").to_dict() == pytest.approx(case[f"{part}_se"], rel=0.01)
    sd = fit.variance_components["sd"]
    np.testing.assert_allclose(np.sort(sd) if len(fit.design.groups) > 1 else sd, case["sd"], rtol=2e-3, atol=1e-5)
    np.testing.assert_allclose(fit.family_params, case["family_params"], rtol=2e-3)
    if case["family_params_se"]:
        np.testing.assert_allclose(fit.family_params_se, case["family_params_se"], rtol=0.01)
    if case["correlation"] is not None:
        assert list(fit.params["correlation"].values()) == pytest.approx([case["correlation"]], abs=1e-3)
    assert bool(fit.notes) == case["singular"]
    assert f"{fit.log_likelihood:.4f}" in fit.summary()


def test_default_method_removes_the_bias_of_laplace():
    fit = gj.glmm("outcome ~ treatment * time + (1 | patientID)", example("toenail"), "binomial")
    assert fit.log_likelihood == pytest.approx(-625.3975, abs=0.02)  # Laplace gives -627.8
    assert fit.integration_error < 0.02
    assert "quadrature" in fit.summary() and "success is 'severe'" in fit.summary()
