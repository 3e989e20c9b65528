"""Grouping, subject tables, weights, tiles and minibatches."""

import datetime

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import glmm_jax as gj
from glmm_jax.engine import tiling
from glmm_jax.engine.binding import bind
from tests.engine import models as m

LABELS = st.one_of(
    st.lists(kind, min_size=10, max_size=10, unique=True)
    for kind in (
        st.integers(),
        st.floats(allow_nan=False),
        st.text(),
        st.dates(),
        st.tuples(st.integers(0, 3), st.text(max_size=2)),
    )
)


@given(LABELS, st.permutations(range(100)), st.sampled_from([list, pd.Series]))
def test_any_labels_in_any_row_order(labels, order, container):
    data = gj.group(pd.DataFrame(m.ROWS).iloc[order], container([labels[k] for k in m.BY[order]]))
    assert data.labels.tolist() == sorted(labels)
    expected = m.gaussian_exact(m.PARAMS, m.ROWS, m.BY, 10)[np.array(sorted(range(10), key=labels.__getitem__))]
    assert_allclose(gj.integrate(m.GAUSSIAN, m.PARAMS, data).log_likelihood, expected, rtol=1e-12)


@given(
    st.lists(st.integers(0, 12) | st.integers(0, 400), min_size=1, max_size=60).filter(any),
    st.integers(1, 64),
    st.sampled_from([0, 16, 128]),
)
def test_tiles_hold_every_row_once(sizes, max_slots, least):
    by = np.repeat(np.arange(len(sizes)), sizes)
    data = jax.tree.map(np.asarray, gj.group(by, by, subjects=dict.fromkeys(range(len(sizes)), 0)))
    block = tiling.row_block(data.size_classes, tiling.Room(128, max_slots, least))
    subjects, seen = [], []
    for k in range(block.n_tiles):
        tile, rows = tiling.cut(data, block.width, jax.tree.map(lambda x, k=k: x[k], block.placements))
        owner = slice(None) if tile.owner is None else tile.owner
        real = tile.mask & tile.live[owner]
        assert (data.rows[rows] == tile.subject[owner])[real].all()
        subjects += tile.subject[tile.live].tolist()
        seen += rows[real].tolist()
    assert sorted(subjects) == list(range(len(sizes))) and sorted(seen) == list(range(len(by)))


def gaussian_subject(params, b, rows, mask, _):
    return jnp.where(mask, m.gaussian_row(params, b, rows), 0).sum()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (m.GAUSSIAN, m.LAPLACE),
        (m.GAUSSIAN, gj.Quadrature(3)),
        (gj.Model.per_subject(gaussian_subject, m.GAUSSIAN.log_density, np.zeros(1)), m.LAPLACE),
    ],
    ids=["rows", "rows by quadrature", "whole subjects"],
)
@pytest.mark.slow
def test_weighted_subjects_of_0_to_10000_rows(model, method):
    rng = np.random.default_rng(0)
    sizes = rng.permutation([0, 0, 1, 10_000, 5000, *rng.integers(1, 9, 1500)])
    (rows, by), weights = m.simulate(sizes), rng.random(len(sizes))
    data = gj.group(rows, by, subjects=dict.fromkeys(range(len(sizes)), 0), weights=weights)
    found = jax.value_and_grad(lambda params: gj.log_marginal(model, params, data, method))
    exact = jax.value_and_grad(lambda params: weights @ m.gaussian_exact(params, rows, by, len(sizes)))
    chex.assert_trees_all_close(jax.jit(found)(m.PARAMS), jax.jit(exact)(m.PARAMS), rtol=1e-11)


TABLE = pd.DataFrame({"sd": [3.0, 1.0, 2.0], "score": [0.3, 0.1, 0.2]}, index=["c", "a", "b"])


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.to_dict("index"),
        TABLE.to_dict(),
        TABLE.to_dict("series"),
        {"sd": TABLE["sd"], "score": np.array([0.1, 0.2, 0.3])},
    ],
    ids=["frame", "records", "dicts", "series", "series and array"],
)
@pytest.mark.parametrize("weights", [[1, 2, 3], {"c": 3, "b": 2, "a": 1}, TABLE["sd"]], ids=["list", "dict", "series"])
def test_tables_and_weights_in_each_form_with_a_subject_term(table, weights):
    model = gj.Model(
        lambda _, b, y, subject: stats.norm.logpdf(y, b, subject["sd"]),
        lambda _, b, subject: stats.norm.logpdf(b, 0.0, subject["sd"]),
        0.0,
        subject_term=lambda _, b, subject: subject["score"] * b,
    )
    data = gj.group([2.0, 1.0], ["c", "a"], subjects=table, weights=weights)
    assert data.labels.tolist() == ["a", "b", "c"] and data.n_rows == 2

    def observed(y, sd, score):  # b given y is N(y / 2, sd² / 2)
        return stats.norm.logpdf(y, 0, sd * 2**0.5) + score * y / 2 + (score * sd) ** 2 / 4

    expected = observed(1, 1, 0.1) + 2 * (0.2 * 2) ** 2 / 2 + 3 * observed(2, 3, 0.3)
    assert gj.log_marginal(model, None, data) == approx(float(expected), rel=1e-12)


