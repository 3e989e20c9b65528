"""Lookup, refusals, and what a family tells about a response."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from glmm_jax import families as fam
from glmm_jax.families import Inputs, censored, get_family, hurdle, truncated, zero_inflated

from .oracle import compiled

inf, nan = np.inf, np.nan


def test_one_family_for_every_spelling():
    spellings = {get_family("Negative Binomial"), get_family("nbinom2", "LOG"), get_family("negative_binomial")}
    assert len(spellings) == 1
    assert truncated(get_family("poisson")) is get_family("truncated_poisson")
    assert hurdle(get_family("Gamma")) is zero_inflated(get_family("gamma"))
    assert hurdle(get_family("truncated_poisson")).name == "hurdle_poisson"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_family("poison"), "Did you mean 'poisson'"),
        (lambda: get_family("binomial", "logti"), "Did you mean 'logit'"),
        (lambda: get_family("poisson", "logit"), "no logit link"),
        (lambda: get_family(get_family("poisson"), "sqrt"), "log link built in"),
        (lambda: fam.get_covariance("ar", 2), "Did you mean 'ar1'"),
        (lambda: fam.get_covariance("us", 2).factor(np.ones(2)), r"shape \(3,\)"),
        (lambda: truncated(get_family("gamma")), "no zeros"),
        (lambda: hurdle(get_family("ordinal")), "cannot be added"),
        (lambda: censored(get_family("gamma")), "cannot be censored"),
        (lambda: censored(get_family("gaussian")).invalid([1, 2, 3]), "last axis"),
        (lambda: get_family("poisson").mean(Inputs(0, precision=2)), "no precision"),
        (lambda: get_family("poisson").mean(Inputs(0, trials=2)), "no trials"),
        (lambda: get_family("tweedie").mean(Inputs(0)), "power"),
        (lambda: hurdle(get_family("poisson")).mean(Inputs(0)), "needs zero_logit"),
        (lambda: get_family("ordinal").start([0, 2]), "each with some rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("family", "valid"),
    [
        (get_family("gaussian"), [-1, 0, 0.5, 1, 3]),
        (get_family("poisson"), [0, 1, 3]),
        (get_family("truncated_poisson"), [1, 3]),
        (hurdle(get_family("poisson")), [0, 1, 3]),
        (get_family("binomial"), [0, 1]),
        (get_family("gamma"), [0.5, 1, 3]),
        (get_family("tweedie"), [0, 0.5, 1, 3]),
        (get_family("beta"), [0.5]),
        (zero_inflated(get_family("beta")), [0, 0.5]),
    ],
)
def test_range_of_the_response(family, valid):
    y = np.array([-inf, -1, 0, 0.5, 1, 3, inf, nan])
    assert y[~family.invalid(y)].tolist() == valid


def test_trials_bound_the_successes():
    assert get_family("binomial").invalid([2, 3, 1, 0], [2, 2, 1.5, 0]).tolist() == [False, True, True, False]


def test_censored_bounds():
    family = censored(get_family("lognormal"))
    good = np.array([(0, 2), (-inf, 2), (3, inf), (1, 1), (1, 5), (0, inf)])
    assert not family.invalid(good).any()
    assert family.invalid([(0, 0), (2, 1), (-2, -1), (inf, inf), (nan, 1)]).all()
    assert_allclose(np.exp(family.start(good).eta[:5]), [2, 2, 3, 1, 3])
    assert np.array(family.ends(good)).tolist() == [[1, 1, 0, 0, 0, 1], [0, 0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("family", "trials", "lower", "upper"),
    [
        (get_family("binomial"), [2, 2, 2], [1, 0, 0], [0, 0, 1]),
        (get_family("poisson"), None, [1, 0, 0], [0, 0, 0]),
        (zero_inflated(get_family("poisson")), None, [1, 0, 0], [0, 0, 0]),
        (hurdle(get_family("poisson")), None, [1, 1, 0], [1, 0, 0]),
        (get_family("ordinal"), None, [1, 0, 0], [0, 0, 1]),
        (get_family("gaussian"), None, [0, 0, 0], [0, 0, 0]),
    ],
)
def test_ends_of_the_range(family, trials, lower, upper):
    assert np.array(family.ends([0, 1, 2], trials)).tolist() == [lower, upper]


def test_natural_scale_parameters():
    assert get_family("poisson").describe(0.0, ()) == {}
    assert get_family("tweedie").describe(0.0, [0.0]) == {"phi": 1, "power": 1.5}
    assert_allclose(get_family("ordinal").describe(0.0, [-1.0, 0.0])["thresholds"], [-1, 0])


def test_float32_stays_float32():
    eta = np.float32([0.1, 0.2])
    for name in fam.FAMILY_LINKS:
        assert jax.eval_shape(get_family(name).log_density, 1, Inputs(eta, shape=[0.0])).dtype == np.float32, name


@pytest.mark.parametrize("name", ["binomial", "poisson", "gamma", "inverse_gaussian", "truncated_poisson", "ordinal"])
def test_claims_of_concavity(name):
    families = [family for link in fam.FAMILY_LINKS[name] if (family := get_family(name, link)).log_concave]

    def second_differences(unit):
        etas = [jax.numpy.interp(unit, np.array([0, 1]), np.clip(family.domain, -6, 6)) for family in families]
        values = [f.log_density(1, Inputs(eta, shape=[0.0, 0.0])) for f, eta in zip(families, etas, strict=True)]
        return jax.numpy.diff(jax.numpy.stack(values), 2)

    assert compiled(second_differences, np.linspace(0.01, 0.99, 50)).max() < 1e-12


def test_documented_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert_allclose(scope["exponential"].log_density(2.0, Inputs(0.0)), -2)
    assert all(f"`{name}`" in page for name in fam.FAMILY_LINKS)
