"""The operators and functions that a formula may use. Nothing else can be called, bar what the user passes in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy from formulaic import transforms  # it takes longer to import than a small model does to fit

from glmm_jax.formula.errors import listing
from glmm_jax.formula.factors import Factor

MAX_BASIS = 100

type Basis = dict[Any, np.ndarray]  # the columns of one variable, under the suffixes of their names
type State = dict[str, Any]  # what a function learnt from the data it first saw


def _logical(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The operation as 0 or 1, and NaN where an operand is NaN."""
    return lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, operation(x, y))


def _unary(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The operation without NumPy's second argument, which it would overwrite."""
    return lambda x: operation(x)


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "**": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
    "<": _logical(np.less),
    "<=": _logical(np.less_equal),
    ">": _logical(np.greater),
    ">=": _logical(np.greater_equal),
    "==": _logical(np.equal),
    "!=": _logical(np.not_equal),
    "&": _logical(np.logical_and),
    "|": _logical(np.logical_or),
}

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{
        name: _unary(getattr(np, name))
        for name in "abs sign sqrt exp expm1 log2 log10 log1p sin cos tan tanh asin acos atan asinh floor".split()  # noqa: SIM905
    },
    "ceiling": _unary(np.ceil),
    "log": _log,
    "logit": lambda p: np.log(p) - np.log1p(-p),
    "pmin": lambda x, y: np.minimum(x, y),
    "pmax": lambda x, y: np.maximum(x, y),
    "ifelse": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test, yes, no)),
}


def _count(value: Any, argument: str) -> int:
    if np.ndim(value) or isinstance(value, str) or value not in range(1, MAX_BASIS + 1):
        raise ValueError(f"{argument} must be a whole number from 1 to {MAX_BASIS}")
    return int(value)


def _knots(knots: Any, x: np.ndarray, state: State) -> list[float] | None:
    if knots is None:
        return None
    inner = np.sort(np.atleast_1d(np.asarray(knots, np.float64)))
    _count(len(inner), "the number of knots")
    if not state and not x.min() < inner[0] <= inner[-1] < x.max():
        raise ValueError(f"the knots must lie inside the data, which runs from {x.min():g} to {x.max():g}")
    return list(inner.tolist())


def _statistic(compute: Callable[[np.ndarray], Any]) -> Callable[..., float]:
    def remembered(state: State, x: np.ndarray) -> float:
        if not state:
            state["value"] = float(compute(x))
        return float(state["value"])

    return remembered


def _sd(x: np.ndarray) -> Any:
    if len(x) < 2:
        raise ValueError("it needs two rows or more")
    return np.std(x, ddof=1)


def _scale(state: State, x: np.ndarray, center: Any = True, scale: Any = True) -> np.ndarray:
    if not state and scale is True and center is True and x.min() == x.max():
        raise ValueError("its argument is constant")
    return np.asarray(transforms.scale(x, center=center, scale=scale, _state=state))


def _poly(state: State, x: np.ndarray, degree: Any = 1, raw: Any = False) -> Basis:
    degree = _count(degree, "degree")
    if not state and not raw and degree >= (distinct := len(pd.unique(x))):
        raise ValueError(f"the degree must be less than the number of distinct values, which is {distinct}")
    columns = np.asarray(transforms.poly(x, degree, raw=bool(raw), _state=state))
    return dict(enumerate(columns.T, start=0 if raw else 1))  # formulaic's numbering


def _bs(state: State, x: np.ndarray, df: Any = None, knots: Any = None, degree: Any = 3) -> Basis:
    df = None if df is None else _count(df, "df")
    knots, degree = _knots(knots, x, state), _count(degree, "degree")
    return dict(transforms.basis_spline(x, df, knots, degree, extrapolation="extend", _state=state))


def _cr(state: State, x: np.ndarray, df: Any = None, knots: Any = None, constraints: Any = None) -> Basis:
    df, knots = None if df is None else _count(df, "df"), _knots(knots, x, state)
    return dict(transforms.natural_cubic_spline(x, df=df, knots=knots, constraints=constraints, _state=state))


def _ns(state: State, x: np.ndarray, df: Any = None, knots: Any = None) -> Basis:
    """The span of R's ns(): natural cubic splines with knots at quantiles, which vanish at the smallest x."""
    if state:
        return dict(transforms.natural_cubic_spline(x, _state=state))
    if (df is None) == (knots is None):
        raise ValueError("give either df or knots")
    inner = _knots(knots, x, state) or np.quantile(x, np.linspace(0, 1, _count(df, "df") + 1)[1:-1]).tolist()
    if np.any(np.diff([x.min(), *inner, x.max()]) == 0):
        raise ValueError("two knots coincide; lower df or give distinct knots")
    vanish = np.eye(1, len(inner) + 2)  # the coefficients are the spline's values at the knots
    return dict(transforms.natural_cubic_spline(x, knots=inner, constraints=vanish, _state=state))


STATEFUL: dict[str, Callable[..., Any]] = {
    "scale": _scale,
    "center": lambda state, x: _scale(state, x, scale=False),
    "poly": _poly,
    "bs": _bs,
    "ns": _ns,
    "cr": _cr,
    "mean": _statistic(np.mean),
    "median": _statistic(np.median),
    "sd": _statistic(_sd),
    "min": _statistic(np.min),
    "max": _statistic(np.max),
}


def as_list(value: Any) -> list[Any]:
    """The constants in c(...), or a single one."""
    if isinstance(value, np.ndarray | Factor | dict):
        raise ValueError("expected constants, such as 'a' or c(1, 2), not a column")
    return value if isinstance(value, list) else [value]


def _factor(x: Factor, levels: Any = None, ordered: Any = False) -> Factor:
    ordered = bool(ordered) or x.ordered
    if levels is None:
        return replace(x, ordered=ordered)
    places = {label: place for place, label in enumerate(as_list(levels))}
    if absent := [label for label in x.levels if label not in places]:
        raise ValueError(f"levels leaves out {listing(absent)}")
    steps = np.array([places[label] for label in x.levels])
    return replace(x.reordered(np.argsort(steps), ordered), steps=np.sort(steps))


def _relevel(x: Factor, ref: Any) -> Factor:
    first = x.levels.isin(as_list(ref))
    if first.sum() != 1:
        raise ValueError(f"ref must be one of the levels {listing(x.levels.tolist())}")
    return x.reordered(np.argsort(~first, kind="stable"))


ON_FACTORS: dict[str, Callable[..., Factor]] = {
    **dict.fromkeys(["factor", "as.factor", "C"], _factor),
    "ordered": partial(_factor, ordered=True),
    "relevel": _relevel,
}

ALLOWED = ("I", "c", *ELEMENTWISE, *STATEFUL, *ON_FACTORS)
