"""Tukey's distribution, against SciPy's integration and the t distribution."""

import numpy as np
import pytest
from scipy import stats

from glmm_jax.inference.studentized_range import quantile, tail

DF = np.array([0.7, 2.5, 17, 400, np.inf])


@pytest.mark.parametrize("q", [0, 0.3, 3, 12, 40])
def test_two_means_give_students_t_far_into_the_tail(q):
    np.testing.assert_allclose(tail(np.full(5, q), 2, DF), 2 * stats.t.sf(q / 2**0.5, DF), rtol=1e-6)


@pytest.mark.parametrize("k", [3, 12, 200])
@pytest.mark.parametrize("level", [0.5, 0.999])
def test_quantiles_and_tails_are_scipys(k, level):
    df = DF[1:]
    q = quantile(level, k, df)
    np.testing.assert_allclose(stats.studentized_range.sf(q, k, df), 1 - level, rtol=1e-5)
    np.testing.assert_allclose(tail(q, k, df), 1 - level, rtol=1e-5)


def test_undefined_and_infinite_statistics():
    np.testing.assert_allclose(
        tail(np.array([np.nan, np.inf, 1]), 3, np.array([5, 5, np.nan])), [np.nan, 0, np.nan], atol=1e-200
    )
    assert np.isnan(quantile(0.95, 3, np.array([np.nan, 5]))).tolist() == [True, False]
