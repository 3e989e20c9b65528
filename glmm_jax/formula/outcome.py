"""The family with its wrappers, and the response in the form that this family reads."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from glmm_jax import families
from glmm_jax.families import Family
from glmm_jax.formula.design import Design
from glmm_jax.formula.errors import DataError, FormulaError, count_rows, listing
from glmm_jax.formula.terms import parse_formula

MAX_ORDINAL_LEVELS = 200


@dataclass(frozen=True, eq=False)
class Outcome:
    family: Family
    y: np.ndarray  # successes for a binomial family, level numbers for an ordinal one
    trials: np.ndarray | None = None
    levels: pd.Index | None = None


def submodel_formula(text: str | None, role: str) -> str | None:
    """As in glmmTMB, "~ 0" means that the part is absent, not that its linear predictor is zero."""
    if text is None:
        return None
    parsed = parse_formula(text, role)
    if parsed.response is not None or parsed.terms or parsed.offsets or parsed.bars:
        return text
    if role == "dispersion":
        raise FormulaError(
            f"dispersion={text!r} is not supported: the dispersion cannot be zero. To hold it at known values, "
            'give their log as an offset, as in "~ 0 + offset(log(se))".'
        )
    return None


def with_zeros(family: Family, zero_inflation: str | None, hurdle: bool) -> Family:
    if family.takes_zero_logit:
        return family
    if hurdle:
        return families.hurdle(family)
    return family if zero_inflation is None else families.zero_inflated(family)


def wrapped_as(base: Family, name: str) -> Family:
    family = with_zeros(base, "~ 1" if "zero_inflated_" in name else None, "hurdle_" in name)
    return families.censored(family) if name.startswith("censored_") and not family.censored else family


def base_name(family: Family) -> str | None:
    """The built-in family of which this is a wrapping; None for a user's own."""
    stem = family.name.removeprefix("censored_").removeprefix("zero_inflated_").removeprefix("hurdle_")
    for name in (stem, f"truncated_{stem}"):
        known = family.link.name in families.FAMILY_LINKS.get(name, ())
        with suppress(ValueError):  # a user's name for a wrapping that does not exist
            if known and wrapped_as(families.get_family(name, family.link.name), family.name) == family:
                return name
    return None


def read_outcome(design: Design, family: Family) -> Outcome:
    _check_options(design, family)
    response = design.response
    if response.kind == "censored":
        outcome = Outcome(family if family.censored else families.censored(family), response.values)
    elif family.censored:
        raise FormulaError(f"The {family.name} family needs a response of the form censored(lower, upper).")
    elif family.takes_trials:
        outcome = _successes(design, family)
    elif response.kind == "cbind":
        raise FormulaError(f'{response.name!r} needs a family with trials, such as "binomial", not {family.name}.')
    elif family.absorbs_intercept:
        outcome = _ordered_levels(design, family)
    elif response.levels is not None:
        raise DataError(
            f"The response {response.name!r} holds the labels {listing(response.levels.tolist())}, but the "
            f"{family.name} family needs numbers. Convert numbers that arrived as text; labels suit "
            'family="binomial" or "ordinal".'
        )
    else:
        outcome = Outcome(family, response.values)
    expected = family.support.expected
    if family.takes_trials:
        expected = "whole numbers that are not negative"
        if outcome.trials is None:
            expected = "0 or 1 (for counts write cbind(successes, failures), and for proportions give trials=)"
    invalid = outcome.family.invalid(outcome.y, outcome.trials)
    only_zeros = invalid.any() and response.kind == "numeric" and not response.values[invalid].any()
    hint = " For a model of the zeros too, use hurdle=True." if only_zeros else ""
    _refuse(design, invalid, f"{expected} under the {family.name} family", hint)
    return outcome


def _check_options(design: Design, family: Family) -> None:
    if "trials" in design.weights and not family.takes_trials:
        raise FormulaError(f"The {family.name} family has no trials. To count rows several times, use frequency=.")
    if "precision" in design.weights and not family.takes_precision:
        raise FormulaError(f"The {family.name} family takes no precision=. To count rows again, use frequency=.")
    if "dispersion" in design.predictors and family.dispersion is None:
        raise FormulaError(f"The {family.name} family has no dispersion parameter for dispersion= to predict.")


def _refuse(design: Design, faulty: np.ndarray, expected: str, hint: str = "") -> None:
    if faulty.any():
        first = int(faulty.argmax())
        raise DataError(
            f"The response {design.response.name!r} must be {expected}, but is "
            f"{design.response.values[first].tolist()} in row {design.index[first : first + 1].tolist()[0]!r} "
            f"({count_rows(int(faulty.sum()))} in all).{hint}"
        )


def _successes(design: Design, family: Family) -> Outcome:
    response, trials = design.response, design.weights.get("trials")
    if response.kind == "cbind":
        if trials is not None:
            raise FormulaError(f"{response.name!r} already gives the number of trials; leave trials= out.")
        return Outcome(family, response.values[:, 0], response.values.sum(1))
    if response.levels is not None and len(response.levels) > 2:
        raise DataError(
            f"The response {response.name!r} has {len(response.levels):,} levels, {listing(response.levels.tolist())}, "
            f'and the {family.name} family needs two. For ordered levels use family="ordinal".'
        )
    outcome = Outcome(family, response.values, trials, response.levels)
    if trials is None:
        return outcome
    outside = (response.values < 0) | (response.values > 1)
    _refuse(design, outside, "a proportion when trials= is given (for counts write cbind(successes, failures))")
    successes = response.values * trials
    fractional = np.abs(successes - np.rint(successes)) > 1e-3 + 1e-6 * trials  # room for a proportion kept as text
    _refuse(design, fractional, "a whole number of successes divided by trials=")
    return replace(outcome, y=np.rint(successes))


def _ordered_levels(design: Design, family: Family) -> Outcome:
    response = design.response
    codes, levels = response.values, response.levels
    if levels is None:
        _refuse(design, codes != np.rint(codes), "whole numbers or ordered labels under the ordinal family")
        numbers, codes = np.unique(codes, return_inverse=True)
        levels = pd.Index(numbers.astype(np.int64))
    elif len(levels) > 2 and not response.ordered:
        raise DataError(
            f"The levels of {response.name!r} have only their alphabetical order: {listing(levels.tolist())}. "
            "Give their order with an ordered categorical, or with ordered(y, levels=c(...))."
        )
    if not 2 <= len(levels) <= MAX_ORDINAL_LEVELS:
        raise DataError(
            f"The ordinal family needs 2 to {MAX_ORDINAL_LEVELS} levels, and {response.name!r} has {len(levels):,}."
        )
    return Outcome(family, codes.astype(np.float64), levels=levels)
