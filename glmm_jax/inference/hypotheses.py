"""Wald tests of several restrictions at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy
lazy import pandas as pd

from glmm_jax.inference.delta import delta_method
from glmm_jax.inference.entries import Entries
from glmm_jax.inference.intervals import covariance_of, table
lazy from glmm_jax.inference.result import Fit

COLUMNS = ["statistic", "df", "df_denominator", "p_value"]


def _contrast_matrix(entries: Entries, contrast: Any) -> np.ndarray:
    """Rows of weights on all the entries, from names, mappings from name to weight, or numbers."""
    if hasattr(contrast, "columns"):
        contrast = [row for _, row in contrast.iterrows()]
    parts = [contrast] if isinstance(contrast, str) or hasattr(contrast, "items") else contrast
    if isinstance(parts, list | tuple) and parts and all(isinstance(p, str) or hasattr(p, "items") for p in parts):
        matrix = np.vstack([_named_rows(entries, part) for part in parts])
    else:
        matrix = np.atleast_2d(_numbers(contrast, "contrast"))
        widths = dict.fromkeys([len(entries.find("coef")) or len(entries.names), len(entries.names)])
        if matrix.ndim > 2 or matrix.shape[1] not in widths:
            raise ValueError(
                f"A contrast given as numbers needs {' or '.join(map(str, widths))} columns, in the order of the "
                f"parameters, but has shape {matrix.shape}."
            )
        if matrix.shape[1] < len(entries.names):
            matrix = matrix @ np.eye(len(entries.names))[entries.find("coef")]
    return matrix


def _named_rows(entries: Entries, part: str | Mapping[str, float]) -> np.ndarray:
    identity = np.eye(len(entries.names))
    if isinstance(part, str):
        return identity[entries.select(part)]
    row = np.zeros(len(identity))
    for name, weight in part.items():
        if len(found := entries.select([name])) > 1:
            raise ValueError(
                f"{name!r} stands for {len(found)} parameters. Weigh each, as {entries.names[found[0]]!r}."
            )
        row[found] += _numbers(weight, f"The weight of {name!r}")
    return row[None]


def _numbers(given: Any, what: str) -> np.ndarray:
    try:
        numbers = np.asarray(given, float)
    except TypeError, ValueError:
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{what} must hold finite numbers, not {given!r}.")
    return numbers


def _independent_rows(covariance: np.ndarray, differences: np.ndarray) -> np.ndarray:
    """A largest set of restrictions of which none follows from the others, such as two of three pairwise contrasts."""
    errors = np.sqrt(np.diag(covariance))
    errors[errors == 0] = 1
    left, gaps, kept = covariance / np.outer(errors, errors), differences / errors, []
    for k in range(len(left)):
        if left[k, k] > 1e-13:
            kept.append(k)
            gaps, left = gaps - left[k] * gaps[k] / left[k, k], left - np.outer(left[k], left[k]) / left[k, k]
        elif abs(gaps[k]) > 1e-5 * (1 + np.abs(differences / errors).max()):
            raise ValueError(f"Restriction {k + 1} contradicts the others, or the value of a fixed parameter.")
    if not kept:
        raise ValueError("The hypothesis restricts no free parameter.")
    return np.array(kept)


def wald_test(
    differences: np.ndarray, covariance: np.ndarray, denominator: Callable[[np.ndarray], float] | None = None
) -> list[float]:
    """A row of `COLUMNS`: χ², or F where `denominator` gives its degrees of freedom from the rows in use."""
    if not (np.isfinite(differences).all() and np.isfinite(covariance).all()):
        return [np.nan, len(differences), np.nan, np.nan]
    kept = _independent_rows(covariance, differences)
    chi_square = differences[kept] @ np.linalg.solve(covariance[np.ix_(kept, kept)], differences[kept])
    df = len(kept)
    if denominator is None:
        return [chi_square, df, np.nan, scipy.special.chdtrc(df, chi_square)]
    below = denominator(kept)
    ratio = chi_square / df
    p_value = scipy.special.chdtrc(df, chi_square) if np.isinf(below) else scipy.special.fdtrc(df, below, ratio)
    return [ratio, df, below, p_value]


def linear_test(fit: Fit, matrix: np.ndarray, targets: Any, sandwich: bool) -> list[float]:
    used = np.flatnonzero(matrix.any(0))
    covariance, denominator = fit._reference(used, sandwich)
    rows = matrix[:, used]
    with np.errstate(invalid="ignore"):
        differences = rows @ fit.entries.values[used] - targets
    return wald_test(differences, rows @ covariance @ rows.T, denominator and (lambda kept: denominator(matrix[kept])))


def _targets(value: Any, count: int) -> np.ndarray:
    targets = _numbers(value, "value")
    if targets.shape not in ((), (count,)):
        raise ValueError(f"value must be one number, or one for each of the {count} restrictions, not {value!r}.")
    return targets


def restrictions(entries: Entries, contrast: Any, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """The hypothesis as `matrix @ entries.values == targets`."""
    matrix = _contrast_matrix(entries, contrast)
    targets = np.broadcast_to(_targets(value, len(matrix)), len(matrix))
    alone = (np.count_nonzero(matrix, axis=1) == 1)[:, None] & (matrix != 0)
    for i, k in zip(*np.nonzero(alone), strict=True):
        if targets[i] / matrix[i, k] in entries.ranges[k]:
            raise ValueError(
                f"That value is an end of the range of {entries.names[k]}, where a Wald test does not hold. "
                "Fit the smaller model and use gj.compare."
            )
    return matrix, targets


def joint_test(fit: Fit, contrast: Any, value: Any, sandwich: bool) -> pd.DataFrame:
    if callable(contrast):
        _, values, covariance = delta_method(fit.entries, contrast, covariance_of(fit, sandwich))
        row = wald_test(values - _targets(value, len(values)), covariance)
    else:
        row = linear_test(fit, *restrictions(fit.entries, contrast, value), sandwich)
    return table(dict(zip(COLUMNS, row, strict=True)), ["test"])
