"""Rows that stay in their files give the same results, in memory that does not grow with the columns."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glmm_jax as gj
from glmm_jax.engine import grouping
from glmm_jax.engine.stores import Store
from glmm_jax.fitting.objective import Objective
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.threads import usable_cores
from glmm_jax.inference.integrand_plot import _log_integrand
from tests.scale import cases
from tests.scale.cases import MODEL, PARAMS, SAMPLING, SERIAL, assert_same, assert_same_fit, facts


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Resident and streamed data. The files hold float32 and uint8, in shuffled order."""
    folder, arguments = tmp_path_factory.mktemp("rows"), cases.ragged()
    files = {name: mapped(column, folder / f"{name}.npy") for name, column in arguments["rows"].items()}
    return gj.group(**arguments), gj.group(**arguments | {"rows": files})


@pytest.fixture(scope="module")
def fits(pair):
    return [gj.fit(MODEL, PARAMS, data) for data in pair]


def test_mapped_rows_stream_and_give_the_same_fit(pair, fits):
    assert [data.streamed for data in pair] == [False, True]
    assert_same_fit(facts(fits[1]), facts(fits[0]))
    assert_same(fits[1].sandwich_errors, fits[0].sandwich_errors)
    assert_same(fits[1].influence(refit=1).to_numpy(float), fits[0].influence(refit=1).to_numpy(float))


def test_a_streamed_fit_predicts(fits):
    resident, streamed = (fit.predict(mean=lambda _, b, row, subject: row["x"][1] * subject["age"] + b) for fit in fits)
    assert_same(streamed.to_numpy(), resident.to_numpy())


def test_a_streamed_fit_is_saved_with_its_rows(fits, tmp_path):
    fits[1].save(tmp_path / "streamed.fit")
    assert_same(gj.load(tmp_path / "streamed.fit", MODEL).data.rows, fits[0].data.rows, rtol=0)


@pytest.mark.slow
def test_sampling_whole_subjects_and_traces_take_streamed_data(pair):
    resident, streamed = (facts(gj.fit(SERIAL, PARAMS, data, SAMPLING)) for data in pair)
    assert_same_fit(streamed, resident)
    assert_same(*(cases.value_and_gradient(data, method=gj.Laplace()) for data in pair))


@pytest.mark.slow
def test_a_plot_of_one_subject_reads_only_its_rows(fits, monkeypatch):
    read, sizes = Store.read, []
    monkeypatch.setattr(Store, "read", lambda store, index: sizes.append(len(index)) or read(store, index))
    resident, streamed = (_log_integrand(fit, 0)(np.ones(1)) for fit in fits)
    assert_same(streamed, resident)
    assert sizes == [fits[0].data.counts[0]]


def test_minibatches_of_streamed_data_are_the_same(pair):
    resident, streamed = (list(data.batches(16, jax.random.key(0))) for data in pair)
    assert_same(streamed, resident, rtol=0)


def test_nan_in_a_file_is_named(tmp_path):
    arguments = cases.ragged()
    arguments["rows"]["x"][5, 1] = np.nan
    arguments["rows"]["x"] = mapped(arguments["rows"]["x"], tmp_path / "x.npy")
    with pytest.raises(ValueError, match=rf"rows\['x'\] holds NaN for subject '{arguments['by'][5]}'"):
        gj.fit(MODEL, PARAMS, gj.group(**arguments))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.sampled_from(["f2", ">f4", "i1", "u2", "u8", "?"]))
def test_streamed_rows_read_as_the_sorted_rows(tmp_path_factory, labels, dtype):
    table = np.arange(3 * len(labels)).reshape(-1, 3).astype(dtype)
    file = mapped(table, tmp_path_factory.mktemp("table") / "table.npy")
    streamed = gj.group({"a": file[:, 0], "b": file[:, 1:]}, labels)
    assert streamed.streamed
    assert_same(streamed.rows, gj.group({"a": table[:, 0], "b": table[:, 1:]}, labels).rows, rtol=0)


