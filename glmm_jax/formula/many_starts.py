"""From a chunk of responses to the working coordinates and starts that separate fits would have."""

from typing import NamedTuple

import numpy as np

from glmm_jax.formula.design import Design
from glmm_jax.formula.errors import FormulaError
from glmm_jax.formula.outcome import Outcome
from glmm_jax.formula.start import Guess, first_guesses, start_submodels
from glmm_jax.formula.submodels import Submodel, build_submodels, completed
from glmm_jax.inference.records import Record


class Observed(NamedTuple):
    design: Design  # its own, if it lost rows
    outcome: Outcome


class Started(NamedTuple):
    design: Design
    outcome: Outcome
    submodels: dict[str, Submodel]
    shape: np.ndarray


def unless_constant(item: Observed | Record) -> Observed | Record:
    if isinstance(item, Observed) and any(end.all() for end in _ends(item.outcome)):
        return Record("constant", "The response is at one end of its range in every row, so nothing can be estimated.")
    return item


def start_all(design: Design, whitened: dict[str, Submodel], chunk: list[Observed | Record]) -> list[Started | Record]:
    """`whitened` is the design's `whitened_predictors`."""
    shared = {k: item.outcome for k, item in enumerate(chunk) if isinstance(item, Observed) and item.design is design}
    submodels, guesses = {}, {}
    if shared:
        common = completed(whitened, next(iter(shared.values())).family)
        for k, sure in zip(shared, _cannot_be_separated(whitened, list(shared.values())), strict=True):
            submodels[k] = common if sure else build_submodels(design, shared[k], whitened)
        if whole := [k for k in shared if all(part.separation is None for part in submodels[k].values())]:
            guesses = dict(zip(whole, first_guesses(design, [shared[k] for k in whole], common), strict=True))
    return [
        item if isinstance(item, Record) else _start(*item, submodels.get(k), guesses.get(k))
        for k, item in enumerate(chunk)
    ]


def _start(
    design: Design, outcome: Outcome, submodels: dict[str, Submodel] | None, guess: Guess | None
) -> Started | Record:
    try:
        submodels = submodels or build_submodels(design, outcome)
        return Started(design, outcome, *start_submodels(design, outcome, submodels, guess))
    except FormulaError:
        raise
    except ValueError as error:
        return Record("failed" if np.ptp(outcome.y) else "constant", str(error))


def _cannot_be_separated(whitened: dict[str, Submodel], outcomes: list[Outcome]) -> np.ndarray:
    """A quick, sufficient test: the rows at neither end of the range determine every coefficient."""
    if len(whitened) > 1:
        return np.zeros(len(outcomes), bool)
    x, inside = whitened["mean"].basis.dense(), ~np.array([np.logical_or(*_ends(outcome)) for outcome in outcomes])
    return np.linalg.eigvalsh((x.T * inside[:, None]) @ x).min(1, initial=np.inf) > 1e-6 * len(x)


def _ends(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    return outcome.family.ends(outcome.y, outcome.trials)
