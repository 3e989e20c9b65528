"""A mixed model as two log densities, and the flat unconstrained coordinates in which its effects are integrated."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.bijections import bijections_for, namespace, real
from glmm_jax.engine.pure import Pure, around

MAX_EFFECTS = 1000
_FUNCTIONS = ("log_likelihood", "log_density", "subject_term")


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Model:
    """A log likelihood and a density of the random effects.

    Args:
        log_likelihood: `f(params, b, row)`, the log density of one observation given its subject's effects `b`.
        log_density: `f(params, b)`, the log density of the effects.
        effects: any pytree of arrays; the shape of `b`, and where the search for its mode starts.
        subject_term: `f(params, b, subject)`, added once per subject.
        support: a `Bijection` such as `positive`, or a pytree of them laid out like `effects`. The Jacobian is added
            here: all functions see `b` on the user's scale.
        concave: a promise that the sum of the log densities is concave in the effects, which spares `fit` its search
            for further modes.

    When the data have a table of subjects, `log_likelihood` and `log_density` get that subject's entry as one more
    argument. Keep all normalising constants in, or likelihoods will not be comparable.

    With several grouping factors, `log_density` and `effects` are dicts under the keys of `by`. Each density sees one
    level's effects, and the likelihood gets a dict `b` with those of the row's levels.
    """

    log_likelihood: Callable[..., Any]
    log_density: Callable[..., Any] | dict[str, Callable[..., Any]]
    effects: Any
    _: KW_ONLY
    subject_term: Callable[..., Any] | None = None
    support: Any = None
    concave: bool = False
    whole_subjects: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        functions = {name: getattr(self, name) for name in _FUNCTIONS}
        if isinstance(self.log_density, dict):
            self._check_factors(functions.pop("log_density"))
            functions |= {f"log_density[{name!r}]": function for name, function in self.log_density.items()}
        for name, function in functions.items():
            if not callable(function) and not (name == "subject_term" and function is None):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
        if isinstance(self.effects, int) and self.effects > 1:
            count = self.effects
            raise TypeError(
                f"effects is a value of b, not a count. Write np.zeros({count}), or {count}.0 for a scalar."
            )
        size = self.coordinates.size
        if not 1 <= size <= MAX_EFFECTS:
            raise ValueError(f"effects has {size} entries; a subject can have from 1 to {MAX_EFFECTS}.")

    def _check_factors(self, densities: dict[str, Any]) -> None:
        if not isinstance(self.effects, dict) or set(self.effects) != set(densities):
            raise ValueError(f"effects must be a dict with the keys of log_density, {list(densities)}.")
        if self.whole_subjects or self.subject_term is not None:
            raise ValueError("With several grouping factors, write the likelihood by row and without a subject_term.")
        for name, coordinates in self.layout.items():
            if not coordinates.size:
                raise ValueError(f"effects[{name!r}] has no entries.")

    @classmethod
    def per_subject(
        cls,
        log_likelihood: Callable[..., Any],
        log_density: Callable[..., Any],
        effects: Any,
        *,
        subject_term: Callable[..., Any] | None = None,
        support: Any = None,
        concave: bool = False,
    ) -> Model:
        """A model whose scalar `log_likelihood(params, b, rows, mask)` covers all of a subject's rows at once.

        Rows keep their order. Padding repeats the last real row and has `mask` false: leave it out of the sum.
        """
        return cls(
            log_likelihood,
            log_density,
            effects,
            subject_term=subject_term,
            support=support,
            concave=concave,
            whole_subjects=True,
        )

    def reparameterised(self, to_params: Callable[[Any], Any], key: Hashable | None = None) -> Model:
        """The same model, with `to_params` applied to the parameters first. `key` is as in `Pure`."""

        def compose(function: Callable[..., Any]) -> Any:
            return around(function, lambda inner, params, *rest: inner(to_params(params), *rest), key)

        return replace(self, **{name: jax.tree.map(compose, getattr(self, name)) for name in _FUNCTIONS})

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(self.effects, self.support)

    @cached_property
    def layout(self) -> Any:
        """The coordinates, laid out like modes: with several factors, a dict with those of each."""
        if not isinstance(self.log_density, dict):
            return self.coordinates
        support = jax.tree.unflatten(
            jax.tree.structure(self.effects), bijections_for(self.support, self.effects, "support")
        )
        return {name: Coordinates(self.effects[name], support[name]) for name in sorted(self.effects)}


class Coordinates:
    """The map between the user's pytree `b` and the flat unconstrained vector `u`."""

    def __init__(self, effects: Any, support: Any) -> None:
        leaves = jax.tree.leaves(effects)
        self._structure: Any = jax.tree.structure(effects)
        self._bijections = bijections_for(support, effects, "support")
        self._shapes = [np.shape(leaf) for leaf in leaves]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            free = [b.inverse(jnp.asarray(leaf, float)) for b, leaf in zip(self._bijections, leaves, strict=True)]
        else:
            leaves = [np.asarray(leaf, np.float64) for leaf in leaves]
            if not all(np.isfinite(leaf).all() for leaf in leaves):
                raise ValueError("effects must be finite: it is where the search for each mode starts.")
            with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
                free = [np.asarray(b.inverse(leaf)) for b, leaf in zip(self._bijections, leaves, strict=True)]
        self._free_shapes = [part.shape for part in free]
        self.size = sum(part.size for part in free)
        xp = namespace(*free)
        start = xp.concatenate([part.ravel() for part in free] or [np.zeros(0)])
        # Zeros are the usual way to give a shape, but lie on the edge of `positive`: start from the middle.
        self.start = xp.where(xp.isfinite(start), start, 0.0)

    @property
    def key(self) -> Hashable | None:
        """All that the map depends on, where it only reshapes."""
        return (self._structure, *self._shapes) if all(b is real for b in self._bijections) else None

    def _parts(self, u: jax.Array) -> list[jax.Array]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._free_shapes])
        return [part.reshape(shape) for part, shape in zip(jnp.split(u, ends[:-1]), self._free_shapes, strict=True)]

    @property
    def to_effects(self) -> Callable[[jax.Array], Any]:
        return Pure(self.key, lambda _, u: self._to_effects(u)) if self.key else self._to_effects

    def _to_effects(self, u: jax.Array) -> Any:
        leaves = [b.forward(part) for b, part in zip(self._bijections, self._parts(u), strict=True)]
        return jax.tree.unflatten(self._structure, leaves)

    def log_jacobian(self, u: jax.Array) -> Any:
        return sum(
            b.log_volume(part) for b, part in zip(self._bijections, self._parts(u), strict=True) if b is not real
        )

    def from_effects(self, effects: Any, n_subjects: int, dtype: Any) -> jax.Array:
        """Starting points `(n_subjects, size)` from one value of `b`, or from one for each subject."""
        try:
            leaves = self._structure.flatten_up_to(effects)
        except ValueError as error:
            raise ValueError(f"start must be laid out like the model's effects: {error}") from None
        parts = []
        for bijection, leaf, shape in zip(self._bijections, leaves, self._shapes, strict=True):
            leaf = jnp.asarray(leaf, dtype)
            if leaf.shape not in (shape, (n_subjects, *shape)):
                raise ValueError(f"start has shape {leaf.shape}, where {(n_subjects, *shape)} or {shape} is needed.")
            free = jax.vmap(bijection.inverse)(jnp.broadcast_to(leaf, (n_subjects, *shape)))
            parts.append(free.reshape(n_subjects, -1))
        return jnp.concatenate(parts, axis=1)
