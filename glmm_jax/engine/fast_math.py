"""Double-precision logarithms and exponentials that vectorise on a CPU.

XLA may call the C library for these one element at a time, which makes them the main cost of most likelihoods. These
are plain arithmetic and stand in for the primitives in traced models. They are good to a few units in the last
place, and log Γ to 1e-14 times its size or 1, whichever is larger.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from glmm_jax.engine.backend import on_cpu

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_TWO_52_BITS = int(np.float64(2.0**52).view(np.int64))
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10  # k times the first is exact
_LOG_LARGEST = math.log(np.finfo(np.float64).max)
_PADE = [math.comb(6, k) / math.perm(12, k) for k in range(7)]
_ATANH = [2 / (2 * k + 1) for k in range(1, 10)]
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
_SINC = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]


def polynomial(coefficients: Sequence[Any], x: jax.Array) -> jax.Array:
    """Σ c_k x^k, with even and odd terms apart, which halves the chain of dependent operations."""
    square = x * x
    even, odd = (coefficients[first::2][::-1] for first in (0, 1))
    sums = []
    for part in (even, odd):
        total = part[0]
        for coefficient in part[1:]:
            total = total * square + coefficient
        sums.append(total)
    return sums[0] + x * sums[1]


def _log_of_positive(x: jax.Array, exact_offset: jax.Array | None = None) -> jax.Array:
    """With x = 2^e (1 + f) and s = f / (2 + f), log x = e log 2 + 2 atanh s. `exact_offset` is x - 1 unrounded."""
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    f = lax.bitcast_convert_type(bits - (exponent << 52), np.float64) - 1
    if exact_offset is not None:
        f = lax.select(exponent == 0, exact_offset, f)
    s = f / (2 + f)
    # Older processors cannot convert a vector of 64-bit integers, but they can borrow a mantissa.
    e = lax.bitcast_convert_type(exponent + (_TWO_52_BITS + 1024), np.float64) - (2.0**52 + 1024)
    return e * math.log(2) + (2 * s + s * (s * s) * polynomial(_ATANH, s * s))


def _log(x: jax.Array, exact_offset: jax.Array | None = None) -> jax.Array:
    special = lax.select(x == 0, lax.full_like(x, -np.inf), lax.select(x > 0, x, lax.full_like(x, np.nan)))
    return lax.select((x > 0) & (x < np.inf), _log_of_positive(x, exact_offset), special)


def _lgamma(x: jax.Array) -> jax.Array:
    """Stirling's series, reached by Γ(z + 9) = Γ(z) z (z + 1) ... (z + 8) and by Γ(x) Γ(1 - x) = π / sin πx."""
    one, reflect = lax.full_like(x, 1), x < 0
    z = lax.select(reflect, 1 - x, x)
    ends = z * (z + 8)
    rising = lax.select(z < 9, ends * (ends + 7) * ((ends + 12) * (ends + 15)) * (z + 4), one)
    r = lax.abs(x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN))
    sine = lax.select(reflect, r * polynomial(_SINC, r * r), one)
    w = lax.select(z < 9, z + 9, z)
    inverse = 1 / w
    series = inverse * polynomial(_STIRLING, inverse * inverse) + (math.log(2 * math.pi) - 1) / 2
    value = (w - 0.5) * (_log_of_positive(w) - 1) + series - _log(rising / sine)
    value = lax.select((x == 1) | (x == 2), 0 * one, lax.select(reflect, -value, value))
    return lax.select(lax.abs(x) == np.inf, lax.abs(x), value)


def _exp(x: jax.Array, minus_one: bool) -> jax.Array:
    """With x = k log 2 + r, exp r = (even + odd) / (even - odd), Padé's approximant of degree 6.

    The division comes last, for XLA then computes the result once, and does not copy it into each reader.
    """
    x = lax.clamp(-710.0, x, 710.0)
    k = lax.floor(x * (1 / math.log(2)) + 0.5)
    r = (x - k * _LOG_2_HIGH) - k * _LOG_2_LOW
    square = r * r
    even, odd = (
        ((square * _PADE[6] + _PADE[4]) * square + _PADE[2]) * square + 1,
        r * ((square * _PADE[5] + _PADE[3]) * square + _PADE[1]),
    )
    # 2^(k - 1), which is in range for every finite result; 0 where that would be subnormal.
    half = lax.bitcast_convert_type(
        lax.bitcast_convert_type(lax.max(k, -1022.0) + (2.0**52 + 1022), np.int64) << 52, np.float64
    )
    above = (half - 0.5) * even + (half + 0.5) * odd if minus_one else half * (even + odd)
    # Overflow must not be left to the division, which XLA may merge with a later one.
    return lax.select(x > _LOG_LARGEST, lax.full_like(x, np.inf), above) / (0.5 * (even - odd))


def _with_slope(function: Callable[..., jax.Array], tangent: Callable[..., jax.Array]) -> Callable[[Any], jax.Array]:
    wrapped = jax.custom_jvp(jax.jit(function))
    wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), tangent(*primals, *tangents)))
    return wrapped


REPLACEMENTS: dict[str, Callable[[Any], jax.Array]] = {
    "log": _with_slope(lambda x: _log(x), lambda x, dx: dx / x),
    "log1p": _with_slope(lambda x: _log(1 + x, x), lambda x, dx: dx / (1 + x)),
    "exp": _with_slope(lambda x: _exp(x, False), lambda x, dx: dx * REPLACEMENTS["exp"](x)),
    "expm1": _with_slope(lambda x: _exp(x, True), lambda x, dx: dx * (REPLACEMENTS["expm1"](x) + 1)),
    "lgamma": _with_slope(_lgamma, lambda x, dx: dx * lax.digamma(x)),
}


def applies(dtype: Any) -> bool:
    return dtype == np.float64 and on_cpu()


def log(x: jax.Array) -> jax.Array:
    return REPLACEMENTS["log"](x) if applies(x.dtype) else jnp.log(x)
