"""A term in the parameters that is added to the log likelihood: a user's prior, or REML's restriction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.binding import call_scalar
from glmm_jax.engine.program import Traced
from glmm_jax.engine.tracing import trace
from glmm_jax.fitting.parameters import Parameters

Prior = Callable[[np.ndarray], tuple[Any, Any]]  # from θ to the value and its gradient


@dataclass(frozen=True)
class OnHost:
    """A term in NumPy that gives its own gradient, laid out like `params`. Those must be free and unconstrained."""

    with_gradient: Callable[[Any], tuple[float, Any]]

    def __call__(self, params: Any) -> float:
        return self.with_gradient(params)[0]


def bind_prior(log_prior: Callable[[Any], Any], parameters: Parameters, theta: np.ndarray) -> Prior:
    if isinstance(log_prior, OnHost):
        return partial(_on_host, log_prior, parameters)

    def of_theta(theta: jax.Array) -> jax.Array:
        return call_scalar(log_prior, "log_prior", {"params": parameters.to_params(theta)}).astype(theta.dtype)

    return partial(_evaluate_prior, trace(of_theta, theta))


def _on_host(term: OnHost, parameters: Parameters, theta: np.ndarray) -> tuple[float, np.ndarray]:
    value, gradient = term.with_gradient(parameters.to_params(theta))
    return value, np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)])


@jax.jit
def _evaluate_prior(prior: Traced, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(prior)(theta)
