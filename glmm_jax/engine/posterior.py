"""The distribution of each subject's effects given its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from glmm_jax.engine import joint_posterior
from glmm_jax.engine.binding import Problem
from glmm_jax.engine.curvature import Vector
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.derivatives import lanewise, select
from glmm_jax.engine.integrand import Integrand
from glmm_jax.engine.kernel import Peak, blank_unless, integrate_peak, rule_frame
from glmm_jax.engine.loops import sealed
from glmm_jax.engine.marginal import prepare, report
from glmm_jax.engine.model import Model
from glmm_jax.engine.points import Draws, Points
from glmm_jax.engine.program import Traced
from glmm_jax.engine.proposals import Gaussian
from glmm_jax.engine.reduction import Frame, fold
from glmm_jax.engine.rules import Importance, Laplace, Quadrature, Rule
from glmm_jax.engine.status import Status, has_value
from glmm_jax.engine.sweep import sweep
from glmm_jax.engine.tiling import Tile
from glmm_jax.engine.tracing import trace

_CHAIN_LENGTH = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """Results have subjects first, in the order of `data.labels`, on the user's scale, and NaN where one failed.

    Under `Laplace` the distribution is the normal approximation in unconstrained coordinates.

    With several grouping factors, `mean`, `covariance` and the results of `expect` and `sample` are dicts by factor,
    with levels in place of subjects.

    Attributes:
        mean: laid out like the model's effects.
        covariance: `(subjects, q, q)`, over the entries of the effects in pytree order.
        status: a `Status` code for each subject.
    """

    mean: Any
    covariance: Any
    status: jax.Array
    _problem: Problem = field(repr=False)
    _data: GroupedData = field(repr=False)
    _modes: Any = field(repr=False)  # NaN for a failed subject
    _points: Any = field(repr=False)
    _method: Rule = field(repr=False)
    _normal: Any = field(default=None, repr=False)  # with several factors, the levels' blocks of H⁻¹

    @property
    def ok(self) -> jax.Array:
        return self.status == Status.OK

    def expect(self, f: Any) -> Any:
        """E[f(b) | y] for each subject, by the same rule. `f` may return any pytree of arrays.

        With several grouping factors, `f` is a dict with a function of one level's effects for any of the factors.
        """
        problem, normal = self._problem, isinstance(self._method, Laplace)
        if problem.order is None:
            traced = _of_coordinates(f, problem.to_effects, problem.default_start)
            return _expect(problem, self._data, self._modes, self._points, traced, normal)
        if not (isinstance(f, dict) and f and set(f) <= set(problem.order.names)):
            raise TypeError(f"f must be a dict of functions, with keys among {sorted(problem.order.names)}.")
        functions = {name: lambda b, _, g=g: g(b) for name, g in f.items()}
        return _by_level(problem, self._data, self._modes, self._normal, self._points, functions)[0]

    def sample(self, key: jax.Array, n: int) -> Any:
        """`n` independent draws of every subject's effects, shaped `(n, subjects, ...)`.

        Under `Laplace` they are normal. Otherwise each is the end of its own Metropolis chain of 64 independence
        steps, with the rule's proposal, or Student's t under quadrature.
        """
        if not isinstance(n, int | np.integer) or not 0 < n <= 2**24:
            raise ValueError(f"n must be a whole number from 1 to {2**24:,}, not {n!r}.")
        normal = isinstance(self._method, Laplace)
        proposal = Gaussian() if normal else getattr(self._method, "proposal", Importance.proposal)
        draws = Importance(key=key, proposal=proposal, points="independent")
        if self._problem.order is not None:
            if not normal:
                raise ValueError("With several grouping factors, draws need the posterior under gj.Laplace().")
            by_factor = {name: draws.prepare(x.shape[1], self._data.dtype) for name, x in self._modes.items()}
            drawn = joint_posterior.normal_draws(self._problem, self._data, self._modes, by_factor, int(n))
            return jax.vmap(self._problem.effects, in_axes=1)(drawn)
        points = draws.prepare(self._modes.shape[1], self._data.dtype)
        return _sample(self._problem, self._data, self._modes, points, key, int(n), normal)


def posterior(
    model: Model, params: Any, data: GroupedData, method: Rule = Laplace(), *, start: Any = None
) -> Posterior:
    """The mean, covariance, expectations and draws of each subject's effects. Arguments are those of `integrate`."""
    problem, unlabelled, start, points = prepare(model, params, data, method, start)
    if problem.order is not None:
        found = _joint(problem, unlabelled, start, points, method, model.support is None)
        report(found.status, data)
        return found
    size, normal = model.coordinates.size, points is None
    points = points or _normal_rule(size).prepare(size, data.dtype)
    exact = normal and model.support is None
    mean, covariance, status, modes = _moments(problem, unlabelled, start, points, normal, exact)
    report(status, data)
    return Posterior(mean, covariance, status, problem, unlabelled, lax.stop_gradient(modes), points, method)


