"""Nested and crossed effects against dense algebra over all of them, and against brute-force integration."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import glmm_jax as gj
from tests.engine.joint_models import PARAMS, dense_laplace, differences, model_of, rows_for

RNG = np.random.default_rng(0)
FINE = RNG.integers(25, size=90)
DESIGNS = {
    "nested": ({"a": FINE // 9, "b": FINE // 3, "c": np.arange(90)}, {"a": 1, "b": 2, "c": 1}),
    "crossed": ({"s": RNG.integers(12, size=90), "i": RNG.integers(5, size=90)}, {"s": 1, "i": 1}),
    "mixed": (
        {"a": FINE // 5, "b": FINE, "i": RNG.integers(3, size=90) + FINE // 10 * 3, "j": FINE % 2 + FINE // 10 * 2},
        {"a": 1, "b": 1, "i": 2, "j": 1},
    ),
    "wide": ({"s": RNG.integers(8, size=90), "i": RNG.integers(3, size=90)}, {"s": 5, "i": 2}),
}


@cache
def problem(name):
    by, sizes = DESIGNS[name]
    model, rows = model_of(sizes), rows_for(90)
    return model, gj.group(rows, by), dense_laplace(model, rows, by)


@pytest.mark.parametrize(
    "name", ["crossed", *(pytest.param(n, marks=pytest.mark.slow) for n in DESIGNS if n != "crossed")]
)
def test_value_and_gradient_match_dense_laplace(name):
    model, data, dense = problem(name)
    value, gradient = jax.jit(jax.value_and_grad(lambda p, data: gj.log_marginal(model, p, data)))(PARAMS, data)
    assert value == pytest.approx(dense(PARAMS)[0], abs=1e-9)
    np.testing.assert_allclose(gradient, differences(lambda p: dense(p)[0], PARAMS), atol=1e-8)


@pytest.mark.parametrize("name", ["nested", "crossed"])
@pytest.mark.slow
def test_hessian_matches_dense_laplace(name):
    model, data, dense = problem(name)
    hessian = jax.jit(jax.hessian(lambda p: gj.log_marginal(model, p, data)))(PARAMS)
    expected = differences(lambda p: differences(lambda p: dense(p)[0], p, 3e-3), PARAMS, 3e-3)
    np.testing.assert_allclose(hessian, expected, atol=1e-6)


@pytest.mark.slow
def test_modes_variances_and_draws_match_dense_algebra():
    model, data, dense = problem("mixed")
    _, modes, inverse = dense(PARAMS)
    post = gj.posterior(model, PARAMS, data)
    first = 0
    for name, mode in modes.items():
        levels, q = mode.shape
        blocks = inverse[first : first + mode.size, first : first + mode.size].reshape(levels, q, levels, q)
        np.testing.assert_allclose(post.mean[name], mode, atol=1e-9)
        np.testing.assert_allclose(post.covariance[name], np.einsum("iaib->iab", blocks), atol=1e-9)
        first += mode.size
    draws = np.concatenate([x.reshape(20_000, -1) for x in post.sample(jax.random.key(0), 20_000).values()], axis=1)
    sd = np.sqrt(np.diag(inverse))
    assert np.abs((np.cov(draws.T) - inverse) / sd / sd[:, None]).max() < 0.04


@pytest.mark.slow
def test_a_failed_component_leaves_the_others_alone():
    (by, _), (model, data, _) = DESIGNS["mixed"], problem("mixed")
    rows = rows_for(90)
    rows["y"][np.argmax(FINE < 10)] = np.nan
    with pytest.warns(gj.IntegrationWarning, match=r"rows\['y'\] holds NaN for subject 0\b"):
        broken = gj.posterior(model, PARAMS, gj.group(rows, by))
    assert broken.ok.tolist() == [False, True, True]
    for name, whole in gj.posterior(model, PARAMS, data).covariance.items():
        expected = np.where((data.subject_of[name] > 0)[:, None, None], whole, np.nan)
        np.testing.assert_allclose(broken.covariance[name], expected, rtol=1e-12)


@pytest.mark.parametrize(("name", "method"), [("nested", gj.Quadrature(3)), ("mixed", gj.Laplace())])
def test_export_for_cuda_has_no_host_callback(name, method, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model, data, _ = problem(name)
    run = jax.jit(jax.value_and_grad(lambda params: gj.log_marginal(model, params, data, method)))
    text = jax.export.export(run, platforms=["cuda"])(PARAMS).mlir_module()
    assert "stablehlo.while" in text and not re.search(r"custom_call @\w*(callback|lapack)", text)


def binary_tree():
    """Three levels of small binary groups with large variances, where Laplace is poor."""
    pupil = np.repeat(np.arange(12), [1, 2, 3, 2] * 3)
    by = {"school": pupil // 5, "class": pupil // 5 * 10 + pupil % 5 // 2, "pupil": pupil}
    y = np.random.default_rng(1).integers(2, size=len(pupil)).astype(float)

    def log_likelihood(params, b, y):
        return jax.nn.log_sigmoid((2 * y - 1) * (params[0] + b["school"] + b["class"] + b["pupil"]))

    densities = {name: lambda p, b, k=k: jax.scipy.stats.norm.logpdf(b, 0, p[k]) for k, name in enumerate(by, 1)}
    return gj.Model(log_likelihood, densities, dict.fromkeys(by, 0.0)), by, y


def by_trapezoids(params, by, y, tilt=lambda name, label, b: 0):
    """Each school's log likelihood on a fixed grid, with axes for school, class and pupil."""
    z, step = np.linspace(-7, 7, 57, retstep=True)

    def integral(names, rows, eta):
        if not names:
            return sum(-np.logaddexp(0, (1 - 2 * outcome) * eta) for outcome in y[rows])[None]
        b, parts = z * params[4 - len(names)], []
        for label in np.unique(by[names[0]][rows]):
            inner = integral(names[1:], rows & (by[names[0]] == label), eta[..., None] + b).sum(0)
            parts.append(logsumexp(inner + norm.logpdf(z) + np.log(step) + tilt(names[0], label, b), -1))
        return np.array(parts)

    return integral(list(by), np.ones(len(y), bool), np.array(params[0]))


