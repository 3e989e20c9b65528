"""Covariance structures give the matrices that their names promise, boundaries included."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from glmm_jax.families import get_covariance

NAMES = ["us", "diag", "cs", "ar1"]


@pytest.mark.parametrize(("size", "counts"), [(1, [1, 1, 1, 1]), (2, [3, 2, 3, 2]), (4, [10, 4, 5, 2])])
def test_start_is_independent_effects(size, counts):
    for name, count in zip(NAMES, counts, strict=True):
        structure = get_covariance(name, size)
        assert structure.n_parameters == count
        assert_allclose(structure.matrix(structure.start(0.5)), 0.25 * np.eye(size), atol=1e-15)


@given(st.sampled_from(NAMES), st.integers(0, 2**32))
def test_structure(name, seed):
    structure, random = get_covariance(name, 4), np.random.default_rng(seed)
    theta, u = 2 * random.normal(size=structure.n_parameters), random.normal(size=4)
    factor = np.asarray(structure.factor(theta))
    sd, correlation = np.asarray(structure.standard_deviations(theta)), np.asarray(structure.correlations(theta))
    assert_allclose(structure.apply(theta, u), factor @ u, atol=1e-12)
    assert_allclose(structure.loadings(theta, u), u @ factor, atol=1e-12)
    assert_allclose(correlation * np.outer(sd, sd), factor @ factor.T, atol=1e-12)
    lag = np.abs(np.subtract.outer(range(4), range(4)))
    if name == "us":
        assert_allclose(factor[np.tril_indices(4)], theta)
    else:
        rho = 0 if name == "diag" else correlation[0, 1]
        assert_allclose(correlation, rho ** (lag if name == "ar1" else lag > 0), atol=1e-12)
    if name == "ar1":
        assert_allclose(sd, abs(theta[0]))


def test_compound_symmetry_reaches_every_boundary():
    structure = get_covariance("cs", 3)
    shares = structure.start()[:3]
    assert_allclose(structure.correlations([*shares, 0])[0, 1], 1)
    assert_allclose(structure.correlations([*shares, np.pi / 2])[0, 1], -0.5)
    assert_allclose(structure.standard_deviations([1, np.pi / 2, np.pi / 4, 0.3]), [0, 1.5, 1.5], atol=1e-15)


@pytest.mark.parametrize("name", NAMES)
def test_zero_variance_is_a_smooth_point_with_curvature(name):
    structure = get_covariance(name, 3)
    zero, direction = structure.start(0.0), structure.start(1.0) - structure.start(0.0)
    assert not np.any(structure.factor(zero))
    assert_allclose(direction @ jax.jit(jax.hessian(lambda t: structure.matrix(t).trace()))(zero) @ direction, 6)
