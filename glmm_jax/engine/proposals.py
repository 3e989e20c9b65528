"""Distributions to draw importance points from.

A proposal turns uniform numbers into a point and its log density, so any of them works with Sobol points. Points are
in standard units, z = Rᵀ(b - mode), unless the proposal is `absolute`: then they are the unconstrained effects.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.tree_util import Partial

from glmm_jax.engine import fast_math
from glmm_jax.engine.binding import call_scalar
from glmm_jax.engine.tracing import trace

_SCORE_RANGE = 4.56  # covers every uniform number that is made
_MAX_DF = 10**6  # beyond this the quantiles and the normalising constant lose digits


def _check_positive(name: str, value: Any) -> None:
    if not np.all(np.asarray(value, float) > 0):
        raise ValueError(f"{name} must be positive, not {value!r}.")


@dataclass(frozen=True)
class StudentT:
    """A multivariate t around the mode, with scale matrix `scale² H⁻¹`. Its tails keep the weights bounded."""

    df: float = 4.0
    scale: float = 1.0
    absolute = False

    def __post_init__(self) -> None:
        _check_positive("scale", self.scale)
        if not (1 <= self.df <= _MAX_DF or self.df == math.inf):
            raise ValueError(f"df must be from 1 to {_MAX_DF:,}, or infinite as in gj.Gaussian(), not {self.df!r}.")

    def uniforms(self, size: int) -> int:
        return size + 1

    def sampler(self, size: int, dtype: Any) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        series = [part.astype(dtype) for part in _quantile_series(self.df, size)]
        return Partial(_elliptical, series, dtype.type(self.scale), _kernel(self.df, size, dtype))


@dataclass(frozen=True)
class Gaussian(StudentT):
    """A normal around the mode, with covariance `scale² H⁻¹`. Exact for a Gaussian h, unsafe for heavier tails."""

    df: float = field(default=math.inf, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Multivariate t components at given places, for an h with several modes.

    Args:
        centres: `(components, effects)`: flat effects, unconstrained if the model has a support.
        scale: the components' spread in the same units; broadcasts against `centres`.
        weights: the components' shares; equal by default.
        df: degrees of freedom.
    """

    centres: Any
    scale: Any = 1.0
    weights: Any = None
    df: float = 4.0
    absolute = True

    def __post_init__(self) -> None:
        StudentT(self.df, self.scale)
        if self.weights is not None:
            _check_positive("weights", self.weights)
            if np.shape(self.weights) != (len(self.centres),):
                raise ValueError(f"weights must have one entry for each of the {len(self.centres)} centres.")

    def uniforms(self, size: int) -> int:
        return size + 2

    def sampler(self, size: int, dtype: Any) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        centres = np.asarray(self.centres, dtype).reshape(len(self.centres), -1)
        if centres.shape[1] != size:
            raise ValueError(f"Each of the centres has {centres.shape[1]} entries, but the model has {size} effects.")
        scale = np.asarray(self.scale, dtype)
        scales = np.broadcast_to(scale.reshape(-1, 1) if size == 1 else scale, centres.shape)
        weights = np.ones(len(centres), dtype) if self.weights is None else np.asarray(self.weights, dtype)
        component = StudentT(self.df).sampler(size, dtype)
        return Partial(_mixture, component, _kernel(self.df, size, dtype), centres, scales, weights / weights.sum())


