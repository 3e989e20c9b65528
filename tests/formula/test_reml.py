"""REML's term against dense algebra. Nothing is fitted, so nothing is compiled."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse

from glmm_jax.families import get_family
from glmm_jax.formula.design import build_design
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.model import build_data, start_params
from glmm_jax.formula.outcome import read_outcome
from glmm_jax.formula.reml import restriction
from glmm_jax.formula.sparse_inverse import solve_once
from glmm_jax.formula.start import start_submodels
from glmm_jax.formula.submodels import build_submodels


@pytest.mark.parametrize("levels", [12, 90])
@pytest.mark.parametrize("dispersion", [None, "~ x"])
@pytest.mark.parametrize(
    "random",
    [
        "(x | g) + (1 | h) + (1 | k)",
        "(x || g) + cs(0 + f | top)",
        "(x | g) + ar1(0 + f | g)",
        "f",
        "(1 | g) - 1 - x",
        "(1 | g) + (1 | h) - 1 - x",
    ],
)
def test_value_and_gradient(random, dispersion, levels):
    rng, g = np.random.default_rng(levels), np.arange(270) % levels
    frame = pd.DataFrame({"g": g, "top": g // 3, "h": rng.integers(9, size=270), "k": rng.integers(4, size=270)})
    frame = frame.assign(x=rng.normal(size=270), y=rng.normal(0, 30, 270), w=rng.uniform(1, 2, 270))
    frame["f"] = rng.choice(list("abc"), 270)
    design = build_design(f"y ~ x + {random}", frame, dispersion=dispersion, columns={"precision": "w"})
    outcome = read_outcome(design, get_family("gaussian"))
    submodels, shape = start_submodels(design, outcome, build_submodels(design, outcome))
    mean, x = submodels["mean"], design.predictors["mean"].fixed.matrix

    def dense(params):
        spread = submodels["dispersion"]
        covariance = np.diag(np.exp(2 * spread.basis.dense() @ (spread.origin + params["dispersion"])) / frame.w)
        for effects, theta in zip(mean.effects, params["random"]["mean"], strict=True):
            loadings = mean.unit * effects.basis.dense() @ effects.structure.factor(theta)
            codes = design.groups[effects.term.group].codes
            covariance += (codes[:, None] == codes) * (loadings @ loadings.T)
        return x.shape[1] / 2 * np.log(2 * np.pi) - np.linalg.slogdet(x.T @ np.linalg.solve(covariance, x))[1] / 2

    params = jax.tree.map(lambda leaf: leaf + rng.normal(0, 0.2, leaf.shape), start_params(submodels, shape))
    term = restriction(Generalised.of(submodels, build_data(design, outcome, submodels)))
    values, gradients = term.with_gradient(jax.tree.map(lambda leaf: np.stack([np.nan * leaf, leaf]), params))
    value, gradient = values[1], jax.tree.map(lambda leaf: leaf[1], gradients)
    assert np.isnan(values[0]) or not x.size
    assert term(params) == pytest.approx(value, abs=1e-12)
    assert value == pytest.approx(dense(params), abs=1e-10)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)
    up, down = (dense(jax.tree.map(lambda a, b, t=t: a + t * b, params, direction)) for t in (1e-5, -1e-5))
    slope = sum(jax.tree.leaves(jax.tree.map(np.dot, gradient, direction)))
    assert slope == pytest.approx((up - down) / 2e-5, abs=1e-7)


@pytest.mark.parametrize(("linked", "factorisations"), [("well", 0), ("in a line", 1)])
def test_a_large_dense_block_is_factored_only_if_iterations_fail(linked, factorisations, monkeypatch):
    rng, rows = np.random.default_rng(0), np.arange(3000)
    first, second = rows // 3, rng.integers(500, size=3000) if linked == "well" else (rows + 1) // 6 % 500
    z = sparse.hstack([sparse.csr_array((np.full(3000, 30.0), (rows, codes))) for codes in (first, second)])
    matrix, right = (z.T @ z + sparse.eye_array(1500)).tocsr(), rng.normal(size=(1500, 2))
    calls, cholesky = [], linalg.cholesky
    monkeypatch.setattr(linalg, "cholesky", lambda a: calls.append(1) or cholesky(a))
    solved = solve_once(matrix, [(1000, 1), (500, 1)], 1, right)
    np.testing.assert_allclose(matrix @ solved, right, atol=1e-9)
    assert len(calls) == factorisations
