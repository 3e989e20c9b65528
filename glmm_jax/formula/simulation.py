"""The responses of a fitted formula as random variables, from its family's own functions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from glmm_jax.engine.data import take
from glmm_jax.families import Family
from glmm_jax.families._sampling import as_recipe
from glmm_jax.formula.linear import Effects
from glmm_jax.formula.model import is_linear
from glmm_jax.formula.rows import Rows
from glmm_jax.formula.rowwise import chunk_size, fast_log_density, inputs_of, rowwise
from glmm_jax.formula.submodels import row_weights
from glmm_jax.inference.responses import Responses
from glmm_jax.inference.sampler import random_key
from glmm_jax.inference.user_rows import as_key
lazy from glmm_jax.formula.result import FormulaFit

_BLOCK = 2**16  # responses at once
_REDRAWS = 1000
_STEPS, _TURNS = 30, 10  # Metropolis steps for each factor, and in how many turns if there are several
_STEPS_PER_EFFECT = 10  # which leave a correlation of about 0.01
_MAX_SUMMED = 40  # a count up to which summing its probabilities beats the incomplete beta or gamma function
_IMPOSSIBLE = -1e100  # a log density whose differences stay finite


def _sample(family: Family, row: dict[str, Any], shape: Any) -> Any:
    return family.sample(as_key(row["key"][0]), inputs_of(row, shape))


def _sampling_parameters(family: Family, row: dict[str, Any], shape: Any) -> Any:
    parameters = as_recipe(family.sample).parameters(inputs_of(row, shape))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, row["mean"].shape), parameters)


def _moments(family: Family, row: dict[str, Any], shape: Any) -> Any:
    return family.mean(inputs_of(row, shape)), family.variance(inputs_of(row, shape))


def _cdf(family: Family, row: dict[str, Any], shape: Any) -> Any:
    return family.cdf(jnp.asarray(row["y"]), inputs_of(row, shape))


def response_sampler(family: Family, row: dict[str, Any], shape: Any, size: int) -> Callable[..., np.ndarray]:
    """`f(rng, layout)`: responses in an array of a shape to which the predictors and weights in `row` broadcast."""
    recipe, own = as_recipe(family.sample), np.broadcast_shapes(*(np.shape(x) for x in row.values()))

    def flat(layout: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {name: np.broadcast_to(x, layout).ravel() for name, x in row.items()}

    def by_keys(rng: np.random.Generator, layout: tuple[int, ...]) -> np.ndarray:
        n = math.prod(layout)
        keys = np.repeat(random_key(rng, -(-n // size)), size, axis=0)[:n]
        return rowwise(_sample, family, flat(layout) | {"key": keys}, shape, size=size).reshape(layout)

    if recipe.needs_key:
        return by_keys
    parameters = rowwise(_sampling_parameters, family, flat(own), shape, size=size)
    parameters = jax.tree.map(lambda x: x.reshape(own), parameters)
    return lambda rng, layout: recipe.in_numpy(rng, parameters, layout)


def weights_of(rows: Rows) -> dict[str, np.ndarray]:
    return {name: rows.columns[name] for name in ("trials", "precision") if name in rows.columns}


def level_values(fit: FormulaFit) -> np.ndarray:
    """The numbers that stand for an ordinal response's levels: their own, or 1, 2, ... for labels."""
    levels = fit.outcome.levels
    assert levels is not None
    return levels.to_numpy(float) if levels.dtype.kind in "iuf" else np.arange(1.0, len(levels) + 1)


