"""Log densities and their derivatives to fourth order, against high-precision arithmetic."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from glmm_jax.families import FAMILY_LINKS, POSITIVE, Inputs, censored, define_family, get_family, hurdle, zero_inflated

from .oracle import INVERSE, TRIALS, compiled, density, derivatives, exact_derivatives

HUGE = np.log(1e16)
# (y, eta, log dispersion, shape), with the tails and the limits of each dispersion.
POINTS = {
    "gaussian": [(1.3, 0.4, -0.5, 0), (1e6, 1e6 + 1, 2, 0)],
    "student_t": [(1.3, 0.4, -0.5, 1), (0, 0, 0, -2), (1e4, 0, 0, 1), (2, 0.5, 0.1, 18), (2, 0.5, 0.1, HUGE)],
    "lognormal": [(1.3, 0.4, -0.5, 0), (1e-9, 2, 1, 0)],
    "binomial": [(0, 0, 0, 0), (5, 0.3, 0, 0), (12, 40, 0, 0), (3, -40, 0, 0)],
    "beta_binomial": [(0, 0, 1, 0), (5, 0.3, -4, 0), (12, 30, 2, 0), (3, -30, 2, 0), (4, 0.2, 18, 0), (4, 1, HUGE, 0)],
    "poisson": [(0, 0, 0, 0), (3, 1.5, 0, 0), (2, -800, 0, 0), (0, 20, 0, 0), (1e9, np.log(1e9) + 1e-4, 0, 0)],
    "negative_binomial": [(0, 0, 0, 0), (3, -50, -9, 0), (1e12, 27, 1, 0), *[(39, 4, d, 0) for d in (2, 9, 20, HUGE)]],
    "negative_binomial1": [(0, 0, 0, 0), (3, -200, 1, 0), (1e6, 13.8, 3, 0), (39, 4, -20, 0), (39, 4, -HUGE, 0)],
    "truncated_poisson": [(1, -50, 0, 0), (2, -20, 0, 0), (3, 1, 0, 0), (2000, 7.5, 0, 0)],
    "truncated_negative_binomial": [(1, -50, 0, 0), (3, 1, 0.5, 0), (3, 1, -25, 0), (3, 1, HUGE, 0)],
    "gamma": [(1.3, 0.4, -0.7, 0), (1e-20, 0, -3, 0), (1e3, np.log(1e3) + 1e-5, 20, 0)],
    "inverse_gaussian": [(1.3, 0.4, -0.7, 0), (1e-3, 2, 1, 0)],
    "beta": [(0.3, 0.4, 1, 0), (1e-9, -30, 0, 0), (0.999, 3, -3, 0), (0.5001, 0, 15, 0)],
    "tweedie": [(0, 0.3, 0.5, 1), (1.3, 0.4, 0.7, 1), (1e-6, 0, 0, -1), (9, 2, 0, -4), (5, 1, 1, 4), (900, 6.8, -2, 0)],
}


def assert_derivatives(ours, theirs, points, atol=2e-9, digits=45):
    assert_allclose(derivatives(ours, points), exact_derivatives(theirs, points, digits), rtol=1e-8, atol=atol)


@pytest.mark.parametrize("name", POINTS)
@pytest.mark.slow
def test_derivatives_in_all_parameters(name):
    family = get_family(name)
    trials = TRIALS if family.takes_trials else None

    def ours(t, y, eta, log_dispersion, shape):
        return family.log_density(y, Inputs(eta + t, log_dispersion + 0.7 * t, [shape - 0.4 * t], trials=trials))

    def theirs(t, y, eta, log_dispersion, shape):
        return density(name)(y, INVERSE[family.link.name](eta + t), mp.exp(log_dispersion + 0.7 * t), shape - 0.4 * t)

    assert_derivatives(ours, theirs, POINTS[name])


@pytest.mark.parametrize("name", [name for name in FAMILY_LINKS if name != "ordinal"])
def test_every_link(name):
    y, links = 0.3 if name == "beta" else 3.0, FAMILY_LINKS[name]
    etas = [-0.4 if link == "log" else 0.6 for link in links]
    families = [get_family(name, link) for link in links]
    row = Inputs(0.0, 0.2, [0.5], trials=TRIALS if families[0].takes_trials else None)
    values = compiled(lambda x: [f.log_density(y, row._replace(eta=e)) for f, e in zip(families, x, strict=True)], etas)
    for link, eta, value in zip(links, etas, values, strict=True):
        expected = density(name)(mp.mpf(y), INVERSE[link](mp.mpf(eta)), mp.exp(0.2), 0.5)
        assert_allclose(value, float(expected), rtol=1e-12, err_msg=link)
        assert_allclose(get_family(name, link).link.forward(np.array(float(INVERSE[link](eta)))), eta)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_binary_tails(link):
    def theirs(t, y, eta):
        if link == "cloglog":
            return mp.log(INVERSE[link](eta + t)) if y else -mp.exp(eta + t)
        return mp.log(INVERSE[link]((2 * y - 1) * (eta + t)))

    family = get_family("binomial", link)
    points = [(y, eta) for y in (0, 1) for eta in (-800, -40, -25, -15.1, -14.9, -5, 0, 0.7, 3, 7)]
    assert_derivatives(lambda t, y, eta: family.log_density(y, Inputs(eta + t)), theirs, points)


@pytest.mark.parametrize(
    ("name", "link", "y", "inputs", "expected", "last_digit"),
    [
        ("binomial", "cloglog", 0, Inputs(7.0), -1096.633158, 1e-6),
        ("binomial", "cloglog", 1, Inputs(-800.0), -800, 1e-12),
        ("binomial", "cloglog", 1, Inputs(800.0), 0, 1e-300),
        ("binomial", "probit", 1, Inputs(-40.0), -804.608442, 1e-6),
        ("binomial", "logit", 1, Inputs(40.0), -4.248354255291589e-18, 1e-32),
        ("poisson", "log", 1e12, Inputs(np.log(1e12)), -14.7344490912, 1e-10),
        ("negative_binomial", "log", 39, Inputs(4.0, HUGE), -5.2299103, 1e-7),
    ],
)
def test_known_values(name, link, y, inputs, expected, last_digit):
    assert abs(compiled(get_family(name, link).log_density, y, inputs) - expected) < last_digit


def test_poisson_derivatives_at_a_huge_count():
    family = get_family("poisson")
    found = derivatives(lambda t, y: family.log_density(y, Inputs(jnp.log(y) + t)), [(1e12,)])[:, 0]
    assert_allclose(found[1:], [0, -1e12, -1e12, -1e12], atol=1e-2)


def test_tweedie_with_a_tiny_dispersion_meets_its_saddle_point():
    y, log_phi = 1e6, np.log(1e-6)
    value, slope = compiled(
        jax.value_and_grad(lambda d: get_family("tweedie").log_density(y, Inputs(np.log(y), d, [0.0]))), log_phi
    )
    assert_allclose([value, slope], [-0.5 * (np.log(2 * np.pi * y**1.5) + log_phi), -0.5], atol=1e-8)


def test_tweedie_rows_with_windows_of_any_size():
    ours = jax.jit(lambda y, log_phi, shape: get_family("tweedie").log_density(y, Inputs(0.5, log_phi, [shape])))
    y = np.array([0, 1e-30, 1e-3, 0.4, 1.47, 3, 8, 30, 200])

    @settings(max_examples=8)
    @given(st.floats(-2, 3), st.floats(-9, 3))
    def check(log_phi, shape):
        with mp.workdps(30):
            expected = [float(density("tweedie")(mp.mpf(x), mp.exp(0.5), mp.exp(log_phi), mp.mpf(shape))) for x in y]
        assert_allclose(ours(y, log_phi, shape), expected, rtol=1e-10, atol=1e-10)

    check()


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_ordinal(link):
    family = get_family("ordinal", link)

    def theirs(t, y, eta):
        first = -1 + 0.3 * t
        below = [0, INVERSE[link](first - eta - t), INVERSE[link](first + mp.exp(0.5 - t) - eta - t), 1]
        return mp.log(below[int(y) + 1] - below[int(y)])

    points = [(y, eta) for y in range(3) for eta in (-4 if link == "cloglog" else -20, 0, 0.3, 20)]
    assert_derivatives(
        lambda t, y, eta: family.log_density(y, Inputs(eta + t, shape=[-1 + 0.3 * t, 0.5 - t])),
        theirs,
        points,
        digits=130,
    )


@pytest.mark.parametrize("name", ["gaussian", "lognormal"])
def test_censoring(name):
    family, inf = censored(get_family(name)), np.inf
    scale = (lambda y: y) if name == "gaussian" else (lambda y: mp.log(max(y, 0)))

    def theirs(t, lower, upper, eta):
        sd = mp.exp(0.5 * t)
        if lower == upper:
            return density(name)(lower, INVERSE[family.link.name](eta + t), sd, 0)
        return mp.log(mp.ncdf(scale(upper), eta + t, sd) - mp.ncdf(scale(lower), eta + t, sd))

    def ours(t, lower, upper, eta):
        return family.log_density(jnp.stack([lower, upper]), Inputs(eta + t, 0.5 * t))

    bounds = [(-inf, 1), (0, 2), (1, inf), (1, 2.5), (2, 2), (-inf, inf)]
    assert_derivatives(ours, theirs, [(*b, eta) for b in bounds for eta in (-30, 0.4, 30)], atol=1e-6, digits=250)


@pytest.mark.parametrize(("wrapper", "name"), [(zero_inflated, "poisson"), (hurdle, "poisson"), (hurdle, "gamma")])
def test_extra_zeros(wrapper, name):
    family = wrapper(get_family(name))

    def theirs(t, y, eta, logit):
        zero, rest = INVERSE["logit"](logit - t), (mp.exp(eta + t), mp.mpf(1), 0)
        if wrapper is zero_inflated:
            return mp.log(zero * (y == 0) + (1 - zero) * mp.exp(density(name)(y, *rest)))
        return mp.log(1 - zero) + density(name.replace("poisson", "truncated_poisson"))(y, *rest) if y else mp.log(zero)

    points = [(y, eta, logit) for y in (0, 2) for eta in (-20, 0.5, 8) for logit in (-40, 0, 30)]
    assert_derivatives(lambda t, y, eta, z: family.log_density(y, Inputs(eta + t, zero_logit=z - t)), theirs, points)


@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (get_family("poisson", "identity"), 0.0),
        (get_family("gamma", "inverse"), -1.0),
        (get_family("binomial", "log"), 0.1),
        (zero_inflated(get_family("truncated_poisson", "sqrt")), -1.0),
        (zero_inflated(get_family("poisson", "sqrt")), -1.0),
    ],
)
def test_outside_the_links_domain(family, eta):
    assert compiled(jax.value_and_grad(lambda x: family.log_density(1, Inputs(x, zero_logit=0))), eta) == (-np.inf, 0)


def test_censoring_a_family_of_ones_own():
    def log_density(y, row):
        return -row.eta - y * jnp.exp(-row.eta)

    options = {"link": "log", "support": POSITIVE}
    with pytest.raises(ValueError, match="cdf="):
        censored(define_family("exponential", log_density, **options))
    family = censored(
        define_family("exponential", log_density, cdf=lambda y, row: -jnp.expm1(-y * jnp.exp(-row.eta)), **options)
    )

    def theirs(t, lower, upper):
        rate = mp.exp(-t)
        return mp.log(mp.exp(-rate * lower) * rate if lower == upper else mp.exp(-rate * lower) - mp.exp(-rate * upper))

    points = [(0, 1), (1, 2), (2, 2), (3, np.inf)]
    assert_derivatives(lambda t, *bounds: family.log_density(jnp.stack(bounds), Inputs(t)), theirs, points)


@pytest.mark.parametrize("name", ["beta_binomial", "negative_binomial", "negative_binomial1", "gamma", "beta"])
def test_values_anywhere(name):
    family = get_family(name)
    trials = TRIALS if family.takes_trials else None
    ours = jax.jit(lambda y, eta, log_dispersion: family.log_density(y, Inputs(eta, log_dispersion, trials=trials)))

    @given(st.integers(0, TRIALS), st.floats(-30, 30), st.floats(-30, 30))
    def check(count, eta, log_dispersion):
        y = float(count) if family.support.discrete else (count + 0.3) / (TRIALS + 1)
        with mp.workdps(80):
            expected = density(name)(mp.mpf(y), INVERSE[family.link.name](mp.mpf(eta)), mp.exp(log_dispersion), 0)
        assert_allclose(ours(y, eta, log_dispersion), float(expected), rtol=1e-11, atol=1e-11)

    check()


@pytest.mark.parametrize("name", ["binomial", "beta_binomial"])
def test_a_count_and_its_trials_can_be_estimated(name):
    def exact(y, n):
        p, phi = 1 / (1 + mp.exp(-0.25)), mp.exp(0.5)
        a, b = p * phi, (1 - p) * phi
        kernel = p**y * (1 - p) ** (n - y) if name == "binomial" else mp.beta(y + a, n - y + b) / mp.beta(a, b)
        return mp.log(mp.binomial(n, y) * kernel)

    slopes = jax.jit(jax.grad(lambda x: get_family(name).log_density(x[0], Inputs(0.25, 0.5, trials=x[1]))))
    expected = [float(mp.diff(exact, (3, 9), order)) for order in ((1, 0), (0, 1))]
    assert_allclose(slopes(np.array([3.0, 9.0])), expected, rtol=1e-10)
