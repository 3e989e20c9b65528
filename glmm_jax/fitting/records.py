"""What a fit was asked for, and what it found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glmm_jax.engine.rules import Rule
from glmm_jax.fitting import plateaus
from glmm_jax.fitting.auto import Auto
from glmm_jax.fitting.parameters import Parameters

MAX_DENSE = 1000  # parameters


@dataclass(frozen=True)
class Settings:
    """What `estimate` was asked for, and so what a refit needs."""

    method: Rule | Auto = Auto()
    log_prior: Callable[[Any], Any] | None = None
    optimizer: Any = None
    max_steps: int = 2000


@dataclass(frozen=True)
class Estimate:
    """The outcome of a fit, in unconstrained coordinates. Per-subject arrays are in the order of the labels."""

    parameters: Parameters
    theta: np.ndarray
    covariance: np.ndarray | None  # None when there are too many parameters
    flat: dict[int, plateaus.Flatness]  # entries of θ without a proper maximum
    log_likelihood: float
    log_prior: float
    decrement: float
    converged: bool
    rule: Rule
    integration_error: float
    stopped_short: bool
    failed_check: str  # why a finer rule could not be computed, if one could not
    modes: Any  # (subjects, q), or with several factors a dict of (levels, q)
    status: np.ndarray
    multimodal: np.ndarray
    evaluations: int
    settings: Settings = Settings()
