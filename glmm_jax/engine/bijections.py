"""Smooth maps from unconstrained numbers, for the support of effects and for constraints on parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Bijection:
    """A smooth one-to-one map from unconstrained numbers onto a constrained set.

    Args:
        forward: maps an unconstrained array to the user's scale.
        inverse: maps back.
        log_jacobian: `log|det ∂forward(u)/∂u|` as a scalar function of `u`; found by autodiff if not given.
        name: what values must be, for error messages.
    """

    forward: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    log_jacobian: Callable[[Any], Any] | None = None
    name: str = "in the range of its bijection"

    def log_volume(self, free: jax.Array) -> jax.Array:
        if self.log_jacobian is not None:
            return self.log_jacobian(free)
        jacobian = jax.jacfwd(self.forward)(free).reshape(-1, free.size)
        if len(jacobian) != free.size:
            raise ValueError("A support that changes the number of entries needs Bijection(log_jacobian=...).")
        return jnp.log(jnp.abs(jacobian[0, 0])) if free.size == 1 else jnp.linalg.slogdet(jacobian)[1]


def namespace(*arrays: Any) -> Any:
    """NumPy for NumPy input, so that work on the host compiles nothing."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _saturate(free: Any, upper: float) -> Any:
    """Keep far integration points off the ends of the range, where a density would give log 0."""
    return namespace(free).clip(free, 0.95 * math.log(np.finfo(free.dtype).tiny), upper)


def _largest_exponent(free: Any) -> float:
    return 0.95 * math.log(np.finfo(free.dtype).max)


def _exp(free: Any) -> Any:
    return namespace(free).exp(_saturate(free, _largest_exponent(free)))


def _exp_log_jacobian(free: jax.Array) -> jax.Array:
    """Past saturation a density stops falling, so the Jacobian must fall for it, or h would rise without bound."""
    return jnp.sum(jnp.minimum(free, 2 * _largest_exponent(free) - free))


def _sigmoid(free: Any) -> Any:
    clipped = _saturate(free, -math.log(np.finfo(free.dtype).eps))
    return jax.nn.sigmoid(clipped) if isinstance(free, jax.Array) else 1 / (1 + np.exp(-clipped))


def _covariance(free: Any) -> Any:
    """Σ = T S² Tᵀ with S = diag(exp(free[:d])) and T unit lower triangular: Σ is singular where an S is 0."""
    xp, size = namespace(free), (math.isqrt(8 * free.size + 1) - 1) // 2
    position = np.zeros((size, size), int)
    position[np.tril_indices(size, -1)] = np.arange(size, free.size)
    factor = xp.where(position > 0, free[position], np.eye(size)) * xp.exp(free[:size])
    return factor @ factor.T


def _covariance_inverse(matrix: Any) -> Any:
    matrix = np.asarray(matrix)
    square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]
    if not (square and np.allclose(matrix, matrix.T, rtol=1e-6, atol=0)):
        return np.full(1, np.nan)
    try:
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full(1, np.nan)
    scale = np.diag(factor)
    return np.concatenate([np.log(scale), (factor / scale)[np.tril_indices(len(scale), -1)]])


real = Bijection(lambda free: free, lambda value: value, lambda free: 0.0, "finite")
positive = Bijection(_exp, lambda value: namespace(value).log(value), _exp_log_jacobian, "positive")
unit_interval = Bijection(
    _sigmoid,
    lambda value: namespace(value).log(value / (1 - value)),
    lambda free: jnp.sum(free - 2 * jax.nn.softplus(free)),
    "strictly between 0 and 1",
)
covariance_matrix = Bijection(_covariance, _covariance_inverse, name="a symmetric positive definite matrix")


def per_leaf(choices: Any, tree: Any, default: Any, argument: str) -> list[Any]:
    """One choice for each leaf of `tree`. A choice covers the subtree at its place; a dict may leave keys out."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    names = [tuple(map(_key_name, path)) for path in paths]
    chosen = [default] * len(paths)

    def at_leaf(path: Any, _: Any) -> bool:
        return tuple(map(_key_name, path)) in names

    for path, choice in jax.tree.leaves_with_path(choices, is_leaf=at_leaf, is_leaf_takes_path=True):
        covered = [k for k, name in enumerate(names) if name[: len(path)] == tuple(map(_key_name, path))]
        if not covered:
            known = ", ".join(jax.tree_util.keystr(full) or "the whole array" for full in paths[:20])
            raise ValueError(f"{argument}{jax.tree_util.keystr(path)} matches nothing. The choices are: {known}.")
        for k in covered:
            chosen[k] = default if choice is None else choice
    return chosen


def _key_name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def bijections_for(choices: Any, tree: Any, argument: str) -> list[Bijection]:
    chosen = per_leaf(choices, tree, real, argument)
    for choice in chosen:
        if not isinstance(choice, Bijection):
            raise TypeError(
                f"{argument} must hold gj.positive, gj.unit_interval, gj.covariance_matrix or "
                f"gj.Bijection(forward, inverse), not {choice!r}."
            )
    return chosen
