"""A linear model's rows, rotated so that each group needs only as many as it has effects.

The likelihood sees the rows through the cross products of [Z X y] alone. Eliminating a group's Z leaves q rows that
carry its effects. What remains has none, and a few weighted rows have the same cross products. Every row is again an
independent normal observation, so the same model fits them, and the scores still tell of the information.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group_on_host
from glmm_jax.engine.model import Model
from glmm_jax.engine.pure import Pure
from glmm_jax.engine.tracing import MAX_UNROLLED
from glmm_jax.families import Family, get_family
from glmm_jax.fitting.records import Estimate
from glmm_jax.formula.generalised import Generalised
from glmm_jax.formula.least_squares import products_by_group, solve_by_level
from glmm_jax.formula.model import build_model, is_linear
from glmm_jax.formula.submodels import Submodel
from glmm_jax.formula.whitening import Basis

_MAX_COLUMNS = 100
_ROUNDING = 1e-13  # of a column's sum of squares
_MIN_RESIDUAL = 1e-5  # as a share of the response's sum of squares; less would be lost to cancellation


class Compressed(NamedTuple):
    """The same likelihood of the same parameters. The first subjects are the original ones."""

    model: Model
    data: GroupedData
    start: dict[str, Any]
    generalised: Generalised


def compress(
    family: Family, submodels: dict[str, Submodel], data: GroupedData, start: dict[str, Any]
) -> Compressed | None:
    """None unless the model is linear, with one factor and one σ, and has more rows than effects."""
    if not is_linear(family, submodels) or data.factors is not None:
        return None
    mean, dispersion = submodels["mean"], submodels["dispersion"]
    p, q = mean.basis.size, sum(e.basis.size for e in mean.effects)
    one_sigma = dispersion.basis.constant and dispersion.basis.size == 1 and dispersion.offset is None
    if not (one_sigma and 0 < q <= MAX_UNROLLED and p <= _MAX_COLUMNS and data.n_rows > q * data.n_subjects):
        return None
    rows, weights, sizes = jax.tree.map(np.asarray, (data.rows, data.weights, data.counts))
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    z, columns = _columns(family, mean, rows)
    products = products_by_group([*block.T for block in z], z + columns, bounds)
    own, totals = _eliminate(products.copy(), _diagonal(products)), _totals(columns, sizes, weights)
    counts = np.add.reduceat(rows["frequency"], bounds[:-1]) if "frequency" in rows else sizes
    present = _diagonal(own) > 0
    spare, rest = float(weights @ (counts - present.sum(0))), _left_by(own, totals, weights)
    if rest is None or spare <= 0:
        return None

    # Rows of [Z X y frequency]. Each stand-in is a subject of one row, whose effects nothing uses.
    n, (stand_ins, shares) = data.n_subjects, _stand_ins(rest / np.sqrt(spare))
    table = np.zeros((n + len(shares), q, q + p + 2))
    table[:n, :, :-1], table[:n, :, -1] = own.transpose(2, 0, 1), present.T
    table[n:, 0, q:-1], table[n:, 0, -1] = stand_ins, 1
    all_weights, variance = np.append(weights, spare * shares), rest[-1, -1] ** 2 / spare
    constant = _constant(family, rows, weights, bounds) / (all_weights.sum() * q)
    start = start | {"dispersion": 0.5 * np.log(variance) - dispersion.origin}
    if [e.structure.name for e in mean.effects] == ["us"] and n >= 10 * q:
        start["random"] = {"mean": [_factor_by_moments(own, variance, mean.unit)], "dispersion": []}
    zz, zx = products[:, :q], products[:, q:] * np.sqrt(weights)
    with_y = Generalised(mean, dispersion, solve_by_level, (totals, zx, zz))
    first, _ = with_y.matrices(start)
    start["mean"] = np.linalg.lstsq(first[:p, :p], first[:p, p])[0] / mean.unit
    generalised = with_y._replace(products=(totals[:p, :p], zx[:, :p].copy(), zz))
    model, fewer = _problem(submodels, table.reshape(-1, q + p + 2), all_weights, constant)
    return Compressed(model, fewer.changed(n_stand_ins=len(shares)), start, generalised)


def for_original(found: Estimate, data: GroupedData) -> Estimate:
    """An estimate without any subjects that compression added."""
    n = data.n_subjects
    if len(found.status) == n:
        return found
    return replace(found, modes=found.modes[:n], status=found.status[:n], multimodal=found.multimodal[:n])


def _columns(family: Family, mean: Submodel, rows: dict[str, Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The blocks of Z, and those of X and the residual from the start, whose smaller numbers cancel less.

    Each is times the weights' roots. Joining them would take as long as all that follows.
    """
    given, ones = rows["mean"], np.ones((len(rows["y"]), 1))

    def blocks(name: str, basis: Basis) -> list[np.ndarray]:
        return [ones] * basis.constant + ([given[name]] if name in given else [])

    y = np.log(rows["y"]) if family.name == "lognormal" else rows["y"]
    fitted = replace(mean.basis, columns=given.get("x", ones[:, :0])).times(mean.origin) + given.get("offset", 0.0)
    z = [*blocks(f"z{k}", e.basis) for k, e in enumerate(mean.effects)]
    columns = [*blocks("x", mean.basis), (y - fitted)[:, None]]
    for root in (np.sqrt(rows[kind])[:, None] for kind in ("frequency", "precision") if kind in rows):
        z, columns = ([root * block for block in part] for part in (z, columns))
    return z, columns


