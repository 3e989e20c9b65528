"""The few fitted models that these tests share, because each new model takes seconds to compile."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import glmm_jax as gj
from tests.formula.frames import example

CBPP = "cbind(incidence, size - incidence) ~ period + (1 | herd)"


@cache
def sleep():
    return gj.glmm("Reaction ~ Days + (Days | Subject)", example("sleepstudy"))


@cache
def cbpp():
    return gj.glmm(CBPP, example("cbpp"), "binomial", method=gj.Laplace())


@cache
def salamanders():
    formula = "count ~ mined + spp + (1 | site)"
    return gj.glmm(formula, example("salamanders"), "poisson", zero_inflation="~ mined", method=gj.Laplace())


@cache
def wine():
    return gj.glmm("rating ~ temp + contact + (1 | judge)", example("wine"), "ordinal", method=gj.Laplace())


def sleep_mean(params, b, row):
    return params["beta"][0] + b + params["beta"][1] * row["x"]


def shuffled_sleep():
    return example("sleepstudy").sample(frac=1, random_state=0)


@cache
def by_hand():
    """The sleep data with a random intercept."""
    frame = shuffled_sleep()
    model = gj.Model(
        lambda params, b, row: norm.logpdf(row["y"], sleep_mean(params, b, row), params["sigma"]),
        lambda params, b: norm.logpdf(b, 0.0, params["sd"]),
        0.0,
        concave=True,
    )
    sampler = gj.Sampler(
        "y",
        lambda key, params, b, row: sleep_mean(params, b, row) + params["sigma"] * jax.random.normal(key),
        lambda key, params: params["sd"] * jax.random.normal(key, dtype=jnp.float64),
    )
    data = gj.group({"x": frame.Days, "y": frame.Reaction}, frame.Subject)
    start, positive = {"beta": np.array([250.0, 10.0]), "sd": 30.0, "sigma": 30.0}, gj.positive
    return gj.fit(model, start, data, gj.Laplace(), constraints={"sd": positive, "sigma": positive}, sampler=sampler)
