"""`Auto` reaches its tolerance, or says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, t
from scipy import special, stats

import glmm_jax as gj
from tests.fitting import catalogue as c


def test_a_budget_that_stops_it_short_is_reported():
    with pytest.warns(gj.FitWarning, match="budget"):
        fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), gj.Auto(budget=1908 * 10), constraints=c.POSITIVE)
    assert fit.method == gj.Quadrature(7) and "budget" in fit.summary()
    with pytest.warns(gj.FitWarning, match="budget"):
        fit = gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), gj.Auto(budget=1), constraints=c.POSITIVE)
    assert fit.method == gj.Laplace() and np.isnan(fit.integration_error)


def test_a_looser_tolerance_takes_fewer_nodes():
    loose, default = (
        gj.fit(c.LOGISTIC, c.TOENAIL_START, c.toenail(), method, constraints=c.POSITIVE)
        for method in (gj.Auto(tolerance=2), gj.Auto())
    )
    assert loose.method.nodes < default.method.nodes
    assert abs(loose.log_likelihood - default.log_likelihood) < 2 * loose.integration_error


def test_three_nodes_do_not_vouch_for_laplace_on_counts():
    rng = np.random.default_rng(0)
    y = rng.poisson(rng.gamma(8, 1 / 8, (300, 1)) * np.full(4, 20))
    data = gj.group(y.ravel(), np.arange(1200) // 4)
    fit = gj.fit(c.FRAILTY, {"log_rate": 0.0, "shape": 1.0}, data, constraints={"shape": gj.positive})
    shape, totals = fit.params["shape"], y.sum(1)
    exact = stats.nbinom(shape, shape / (shape + 4 * np.exp(fit.params["log_rate"]))).logpmf(totals)
    exact += stats.multinomial.logpmf(y, totals, [0.25] * 4)
    assert abs(fit.log_likelihood - exact.sum()) < 2 * fit.integration_error < 0.01


def test_probabilities_that_round_to_one_at_far_nodes_do_no_harm():
    def row(params, b, row):
        return jax.scipy.stats.bernoulli.logpmf(row["y"], jax.nn.sigmoid(row["x"] @ params["beta"] + b[0]))

    fit = gj.fit(gj.Model(row, c.normal_effects, np.zeros(1)), c.TOENAIL_START, c.toenail(), constraints=c.POSITIVE)
    assert fit.log_likelihood == pytest.approx(-625.3975, abs=1e-3)


def test_heavy_tailed_effects_switch_grid():
    rng = np.random.default_rng(0)
    y = rng.random((200, 3)) < special.expit(1.5 * rng.standard_t(3, (200, 1)))
    model = gj.Model(c.logistic_row, lambda params, b: t.logpdf(b[0], 3, 0, params["sd"]), np.zeros(1))
    data = gj.group({"x": np.ones((600, 1)), "y": y.ravel()}, by=np.arange(600) // 3)
    fit = gj.fit(model, {"beta": np.zeros(1), "sd": 1.0}, data, constraints=c.POSITIVE)
    chance = special.expit(fit.params["beta"] + fit.params["sd"] * stats.t(3).ppf((np.arange(200_000) + 0.5) / 200_000))
    exact = np.log([np.mean(chance**k * (1 - chance) ** (3 - k)) for k in range(4)])[y.sum(1)].sum()
    assert fit.method.grid == "sinh"
    assert abs(fit.log_likelihood - exact) < 0.01


def test_two_modes_are_noticed_named_and_integrated():
    y = np.vstack([8 * np.random.default_rng(0).normal(size=(11, 1)) + [-1, -0.3, 0.3, 1], [0, 0, 8, 8]])
    model = gj.Model(lambda params, b, row: t.logpdf(row, 3, params["mean"] + b[0]), c.normal_effects, np.zeros(1))
    data = gj.group(y.ravel(), by=np.repeat([*"abcdefghijk", "odd one"], 4))
    for method in (gj.Laplace(), gj.Auto()):
        with pytest.warns(gj.FitWarning, match="subject 'odd one' have more than one mode"):
            fit = gj.fit(model, {"mean": 0.0, "sd": 5.0}, data, method, constraints=c.POSITIVE)
    b, step = np.linspace(-40, 40, 8001, retstep=True)
    heights = stats.t(3).logpdf(y[..., None] - fit.params["mean"] - b).sum(1) + stats.norm.logpdf(
        b, 0, fit.params["sd"]
    )
    assert fit.log_likelihood == pytest.approx(special.logsumexp(heights, axis=1, b=step).sum(), abs=0.01)


def test_a_far_higher_mode_replaces_the_first_one_found():
    y = np.vstack([np.random.default_rng(0).normal(size=(11, 6)), [0, 0, 12, 12, 12, 12]])
    model = gj.Model(
        lambda params, b, row: t.logpdf(row, 3, params["mean"] + b[0]),
        lambda _, b: norm.logpdf(b[0], 0, 10),
        np.zeros(1),
    )
    data = gj.group(y.ravel(), by=np.arange(72) // 6)
    assert gj.integrate(model, {"mean": 0.0}, data).mode[-1, 0] < 2
    fit = gj.fit(model, {"mean": 0.0}, data, gj.Laplace())
    assert fit.modes[-1, 0] + fit.params["mean"] == pytest.approx(12, abs=0.5)


@pytest.mark.slow
def test_many_effects_use_sampling():
    # Eight independent effects, so the exact answer is that of eight times as many subjects with one each.
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(0.8 * rng.normal(size=(20, 8)))).astype(float)

    def row(params, b, y):
        eta = params["mean"] + b
        return (y * eta - jnp.exp(eta) - jax.scipy.special.gammaln(y + 1)).sum()

    start = {"mean": 0.0, "sd": 1.0}
    many, one = (gj.Model(row, c.normal_effects, np.zeros(q), concave=True) for q in (8, 1))
    fit = gj.fit(many, start, gj.group(y, np.arange(20)), gj.Auto(key=jax.random.key(3)), constraints=c.POSITIVE)
    exact = gj.fit(one, start, gj.group(y.ravel(), np.arange(160)), gj.Quadrature(31), constraints=c.POSITIVE)
    assert isinstance(fit.method, gj.Importance)
    assert abs(fit.log_likelihood - exact.log_likelihood) < 4 * fit.integration_error < 0.5
    assert np.abs((c.flat(fit.params) - c.flat(exact.params)) / c.flat(exact.standard_errors)).max() < 0.04


@pytest.mark.slow
def test_many_gaussian_effects_stay_with_laplace():
    y = 2 * np.random.default_rng(0).normal(size=(20, 12))
    model = gj.Model(lambda _, b, y: norm.logpdf(y, b).sum(), c.normal_effects, np.zeros(12))
    fit = gj.fit(model, {"sd": 1.0}, gj.group(y, np.arange(20)), constraints=c.POSITIVE)
    assert fit.method == gj.Laplace() and 0 < fit.integration_error < 1e-3
    assert fit.params["sd"] == pytest.approx(np.sqrt(np.mean(y**2) - 1), rel=1e-6)


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"budget": -1}, {"tolerance": "tight"}, {"key": 3}])
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        gj.Auto(**options)
