"""The ordinary engine model and grouped data that a formula stands for.

The parameters hold a θ for each submodel's role, a list of θ's under `random` for each role, and `shape`. Numbers
from the data enter the functions as arrays, so that one trace and one program serve any data of the same form.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.factors import components
from glmm_jax.engine.grouping import group_on_host
from glmm_jax.engine.model import Model
from glmm_jax.engine.pure import Pure
from glmm_jax.engine.tracing import MAX_UNROLLED
from glmm_jax.families import Family, Inputs, get_family
from glmm_jax.formula.design import Design
from glmm_jax.formula.outcome import Outcome, base_name
from glmm_jax.formula.submodels import Effects, Submodel
from glmm_jax.formula.whitening import Basis

_START_SD = 0.7
_PSEUDO_SUBJECT_ROWS = 16
_STANDARD_NORMAL = Pure("normal", lambda _, params, u: -0.5 * (u**2).sum() - 0.5 * len(u) * math.log(2 * math.pi))


def effect_spans(submodels: dict[str, Submodel]) -> dict[tuple[str, int], slice]:
    """Where each random term's standard normal effects lie in the vector of a level of its factor."""
    spans, taken = {}, Counter[str]()
    for role, submodel in submodels.items():
        for k, effects in enumerate(submodel.effects):
            first = taken[effects.term.group]
            taken[effects.term.group] += effects.basis.size
            spans[role, k] = slice(first, taken[effects.term.group])
    return spans


def count_effects(submodels: dict[str, Submodel]) -> dict[str, int]:
    """For a level of each factor."""
    return {submodels[role].effects[k].term.group: span.stop for (role, k), span in effect_spans(submodels).items()}


def is_linear(family: Family, submodels: dict[str, Submodel]) -> bool:
    """Whether the log density is quadratic in the effects, so that Laplace's approximation is exact."""
    return family in map(get_family, ("gaussian", "lognormal")) and _effects_in_mean_only(submodels)


def _effects_in_mean_only(submodels: dict[str, Submodel]) -> bool:
    return not any(submodel.effects for role, submodel in submodels.items() if role != "mean")


def start_params(submodels: dict[str, Submodel], shape: np.ndarray) -> dict[str, Any]:
    def start(effects: Effects, share: float) -> np.ndarray:
        # Whitened columns each add their variance to every row, and slopes mostly add less than an intercept.
        sd = effects.start_sd or share / math.sqrt(min(effects.basis.size, 4))
        if effects.basis.constant and effects.basis.size > 1 and effects.structure.name in ("us", "diag"):
            return np.append(share, effects.structure.start(0.6 * sd)[1:])
        return effects.structure.start(sd)

    def random(role: str, submodel: Submodel) -> list[np.ndarray]:
        sd = _START_SD if role == "mean" else _START_SD / 2
        return [start(effects, sd / math.sqrt(len(submodel.effects))) for effects in submodel.effects]

    params: dict[str, Any] = {role: np.zeros(submodel.basis.size) for role, submodel in submodels.items()}
    return params | {"random": {role: random(role, submodel) for role, submodel in submodels.items()}, "shape": shape}


