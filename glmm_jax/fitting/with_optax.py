"""Ascent by an optimiser of the user's choice."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy import optax

from glmm_jax.engine.marginal import log_marginal
from glmm_jax.fitting.metrics import Metric
from glmm_jax.fitting.objective import Objective, Point
from glmm_jax.fitting.parameters import Parameters


class OptaxAscent:
    """Stands in for `ascend`. The optimiser minimises minus the objective per subject, over unconstrained leaves."""

    def __init__(self, optimizer: Any, parameters: Parameters, log_prior: Callable[[Any], Any] | None) -> None:
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be an optax optimiser such as optax.adam(0.05), not {optimizer!r}.")
        self._optimizer, self._parameters = optax.with_extra_args_support(optimizer), parameters
        self._apply, self._log_prior = optax.apply_updates, log_prior

    def __call__(
        self, objective: Objective, point: Point, metric: Metric, tolerance: float, max_steps: int
    ) -> tuple[Point, int]:
        parameters, rule, scale = self._parameters, point.rule, -1 / float(objective.weights.sum())

        @jax.jit
        def update(theta: jax.Array, value: jax.Array, gradient: jax.Array, state: Any, data: Any) -> Any:
            def loss(tree: Any) -> jax.Array:  # traced only by optimisers with a line search
                theta = parameters.from_tree(tree)
                prior = self._log_prior(parameters.to_params(theta)) if self._log_prior else 0
                return scale * (log_marginal(objective.model, theta, data, rule) + prior).astype(theta.dtype)

            tree = parameters.to_tree(theta)
            (slopes,) = jax.linear_transpose(parameters.from_tree, tree)(scale * gradient)
            updates, state = self._optimizer.update(
                slopes, state, tree, value=scale * value, grad=slopes, value_fn=loss
            )
            return parameters.from_tree(self._apply(tree, updates)), state

        dtype, best = objective.data.dtype, point
        state = self._optimizer.init(parameters.to_tree(point.theta.astype(dtype)))
        for taken in range(max_steps):
            if metric.decrement(point) < max(tolerance, 1e-7):
                return point, taken
            numbers = (np.asarray(x, dtype) for x in (point.theta, point.value, point.gradient))
            theta, state = update(*numbers, state, objective.data)
            step = np.asarray(theta, np.float64) - point.theta
            for length in 0.25 ** np.arange(10):
                if np.isfinite((new := objective(point.theta + length * step, point)).value):
                    break
            else:
                return best, taken
            metric.update(point, new)
            point, best = new, max(best, new, key=lambda candidate: candidate.value)
        return best, max_steps