@dataclass(frozen=True, eq=False)
class Proposal:
    """Your own proposal.

    Args:
        sample: maps a vector of uniform numbers to one point, a flat vector with an entry for each effect.
        log_density: the normalised log density of such a point.
        extra: how many uniform numbers `sample` gets beyond one for each effect (to pick a component, say).
        absolute: whether points are the unconstrained effects themselves, not standard units around the mode.
    """

    sample: Callable[[jax.Array], jax.Array]
    log_density: Callable[[jax.Array], jax.Array]
    extra: int = 0
    absolute: bool = False

    def uniforms(self, size: int) -> int:
        return size + self.extra

    def sampler(self, size: int, dtype: Any) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        def draw(uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
            z = jnp.asarray(self.sample(uniforms), dtype)
            if z.shape != (size,):
                raise ValueError(f"The proposal's sample must return shape {(size,)}, not {z.shape}.")
            return z, call_scalar(self.log_density, "The proposal's log_density", {"z": z}).astype(dtype)

        return Partial(_over_lanes, trace(draw, jax.ShapeDtypeStruct((self.uniforms(size),), dtype), unroll=(0,)))


def _over_lanes(draw: Any, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(draw, in_axes=1, out_axes=(1, 0))(uniforms)


def _score(uniforms: jax.Array) -> jax.Array:
    """±√(-log 4u(1 - u)), scaled into (-1, 1). Quantile functions are smooth in it all the way into the tails."""
    product = jnp.minimum(4 * uniforms * (1 - uniforms), 1 - jnp.finfo(uniforms.dtype).eps)  # a score is never 0
    size = jnp.sqrt(-fast_math.log(product)) / _SCORE_RANGE
    return jnp.where(uniforms < 0.5, -size, size)


def _series(quantile: Callable[[np.ndarray, np.ndarray], np.ndarray], degree: int, even: bool) -> np.ndarray:
    """A polynomial for `quantile(tail probability, score)` in the score, or in 2|score| - 1 if the function is even."""

    def at(x: Any) -> Any:
        score = (x + 1) / 2 if even else x
        product = np.exp(-((_SCORE_RANGE * score) ** 2))
        return quantile(product / 2 / (1 + np.sqrt(1 - product)), score)

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(at, degree))


@lru_cache(maxsize=64)
def _quantile_series(df: float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Polynomials for log |z| and for a normal deviate over its score.

    JAX has no beta or gamma quantiles, and iterating for them would cost more than h does. The polynomials' error
    shifts the log L of a normal h by under 3e-7 from 4 degrees of freedom up, and by under 1e-5 down to 1.
    """

    def log_radius(tail: np.ndarray, score: np.ndarray) -> np.ndarray:
        half = size / 2
        if math.isinf(df):
            lower, upper = scipy.special.gammaincinv(half, tail), scipy.special.gammainccinv(half, tail)
            return np.log(2 * np.where(score < 0, lower, upper)) / 2
        lower, upper = scipy.special.betaincinv(half, df / 2, tail), scipy.special.betaincinv(df / 2, half, tail)
        return np.log(df * np.where(score < 0, lower / (1 - lower), (1 - upper) / upper)) / 2

    return _series(log_radius, 27, False), _series(lambda tail, score: -scipy.special.ndtri(tail) / score, 15, True)


def _kernel(df: float, size: int, dtype: Any) -> Callable[[jax.Array], jax.Array]:
    """The standard log density as a function of |z|²."""
    if math.isinf(df):
        constants = (-size / 2 * math.log(2 * math.pi), 0.5, 0.0, 0.0)
    else:
        log_norm = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
        constants = (log_norm, 0.0, (df + size) / 2, 1 / df)
    return Partial(_log_kernel, *map(dtype.type, constants))


def _log_kernel(log_norm: Any, linear: Any, power: Any, inverse_df: Any, squared: jax.Array) -> jax.Array:
    return log_norm - linear * squared - power * fast_math.log(1 + inverse_df * squared)


def _elliptical(series: Any, scale: Any, kernel: Any, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first uniform sets the radius, on which weights mostly depend; the rest set the direction."""
    size = len(uniforms) - 1
    scores = _score(uniforms[:1] if size == 1 else uniforms)
    radius = jnp.exp(fast_math.polynomial(list(series[0]), scores[0]))
    if size == 1:
        z = jnp.where(uniforms[1:] < 0.5, -radius, radius)
    else:
        normal = scores[1:] * fast_math.polynomial(list(series[1]), 2 * jnp.abs(scores[1:]) - 1)
        z = normal / (jnp.sqrt((normal**2).sum(0)) / radius)
    return scale * z, kernel(radius**2) - size * jnp.log(scale)


def _mixture(
    component: Any, kernel: Any, centres: Any, scales: Any, weights: Any, uniforms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    chosen = (uniforms[0] > jnp.cumsum(weights)[:-1, None]).sum(0)
    point = jnp.asarray(centres)[chosen].T + jnp.asarray(scales)[chosen].T * component(uniforms[1:])[0]
    squared = (((point - centres[..., None]) / scales[..., None]) ** 2).sum(1)
    return point, jax.nn.logsumexp(kernel(squared) + (jnp.log(weights) - jnp.log(scales).sum(1))[:, None], axis=0)
