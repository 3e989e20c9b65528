"""Compiling is the largest cost of a fit, so recompiling is a regression."""

import numpy as np
import pytest

import glmm_jax as gj
from tests.formula.frames import clustered
from tests.many.shared import compilations


def ragged(seed, groups):
    frame = clustered(seed, groups)
    return frame.assign(g=np.repeat(np.arange(groups // 5), np.resize([90, 10], groups // 5)))


@pytest.mark.parametrize("simulate", [clustered, pytest.param(ragged, marks=pytest.mark.slow)])
def test_a_fit_compiles_two_programs_and_what_follows_it_none(simulate):
    def fit(frame, **options):
        return gj.glmm("binary ~ x + z + I(x * z) + (1 | g)", frame, "binomial", link="cloglog", **options)

    with compilations() as compiled:
        first = fit(simulate(0, 40))
        str(first.summary())
        assert sorted(compiled) == ["jit(evaluate_batch)", "jit(precompute)"]
        assert first.method != gj.Quadrature(9)
        for groups in (20, 700, 9000):
            assert fit(simulate(1, groups)).converged
        assert fit(simulate(2, 40), method=gj.Quadrature(9)).converged
        assert np.isfinite(first.confint("profile", parameters="x").to_numpy()).all()
        assert len(compiled) == 2
