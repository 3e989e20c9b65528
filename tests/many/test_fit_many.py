"""Batched fits of a hand-written model equal separate ones."""

import warnings

import numpy as np
import pytest
from jax.scipy.stats import norm, t
from scipy import sparse

import glmm_jax as gj
from tests.many.shared import POISSON, POSITIVE, START, assert_same_fit, frame, genes, separate_fits


def shared():
    return gj.group(frame()[["x"]], frame().g)


def alone(model, start, y, **options):
    with warnings.catch_warnings(action="ignore", category=gj.FitWarning):
        return gj.fit(model, start, gj.group({"x": frame().x, "y": y}, frame().g), **options)


def test_fits_equal_separate_fits_and_only_a_boundary_is_fitted_alone():
    no_variance = np.exp(1 + 0.3 * frame().x).round().astype(int)
    responses = np.column_stack([genes(5, size=1e9), no_variance, np.zeros(160, int)])
    with separate_fits() as runs, pytest.warns(gj.FitWarning, match="1 constant"):
        fits = gj.fit_many(POISSON, START, shared(), sparse.csr_array(responses), constraints=POSITIVE)
    assert len(runs) == 1
    assert fits.status.tolist() == ["ok"] * 5 + ["boundary", "constant"]
    for k in range(6):
        assert_same_fit(fits, k, fit := alone(POISSON, START, responses[:, k], constraints=POSITIVE))
    assert fits.test("slope").statistic[5] == pytest.approx(fit.test("slope").statistic.iloc[0], rel=1e-3)


def test_second_modes_failures_priors_and_fixed_parameters_are_as_in_separate_fits():
    model = gj.Model(
        lambda params, b, row: t.logpdf(row["y"], 3, params["level"] + b, params["scale"]),
        lambda params, b: norm.logpdf(b, 0.0, params["sd"]),
        effects=0.0,
    )
    start, rng = {"level": 0.0, "scale": 1.0, "sd": 5.0}, np.random.default_rng(0)
    options = {
        "method": gj.Laplace(),
        "fixed": {"sd": True},
        "constraints": {"scale": gj.positive},
        "log_prior": lambda params: norm.logpdf(params["level"], 1, 0.5),
    }
    responses = rng.uniform(-1, 1, (160, 3)) + rng.normal(size=(20, 3))[frame().g]
    responses[frame().g == 3, 1], responses[0, 2] = [-4, 4] * 4, np.nan
    with separate_fits() as runs, pytest.warns(gj.FitWarning, match="more than one mode"):
        fits = gj.fit_many(model, start, shared(), responses, **options)
    assert len(runs) == 1
    assert fits.status.tolist() == ["ok", "inaccurate", "failed"]
    assert f"subject {frame().g.iloc[0]}" in fits.notes[2]
    for k in (0, 1):
        assert_same_fit(fits, k, alone(model, start, responses[:, k], **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": gj.group(np.zeros(160), frame().g)}, "must be a dict"),
        ({"data": frame()}, "data must come from"),
        ({"responses": genes(2)[1:]}, "160 rows"),
        ({"method": "laplace"}, "method must be"),
        ({"model": None}, "model must be"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"model": POISSON, "params": START, "data": shared(), "responses": genes(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        gj.fit_many(**arguments | changes)
