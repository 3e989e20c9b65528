"""Primitives on small arrays, written out entry by entry.

A vector of three effects, mapped over subjects, has the short axis last and defeats SIMD. Three scalars do not, and
their derivatives have exact zeros. Each rule takes and returns NumPy arrays of node numbers.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Entries = np.ndarray
type Arithmetic = Callable[[str, int, int], int]

ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "atan", "atan2", "convert_element_type", "cos", "cosh", "digamma", "div", "eq",
    "erf", "erfc", "exp", "expm1", "ge", "gt", "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic",
    "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n", "sign", "sin", "sinh", "sqrt",
    "square", "stop_gradient", "sub", "tan", "tanh",
})  # fmt: skip


def _slice(_: Arithmetic, x: Entries, *, start_indices: Any, limit_indices: Any, strides: Any, **__: Any) -> Entries:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _broadcast(_: Arithmetic, x: Entries, *, shape: Any, broadcast_dimensions: Any, **__: Any) -> Entries:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _reshape(_: Arithmetic, x: Entries, *, new_sizes: Any, dimensions: Any, **__: Any) -> Entries:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _reduction(name: str) -> Callable[..., Entries]:
    def rule(apply: Arithmetic, x: Entries, *, axes: Any, **_: Any) -> Entries:
        x = np.moveaxis(x, axes, range(len(axes)))
        combine = np.vectorize(lambda a, b: apply(name, a, b), otypes=[int])
        return reduce(combine, x.reshape(-1, *x.shape[len(axes) :]))

    return rule


def _dot(apply: Arithmetic, x: Entries, y: Entries, *, dimension_numbers: Any, **_: Any) -> Entries:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = len(x_summed) + len(x_batch)
    x = np.moveaxis(x, (*x_summed, *x_batch), range(shared))
    y = np.moveaxis(y, (*y_summed, *y_batch), range(shared))
    x, y = x.reshape(x.shape + (1,) * (y.ndim - shared)), np.expand_dims(y, tuple(range(shared, x.ndim)))
    products = np.vectorize(lambda a, b: apply("mul", a, b), otypes=[int])(x, y)
    return _reduction("add")(apply, products, axes=tuple(range(len(x_summed))))


def _triangular_solve(
    apply: Arithmetic,
    a: Entries,
    b: Entries,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Entries:
    if transpose_a == left_side:  # x a = b is aᵀ xᵀ = bᵀ
        a, lower = a.mT, not lower
    x = np.array(b if left_side else b.mT)
    order = list(range(a.shape[-1]))[:: 1 if lower else -1]
    for *batch, column in np.ndindex(*x.shape[:-2], x.shape[-1]):
        matrix, vector = a[tuple(batch)], x[tuple(batch)][:, column]
        for done, i in enumerate(order):
            for j in order[:done]:
                vector[i] = apply("sub", vector[i], apply("mul", matrix[i, j], vector[j]))
            if not unit_diagonal:
                vector[i] = apply("div", vector[i], matrix[i, i])
    return x if left_side else x.mT


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda _, *xs, dimension, **__: np.concatenate(xs, dimension),
    "dot_general": _dot,
    "reduce_max": _reduction("max"),
    "reduce_prod": _reduction("mul"),
    "reduce_sum": _reduction("add"),
    "reshape": _reshape,
    "rev": lambda _, x, dimensions, **__: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda _, x, sizes, axis, **__: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda _, x, dimensions, **__: x.squeeze(tuple(dimensions)),
    "stack": lambda _, *xs, axis, **__: np.stack(xs, axis),
    "transpose": lambda _, x, permutation, **__: x.transpose(permutation),
    "triangular_solve": _triangular_solve,
    "unstack": lambda _, x, axis, **__: list(np.moveaxis(x, axis, 0)),
}
