"""`fit_many`, and the table of fits that it returns."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from glmm_jax.engine.binding import check_arguments
from glmm_jax.engine.data import GroupedData, to_device
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.many import estimate_many
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.progress import track
from glmm_jax.fitting.records import Settings
from glmm_jax.inference import many_tests
from glmm_jax.inference.columns import ResponseColumns
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.records import Record, by_parameter, record_of, tally
from glmm_jax.inference.result import Fit


class ManyFits:
    """Fits of many responses to one design. Each attribute is a pandas object with a row for each response.

    Attributes:
        params, standard_errors: a column for each of `parameter_names`; NaN where a response has no fit.
        log_likelihood, converged, method, integration_error: as in `Fit`.
        status: "ok", or "boundary" for a proper maximum at an end of a range. Otherwise "separated",
            "unidentified", "inaccurate" or "not_converged"; or, with no fit at all, "constant", "invalid" or "failed".
        notes: the particulars, as text.
    """

    def __init__(self, records: Iterable[Record], labels: pd.Index) -> None:
        self._records: list[Record] = []
        self._entries = None  # of one fit, for the names that a test may use
        for record in records:
            self._entries = self._entries or record.entries
            self._records.append(record._replace(entries=None))
        self.index = labels
        self.parameter_names = list(dict.fromkeys([*record.names for record in self._records]))
        self.log_likelihood, self.converged = self._series("log_likelihood"), self._series("converged")
        self.method, self.integration_error = self._series("method"), self._series("integration_error")
        self.status, self.notes = self._series("status"), self._series("notes")

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def params(self) -> pd.DataFrame:
        return by_parameter(self._records, "values", self.parameter_names, self.index)

    @cached_property
    def standard_errors(self) -> pd.DataFrame:
        return by_parameter(self._records, "errors", self.parameter_names, self.index)

    def test(self, contrast: Any, value: Any = 0.0) -> pd.DataFrame:
        """For each response, the Wald test of `Fit.test` that `contrast` equals `value`, and its fdr.

        `contrast` is a name, a dict from name to weight, a list of either, or a matrix. A single restriction also has
        its estimate and se. The fdr is Benjamini and Hochberg's, over the responses that have a p-value. One that did
        not converge has none.
        """
        if self._entries is None:
            raise ValueError(f"No response has a fit to test: {tally(self.status)}.")
        return many_tests.wald_tests(self._records, self._entries, contrast, value, self.index)

    def __repr__(self) -> str:
        return f"Fits of {len(self):,} responses: {tally(self.status)}\n{self.params.assign(status=self.status)}"

    def _series(self, field: str) -> pd.Series:
        return pd.Series([getattr(record, field) for record in self._records], self.index, name=field)


def warn_of_trouble(fits: ManyFits) -> None:
    """One warning for all responses."""
    if (troubled := ~fits.status.isin(["ok", "boundary"])).any():
        first = int(troubled.argmax())
        warnings.warn(
            f"{troubled.sum():,} of {len(fits):,} responses need attention ({tally(fits.status[troubled])}): see "
            f"status and notes. The first is {fits.index[first : first + 1].tolist()[0]!r}. {fits.notes.iloc[first]}",
            FitWarning,
            stacklevel=3,
        )


def fit_columns(
    model: Model,
    parameters: Parameters,
    data: GroupedData,
    settings: Settings,
    column: str,
    responses: Iterable[Any],
    count: int,
) -> Iterator[Record]:
    """Fit each of `responses` in place of `data.rows[column]`, whose order and type they have."""
    varying = (None if (y == y.flat[0]).all() else {column: y} for y in responses)
    for found in estimate_many(model, parameters, data, settings, varying, count):
        if found is None:
            yield Record("constant", "The response has one value in every row, so nothing can be estimated.")
        elif isinstance(found, ValueError):
            yield Record("failed", str(found))
        else:
            fit = Fit(model, data, found)  # only read for its numbers: the data hold another response
            yield record_of(fit, fit.notes)


def fit_many(
    model: Model,
    params: Any,
    data: GroupedData,
    responses: Any,
    method: Rule | Auto = Auto(),
    *,
    column: str = "y",
    constraints: Any = None,
    fixed: Any = None,
    log_prior: Callable[[Any], Any] | None = None,
    max_steps: int = 2000,
    progress: bool | None = None,
) -> ManyFits:
    """Fit one model to each of many responses, as `fit` would with that response among the rows of `data`.

    Args:
        params: the start for every response.
        data: from `group`, with the columns that all responses share.
        responses: rows by responses: an array, a scipy.sparse matrix, a data frame or a dict of columns.
            Rows are matched by position with those that `group` was given.
        column: the key under which the model's functions find the response in a row.
        method, constraints, fixed, log_prior, max_steps, progress: as in `fit`.
    """
    check_arguments(model, data)
    if not isinstance(data.rows, dict) or not isinstance(column, str):
        raise TypeError('The rows of data must be a dict or a data frame, and column a key for it, such as "y".')
    columns, order = ResponseColumns(responses, data.n_rows, None), np.asarray(data.positions)
    dtype = np.dtype(f"i{data.dtype.itemsize}") if columns.whole else data.dtype  # as `group` would store them
    data = to_device(replace(data, rows=data.rows | {column: np.zeros(data.n_rows, dtype)}))
    with jax.enable_x64(True):
        parameters = Parameters(params, constraints, fixed, data.dtype)
    ordered = (y[order].astype(dtype) for y in columns)
    records = fit_columns(
        model, parameters, data, Settings(method, log_prior, None, max_steps), column, ordered, len(columns)
    )
    fits = ManyFits(track(records, len(columns), "Fitting", progress), columns.labels)
    warn_of_trouble(fits)
    return fits
