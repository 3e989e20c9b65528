"""Simulation from a hand-written model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.posterior import posterior
from glmm_jax.engine.program import Traced
from glmm_jax.engine.tracing import trace
from glmm_jax.inference.responses import Responses

if TYPE_CHECKING:
    import pandas as pd

    from glmm_jax.inference.fit import Fit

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


def as_key(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def row_index(data: GroupedData) -> "pd.MultiIndex":
    """Each row's subject, and its number among that subject's rows in the user's order."""
    import pandas as pd

    subject = subject_of_rows(data)
    number = np.arange(len(subject)) - np.asarray(data.starts)[subject]
    return pd.MultiIndex.from_arrays([data.labels[subject], number], names=["subject", "row"])


def subject_of_rows(data: GroupedData) -> np.ndarray:
    return np.repeat(np.arange(data.n_subjects), np.asarray(data.counts))


def with_subject(subjects: Any, place: Any) -> tuple[Any, ...]:
    """The extra argument that the user's functions get when the data have a table of subjects."""
    return () if subjects is None else (jax.tree.map(lambda x: x[place], subjects),)


def new_effects(sampler: Sampler, params: Any, key: jax.Array, subjects: Any, n_subjects: int) -> Any:
    def one(key: jax.Array, place: jax.Array) -> Any:
        return sampler.effects(key, params, *with_subject(subjects, place))

    return jax.vmap(one)(jax.random.split(key, n_subjects), jnp.arange(n_subjects))


def zero_effects(fit: "Fit") -> Any:
    """Zero in the unconstrained coordinates, which is 1 for positive effects."""
    with jax.enable_x64(True):
        zero = fit.model.coordinates.to_effects(jax.device_put(np.zeros(fit.model.coordinates.size)))
    return jax.tree.map(np.asarray, zero)


@partial(jax.jit, static_argnums=1)
def _draw_block(draw: Traced, with_effects: bool, keys: jax.Array, effects: Any) -> jax.Array:
    return jax.vmap(lambda key: draw(key, effects) if with_effects else draw(key))(keys)


class SampledResponses(Responses):
    """Rows are in the order of `data.rows`. A value of the effects is laid out like `fit.modes`."""

    def __init__(self, fit: "Fit") -> None:
        if not isinstance(fit.sampler, Sampler):
            raise TypeError(
                "A hand-written model needs a sampler for this. Pass sampler=gj.Sampler(column, observation, effects) "
                "to gj.fit, or set fit.sampler."
            )
        rows = fit.data.rows
        if not isinstance(rows, Mapping) or fit.sampler.column not in rows:
            raise ValueError(f"The sampler draws the column {fit.sampler.column!r}, but the data's rows have none.")
        self._fit, self._sampler, self._subject = fit, fit.sampler, subject_of_rows(fit.data)
        self.counts = np.asarray(fit.data.weights, float)[self._subject]
        self.index, self._modes = row_index(fit.data), fit.modes

    @cached_property
    def observed(self) -> np.ndarray:
        values = np.asarray(self._fit.data.rows[self._sampler.column], float)
        if values.ndim != 1:
            raise ValueError(f"This needs one number in each row, but {self._sampler.column!r} holds arrays.")
        return values

    def effects(self, kind: str) -> Any:
        if kind == "conditional":
            return self._modes
        return jax.tree.map(lambda x, like: np.broadcast_to(x, like.shape), zero_effects(self._fit), self._modes)

    def sample_effects(self, n: int, rng: np.random.Generator) -> list[Any]:
        fit = self._fit
        with jax.enable_x64(True):
            given = posterior(fit.model, fit.params, fit.data, fit.method, start=fit.modes)
            draws = jax.tree.map(np.asarray, given.sample(as_key(random_key(rng)), n))
        return [jax.tree.map(lambda x, k=k: x[k], draws) for k in range(n)]

    def draw(self, n: int, rng: np.random.Generator, effects: Any = None) -> Iterator[np.ndarray]:
        size = int(np.clip(_BLOCK // len(self._subject), 1, 64))
        with jax.enable_x64(True):
            draw = trace(self._one_set, np.zeros(2, np.uint32), *([] if effects is None else [effects]))
        for first in range(0, n, size):
            with jax.enable_x64(True):
                block = _draw_block(draw, effects is not None, random_key(rng, size), effects)
            yield np.asarray(block)[: n - first]

    def _one_set(self, words: jax.Array, effects: Any = None) -> jax.Array:
        fit, data, (effects_key, key) = self._fit, self._fit.data, jax.random.split(as_key(words))
        params = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, fit.params)
        if effects is None:
            effects = new_effects(self._sampler, params, effects_key, data.subjects, data.n_subjects)
            if (found := _layout(effects)) != (wanted := _layout(self._modes)):
                raise ValueError(f"The sampler's effects must be laid out like the model's, {wanted}, not {found}.")

        def one(key: jax.Array, subject: Any, *rows: Any) -> jax.Array:
            b = jax.tree.map(lambda x: x[subject], effects)
            return jnp.asarray(self._sampler.observation(key, params, b, *rows, *with_subject(data.subjects, subject)))

        if fit.model.whole_subjects:
            draws = self._by_subject(one, key)
        else:
            draws = jax.vmap(one)(jax.random.split(key, len(self._subject)), self._subject, data.rows)
        if draws.shape != (wanted := data.rows[self._sampler.column].shape):
            raise ValueError(f"The sampler's observation must have shape {wanted[1:]} a row, not {draws.shape[1:]}.")
        return draws

    def _by_subject(self, one: Callable[..., jax.Array], key: jax.Array) -> jax.Array:
        """Subjects are padded to a power of two, so that a long one does not pad the rest."""
        data = self._fit.data
        counts, starts = np.asarray(data.counts), np.asarray(data.starts)
        keys, widths = jax.random.split(key, len(counts)), 2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(int)
        parts, places = [], []
        for width in np.unique(widths[counts > 0]):
            subjects = np.flatnonzero((widths == width) & (counts > 0))
            steps = np.arange(counts[subjects].max())
            mask = steps < counts[subjects, None]
            rows = starts[subjects, None] + np.minimum(steps, counts[subjects, None] - 1)
            draws = jax.vmap(one)(keys[subjects], subjects, jax.tree.map(lambda x, rows=rows: x[rows], data.rows), mask)
            if draws.shape[:2] != mask.shape:
                raise ValueError("The sampler's observation must return a response for each of a subject's rows.")
            parts.append(draws[mask])
            places.append(rows[mask])
        return jnp.concatenate(parts)[np.argsort(np.concatenate(places))]


def _layout(effects: Any) -> Any:
    return jax.tree.map(lambda x: f"shape {np.shape(x)[1:]}", effects)