DAYS = [datetime.date(2020, 1, 2), datetime.date(2020, 1, 1)]
DATE_FORMS = [DAYS, np.array(DAYS, "M8[D]"), np.array(DAYS, "M8[ns]"), pd.to_datetime(DAYS)]


@pytest.mark.parametrize("by", DATE_FORMS[1:], ids=["days", "nanoseconds", "pandas"])
def test_dates_match_whatever_their_type(by):
    for keys in DATE_FORMS:
        keyed = dict(zip(keys, [2, 1], strict=True))
        data = gj.group([2.0, 1.0], by, subjects=keyed, weights=keyed)
        assert data.rows.tolist() == data.weights.tolist() == data.subjects.tolist() == [1, 2]


@pytest.mark.parametrize(
    "rows",
    [
        {"y": [1, None, 3]},
        {"y": np.ma.masked_equal([1, 2, 3], 2)},
        pd.DataFrame({"y": pd.array([1, None, 3], "Int8")}),
        pl.DataFrame({"y": [1, None, 3]}),
        {"y": np.array([1, np.nan, 3], np.float16)},
    ],
)
def test_columns_become_full_precision_numbers(rows):
    assert_array_equal(gj.group(rows, [0, 0, 0]).rows["y"], np.array([1, np.nan, 3]), strict=True)


def test_grouping_copies_its_input():
    y = np.zeros(1000)
    data = gj.group(y, np.arange(1000))
    y[:] = 1
    assert not data.rows.any()


def test_per_subject_keeps_row_order_and_pads_with_the_last_row():
    def log_likelihood(_, b, y, mask):
        return -(b**2) / 2 + (jnp.where(mask, y, 0) * 10.0 ** jnp.arange(len(y))).sum() + y[-1] / 10

    model = gj.Model.per_subject(log_likelihood, lambda _, b: 0.0, 0.0)
    out = gj.integrate(model, None, gj.group([3.0, 7.0, 1.0, 2.0], ["a", "b", "a", "a"]))
    assert_allclose(out.log_height, [213.2, 7.7])


@pytest.mark.parametrize("size", [1, 4, 11, 50])
@pytest.mark.slow
def test_batches_are_unbiased_and_compile_once(size):
    sizes = (1, 200, 3, 0, 8, 8, 40, 2, 1, 5, 17)
    (rows, by), weights = m.simulate(sizes), np.arange(1.0, 12)
    data = gj.group(rows, by, subjects=dict.fromkeys(range(11), 0), weights=weights)
    each = np.asarray(m.gaussian_exact(m.PARAMS, rows, by, 11))
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda batch: gj.log_marginal(m.GAUSSIAN, m.PARAMS, batch), n=1))
    for seed in range(3):
        assert np.mean([step(batch) for batch in data.batches(size, jax.random.key(seed))]) == approx(weights @ each)
    firsts = [next(data.batches(size, jax.random.key(seed))) for seed in range(200)]
    values = np.array([np.asarray(batch.weights) @ each[batch.labels] for batch in firsts])
    assert values.mean() == approx(weights @ each, abs=4 * values.std() / 200**0.5, rel=1e-12)


@pytest.mark.parametrize("reusable", [False, True])
def test_a_huge_subject_among_many_small_ones_pads_little(reusable):
    by = np.concatenate([np.zeros(200_000, int), np.arange(200_000)])
    model = gj.Model(lambda _, b, y: -((y - b.sum()) ** 2), lambda _, b: -(b**2).sum(), np.zeros(3))
    (piece,) = bind(model, None, gj.group(np.zeros(len(by)), by), reusable).pieces
    assert piece.block.n_tiles * piece.block.shape[0] * piece.block.shape[-1] < 4 * len(by)
