"""A fit's responses as random variables: what simulation and the diagnostics need from any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import pandas as pd

from glmm_jax.engine.arguments import check_choice, check_count
from glmm_jax.fitting.progress import track

MAX_SIMULATED = 10**9  # numbers in one table
_REPLICATES = 1000  # behind a moment or a probability that has no closed form


def generator(seed: Any) -> np.random.Generator:
    """A stream that is unrelated to `np.random.default_rng(seed)`, from which the data themselves may have come."""
    if isinstance(seed, np.random.Generator):
        return seed
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0):
        raise ValueError(f"seed must be a whole number from 0, a NumPy Generator or None, not {seed!r}.")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0x676C6D6D,)))


class Responses(ABC):
    """Only a subclass knows how a value of all the random effects is laid out.

    Attributes:
        index: the rows' labels.
        counts: how many observations each row stands for.
        copies: how many groups each row's group stands for.
    """

    index: pd.Index
    counts: np.ndarray
    copies: np.ndarray

    @property
    @abstractmethod
    def observed(self) -> np.ndarray:
        """The response of each row, coded as `draw` codes it; NaN where it is censored."""

    @abstractmethod
    def column(self, name: str) -> Any:
        """A column of the data, in the order of `index`."""

    @abstractmethod
    def effects(self, kind: str) -> Any:
        """The "conditional" modes, or "zero"."""

    @abstractmethod
    def sample_effects(self, n: int, rng: np.random.Generator) -> Iterator[Any]:
        """Draws of the effects given the data."""

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator, effects: Any = None) -> Iterator[np.ndarray]:
        """`n` sets of responses in blocks shaped `(sets, rows)`, each with new effects unless `effects` are given."""

    def moments(self, effects: Any, rng: np.random.Generator, n: int = _REPLICATES) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and variance; from `n` draws, where they have no closed form."""
        centre, total, squares = self.observed, np.zeros(1), np.zeros(1)
        for block in self.draw(n, rng, effects):
            offsets = block - centre
            total, squares = total + offsets.sum(0), squares + np.einsum("si,si->i", offsets, offsets)
        return centre + total / n, (squares - total**2 / n) / (n - 1)

    def probabilities(self, effects: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """P(Y < y) and P(Y ≤ y) at the observed y, from its rank among replicates."""
        observed, below, up_to = self.observed, np.zeros(1), np.ones(1)
        for block in self.draw(_REPLICATES, rng, effects):
            below, up_to = below + (block < observed).sum(0), up_to + (block <= observed).sum(0)
        return below / (_REPLICATES + 1), up_to / (_REPLICATES + 1)

    def on_response_scale(self, values: np.ndarray) -> np.ndarray:
        """Differences between responses, in the units of the fit's predictions."""
        return values

    def in_order(self, values: np.ndarray) -> np.ndarray:
        """From the order in which rows are drawn to that of `index`."""
        return values

    def table(self, draws: np.ndarray) -> Any:
        """Simulated responses, with rows first, as the user holds responses."""
        return pd.DataFrame(draws, self.index, copy=False) if draws.ndim == 2 else draws


def simulate(responses: Responses, n: int, seed: Any, effects: str, progress: bool | None) -> Any:
    check_count("n", n)
    check_choice("effects", effects, ("new", "conditional", "zero"))
    if (n := int(n)) * len(responses.index) > MAX_SIMULATED:
        raise ValueError(
            f"n={n:,} sets of {len(responses.index):,} rows are more than the limit of {MAX_SIMULATED:,} numbers. "
            "Simulate in several calls, with different seeds."
        )
    blocks = responses.draw(n, generator(seed), None if effects == "new" else responses.effects(effects))
    draws = np.concatenate(list(track(blocks, n, "Simulating", progress, size=len)))
    return responses.table(responses.in_order(np.swapaxes(draws, 0, 1)))
