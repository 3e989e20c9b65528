"""Between the user's pytree of parameters and the flat unconstrained vector θ that is optimised."""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from glmm_jax.engine.bijections import (
    Bijection,
    bijections_for,
    covariance_matrix,
    namespace,
    per_leaf,
    positive,
    real,
    unit_interval,
)
from glmm_jax.engine.binding import is_numeric


@dataclass(frozen=True)
class _Leaf:
    """A numeric leaf with something to estimate."""

    place: int
    start: np.ndarray
    bijection: Bijection
    free: np.ndarray  # which unconstrained entries are in θ
    span: slice

    def spread(self, theta: Any) -> Any:
        """This leaf's part of θ in the shape of its unconstrained array; fixed entries hold a copy of a free one."""
        part = theta[self.span]
        if not self.free.all():
            part = part[np.maximum(np.cumsum(self.free) - 1, 0)]
        return part.reshape(self.free.shape)

    def value(self, theta: Any) -> Any:
        value = self.bijection.forward(self.spread(theta))
        return value if self.free.all() else namespace(theta).where(self.free, value, self.start.astype(theta.dtype))


class Parameters:
    """Integers are promoted and estimated like floats, unless fixed. Booleans and other leaves pass through."""

    def __init__(self, params: Any, constraints: Any = None, fixed: Any = None, dtype: DTypeLike = float) -> None:
        if isinstance(fixed, str) or any(isinstance(leaf, str) for leaf in jax.tree.leaves(fixed)):
            raise TypeError(f'fixed must be laid out like params, as in {{"sd": True}}, not be {fixed!r}.')
        paths = [path for path, _ in jax.tree.leaves_with_path(params)]
        self._leaves = jax.tree.leaves(params)
        self._structure: Any = jax.tree.structure(params)
        self._paths = paths
        self._estimated: list[_Leaf] = []
        self._numeric = [k for k, leaf in enumerate(self._leaves) if _is_number(leaf)]
        for path, leaf in zip(paths, self._leaves, strict=True):
            opaque = is_dataclass(leaf) and any(_is_number(getattr(leaf, field.name)) for field in fields(leaf))
            if not self._numeric or (opaque and not callable(leaf)):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, in which JAX sees no numbers to "
                    "estimate. Use a dict, or register the class with jax.tree_util.register_dataclass."
                )
        bijections, masks = bijections_for(constraints, params, "constraints"), per_leaf(fixed, params, False, "fixed")
        parts: list[np.ndarray] = []
        for k in self._numeric:
            name, value = "params" + jax.tree_util.keystr(paths[k]), np.array(self._leaves[k], np.float64)
            held = _mask(masks[k], value.shape, name)
            if np.isnan(value).any() or np.isinf(value[~held]).any():
                raise ValueError(f"{name} is not finite: {value}. The start must be.")
            if held.all():
                if np.asarray(self._leaves[k]).dtype.kind == "f":
                    self._leaves[k] = value.astype(dtype)
                continue
            with np.errstate(all="ignore"):
                unconstrained = np.asarray(bijections[k].inverse(value), np.float64)
            if held.any() and unconstrained.shape != value.shape:
                raise ValueError(f"{name} is constrained as a whole, so fixed must cover all of it or none of it.")
            free = ~held if held.any() else np.ones(unconstrained.shape, bool)
            if not np.isfinite(unconstrained[free]).all():
                raise ValueError(f"{name} must start {bijections[k].name}, but is {value}.")
            first = sum(map(len, parts))
            parts.append(unconstrained[free])
            self._estimated.append(_Leaf(k, value, bijections[k], free, slice(first, first + free.sum())))
        self.start = np.concatenate([np.zeros(0), *parts])

    def starting_at(self, theta: np.ndarray) -> Parameters:
        moved = copy(self)
        moved.start = theta
        return moved

    def arguments(self) -> tuple[Any, list[Bijection], list[Any]]:
        """The start, and for each of its leaves the constraint and what is fixed: all that builds these again."""
        leaves = list(self._leaves)
        constraints, fixed = [real] * len(leaves), list[Any]([True] * len(leaves))
        for leaf in self._estimated:
            leaves[leaf.place], constraints[leaf.place] = leaf.start, leaf.bijection
            fixed[leaf.place] = False if leaf.free.all() else ~leaf.free
        return self._structure.unflatten(leaves), constraints, fixed

    def to_params(self, theta: Any) -> Any:
        """The user's pytree. Traceable; NumPy input gives NumPy output."""
        leaves = list(self._leaves)
        for leaf in self._estimated:
            value = leaf.value(theta)
            leaves[leaf.place] = np.array(value)[()] if isinstance(theta, np.ndarray) else value
        return self._structure.unflatten(leaves)

    @property
    def key(self) -> Hashable | None:
        """All that `to_params` depends on, where it only reshapes."""
        plain = [leaf.start.shape for leaf in self._estimated if leaf.bijection is real and leaf.free.all()]
        empty = [np.shape(leaf) for leaf in self._leaves if isinstance(leaf, np.ndarray) and not leaf.size]
        whole = len(plain) + len(empty) == len(self._leaves)
        return (self._structure, *map(np.shape, self._leaves)) if whole else None

    @property
    def places(self) -> Any:
        """Where each entry stands in θ, laid out like parameters that are all free and unconstrained."""
        return jax.tree.map(lambda x: x.astype(int), self.to_params(np.arange(len(self.start) + 0.0)))

    @property
    def names(self) -> list[str]:
        """A name such as `beta[2]` for every numeric entry, fixed or not, in pytree order."""
        names = []
        for k in self._numeric:
            stem = jax.tree_util.keystr(self._paths[k], simple=True, separator=".") or "params"
            names += [stem + (str(list(index)) if index else "") for index in np.ndindex(np.shape(self._leaves[k]))]
        return names

    def to_entries(self, theta: np.ndarray) -> np.ndarray:
        """The values of the entries in `names`."""
        leaves = self._structure.flatten_up_to(self.to_params(theta))
        return np.concatenate([np.zeros(0), *(np.ravel(leaves[k]) for k in self._numeric)])

    def from_entries(self, entries: np.ndarray) -> Any:
        """A pytree like the parameters from one number for each entry in `names`."""
        leaves, first = list(self._leaves), 0
        for k in self._numeric:
            shape, size = np.shape(leaves[k]), np.size(leaves[k])
            leaves[k], first = entries[first : first + size].reshape(shape)[()], first + size
        return self._structure.unflatten(leaves)

    @property
    def is_estimated(self) -> np.ndarray:
        """For each entry in `names`, whether it is free."""
        return self._entry_mask({leaf.place: leaf.free.all() or leaf.free for leaf in self._estimated})

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """∂(estimated entries)/∂θ, by central differences on the host, which need no compilation."""
        blocks = []
        for leaf in self._estimated:
            columns = []
            for j in range(leaf.span.start, leaf.span.stop):
                up, down = theta.copy(), theta.copy()
                up[j] += 1e-5 * (1 + 0.01 * abs(theta[j]))
                down[j] -= up[j] - theta[j]
                columns.append(np.ravel(leaf.value(up) - leaf.value(down)) / (up[j] - down[j]))
            block = np.zeros((leaf.start.size, len(theta)))
            block[:, leaf.span] = np.transpose(columns)
            blocks.append(block if leaf.free.all() else block[leaf.free.ravel()])
        return np.concatenate([np.zeros((0, len(theta))), *blocks])

    def moved_by(self, coordinates: Any) -> np.ndarray:
        """For each entry in `names`, whether it depends on any of these entries of θ."""
        theta = np.linspace(0.1, 0.2, len(self.start))
        shifted = theta.copy()
        shifted[coordinates] += 0.1
        with jax.enable_x64(True):
            return self.to_entries(shifted) != self.to_entries(theta)

    @property
    def ranges(self) -> np.ndarray:
        """For each entry in `names`, its lowest and highest value, as far as the built-in constraints tell."""
        above_zero = {
            leaf.place: np.eye(len(leaf.start), dtype=bool)
            if leaf.bijection is covariance_matrix
            else leaf.bijection in (positive, unit_interval)
            for leaf in self._estimated
        }
        below_one = {leaf.place: leaf.bijection is unit_interval for leaf in self._estimated}
        return np.column_stack(
            [np.where(self._entry_mask(above_zero), 0, -np.inf), np.where(self._entry_mask(below_one), 1, np.inf)]
        )

    def entry_function(self, k: int) -> tuple[np.ndarray, Callable[[np.ndarray], float]]:
        """The entries of θ on which free entry k of `names` depends, and it as a function of them."""
        sizes = [np.size(self._leaves[place]) for place in self._numeric]
        which = int(np.searchsorted(np.cumsum(sizes), k, side="right"))
        (leaf,) = (leaf for leaf in self._estimated if leaf.place == self._numeric[which])
        anywhere, index = np.linspace(0.1, 0.2, len(self.start)), k - sum(sizes[:which])

        def entry(coordinates: Any, values: Any) -> float:
            theta = anywhere.copy()
            theta[coordinates] = values
            with jax.enable_x64(True), np.errstate(all="ignore"):
                return float(np.ravel(leaf.value(theta))[index])

        own = np.array([j for j in range(leaf.span.start, leaf.span.stop) if entry(j, 0.3) != entry([], [])])
        return own, partial(entry, own)

    def _entry_mask(self, masks: dict[int, Any]) -> np.ndarray:
        parts = [np.broadcast_to(masks.get(k, False), np.shape(self._leaves[k])).ravel() for k in self._numeric]
        return np.concatenate([np.zeros(0, bool), *parts])

    def to_tree(self, theta: Any) -> Any:
        """θ laid out like the parameters, for optimisers that treat leaves differently. Other leaves are None."""
        spread = {leaf.place: leaf.spread(theta) for leaf in self._estimated}
        return self._structure.unflatten([spread.get(k) for k in range(len(self._leaves))])

    def from_tree(self, tree: Any) -> Any:
        leaves = jax.tree.leaves(tree)
        parts = [x.ravel()[np.flatnonzero(leaf.free)] for x, leaf in zip(leaves, self._estimated, strict=True)]
        return namespace(*parts).concatenate(parts)


def _is_number(leaf: Any) -> bool:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return is_numeric(leaf) and not is_key and np.asarray(leaf).dtype != bool


def _mask(mask: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    mask = np.asarray(mask)
    if mask.dtype != bool or mask.shape not in ((), shape):
        raise ValueError(
            f"fixed must give {name} True, False or booleans of shape {shape}, not {mask!r}. "
            "A fixed parameter keeps its value in params."
        )
    return np.broadcast_to(mask, shape)
