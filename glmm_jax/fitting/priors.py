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

type Prior = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from rows of θ to values and gradients


@dataclass(frozen=True)
class OnHost:
    """A term in NumPy, of vectors of parameters that are all free and unconstrained.

    `with_gradient` takes several values of them, on a first axis of each leaf, and lays the gradients out alike.
    """

    with_gradient: Callable[[Any], tuple[np.ndarray, Any]]

    def __call__(self, params: Any) -> float:
        return float(self.with_gradient(jax.tree.map(lambda x: np.asarray(x)[None], params))[0][0])


def bind_prior(log_prior: Callable[[Any], Any], parameters: Parameters, theta: np.ndarray) -> Prior:
    if isinstance(log_prior, OnHost):
        return partial(_on_host, log_prior, parameters.places)

    def of_theta(theta: jax.Array) -> jax.Array:
        return call_scalar(log_prior, "log_prior", {"params": parameters.to_params(theta)}).astype(theta.dtype)

    return partial(_on_device, trace(of_theta, theta))


def _on_host(term: OnHost, places: Any, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, gradients = term.with_gradient(jax.tree.map(lambda at: thetas[:, at], places))
    return values, np.hstack(jax.tree.leaves(gradients))


def _on_device(prior: Traced, thetas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, gradients = zip(*(_evaluate_prior(prior, theta) for theta in thetas), strict=True)
    return np.array(values), np.array(gradients)


@jax.jit
def _evaluate_prior(prior: Traced, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(prior)(theta)
