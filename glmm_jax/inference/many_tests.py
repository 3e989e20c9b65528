"""One hypothesis, tested for every response, with false discovery rates."""

from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import scipy

from glmm_jax.inference.entries import Entries
from glmm_jax.inference.hypotheses import COLUMNS, restrictions, wald_test
from glmm_jax.inference.records import Record


def false_discovery_rates(p_values: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's adjusted p-values. A NaN is no test, and stays NaN."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    bounds = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    rates = np.full(len(p_values), np.nan)
    rates[order] = np.minimum.accumulate(bounds[::-1])[::-1]
    return rates


def wald_tests(records: list[Record], entries: Entries, contrast: Any, value: Any, index: pd.Index) -> pd.DataFrame:
    matrix, targets = restrictions(entries, contrast, value)
    used = np.flatnonzero(matrix.any(0))
    all_names, names, matrix = tuple(entries.names), [entries.names[k] for k in used], matrix[:, used]
    columns = ["estimate", "se", *COLUMNS]
    table = np.full((len(records), len(columns)), np.nan)
    plain = {}
    for k, record in enumerate(records):
        if record.converged and record.covariance is not None and set(names).issubset(record.names):
            if record.satterthwaite is None and record.names == all_names:
                plain[k] = record
            else:
                table[k] = _wald_row(record, names, matrix, targets)
    if plain:
        table[list(plain)], settled = _wald_rows(list(plain.values()), used, matrix, targets)
        for k in compress(plain, ~settled):
            table[k] = _wald_row(plain[k], names, matrix, targets)
    tests = pd.DataFrame(table, index, columns).assign(fdr=false_discovery_rates(table[:, -1]))
    return tests if len(matrix) == 1 else tests.drop(columns=["estimate", "se"])


def _wald_rows(records: list[Record], places: np.ndarray, matrix: np.ndarray, targets: np.ndarray) -> tuple[Any, Any]:
    """χ² tests all at once, and which of them hold: those whose restrictions are finite and plainly independent."""
    with np.errstate(all="ignore"):
        estimates = np.array([record.values for record in records])[:, places] @ matrix.T
        covariances = matrix @ np.array([record.covariance[places][:, places] for record in records]) @ matrix.T
        errors = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
        scores, correlations = (estimates - targets) / errors, covariances / errors[:, None] / errors[..., None]
        finite = np.isfinite(scores).all(1) & np.isfinite(correlations).all((1, 2))
        sizes, axes = np.linalg.eigh(np.where(finite[:, None, None], correlations, 0))
        statistic = (np.einsum("ri,rij->rj", scores, axes) ** 2 / sizes).sum(1)
    p_values = scipy.special.chdtrc(len(matrix), statistic)
    columns = estimates[:, 0], errors[:, 0], statistic, len(matrix), np.nan, p_values
    return np.stack(np.broadcast_arrays(*columns), 1), sizes[:, 0] > 1e-8


def _wald_row(record: Record, names: list[str], matrix: np.ndarray, targets: np.ndarray) -> list[float]:
    covariance, denominator, places = record.covariance, None, [record.names.index(name) for name in names]
    exact = record.satterthwaite and record.satterthwaite()
    if exact is not None and max(places, default=0) < len(exact.covariance):  # the coefficients come first
        covariance = exact.covariance

        def denominator(kept: np.ndarray) -> float:
            return exact.joint_df(matrix[kept] @ np.eye(len(exact.covariance))[places])

    with np.errstate(invalid="ignore"):
        estimates, covariance = matrix @ record.values[places], matrix @ covariance[places][:, places] @ matrix.T
    return [estimates[0], np.sqrt(covariance[0, 0]), *wald_test(estimates - targets, covariance, denominator)]


def ratio_tests(small: list[Record], large: list[Record], index: pd.Index) -> pd.DataFrame:
    """Of models that differ in parameters which lie inside their range. A larger fit that is worse has failed."""
    pairs = [
        (2 * (two.log_likelihood - one.log_likelihood), len(two.names) - len(one.names))
        if one.converged and two.converged
        else (np.nan, np.nan)
        for one, two in zip(small, large, strict=True)
    ]
    statistic, df = np.array(pairs).T
    statistic = np.where(statistic > -0.05, np.maximum(statistic, 0), np.nan)  # room for two integration errors
    p_values = scipy.special.chdtrc(df, statistic)
    columns = {"statistic": statistic, "df": df, "p_value": p_values, "fdr": false_discovery_rates(p_values)}
    return pd.DataFrame(columns, index)
