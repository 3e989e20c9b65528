"""Simulation from a hand-written model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.posterior import posterior
from glmm_jax.engine.program import Traced
from glmm_jax.engine.rules import Laplace
from glmm_jax.engine.tracing import trace
from glmm_jax.inference.responses import Responses
from glmm_jax.inference.user_rows import (
    as_key,
    at_rows,
    each_row,
    in_given_order,
    level_codes,
    on_device,
    row_index,
    subject_of_rows,
    with_subject,
    zero_effects,
)
lazy from glmm_jax.inference.result import Fit

_BLOCK = 2**16  # responses in one call


@dataclass(frozen=True)
class Sampler:
    """The two draws that match a `Model`'s two densities. Both are written in JAX.

    Args:
        column: the key of the response in the data's rows.
        observation: `f(key, params, b, row)`, one row's response. For `Model.per_subject` it is
            `f(key, params, b, rows, mask)`, and returns a response for each of the rows.
        effects: `f(key, params)`, one subject's effects. With several grouping factors, a dict of such functions.

    When the data have a table of subjects, both get that subject's entry as one more argument.
    """

    column: str
    observation: Callable[..., Any]
    effects: Any

    def __post_init__(self) -> None:
        effects = self.effects.values() if isinstance(self.effects, Mapping) else [self.effects]
        if not isinstance(self.column, str) or not all(map(callable, [self.observation, *effects])):
            raise TypeError('A Sampler takes a column and two functions, as in gj.Sampler("y", observation, effects).')


def random_key(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """The words of JAX keys, which `as_key` wraps inside compiled code."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


@partial(jax.jit, static_argnums=1)
def _draw_block(draw: Traced, with_effects: bool, keys: jax.Array, effects: Any) -> jax.Array:
    return jax.vmap(lambda key: draw(key, effects) if with_effects else draw(key))(keys)


class SampledResponses(Responses):
    """Rows are in the order of `data.rows`. A value of the effects is laid out like `fit.modes`."""

    def __init__(self, fit: Fit) -> None:
        if not isinstance(fit.sampler, Sampler):
            raise TypeError(
                "A hand-written model needs a sampler for this. Pass sampler=gj.Sampler(column, observation, effects) "
                "to gj.fit, or set fit.sampler."
            )
        rows = fit.data.rows
        if not isinstance(rows, Mapping) or fit.sampler.column not in rows:
            raise ValueError(f"The sampler draws the column {fit.sampler.column!r}, but the data's rows have none.")
        self._fit, self._sampler, self._subject = fit, fit.sampler, subject_of_rows(fit.data)
        self.counts = self.copies = np.asarray(fit.data.weights, float)[self._subject]
        self.index, self._modes = row_index(fit.data), fit.modes

    @cached_property
    def observed(self) -> np.ndarray:
        values = np.asarray(self._fit.data.rows[self._sampler.column], float)
        if values.ndim != 1:
            raise ValueError(f"This needs one number in each row, but {self._sampler.column!r} holds arrays.")
        return values

    def column(self, name: str) -> np.ndarray:
        if name not in (rows := self._fit.data.rows):
            raise ValueError(f"The data's rows have no column {name!r}. Pass its values in place of its name.")
        return self.in_order(np.asarray(rows[name]))

    def effects(self, kind: str) -> Any:
        return self._modes if kind == "conditional" else zero_effects(self._fit.model, self._fit.data)

    def in_order(self, values: np.ndarray) -> np.ndarray:
        return in_given_order(values, self._fit.data)

    def sample_effects(self, n: int, rng: np.random.Generator) -> Iterator[Any]:
        fit = self._fit
        method = fit.method if fit.data.factors is None else Laplace()
        with jax.enable_x64(True):
            given = posterior(fit.model, fit.params, fit.data, method, start=self._modes)
            draws = jax.tree.map(np.asarray, given.sample(as_key(random_key(rng)), n))
        return (jax.tree.map(lambda x, k=k: x[k], draws) for k in range(n))

    def draw(self, n: int, rng: np.random.Generator, effects: Any = None) -> Iterator[np.ndarray]:
        size = int(np.clip(_BLOCK // len(self._subject), 1, 64))
        with jax.enable_x64(True):
            draw = trace(self._one_set, np.zeros(2, np.uint32), *([] if effects is None else [effects]))
            draw, effects = jax.device_put((draw, effects))
        for first in range(0, n, size):
            with jax.enable_x64(True):
                block = _draw_block(draw, effects is not None, random_key(rng, size), effects)
            yield np.asarray(block)[: n - first]

    def _one_set(self, words: jax.Array, effects: Any = None) -> jax.Array:
        fit, data, (effects_key, key) = self._fit, self._fit.data, jax.random.split(as_key(words))
        # From an array, which is an input of the compiled code, where single numbers would be part of it.
        params = on_device(fit.estimate.parameters.to_params(jnp.asarray(fit.estimate.theta)))
        b = at_rows(self._new_effects(effects_key, params) if effects is None else effects, level_codes(data))
        draws = each_row(fit.model, data, b, lambda key, *rest: self._sampler.observation(key, params, *rest), key)
        if draws.shape != (wanted := data.rows[self._sampler.column].shape):
            raise ValueError(f"The sampler's observation must have shape {wanted[1:]} a row, not {draws.shape[1:]}.")
        return draws

    def _new_effects(self, key: jax.Array, params: Any) -> Any:
        data = self._fit.data
        functions, structure = jax.tree.flatten(self._sampler.effects)
        if (list(sorted(self._sampler.effects)) if isinstance(self._sampler.effects, Mapping) else None) != (
            data.factors and sorted(data.labels)
        ):
            raise ValueError("The sampler needs one function for the effects, or a dict with one for each factor.")

        def draws(function: Callable[..., Any], key: jax.Array, labels: np.ndarray) -> Any:
            keys, places = jax.random.split(key, len(labels)), np.arange(len(labels))
            return jax.vmap(lambda key, place: function(key, params, *with_subject(data, place)))(keys, places)

        parts = map(draws, functions, jax.random.split(key, len(functions)), jax.tree.leaves(data.labels), strict=True)
        effects = jax.tree.unflatten(structure, parts)
        if (found := _layout(effects)) != (wanted := _layout(self._modes)):
            raise ValueError(f"The sampler's effects must be laid out like the model's, {wanted}, not {found}.")
        return effects


def _layout(effects: Any) -> Any:
    return jax.tree.map(lambda x: f"shape {np.shape(x)[1:]}", effects)