TREE_PARAMS = np.array([0.4, 1.2, 1.5, 2.0])


def test_nested_quadrature_matches_brute_force():
    model, by, y = binary_tree()
    data = gj.group(y, by)
    value, gradient = jax.value_and_grad(lambda p: gj.log_marginal(model, p, data, gj.Quadrature(31)))(TREE_PARAMS)
    assert value == pytest.approx(by_trapezoids(TREE_PARAMS, by, y).sum(), abs=1e-5)
    np.testing.assert_allclose(gradient, differences(lambda p: by_trapezoids(p, by, y).sum(), TREE_PARAMS), atol=1e-4)
    laplace = float(gj.log_marginal(model, TREE_PARAMS, data))
    assert abs(laplace - value) > 0.1
    assert gj.log_marginal(model, TREE_PARAMS, data, gj.Quadrature(1)) == pytest.approx(laplace, abs=1e-10)


@pytest.mark.slow
def test_nested_posterior_means_match_brute_force():
    model, by, y = binary_tree()
    post = gj.posterior(model, TREE_PARAMS, gj.group(y, by), gj.Quadrature(31))
    for wanted in by:

        def tilted(t, wanted=wanted):
            return by_trapezoids(TREE_PARAMS, by, y, lambda name, at, b: t[0] * b * (name == wanted and at == 0)).sum()

        assert post.mean[wanted][0] == pytest.approx(differences(tilted, np.zeros(1))[0], abs=1e-4)
        variance = (tilted([0.01]) - 2 * tilted([0]) + tilted([-0.01])) / 1e-4
        assert post.covariance[wanted][0, 0, 0] == pytest.approx(variance, abs=1e-3)


@pytest.mark.slow
def test_nested_sampling_is_within_its_stated_error():
    model, by, y = binary_tree()
    data, exact = gj.group(y, by), by_trapezoids(TREE_PARAMS, by, y)
    runs = [gj.integrate(model, TREE_PARAMS, data, gj.Importance(64, jax.random.key(k))) for k in range(60)]
    errors, stated = np.array([out.log_likelihood - exact for out in runs]), np.array([o.standard_error for o in runs])
    assert np.sqrt(np.mean(errors**2) / np.mean(stated**2)) == pytest.approx(1, abs=0.25)
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(errors.size)


