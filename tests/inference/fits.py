"""Fits that the tests share, since each new model takes seconds to compile."""

import warnings
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal, norm

import glmm_jax as gj
from tests.formula.frames import example

HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"


@cache
def sleep(random="(Days | Subject)", reml=False):
    return gj.glmm(f"Reaction ~ Days + {random}", example("sleepstudy"), reml=reml)


def uneven_sleep_frame():
    """119 of the rows, with two made-up factors."""
    frame = example("sleepstudy")
    frame = frame[(np.arange(1, 181) * 7 % 11 > 2) & ~((frame.Subject > 350) & (frame.Days > 6))]
    return frame.assign(phase=np.array(list("abc"))[frame.Days % 3], arm=np.where(frame.Subject < 333, "x", "y"))


@cache
def uneven_sleep(reml):
    return gj.glmm("Reaction ~ Days * arm + phase + (Days | Subject)", uneven_sleep_frame(), reml=reml)


@cache
def dyestuff():
    return gj.glmm("Yield ~ 1 + (1 | Batch)", example("dyestuff2"))


@cache
def penicillin():
    return gj.glmm("diameter ~ 1 + (1 | plate) + (1 | sample)", example("penicillin"))


@cache
def cbpp(method=None):
    return gj.glmm(HERDS, example("cbpp"), "binomial", method=method or gj.Auto())


@cache
def cbpp_without_herds():
    return gj.glmm(HERDS.removesuffix(" + (1 | herd)"), example("cbpp"), "binomial")


@cache
def salamanders():
    return gj.glmm("count ~ mined + (1 | site)", example("salamanders"), "nbinom2", method=gj.Laplace())


@cache
def separated():
    """No case in the last period."""
    frame = example("cbpp")
    with warnings.catch_warnings(action="ignore", category=gj.FitWarning):
        return gj.glmm(
            HERDS.removesuffix(" + (1 | herd)"),
            frame.assign(incidence=frame.incidence * (frame.period != "p4")),
            "binomial",
        )


SLOPES = gj.Model(
    lambda p, b, row: norm.logpdf(row["y"], (p["beta"] + b) @ jnp.array([1.0, row["day"]]), p["sigma"]),
    lambda p, b: multivariate_normal.logpdf(b, jnp.zeros(2), p["covariance"]),
    effects=np.zeros(2),
    concave=True,
)


def fit_slopes(frame, **options):
    data = gj.group({"y": frame.Reaction, "day": frame.Days}, by=frame.Subject)
    start = {"beta": np.array([250.0, 10.0]), "covariance": np.diag([600.0, 30.0]), "sigma": 25.0}
    constraints = {"covariance": gj.covariance_matrix, "sigma": gj.positive}
    return gj.fit(SLOPES, start, data, gj.Laplace(), constraints=constraints, **options)


@cache
def sleep_by_hand():
    return fit_slopes(example("sleepstudy"))