class FormulaResponses(Responses):
    """Responses are in the family's coding: successes for a binomial, and level numbers for an ordinal response."""

    def __init__(self, fit: FormulaFit, rows: Rows) -> None:
        self._fit, self._linear, self._rows, self.index = fit, fit.linear, rows, rows.index
        weights = row_weights(fit.design)
        self.counts = np.ones(len(fit.index)) if weights is None else weights
        self.copies = fit.design.weights.get("group_weights", np.ones(len(fit.index)))

    @property
    def observed(self) -> np.ndarray:
        y = self._rows.columns["y"]
        return np.where(y[:, 0] == y[:, 1], y[:, 0], np.nan) if self._fit.family.censored else y

    def column(self, name: str) -> pd.Series:
        if name not in (columns := self._fit.design.table.columns):
            raise ValueError(f"The model does not use a column {name!r}. Pass its values in place of its name.")
        return columns[name]

    def effects(self, kind: str) -> Effects:
        return self._fit.conditioned.effects_of(self._rows) if kind == "conditional" else {}

    def sample_effects(self, n: int, rng: np.random.Generator) -> Iterator[Effects]:
        """Metropolis steps correct the normal approximation, for one factor at a time."""
        known, linear = self._fit.conditioned, self._linear
        spreads = {} if is_linear(linear.family, linear.submodels) else {k: known.given_others(k) for k in known.modes}
        turns = _TURNS if len(spreads) > 1 else 1
        # One chain serves all the draws where a few steps make it forget its place. Otherwise each draw has its own.
        gap = _STEPS_PER_EFFECT * sum(u.shape[1] for u in known.modes.values())
        effects: Effects = {}
        for k in range(n):
            if k and len(spreads) == 1 and gap < _STEPS:
                effects, steps = dict(effects), gap
            else:
                effects, steps = known.normal_draw(rng), _STEPS // turns
            for name in turns * list(spreads):
                u, heights = effects[name], self._heights(effects, name)
                current = heights(u)
                for _ in range(steps):
                    step = spreads[name].colour(rng.normal(size=u.size)).reshape(u.shape)
                    trial = heights(moved := u + 2.4 / u.shape[1] ** 0.5 * step)
                    taken = trial - current > -rng.exponential(size=len(u))
                    u, current = np.where(taken[:, None], moved, u), np.where(taken, trial, current)
                effects[name] = u
            yield effects

    def _heights(self, effects: Effects, name: str) -> Callable[[np.ndarray], np.ndarray]:
        """Each level's log posterior as a function of one factor's effects, with those of the others held."""
        rows, linear, codes = self._rows, self._linear, self._rows.codes[name]
        held = linear.predictors(rows, {other: u for other, u in effects.items() if other != name}) | rows.columns
        loadings = {part: linear.loadings(rows, part).T.copy() for part in linear.parts if part.group == name}

        def heights(u: np.ndarray) -> np.ndarray:
            row = dict(held)
            for part, columns in loadings.items():
                for loading, effect in zip(columns, u.T[part.span], strict=True):
                    row[part.role] = row[part.role] + loading * effect.take(codes)
            densities = np.fmax(rowwise(fast_log_density, linear.family, row, linear.shape), _IMPOSSIBLE)
            return np.bincount(codes, densities, len(u)) - (u**2).sum(1) / 2

        return heights

    def draw(self, n: int, rng: np.random.Generator, effects: Effects | None = None) -> Iterator[np.ndarray]:
        rows, linear = self._rows, self._linear
        sets, size = max(_BLOCK // len(rows), 1), chunk_size(len(rows))

        def sampler(etas: dict[str, np.ndarray]) -> Callable[..., np.ndarray]:
            return response_sampler(linear.family, etas | weights_of(rows), linear.shape, size)

        held = None if effects is None else sampler(linear.predictors(rows, effects))
        for first in range(0, n, sets):  # whole blocks are drawn, so that a larger n only adds sets
            effects_rng, rows_rng = rng.spawn(2)
            sample = held or sampler(self._new_predictors(sets, effects_rng))
            yield sample(rows_rng, (sets, len(rows)))[: n - first]

    def _new_predictors(self, sets: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Effects that take a mean out of the family's range are impossible, and are drawn again."""
        rows, linear, (lower, upper) = self._rows, self._linear, self._linear.family.domain
        effects = {name: rng.normal(size=(sets, len(rows.levels[name]), q)) for name, q in linear.sizes.items()}
        for _ in range(_REDRAWS):
            etas = linear.predictors(rows, effects)
            outside = (etas["mean"] <= lower) | (etas["mean"] >= upper)
            if not outside.any():
                return etas
            which, row = np.nonzero(np.broadcast_to(outside, (sets, len(rows))))
            for name, u in effects.items():
                u[which, rows.codes[name][row]] = rng.normal(size=(len(row), u.shape[-1]))
        raise ValueError(
            f"Under the {linear.family.link.name} link, the mean of row {rows.index[rows.positions[row[0]]]!r} is "
            "outside the family's range for nearly all effects, so it cannot be simulated."
        )

    def moments(self, effects: Effects, rng: np.random.Generator, n: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return rowwise(_moments, self._fit.family, self._row(effects), self._linear.shape)

    def probabilities(self, effects: Effects, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        family, row, y = self._fit.family, self._row(effects), self._rows.columns["y"]
        found, size = np.zeros((2, len(y))), chunk_size(len(y))

        def at(function: Any, places: np.ndarray, y: np.ndarray, size: int | None = None) -> np.ndarray:
            return rowwise(function, family, take(row, places) | {"y": y}, self._linear.shape, size=size)

        summed = y <= _MAX_SUMMED if family.support.discrete and not family.censored else np.zeros(len(y), bool)
        places, count = np.flatnonzero(summed), family.support.lower
        while places.size:
            found[0, places] = found[1, places]
            found[1, places] += np.exp(at(fast_log_density, places, np.full(len(places), count), size))
            places, count = places[y[places] > count], count + 1
        if (places := np.flatnonzero(~summed)).size:
            y = y[places]
            if family.censored:
                found[:, places] = [at(_cdf, places, end) for end in y.T]
            elif family.support.discrete:
                found[:, places] = at(_cdf, places, y - 1)
                found[1, places] += np.exp(at(fast_log_density, places, y, size))
            else:  # only zero can be an atom
                found[:, places] = at(_cdf, places, y)
                if (zeros := places[y == 0]).size:
                    found[0, zeros] = at(_cdf, zeros, np.full(len(zeros), -1e-300), size)
        lower, upper = np.minimum(found, 1)
        return lower, upper

    def _row(self, effects: Effects) -> dict[str, np.ndarray]:
        return self._linear.predictors(self._rows, effects) | weights_of(self._rows)

    def on_response_scale(self, values: np.ndarray) -> np.ndarray:
        return values / np.maximum(self._rows.columns.get("trials", 1), 1)

    def table(self, draws: np.ndarray) -> pd.DataFrame:
        fit, rows, levels = self._fit, self._rows, self._fit.outcome.levels
        draws = draws / rows.columns["trials"][:, None] if "trials" in fit.design.weights else draws
        if fit.family.absorbs_intercept and levels is not None and levels.dtype.kind not in "iuf":
            codes = np.nan_to_num(rows.spread(draws), nan=-1).astype(int).T
            return pd.DataFrame(dict(enumerate(pd.Categorical.from_codes(c, levels, True) for c in codes)), rows.index)
        draws = rows.spread(level_values(fit)[draws.astype(int)] if fit.family.absorbs_intercept else draws)
        return pd.DataFrame(draws, rows.index, copy=False)