@pytest.mark.slow
def test_points_follow_a_parent_that_many_children_pull_from_the_joint_mode():
    rng, child = np.random.default_rng(0), np.arange(8000) // 2
    y = rng.binomial(1, 1 / (1 + np.exp(-1.5 - 2 * rng.normal(size=4000)[child]))).astype(float)
    normal = jax.scipy.stats.norm.logpdf
    model = gj.Model(
        lambda p, b, y: jax.nn.log_sigmoid((2 * y - 1) * (p[0] + b["top"] + b["child"])),
        {"top": lambda p, b: normal(b, 0, p[1]), "child": lambda p, b: normal(b, 0, p[2])},
        {"top": 0.0, "child": 0.0},
    )
    data, params = gj.group(y, {"top": child // 2000, "child": child}), np.array([1.0, 0.5, 2.0])

    def exact(p):
        """A pair has 0, 1 or 2 successes."""
        (top, step), (z, dz) = np.linspace(-1, 2, 601, retstep=True), np.linspace(-8, 8, 161, retstep=True)
        chance = 1 / (1 + np.exp(-p[0] - top[:, None] - p[2] * z))
        pairs = np.log([chance**k * (1 - chance) ** (2 - k) @ norm.pdf(z) * dz for k in range(3)])
        counts = np.array([np.bincount(successes) for successes in y.reshape(2, -1, 2).sum(2).astype(int)])
        return logsumexp(counts @ pairs + norm.logpdf(top, 0, p[1]), 1, step).sum()

    value, gradient = jax.value_and_grad(lambda p: gj.log_marginal(model, p, data, gj.Quadrature(21)))(params)
    assert float(value) == pytest.approx(exact(params), abs=2e-3)
    np.testing.assert_allclose(gradient, differences(exact, params), atol=0.02)


@pytest.mark.slow
def test_the_gradient_of_a_coarse_nested_rule_is_that_of_its_value():
    row = np.arange(40)
    model, data = model_of({"a": 1, "b": 1}), gj.group(rows_for(40), {"a": row // 10, "b": row // 2})
    evaluate = jax.jit(jax.value_and_grad(lambda p: gj.log_marginal(model, p, data, gj.Quadrature(2))))
    np.testing.assert_allclose(evaluate(PARAMS)[1], differences(lambda p: evaluate(p)[0], PARAMS), atol=1e-8)


@pytest.mark.slow
def test_a_crossed_gaussian_fit_on_a_constrained_scale_has_the_closed_form():
    """Lognormal effects on `positive` make a linear model for log y; a sparse design is formed pair by pair."""
    rng = np.random.default_rng(2)
    by = {"s": np.arange(900) // 2, "i": rng.integers(300, size=900)}
    log_y = 1 + 0.7 * rng.normal(size=450)[by["s"]] + 0.5 * rng.normal(size=300)[by["i"]] + 0.4 * rng.normal(size=900)
    normal = jax.scipy.stats.norm.logpdf
    model = gj.Model(
        lambda p, b, y: normal(y, p["mean"] + jnp.log(b["s"]) + b["i"], p["sd"][0]),
        {"s": lambda p, b: normal(jnp.log(b), 0, p["sd"][1]) - jnp.log(b), "i": lambda p, b: normal(b, 0, p["sd"][2])},
        {"s": 1.0, "i": 0.0},
        support={"s": gj.positive},
    )
    fit = gj.fit(model, {"mean": 0.0, "sd": np.ones(3)}, gj.group(log_y, by), constraints={"sd": gj.positive})

    def closed_form(x):
        same = [np.eye(900), *(labels[:, None] == labels for labels in by.values())]
        covariance, residuals = sum(sd**2 * k for sd, k in zip(x[1:], same, strict=True)), log_y - x[0]
        return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + residuals @ np.linalg.solve(covariance, residuals)) / 2

    best = np.append(fit.params["mean"], fit.params["sd"])
    assert fit.converged and fit.log_likelihood == pytest.approx(closed_form(best), abs=1e-8)
    assert np.abs(differences(closed_form, best) * np.sqrt(np.diag(fit.covariance))).max() < 1e-3
    assert fit.modes["s"].shape == (450,) and (fit.modes["s"] > 0).all()
    assert "the only rule for crossed factors" in fit.summary() and not fit.notes
