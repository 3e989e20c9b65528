"""A formula fit as a document, and back.

The design is built again from the saved columns, by the parser and evaluator that `glmm` uses, which run no text. The
file states its own working coordinates, so it does not depend on how a release whitens columns or picks a start.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from glmm_jax import families
from glmm_jax.engine.rules import Rule
from glmm_jax.families import Family
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.formula import saved_columns
from glmm_jax.formula.compression import compress, for_original
from glmm_jax.formula.design import Design, build_design
from glmm_jax.formula.evaluation import Functions
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.model import build_data, build_model, start_params
from glmm_jax.formula.outcome import Outcome, base_name, read_outcome, wrapped_as
from glmm_jax.formula.reml import restriction
from glmm_jax.formula.result import FormulaFit
from glmm_jax.formula.start import start_submodels
from glmm_jax.formula.submodels import Effects, Submodel, build_submodels
from glmm_jax.formula.terms import parse_formula
from glmm_jax.formula.whitening import Basis
from glmm_jax.inference import saving
from glmm_jax.inference.archive import LoadError
from glmm_jax.inference.encoding import NotData
from glmm_jax.inference.likelihood import Fitted


def formula_record(fit: FormulaFit) -> dict[str, Any]:
    design, places = fit.design, fit.quantities.places

    def encoded(encode: Callable[[Any], Any], values: Any, what: str) -> Any:
        try:
            return encode(values)
        except NotData as error:
            raise TypeError(f"Cannot save {what}: it holds {error}. Convert it to text or numbers.") from None

    return {
        "formulas": {role: predictor.formula for role, predictor in design.predictors.items()},
        "family": {"name": fit.family.name, "link": fit.family.link.name, "base": base_name(fit.family)},
        "reml": fit.reml,
        "exact": fit.exact,
        "weights": design.weight_names,
        "functions": _functions_called(design),
        "columns": [
            [name, encoded(saved_columns.encode_column, column, f"column {name!r}")]
            for name, column in design.table.columns.items()
        ],
        "index": encoded(saved_columns.encode_index, design.index, "the frame's index"),
        "positions": design.positions if design.n_dropped else None,
        "n_dropped": design.n_dropped,
        "notes": design.notes,
        "predictors": {
            role: {
                **_basis_record(submodel.basis, submodel.names, places[role]),
                "origin": submodel.origin,
                "unit": submodel.unit,
                "random": [
                    {**_identity(effects), **_basis_record(effects.basis, effects.term.columns.names, place)}
                    for effects, place in zip(submodel.effects, places["random"][role], strict=True)
                ],
            }
            for role, submodel in fit.submodels.items()
        },
        "shape": places["shape"].tolist(),
    }


def _basis_record(basis: Basis, names: tuple[str, ...], place: np.ndarray) -> dict[str, Any]:
    return {"names": list(names), "transform": basis.transform, "constant": basis.constant, "theta": place.tolist()}


def _identity(effects: Effects) -> dict[str, Any]:
    term = effects.term
    return {"group": term.group, "covariance": term.covariance, "names": list(term.columns.names)}


def _functions_called(design: Design) -> list[str]:
    formulas = [parse_formula(predictor.formula, role) for role, predictor in design.predictors.items()]
    nodes = [node for formula in formulas for node in [formula.response, *formula.variables()] if node is not None]
    return sorted({part.value for node in nodes for part in node.walk() if part.kind == "call"} & set(design.functions))


def _restored_design(record: dict[str, Any], functions: Functions | None) -> Design:
    for name in record["functions"]:
        saving.needed((functions or {}).get(name), "functions", f"your function {name!r} in a formula")
    formulas = record["formulas"]
    design = build_design(
        formulas["mean"],
        {name: saved_columns.decode_column(column) for name, column in record["columns"]},
        zero_inflation=formulas.get("zero_inflation"),
        dispersion=formulas.get("dispersion"),
        columns=record["weights"],
        functions={name: (functions or {})[name] for name in record["functions"]},
    )
    index = saved_columns.decode_index(record["index"], len(design.index))
    return replace(
        design,
        index=index,
        table=replace(design.table, index=index),
        positions=design.positions if record["positions"] is None else record["positions"],
        n_dropped=int(record["n_dropped"]),
        notes=tuple(map(str, record["notes"])),
    )


def _restored_outcome(record: dict[str, Any], design: Design, family: Family | None) -> Outcome:
    name, link = record["name"], record["link"]
    if record["base"] is not None:
        family = families.get_family(record["base"], link)
    base = families.get_family(saving.needed(family, "family", f"a family or link of your own, {name!r}"))
    outcome = read_outcome(design, wrapped_as(base, name))
    if (outcome.family.name, outcome.family.link.name) != (name, link):
        raise LoadError(f"The fit's family was {name} with the {link} link, which is not the one that was passed.")
    return outcome


def _restored_basis(record: dict[str, Any], names: tuple[str, ...], matrix: np.ndarray) -> Basis:
    if list(names) != record["names"]:
        raise LoadError(f"The file's columns were {record['names']}, but its formula now gives {list(names)}.")
    transform, constant = record["transform"], bool(record["constant"])
    return Basis(transform, matrix @ transform[:, int(constant) :], constant)


def _restored_submodel(record: dict[str, Any], role: str, fresh: Submodel, design: Design) -> Submodel:
    matrix = design.predictors[role].fixed.matrix if role in design.predictors else np.ones((len(design.index), 1))
    basis = _restored_basis(record, fresh.names, matrix)
    if fresh.separation is not None:
        basis.columns[~fresh.separation.informative] = 0
    effects = []
    for saved, _ in zip(record["random"], fresh.effects, strict=True):
        (own,) = (own for own in fresh.effects if all(saved[key] == value for key, value in _identity(own).items()))
        effects.append(replace(own, basis=_restored_basis(saved, own.term.columns.names, own.term.columns.matrix)))
    return replace(fresh, basis=basis, effects=tuple(effects), origin=record["origin"], unit=float(record["unit"]))


def restored_formula(
    document: dict[str, Any], family: Family | None, functions: Functions | None, method: Rule | None
) -> FormulaFit:
    record, result = document["formula"], document["result"]
    design = _restored_design(record, functions)
    outcome = _restored_outcome(record["family"], design, family)
    fresh, shape = start_submodels(design, outcome, build_submodels(design, outcome))
    saved = record["predictors"]
    submodels = {role: _restored_submodel(saved[role], role, submodel, design) for role, submodel in fresh.items()}
    model, data = build_model(outcome.family, submodels), build_data(design, outcome, submodels)
    parameters = Parameters(start := start_params(submodels, shape))
    places: dict[str, Any] = {role: np.array(saved[role]["theta"], int) for role in submodels}
    places["random"] = {role: [np.array(term["theta"], int) for term in saved[role]["random"]] for role in submodels}
    order = np.concatenate(jax.tree.leaves(places | {"shape": np.array(record["shape"], int)}))
    if not design.groups:  # how rows are then bundled into subjects is no part of the format
        result = result | {"modes": np.zeros((data.n_subjects, 1))}
    log_prior = restriction(Generalised.of(submodels, data)) if record["reml"] else None
    used, rows, reml, exact = model, data, bool(record["reml"]), bool(record["exact"])
    if exact and (compressed := compress(outcome.family, submodels, data, start)):  # which adds subjects
        used, rows = compressed.model, compressed.data
        result = result | {"modes": np.pad(result["modes"], [(0, rows.n_subjects - data.n_subjects), (0, 0)])}
    found = saving.restored_estimate(result, used, rows, parameters, order, log_prior, method)
    fit = FormulaFit(model, data, for_original(found, data), design, outcome, submodels, reml, exact)
    fit.for_totals = Fitted(used, rows, found)
    return fit