def _of_coordinates(f: Callable[..., Any], to_effects: Traced, *examples: jax.Array) -> Traced:
    def traced(*u: jax.Array) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, u[0].dtype), f(*map(to_effects, u)))

    return trace(traced, *examples)


def _by_level(problem: Problem, data: GroupedData, modes: Any, blocks: Any, points: Any, functions: Any) -> Any:
    """Expectations of f(b, mode) with several factors, and the statuses if the rule has points of its own."""
    starts = problem.default_start
    traced = {k: _of_coordinates(f, problem.to_effects[k], starts[k], starts[k]) for k, f in functions.items()}
    if points is not None:
        return joint_posterior.under_rule(problem, data, modes, points, traced)
    rules = {name: _normal_rule(x.shape[1]).prepare(x.shape[1], data.dtype) for name, x in modes.items()}
    return {k: joint_posterior.under_normal(f, modes[k], blocks[k], rules[k]) for k, f in traced.items()}, None


def _joint(problem: Problem, data: GroupedData, start: Any, points: Any, method: Rule, linear: bool) -> Posterior:
    def with_square(b: Any, mode: Any) -> Any:
        offset = ravel_pytree(b)[0] - ravel_pytree(mode)[0]  # so that the variance does not cancel
        return b, offset, jnp.outer(offset, offset)

    modes, blocks, status = joint_posterior.normal_approximation(problem, data, start)
    mean, covariance = problem.effects(modes), blocks
    if points is not None or not linear:
        moments, codes = _by_level(problem, data, modes, blocks, points, dict.fromkeys(modes, with_square))
        mean, status = {name: b for name, (b, _, _) in moments.items()}, status if codes is None else codes
        covariance = {name: square - x[:, :, None] * x[:, None] for name, (_, x, square) in moments.items()}
    return Posterior(mean, covariance, status, problem, data, modes, points, method, blocks)


def _normal_rule(size: int) -> Quadrature | Importance:
    """A rule of a few thousand points at most, for expectations under a normal distribution."""
    nodes = min(int(8192 ** (1 / size)), 31)
    return Quadrature(nodes) if nodes >= 3 else Importance(8192, proposal=Gaussian())


def _average(integrand: Integrand, tile: Tile, peak: Peak, points: Points, f: Any, normal: bool) -> Any:
    """Σ w f(u) / Σ w over the rule's points, where `f` takes `(slots, q)`; and the status."""
    result = integrate_peak(integrand, tile, peak, None if normal else points)
    frame, log_volume = rule_frame(integrand, peak, points)
    log_total = lax.stop_gradient(jnp.where(has_value(result.status), result.log_likelihood - log_volume, jnp.inf))

    def term(k: jax.Array) -> Any:
        z, log_weight = points.point(k, tile)

        def weigh(u: Vector) -> jax.Array:
            h = peak.height - (z**2).sum(0) / 2 if normal else sum(integrand.heights(tile, frame.values, u))
            return jnp.exp(h + log_weight - log_total)

        # A point without weight is moved to the mode, where every derivative is finite.
        u = integrand.place(frame, z)
        trial = lax.stop_gradient(weigh(u))
        usable = (k < points.count) & (trial > 0) & jnp.isfinite(trial)
        u = select(usable, u, peak.frame.centre)
        weight = jnp.where(usable, weigh(u), 0)
        return weight, jax.tree.map(lambda x: lanewise(weight, x) * x, f(integrand.algebra.to_array(u).T))

    @jax.checkpoint
    @sealed
    def chunk(k: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(term)(k))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))
    total, sums = fold(integrand, tile, points, lambda sums, k: jax.tree.map(jnp.add, sums, chunk(k)), zeros)
    return jax.tree.map(lambda x: x / lanewise(jnp.where(total > 0, total, 1), x), sums), result.status


