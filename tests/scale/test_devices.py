"""Several devices, and two real processes on loopback, against one device."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glmm_jax as gj
from tests.scale import cases, worker
from tests.scale.cases import assert_same, assert_same_fit

ROOT = Path(__file__).parents[2]


def run(scenario, folder, n_processes=None):
    """Each process's exit code, errors and results."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    places = [[str(k), str(port)] for k in range(n_processes)] if n_processes else [[]]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    paths, started = [folder / f"{k}.pickle" for k in range(len(places))], []
    with ExitStack() as stack:
        for path, place in zip(paths, places, strict=True):
            command = [sys.executable, "-m", "tests.scale.worker", scenario, path, *place]
            log = stack.enter_context(path.with_suffix(".log").open("w"))
            started.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log)))
            stack.callback(started[-1].kill)
        codes = [process.wait(timeout=900) for process in started]
    results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
    return codes, [path.with_suffix(".log").read_text() for path in paths], results


@pytest.fixture(scope="module")
def one_device():
    return worker.everything(cases.ragged())


def run_alone(task, folder):
    codes, errors, (found,) = run(task, folder)
    assert codes == [0], errors[0]
    return found


def assert_as_on_one_device(found, expected):
    assert_same_fit(found["fit"], expected["fit"])
    assert_same_fit(found["streamed"], expected["fit"])
    assert_same(found["sandwich"], expected["sandwich"], rtol=1e-8)
    assert_same(found["gradient"], expected["gradient"])
    # Pareto's k is an exponent that passes through zero, so its error is absolute: that of exp(k) is the relative one.
    assert_same(*(replace(x["integral"], pareto_k=np.exp(x["integral"].pareto_k)) for x in (found, expected)))
    assert found["summary"] == expected["summary"]


@pytest.mark.slow
def test_three_devices_give_the_results_of_one(one_device, tmp_path):
    found = run_alone("devices", tmp_path)
    data, fit, expected = one_device
    assert_as_on_one_device(found, expected)
    rest = worker.whole_data(data, fit) | worker.few_subjects()
    assert_same(found["bootstrap"], worker.bootstrap(), rtol=1e-8)
    assert_same({name: found[name] for name in rest}, rest)
    assert len(found["blocks"]) == 3
    assert found["blocks"][0][0] < 0.6 * data.n_rows


@pytest.mark.slow
def test_two_processes_give_the_results_of_one_and_refuse_together(one_device, tmp_path):
    codes, errors, results = run("processes", tmp_path, 2)
    assert codes == [0, 0], errors
    assert_same(results[0]["fit"]["exact"], results[1]["fit"]["exact"], rtol=0)
    messages = {
        "label": "ValueError: More than one process holds subject 7.",
        "types": "TypeError: by mixes labels of type int and str",
        "columns": "rows['x'] is float64 with entries of shape () in process 0 and absent in 1",
        "input": "rows has length 2, but by has 1 labels",
        "start": "different parameters",
        "rule": "different parameters or rules",
        "constraint": "log_sd",
        "method": "method must be",
        "ctrl-c": "Interrupted: To go on",
        "save": "split among several processes",
        "predict": "split among several processes",
        "missing": f"rows['x'] holds NaN for subject {results[1]['holder']!r}",
    }
    for found in results:
        assert_as_on_one_device(found, one_device[2])
        for name, message in messages.items():
            assert message in found["refusals"][name]
    assert results[0]["refusals"]["input"].startswith("ValueError: In process 1")


@pytest.mark.slow
def test_a_process_stops_with_an_error_when_the_other_dies(tmp_path):
    codes, errors, results = run("death", tmp_path, 2)
    assert codes[1] == -signal.SIGKILL, errors[1]
    assert codes[0] != 0
    assert results == [None, None]
    assert "Lost contact with another process" in errors[0]


@pytest.mark.slow
def test_an_accelerator_is_sent_only_theta_and_read_only_at_the_end(one_device, tmp_path):
    found = run_alone("accelerator", tmp_path)
    data, _, expected = one_device
    assert_as_on_one_device(found, expected)
    assert found["tile"][0] * found["tile"][-1] < 2 * data.n_rows
    n_batches = len(found["events"]) // 2
    assert n_batches > 1
    assert found["events"] == ["launch"] * n_batches + ["read"] * n_batches
    assert found["sent"] == [4] * n_batches
    assert_same(found["value"], float(expected["gradient"][0]))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30), st.booleans())
def test_split_rows_read_as_the_sorted_rows(labels, stream):
    rows = {"x": np.arange(2.0 * len(labels)).reshape(-1, 2)}
    split = gj.group(rows, labels, devices=jax.devices(), stream=stream)
    assert_same(split.rows, gj.group(rows, labels).rows, rtol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devices": 2}, TypeError, "list of JAX devices"),
        ({"devices": []}, TypeError, "list of JAX devices"),
        ({"devices": ["gpu"]}, TypeError, "distinct JAX devices"),
        ({"devices": jax.devices() * 2}, TypeError, "distinct JAX devices"),
        ({"devices": jax.devices(), "by": {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}}, ValueError, "one grouping factor"),
        ({"stream": "yes"}, TypeError, "stream must be"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        gj.group(np.zeros(4), **{"by": [0, 0, 1, 1]} | options)
