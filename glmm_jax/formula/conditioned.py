"""What observed rows say about the effects: their modes, how these follow θ, and the normal spread around them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy

from glmm_jax.families import Family
from glmm_jax.formula.linear import Effects, Linear
from glmm_jax.formula.rows import Rows
from glmm_jax.formula.rowwise import log_density, rowwise
from glmm_jax.formula.sparse_inverse import Inverse


def _derivatives(family: Family, rows: tuple[dict[str, Any], dict[str, Any]], shape: Any) -> Any:
    """Each row's score in its predictors, and the score's derivatives in them and in the shape."""

    def one(etas: dict[str, Any], columns: dict[str, Any]) -> Any:
        score = jax.jacfwd(lambda etas, shape: log_density(family, etas | columns, shape))
        return score(etas, shape), jax.jacfwd(score, (0, 1))(etas, shape)

    return jax.vmap(one)(*rows)


class Conditioned:
    """The effects u of the groups `levels`, given the responses of `observed`. All of them form one long vector."""

    def __init__(self, linear: Linear, modes: Effects, levels: dict[str, pd.Index], observed: Sequence[Rows]) -> None:
        self.linear, self.modes, self.levels, self._observed = linear, modes, levels, observed
        self._roles = list(dict.fromkeys(part.role for part in linear.parts))
        self._order = sorted(modes, key=lambda name: -len(modes[name]))  # a nested factor comes before its parent
        ends = np.cumsum([0, *(modes[name].size for name in self._order)])
        self._starts, self._size = dict(zip(self._order, ends.tolist(), strict=False)), int(ends[-1])

    def effects_of(self, rows: Rows) -> Effects:
        """The modes of the factors whose labels `rows` has. That of a group with no data is zero."""
        unseen = {name: len(levels) - len(self.modes[name]) for name, levels in rows.levels.items()}
        return {
            name: np.pad(self.modes[name], [(0, n), (0, 0)]) if n else self.modes[name] for name, n in unseen.items()
        }

    def normal_draw(self, rng: np.random.Generator) -> Effects:
        draw = self._inverse.colour(rng.normal(size=self._size)) if self.modes else np.zeros(0)
        return {name: u + self._of(name, draw) for name, u in self.modes.items()}

    def given_others(self, group: str) -> Inverse:
        """The covariance of one factor's effects when those of the others are known."""
        own = slice(self._starts[group], self._starts[group] + self.modes[group].size)
        return Inverse(self._curvature[own, own], [self.modes[group].shape])

    def modes_table(self, group: str, codes: Any = slice(None)) -> pd.DataFrame:
        names, factor = self.linear.user_effects(group)
        return pd.DataFrame(self.modes[group][codes] @ factor.T, self.levels[group][codes], names)

    def deviations_table(self, group: str, codes: Any = slice(None)) -> pd.DataFrame:
        names, factor = self.linear.user_effects(group)
        places = self._of(group, np.arange(self._size))[codes]
        variances = [self._inverse.variances(self._sparse(np.tile(row, (len(places), 1)), places)) for row in factor]
        return pd.DataFrame(np.sqrt(variances).T, self.levels[group][codes], names)

    def uncertainty(self, rows: Rows, slopes: dict[str, np.ndarray]) -> tuple[Any, np.ndarray]:
        """For Σ slope · predictor in each row: what the modes add to its gradient in θ, and its variance at fixed θ."""
        variance = np.zeros(len(rows))
        if not rows.codes:
            return 0.0, variance
        for part in self.linear.parts:
            if part.group in rows.codes and part.role in slopes:
                unseen = rows.codes[part.group] >= len(self.modes[part.group])
                if unseen.any():
                    variance += unseen * slopes[part.role] ** 2 * (self.linear.loadings(rows, part) ** 2).sum(1)
        loadings = self._loadings(rows, slopes)
        return loadings @ self._mode_slopes, variance + self._inverse.variances(loadings)

    def _of(self, group: str, vector: np.ndarray) -> np.ndarray:
        """A view of one factor's part, `(levels, q, ...)`."""
        first, modes = self._starts[group], self.modes[group]
        return vector[first : first + modes.size].reshape(*modes.shape, *vector.shape[1:])

    def _sparse(self, values: np.ndarray, places: np.ndarray) -> scipy.sparse.csr_array:
        starts = np.arange(len(values) + 1) * values.shape[1]
        return scipy.sparse.csr_array((values.ravel(), places.ravel(), starts), (len(values), self._size))

    def _loadings(self, rows: Rows, slopes: dict[str, Any]) -> scipy.sparse.csr_array:
        """The derivative of Σ slope · predictor in the long vector."""
        values, places = [np.zeros((len(rows), 0))], [np.zeros((len(rows), 0), int)]
        for part in self.linear.parts:
            if part.group in rows.codes and part.role in slopes:
                codes, (levels, q) = rows.codes[part.group], self.modes[part.group].shape
                values.append(self.linear.loadings(rows, part) * (slopes[part.role] * (codes < levels))[:, None])
                first = self._starts[part.group] + q * np.minimum(codes, levels - 1)
                places.append(first[:, None] + np.arange(part.span.start, part.span.stop))
        return self._sparse(np.hstack(values), np.hstack(places))

    def _scores(self) -> Iterator[tuple[Any, ...]]:
        """Some observed rows at a time, with `_derivatives` at the modes."""
        linear = self.linear
        for rows in (*whole.chunks(len(linear.theta), 2**18) for whole in self._observed):
            etas = linear.predictors(rows, self.modes)
            yield rows, *rowwise(_derivatives, linear.family, (etas, rows.columns), linear.shape)

    @cached_property
    def _curvature(self) -> scipy.sparse.csr_array:
        """H = I - Aᵀ (∂g/∂η) A, where the predictors η have the loadings A and the rows have the scores g."""
        curvature = scipy.sparse.eye_array(self._size, format="csr")
        for rows, _, second in self._scores():
            for role in self._roles:
                curvature -= self._loadings(rows, {role: 1.0}).T @ self._loadings(rows, second[role][0])
        return curvature.tocsr()

    @cached_property
    def _inverse(self) -> Inverse:
        return Inverse(self._curvature, [self.modes[name].shape for name in self._order])

    @cached_property
    def _mode_slopes(self) -> np.ndarray:
        """du/dθ = H⁻¹ ∂s/∂θ, because s = Aᵀ g - u stays zero at the modes."""
        linear, change = self.linear, np.zeros((self._size, len(self.linear.theta)))
        for rows, score, second in self._scores():
            jacobians = linear.jacobians(rows, self.modes)
            for role in self._roles:
                in_etas, in_shape = second[role]
                moved: Any = sum(in_etas[other][:, None] * jacobian for other, jacobian in jacobians.items())
                moved[:, linear.places["shape"]] += in_shape
                change += self._loadings(rows, {role: 1.0}).T @ moved
            for part in linear.parts:
                codes, levels = rows.codes[part.group], len(self.modes[part.group])
                sums = np.array([np.bincount(codes, z * score[part.role], levels) for z in rows.random[part.number].T])
                own = self._of(part.group, change)[:, part.span]
                own[..., part.coordinates] += np.tensordot(sums, part.slopes, (0, 0))
        return self._inverse.solve(change)
