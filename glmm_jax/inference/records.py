"""What is kept of each fit among many."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

lazy from glmm_jax.inference.result import Fit


class Record(NamedTuple):
    """A response with no fit has only a status and a note."""

    status: str
    notes: str
    names: tuple[str, ...] = ()
    values: Any = ()
    errors: Any = ()
    covariance: Any = None
    log_likelihood: float = np.nan
    integration_error: float = np.nan
    method: Any = None
    converged: bool = False
    singular: bool = False
    entries: Any = None
    satterthwaite: Callable[[], Any] | None = None  # of a linear model


def record_of(fit: Fit, notes: list[str]) -> Record:
    estimate, entries = fit.estimate, fit.entries
    findings = {
        "not_converged": not fit.converged,
        "inaccurate": estimate.stopped_short or estimate.failed_check or estimate.multimodal.any(),
        "unidentified": notes and fit.unidentified,
        "boundary": notes and fit.boundary,
    }
    return Record(
        status=next((status for status, found in findings.items() if found), "ok"),
        notes="\n".join(notes),
        names=tuple(entries.names),
        values=entries.values,
        errors=entries.errors,
        covariance=None if estimate.covariance is None else entries.covariance(),
        log_likelihood=fit.log_likelihood,
        integration_error=fit.integration_error,
        method=fit.method,
        converged=bool(fit.converged),
        entries=entries,
    )


def by_parameter(records: list[Record], field: str, names: list[str], index: pd.Index) -> pd.DataFrame:
    """A row for each record and a column for each name; NaN where a record lacks one."""
    table, places = np.full((len(records), len(names)), np.nan), {name: k for k, name in enumerate(names)}
    for row, record in zip(table, records, strict=True):
        row[[places[name] for name in record.names]] = getattr(record, field)
    return pd.DataFrame(table, index, names)


def tally(status: pd.Series) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in status.value_counts().items())