@partial(jax.jit, static_argnames=("normal", "exact"))
def _moments(problem: Problem, data: GroupedData, start: Any, points: Points, normal: bool, exact: bool) -> Any:
    def flat_effects(u: jax.Array) -> jax.Array:
        return jnp.concatenate([x.reshape(len(u), -1) for x in jax.tree.leaves(jax.vmap(problem.to_effects)(u))], 1)

    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> Any:
        algebra, root = integrand.algebra, peak.frame.root
        mode = algebra.to_array(peak.frame.centre).T
        centre = flat_effects(mode)

        def offsets(u: jax.Array) -> tuple[jax.Array, jax.Array]:
            offset = flat_effects(u) - centre  # about the mode, so that the variance does not cancel
            return offset, offset[:, :, None] * offset[:, None, :]

        def column(unit: jax.Array) -> jax.Array:
            return algebra.to_array(algebra.colour(root, algebra.from_array(unit[:, None])))

        if exact:
            columns = jax.vmap(column)(jnp.eye(algebra.size, dtype=mode.dtype))
            shift, second, status = 0 * centre, jnp.einsum("kit,kjt->tij", columns, columns), peak.status
        else:
            (shift, second), status = _average(integrand, tile, peak, points, offsets, normal)
        moments = centre + shift, second - shift[:, :, None] * shift[:, None, :]
        return blank_unless(has_value(status), (*moments, mode)), status

    (mean, covariance, modes), status = sweep(problem, data, start, finish)
    leaves, structure = jax.tree.flatten(jax.eval_shape(problem.to_effects, problem.default_start))
    parts = jnp.split(mean, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    mean = jax.tree.unflatten(
        structure, [part.reshape(-1, *leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    )
    return mean, covariance, status, modes


@partial(jax.jit, static_argnames="normal")
def _expect(problem: Problem, data: GroupedData, modes: jax.Array, points: Points, f: Traced, normal: bool) -> Any:
    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> Any:
        average, status = _average(integrand, tile, peak, points, jax.vmap(f), normal)
        return blank_unless(has_value(status), average)

    return sweep(problem, data, modes, finish)


@partial(jax.jit, static_argnames=("n", "normal"))
def _sample(
    problem: Problem, data: GroupedData, modes: jax.Array, points: Draws, key: jax.Array, n: int, normal: bool
) -> Any:
    length = 1 if normal else _CHAIN_LENGTH

    def finish(integrand: Integrand, tile: Tile, peak: Peak) -> jax.Array:
        frame: Frame = rule_frame(integrand, peak, points)[0]
        keys = jax.vmap(partial(jax.random.fold_in, key))(tile.seeds)

        def chain(number: jax.Array) -> jax.Array:
            def step(state: tuple[Vector, jax.Array], k: jax.Array) -> Any:
                z, log_weight = points.point(k, tile)
                u = integrand.place(frame, z)
                log_weight = 0 * log_weight if normal else log_weight + sum(integrand.heights(tile, frame.values, u))
                slack = jax.vmap(lambda key: jax.random.exponential(jax.random.fold_in(key, k), (), z.dtype))(keys)
                return select(jnp.isfinite(log_weight) & (log_weight > state[1] - slack), (u, log_weight), state), None

            start = peak.frame.centre, jnp.full_like(peak.height, -jnp.inf)
            (u, _), _ = lax.scan(step, start, number * length + jnp.arange(length, dtype=jnp.int32))
            return integrand.algebra.to_array(u)

        return lax.map(chain, jnp.arange(n, dtype=jnp.int32), batch_size=8).transpose(2, 0, 1)

    draws = blank_unless(jnp.isfinite(modes).all(1), sweep(problem, data, modes, finish))
    return jax.vmap(jax.vmap(problem.to_effects), in_axes=1)(draws)
