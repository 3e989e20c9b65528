"""One hypothesis, tested for every response, with false discovery rates."""

from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.inference.entries import Entries
from glmm_jax.inference.hypotheses import restrictions, wald_test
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
    names, matrix = [entries.names[k] for k in used], matrix[:, used]
    table = np.full((len(records), 5), np.nan)
    for row, record in zip(table, records, strict=True):
        if record.converged and record.covariance is not None and set(names).issubset(record.names):
            own = [record.names.index(name) for name in names]
            with np.errstate(invalid="ignore"):
                estimates, covariance = matrix @ record.values[own], matrix @ record.covariance[own][:, own] @ matrix.T
            statistic, df, _, p_value = wald_test(estimates - targets, covariance)
            row[:] = estimates[0], np.sqrt(covariance[0, 0]), statistic, df, p_value
    tests = pd.DataFrame(table, index, ["estimate", "se", "statistic", "df", "p_value"])
    tests["fdr"] = false_discovery_rates(table[:, -1])
    return tests if len(matrix) == 1 else tests.drop(columns=["estimate", "se"])
