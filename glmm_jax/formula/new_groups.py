"""The effects of groups from observations that the fit has not seen, with the parameters held at their estimates."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from glmm_jax.engine.data import take
from glmm_jax.engine.grouping import group
from glmm_jax.engine.model import Model
from glmm_jax.engine.rules import Laplace
from glmm_jax.fitting.objective import Objective
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.formula.conditioned import Conditioned
from glmm_jax.formula.errors import DataError, listing
from glmm_jax.formula.linear import Effects, Linear
from glmm_jax.formula.rows import Rows, fitted_rows, new_rows
from glmm_jax.formula.rowwise import log_density
lazy from glmm_jax.formula.result import FormulaFit


def condition_on(fit: FormulaFit, frame: Any) -> Conditioned:
    return _condition(fit, frame)[0]


def effects_for(fit: FormulaFit, frame: Any) -> dict[str, pd.DataFrame]:
    """The conditional modes and standard deviations of the groups in `frame`, from its rows alone, without refitting.

    For each grouping factor there is a frame with the columns `["estimate"]` and `["sd"]`. With several factors, the
    groups that the fit knows keep their effects, and only new ones are listed.
    """
    known, learnt = _condition(fit, frame)
    return {
        name: pd.concat({"estimate": known.modes_table(name, codes), "sd": known.deviations_table(name, codes)}, axis=1)
        for name, codes in learnt.items()
    }


def _condition(fit: FormulaFit, frame: Any) -> tuple[Conditioned, dict[str, np.ndarray]]:
    """Also the codes of the groups whose effects come from `frame`: all of them, or with several factors the new."""
    groups, fitted = list(fit.design.groups), fitted_rows(fit)
    if not groups:
        raise ValueError("The model has no random effects for new observations to inform.")
    rows = new_rows(fit, frame, terms=groups, labels=groups, columns=("y", "trials", "precision", "frequency"))
    free = {name: (len(groups) == 1) | (rows.codes[name] >= len(fitted.levels[name])) for name in groups}
    if not (free := {name: mask for name, mask in free.items() if mask.any()}):
        raise DataError(f"The fit already knows every group of {listing(groups)} in these rows. Label new groups anew.")
    if (open_ := rows.undetermined()).any():
        raise DataError(f"The fit does not determine the mean of row {rows.index[rows.positions[open_.argmax()]]!r}.")
    learnt = {name: np.unique(rows.codes[name][mask]) for name, mask in free.items()}
    modes = {name: u.copy() for name, u in fit.conditioned.effects_of(rows).items()}
    for name, codes in learnt.items():
        modes[name][codes] = 0
    for name, found in _search(fit.linear, rows, modes, free).items():
        modes[name][learnt[name]] = found[-len(learnt[name]) :]
        if (failed := np.isnan(modes[name]).any(1)).any():
            raise DataError(f"No mode was found for the effects of {listing(rows.levels[name][failed].tolist())}.")
    others = ~np.any([np.isin(fitted.codes[name], codes) for name, codes in learnt.items()], axis=0)
    return Conditioned(fit.linear, modes, rows.levels, [fitted.take(others), rows]), learnt


def _search(linear: Linear, rows: Rows, held: Effects, free: dict[str, np.ndarray]) -> Effects:
    """By the engine, on a model in which all else is an offset. Held groups share the label -1 and load on nothing."""
    parts = [part for part in linear.parts if part.group in free]
    loadings = {str(part.number): linear.loadings(rows, part) * free[part.group][:, None] for part in parts}

    def by_factor(values: dict[str, Any]) -> Any:
        return values if len(free) > 1 else next(iter(values.values()))

    def named(values: Any) -> dict[str, Any]:
        return values if len(free) > 1 else dict.fromkeys(free, values)

    def log_likelihood(shape: Any, u: Any, entries: Any) -> Any:
        row = dict(entries["row"])
        for part in parts:
            row[part.role] += entries["loadings"][str(part.number)] @ named(u)[part.group][part.span]
        return log_density(linear.family, row, shape)

    model = Model(
        log_likelihood,
        by_factor(dict.fromkeys(free, lambda shape, u: -0.5 * (u**2).sum())),
        by_factor({name: np.zeros(linear.sizes[name]) for name in free}),
    )
    # The engine wants factors that differ and have two levels. Spare rows that load on nothing see to that.
    spare = np.arange(len(free) + 1 if len(free) > 1 else 0)
    finest_first = sorted(free, key=lambda name: -len(held[name]))
    labels = {
        name: np.append(np.where(free[name], rows.codes[name], -1), -2 - np.maximum(spare, k))
        for k, name in enumerate(finest_first)
    }
    entries = {
        "row": take(linear.predictors(rows, held) | rows.columns, np.arange(len(rows) + len(spare))),
        "loadings": {key: np.pad(x, [(0, len(spare)), (0, 0)]) for key, x in loadings.items()},
    }
    with jax.enable_x64(True):  # as a fit would, whose compiled code serves other numbers of rows and groups
        parameters = Parameters(linear.shape)
        with Objective(model, parameters, group(entries, by_factor(labels)), None) as objective:
            (found,) = objective.from_modes(parameters.start, Laplace(), [None])
    return named(found.per_subject("mode"))
