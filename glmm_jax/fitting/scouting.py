"""Short ascents from other starts, which tell whether a maximum is only a local one."""

from collections.abc import Callable

import numpy as np

from glmm_jax.engine.rules import Quadrature, Rule
from glmm_jax.fitting.ascent import ascend
from glmm_jax.fitting.folds import FoldWatch
from glmm_jax.fitting.information import first_metric
from glmm_jax.fitting.objective import Objective, Point

# From θ at a maximum, its covariance, and the points of the rule.
type OtherStarts = Callable[[np.ndarray, np.ndarray, int], list[np.ndarray]]

SCOUTING_TOLERANCE, _STEPS = 1e-4, 40
_NODES = 7


def scouting_rule(objective: Objective, rule: Rule, any_rule: bool) -> Rule:
    """Every rule is exact at a variance of zero, so one confirmed there says nothing of the likelihood further in."""
    coarse = isinstance(rule, Quadrature) and rule.nodes < _NODES
    return Quadrature(_NODES) if any_rule and objective.model.coordinates.size <= 2 and coarse else rule


def scout(
    objective: Objective, peak: Point, covariance: np.ndarray, other_starts: OtherStarts, any_rule: bool
) -> Point | None:
    """A point above `peak`, if one of the ascents reaches any."""
    rule = scouting_rule(objective, peak.rule, any_rule)
    if not (starts := other_starts(peak.theta, covariance, objective.count_points(rule))):
        return None

    def ascended(point: Point) -> Point:
        if not np.isfinite(point.value):
            return point
        watch = FoldWatch(objective, point)
        top, _ = ascend(objective, point, first_metric(point, objective), SCOUTING_TOLERANCE, _STEPS, watch)
        return point if watch.trapped else top

    level = (peak if rule == peak.rule else objective(peak.theta, peak, rule)).value
    found = (ascended(*objective.from_modes(start, rule, [None])) for start in starts)
    best = max(found, key=lambda point: point.value)
    return best if best.value > level + SCOUTING_TOLERANCE else None