def _totals(columns: list[np.ndarray], sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The cross products of [X y] over all groups."""
    weighted = columns if (weights == 1).all() else [block * weights.repeat(sizes)[:, None] for block in columns]
    return np.block([[a.T @ b for b in columns] for a in weighted])


def _left_by(own: np.ndarray, totals: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    """The triangular factor of what the groups' `own` rows leave; None if that is too little to find by subtraction."""
    explained = sum((row * weights) @ row.T for row in own[:, len(own) :])
    factor = _eliminate((totals - explained)[..., None], np.diag(totals)[:, None])[..., 0]
    return factor if factor[-1, -1] ** 2 > _MIN_RESIDUAL * totals[-1, -1] else None


def _stand_ins(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of [X y] whose mean cross products are those of `factor`, and each row's share.

    Their residuals are the three Gauss-Hermite nodes, so that they have a normal's fourth moment too.
    """
    explained = factor[:-1] if len(factor) > 1 else 0 * factor
    nodes, shares = np.sqrt(3) * np.array([-1.0, 0.0, 1.0]), np.array([1, 4, 1]) / (6 * len(explained))
    rows = np.sqrt(len(explained)) * explained[:, None] + np.outer(nodes, factor[-1])
    return rows.reshape(-1, len(factor)), np.tile(shares, len(explained))


def _factor_by_moments(own: np.ndarray, variance: float, unit: float) -> np.ndarray:
    """With G = ZᵀZ and b = Zᵀy in each group, b bᵀ has the mean G Σ G + σ² G. Returns Σ's factor, off its boundary."""
    q, root = len(own), own[:, : len(own)]
    gram, b = np.einsum("kig,kjg->ijg", root, root), np.einsum("kig,kg->ig", root, own[:, -1])
    share = 1 / (1 + np.einsum("iig->g", gram))
    gram, b = (gram * share).reshape(q * q, -1), b * share
    squares = (gram @ gram.T).reshape(q, q, q, q).swapaxes(1, 2).reshape(q * q, q * q)
    covariance = np.linalg.lstsq(squares, (b @ b.T).ravel() - variance * (gram @ share))[0].reshape(q, q)
    values, vectors = np.linalg.eigh(covariance / unit**2)
    return np.linalg.cholesky((vectors * np.clip(values, 0.01, 4)) @ vectors.T)[np.tril_indices(q)]


def _diagonal(factor: np.ndarray) -> np.ndarray:
    return np.einsum("iig->ig", factor[:, : len(factor)])


def _eliminate(factor: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Overwrite the leading rows of cross products, groups on the last axis, with those of Cholesky's upper factor.

    A row is zero where its pivot is mere rounding beside `sizes`.
    """
    for k, row in enumerate(factor):
        regular = row[k] > _ROUNDING * sizes[k]
        row[:k] = 0
        row[k:] *= regular / np.sqrt(np.where(regular, row[k], 1))
        factor[k + 1 :, k + 1 :] -= row[k + 1 : len(factor), None] * row[k + 1 :]
    return factor


def _constant(family: Family, rows: dict[str, Any], weights: np.ndarray, bounds: np.ndarray) -> float:
    """The Jacobians of the logarithm and of the precision weights."""
    terms = [-np.log(rows["y"])] if family.name == "lognormal" else []
    terms += [0.5 * np.log(rows["precision"])] if "precision" in rows else []
    return sum(float(np.add.reduceat(term * rows.get("frequency", 1.0), bounds[:-1]) @ weights) for term in terms)


def _problem(
    submodels: dict[str, Submodel], table: np.ndarray, weights: np.ndarray, constant: float
) -> tuple[Model, GroupedData]:
    """`table` holds [Z X y] and the frequency; each row gets `constant` added."""
    mean = submodels["mean"]
    effects = tuple(replace(e, basis=replace(e.basis, constant=False)) for e in mean.effects)
    mean = replace(mean, basis=replace(mean.basis, constant=False), effects=effects, origin=0 * mean.origin)
    model = build_model(get_family("gaussian"), submodels | {"mean": mean})
    plain: Any = model.log_likelihood

    def shifted(constants: Any, *arguments: Any) -> Any:
        return plain.function(constants[0], *arguments) + constants[1]

    model = replace(model, log_likelihood=Pure((plain.key, "shifted"), shifted, (plain.constants, np.array(constant))))
    *z, x = np.split(table[:, :-2], np.cumsum([e.basis.size for e in effects]), axis=1)
    columns = {f"z{k}": part for k, part in enumerate(z)} | ({"x": x} if x.size else {})
    rows = {"y": table[:, -2], "frequency": table[:, -1], "mean": columns, "dispersion": {}}
    return model, group_on_host(rows, np.arange(len(weights)).repeat(len(table) // len(weights)), weights)
