"""The model matrices of the rows to predict: those of the fit, or those of another frame, built the same way."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.formula.design import complete_rows
from glmm_jax.formula.errors import DataError, listing
from glmm_jax.formula.evaluation import Evaluator, Variable
from glmm_jax.formula.factors import Factor, interaction, places_among
from glmm_jax.formula.frames import Table, read_table
from glmm_jax.formula.functions import ON_FACTORS
from glmm_jax.formula.matrices import Columns, fill_matrix
from glmm_jax.formula.outcome import read_outcome
from glmm_jax.formula.response import build_response, open_bounds
from glmm_jax.formula.separation import Separation
from glmm_jax.formula.syntax import Node
from glmm_jax.formula.terms import Term, parse_formula, term_name
from glmm_jax.formula.weights import read_weights
lazy from glmm_jax.formula.result import FormulaFit

_ROUNDING = 1e-6  # of the size of the numbers that cancel
_CELLS = 2**24


@dataclass(frozen=True, eq=False)
class Rows:
    """Arrays over the complete rows of a frame, which stand at `positions` among the labels `index`."""

    index: pd.Index
    positions: np.ndarray
    fixed: dict[str, np.ndarray]  # by role
    offsets: dict[str, np.ndarray]
    sides: dict[str, np.ndarray]  # ±inf where a predictor is infinite, NaN where the data leave it open, else 0
    random: dict[int, np.ndarray]  # by the number of the variance component
    codes: dict[str, np.ndarray]  # places in `levels`
    columns: dict[str, np.ndarray]  # y, trials, precision and frequency, as far as known
    levels: dict[str, pd.Index] = field(default_factory=dict)  # the fit's groups, then any new ones

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, places: Any) -> Rows:
        names = ("fixed", "offsets", "sides", "random", "codes", "columns")
        parts: Any = {name: {key: x[places] for key, x in getattr(self, name).items()} for name in names}
        return replace(self, positions=self.positions[places], **parts)

    def chunks(self, width: int, most: int) -> Iterator[Rows]:
        """Runs of at most `most` rows, and fewer where `width` numbers for each would take much memory."""
        step = min(most, max(_CELLS // max(width, 1), 1))
        return (self.take(slice(first, first + step)) for first in range(0, len(self), step))

    def with_labels_of(self, groups: Collection[str]) -> Rows:
        return replace(self, codes={k: self.codes[k] for k in groups}, levels={k: self.levels[k] for k in groups})

    def undetermined(self) -> np.ndarray:
        """The rows with a predictor that the data leave open, and no infinite one to settle the response."""
        sides = np.reshape(list(self.sides.values()), (-1, len(self)))
        return np.asarray(np.isnan(sides).any(0) & ~np.isinf(sides).any(0))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One entry for each label, with NaN in the rows that miss a value."""
        if len(self) == len(self.index):
            return values
        full = np.full((len(self.index), *values.shape[1:]), np.nan)
        full[self.positions] = values
        return full


def fitted_rows(fit: FormulaFit) -> Rows:
    design, outcome = fit.design, fit.outcome
    fixed = {role: predictor.fixed.matrix for role, predictor in design.predictors.items()}
    columns = {kind: design.weights[kind] for kind in ("precision", "frequency") if kind in design.weights}
    return Rows(
        index=design.index,
        positions=np.arange(len(design.index)),
        fixed=fixed,
        offsets={role: p.offset for role, p in design.predictors.items() if p.offset is not None},
        sides={role: _sides(s.separation, fixed[role]) for role, s in fit.submodels.items() if s.separation},
        random={k: c.effects.term.columns.matrix for k, c in enumerate(fit.quantities.components)},
        codes={name: factor.codes for name, factor in design.groups.items()},
        columns=columns | {"y": outcome.y} | ({} if outcome.trials is None else {"trials": outcome.trials}),
        levels={name: factor.levels for name, factor in design.groups.items()},
    )


