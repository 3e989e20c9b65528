import jax
import numpy as np
import pytest

from glmm_jax.engine.inversion import invert


@pytest.mark.parametrize(("side", "backend"), [(70, "cpu"), (650, "cpu"), (40, "gpu")])
def test_badly_scaled_matrices_are_inverted_and_bad_ones_flagged(side, backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # an accelerator takes the path of large matrices
    rng = np.random.default_rng(side)
    x, scale = rng.normal(size=(side, 2 * side)), 10.0 ** rng.uniform(-6, 6, side)
    good, few = x @ x.T / side, x[:, : side // 2]
    for matrix in (good - np.eye(side), few @ few.T, good * np.nan):
        assert not jax.jit(invert)(matrix[None]).definite[0]
    inverse, log_det, definite = jax.jit(invert)((scale * good * scale[:, None])[None])
    assert definite[0]
    np.testing.assert_allclose(scale * inverse[0] * scale[:, None], np.linalg.inv(good), atol=1e-12)
    np.testing.assert_allclose(log_det[0], np.linalg.slogdet(good)[1] + 2 * np.log(scale).sum(), atol=1e-9)
