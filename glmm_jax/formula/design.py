"""From a formula and a data frame to the NumPy arrays that a model is fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.factors import check_distinct
from glmm_jax.formula.aliasing import aliased_columns
from glmm_jax.formula.errors import DataError, FormulaError, count_rows, listing
from glmm_jax.formula.evaluation import Evaluator, Functions, check_calls
from glmm_jax.formula.factors import Factor, interaction, time_order_notes
from glmm_jax.formula.frames import Table, read_table
from glmm_jax.formula.functions import State
from glmm_jax.formula.matrices import MAX_FIXED_COLUMNS, MAX_RANDOM_COLUMNS, Columns, build_columns
from glmm_jax.formula.response import Response, build_response, open_bounds, response_parts
from glmm_jax.formula.syntax import Node
from glmm_jax.formula.terms import Bar, Formula, Term, parse_formula, term_name
from glmm_jax.formula.weights import check_group_weights, named_weights, read_weights


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """Row i adds `columns.matrix[i] @ b`, where b holds the effects of that row's level of `group`."""

    group: str
    covariance: str  # "us", "diag", "cs" or "ar1"
    columns: Columns


@dataclass(frozen=True, eq=False)
class Predictor:
    """One linear predictor: `fixed.matrix @ coefficients + offset`, plus its random terms."""

    formula: str
    fixed: Columns
    offset: np.ndarray | None
    random: tuple[RandomTerm, ...]


@dataclass(frozen=True, eq=False)
class Design:
    """All that a formula takes from the data. Each array has one entry per kept row, in the data's order."""

    response: Response
    predictors: dict[str, Predictor]  # "mean", then "zero_inflation" and "dispersion" where given
    groups: dict[str, Factor]  # integer codes and sorted labels
    weights: dict[str, np.ndarray]  # by kind; all positive
    index: pd.Index  # the kept rows' labels
    positions: np.ndarray  # and their places in the data
    n_dropped: int
    notes: tuple[str, ...]
    states: dict[str, State]  # what scale(), poly() and splines learnt, under the text of each call
    table: Table  # the kept rows of the columns used
    functions: Functions
    weight_names: dict[str, str]  # by kind


def build_design(
    formula: str,
    frame: Any,
    *,
    zero_inflation: str | None = None,
    dispersion: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    functions: Functions | None = None,
) -> Design:
    """Builds the arrays of a mixed model.

    `frame` is a pandas or polars DataFrame or a dict of arrays. `columns` maps "trials", "frequency", "precision" and
    "group_weights" to column names, and `functions` adds to those a formula may call. Rows with a missing value or a
    zero weight are dropped before anything is computed. Bad input raises a `FormulaError` or a `DataError`.
    """
    given = {"mean": formula, "zero_inflation": zero_inflation, "dispersion": dispersion}
    texts = {role: text for role, text in given.items() if text is not None}
    mean = parse_formula(formula)
    formulas = {role: mean if role == "mean" else parse_formula(text, role) for role, text in texts.items()}
    response = _response_of(formulas)
    weight_names = named_weights(columns or {})
    functions = _checked_functions(functions)
    parts = response_parts(response)
    variables = [*parsed.variables() for parsed in formulas.values()]
    check_calls([*parts, *variables], functions)

    bounds = open_bounds(response)
    required = [*node.names() for node in [*parts, *variables] if node not in bounds or node in variables]
    required += weight_names.values()
    table = read_table(frame, [*response.names(), *required])
    total = len(table.index)
    positions, notes = complete_rows(table, required, bounds)
    table = table.copy() if len(positions) == total else table.take(positions)

    weights = {kind: read_weights(kind, name, Evaluator(table, {})) for kind, name in weight_names.items()}
    if weights and not (weighted := np.all([values > 0 for values in weights.values()], axis=0)).all():
        zeros = listing([weight_names[kind] for kind, values in weights.items() if not values.all()])
        if not weighted.any():
            raise DataError(f"No rows are left: every row has a zero in {zeros}.")
        notes.append(f"Dropped {count_rows(int(np.sum(~weighted)))} with a zero in {zeros}.")
        table, positions = table.take(np.flatnonzero(weighted)), positions[weighted]
        weights = {kind: values[weighted] for kind, values in weights.items()}

    evaluator = Evaluator(table, functions)
    outcome = build_response(response, evaluator)
    spellings: dict[frozenset[Node], Term] = {}  # a:b and b:a are one factor, named as first written
    for bar in (*parsed.bars for parsed in formulas.values()):
        spellings.setdefault(frozenset(bar.group), bar.group)
    groups = {term_name(group): _grouping(group, evaluator) for group in spellings.values()}
    if len(groups) < len(spellings):
        raise FormulaError("A column and an interaction give two grouping factors the same name. Rename the column.")
    try:
        check_distinct({name: factor.codes for name, factor in groups.items()})
    except ValueError as error:
        raise DataError(str(error)) from None
    if "group_weights" in weights:
        check_group_weights(weights["group_weights"], weight_names["group_weights"], groups)
    predictors = {role: _predictor(role, texts[role], formulas[role], spellings, evaluator) for role in formulas}
    return Design(
        response=outcome,
        predictors=predictors,
        groups=groups,
        weights=weights,
        index=table.index,
        positions=positions,
        n_dropped=total - len(positions),
        notes=tuple(dict.fromkeys(notes + evaluator.notes)),
        states=evaluator.states,
        table=table,
        functions=functions,
        weight_names=weight_names,
    )


