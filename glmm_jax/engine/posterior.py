"""The distribution of each subject's effects given its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from glmm_jax.engine import joint_posterior, subject_posterior
from glmm_jax.engine.arguments import check_count
from glmm_jax.engine.binding import Problem
from glmm_jax.engine.data import GroupedData
from glmm_jax.engine.failures import report
from glmm_jax.engine.marginal import prepare
from glmm_jax.engine.model import Model
from glmm_jax.engine.program import Traced
from glmm_jax.engine.proposals import Gaussian
from glmm_jax.engine.rules import Importance, Laplace, Quadrature, Rule
from glmm_jax.engine.status import Status
from glmm_jax.engine.tracing import trace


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
            return subject_posterior.expect(problem, self._data, self._modes, self._points, traced, normal)
        if not (isinstance(f, dict) and f and set(f) <= set(problem.order.names)):
            raise TypeError(f"f must be a dict of functions, with keys among {sorted(problem.order.names)}.")
        functions = {name: lambda b, _, g=g: g(b) for name, g in f.items()}
        return _by_level(problem, self._data, self._modes, self._normal, self._points, functions)[0]

    def sample(self, key: jax.Array, n: int) -> Any:
        """`n` independent draws of every subject's effects, shaped `(n, subjects, ...)`.

        Under `Laplace` they are normal. Otherwise each is the end of its own Metropolis chain of 64 independence
        steps, with the rule's proposal, or Student's t under quadrature.
        """
        check_count("n", n, 1, 2**24)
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
        return subject_posterior.sample(self._problem, self._data, self._modes, points, key, int(n), normal)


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
    mean, covariance, status, modes = subject_posterior.moments(problem, unlabelled, start, points, normal, exact)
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
