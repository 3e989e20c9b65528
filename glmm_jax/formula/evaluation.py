"""Computes the expressions of a formula on a table, by walking their trees."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.formula.errors import DataError, FormulaError, listing, suggestion
from glmm_jax.formula.factors import Factor, as_factor, check_text_is_labels, label_notes, why_text
from glmm_jax.formula.frames import CONSTANTS, Table, as_series
from glmm_jax.formula.functions import ALLOWED, ELEMENTWISE, ON_FACTORS, OPERATORS, STATEFUL, Basis, State, as_list
from glmm_jax.formula.syntax import Node

type Functions = Mapping[str, Callable[..., Any]]
type Variable = np.ndarray | Basis | Factor

_PLACES = {
    "cbind": "as the whole response",
    "censored": "as the whole response",
    "offset": "as a term of its own after the '~'",
}


def check_calls(expressions: Iterable[Node], functions: Functions) -> None:
    """Refuses any function that is neither built in nor the user's, before anything is computed."""
    known = [*functions, *ALLOWED]
    for node in (*expression.walk() for expression in expressions):
        if node.kind != "call" or node.value in known:
            continue
        if node.value in _PLACES:
            raise FormulaError(f"{node.text!r} can only be used {_PLACES[node.value]}.")
        raise FormulaError(
            f"Formulas have no function {node.value!r}.{suggestion(node.value.rpartition('.')[2], known)} "
            f"Pass your own with functions={{{node.value!r}: ...}}."
        )


