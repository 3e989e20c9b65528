"""The replicates of a formula's parametric bootstrap."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from glmm_jax.formula.design import Design, Predictor
from glmm_jax.formula.refits import Observed, fit_responses
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.rows import fitted_rows
from glmm_jax.formula.simulation import FormulaResponses
from glmm_jax.inference.records import Record

MAX_REPEATED_ROWS = 10**7


def replicates(fit: FormulaFit, n: int, rng: np.random.Generator) -> Iterator[Record]:
    if fit.family.censored:
        raise ValueError(
            "The bootstrap cannot simulate a censored response, because the model does not say which values would "
            'be censored. Use fit.confint(method="profile").'
        )
    design, rows, outcome, settings = fit.design, fitted_rows(fit), fit.outcome, fit.estimate.settings
    if "frequency" in design.weights:  # each observation gets a draw of its own
        if fit.n_obs > MAX_REPEATED_ROWS:
            raise ValueError(
                f"The bootstrap draws each of the {fit.n_obs:,} observations that frequency= stands for, "
                f"and its limit is {MAX_REPEATED_ROWS:,}."
            )
        places = np.repeat(np.arange(len(rows)), design.weights["frequency"].astype(int))
        design, rows = _repeated(design, places), rows.take(places)
        outcome = replace(outcome, trials=rows.columns.get("trials"))

    def observed(y: np.ndarray) -> Observed | Record:
        if outcome.family.invalid(y, outcome.trials).any():
            return Record("invalid", f"A simulated value was not among the {outcome.family.support.expected}.")
        if outcome.family.absorbs_intercept and len(np.unique(y)) <= fit.outcome.y.max():
            return Record("failed", "A level of the response was never drawn.")
        return Observed(design, replace(outcome, y=y))

    responses = (observed(y) for block in FormulaResponses(fit, rows).draw(n, rng) for y in block)
    return fit_responses(design, responses, n, settings.method, fit.reml, settings.max_steps)


def _repeated(design: Design, places: np.ndarray) -> Design:
    """What a fit reads of a design, with one row for each of `places` and no frequencies."""

    def columns(old: Any) -> Any:
        return replace(old, matrix=old.matrix[places])

    def predictor(old: Predictor) -> Predictor:
        random = tuple(replace(term, columns=columns(term.columns)) for term in old.random)
        offset = None if old.offset is None else old.offset[places]
        return replace(old, fixed=columns(old.fixed), offset=offset, random=random)

    return replace(
        design,
        predictors={role: predictor(old) for role, old in design.predictors.items()},
        groups={name: replace(factor, codes=factor.codes[places]) for name, factor in design.groups.items()},
        weights={kind: values[places] for kind, values in design.weights.items() if kind != "frequency"},
        index=design.index[places],
    )
