"""The search for separation, against a linear programme."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from glmm_jax.formula.aliasing import aliased_columns
from glmm_jax.formula.separation import find_separation
from glmm_jax.formula.whitening import whiten


def separable_rows(x, signs):
    """Maximise Σ t with 0 ≤ t ≤ 1 and t ≤ sign · x d, where rows of sign 0 must have x d = 0."""
    n, p = x.shape
    slack = np.hstack([-signs[:, None] * x, np.eye(n)])
    level = np.hstack([x, np.zeros((n, n))])[signs == 0]
    cost, bounds = np.r_[np.zeros(p), -np.ones(n)], [(None, None)] * p + [(0, 1)] * n
    return linprog(cost, slack, np.zeros(n), level, np.zeros(len(level)), bounds).x[p:] > 0.5


@settings(max_examples=200)
@given(st.integers(0, 10**6), st.integers(6, 40), st.booleans())
def test_finds_exactly_the_separable_rows(seed, rows, counts):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), rng.random((rows, 3)) < 0.3, rng.normal(size=rows).round(1)])
    x = x[:, ~aliased_columns(x)]
    y = rng.random(rows) < 1 / (1 + np.exp(-x @ rng.normal(0, 2, x.shape[1])))
    lower, upper = ~y, y & (not counts)
    found = find_separation(whiten(x, np.arange(x.shape[1]), None), lower, upper)
    expected = separable_rows(x, 1.0 * upper - lower)
    np.testing.assert_array_equal(np.zeros(rows, bool) if found is None else found.sides != 0, expected)
    assert found is None or np.isinf(found.limits).any()


def test_one_row_among_many_makes_the_difference():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(50_000), rng.normal(size=50_000), np.arange(50_000) < 3])
    basis, y = whiten(x, np.arange(3), None), rng.random(50_000) < 0.5
    y[:3] = True
    np.testing.assert_array_equal(find_separation(basis, ~y, y).limits, [np.nan, np.nan, np.inf])
    y[0] = False
    assert find_separation(basis, ~y, y) is None
    y = x[:, 1] > 0.3
    assert np.all(find_separation(basis, ~y, y).sides != 0)
    y[np.argmax(x[:, 1])], y[:3] = False, [True, False, True]
    assert find_separation(basis, ~y, y) is None
