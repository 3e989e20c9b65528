"""Each family's density, moments, distribution function and sampler describe one distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from glmm_jax import families as fam
from glmm_jax.families import Inputs, define_family, get_family, hurdle, zero_inflated
from glmm_jax.families._sampling import as_recipe

from .oracle import compiled

DRAWS = 4000


def bare(name):
    """A built-in family as a user would write it, with only its log density."""
    family = get_family(name)
    return define_family(f"own_{name}", family.log_density, link=family.link, support=family.support)


CASES = [
    *(get_family(name) for name in fam.FAMILY_LINKS),
    get_family("ordinal", "cloglog"),
    zero_inflated(get_family("poisson")),
    zero_inflated(get_family("lognormal")),
    hurdle(get_family("binomial", "probit")),
    hurdle(bare("poisson")),
    bare("gaussian"),
    bare("gamma"),
    bare("beta"),
]


def grid(support):
    """Points, quadrature weights, and every few points a cut with the number of points below it."""
    if support.discrete:
        y = np.arange(support.lower, 10.0 if support.up_to_trials else 4.0 if "level" in support.expected else 120.0)
        return y, np.ones_like(y), y[:12] + 0.25, np.arange(1, y.size + 1)[:12]
    nodes, weights = np.polynomial.legendre.leggauss(12)
    edges = np.linspace(-9, 9, 37) * (1 if np.isinf(support.lower) else 3)
    t, dt = (
        (edges[:-1, None] + np.diff(edges)[0] * (nodes + 1) / 2).ravel(),
        np.tile(weights, 36) * np.diff(edges)[0] / 2,
    )
    if np.isinf(support.lower):
        y, slope, cuts = np.sinh(t), np.cosh(t), np.sinh(edges[1:])
    elif np.isinf(support.upper):
        y, slope, cuts = np.exp(t / 2), np.exp(t / 2) / 2, np.exp(edges[1:] / 2)
    else:
        y, slope, cuts = stats.logistic.cdf(t), stats.logistic.pdf(t), stats.logistic.cdf(edges[1:])
    below = 12 * np.arange(1, 37)
    return (
        (np.append(0, y), np.append(1, slope * dt), cuts, below + 1) if support.atom else (y, slope * dt, cuts, below)
    )


@pytest.mark.parametrize("family", CASES, ids=lambda family: f"{family.name}-{family.link.name}")
@pytest.mark.slow
def test_parts_agree(family):
    shape = {"student_t": [2.0], "tweedie": [-0.7], "ordinal": [-0.5, 0.1, -0.3]}.get(family.name, [])
    narrow = family.dispersion in ("sigma", "scale") or family.name == "inverse_gaussian"
    row = Inputs(0.4, -0.7 if narrow else 0.9, np.array(shape), -0.8, 9 if family.takes_trials else None)
    y, weights, cuts, below = grid(family.support)
    own = "own" in family.name
    count = DRAWS // 16 if own else DRAWS

    recipe = as_recipe(family.sample)

    def parts(row, key):
        draws = family.sample(key, row._replace(eta=jnp.full(count, row.eta)))
        moments = family.mean(row), family.variance(row)
        return family.log_density(y, row), *moments, family.cdf(cuts, row), draws, recipe.parameters(row)

    found = compiled(parts, row, jax.random.key(1))
    log_density, mean, variance, cdf, draws, parameters = jax.tree.map(np.asarray, found)
    mass, tolerance = weights * np.exp(log_density), 1e-4 if own else 1e-8
    assert_allclose([mass.sum(), mass @ y, mass @ (y - mean) ** 2], [1, mean, variance], rtol=tolerance)
    assert_allclose(cdf, np.cumsum(mass)[below - 1], atol=tolerance)
    by_numpy = [] if recipe.needs_key else [recipe.in_numpy(np.random.default_rng(1), parameters, (25 * DRAWS,))]
    for each in [draws, *by_numpy]:
        assert np.abs((each[:, None] <= cuts).mean(0) - cdf).max() < 1.95 / np.sqrt(each.size)  # Kolmogorov's 0.1%
        assert abs(each.mean() - mean) < 4 * np.sqrt(variance / each.size)
        assert not family.invalid(each, row.trials).any()

    start = family.start(draws, row.trials)
    assert start.shape.shape == row.shape.shape
    assert np.isfinite([*start.eta, start.log_dispersion, *start.shape]).all()
    assert (start.zero_logit is not None) == family.takes_zero_logit


def test_truncated_draws_when_almost_all_the_mass_is_at_zero():
    family, row = get_family("truncated_poisson"), Inputs(np.full(50, -45.0))
    draws, mean, cdf = compiled(
        lambda k: (family.sample(k, row), family.mean(row), family.cdf(1, row)), jax.random.key(0)
    )
    assert_allclose([draws, mean, cdf], 1)


@pytest.mark.parametrize(
    ("name", "link", "eta", "expected"),
    [
        ("poisson", "identity", [-1, np.nan, 1e-300, 1e30], [np.nan, np.nan, 0, 1e30]),
        ("negative_binomial1", "identity", [-1, np.nan, 1e-300], [np.nan, np.nan, 0]),
        ("truncated_negative_binomial", "log", [np.nan, -45, -800], [np.nan, 1, 1]),
        ("binomial", "log", [0.1, np.nan, -800, -1e-300], [np.nan, np.nan, 0, 9]),
        ("binomial", "identity", [-0.1, 1.1], [np.nan, np.nan]),
        ("beta_binomial", "probit", [np.nan, -100, 100], [np.nan, 0, 9]),
    ],
)
def test_numpy_draws_at_the_ends_of_the_range(name, link, eta, expected):
    family = get_family(name, link)
    row = Inputs(np.array(eta, float), trials=9 if family.takes_trials else None)
    parameters = jax.tree.map(np.asarray, compiled(family.sample.parameters, row))
    assert_allclose(family.sample.in_numpy(np.random.default_rng(0), parameters, row.rows), expected)


def test_poisson_draws_with_a_huge_mean():
    draws = compiled(get_family("poisson").sample, jax.random.key(0), Inputs(np.full(DRAWS, np.log(1e12))))
    assert stats.kstest((np.asarray(draws) - 1e12) / 1e6, "norm").pvalue > 1e-3


def test_negative_binomial_distribution_function_reaches_poisson():
    y, log_size = np.arange(30.0, 80, 7), np.log([[1e7], [1e9], [1e16]])
    found = compiled(get_family("negative_binomial").cdf, y, Inputs(4.0, log_size))
    assert_allclose(found, np.tile(stats.poisson.cdf(y, np.exp(4)), (3, 1)), atol=2e-6)


@pytest.mark.parametrize("name", ["gaussian", "student_t", "gamma", "inverse_gaussian", "tweedie"])
def test_precision_divides_the_variance(name):
    variances = compiled(get_family(name).variance, Inputs(0.3, 0.2, [2.0], precision=np.array([1, 4])))
    assert_allclose(variances[0], 4 * variances[1])