def new_rows(
    fit: FormulaFit,
    frame: Any,
    *,
    terms: Collection[str],
    labels: Collection[str],
    columns: Collection[str] = (),
    levels: dict[str, pd.Index] | None = None,
) -> Rows:
    """Reads only what is asked for: the random `terms` and the `labels` of some factors, and some `Rows.columns`.

    New groups are numbered after `levels`, which are those of the fit by default.
    """
    known = levels or {name: factor.levels for name, factor in fit.design.groups.items()}
    design, syntax = fit.design, Syntax(fit)
    components = {k: c.effects.term for k, c in enumerate(fit.quantities.components) if c.effects.term.group in terms}
    nodes = syntax.needed(terms) + [node for name in labels for node in syntax.groups[name]]
    weights = {kind: name for kind, name in design.weight_names.items() if kind in columns}
    observed = "y" in columns or ("trials" in columns and design.response.kind == "cbind")
    bounds = open_bounds(syntax.response) if observed else []
    nodes += [part for part in (syntax.response.args if bounds else [syntax.response]) if observed]
    required = [*node.names() for node in nodes if node not in bounds] + list(weights.values())
    table = read_table(frame, [*required, *(*node.names() for node in bounds)], allow_none=True)
    index, (positions, _) = table.index, complete_rows(table, required, bounds)
    evaluator = _Reader(table if len(positions) == len(index) else table.take(positions), fit)

    fixed, offsets, sides = {}, {}, {}
    for role, predictor in design.predictors.items():
        fixed[role], dropped = evaluator.matrices(predictor.fixed, syntax.nodes)
        if syntax.offsets[role]:
            offsets[role] = np.sum([evaluator.numbers(node) for node in syntax.offsets[role]], axis=0)
        if separation := fit.submodels[role].separation:
            sides[role] = _sides(separation, fixed[role])
        if dropped.size:
            in_fit = _Reader(design.table, fit).matrices(predictor.fixed, syntax.nodes)
            sides[role] = np.where(_estimable(fixed[role], dropped, *in_fit), sides.get(role, 0.0), np.nan)
    found = {kind: read_weights(kind, name, evaluator) for kind, name in weights.items()}
    for kind, values in found.items():
        if not values.all():
            raise DataError(f"{kind}={weights[kind]!r} is zero in {evaluator.table.locate(values == 0)}. Drop it.")
    if observed:
        found |= _response(fit, syntax.response, evaluator, found)
    groups = {name: _group_codes(known[name], syntax.groups[name], evaluator) for name in labels}
    return Rows(
        index=index,
        positions=positions,
        fixed=fixed,
        offsets=offsets,
        sides=sides,
        random={k: evaluator.matrices(term.columns, syntax.nodes)[0] for k, term in components.items()},
        codes={name: factor.codes for name, factor in groups.items()},
        columns=found,
        levels={name: factor.levels for name, factor in groups.items()},
    )


class Syntax:
    """The expressions of a fit's formulas."""

    def __init__(self, fit: FormulaFit) -> None:
        self._formulas = {role: parse_formula(p.formula, role) for role, p in fit.design.predictors.items()}
        bars = [*formula.bars for formula in self._formulas.values()]
        self.nodes = {node.label: node for formula in self._formulas.values() for node in formula.variables()}
        self.offsets = {role: formula.offsets for role, formula in self._formulas.items()}
        self.groups = {term_name(bar.group): bar.group for bar in bars}
        self._predictors = fit.design.predictors
        response = self._formulas["mean"].response
        assert response is not None
        self.response = response

    def matrices(self, terms: Collection[str]) -> list[Columns]:
        """The fixed columns, and those of the random terms on the factors `terms`."""
        predictors = self._predictors.values()
        return [p.fixed for p in predictors] + [t.columns for p in predictors for t in p.random if t.group in terms]

    def needed(self, terms: Collection[str]) -> list[Node]:
        """The expressions behind those columns and the offsets."""
        nodes = [self.nodes[label] for columns in self.matrices(terms) for label in columns.variables]
        return nodes + [*offsets for offsets in self.offsets.values()]