def _response_of(formulas: Mapping[str, Formula]) -> Node:
    response = formulas["mean"].response
    if response is None:
        raise FormulaError("The formula needs a response before its '~', as in y ~ x + (1 | g).")
    for role, parsed in formulas.items():
        if role != "mean" and parsed.response is not None:
            raise FormulaError(f"{role}= takes a formula with nothing before its '~', such as '~ 1' or '~ x'.")
        if response in parsed.variables():
            raise FormulaError(f"The response {response.label!r} also appears among the predictors.")
    return response


def _checked_functions(functions: Functions | None) -> Functions:
    if functions is not None and not (
        isinstance(functions, Mapping) and all(isinstance(k, str) and callable(v) for k, v in functions.items())
    ):
        raise FormulaError("functions= takes a dict from names to functions, such as {'cube': lambda x: x**3}.")
    return functions or {}


def complete_rows(table: Table, required: list[str], bounds: list[Node]) -> tuple[np.ndarray, list[str]]:
    """The positions of the rows that miss no required value, nor both of their censoring bounds."""
    missing = {name: column.isna().to_numpy() for name, column in table.columns.items()}
    causes = {name: mask for name, mask in missing.items() if name in required and mask.any()}
    ends = [name for bound in bounds for name in bound.names() if name in missing]
    if len(ends) == 2 and (neither := missing[ends[0]] & missing[ends[1]]).any():
        causes[" and ".join(dict.fromkeys(ends))] = neither
    if not causes:
        return np.arange(len(table.index)), []
    positions = np.flatnonzero(~np.any(list(causes.values()), axis=0))
    counts = ", ".join(f"{name}: {np.count_nonzero(mask):,}" for name, mask in causes.items())
    if len(positions) == 0:
        raise DataError(f"No rows are left: every row has a missing value ({counts}).")
    dropped = len(table.index) - len(positions)
    return positions, [f"Dropped {count_rows(dropped)} of {len(table.index):,} for missing values ({counts})."]


def _grouping(group: Term, evaluator: Evaluator) -> Factor:
    factor = interaction([evaluator.factor(node) for node in group], [node.label for node in group])
    if len(factor.levels) < 2:
        raise DataError(
            f"The grouping factor {term_name(group)!r} has only one level, {listing(factor.levels.tolist())}, in the "
            "rows used. A variance between groups needs two or more."
        )
    return factor


def _predictor(
    role: str, text: str, formula: Formula, spellings: Mapping[frozenset[Node], Term], evaluator: Evaluator
) -> Predictor:
    fixed = build_columns(formula.terms, evaluator, MAX_FIXED_COLUMNS)
    where = "the fixed effects" if role == "mean" else f"the {role} formula"
    fixed = _without_aliased(fixed, aliased_columns(fixed.matrix, fixed.gram), where, evaluator)
    offset = np.sum([evaluator.numbers(node) for node in formula.offsets], axis=0) if formula.offsets else None
    random = []
    seen: set[tuple[str, str, bool]] = set()
    for bar in formula.bars:
        term = RandomTerm(term_name(spellings[frozenset(bar.group)]), bar.covariance, _random_columns(bar, evaluator))
        # Two free variances of one effect cannot be told apart; an autoregression beside a free variance can.
        effects = {(term.group, name, bar.covariance == "ar1") for name in term.columns.names}
        if repeated := sorted(name for _, name, _ in effects & seen):
            raise FormulaError(
                f"{bar.text!r} repeats the random effect {listing(repeated)} of {term.group!r}, and the two variances "
                "cannot be told apart. Keep it in one term, as in (1 | g) + (0 + x | g)."
            )
        seen |= effects
        random.append(term)
    return Predictor(text, fixed, offset, tuple(random))


def _random_columns(bar: Bar, evaluator: Evaluator) -> Columns:
    columns = build_columns(bar.terms, evaluator, MAX_RANDOM_COLUMNS)
    if bar.covariance == "ar1":
        node = bar.terms[0][0]
        if not isinstance(time := evaluator.variable(node), Factor):
            raise FormulaError(f"{bar.text!r} needs a factor: write factor({node.text}) in place of {node.text}.")
        evaluator.notes += time_order_notes(time, node.label)
    # Under a restricted covariance, dependent columns can still have variances of their own.
    aliased = (
        aliased_columns(columns.matrix, columns.gram)
        if bar.covariance == "us"
        else np.count_nonzero(columns.matrix, axis=0) == 0
    )
    if aliased.all():
        raise DataError(f"The effects of {bar.text!r} multiply columns that are zero in every row.")
    return _without_aliased(columns, aliased, bar.text, evaluator)


def _without_aliased(columns: Columns, aliased: np.ndarray, where: str, evaluator: Evaluator) -> Columns:
    columns = columns.without(aliased)
    if columns.aliased:
        evaluator.notes.append(
            f"Dropped {listing(columns.aliased, 10)} from {where} as aliased: "
            "zero in every row, or a combination of earlier columns."
        )
    return columns
