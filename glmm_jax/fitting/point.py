"""One evaluation of the objective, with what it found for each subject."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from glmm_jax.engine.processes import from_each_process
from glmm_jax.engine.rules import Rule
from glmm_jax.fitting.batch_kernel import Outcome
from glmm_jax.fitting.batches import Work, score_products


@dataclass(frozen=True)
class Point:
    """The objective at one θ under one rule. `value` includes the prior, and is -inf if any subject failed.

    With several processes it covers the subjects of all, and each must ask for the same things in the same order.
    """

    theta: np.ndarray
    rule: Rule
    value: float
    gradient: np.ndarray
    log_prior: float
    outcomes: list[Outcome]
    work: list[Work]
    _spans_processes: bool

    def per_subject(self, name: str) -> Any:
        """A field of `Outcome`, in the order of the labels."""
        fields = [getattr(out, name) for out in self.outcomes]
        if isinstance(fields[0], dict):
            return {k: self._in_order([x[k] for x in fields], [w.places[k] for w in self.work]) for k in fields[0]}
        return self._in_order(fields, [work.subjects for work in self.work])

    @cached_property
    def score_products(self) -> np.ndarray | None:
        """Σ weight · score scoreᵀ, which estimates the information; None where scores were not computed."""
        if self.outcomes[0].derivative.ndim == 1:
            return None

        def own() -> np.ndarray:
            products = list(map(score_products, self.outcomes, self.work, strict=True))
            return np.sum([np.asarray(x) for x in products], axis=0)

        return np.sum(from_each_process(own, self._spans_processes), axis=0)

    def _in_order(self, parts: list[Any], places: list[np.ndarray]) -> np.ndarray:
        def own() -> tuple[np.ndarray, np.ndarray]:
            values = [np.asarray(part)[at >= 0] for part, at in zip(parts, places, strict=True)]
            return np.concatenate(values), np.concatenate([at[at >= 0] for at in places])

        found = from_each_process(own, self._spans_processes)
        joined, at = found[0] if len(found) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *found)
        ordered = np.empty_like(joined)
        ordered[at] = joined
        return ordered
