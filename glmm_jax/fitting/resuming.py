"""Where a fit had got to, so that another can start there."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.parameters import Parameters
from glmm_jax.fitting.point import Point


class Checkpoint(NamedTuple):
    """No more than a start, so no model or data can get a wrong result from it."""

    theta: np.ndarray
    names: list[str]  # of the free parameters
    near_maximum: bool  # then `Auto` need not begin by ascending Laplace's approximation, which would lead away

    @classmethod
    def at(cls, parameters: Parameters, theta: np.ndarray, near_maximum: bool) -> Checkpoint:
        return cls(theta, _free_names(parameters), near_maximum)


class Interrupted(KeyboardInterrupt):
    """What Ctrl-C raises in `fit` and `glmm`. Pass it to the same call as `resume=` to go on from its parameters.

    Attributes:
        params: the best parameters so far. For a formula they are laid out like `working_params`.
        latest: on the class, the last one raised, for when it was not caught.
    """

    latest: ClassVar[Interrupted | None] = None

    def __init__(self, params: Any, checkpoint: Checkpoint) -> None:
        super().__init__(params, checkpoint)
        self.params, self.checkpoint = params, checkpoint

    def __str__(self) -> str:
        return "To go on from the last parameters, repeat the call with resume=gj.Interrupted.latest."


class Trail:
    """Follows a fit's evaluations. As a context manager, it turns Ctrl-C into `Interrupted`."""

    def __init__(self, parameters: Parameters, resume: Any = None) -> None:
        self._parameters, self.theta, self.near_maximum = parameters, parameters.start, False
        self._best: dict[Rule, float] = {}
        if resume is not None:
            self.theta, _, self.near_maximum = self._checked(resume)
        self.start = self.theta, self.near_maximum

    def _checked(self, resume: Any) -> Checkpoint:
        if not isinstance(checkpoint := getattr(resume, "checkpoint", None), Checkpoint):
            raise TypeError(f"resume must be a gj.Interrupted or a fit, not {type(resume).__name__}.")
        if checkpoint.names != (names := _free_names(self._parameters)) or len(checkpoint.theta) != len(self.theta):
            odd = sorted(set(names).symmetric_difference(checkpoint.names))[:5]
            raise ValueError(
                f"resume comes from another model: it has {len(checkpoint.theta)} free parameters and this one has "
                f"{len(self.theta)}" + (f", and only one of them has {', '.join(odd)}." if odd else ".")
            )
        return checkpoint

    def __call__(self, point: Point) -> None:
        """Values under different rules do not compare. A fit tries a second rule only near a maximum."""
        if point.value > self._best.setdefault(point.rule, point.value):
            self.theta, self._best[point.rule] = point.theta, point.value
        self.near_maximum |= len(self._best) > 1

    def followed_by(self, listener: Callable[[Point], None]) -> Callable[[Point], None]:
        def both(point: Point) -> None:
            self(point)
            listener(point)

        return both

    def __enter__(self) -> Trail:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            with jax.enable_x64(True):
                params = self._parameters.to_params(self.theta)
            checkpoint = Checkpoint.at(self._parameters, self.theta, self.near_maximum)
            Interrupted.latest = Interrupted(params, checkpoint)
            raise Interrupted(params, checkpoint) from None  # not `latest`, whose traceback would keep the data alive


def _free_names(parameters: Parameters) -> list[str]:
    return [name for name, free in zip(parameters.names, parameters.is_estimated, strict=True) if free]
