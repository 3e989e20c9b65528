"""Profile likelihoods: the highest likelihood at each value of one quantity.

The signed root ζ of twice the fall from the peak is nearly linear in that value, so secants soon find a limit.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from glmm_jax.fitting.auto import Auto, Ladder
from glmm_jax.fitting.metrics import DenseMetric
from glmm_jax.fitting.objective import Objective, Point
from glmm_jax.fitting.plateaus import Flatness
from glmm_jax.fitting.progress import track
from glmm_jax.fitting.restricted import slopes
from glmm_jax.inference.axes import Axis
from glmm_jax.inference.entries import Entries
from glmm_jax.inference.likelihood import climbing, highest, reopened
from glmm_jax.inference.notes import FitWarning
lazy from glmm_jax.inference.result import Fit

_MAX_STEPS = 60
_HIGHER = 0.01  # a rise in log likelihood that no tolerance of the fit explains


class Stop(NamedTuple):
    """A place on a profile. `fall` is infinite where the likelihood failed, and NaN outside the quantity's range."""

    t: float
    fall: float
    point: Point

    @property
    def zeta(self) -> float:
        return math.sqrt(2 * max(self.fall, 0))


class Walk:
    """One side of a profile."""

    def __init__(self, objective: Objective, peak: Point, entries: Entries, k: int, axis: Axis, side: int) -> None:
        self.axis, self.side, self._objective, self._entries = axis, side, objective, entries
        self._start = entries.estimate.parameters.start
        self._stops = [Stop(axis.position(peak.theta), 0.0, peak)]
        self._end = axis.ends[side > 0]
        self.regular, t = entries.errors[k] > 0, self.centre.t
        gradient = slopes(axis.position, peak.theta)
        # Without a standard error, stride as suits a logarithm, unless t is too large to be one.
        self._error, self._drift = 0.1 * (abs(t) if abs(t) > 50 else 1), np.zeros(len(peak.theta))
        if self.regular:
            pull = entries.theta_covariance @ gradient
            self._error, self._drift = math.sqrt(gradient @ pull), pull / (gradient @ pull)
        # The fit has seen the likelihood rise to its limit this way, and further out there may be only rounding.
        own = [entries.estimate.flat.get(j) for j in np.flatnonzero(gradient).tolist()]
        self._running_off = own == [Flatness.BOUNDARY] and side * t > 3 and math.isinf(self._end)

    @property
    def centre(self) -> Stop:
        return self._stops[0]

    @property
    def rise(self) -> float:
        return -min(stop.fall for stop in self._stops if math.isfinite(stop.fall))

    @property
    def furthest(self) -> Stop:
        return max((stop for stop in self._stops if math.isfinite(stop.fall)), key=lambda stop: self.side * stop.t)

    def visit(self, t: float, near: Stop | None = None) -> Stop:
        near = near or min(
            (stop for stop in self._stops if math.isfinite(stop.fall)),
            # Come from inside: on the way out the other parameters may have settled on an edge.
            key=lambda stop: abs(stop.t - t) * (4 if self.side * (stop.t - t) > 0 else 1),
        )
        drift = self._drift
        if near.t != self.centre.t:
            drift = (near.point.theta - self.centre.point.theta) / (near.t - self.centre.t)
        shift = drift * (t - near.t)
        shift[self._entries.stuck(near.point.theta)] = 0
        hold = partial(self.axis.hold, t)
        point = highest(self._objective, self._entries, near.point, near.point.theta + shift, hold)
        stop = Stop(t, math.nan, near.point) if point is None else Stop(t, self.centre.point.value - point.value, point)
        self._stops.append(stop)
        return stop

    def limit(self, zeta: float, method: Auto | None) -> Stop:
        """Where the profile reaches `zeta`. Under `Auto` the rule must hold there too: a wider SD may need more."""
        stop = self._reach(zeta, self._error * zeta)
        if method and math.isfinite(stop.t + stop.fall) and stop is not self.centre:
            metric = DenseMetric(stop.point, self._objective)
            metric.reset(stop.point, self._shifts_only(stop))
            finer = Ladder(method, self._objective).climb(stop.point, metric)
            if finer.rule != stop.point.rule:
                peak = self._objective(self.centre.point.theta, self.centre.point, finer.rule)
                self._stops = [self.centre._replace(point=peak)]
                return self._reach(zeta, abs(stop.t - self.centre.t))
        return stop

    def _shifts_only(self, stop: Stop) -> np.ndarray:
        """The information, stiffened in flat directions, along which any change of gradient is many SEs' worth."""
        stiffness = np.zeros(len(stop.point.theta))
        stiffness[self._entries.stuck(self.centre.point.theta)] = 1
        return self._entries.information + np.diag(stiffness)

    def _reach(self, zeta: float, stride: float) -> Stop:
        inside = before = latest = self.centre
        outside: Stop | None = None
        tolerance = 1e-2 if self._objective.data.dtype == np.float32 else 2e-4
        for _ in range(_MAX_STEPS):
            if outside is None and (inside.t == self._end or self._running_off or self._levelled_off(before, inside)):
                return inside._replace(t=self._end)
            t = _secant(before, latest, zeta)
            if outside is None:
                gone = abs(inside.t - self.centre.t)
                further = self.side * (t - inside.t)
                t = inside.t + self.side * (min(further, 2 * gone) if further > 0 else 2 * gone or stride)
                t = float(np.clip(t, *self.axis.ends))
            elif abs(outside.t - inside.t) < 1e-6 * abs(outside.t - self.centre.t):
                # A jump: unless the search out there had gone astray, the range or the likelihood ends here.
                if not (latest := self.visit(outside.t, inside)).zeta < zeta:
                    return inside._replace(t=math.nan) if outside.fall == math.inf else inside
                inside, outside, before = latest, None, self.centre
                continue
            elif not (t - inside.t) * (outside.t - t) > 0 or abs(latest.zeta - zeta) > 0.7 * abs(before.zeta - zeta):
                t = (inside.t + outside.t) / 2
            before, latest = latest, self.visit(t)
            if abs(latest.zeta - zeta) < tolerance:
                return latest
            inside, outside = (latest, outside) if latest.zeta < zeta else (inside, latest)
        return inside._replace(t=math.nan)

    def _levelled_off(self, before: Stop, last: Stop) -> bool:
        """Whether the profile has become a plateau, beyond the start and 0, on the way to an infinite end."""
        if math.isfinite(self._end) or len(self._stops) < 5:
            return False
        past_start = self.side * before.t > max(self.side * self.axis.position(self._start), 0)
        long_stride = abs(last.t - before.t) > 0.5 * abs(before.t - self.centre.t)
        return past_start and long_stride and abs(last.fall - before.fall) < 1e-3


