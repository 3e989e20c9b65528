"""Several grouping factors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import glmm_jax as gj
from glmm_jax.formula.sparse_inverse import Inverse
from tests.formula.frames import example


@given(st.integers(0, 10**6), st.lists(st.booleans(), min_size=1, max_size=3))
def test_elimination_inverts_nested_and_crossed_curvatures(seed, nested):
    rng, shapes, blocks, codes = np.random.default_rng(seed), [], [], np.arange(60)
    for levels, is_nested in zip((20, 6, 3), nested, strict=False):
        codes, q = codes % levels if is_nested else rng.integers(levels, size=60), int(rng.integers(1, 3))
        blocks.append((np.eye(levels)[codes][..., None] * rng.normal(size=(60, 1, q))).reshape(60, -1))
        shapes.append((levels, q))
    a = np.hstack(blocks)
    curvature = np.eye(a.shape[1]) + a.T @ a
    inverse, expected, unit = Inverse(sparse.csr_array(curvature), shapes), np.linalg.inv(curvature), np.eye(a.shape[1])
    np.testing.assert_allclose(inverse.solve(unit), expected, atol=1e-12)
    np.testing.assert_allclose(inverse.colour(unit) @ inverse.colour(unit).T, expected, atol=1e-12)
    np.testing.assert_allclose(inverse.variances(sparse.csr_array(a)), np.diag(a @ expected @ a.T), atol=1e-12)


def test_crossed_factors():
    frame = example("penicillin")
    fit = gj.glmm("diameter ~ 1 + (1 | plate) + (1 | sample)", frame)
    # predict(glmmTMB(...), se.fit = TRUE), rows 1 and 8
    table = fit.predict(interval="confidence").iloc[[0, 7]]
    np.testing.assert_allclose(table[["estimate", "se"]], [[25.962286, 0.24095946], [22.766796, 0.24086026]], rtol=2e-4)

    samples = fit.random_effects["sample"]["Intercept"]
    mixed = fit.predict(frame[["sample"]], {"plate": "marginal", "sample": "conditional"})
    np.testing.assert_allclose(mixed, fit.coef.item() + samples[frame["sample"]])
    new_plate = frame[:6].assign(plate="new")
    found = fit.effects_for(new_plate)
    assert list(found) == ["plate"]
    assert found["plate"]["estimate"].loc["new"].item() == pytest.approx(fit.random_effects["plate"].iloc[0].item())
    # One observation of a new plate and a new sample: each takes its variance's share of the residual.
    both = fit.effects_for({"diameter": [30.0], "plate": ["new"], "sample": ["new"]})
    spread = fit.params["sd"]["Intercept | plate"] ** 2, fit.params["sd"]["Intercept | sample"] ** 2
    share = spread[0] / (sum(spread) + fit.family_params["sigma"] ** 2)
    expected = [share * (30 - fit.coef.item()), (spread[0] * (1 - share)) ** 0.5]
    assert both["plate"].loc["new"].tolist() == pytest.approx(expected)
    with pytest.raises(gj.DataError, match="already knows"):
        fit.effects_for(frame[:6])

    variances = pd.Series(fit.variance_components["sd"].to_numpy() ** 2, fit.variance_components["group"])
    covariance = np.cov(fit.simulate(4000, 0).iloc[[0, 1, 6]])[0, 1:]
    assert covariance == pytest.approx(variances[["plate", "sample"]].to_numpy(), abs=0.2)
