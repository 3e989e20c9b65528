"""Keep an ascent off the poles of Laplace's approximation.

Where h is not concave, a subject's mode can merge with a saddle and vanish as θ moves. Its curvature H then goes to
zero, so -½ log|H| rises without bound and draws the ascent in, although the integral does nothing of the kind.
"""

import numpy as np

from glmm_jax.fitting.objective import Objective, Point
from glmm_jax.fitting.other_modes import VANISHING, flatness, search_again

_SOUND, _AT_POLE = 1.5, 10.0  # values of `flatness`
_MAX_SWITCHES = 3


class FoldWatch:
    """Follows one ascent. Once it is `trapped`, the ascent should end."""

    def __init__(self, objective: Objective, start: Point) -> None:
        self._objective, self._sound, self._switches, self.trapped = objective, start, 0, False
        # A model whose subjects have effects of very different sizes is flat from the start.
        self._usual = max(self._worst(start) / _SOUND, 1)
        self._next_search = VANISHING

    def redirect(self, point: Point) -> Point | None:
        """Where to go in place of `point`, if a mode is vanishing: to the mode beyond the saddle, or else back."""
        worst = self._worst(point) / self._usual
        if worst <= _SOUND:
            self._sound = point
        if worst <= self._next_search:
            return None
        if self._switches < _MAX_SWITCHES and (modes := search_again(self._objective, point)[1]) is not None:
            self._switches += 1
            (moved,) = self._objective.from_modes(point.theta, point.rule, [modes])
            if np.isfinite(moved.value):
                return moved
        self._next_search, self.trapped = _AT_POLE, bool(worst > _AT_POLE)
        return self._sound if self.trapped else None

    def _worst(self, point: Point) -> float:
        return 1.0 if self._objective.model.concave else flatness(self._objective, point).max()
