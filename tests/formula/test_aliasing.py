"""Dependent columns are dropped whatever the units, and independent ones never are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmm_jax.formula.aliasing import aliased_columns
from glmm_jax.formula.design import build_design
from tests.formula.frames import fixed, random, sample


def test_an_empty_cell_and_a_doubled_column_are_named_and_dropped():
    frame = sample().query("not (f == 'c' and h == 'v')").assign(twice=lambda d: 2 * d.x)
    design = build_design("y ~ x + twice + f * h", frame)
    columns = design.predictors["mean"].fixed
    assert columns.aliased == ("twice", "f[T.c]:h[T.v]")
    assert columns.terms == ("Intercept", "x", "f", "f", "h", "f:h")
    assert np.linalg.matrix_rank(columns.matrix) == columns.matrix.shape[1] == 6
    assert "'twice', 'f[T.c]:h[T.v]'" in design.notes[0]


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1e-200, 0), (1e200, 0), (1, 2000), (1, 1.7e9)])
def test_units_and_origin_do_not_matter(scale, shift):
    frame = sample().assign(w=lambda d: scale * d.x + shift)
    assert fixed("y ~ w * f", frame).aliased == ()
    assert fixed("y ~ w + x + z", frame).aliased == ("x",)
    assert fixed("y ~ x + w + z", frame).aliased == ("w",)


def test_powers_of_a_year_are_kept_and_a_float32_total_is_not():
    frame = sample().assign(year=lambda d: 2000 + 2 * d.n, total=lambda d: (d.x + d.z).astype("float32"))
    assert fixed("y ~ year + I(year^2) + I(year^3) + x + z + total", frame).aliased == ("total",)


def test_only_an_unstructured_term_loses_a_dependent_column():
    assert random("y ~ (x + I(x + 1) | g)")[0].columns.aliased == ("I(x + 1)",)
    assert random("y ~ (x + I(x + 1) || g)")[0].columns.aliased == ()


@given(st.integers(0, 2**32), st.sampled_from([3, 40, 20_000]), st.lists(st.booleans(), min_size=1, max_size=8))
def test_planted_combinations_are_found(seed, rows, planted):
    rng = np.random.default_rng(seed)
    kept, columns, expected = [np.ones(rows)], [np.ones(rows)], [False]
    for dependent in planted:
        expected.append(dependent or len(kept) == rows)
        columns.append(rng.normal(size=len(kept)) @ np.array(kept) if dependent else rng.normal(size=rows))
        if not expected[-1]:
            kept.append(columns[-1])
    matrix = np.array(columns).T * 10 ** rng.uniform(-9, 9, len(columns))
    assert aliased_columns(matrix).tolist() == expected
