"""Ctrl-C, and going on from where a fit stopped."""

import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import glmm_jax as gj
from glmm_jax.fitting import batches, runner
from glmm_jax.fitting.progress import Progress
from tests.scale import cases
from tests.scale.cases import MODEL, PARAMS
from tests.test_examples import ROOT

FAR = {"beta": np.array([2.0, 1.0]), "age": np.array(-1.0), "log_sd": np.array(1.0)}


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def data():
    return gj.group(**cases.ragged())


@pytest.fixture(scope="module")
def whole(data):
    return gj.fit(MODEL, FAR, data)


def interrupted(call, after):
    """What `call` raises when Ctrl-C comes at the end of an evaluation."""
    evaluations = count(1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(gj.Interrupted) as caught:
        patch.setattr(
            Progress, "__call__", lambda *_: next(evaluations) == after and signal.raise_signal(signal.SIGINT)
        )
        call()
    return caught.value


def assert_same_maximum(found, expected):
    assert found.converged
    assert found.method == expected.method
    assert_allclose(found.log_likelihood, expected.log_likelihood, rtol=0, atol=1e-7)
    assert_allclose(found.entries.values, expected.entries.values, rtol=0, atol=1e-4)
    assert_allclose(found.entries.errors, expected.entries.errors, rtol=1e-3)


@pytest.mark.parametrize("after", [1, 6, 25])
def test_an_interrupted_fit_resumes(data, whole, after):
    stopped = interrupted(lambda: gj.fit(MODEL, FAR, data), after)
    assert isinstance(stopped, KeyboardInterrupt)
    assert set(stopped.params) == set(FAR)
    resumed = gj.fit(MODEL, FAR, data, resume=pickle.loads(pickle.dumps(gj.Interrupted.latest)))
    assert_same_maximum(resumed, whole)
    assert (resumed.estimate.evaluations < whole.estimate.evaluations) == (after > 1)


def test_a_fit_that_ran_out_of_steps_resumes(data, whole):
    with pytest.warns(gj.FitWarning) as notes:
        short = gj.fit(MODEL, FAR, data, max_steps=3)
    assert any("resume=" in str(note.message) for note in notes)
    assert_same_maximum(gj.fit(MODEL, FAR, data, resume=short), whole)
    assert gj.fit(MODEL, FAR, data, resume=whole, max_steps=0).log_likelihood == pytest.approx(whole.log_likelihood)


def test_a_fit_of_other_data_is_a_mere_start(data, whole):
    arguments = cases.ragged()
    arguments["rows"]["y"] = arguments["rows"]["y"][::-1]
    other = gj.fit(MODEL, PARAMS, gj.group(**arguments))
    assert_same_maximum(gj.fit(MODEL, FAR, data, resume=other), whole)


def test_resuming_another_model_is_refused(data, whole):
    with pytest.raises(ValueError, match=r"another model.*only one of them has age"):
        gj.fit(MODEL, FAR, data, fixed={"age": True}, resume=whole)
    with pytest.raises(TypeError, match="resume must be"):
        gj.fit(MODEL, FAR, data, resume=PARAMS)


@pytest.mark.parametrize(("module", "step"), [(runner, "evaluate_batch"), (batches, "precompute")])
def test_ctrl_c_does_not_wait_for_the_remaining_batches(data, whole, monkeypatch, module, step):
    """The batches are many, and each is held until the main thread has told their pool to stop."""
    divide, run, calls, taken = batches.divide, getattr(module, step), count(), threading.Event()

    class Pool(ThreadPoolExecutor):
        def shutdown(self, wait=True, *, cancel_futures=False):
            super().shutdown(False, cancel_futures=cancel_futures)
            taken.set()
            super().shutdown(wait)

    def held(*arguments):
        if (number := next(calls)) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert number < 10 or taken.wait(60)
        return run(*arguments)

    monkeypatch.setattr(batches, "divide", lambda *arguments: divide(*arguments) * 500)
    monkeypatch.setattr(runner, "ThreadPoolExecutor", Pool)
    monkeypatch.setattr(module, step, held)
    if step == "precompute":  # new code loads its batches on another thread
        monkeypatch.setattr(runner, "_seen_programs", set())
    with pytest.raises(gj.Interrupted):
        gj.fit(MODEL, FAR, data)
    assert next(calls) < 100


@pytest.mark.slow
def test_a_formula_resumes():
    frame = pd.read_csv(ROOT / "examples/data/toenail.csv")

    def fit(formula="outcome ~ treatment * time + (1 | patientID)", **options):
        return gj.glmm(formula, frame, "binomial", **options)

    def assert_within_tolerance(found):
        """`Auto` never steps down, and on its way from Laplace's maximum it takes more nodes than it needs."""
        assert found.converged
        assert abs(found.log_likelihood - whole.log_likelihood) < 0.01
        assert (np.abs(found.entries.values - whole.entries.values) < 0.02 * whole.entries.errors).all()

    whole = fit()
    stopped = interrupted(fit, whole.estimate.evaluations // 2)
    resumed = fit(resume=stopped)
    assert_within_tolerance(resumed)
    assert resumed.estimate.evaluations < whole.estimate.evaluations
    with pytest.warns(gj.FitWarning):
        short = fit(max_steps=2)
    assert_within_tolerance(fit(resume=short))
    with pytest.raises(ValueError, match="another model"):
        fit("outcome ~ time + (1 | patientID)", resume=stopped)
