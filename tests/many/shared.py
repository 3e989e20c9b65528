"""Data that several tests fit, so that each model is compiled once."""

from contextlib import contextmanager
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson

import glmm_jax as gj
from glmm_jax.fitting.rounds import Rounds

RIGHT = "~ x + f + (1 | g)"
COUNTS = {"family": "negative_binomial", "method": gj.Laplace()}


@cache
def frame():
    """Shuffled rows with labels of their own, in 20 groups of 8."""
    rng = np.random.default_rng(0)
    columns = {"g": np.repeat(np.arange(20), 8), "x": rng.normal(size=160), "f": np.resize(list("abc"), 160)}
    return pd.DataFrame(columns).sample(frac=1, random_state=0).rename(index="r{}".format)


def predictors(count, sd, seed):
    effects = np.random.default_rng(seed).normal(size=(20, count))
    return 0.3 * frame().x.to_numpy()[:, None] + sd * effects[frame().g]


def genes(count, sd=0.5, size=3.0, seed=1):
    rng, mean = np.random.default_rng(seed + 100), np.exp(1.5 + predictors(count, sd, seed))
    return rng.poisson(mean * rng.gamma(size, 1 / size, mean.shape))


def assert_same_fit(fits, k, fit):
    """Estimates to a thousandth of a standard error, and the same boundaries."""
    values, errors = fits.params.iloc[k].to_numpy(), fits.standard_errors.iloc[k].to_numpy()
    regular = np.isfinite(fit.entries.errors)
    assert fits.parameter_names == fit.parameter_names
    assert fits.converged.iloc[k] == fit.converged
    assert fits.log_likelihood.iloc[k] == pytest.approx(fit.log_likelihood, abs=1e-6)
    assert (np.abs(values[regular] - fit.entries.values[regular]) <= 1e-3 * fit.entries.errors[regular]).all()
    np.testing.assert_allclose(values[~regular], fit.entries.values[~regular], atol=1e-3)
    np.testing.assert_allclose(errors, fit.entries.errors, rtol=1e-3)


@contextmanager
def separate_fits():
    """A list that grows with each fit by the ordinary optimiser."""
    runs, run = [], Rounds.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rounds, "run", lambda self: runs.append(1) or run(self))
        yield runs


@contextmanager
def compilations():
    names = []

    def listen(event, _, **facts):
        names.extend([facts["fun_name"]] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _mean(params, b, row):
    return jnp.exp(params["level"] + params["slope"] * row["x"] + b)


POISSON = gj.Model(
    lambda params, b, row: poisson.logpmf(row["y"], _mean(params, b, row)),
    lambda params, b: norm.logpdf(b, 0.0, params["sd"]),
    effects=0.0,
)
SAMPLER = gj.Sampler(
    "y",
    lambda key, params, b, row: jax.random.poisson(key, _mean(params, b, row)),
    lambda key, params: params["sd"] * jax.random.normal(key),
)
START = {"level": 0.0, "slope": 0.0, "sd": 1.0}
POSITIVE = {"sd": gj.positive}
