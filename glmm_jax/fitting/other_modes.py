"""No diagnostic at one mode sees a distant second one, so search again from dispersed starts."""

from typing import Any

import jax
import numpy as np

from glmm_jax.engine.mode_search import Effort
from glmm_jax.engine.rules import Laplace, Quadrature
from glmm_jax.engine.status import Status
from glmm_jax.fitting.objective import Objective, Point

_NEGLIGIBLE = np.log(1e-3)  # a mode's mass, relative to the one in use
_BRIEFLY = Effort(max_steps=25)
VANISHING = 3.0  # a `flatness` from which the normal approximation overstates a mode's mass
_SMALL_DATA = 20_000  # rows; below this, more starts cost next to nothing


def search_again(objective: Objective, point: Point) -> tuple[np.ndarray, Any]:
    """Which subjects have another mode that matters; and better modes to go on from, if any holds more mass."""
    # Quadrature with one node is Laplace, in a program that is already compiled.
    rule = Quadrature(1) if isinstance(point.rule, Quadrature) else Laplace()
    here = point if point.rule == rule else objective(point.theta, point, rule)
    counted, mass = objective.weights > 0, here.per_subject("log_likelihood")
    # The modes of all factors as one vector, with the subject of each entry.
    trees = here.per_subject("mode"), here.per_subject("spread"), objective.data.subject_of
    modes, spread = (_flatten(tree) for tree in trees[:2])
    subject = _flatten(jax.tree.map(lambda x, at: np.broadcast_to(at[:, None], x.shape), trees[0], trees[2]))
    between = _flatten(jax.tree.map(lambda x, sd, at: _between(x, sd, counted[at]), *trees))
    mass = np.where(flatness(objective, here) > VANISHING, -np.inf, mass)
    spread = np.minimum(spread, between)
    reaches = [np.maximum(8 * spread, 2 * between)]
    if objective.data.n_rows < _SMALL_DATA:
        size = objective.model.coordinates.size
        reaches += [4 * spread, 16 * spread, 64 * spread, 256 * spread, 5 * between] * min(size, 2)
    rng = np.random.default_rng(0)
    several, best, best_mass = np.zeros(len(mass), bool), modes.copy(), mass + 0.01
    for reach in reaches:
        offset = reach * rng.choice([-1, 1], modes.shape)
        starts = [_laid_out(start, trees[0]) for start in (modes + offset, modes - offset)]
        for trial in objective.from_modes(point.theta, rule, starts, _BRIEFLY):
            found, found_mass = _flatten(trial.per_subject("mode")), trial.per_subject("log_likelihood")
            moved = np.bincount(subject, np.abs(found - modes) > 0.5 * spread) > 0
            elsewhere = counted & (trial.per_subject("status") == Status.OK) & moved
            several |= elsewhere & (found_mass > mass + _NEGLIGIBLE)
            better = elsewhere & (found_mass > best_mass)
            if better.any():
                better &= flatness(objective, trial) <= VANISHING
            best[better[subject]], best_mass[better] = found[better[subject]], found_mass[better]
    return several, _laid_out(best, trees[0]) if (best_mass > mass + 0.01).any() else None


def flatness(objective: Objective, point: Point) -> np.ndarray:
    """Each subject's largest spread, over that of the effect in the population. Data seldom take it above one."""
    counted, found = objective.weights > 0, np.zeros(len(objective.weights))
    trees = point.per_subject("mode"), point.per_subject("spread"), objective.data.subject_of
    for modes, spread, subject in zip(*map(jax.tree.leaves, trees), strict=True):
        usable = counted[subject] & np.isfinite(modes + spread).all(1)
        if usable.any():
            np.maximum.at(found, subject[usable], (spread / _between(modes, spread, usable))[usable].max(1))
    return found


def _between(modes: np.ndarray, spread: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Each effect's standard deviation in the population."""
    variance = modes[counted].var(0) + np.median(spread[counted], axis=0) ** 2
    return np.broadcast_to(np.sqrt(variance), modes.shape)


def _flatten(tree: Any) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def _laid_out(flat: np.ndarray, like: Any) -> Any:
    parts = iter(np.split(flat, np.cumsum([leaf.size for leaf in jax.tree.leaves(like)])))
    return jax.tree.map(lambda leaf: next(parts).reshape(leaf.shape), like)
