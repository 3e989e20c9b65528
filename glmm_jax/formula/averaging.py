"""What a family makes of a row's predictors, averaged over normal effects, with its derivatives.

The rule is the trapezoid's. Its error falls as exp(-2π d / step) for a function with no pole within d of the real
line, so it stays accurate at standard deviations for which Gauss-Hermite would need thousands of nodes.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.families import Family
from glmm_jax.formula.rowwise import inputs_of

_REACH = 6.5  # standard deviations
_MAX_NODES = 20_001
_POLES = {"logit": math.pi, "probit": math.pi, "log": math.pi / 2, "cloglog": math.pi / 2}


def rule_for(link: str, sd: np.ndarray) -> tuple[np.int64, np.float64]:
    """The number of nodes and their spacing, in standard deviations."""
    largest = float(sd.max(initial=0.0))
    if link in ("identity", "sqrt") or link.startswith("inverse") or not largest > 0:
        reach, step = _REACH, 0.4 if link.startswith("inverse") else 0.8
    else:  # exp(sd z) moves the mass out to z = sd
        reach = _REACH + min(largest, 38 if link == "log" else 6)
        step = min(0.8, _POLES.get(link, 1.0) / (3 * largest))
    count = min(2 * math.ceil(reach / step) + 1, _MAX_NODES)
    return np.int64(count), np.float64(2 * reach / (count - 1))


def has_no_mean(link: str, eta: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Under an inverse link, effects that can take the predictor to zero make the average infinite."""
    return link.startswith("inverse") & (np.abs(eta) < (_REACH + 0.5) * sd)


def _quantity(scale: str, family: Family, row: dict[str, Any], shape: Any, values: Any) -> Any:
    """With a last axis, which runs over the levels for "probability"."""
    if scale == "zero_inflation":
        return jax.nn.sigmoid(row[scale])[:, None]
    if scale == "dispersion":
        return jnp.exp(row[scale])[:, None]
    if not family.absorbs_intercept:
        return (family.mean(inputs_of(row, shape)) / row.get("trials", 1.0))[:, None]
    inputs = inputs_of({name: x[:, None] for name, x in row.items()}, shape)
    probabilities = jnp.exp(family.log_density(jnp.arange(len(values)), inputs))
    return probabilities if scale == "probability" else probabilities @ values[:, None]


def _averaged(function: Callable[[dict[str, Any]], Any], role: str, sd: Any, count: Any, step: Any) -> Any:
    def average(row: dict[str, Any]) -> Any:
        def add(k: Any, sums: tuple[Any, Any]) -> tuple[Any, Any]:
            z = (k - (count - 1) / 2) * step
            weight = jnp.exp(-z * z / 2)
            return sums[0] + weight * function(row | {role: row[role] + sd * z}), sums[1] + weight

        total, weights = jax.lax.fori_loop(0, count, add, (jnp.zeros(jax.eval_shape(function, row).shape), 0.0))
        return total / weights

    return average


@cache
def expectation(scale: str, with_slopes: bool) -> Callable[..., Any]:
    """A function for `rowwise`, of the predictors' means and standard deviations by role, and the trials.

    It returns the average, and with slopes also its derivatives in those means, in those deviations and in the shape.
    """

    def kernel(family: Family, rows: Any, shape: Any, rules: Any, values: Any) -> Any:
        means, sds, columns = rows

        def value(means: Any, sds: Any, shape: Any) -> Any:
            def function(row: dict[str, Any]) -> Any:
                return _quantity(scale, family, row, shape, values)

            for role, sd in sds.items():  # the roles' effects are independent
                function = _averaged(function, role, sd, *rules[role])
            return function(means | columns)

        def shifted(in_means: Any, in_sds: Any, shape: Any) -> Any:
            found = value(jax.tree.map(jnp.add, means, in_means), jax.tree.map(jnp.add, sds, in_sds), shape)
            return found, found

        if not with_slopes:
            return value(means, sds, shape), None
        zeros = dict.fromkeys(means, 0.0), dict.fromkeys(sds, 0.0)
        slopes, found = jax.jacfwd(shifted, (0, 1, 2), has_aux=True)(*zeros, shape)
        return found, slopes

    return kernel
