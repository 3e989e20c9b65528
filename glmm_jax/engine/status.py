"""What happened to each subject, as a code that travels through `jit` and `vmap`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np


class IntegrationWarning(UserWarning):
    """Some subjects' integrals failed or need attention."""


class Status(IntEnum):
    """The codes in `Integral.status`. `Status(code).message` says what a code means and what to try."""

    OK = 0
    NOT_CONVERGED = 1
    NOT_POSITIVE_DEFINITE = 2
    NAN_DENSITY = 3
    ZERO_AT_START = 4
    INFINITE_DENSITY = 5
    DOMAIN_EDGE = 6

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "the integral was computed",
    Status.NOT_CONVERGED: (
        "the search for the mode did not converge; check that the densities are smooth in the effects and have an "
        "interior maximum, and tighten the tolerances of any inner solver"
    ),
    Status.NOT_POSITIVE_DEFINITE: (
        "the curvature at the mode is not positive definite; check that log_density constrains every effect"
    ),
    Status.NAN_DENSITY: (
        "the log density or its derivatives are NaN; check the data and the parameters, and use support= for effects "
        "with a restricted range"
    ),
    Status.ZERO_AT_START: (
        "the log density is -inf where the search starts; check that the data are possible under the model, and start "
        "effects= inside its domain"
    ),
    Status.INFINITE_DENSITY: "the log density is +inf at some point; check for a scale that reaches zero",
    Status.DOMAIN_EDGE: (
        "the log density is -inf at some integration points, which got zero weight; the rules converge slowly at an "
        "edge and gradients miss its movement, so declare the range of the effects with support="
    ),
}


def has_value(status: Any) -> Any:
    """Whether a likelihood was computed, with or without a flag."""
    return (status == int(Status.OK)) | (status == int(Status.DOMAIN_EDGE))


def name_subjects(labels: Sequence[Any] | np.ndarray, shown: int = 5) -> str:
    """For example "subjects 3, 7 and 12 more"."""
    names = ", ".join(repr(label) for label in np.asarray(labels[:shown]).tolist())
    rest = f" and {len(labels) - shown} more" if len(labels) > shown else ""
    return f"subject{'s' * (len(labels) > 1)} {names}{rest}"


def describe(status: np.ndarray, labels: np.ndarray) -> str:
    """One line for each code other than OK, naming its subjects."""
    codes = [Status(code) for code in np.unique(status[status != Status.OK])]
    return "\n".join(f"For {name_subjects(labels[status == code])}, {code.message} ({code.name})." for code in codes)
