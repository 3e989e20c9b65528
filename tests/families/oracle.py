"""Textbook densities in high-precision arithmetic, and derivatives on both sides."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

INVERSE = {
    "identity": lambda x: x,
    "log": mp.exp,
    "sqrt": lambda x: x * x,
    "inverse": lambda x: 1 / x,
    "inverse_squared": lambda x: 1 / mp.sqrt(x),
    "logit": lambda x: 1 / (1 + mp.exp(-x)),
    "probit": mp.ncdf,
    "cloglog": lambda x: -mp.expm1(-mp.exp(x)),
    "cauchit": lambda x: mp.atan(x) / mp.pi + 0.5,
}
TRIALS = 12


def negative_binomial(y, mean, size):
    ways = mp.loggamma(y + size) - mp.loggamma(size) - mp.loggamma(y + 1)
    return ways + y * mp.log(mean / (mean + size)) + size * mp.log(size / (mean + size))


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def gamma(y, shape, scale):
    return (shape - 1) * mp.log(y) - y / scale - shape * mp.log(scale) - mp.loggamma(shape)


def student_t(y, mean, scale, shape):
    df = mp.exp(shape)
    return (
        -log_beta(df / 2, 0.5) - mp.log(scale * mp.sqrt(df)) - (df + 1) / 2 * mp.log1p(((y - mean) / scale) ** 2 / df)
    )


def tweedie(y, mean, phi, shape):
    power = 1 + INVERSE["logit"](shape)
    rate, alpha = mean ** (2 - power) / (phi * (2 - power)), (2 - power) / (power - 1)
    if y == 0:
        return -rate
    peak = y ** (2 - power) / (phi * (2 - power))
    reach, scale = 10 * mp.sqrt(peak / (1 + alpha)) + 25, phi * (power - 1) * mean ** (power - 1)
    counts = range(max(1, int(peak - reach)), int(peak + reach))
    return mp.log(
        sum(mp.exp(j * mp.log(rate) - rate - mp.loggamma(j + 1) + gamma(y, j * alpha, scale)) for j in counts)
    )


# Each takes the response, the inverse link of eta, the dispersion and the unconstrained shape.
DENSITIES = {
    "gaussian": lambda y, m, d, s: mp.log(mp.npdf(y, m, d)),
    "student_t": student_t,
    "lognormal": lambda y, m, d, s: mp.log(mp.npdf(mp.log(y), mp.log(m), d) / y),
    "binomial": lambda y, m, d, s: mp.log(mp.binomial(TRIALS, y) * m**y * (1 - m) ** (TRIALS - y)),
    "beta_binomial": lambda y, m, d, s: (
        mp.log(mp.binomial(TRIALS, y)) + log_beta(y + m * d, TRIALS - y + (1 - m) * d) - log_beta(m * d, (1 - m) * d)
    ),
    "poisson": lambda y, m, d, s: y * mp.log(m) - m - mp.loggamma(y + 1),
    "negative_binomial": lambda y, m, d, s: negative_binomial(y, m, d),
    "negative_binomial1": lambda y, m, d, s: negative_binomial(y, m, m / d),
    "gamma": lambda y, m, d, s: gamma(y, d, m / d),
    "inverse_gaussian": lambda y, m, d, s: -mp.log(2 * mp.pi * d * y**3) / 2 - (y - m) ** 2 / (2 * d * y * m**2),
    "beta": lambda y, m, d, s: (m * d - 1) * mp.log(y) + ((1 - m) * d - 1) * mp.log(1 - y) - log_beta(m * d, d - m * d),
    "tweedie": tweedie,
}


def density(name):
    if not name.startswith("truncated_"):
        return DENSITIES[name]
    base = DENSITIES[name.removeprefix("truncated_")]
    return lambda y, *rest: base(y, *rest) - mp.log(-mp.expm1(base(mp.mpf(0), *rest)))


def exact_derivatives(function, points, digits=45):
    """Orders 0 to 4 of function(t, *point) at t = 0, by central differences; one column per point."""
    with mp.workdps(digits + 40):
        step = mp.mpf("1e-10")
        columns = []
        for point in points:
            values = [function(k * step, *map(mp.mpf, point)) for k in range(-2, 3)]
            stencils = [
                (0, 0, 1, 0, 0),
                (0, -0.5, 0, 0.5, 0),
                (0, 1, -2, 1, 0),
                (-0.5, 1, 0, -1, 0.5),
                (1, -4, 6, -4, 1),
            ]
            columns.append([float(mp.fdot(stencil, values) / step**n) for n, stencil in enumerate(stencils)])
    return np.array(columns).T


def compiled(function, *arguments):
    """Call a function once, spending as little as possible on compiling it."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def derivatives(function, points):
    """The same orders from JAX: three forward passes under one reverse pass."""

    def forward(f):
        def with_next(t):
            values, slopes = jax.jvp(f, (t,), (jnp.ones_like(t),))
            return (*values, slopes[-1])

        return with_next

    def orders(t, *columns):
        values, pull = jax.vjp(forward(forward(forward(lambda t: (function(t, *columns),)))), t)
        return jnp.stack([*values, *pull((0.0, 0.0, 0.0, 1.0))])

    return np.asarray(compiled(jax.vmap(orders), np.zeros(len(points)), *np.array(points, float).T)).T
