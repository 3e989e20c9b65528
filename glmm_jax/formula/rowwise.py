"""Runs a family's functions on NumPy rows, in chunks of a fixed size, so that any number of rows shares one program."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.tracing import trace
from glmm_jax.families import Family, Inputs

_ROLES = {"mean": "eta", "dispersion": "log_dispersion", "zero_inflation": "zero_logit"}


def chunk_size(n_rows: int) -> int:
    return 2**15 if n_rows > 2**14 else 2**10


def inputs_of(row: dict[str, Any], shape: Any) -> Inputs:
    """From a row's predictors, by role, and its weights."""
    named = {name: row[role] for role, name in _ROLES.items() if role in row}
    return Inputs(**named, shape=shape, trials=row.get("trials"), precision=row.get("precision"))


def log_density(family: Family, row: dict[str, Any], shape: Any) -> Any:
    return row.get("frequency", 1.0) * family.log_density(row["y"], inputs_of(row, shape))


def fast_log_density(family: Family, row: dict[str, Any], shape: Any) -> Any:
    """With the engine's vectorised logarithms, for many calls."""
    return trace(partial(log_density, family), row, shape, unroll=(0,))(row, shape)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0)


def rowwise(function: Callable[..., Any], family: Family, rows: Any, *shared: Any, size: int | None = None) -> Any:
    """`function(family, rows, *shared)`, where `rows` and the result are pytrees of arrays with rows first."""
    n = len(jax.tree.leaves(rows)[0])
    size = size or chunk_size(n)

    def chunk(first: int) -> Any:
        places = slice(first, first + size) if first + size <= n else np.arange(first, first + size).clip(max=n - 1)
        return jax.tree.map(lambda x: x[places], rows)

    with jax.enable_x64(True):
        parts = [_compiled(function)(family, chunk(first), *shared) for first in range(0, n, size)]
    return jax.tree.map(lambda *x: np.concatenate(x)[:n], *parts)
