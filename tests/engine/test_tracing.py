"""Traced and unrolled programs compute what their functions do; the fast logarithms agree with mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from glmm_jax.engine.fast_math import REPLACEMENTS
from glmm_jax.engine.tracing import trace

CONSTANT = np.arange(9.0).reshape(3, 3) / 7


def solve(**options):
    return lambda a, b: lax.linalg.triangular_solve(jnp.tanh(a) + 3 * np.eye(3), b, **options)


# Each maps two 3 × 3 matrices to a third.
OPERATIONS = [
    lambda a, b: a @ b.T,
    lambda a, b: a * 1 + b[1] - CONSTANT,
    lambda a, b: a / (1 + b[:, :1] ** 2),
    lambda a, b: jnp.einsum("ij,ik->ijk", a, b).sum(1) + jnp.einsum("ji,ij", a, b),
    lambda a, b: jnp.einsum("ij,kj->jik", a, b)[1],
    lambda a, b: jnp.where(a > b.T + 0.1, a, -b),
    lambda a, b: jnp.concatenate([a[::2], b[1:2]])[:, ::-1],
    lambda a, b: jnp.stack(jnp.unstack(a, axis=1)) + jnp.stack([b[0], a[2], b[1]], axis=1),
    lambda a, b: jnp.hstack(jnp.split(a, [1], axis=1)[::-1]),
    lambda a, b: lax.reshape(a, (3, 3), (1, 0)) + b.ravel()[::-1].reshape(3, 3),
    lambda a, b: a.max(0) + jnp.sin(b).prod(1, keepdims=True) + a.sum(()),
    lambda a, b: jax.nn.softplus(a) + jax.nn.logsumexp(b, axis=1),
    lambda a, b: jnp.log(1 + a**2) + jnp.log1p(b**2) + lax.lgamma(2 + jnp.cos(a)),
    lambda a, b: a.at[1].set(b[2]).cumsum(0),
    lambda a, b: a[np.array([2, 0, 0])] * (b > 0).sum(0),
    lambda a, b: jax.vmap(jnp.outer, (1, 0), 2)(a, b)[0],
    lambda a, b: lax.scan(lambda carry, row: (jnp.sin(carry + row),) * 2, a[0], b)[1],
    lambda a, b: lax.cond(a[0, 0] > 0, jnp.sin, jnp.cos, b),
    *(solve(left_side=k & 1 > 0, lower=k & 2 > 0, transpose_a=k & 4 > 0, unit_diagonal=k in (3, 4)) for k in range(8)),
]
MATRICES = tuple(np.random.default_rng(0).normal(size=(2, 3, 3)))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.slow
def test_each_operation_and_its_derivative(operation):
    traced = trace(operation, *MATRICES, unroll=(0, 1))
    both = jax.jit(lambda x: [jax.jvp(f, x, x[::-1]) for f in (traced, operation)])
    assert_allclose(*both(MATRICES), atol=1e-13)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=5),
    st.sets(st.integers(0, 1)),
    st.integers(0, 1),
)
@pytest.mark.slow
def test_random_programs_whole_and_in_stages(steps, unroll, late):
    def function(*arguments):
        values = list(map(jnp.asarray, arguments))
        for operation, i, j in steps:
            values.append(jnp.sin(operation(values[-1 - i % len(values)], values[j % len(values)])))
        return values[-1]

    traced, expected = trace(function, *MATRICES, unroll=unroll), function(*MATRICES)
    assert_allclose(traced(*MATRICES), expected, atol=1e-11)
    first, rest = traced.program.split([traced.arguments[late]])
    early = first.stage({**traced.captured, traced.arguments[1 - late]: MATRICES[1 - late]})
    assert_allclose(rest({**early, traced.arguments[late]: MATRICES[late]})[0], expected, atol=1e-11)


def test_programs_are_equal_exactly_when_their_code_is():
    programs = [[trace(f, *MATRICES).program for f in OPERATIONS] for _ in range(2)]
    assert [[a == b for a in programs[0]] for b in programs[1]] == np.eye(len(OPERATIONS), dtype=bool).tolist()


_RNG = np.random.default_rng(0)
WIDE, SMALL = 10 ** _RNG.uniform(-300, 300, 300), _RNG.choice([-1, 1], 300) * 10 ** _RNG.uniform(-15, 0, 300)


@pytest.mark.parametrize(
    ("name", "exact", "x", "rtol", "atol"),
    [
        ("log", mpmath.log, [WIDE, 1 + SMALL, _RNG.uniform(0.5, 3, 300)], 6e-16, 0),
        ("log1p", mpmath.log1p, [WIDE, SMALL, np.abs(SMALL) - 1, _RNG.uniform(-1, 3, 300)], 6e-16, 0),
        ("exp", mpmath.exp, [SMALL, _RNG.uniform(-3, 3, 300), _RNG.uniform(-707, 709.7, 300)], 6e-16, 0),
        (
            "expm1",
            mpmath.expm1,
            [SMALL, 1 / WIDE[WIDE > 1], _RNG.uniform(-3, 3, 900), _RNG.uniform(-800, 709.7, 300)],
            1e-15,
            0,
        ),
        ("lgamma", mpmath.loggamma, [WIDE, SMALL, 1 + SMALL, 2 + SMALL, _RNG.uniform(-30, 30, 900)], 1e-14, 1e-14),
    ],
)
def test_fast_math_against_mpmath(name, exact, x, rtol, atol):
    x = np.concatenate(x)
    with mpmath.workdps(40):
        expected = [float(mpmath.re(exact(value))) for value in x.tolist()]
    assert_allclose(REPLACEMENTS[name](x), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("name", "exact", "x"),
    [
        ("log", np.log, [0.0, -0.0, -1, 1, np.inf, -np.inf, np.nan]),
        ("log1p", np.log1p, [0.0, -1, -2, np.inf, -np.inf, np.nan]),
        ("exp", np.exp, [0.0, -0.0, 709.79, 710, 1e300, -746, -1e300, np.inf, -np.inf, np.nan]),
        ("expm1", np.expm1, [0.0, 709.79, 710, 1e300, -50, -746, -1e300, np.inf, -np.inf, np.nan]),
        ("lgamma", special.gammaln, [0.0, -1, -7, -1e20, 1, 2, 1e308, np.inf, np.nan]),
    ],
)
def test_fast_math_at_special_values(name, exact, x):
    with np.errstate(all="ignore"):
        assert_array_equal(REPLACEMENTS[name](np.array(x)), exact(x))


def test_an_overflow_in_exp_is_not_divided_away():
    def logistic(x):
        return REPLACEMENTS["exp"](x) / (1 + REPLACEMENTS["exp"](x))

    assert_array_equal(jax.jit(logistic)(np.array([700.0, 709.9, 720.0])), [1, np.nan, np.nan])