class Evaluator:
    """Computes expressions on a table's rows. All arithmetic is in float64, so integers cannot overflow.

    `states` holds what scale(), poly() and the like have learnt, under the text of each call. Given the states of an
    earlier table, they apply the same transformation to this one.
    """

    def __init__(self, table: Table, functions: Functions, states: dict[str, State] | None = None) -> None:
        self.table = table
        self.functions = functions
        self.states = {} if states is None else states
        self.notes: list[str] = []
        self._variables: dict[Node, Variable] = {}
        self._factors: dict[str, Factor] = {}

    def variable(self, node: Node) -> Variable:
        """A predictor or a response: finite numbers, several columns of them, or a factor."""
        if node not in self._variables:
            value = self._compute(node)
            if isinstance(value, Factor):
                self._check_labels(node, value)
            elif isinstance(value, dict):
                for column in value.values():
                    self.require_finite(column, node.label, node.names())
            else:
                value = self._finite(node, value)
            self._variables[node] = value
        return self._variables[node]

    def numbers(self, node: Node) -> np.ndarray:
        """One finite number per row."""
        return self._finite(node, self._compute(node))

    def extended_numbers(self, node: Node) -> np.ndarray:
        """One number per row, which may be infinite or NaN."""
        return self._per_row(self._numeric(node, self._compute(node)))

    def factor(self, node: Node) -> Factor:
        """The expression as labels, even where it holds numbers."""
        if node.kind == "name" and node.value in self.table.columns:
            if node.value not in self._factors:
                column = self.table.columns[node.value]
                if column.dtype.kind == "f":
                    self.numbers(node)
                self._factors[node.value] = as_factor(column)
                self.notes += label_notes(self._factors[node.value], node.value)
            return self._factors[node.value]
        value = self._compute(node)
        return value if isinstance(value, Factor) else as_factor(pd.Series(self._finite(node, value)))

    def require_finite(self, values: np.ndarray, label: str, names: Iterable[str] = ()) -> None:
        if not (finite := np.isfinite(values)).all():
            cause = "not a number (NaN)" if np.isnan(values[np.argmin(finite)]) else "infinite"
            raise DataError(f"{label!r} is {cause} in {self.table.locate(~finite, names)}.")

    def _check_labels(self, node: Node, factor: Factor) -> None:
        if node.kind == "brackets" or node.is_call("I"):
            self._check_labels(node.args[0], factor)
        elif node.kind == "name":
            if factor.steps is None and factor.levels.inferred_type.startswith(("date", "time", "period")):
                raise DataError(
                    f"Column {node.label!r} holds dates or times. Convert it to numbers, such as days since the "
                    "start, or wrap it in factor() for one level per value."
                )
            self.notes += check_text_is_labels(factor, node.label, self.table)

    def _per_row(self, value: Any) -> np.ndarray:
        return value if np.ndim(value) else np.full(len(self.table.index), value)

    def _finite(self, node: Node, value: Any) -> np.ndarray:
        values = self._per_row(self._numeric(node, value))
        self.require_finite(values, node.label, node.names())
        return values

    def _numeric(self, node: Node, value: Any) -> np.ndarray:
        if isinstance(value, Factor):
            held = f"text{why_text(value, self.table)}" if value.alphabetical else "labels, categories or dates"
            raise DataError(f"{node.label!r} is used as a number, but it holds {held}. Convert it to numbers.")
        if isinstance(value, dict | list | str):
            raise FormulaError(f"{node.text!r} is used where one number per row is needed.")
        return np.asarray(value, np.float64)

    def _compute(self, node: Node) -> Any:
        try:
            with np.errstate(all="ignore"):  # the result is checked instead, so that the error names a row
                return self._dispatch(node)
        except DataError, FormulaError:
            raise
        except (ValueError, TypeError, ArithmeticError) as error:
            raise FormulaError(f"Cannot compute {node.text!r}: {str(error).rstrip('.')}.") from error

    def _dispatch(self, node: Node) -> Any:
        if node.kind == "constant":
            return node.value
        if node.kind == "name":
            if node.value not in self.table.columns:
                return CONSTANTS[node.value]
            column = self.table.columns[node.value]
            return column.to_numpy(np.float64, na_value=np.nan) if column.dtype.kind in "fiub" else self.factor(node)
        if node.kind in ("brackets", "keyword"):
            return self._compute(node.args[0])
        if node.kind == "call":
            return self._call(node)
        if node.is_infix("%in%"):
            return self._among(self.factor(node.args[0]), self._compute(node.args[1]))
        values = [self._compute(arg) for arg in node.args]
        if node.is_infix("==", "!=") and any(isinstance(value, Factor) for value in values):
            left, right = values if isinstance(values[0], Factor) else values[::-1]
            equal = 1.0 * (left.labels() == right.labels()) if isinstance(right, Factor) else self._among(left, right)
            return equal if node.value == "==" else 1.0 - equal
        first, *rest = map(self._numeric, node.args, values, strict=True)
        if node.kind == "prefix":
            return OPERATORS["==" if node.value == "!" else node.value](0.0, first)
        for operator, value in zip(node.value[1:] if node.kind == "sum" else [node.value], rest, strict=True):
            if operator not in OPERATORS:
                raise ValueError(f"{operator!r} is not an arithmetic operator")
            first = OPERATORS[operator](first, value)
        return first

    def _among(self, factor: Factor, wanted: Any) -> np.ndarray:
        if absent := [label for label in as_list(wanted) if label not in factor.levels]:
            self.notes.append(
                f"The formula looks for {listing(absent)}, which is not among {listing(factor.levels.tolist())}."
            )
        return np.asarray(factor.levels.isin(as_list(wanted)), np.float64)[factor.codes]

    def _call(self, node: Node) -> Any:
        name = node.value
        if name in self.functions:
            return self._users_call(node)
        if name == "c":
            return [*as_list(_scalar(self._compute(arg))) for arg in node.args]
        if name == "I":
            return _apply(lambda x: x, node.args, [self._compute(arg) for arg in node.args])
        if name in ELEMENTWISE:
            return _apply(ELEMENTWISE[name], node.args, [self._numeric(arg, self._compute(arg)) for arg in node.args])
        if not node.args or node.args[0].kind == "keyword":
            raise ValueError("its first argument must be a column, given without a name")
        data, *options = node.args
        values = [_scalar(self._compute(option)) for option in options]
        if any(isinstance(value, np.ndarray | Factor | dict) for value in values):
            raise ValueError("only its first argument can be a column")
        if name in ON_FACTORS:
            return _apply(ON_FACTORS[name], options, values, self.factor(data))
        return _apply(STATEFUL[name], options, values, self.states.setdefault(node.text, {}), self.numbers(data))

    def _users_call(self, node: Node) -> Any:
        values = [_scalar(self._compute(arg)) for arg in node.args]
        args, keywords = _split(node.args, [_as_argument(value) for value in values])
        result = self.functions[node.value](*args, **keywords)
        shape, rows = np.shape(result), len(self.table.index)
        if len(shape) not in (1, 2) or shape[0] != rows or 0 in shape:
            raise ValueError(f"it must return one value or one row for each of {rows:,} rows, not the shape {shape}")
        if len(shape) == 2:
            return dict(enumerate(np.asarray(result, np.float64).T))
        column = as_series(result, node.text)
        if column.dtype.kind in "fiub":
            return column.to_numpy(np.float64, na_value=np.nan)
        if (missing := column.isna().to_numpy()).any():
            raise DataError(f"{node.text!r} is missing in {self.table.locate(missing, node.names())}.")
        return as_factor(column)


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value


def _as_argument(value: Any) -> Any:
    """A fresh array, which a user's function is free to change."""
    if isinstance(value, dict):
        return np.column_stack(list(value.values()))
    if isinstance(value, Factor):
        return value.labels()
    return value.copy() if isinstance(value, np.ndarray) else value


def _split(nodes: Iterable[Node], values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(nodes, values, strict=True))
    args = [value for node, value in pairs if node.kind != "keyword"]
    keywords = {node.value: value for node, value in pairs if node.kind == "keyword"}
    if len(args) + len(keywords) < len(pairs):
        raise ValueError("an argument is given twice")
    return args, keywords


def _apply(function: Callable[..., Any], nodes: Iterable[Node], values: list[Any], *leading: Any) -> Any:
    args, keywords = _split(nodes, values)
    inspect.signature(function).bind(*leading, *args, **keywords)  # its errors name no private function
    return function(*leading, *args, **keywords)
