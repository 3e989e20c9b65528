"""The delta method, for any function of a fit's parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from glmm_jax.inference.entries import Entries
from glmm_jax.inference.intervals import covariance_of, normal_quantile, table
lazy from glmm_jax.inference.result import Fit

_STEP = 1e-4  # standard errors


def delta_method(
    entries: Entries, function: Callable[[Any], Any], covariance: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Names, values and covariance of `function(params)`; NaN for what depends on an entry with no standard error.

    Differences on the host compile nothing, and let the function use NumPy, JAX or plain Python. They follow the
    covariance's own axes, so a matrix stays symmetric and a fixed entry stays put.
    """
    if not callable(function):
        raise TypeError(f"function must take the parameters, as in lambda params: ..., not be {function!r}.")

    def evaluate(numbers: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), np.errstate(all="ignore"):
            return _flattened(function(entries.tree(numbers.copy())))

    with jax.enable_x64(True):
        names = _names_in(function(entries.tree(entries.values.copy())))
    values, errors = evaluate(entries.values), np.sqrt(np.diag(covariance))
    moving = np.flatnonzero(errors > 0)
    sizes, axes = np.linalg.eigh(covariance[np.ix_(moving, moving)] / np.outer(errors[moving], errors[moving]))
    steps = np.zeros((len(moving), len(errors)))
    steps[:, moving] = _STEP * (errors[moving, None] * axes * np.sqrt(np.maximum(sizes, 0))).T
    with np.errstate(invalid="ignore"):
        changes = [(evaluate(entries.values + step) - evaluate(entries.values - step)) / (2 * _STEP) for step in steps]
    spread = np.reshape(changes, (len(moving), len(values)))
    if (undefined := np.isnan(errors)).any():
        elsewhere = np.where(undefined, _inside(entries), entries.values)
        spread = np.vstack([spread, np.where(evaluate(elsewhere) == values, 0, np.nan)])
    return names, values, spread.T @ spread


def _inside(entries: Entries) -> np.ndarray:
    """Other values than the estimates, within range; a covariance matrix is scaled and so stays one."""
    values, (low, high) = entries.values, entries.ranges.T
    halfway = np.where(np.isfinite(low), low, 0) + np.where(np.isfinite(high), 0.6 * (high - low), 0.6)
    return np.where(np.isfinite(values) & (values != 0) & np.isinf(high), 1.6 * values, halfway)


def _flattened(result: Any) -> np.ndarray:
    try:
        return np.concatenate([np.ravel(np.asarray(leaf, float)) for _, leaf in _leaves(result, "")])
    except TypeError, ValueError:
        raise TypeError(f"function must return a number, an array or a dict of them, not {result!r}.") from None


def _leaves(result: Any, stem: str) -> list[tuple[str, Any]]:
    """In the order written, which JAX's trees do not keep for a dict."""
    if hasattr(result, "items"):
        return [*_leaves(part, f"{stem}.{key}" if stem else str(key)) for key, part in result.items()]
    if isinstance(result, list | tuple):
        return [*_leaves(part, f"{stem or 'value'}[{k}]") for k, part in enumerate(result)]
    if result is None:
        raise TypeError
    return [(stem or "value", result)]


def _names_in(result: Any) -> list[str]:
    _flattened(result)
    leaves = _leaves(result, "")
    return [stem + (str(list(index)) if index else "") for stem, leaf in leaves for index in np.ndindex(np.shape(leaf))]


def derive(fit: Fit, function: Callable[[Any], Any], level: float, sandwich: bool) -> pd.DataFrame:
    reach = normal_quantile(level)
    names, values, covariance = delta_method(fit.entries, function, covariance_of(fit, sandwich))
    errors = np.sqrt(np.diag(covariance))
    limits = {"lower": values - reach * errors, "upper": values + reach * errors}
    return table({"estimate": values, "se": errors, **limits}, names)
