"""Ragged data with weights, a table of subjects and subjects without rows, and what is computed from them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import glmm_jax as gj

PARAMS = {"beta": np.array([0.2, -0.4]), "age": np.array(0.3), "log_sd": np.array(-0.3)}
SAMPLING = gj.Importance(64)


def log_likelihood(params, b, row, subject):
    eta = row["x"] @ params["beta"] + params["age"] * subject["age"] + b
    return row["y"] * eta - jnp.exp(eta)


def log_density(params, b, subject):
    return norm.logpdf(b, 0.0, jnp.exp(params["log_sd"]))


def serial_likelihood(params, b, rows, mask, subject):
    """Each count depends on the one before, so the order of a subject's rows matters."""
    before = jnp.log1p(jnp.concatenate([jnp.zeros(1), rows["y"][:-1]]))
    terms = jax.vmap(log_likelihood, (None, 0, 0, None))(params, b + 0.1 * before, rows, subject)
    return jnp.where(mask, terms, 0).sum()


MODEL = gj.Model(log_likelihood, log_density, 0.0)
SERIAL = gj.Model.per_subject(serial_likelihood, log_density, 0.0)
SAMPLER = gj.Sampler(
    "y",
    lambda key, params, b, row, subject: row["y"] + jax.random.bernoulli(key, jax.nn.sigmoid(b)),
    lambda key, params, subject: jax.random.normal(key),
)


def ragged(n_subjects=41, keep=lambda number: number >= 0, longest=70):
    """The arguments of `group`, for the subjects whose numbers `keep` accepts. Rows are shuffled."""
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 9, n_subjects)
    counts[1::9], counts[0] = 0, longest
    labels = np.array([f"s{k}" for k in rng.permutation(n_subjects)], object)
    age, weights, b = rng.normal(size=n_subjects), rng.uniform(0.5, 2, n_subjects), rng.normal(0, 0.7, n_subjects)
    weights[2::17] = 0
    subject = rng.permutation(np.repeat(np.arange(n_subjects), counts))
    x = np.column_stack([np.ones(len(subject)), rng.normal(size=len(subject))]).astype(np.float32)
    y = rng.poisson(np.exp(x @ PARAMS["beta"] + (0.3 * age + b)[subject])).astype(np.uint8)
    rows, own = keep(subject), keep(np.arange(n_subjects))
    return {
        "rows": {"x": x[rows], "y": y[rows]},
        "by": labels[subject[rows]],
        "subjects": {"age": dict(zip(labels[own], age[own], strict=True))},
        "weights": dict(zip(labels[own], weights[own], strict=True)),
    }


def value_and_gradient(data, model=MODEL, method=SAMPLING):
    return jax.jit(jax.value_and_grad(lambda params, data: gj.log_marginal(model, params, data, method)))(PARAMS, data)


def facts(fit):
    """Standard errors are differences of gradients, which magnify their rounding: `assert_same_fit` allows for it."""
    return {
        "exact": (fit.params, fit.log_likelihood, fit.modes, fit.converged, fit.n_obs),
        "differenced": (fit.standard_errors, fit.integration_error),
        "text": (str(fit.method), fit.notes, fit.data.labels.tolist()),
    }


def assert_same(found, expected, rtol=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if b.dtype.kind == "f":
            assert_allclose(a, b, rtol=rtol, atol=rtol / 100, strict=True)
        else:
            assert_array_equal(a, b, strict=True)


def assert_same_fit(found, expected):
    assert_same(found["exact"], expected["exact"])
    assert_same(found["differenced"], expected["differenced"], rtol=1e-8)
    assert found["text"] == expected["text"]
