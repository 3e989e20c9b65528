"""The records that make up a family: its inputs, its range and its functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ._links import Link


class Inputs(NamedTuple):
    """All that a row's distribution depends on. Each entry but `shape` is a scalar or an array over rows.

    Attributes:
        eta: the linear predictor.
        log_dispersion: the log of the parameter that `Family.dispersion` names.
        shape: a vector of unconstrained parameters, shared by all rows.
        zero_logit: the logit of the probability of a structural zero, or of any zero under a hurdle.
        trials: the number of binomial trials; None means one.
        precision: a weight that divides the variance; None means one.
    """

    eta: Any
    log_dispersion: Any = 0.0
    shape: Any = ()
    zero_logit: Any = None
    trials: Any = None
    precision: Any = None

    @property
    def rows(self) -> tuple[int, ...]:
        """The array shape to which the entries broadcast."""
        return jnp.broadcast_shapes(*(np.shape(x) for x in self._replace(shape=None) if x is not None))


def trials_or_one(trials: Any) -> Any:
    return 1.0 if trials is None else trials


@dataclass(frozen=True)
class Support:
    """The range of a response.

    Attributes:
        expected: the range in words, to follow "must be".
        discrete: whole numbers only.
        atom: whether a continuous response can equal `lower`, with positive probability.
        up_to_trials: whether the number of trials is the upper end.
    """

    expected: str
    lower: float = -math.inf
    upper: float = math.inf
    discrete: bool = False
    atom: bool = False
    up_to_trials: bool = False

    @property
    def mass_at_zero(self) -> bool:
        return self.lower == 0 and (self.discrete or self.atom)

    def outside(self, y: Any, trials: Any = None) -> np.ndarray:
        y = np.asarray(y, float)
        inside = ((y >= self.lower) if self.discrete or self.atom else (y > self.lower)) & (y < self.upper)
        if self.discrete:
            inside &= y == np.floor(y)
        if self.up_to_trials:
            n = np.asarray(trials_or_one(trials), float)
            inside &= (y <= n) & (n == np.floor(n)) & np.isfinite(n)
        return ~inside

    def ends(self, y: Any, trials: Any = None) -> tuple[np.ndarray, np.ndarray]:
        y = np.asarray(y, float)
        return y == self.lower, y == (trials_or_one(trials) if self.up_to_trials else self.upper)


REAL = Support("finite numbers")
POSITIVE = Support("positive numbers", 0.0)
NON_NEGATIVE = Support("zero or positive numbers", 0.0, atom=True)
UNIT_INTERVAL = Support("numbers strictly between 0 and 1", 0.0, 1.0)
COUNTS = Support("whole numbers from 0", 0.0, discrete=True)
SUCCESSES = Support("whole numbers from 0 to a whole number of trials", 0.0, discrete=True, up_to_trials=True)


class Limit(NamedTuple):
    """As the entry `parameter` of `Inputs` goes to `direction` times infinity, the family becomes `family`."""

    parameter: str
    direction: int
    family: str


@dataclass(frozen=True)
class Family:
    """A response distribution with its link. `get_family` and `define_family` make one.

    Attributes in JAX, for one row or broadcast over many:
        log_density: (y, inputs), with all constants; -inf where eta is outside `domain`.
        mean, variance: (inputs).
        cdf, survival: (y, inputs), P(Y ≤ y) and P(Y > y).
        sample: (key, inputs), one draw per row.
        log_nonzero: (inputs), log P(Y ≠ 0), for truncation.
        log_interval: (lower, upper, inputs), log P(lower < Y ≤ upper), or None if the family cannot be censored.
        describe: (log_dispersion, shape), the extra parameters by name on their natural scale.

    Attributes in NumPy, each taking (y, trials=None):
        invalid: a mask of the rows outside the range, which `support.expected` puts in words.
        start: `Inputs` with a rough eta per row, and starts for the rest. It fixes the length of `shape`.
        ends: masks of the rows whose likelihood never falls as the mean goes down, and as it goes up.

    Other attributes:
        domain: the open range of eta in which the mean is valid.
        dispersion: the name of exp(log_dispersion), or None if the family has none.
        takes_precision, takes_zero_logit: whether it reads those inputs.
        absorbs_intercept: whether `shape` holds the intercept, so that eta must have none.
        censored: whether y holds (lower, upper) on a last axis.
        log_concave: whether the log density is concave in eta.
        limit: the simpler family at the end of a parameter's range, if any.
    """

    name: str
    link: Link
    support: Support = field(repr=False)
    log_density: Callable[[Any, Inputs], Array] = field(repr=False)
    mean: Callable[[Inputs], Array] = field(repr=False)
    variance: Callable[[Inputs], Array] = field(repr=False)
    cdf: Callable[[Any, Inputs], Array] = field(repr=False)
    survival: Callable[[Any, Inputs], Array] = field(repr=False)
    sample: Callable[[Array, Inputs], Array] = field(repr=False)
    log_nonzero: Callable[[Inputs], Array] = field(repr=False)
    log_interval: Callable[[Any, Any, Inputs], Array] | None = field(repr=False)
    describe: Callable[[Any, Any], dict[str, Array]] = field(repr=False)
    invalid: Callable[..., np.ndarray] = field(repr=False)
    start: Callable[..., Inputs] = field(repr=False)
    ends: Callable[..., tuple[np.ndarray, np.ndarray]] = field(repr=False)
    domain: tuple[float, float] = field(repr=False)
    dispersion: str | None = field(repr=False)
    takes_precision: bool = field(repr=False)
    absorbs_intercept: bool = field(repr=False)
    log_concave: bool = field(repr=False)
    limit: Limit | None = field(repr=False)
    takes_zero_logit: bool = field(default=False, repr=False)
    censored: bool = field(default=False, repr=False)

    @property
    def takes_trials(self) -> bool:
        return self.support.up_to_trials