def build_model(family: Family, submodels: dict[str, Submodel]) -> Model:
    spans, sizes = effect_spans(submodels), count_effects(submodels)
    factors, several = {(role, k): submodels[role].effects[k].term.group for role, k in spans}, len(sizes) > 1
    # The functions hold on to no rows.
    layout = {
        role: (s.basis.constant, tuple((e.structure, e.basis.constant) for e in s.effects))
        for role, s in submodels.items()
    }

    def predictor(role: str, scales: Any, params: Any, effects: Any, row: Any) -> Any:
        (constant, terms), (origin, unit), columns = layout[role], scales[role], row[role]
        beta = origin + unit * params[role]
        parts = [beta[0]] if constant else []
        if "x" in columns:
            parts.append(columns["x"] @ beta[int(constant) :])
        if "offset" in columns:
            parts.append(columns["offset"])
        for k, (structure, has_one) in enumerate(terms):
            theta, z, span = params["random"][role][k], columns.get(f"z{k}", np.zeros(0)), spans[role, k]
            u = effects[factors[role, k]] if several else effects
            if structure.size > MAX_UNROLLED:  # entry by entry, the program would grow as the square of the size
                z = jnp.append(jnp.ones(int(has_one)), z)
                parts.append(z @ (unit * structure.factor(theta)) @ u[span])
            else:
                loadings = structure.loadings(theta, [1.0] * has_one + list(z), jnp.asarray(unit)[0])
                parts += [loading * u[j] for j, loading in enumerate(loadings, span.start)]
        return sum(parts[1:], parts[0]) if parts else 0.0

    def of_row(scales: Any, params: Any, u: Any, row: Any) -> Any:
        eta = {role: predictor(role, scales, params, u, row) for role in layout}
        inputs = Inputs(
            eta["mean"],
            eta.get("dispersion", 0.0),
            params["shape"],
            eta.get("zero_inflation"),
            row.get("trials"),
            row.get("precision"),
        )
        value = family.log_density(row["y"], inputs)
        return row["frequency"] * value if "frequency" in row else value

    scales = {role: (s.origin, np.array([s.unit])) for role, s in submodels.items()}
    pure = Pure((family, *layout.items(), *factors.items()), of_row, scales)
    log_likelihood = pure if base_name(family) else partial(of_row, scales)  # a user's family may change

    concave = not sizes or (family.log_concave and _effects_in_mean_only(submodels))
    if several:
        start = {name: np.zeros(size) for name, size in sizes.items()}
        return Model(log_likelihood, dict.fromkeys(sizes, _STANDARD_NORMAL), start, concave=concave)
    # With no random term, one effect that nothing uses integrates to one.
    return Model(log_likelihood, _STANDARD_NORMAL, np.zeros(sum(sizes.values()) or 1), concave=concave)


def build_data(design: Design, outcome: Outcome, submodels: dict[str, Submodel]) -> GroupedData:
    rows: dict[str, Any] = {"y": outcome.y}
    rows |= {role: _columns(role, submodel, outcome.family) for role, submodel in submodels.items()}
    rows |= {kind: design.weights[kind] for kind in ("frequency", "precision") if kind in design.weights}
    if outcome.trials is not None:
        rows["trials"] = outcome.trials
    if not design.groups:
        n_rows = len(outcome.y)
        return group_on_host(rows, np.arange(n_rows) // (_PSEUDO_SUBJECT_ROWS if n_rows > 4096 else 1))
    by: Any = {name: factor.codes for name, factor in design.groups.items()}
    labels: Any = {name: factor.levels.to_numpy() for name, factor in design.groups.items()}
    if len(by) == 1:
        (by,), (labels,) = by.values(), labels.values()
    weights = None
    if "group_weights" in design.weights:
        subject = components(by) if isinstance(by, dict) else by
        weights = np.empty(subject.max() + 1)
        weights[subject] = design.weights["group_weights"]
    # The codes are already in the order of the sorted labels, which are then only needed for messages.
    return group_on_host(rows, by, weights).relabelled(labels)


def _columns(role: str, submodel: Submodel, family: Family) -> dict[str, np.ndarray]:
    bases: dict[str, Basis] = {"x": submodel.basis} | {f"z{k}": e.basis for k, e in enumerate(submodel.effects)}
    columns = {name: basis.columns for name, basis in bases.items() if basis.columns.size}
    offset, separation = submodel.offset, submodel.separation
    if separation is not None and separation.sides.any():
        link = family.link.name if role == "mean" else "logit"
        # So far out that these rows' likelihood is at its limit to rounding error.
        far = {"cauchit": 1e15, "identity": 1e4 * submodel.unit}.get(link, 100.0)
        offset = np.where(separation.sides == 0, 0.0 if offset is None else offset, far * separation.sides)
    return columns if offset is None else columns | {"offset": offset}
