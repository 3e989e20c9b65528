"""A linear model's rows, rotated so that each group needs only as many as it has effects.

The likelihood sees the rows through the cross products of [Z X y] alone. Eliminating a group's Z leaves q rows that
carry its effects; what remains has none, and is pooled over many groups. Every row that results is again an
independent normal observation, so the same model fits them, and the scores still tell of the information.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.grouping import group
from glmm_jax.engine.model import Model
from glmm_jax.engine.pure import Pure
from glmm_jax.engine.tracing import MAX_UNROLLED
from glmm_jax.families import Family, get_family
from glmm_jax.fitting.records import Estimate
from glmm_jax.formula.model import build_model, is_linear
from glmm_jax.formula.submodels import Submodel

_MIN_ROWS = 10_000
_MAX_COLUMNS = 100
_POOLS = 128
_ROUNDING = 1e-13  # of a column's sum of squares
_MIN_RESIDUAL = 1e-5  # as a share of the response's sum of squares; less would be lost to cancellation


class Compressed(NamedTuple):
    """The same likelihood of the same parameters. The first subjects are the original ones."""

    model: Model
    data: GroupedData
    start: dict[str, Any]  # moment estimates of some parameters


def compress(family: Family, submodels: dict[str, Submodel], data: GroupedData) -> Compressed | None:
    """None unless the model is linear, with one factor and one σ, and has rows enough to gain."""
    if not (is_linear(family, submodels) and family is get_family(family.name)) or data.factors is not None:
        return None
    mean, dispersion = submodels["mean"], submodels["dispersion"]
    p, q = mean.basis.size, sum(e.basis.size for e in mean.effects)
    one_sigma = dispersion.basis.constant and dispersion.basis.size == 1 and dispersion.offset is None
    if not (
        one_sigma
        and 0 < q <= MAX_UNROLLED
        and p <= _MAX_COLUMNS
        and data.n_rows >= max(_MIN_ROWS, 3 * q * data.n_subjects)
    ):
        return None
    rows, weights, sizes = jax.tree.map(np.asarray, (data.rows, data.weights, data.counts))
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    z, columns = _columns(family, mean, rows)
    own = _by_group(z, columns, bounds)
    counts = np.add.reduceat(rows["frequency"], bounds[:-1]) if "frequency" in rows else sizes
    pooled = _pooled(own, columns, bounds, weights, counts)
    if pooled is None:
        return None

    # Rows of [Z X y frequency]. The pooled ones become subjects of q rows, whose effects nothing uses.
    n, added = data.n_subjects, -(-len(pooled) // q)
    by_subject = np.zeros((q + p + 2, n + added, q))
    by_subject[:-1, :n], by_subject[-1, :n] = own.transpose(1, 2, 0), _diagonal(own).T > 0
    table = by_subject.reshape(q + p + 2, -1)
    table[q:, n * q :][:, : len(pooled)] = pooled.T
    constant = _constant(family, rows, weights, bounds) / ((weights.sum() + added) * q)
    variance = np.average(pooled[p :: p + 1, p] ** 2, weights=pooled[p :: p + 1, -1])
    start = {"dispersion": 0.5 * np.log(variance) - dispersion.origin}
    if [e.structure.name for e in mean.effects] == ["us"] and n >= 10 * q:
        start["random"] = {"mean": [_factor_by_moments(own, variance, mean.unit)], "dispersion": []}
    return Compressed(*_problem(submodels, table.T, np.append(weights, np.ones(added)), constant), start)


def for_original(found: Estimate, data: GroupedData) -> Estimate:
    """An estimate without any subjects that compression added."""
    n = data.n_subjects
    if len(found.status) == n:
        return found
    return replace(found, modes=found.modes[:n], status=found.status[:n], multimodal=found.multimodal[:n])


def _columns(family: Family, mean: Submodel, rows: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Zᵀ, and X beside the residual from the start, whose smaller numbers cancel less; times the weights' roots."""
    given, ones = rows["mean"], np.ones((1, len(rows["y"])))
    terms = ((ones[: e.basis.constant], given.get(f"z{k}", ones[:0].T).T) for k, e in enumerate(mean.effects))
    z, columns = np.concatenate([part for term in terms for part in term]), np.ones((mean.basis.size + 1, ones.size)).T
    columns[:, int(mean.basis.constant) : -1] = given.get("x", 0.0)
    columns[:, -1] = (np.log(rows["y"]) if family.name == "lognormal" else rows["y"]) - given.get("offset", 0.0)
    columns[:, -1] = columns @ np.append(-mean.origin, 1)
    for root in (np.sqrt(rows[kind]) for kind in ("frequency", "precision") if kind in rows):
        z *= root
        columns *= root[:, None]
    return z, columns


def _by_group(z: np.ndarray, columns: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each group's q rows of [Z X y], with groups on the last axis."""
    layout = np.arange(len(columns), dtype=np.int32), bounds.astype(np.int32)
    sums = [scipy.sparse.csr_array((column, *layout), (len(bounds) - 1, len(columns))) for column in z]
    products = np.array([[matrix @ other for other in (*z, *columns.T)] for matrix in sums])
    return _eliminate(products, _diagonal(products))


def _pooled(
    own: np.ndarray, columns: np.ndarray, bounds: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> np.ndarray | None:
    """Rows of [X y frequency] for all that `own` leaves; None if that is too little to compute by subtraction."""
    size, spare = columns.shape[1], weights * (counts - np.count_nonzero(_diagonal(own), axis=0))
    so_far = np.append(0.0, np.cumsum(spare))
    cuts = np.searchsorted(so_far, np.linspace(0, so_far[-1], int(min(_POOLS, len(columns) // (20 * size))) + 1))
    edges = np.array([0, *cuts[1:][np.diff(so_far[cuts]) >= 4 * size][:-1], len(spare)])

    def products(rows: np.ndarray, weights: np.ndarray | None, edges: np.ndarray) -> np.ndarray:
        weighted = rows if weights is None else rows * weights[:, None]
        return np.stack([weighted[a:b].T @ rows[a:b] for a, b in pairwise(edges)], axis=-1)

    q, equal = len(own), (weights == 1).all()
    totals = products(columns, None if equal else weights.repeat(np.diff(bounds)), bounds[edges])
    explained = products(own[:, q:].transpose(2, 0, 1).reshape(-1, size), weights.repeat(q), q * edges)
    factor = _eliminate(totals - explained, _diagonal(totals))
    # A pool's last row stands for all its observations that have no predictors left.
    frequency = (_diagonal(factor) > 0).astype(float)
    frequency[-1] = np.diff(so_far[edges]) - frequency[:-1].sum(0)
    if frequency[-1].min() < 1 or (factor[-1, -1] ** 2 <= _MIN_RESIDUAL * totals[-1, -1]).any():
        return None
    factor[-1, -1] /= np.sqrt(frequency[-1])
    return np.dstack([factor.transpose(2, 0, 1), frequency.T]).reshape(-1, size + 1)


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


def _eliminate(products: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The leading rows of Cholesky's upper factor from those of the cross products, with groups on the last axis.

    A row is zero where its pivot is mere rounding beside `sizes`.
    """
    factor = products.copy()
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
    return model, group(rows, np.arange(len(table)) // (len(table) // len(weights)), weights=weights)
