"""The left side of a formula."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.formula.evaluation import Evaluator
from glmm_jax.formula.factors import Factor, in_reading_order
from glmm_jax.formula.syntax import Node


@dataclass(frozen=True, eq=False)
class Response:
    """The response as float64 `values`. Whether they suit a family is for the family to say.

    | kind | values |
    |---|---|
    | "numeric" | one finite number per row; booleans are 0 and 1 |
    | "factor" | each row's place in `levels`, from 0; with two levels, 1 is the success |
    | "cbind" | rows x 2, finite |
    | "censored" | rows x 2, the lower and upper bounds: -inf or inf where open, equal where observed exactly |
    """

    name: str
    kind: Literal["numeric", "factor", "cbind", "censored"]
    values: np.ndarray
    levels: pd.Index | None = None
    ordered: bool = False  # whether the order of the levels is more than alphabetical


def response_parts(node: Node) -> tuple[Node, ...]:
    """The one or two expressions that make up a response."""
    if not node.names():
        raise FormulaError(f"The response {node.text!r} uses no column of the data.")
    if node.kind == "sum" and "-" not in node.value and all(arg.kind == "name" for arg in node.args):
        raise FormulaError(f"A model has one response. For the sum of columns, write I({node.text}).")
    if not node.is_call("cbind", "censored"):
        return (node,)
    names = ("lower", "upper") if node.value == "censored" else ("successes", "failures")
    if len(node.args) != 2 or any(arg.kind == "keyword" for arg in node.args):
        raise FormulaError(f"{node.text!r} needs two arguments without names: {node.value}({', '.join(names)}).")
    return node.args


def open_bounds(node: Node) -> list[Node]:
    """The censoring bounds in which a missing value means "open": those computed from a single column."""
    return [bound for bound in node.args if len(bound.names()) == 1] if node.is_call("censored") else []


def build_response(node: Node, evaluator: Evaluator) -> Response:
    if node.is_call("cbind"):
        return Response(node.label, "cbind", np.column_stack([evaluator.numbers(part) for part in node.args]))
    if node.is_call("censored"):
        lower, upper = _bound(node.args[0], -np.inf, evaluator), _bound(node.args[1], np.inf, evaluator)
        if (empty := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
            place = evaluator.table.locate(empty, node.names())
            raise DataError(f"In {node.text!r}, no value lies above the lower bound and below the upper in {place}.")
        return Response(node.label, "censored", np.column_stack([lower, upper]))
    value = evaluator.variable(node)
    if isinstance(value, dict):
        raise FormulaError(f"The response {node.text!r} has several columns.")
    if not isinstance(value, Factor):
        return Response(node.label, "numeric", value.copy())
    if len(value.levels) < 2:
        raise DataError(f"The response {node.label!r} has only one level, {str(value.levels[0])!r}, in the rows used.")
    value = in_reading_order(value)
    unordered = value.alphabetical or (value.levels.inferred_type == "string" and value.levels.is_monotonic_increasing)
    return Response(node.label, "factor", value.codes.astype(np.float64), value.levels, value.ordered or not unordered)


def _bound(node: Node, open_end: float, evaluator: Evaluator) -> np.ndarray:
    values = evaluator.extended_numbers(node)
    columns = [evaluator.table.columns[name] for name in node.names() if name in evaluator.table.columns]
    if len(columns) == 1:
        infinite = columns[0].isin([-np.inf, np.inf]).to_numpy(bool) & np.isnan(values)  # as in log(-inf)
        values = np.where(columns[0].isna().to_numpy() | infinite, open_end, values)
    evaluator.require_finite(np.where(np.isinf(values), 0.0, values), node.label, node.names())
    return values
