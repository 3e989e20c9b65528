"""No diagnostic at one mode sees a distant second one, so search again from dispersed starts."""

import numpy as np

from glmm_jax.engine.rules import Laplace, Quadrature
from glmm_jax.engine.status import Status
from glmm_jax.fitting.objective import Objective, Point

_NEGLIGIBLE = np.log(1e-3)  # a mode's mass, relative to the one in use
_SEARCH_STEPS = 25
_SMALL_DATA = 20_000  # rows; below this, more starts cost next to nothing


def search_again(objective: Objective, point: Point) -> tuple[np.ndarray, np.ndarray | None]:
    """Which subjects have another mode that matters; and better modes to go on from, if any holds more mass."""
    # Quadrature with one node is Laplace, in a program that is already compiled.
    rule = Quadrature(1) if isinstance(point.rule, Quadrature) else Laplace()
    here = point if point.rule == rule else objective(point.theta, point, rule)
    counted = objective.weights > 0
    modes, spread, mass = (here.per_subject(name) for name in ("mode", "spread", "log_likelihood"))
    between = np.sqrt(np.mean(modes[counted] ** 2 + spread[counted] ** 2, axis=0) - modes[counted].mean(0) ** 2)
    reaches = [np.maximum(8 * spread, 2 * between)]
    if objective.data.n_rows < _SMALL_DATA:
        reaches += [4 * spread, 16 * spread, 64 * spread, 256 * spread, 5 * between] * min(modes.shape[1], 2)
    rng = np.random.default_rng(0)
    several, best, best_mass = np.zeros(len(modes), bool), modes.copy(), mass + 0.01
    for reach in reaches:
        offset = reach * rng.choice([-1, 1], modes.shape)
        for trial in objective.from_modes(point.theta, rule, [modes + offset, modes - offset], _SEARCH_STEPS):
            found, found_mass = trial.per_subject("mode"), trial.per_subject("log_likelihood")
            elsewhere = (
                counted & (trial.per_subject("status") == Status.OK) & (np.abs(found - modes) > 0.5 * spread).any(1)
            )
            several |= elsewhere & (found_mass > mass + _NEGLIGIBLE)
            better = elsewhere & (found_mass > best_mass)
            best[better], best_mass[better] = found[better], found_mass[better]
    return several, best if (best_mass > mass + 0.01).any() else None