@pytest.mark.parametrize(("dtype", "by"), [(np.float64, [1, 0, 1, 0]), (np.float32, [0, 0, 1, 1])])
def test_files_of_either_byte_order_pass_through_jit(tmp_path, dtype, by):
    traces = []

    @jax.jit
    def rows(data):
        traces.append(data)
        return data.rows

    for k in range(2):
        table = np.arange(12).reshape(4, 3) - 5 * k
        columns = {kind: table.astype(kind) for kind in (">f8", "<f4", ">i2", ">i8", "?")}
        files = {kind: mapped(x, tmp_path / f"{k}-{j}.npy")[:, ::2] for j, (kind, x) in enumerate(columns.items())}
        with jax.enable_x64(dtype == np.float64):
            found = rows(gj.group(files, by, dtype=dtype))
        assert_same(found, gj.group(files, by, dtype=dtype, stream=False).rows, rtol=0)
    assert len(traces) == 1


def test_records_and_frames_in_a_file_stream_by_column(tmp_path):
    records = np.array([(1, 0.5, (2, 3)), (0, np.nan, (4, 5))], [("y", "?"), ("t", ">f8"), ("x", "f4", 2)])
    file, expected = mapped(records, tmp_path / "records.npy"), {"y": [False, True], "t": [np.nan, 0.5]}
    data = gj.group(file, [1, 0])
    assert data.streamed
    assert_same(data.rows, {name: np.array(x) for name, x in (expected | {"x": [[4.0, 5], [2, 3]]}).items()}, rtol=0)
    with pytest.raises(TypeError, match=r"rows\['all'\] has dtype"):
        gj.group({"all": file}, [1, 0])
    frame = pd.DataFrame(mapped(np.eye(2), tmp_path / "table.npy"), columns=["a", "b"], copy=False)
    data = gj.group(frame, [1, 0])
    assert data.streamed
    assert data.rows["a"].tolist() == [0, 1]


def test_the_choice_follows_the_switch_then_the_memory_of_the_device(tmp_path, monkeypatch):
    column, by = np.arange(1000.0), np.arange(1000) // 10
    assert not gj.group(mapped(column, tmp_path / "x.npy"), by, stream=False).streamed
    assert gj.group(column, by, stream=True).streamed
    for memory, expected in ((10**6, False), (10**4, True)):
        monkeypatch.setattr(grouping, "_memory_of", lambda device, memory=memory: memory)
        assert gj.group(column, by).streamed is expected


def test_arrays_in_memory_may_change_after_grouping():
    column = np.arange(4.0)
    data = gj.group(column, [0, 0, 1, 1], stream=True)
    column[:] = 0
    assert data.rows.tolist() == [0, 1, 2, 3]


def test_mapped_integers_that_do_not_fit_are_refused(tmp_path):
    with pytest.raises(ValueError, match="too large for int32"):
        gj.group(mapped(np.array([1, 2**40]), tmp_path / "x.npy"), [0, 1], dtype=np.float32)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_columns(tmp_path):
    rng, n_rows, width = np.random.default_rng(0), 400_000 * usable_cores(), 24
    table = mapped(rng.random((n_rows, width + 1), np.float32), tmp_path / "table.npy")
    by, as_doubles = rng.integers(0, n_rows // 20, n_rows), 8 * table.size
    model = gj.Model(lambda beta, b, row: -((row["y"] - row["x"] @ beta - b) ** 2), lambda _, b: -(b**2), 0.0)
    parameters = Parameters(np.zeros(width), None, None, np.dtype(float))

    def on_device():
        return sum(array.nbytes for array in jax.live_arrays())

    before, peaks = on_device(), []
    tracemalloc.start()
    try:
        data = gj.group({"x": table[:, 1:], "y": table[:, 0]}, by)
        with Objective(model, parameters, data, None) as objective:
            (point,) = objective.from_modes(parameters.start, gj.Laplace(), [None])
            peaks = [tracemalloc.get_traced_memory()[1], on_device() - before]
    finally:
        tracemalloc.stop()
    assert np.isfinite(point.value)
    assert peaks[0] < 0.4 * as_doubles
    assert peaks[1] < 0.01 * as_doubles
