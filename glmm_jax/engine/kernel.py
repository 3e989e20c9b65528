"""One tile, from data to log likelihoods: find the modes, take the curvature, reduce over the rule's points."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.derivatives import already, select
from glmm_jax.engine.implicit import moving_mode
from glmm_jax.engine.integrand import Integrand, Parts
from glmm_jax.engine.joint import JointIntegrand
from glmm_jax.engine.mode_search import Effort, find_mode
from glmm_jax.engine.nested_rules import reduce_nested
from glmm_jax.engine.points import Draws, Points
from glmm_jax.engine.reduction import SAVED, Frame, reduce_points
from glmm_jax.engine.sampling_diagnostics import Diagnostics, diagnose
from glmm_jax.engine.status import Status, has_value
from glmm_jax.engine.tiling import Tile


class Peak(NamedTuple):
    """Each subject's h around its mode, differentiable in the parameters."""

    frame: Frame
    height: jax.Array
    log_det: jax.Array
    status: jax.Array


class TileResult(NamedTuple):
    """Slots come first in every field. Modes are flat and unconstrained; with several factors, a dict by node."""

    log_likelihood: Any
    mode: Any
    status: Any
    log_height: Any
    log_det: Any
    diagnostics: Diagnostics | None


def find_peak(
    integrand: Integrand,
    shared: Parts,
    fixed: Parts,
    tile: Tile,
    start: Any,
    default_start: Any,
    effort: Effort = Effort(),
) -> Peak:
    """`start` holds modes. Where it is NaN, or h is not finite there, the search begins at `default_start`."""
    algebra = integrand.algebra_on(tile)
    start, default_start = lax.stop_gradient((start, default_start))
    fallback = jax.tree.map(lambda x, default: jnp.broadcast_to(default, x.shape), start, default_start)
    start = jax.tree.map(lambda x, default: jnp.where(jnp.isfinite(x), x, default), start, fallback)
    start, fallback = (algebra.from_modes(jax.tree.map(_off_zero, modes)) for modes in (start, fallback))
    held = integrand.hoist(lax.stop_gradient(shared), lax.stop_gradient(fixed), tile)
    expand = partial(integrand.expand, tile, held)
    search = find_mode(expand, algebra, tile, start, fallback, effort)
    search = jax.tree.map(lambda x: checkpoint_name(x, SAVED), search)

    found = search.status == Status.OK
    values = integrand.hoist(shared, fixed, tile, keep=found)
    values = jax.tree.map(already, held, values)
    tile = integrand.at_mode(tile, values, search.mode)
    algebra = integrand.algebra_on(tile)
    mode = moving_mode(integrand, tile, values, search.mode)
    height, _, curvature = integrand.expand(tile, values, mode)
    factor = algebra.factor(curvature)
    # At a true mode the last, tiny step leaves the curvature as it was.
    regular = factor.definite & (jnp.abs(factor.volume / search.volume - 1) * algebra.size < 0.05)
    status = jnp.where(found & ~(regular & jnp.isfinite(height)), int(Status.NOT_POSITIVE_DEFINITE), search.status)
    return Peak(Frame(values, mode, factor.root), height, factor.log_det, status)


def _off_zero(start: jax.Array) -> jax.Array:
    """Move zeros by a negligible amount, different for each effect.

    Smooth functions are often written with `abs` and `max`, as NumPyro's Bernoulli is, and then have wrong derivatives
    at exactly 0. A search that began there could stop at once.
    """
    nudge = (np.finfo(start.dtype).eps ** 2 * np.exp(np.sin(np.arange(start.shape[1])))).astype(start.dtype)
    return jnp.where(jnp.abs(start) < nudge, nudge, start)


def rule_frame(integrand: Integrand, peak: Peak, points: Points) -> tuple[Frame, jax.Array]:
    """Where a rule's points are placed, and the log volume of that map."""
    if not points.absolute:
        return peak.frame, -0.5 * peak.log_det
    zeros = jnp.zeros_like(peak.height)
    origin: Vector = jax.tree.map(jnp.zeros_like, peak.frame.centre)
    return Frame(peak.frame.values, origin, integrand.algebra.identity(zeros)), zeros


def integrate_peak(
    integrand: Integrand, tile: Tile, peak: Peak, points: Points | None, with_tail: bool = False
) -> TileResult:
    found, status, diagnostics = peak.status == Status.OK, peak.status, None
    algebra = integrand.algebra_on(tile)
    if points is None:
        value = peak.height + 0.5 * (algebra.size * peak.height.dtype.type(math.log(2 * math.pi)) - peak.log_det)
    else:
        frame, log_volume = rule_frame(integrand, peak, points)
        if isinstance(integrand, JointIntegrand):
            log_total, sums = reduce_nested(integrand, with_tail, tile, points, frame)
        else:
            prior = lax.stop_gradient(integrand.heights(tile, peak.frame.values, peak.frame.centre).density)
            log_total, sums = reduce_points(integrand, with_tail, tile, points, prior, frame)
        value, status = log_total + log_volume, jnp.where(found, sums.status, status)
        if isinstance(points, Draws):
            diagnostics = diagnose(lax.stop_gradient(sums), points)

    value, diagnostics = blank_unless(has_value(status), (value, diagnostics))
    mode = jax.tree.map(blank_unless, algebra.to_levels(found), algebra.to_modes(peak.frame.centre))
    height, log_det = blank_unless(found, (peak.height, peak.log_det))
    value = jnp.where(status == Status.INFINITE_DENSITY, jnp.inf, value)
    return TileResult(value, mode, status, height, log_det, diagnostics)


def blank_unless(condition: jax.Array, tree: Any) -> Any:
    """NaN for the other subjects: a failure must never look like a number."""
    return select(condition, tree, jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), tree))
