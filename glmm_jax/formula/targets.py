"""From linear predictors to the quantity that is asked for, with its gradient in θ and its confidence limits."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glmm_jax.engine.arguments import check_choice
from glmm_jax.formula.averaging import expectation, has_no_mean, rule_for
from glmm_jax.formula.linear import Effects, Linear
from glmm_jax.formula.rows import Rows
from glmm_jax.formula.rowwise import rowwise
from glmm_jax.formula.simulation import level_values
from glmm_jax.inference.intervals import limits_within
lazy from glmm_jax.formula.result import FormulaFit

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Predictors:
    """Normal linear predictors, by role. Every field can be averaged over rows. Slopes in θ may be left out."""

    means: Arrays
    variances: Arrays  # of the effects that are averaged over
    sides: Arrays
    columns: Arrays
    mean_slopes: Arrays
    variance_slopes: Arrays


def predictors(linear: Linear, rows: Rows, held: Effects, averaged: Collection[str], with_slopes: bool) -> Predictors:
    variances: Arrays = {}
    slopes: Arrays = {}
    for part in linear.parts:
        if part.group in averaged:
            loadings = linear.loadings(rows, part)
            variances[part.role] = variances.get(part.role, 0) + np.einsum("ij,ij->i", loadings, loadings)
            if with_slopes:
                slope = slopes.setdefault(part.role, np.zeros((len(rows), len(linear.theta))))
                slope[:, part.coordinates] += 2 * linear.along(rows, part, loadings)
    columns = {"trials": rows.columns["trials"]} if "trials" in rows.columns else {}
    jacobians = linear.jacobians(rows, held) if with_slopes else {}
    return Predictors(linear.predictors(rows, held), variances, rows.sides, columns, jacobians, slopes)


@dataclass(frozen=True)
class Values:
    """Arrays shaped `(rows, columns)`. There is one column, or one for each level of an ordinal response."""

    estimate: np.ndarray
    at_limit: np.ndarray  # for each row, whether a predictor is infinite
    gradient: Any = None  # with θ on a last axis
    slopes: Any = None  # in each role's predictor
    follows: str | None = None  # the role whose predictor alone decides the value, if one does


class Target:
    """A `scale` of prediction, for one fit."""

    def __init__(self, fit: FormulaFit, scale: str, size: int | None = None) -> None:
        self.linear, self.family, self.scale, self._size = fit.linear, fit.family, scale, size
        ordinal = fit.family.absorbs_intercept
        check_choice("scale", scale, ("response", "link", *fit.linear.roles[1:], *["probability"] * ordinal))
        self._values = level_values(fit) if ordinal else np.zeros(0)
        # Only where zeros are cut off does the share of successes depend on the number of trials.
        truncated = fit.family.name.startswith(("truncated", "hurdle")) or "_truncated" in fit.family.name
        self.needs_trials = scale == "response" and fit.family.takes_trials and truncated

    def __call__(self, at: Predictors) -> Values:
        roles = {"response": list(at.means), "link": ["mean"], "probability": ["mean"]}.get(self.scale, [self.scale])
        values = self._link(at) if self.scale == "link" else self._expected(at, roles)
        used = [role for role in roles if role in at.sides and (role != "dispersion" or len(roles) == 1)]
        sides = np.reshape([at.sides[role] for role in used], (len(used), len(values.estimate)))
        # One infinite predictor can settle a mean that another leaves open, as when every response is a zero.
        at_limit = np.isinf(sides).any(0)
        settled = at_limit & (np.abs(values.estimate[:, 0]) < 1e-12)
        estimate = np.where((np.isnan(sides).any(0) & ~settled)[:, None], np.nan, values.estimate)
        if at_limit.any():
            sizes = np.where(at_limit[:, None], np.abs(estimate), 1)
            estimate = np.select([sizes < 1e-12, sizes > 1e30], [0, np.copysign(np.inf, estimate)], estimate)
        return replace(values, estimate=estimate, at_limit=at_limit)

    def _link(self, at: Predictors) -> Values:
        eta, slopes = at.means["mean"] + at.sides.get("mean", 0), at.mean_slopes.get("mean")
        if self.family.absorbs_intercept:  # the working intercept belongs to the thresholds
            submodel, place = self.linear.submodels["mean"], self.linear.places["mean"]
            eta = eta - submodel.coefficients(self.linear.theta[place])[0]
            if slopes is not None:
                slopes = slopes.copy()
                slopes[:, place] -= submodel.unit * submodel.basis.transform[0]
        gradient = None if slopes is None else slopes[:, None]
        return Values(eta[:, None], np.isinf(eta), gradient, {"mean": np.ones((len(eta), 1))})

    def _expected(self, at: Predictors, roles: list[str]) -> Values:
        linear, links = self.linear, {"mean": self.family.link.name, "zero_inflation": "logit", "dispersion": "log"}
        means = {role: linear.at_limits(role, at.means[role], at.sides[role]) for role in roles if role in at.sides}
        means = {role: means.get(role, at.means[role]) for role in roles}
        sds = {role: np.sqrt(at.variances[role]) for role in roles if role in at.variances}
        rules = {role: rule_for(links[role], sd) for role, sd in sds.items()}
        rows = means, sds, at.columns if self.needs_trials else {}
        kernel = expectation(self.scale, bool(at.mean_slopes))
        estimate, slopes = rowwise(kernel, self.family, rows, linear.shape, rules, self._values, size=self._size)
        if "mean" in sds and (infinite := has_no_mean(links["mean"], means["mean"], sds["mean"])).any():
            raise ValueError(
                f"Under the {links['mean']} link the marginal mean does not exist for {infinite.sum():,} of these "
                'rows, because the effects can take the predictor to zero. Use effects="zero", or the log link.'
            )
        at_limit = np.zeros(len(estimate), bool)
        if slopes is None:
            return Values(estimate, at_limit)
        in_means, in_sds, in_shape = slopes
        gradient: Any = sum(in_means[role][..., None] * at.mean_slopes[role][:, None] for role in roles)
        for role, sd in sds.items():
            in_variance = in_sds[role] / np.where(sd > 0, 2 * sd, np.inf)[:, None]
            gradient += in_variance[..., None] * at.variance_slopes[role][:, None]
        gradient[..., linear.places["shape"]] += in_shape
        others = [*(in_means[role] for role in roles[1:]), *sds.values(), in_shape]
        return Values(estimate, at_limit, gradient, in_means, None if any(x.any() for x in others) else roles[0])

    def limits(self, estimate: np.ndarray, half_width: np.ndarray) -> Any:
        """Wald limits, made on a scale that keeps them in the quantity's range."""
        support, ends = self.family.support, (0.0, 1.0)
        if self.scale == "link" or (self.scale == "response" and not self.family.takes_trials):
            ends = (-np.inf, np.inf) if self.scale == "link" else (support.lower, support.upper)
        if self.scale == "response" and self.family.absorbs_intercept:
            ends = self._values.min(), self._values.max()
        return limits_within(estimate, half_width, *((0.0, np.inf) if self.scale == "dispersion" else ends))

    def limits_through(self, role: str, at: Predictors, half_width: np.ndarray) -> Any:
        """The quantity at the limits of the one predictor that it follows."""
        lower, upper = self.family.domain if role == "mean" else (-np.inf, np.inf)
        eta, ends = at.means[role], []
        if role == "mean" and self.family.link.name.startswith("inverse") and np.isinf(lower):
            lower, upper = np.where(eta > 0, 0, -np.inf), np.where(eta > 0, np.inf, -1e-300)  # type: ignore[assignment]
        for side in (-1, 1):
            moved = np.clip(eta + side * half_width, lower, upper)
            ends.append(self(replace(at, means=at.means | {role: moved}, mean_slopes={})).estimate)
        return np.minimum(*ends), np.maximum(*ends)
