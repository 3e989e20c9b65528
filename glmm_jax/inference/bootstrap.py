"""The parametric bootstrap: simulate from a fit, and fit each set of responses as the data were fitted."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.arguments import check_count, check_level
from glmm_jax.engine.data import to_device
from glmm_jax.fitting.progress import track
from glmm_jax.inference.intervals import table
from glmm_jax.inference.many import fit_columns
from glmm_jax.inference.notes import FitWarning
from glmm_jax.inference.records import Record, by_parameter, tally
from glmm_jax.inference.responses import generator
lazy from glmm_jax.inference.result import Fit

MAX_REPLICATES = 10**6


class Bootstrap:
    """The estimates from responses that were simulated from a fit, with new random effects each time.

    Attributes:
        replicates: a row for each replicate and a column for each of the fit's parameters; NaN where it failed.
        status, notes: each replicate's, as in `ManyFits`.
        n_failed: how many replicates could not be fitted or did not converge. They count in no interval.
    """

    def __init__(self, fit: Fit, records: list[Record]) -> None:
        index, self._entries = pd.RangeIndex(len(records), name="replicate"), fit.entries
        counted = [record if record.converged else Record(record.status, record.notes) for record in records]
        self.replicates = by_parameter(counted, "values", self._entries.names, index)
        self.status = pd.Series([record.status for record in records], index, name="status")
        self.notes = pd.Series([record.notes for record in records], index, name="notes")
        self.n_failed = sum(not record.converged for record in records)

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals, beside the fit's estimates and the standard deviation of the replicates.

        Replicates on a boundary count, infinite ones too. An undefined one, such as the correlation of an effect with
        no variance, is left out of that parameter's interval alone.
        """
        check_level(level)
        rows = [_spread(np.sort(column.dropna().to_numpy()), level) for _, column in self.replicates.items()]
        columns = dict(zip(("se", "lower", "upper"), np.reshape(rows, (-1, 3)).T, strict=True))
        found = table({"estimate": self._entries.values, **columns}, self._entries.names, "parameter")
        found.attrs.update(n_replicates=len(self.replicates), n_failed=self.n_failed)
        return found

    def __repr__(self) -> str:
        facts = f"{len(self.status):,} replicates, {self.n_failed:,} failed ({tally(self.status)})"
        return f"Parametric bootstrap: {facts}\n95% percentile intervals\n{self.confint().to_string()}"


def _spread(ordered: np.ndarray, level: float) -> list[float]:
    """The standard deviation, and the values of rank (n + 1) α and (n + 1)(1 - α)."""
    if len(ordered) < 2:
        return [np.nan] * 3
    ranks = np.clip((len(ordered) + 1) * (1 + np.array([-1, 1]) * level) / 2 - 1, 0, len(ordered) - 1).round(9)
    below, above = ordered[np.floor(ranks).astype(int)], ordered[np.ceil(ranks).astype(int)]
    with np.errstate(invalid="ignore"):
        between = below + ranks % 1 * (above - below)
    limits = np.where(np.isfinite(between), between, [below[0], above[1]])
    return [ordered.std(ddof=1) if np.isfinite(ordered).all() else np.inf, *limits]


def bootstrap(fit: Fit, n: int, seed: Any, progress: bool | None) -> Bootstrap:
    check_count("n", n)
    if n > MAX_REPLICATES:
        raise ValueError(f"n={n:,} is more than the limit of {MAX_REPLICATES:,} replicates.")
    if not np.isin(np.asarray(fit.data.weights), (0, 1)).all():
        raise ValueError(
            "A group with a weight stands for several groups, which the bootstrap would have to draw one by one. "
            "Repeat the groups under labels of their own, or use sandwich standard errors."
        )
    records = fit._replicates(int(n), generator(seed))
    slim = (
        record._replace(covariance=None, entries=None, satterthwaite=None)
        for record in track(records, n, "Bootstrap", progress)
    )
    result = Bootstrap(fit, list(slim))
    if result.n_failed:
        failed = result.status[result.replicates.isna().all(axis=1)]
        warnings.warn(
            f"{result.n_failed:,} of {n:,} bootstrap replicates failed ({tally(failed)}) and are left out. "
            f"The first: {result.notes[failed.index[0]]}",
            FitWarning,
            stacklevel=3,
        )
    return result


def sampled_replicates(fit: Fit, n: int, rng: np.random.Generator) -> Iterator[Record]:
    """Of a hand-written model. Each starts at the estimates, unless those lie on a plateau that it could not leave."""
    blocks, estimate = fit.responses.draw(n, rng), fit.estimate
    assert fit.sampler is not None
    column, parameters = fit.sampler.column, estimate.parameters
    if not estimate.flat:
        parameters = parameters.starting_at(estimate.theta)
    # Draws take the data's type, and so its compiled code, unless continuous values had been recorded as integers.
    first, data = next(blocks), to_device(fit.data.loaded())
    dtype = data.rows[column].dtype
    if dtype.kind != "f" and not _fits_in(dtype, first):
        dtype = data.dtype
        data = to_device(replace(data, rows=data.rows | {column: np.asarray(data.rows[column], dtype)}))

    def cast(y: np.ndarray) -> np.ndarray:
        if dtype.kind != "f" and not _fits_in(dtype, y):
            raise ValueError(f"The sampler drew values that {column!r}, of type {dtype}, cannot hold. Make it a float.")
        return y.astype(dtype)

    responses = (cast(y) for block in chain([first], blocks) for y in block)
    return fit_columns(fit.model, parameters, data, estimate.settings, column, responses, n)


def _fits_in(dtype: np.dtype, values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())