class _Reader(Evaluator):
    """Computes expressions with what the fit learnt: its transformations, and its factors' levels in their order."""

    def __init__(self, table: Table, fit: FormulaFit) -> None:
        super().__init__(table, fit.design.functions, fit.design.states)

    def _call(self, node: Node) -> Any:
        if node.value in ON_FACTORS and node.value not in self.functions:  # these rows may lack the reference level
            return self.factor(node.args[0])
        return super()._call(node)

    def coded(self, node: Node, levels: pd.Index) -> Factor:
        factor = self.factor(node)
        codes = places_among(levels, factor.levels)[factor.codes]
        if (unseen := codes < 0).any():
            raise DataError(
                f"{node.label!r} is {listing([factor.levels[factor.codes[unseen.argmax()]]])} in "
                f"{self.table.locate(unseen)}, a level new to the fit, which has {listing(levels.tolist(), 10)}."
            )
        return Factor(codes, levels)

    def matrices(self, columns: Columns, nodes: dict[str, Node]) -> tuple[np.ndarray, np.ndarray]:
        """The columns that the fit kept, and those that it dropped as aliased."""
        variables: dict[str, Variable] = {}
        for label in columns.variables:
            if label in columns.levels:
                variables[label] = self.coded(nodes[label], columns.levels[label])
            else:
                value = self._compute(nodes[label])
                variables[label] = (
                    self.variable(nodes[label]) if isinstance(value, dict) else self._finite(nodes[label], value)
                )
        matrix = fill_matrix(columns.layout, variables, len(self.table.index))
        dropped = np.isin(columns.all_names, columns.aliased)
        return (matrix[:, ~dropped] if dropped.any() else matrix), matrix[:, dropped]


def _group_codes(levels: pd.Index, group: Term, evaluator: Evaluator) -> Factor:
    factor = interaction([evaluator.factor(node) for node in group], [node.label for node in group])
    places = places_among(levels, factor.levels)
    if (new := places < 0).any():
        places[new] = len(levels) + np.arange(new.sum())
        levels = levels.append(factor.levels[new])
    return Factor(places[factor.codes], levels)


def _response(fit: FormulaFit, node: Node, reader: _Reader, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if fit.outcome.levels is not None:
        return {"y": reader.coded(node, fit.outcome.levels).codes.astype(float)}
    design = replace(fit.design, response=build_response(node, reader), weights=weights, index=reader.table.index)
    outcome = read_outcome(design, fit.family)
    return {"y": outcome.y} | ({} if outcome.trials is None else {"trials": outcome.trials})


def _sides(separation: Separation, matrix: np.ndarray) -> np.ndarray:
    def moved(directions: np.ndarray) -> np.ndarray:
        change, sizes = matrix @ directions, np.abs(matrix).max(0) @ np.abs(directions)
        reach = np.abs(matrix) @ np.abs(directions)
        return np.sign(change) * (np.abs(change) > _ROUNDING * reach + 1e-9 * np.maximum(sizes, 1))

    sides = moved(separation.direction)
    return np.where(sides == 0, np.where(moved(separation.free).any(1), np.nan, 0), np.copysign(np.inf, sides))


def _estimable(kept: np.ndarray, dropped: np.ndarray, known_kept: np.ndarray, known_dropped: np.ndarray) -> np.ndarray:
    """Whether each row's aliased columns are the same combinations of the others as they were in the data."""
    sizes = np.abs(known_kept).max(0)
    recipes = np.linalg.lstsq(known_kept / sizes, known_dropped, rcond=None)[0] / sizes[:, None]
    room = _ROUNDING * (np.abs(kept) @ np.abs(recipes) + np.abs(known_dropped).max(0))
    return (np.abs(dropped - kept @ recipes) <= room).all(1)
