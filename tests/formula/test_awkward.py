"""Small data sets with local maxima, poles and edges. Warnings are errors, so a test without one asserts there is none.

The peer's values are from glmm 0.6.2, by `benchmarks.awkward.fit_by_glmm`.
"""

import numpy as np
import pytest
from scipy.special import expit

import glmm_jax as gj
from benchmarks.awkward import simulate
from glmm_jax.fitting import scouting
from tests.formula.frames import clustered

LAPLACE = gj.Laplace()
ZERO_INFLATED = {"family": "negative_binomial", "zero_inflation": "~ 1 + (1 | g)"}


def awkward_fit(number, method=LAPLACE):
    case = simulate(0, number)
    return gj.glmm(case.formula, case.frame, case.family, method=method)


@pytest.mark.parametrize(
    "number, kind, glmm",
    [
        (10, "correlation near 1", -136.615314),
        (92, "rare events", -13.189373),
        (165, "huge variance", -182.987723),
        (219, "variance near 0", -192.411528),
        (237, "large", -962.385963),
        pytest.param(19, "unbalanced", -107.558861, marks=pytest.mark.slow),
        pytest.param(140, "few groups", -38.863868, marks=pytest.mark.slow),
    ],
)
def test_each_awkward_kind_reaches_the_peers_maximum(number, kind, glmm):
    fit = awkward_fit(number)
    assert simulate(0, number).kind == kind
    assert fit.converged and fit.log_likelihood == pytest.approx(glmm, abs=1e-4)


def test_a_singular_maximum_beats_a_regular_local_one():
    fit = awkward_fit(913)  # glmm stays at the regular one
    assert fit.converged and fit.singular and fit.log_likelihood > -149.894664 + 0.04


@pytest.mark.slow
def test_the_better_of_two_perfect_correlations_is_found():
    fit = awkward_fit(177)
    assert fit.converged and fit.log_likelihood == pytest.approx(-45.076595, abs=1e-4)


@pytest.mark.slow
def test_a_large_variance_is_found_beyond_a_local_maximum_at_zero():
    fit = awkward_fit(792)
    assert fit.converged and fit.log_likelihood > -22.359173 and fit.variance_components["sd"].max() > 2


def test_a_well_determined_covariance_gets_no_other_starts(monkeypatch):
    monkeypatch.setattr(scouting, "ascend", lambda *_: pytest.fail("another start was tried"))
    assert gj.glmm("count ~ x + z + (x | g)", clustered(), "poisson").converged


def inflated_counts(seed):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(30), 10)
    x, u, size = rng.normal(size=300), rng.normal(size=(2, 30)), rng.choice([0.5, 2, 10])
    mean = np.exp(rng.uniform(-0.5, 2) + 0.5 * x + rng.choice([0, 0.4, 0.8]) * u[0, g])
    y, chance = rng.poisson(rng.gamma(size, mean / size)), rng.uniform(size=300)
    return {"y": y * (chance > expit(rng.uniform(-3, 0) + rng.choice([0, 0.5, 1.5]) * u[1, g])), "x": x, "g": g}


@pytest.mark.slow
@pytest.mark.parametrize("seed, glmmtmb", [(0, -230.9233), (6, -587.2346)])
def test_laplace_finds_the_regular_maximum_beside_a_pole(seed, glmmtmb):
    """glmmTMB(y ~ x + (1 | g), d, nbinom2, ~ 1 + (1 | g))"""
    fit = gj.glmm("y ~ x + (1 | g)", inflated_counts(seed), method=LAPLACE, **ZERO_INFLATED)
    assert fit.converged and fit.log_likelihood == pytest.approx(glmmtmb, abs=1e-3)


@pytest.mark.slow
def test_where_laplace_has_only_a_pole_it_says_so_soon_and_auto_converges():
    frame = inflated_counts(14)
    with pytest.warns(gj.FitWarning) as caught:
        rough = gj.glmm("y ~ x + (1 | g)", frame, method=LAPLACE, **ZERO_INFLATED)
    assert not rough.converged and rough.estimate.evaluations < 500 and "without bound" in str(caught[-1].message)
    fit = gj.glmm("y ~ x + (1 | g)", frame, **ZERO_INFLATED)
    fine = gj.glmm("y ~ x + (1 | g)", frame, method=gj.Quadrature(41), resume=fit, **ZERO_INFLATED)
    assert fit.converged and fit.log_likelihood == pytest.approx(fine.log_likelihood, abs=0.02)


def test_a_log_link_binomial_starts_inside_its_domain():
    # The groups are so alike that the variance is zero, and the estimates are the logs of the shares.
    frame = {"y": np.tile([1, 1, 1, 1, 0, 1, 1, 0, 0, 0], 30), "x": np.tile(np.arange(10) < 5, 30)}
    frame["g"] = np.repeat(np.arange(30), 10)
    frame["y"][:5] = 1  # at the usual start this group's mode is on the edge, and at the maximum it is not
    fit = gj.glmm("y ~ x + (1 | g)", frame, "binomial", "log", method=LAPLACE)
    assert fit.converged and fit.coef.tolist() == pytest.approx([np.log(0.4), np.log(121 / 60)], abs=1e-4)

    frame["y"][:100], frame["y"][200:] = 1, 0
    with pytest.warns(gj.FitWarning) as caught:
        fit = gj.glmm("y ~ x + (1 | g)", frame, "binomial", "log", method=LAPLACE)
    assert not fit.converged and "end of the family's range" in str(caught[-1].message)
