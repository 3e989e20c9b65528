"""Samplers that are written once and draw from either JAX or NumPy.

JAX's gamma, Poisson and binomial samplers take seconds to compile, and on a CPU run at a twentieth of NumPy's speed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._records import Inputs


class JaxRandom:
    """Arrays of independent draws, all of one shape."""

    xp: Any = jnp

    def __init__(self, key: Array, shape: tuple[int, ...]) -> None:
        self._key, self._shape = key, shape

    def key(self) -> Array:
        self._key, fresh = jax.random.split(self._key)
        return fresh

    def uniform(self) -> Any:
        return jax.random.uniform(self.key(), self._shape)

    def normal(self) -> Any:
        return jax.random.normal(self.key(), self._shape)

    def gamma(self, shape: Any) -> Any:
        return jax.random.gamma(self.key(), shape, self._shape)

    def beta(self, a: Any, b: Any) -> Any:
        return jax.random.beta(self.key(), a, b, self._shape)

    def binomial(self, trials: Any, chance: Any) -> Any:
        return jax.random.binomial(self.key(), trials, chance, self._shape)

    def poisson(self, mean: Any) -> Any:
        """JAX's works in float32, so large means use the Cornish-Fisher quantile, whose error is about 1 / mean."""
        large, z = mean > 1e4, self.normal()
        exact = jax.random.poisson(self.key(), jnp.where(large, 1, mean), self._shape)
        return jnp.where(large, jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6), exact)


class NumpyRandom:
    """The same draws. NumPy refuses impossible parameters, so others stand in; `Recipe.within` blanks those rows."""

    xp: Any = np

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self._rng, self._shape = rng, shape

    def uniform(self) -> Any:
        return self._rng.random(self._shape)

    def normal(self) -> Any:
        return self._rng.standard_normal(self._shape)

    def gamma(self, shape: Any) -> Any:
        return self._rng.standard_gamma(shape, self._shape)

    def beta(self, a: Any, b: Any) -> Any:
        return self._rng.beta(np.fmax(a, 1e-300), np.fmax(b, 1e-300), self._shape)

    def binomial(self, trials: Any, chance: Any) -> Any:
        chance = np.fmin(np.fmax(chance, 0), 1)
        return self._rng.binomial(np.fmax(trials, 0).astype(np.int64), chance, self._shape).astype(float)

    def poisson(self, mean: Any) -> Any:
        ordinary = (mean >= 0) & (mean < 1e18)  # beyond NumPy's limit, a draw and its mean agree to nine digits
        return np.where(ordinary, self._rng.poisson(np.where(ordinary, mean, 0), self._shape), mean)


type Random = JaxRandom | NumpyRandom


@dataclass(frozen=True)
class Recipe:
    """A family's `sample`, in two steps.

    Attributes:
        parameters: from `Inputs` to a tuple of arrays, in JAX.
        draw: (random, *parameters), by operators and the functions of `random.xp`.
        positive: a recipe for the response given that it is not zero, if there is a direct one.
        needs_key: whether `draw` works with a `JaxRandom` only.
    """

    parameters: Callable[[Inputs], tuple[Any, ...]]
    draw: Callable[..., Any]
    positive: Recipe | None = None
    needs_key: bool = False

    def __call__(self, key: Array, inputs: Inputs) -> Array:
        return self.draw(JaxRandom(key, inputs.rows), *self.parameters(inputs))

    def in_numpy(self, rng: np.random.Generator, parameters: tuple[Any, ...], shape: tuple[int, ...]) -> np.ndarray:
        """Draws of a shape to which the parameters broadcast."""
        with np.errstate(all="ignore"):
            return self.draw(NumpyRandom(rng, shape), *parameters)

    def within(self, domain: tuple[float, float], prepare: Callable[[Inputs], Inputs]) -> Recipe:
        """For inputs as the user gives them. Draws are NaN where eta is outside the open range `domain`."""

        def parameters(inputs: Inputs) -> tuple[Any, ...]:
            inputs = prepare(inputs)
            eta = jnp.broadcast_to(inputs.eta, inputs.rows)
            return (eta > domain[0]) & (eta < domain[1]), *self.parameters(inputs._replace(eta=eta))

        def draw(random: Random, inside: Any, *rest: Any) -> Any:
            return random.xp.where(inside, self.draw(random, *rest), np.nan)

        return Recipe(parameters, draw, self.positive and self.positive.within(domain, prepare), self.needs_key)


def as_recipe(sample: Callable[[Array, Inputs], Array]) -> Recipe:
    if isinstance(sample, Recipe):
        return sample
    return Recipe(lambda inputs: (inputs,), lambda random, inputs: sample(random.key(), inputs), needs_key=True)


def above_zero(random: Random, draws: Any) -> Any:
    """Gamma and beta draws of a small shape underflow."""
    return random.xp.maximum(draws, np.finfo(draws.dtype).tiny)
