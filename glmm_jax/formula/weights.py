"""The four kinds of weight column."""

from collections.abc import Mapping

import numpy as np

from glmm_jax.formula.errors import DataError, FormulaError, listing
from glmm_jax.formula.evaluation import Evaluator
from glmm_jax.formula.factors import Factor
from glmm_jax.formula.syntax import Node

KINDS = ("trials", "frequency", "precision", "group_weights")
_COUNTS = ("trials", "frequency")


def named_weights(columns: Mapping[str, str | None]) -> dict[str, str]:
    """The column of each kind of weight that is in use."""
    for kind, name in columns.items():
        if kind not in KINDS:
            raise FormulaError(f"{kind!r} is not a kind of weight. The kinds are {listing(KINDS)}.")
        if not isinstance(name, str | None):
            raise FormulaError(f"{kind}= takes the name of a column, not {type(name).__name__}.")
    return {kind: name for kind, name in columns.items() if name is not None}


def read_weights(kind: str, name: str, evaluator: Evaluator) -> np.ndarray:
    values = evaluator.numbers(Node("name", name, name))
    rounded = np.rint(values) if kind in _COUNTS else values.copy()
    if (faulty := (values < 0) | (np.abs(values - rounded) > 1e-9 * np.abs(values))).any():
        wanted = "whole numbers" if kind in _COUNTS else "numbers"
        place = evaluator.table.locate(faulty, [name])
        raise DataError(f"{kind}={name!r} must hold {wanted} that are not negative, unlike {place}.")
    return rounded


def check_group_weights(values: np.ndarray, name: str, groups: Mapping[str, Factor]) -> None:
    if not groups:
        raise FormulaError(f"group_weights={name!r} needs a random term. To weight rows, use frequency=.")
    for group, factor in groups.items():
        shared = np.empty(len(factor.levels))
        shared[factor.codes] = values
        if (differs := shared[factor.codes] != values).any():
            code = factor.codes[np.argmax(differs)]
            raise DataError(
                f"group_weights={name!r} must be the same in all rows of a group, "
                f"but it varies within {group} {factor.levels[code : code + 1].tolist()[0]!r}."
            )
