"""Each example runs as a new user would run it, and gives the right numbers."""

import runpy
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special, stats

ROOT = Path(__file__).parents[1]

# Theophylline maxima (log likelihood, then log ke, log ka, log clearance, the two SDs and sigma), from an
# independent implementation in R with symbolic derivatives: by Laplace, and with 31 by 31 nodes.
THEOPH_LAPLACE = -177.870206, [-2.458882, 0.479061, -3.226680, 0.653930, 0.167356, 0.707976]
THEOPH_EXACT = -177.739894, [-2.459053, 0.480864, -3.226741, 0.659215, 0.167478, 0.708223]


@contextmanager
def as_a_new_user():
    """In the checkout's root, and in JAX's default 32-bit mode, which the code may switch off as users do."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        with chdir(ROOT):
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.fixture
def run(request, capsys):
    """The variables of the script that the test is named after, and what it printed."""
    with as_a_new_user():
        variables = runpy.run_path(f"examples/{request.node.name.removeprefix('test_')}.py", run_name="__main__")
    return variables, capsys.readouterr().out


def theoph_estimates(params, sds):
    return [*np.log([params["ke"], params["ka"], params["clearance"]]), *sds, params["sigma"]]


def test_every_example_has_a_test():
    assert [path.name for path in ROOT.glob("examples/*.py") if f"test_{path.stem}" not in globals()] == []


def test_toenail(run):
    variables, printed = run
    fits = variables["fits"]
    # glmmTMB's Laplace fit, and the maximum with 201 nodes.
    assert (fits["laplace"].log_likelihood, fits["laplace"].params["sd"]) == pytest.approx((-627.8089, 4.571), abs=1e-3)
    for name in "quadrature", "auto":
        assert (fits[name].log_likelihood, fits[name].params["sd"]) == pytest.approx((-625.3975, 4.007), abs=0.01)
    sampled = fits["importance"]
    assert abs(sampled.log_likelihood + 625.3975) < 4 * sampled.integration_error < 0.2
    assert sampled.params["sd"] == pytest.approx(4.007, abs=0.02)
    assert str(fits["auto"].summary()) in printed


@pytest.mark.slow
def test_salamanders(run):
    variables, printed = run
    assert sorted(path.suffix for path in variables["folder"].iterdir()) == [".fit", ".png"]
    shutil.rmtree(variables["folder"])
    assert (variables["checks"]["p_value"] < 0.05).tolist() == [True, True, False]
    # glmmTMB's nbinom2 fit, by Laplace: the rate ratio and its Wald interval.
    assert variables["ratio"].iloc[0][["estimate", "lower", "upper"]].tolist() == pytest.approx(
        [9.615, 5.513, 16.77], 3e-3
    )
    unmined, mined = variables["surveys"]["estimate"]
    assert unmined / mined == pytest.approx(9.615, 3e-3)
    assert str(variables["fit"].summary()) in printed


def test_theoph(run):
    variables, printed = run
    fit = variables["fit"]
    sds = fit.params["sd"]["ka"], fit.params["sd"]["clearance"]
    assert fit.log_likelihood == pytest.approx(THEOPH_EXACT[0], abs=0.01)
    assert theoph_estimates(fit.params, sds) == pytest.approx(THEOPH_EXACT[1], abs=1e-3)
    assert str(fit.summary()) in printed


def test_gamma_frailty(run):
    variables, printed = run
    fit = variables["fit"]
    exact = variables["closed_form"](fit.params)
    assert abs(fit.log_likelihood - exact) < 2 * fit.integration_error < 0.02
    for name, truth in {"beta": -0.7, "rate": 0.3, "shape": 1.5, "variance": 0.5}.items():
        assert abs(fit.params[name] - truth) < 3 * fit.standard_errors[name]
    assert f"{exact:.4f}" in printed


@pytest.mark.slow
def test_ode(run):
    variables, printed = run
    fit = variables["fit"]
    assert fit.log_likelihood == pytest.approx(THEOPH_LAPLACE[0], abs=1e-3)
    assert theoph_estimates(fit.params, fit.params["sd"]) == pytest.approx(THEOPH_LAPLACE[1], abs=1e-3)
    assert str(fit.summary()) in printed


@pytest.mark.slow
def test_neural_network(run):
    variables, printed = run
    assert variables["sd"] == pytest.approx(1.5, abs=0.15)
    assert variables["rmse"] < 0.3  # the true logit has an SD of 1.9
    assert f"{variables['rmse']:.2f}" in printed


@pytest.mark.slow
def test_nuts(run):
    """Against the posterior found without the library: herds on a fine grid, parameters by importance sampling."""
    variables, printed = run
    samples, frame = variables["mcmc"].get_samples(), variables["frame"]
    chain = np.column_stack([samples["beta"], np.log(samples["sd"])])
    proposal = stats.multivariate_t(chain.mean(0), np.cov(chain.T), df=5, seed=0)
    points = proposal.rvs(4000)
    beta, sd, grid = points[:, :4], np.exp(points[:, 4]), np.linspace(-6, 6, 97)
    log_weights = stats.norm.logpdf(beta, 0, 5).sum(1) + stats.halfnorm.logpdf(sd, 0, 2) + np.log(sd)
    for rows in frame.groupby("herd").indices.values():
        eta = (beta @ variables["x"][rows].T)[..., None] + sd[:, None, None] * grid
        cases, size = (frame[name].to_numpy()[rows, None] for name in ("incidence", "size"))
        log_weights += special.logsumexp((cases * eta - size * np.logaddexp(0, eta)).sum(1) - grid**2 / 2, axis=1)
    weights = special.softmax(log_weights - proposal.logpdf(points))
    mean = weights @ points
    spread = np.sqrt(weights @ (points - mean) ** 2)
    assert (chain.mean(0) - mean) / spread == pytest.approx(0, abs=0.2)
    assert chain.std(0) == pytest.approx(spread, rel=0.15)
    assert "Number of divergences: 0" in printed