def _secant(before: Stop, latest: Stop, zeta: float) -> float:
    rise = latest.zeta - before.zeta
    return latest.t + (zeta - latest.zeta) * (latest.t - before.t) / rise if 0 < abs(rise) < math.inf else math.nan


def _walks(
    fit: Fit, chosen: np.ndarray, zeta: float, progress: bool | None
) -> Iterator[tuple[int, list[tuple[Walk, Stop]] | tuple[float, float]]]:
    """For each entry, both sides with their limits; or limits that need no walk."""
    entries, troubles = fit.entries, []
    if not fit.converged:
        raise ValueError("The fit did not converge, so there is no peak from which to profile its likelihood.")
    with ExitStack() as stack:
        opened = cache(lambda host: stack.enter_context(reopened(*host.for_totals)))
        for k in track(chosen, len(chosen), "Profiling", progress):
            host = entries.profiled_in(fit, k)
            axis = host.entries.axis(k) if entries.free[k] else (entries.values[k], entries.values[k])
            if not isinstance(axis, Axis):
                yield k, axis
                continue
            walks = [Walk(*opened(host), host.entries, k, axis, side) for side in (-1, 1)]
            sides = [(walk, walk.limit(zeta, climbing(host.estimate, host.data))) for walk in walks]
            if (rise := max(walk.rise for walk in walks)) > _HIGHER:
                troubles.append(
                    f"The profile of {entries.names[k]} rises {rise:.3g} above the fit's log likelihood, so the fit is "
                    "at a local maximum and its intervals are unreliable. Try another start."
                )
            if any(math.isnan(stop.t) for _, stop in sides):
                troubles.append(
                    f"The likelihood could not be computed as far as a limit of {entries.names[k]}, which is NaN."
                )
            yield k, sides
    for trouble in troubles:
        warnings.warn(trouble, FitWarning, stacklevel=5)


def profile_limits(fit: Fit, chosen: np.ndarray, zeta: float, progress: bool | None) -> np.ndarray:
    limits = []
    for _, sides in _walks(fit, chosen, zeta, progress):
        if isinstance(sides, tuple):
            limits.append(list(sides))
        else:
            ends = [math.nan if math.isnan(stop.t) else walk.axis.value(stop.t) for walk, stop in sides]
            limits.append(ends if _increasing(sides[0][0]) else ends[::-1])
    return np.reshape(limits, (-1, 2))


def _increasing(walk: Walk) -> bool:
    low, high = np.clip([walk.centre.t - 1, walk.centre.t + 1], *walk.axis.ends)
    return walk.axis.value(low) <= walk.axis.value(high)


def _curve(walk: Walk, limit: Stop, points: int) -> list[Stop]:
    """Places out to `limit`, each of which halves the longest gap left; a gap is long mainly by its change in ζ."""
    last = limit if math.isfinite(limit.t) else walk.furthest
    if last.fall < 1e-3 and not walk.regular and math.isinf(limit.t):
        return []  # the estimate is at this end
    stops, width = [walk.centre, last], abs(last.t - walk.centre.t)
    if width < 1e-3 and last.fall < 1e-4:
        return []
    while len(stops) <= points:
        gaps = [abs(b.zeta - a.zeta) + 0.5 * abs(b.t - a.t) / width for a, b in itertools.pairwise(stops)]
        k = int(np.argmax(gaps))
        if not math.isfinite((middle := walk.visit((stops[k].t + stops[k + 1].t) / 2)).fall):
            break
        stops.insert(k + 1, middle)
    return stops[1:]


def profile_rows(
    fit: Fit, chosen: np.ndarray, zeta: float, points: int, progress: bool | None
) -> list[tuple[str, float, float, float]]:
    """Name, value, log likelihood and ζ, at each estimate and `points` places on each side of it."""
    rows, top = [], fit.log_likelihood + fit.log_prior
    for k, sides in _walks(fit, chosen, zeta, progress):
        curve = [(fit.entries.values[k], top, 0.0)]
        for walk, limit in [] if isinstance(sides, tuple) else sides:
            sign = walk.side if _increasing(walk) else -walk.side
            curve += [(walk.axis.value(s.t), top - s.fall, sign * s.zeta) for s in _curve(walk, limit, points)]
        rows += [(fit.entries.names[k], *row) for row in sorted(curve)]
    return rows
