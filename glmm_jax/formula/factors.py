"""Factors: columns of labels as integer codes, and the checks that text really holds labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from glmm_jax.engine.labels import encode
from glmm_jax.formula.errors import DataError, listing
from glmm_jax.formula.frames import Table

MAX_NUMBERED_LEVELS = 12
MANY_LEVELS = 50

_WHOLE = re.compile(r"[-+]?\d+")
_NUMBER = re.compile(r"[-+−(<>≤≥$€£\s]{0,4}[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[%$€£)\s]{0,3}")
_MEASURE = re.compile(r"[-+−]?(?:\d*[.,]\d+ ?|\d+ )\D{1,8}")  # a number and its unit
_MISSING = {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "missing"}


@dataclass(frozen=True, eq=False)
class Factor:
    """Row i holds `levels[codes[i]]`, and every level occurs."""

    codes: np.ndarray
    levels: pd.Index
    ordered: bool = False
    alphabetical: bool = False  # the levels are text, in an order that the user did not choose
    steps: np.ndarray | None = None  # each level's place among the declared categories

    def labels(self) -> np.ndarray:
        return self.levels.to_numpy()[self.codes]

    def reordered(self, order: np.ndarray, ordered: bool = False) -> Factor:
        return Factor(np.argsort(order)[self.codes], self.levels[order], ordered)


def as_factor(column: pd.Series) -> Factor:
    """Levels follow a categorical's order; otherwise numbers ascend and text is sorted by code point."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, steps = pd.factorize(column.cat.codes.to_numpy(), sort=True)
        return Factor(codes, column.cat.categories[steps], bool(column.cat.ordered), steps=steps)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu" and column.is_monotonic_increasing:
        numbers, codes = encode(column.to_numpy(), "")  # without hashing
        return Factor(codes, pd.Index(numbers))
    is_text = isinstance(column.dtype, pd.StringDtype)
    codes, levels = pd.factorize(column, sort=not is_text)
    if is_text:  # Python sorts it several times faster than NumPy
        order = np.array(sorted(range(len(levels)), key=levels.tolist().__getitem__), int)
        codes, levels = np.append(np.argsort(order), -1)[codes], levels[order]  # -1 is a missing value
    elif levels.dtype.kind in "iub":
        levels = pd.Index(levels.to_numpy())
    elif levels.dtype.kind == "f" and np.all((levels == np.rint(levels)) & (np.abs(levels) <= 2**53)):
        levels = levels.astype(np.int64)  # a missing value makes pandas hold whole numbers as floats
    return Factor(codes, levels, alphabetical=levels.inferred_type == "string")


def places_among(levels: pd.Index, labels: pd.Index) -> np.ndarray:
    """Each label's place in `levels`, or -1. Labels of another type match by their text, as 308 does "308"."""

    def text(index: pd.Index) -> pd.Index:
        return pd.Index([repr(tuple(map(str, x))) if isinstance(x, tuple) else str(x) for x in index.tolist()])

    places = levels.get_indexer(labels)
    retyped = isinstance(levels, pd.MultiIndex) or levels.inferred_type != labels.inferred_type
    if retyped and (absent := places < 0).any() and (written := text(levels)).is_unique:
        places[absent] = written.get_indexer(text(labels[absent]))
    return places


def in_reading_order(factor: Factor) -> Factor:
    """Text levels as a reader would order them: whole numbers by value, and "no" before "Yes"."""
    if not factor.alphabetical:
        return factor
    labels = [label.strip().casefold() for label in factor.levels.tolist()]
    if all(map(_WHOLE.fullmatch, labels)):
        return factor.reordered(np.argsort([float(label) for label in labels], kind="stable"), ordered=True)
    return replace(factor.reordered(np.argsort(labels, kind="stable"), factor.ordered), alphabetical=True)


def interaction(factors: Sequence[Factor], names: Sequence[str]) -> Factor:
    """The combinations of labels that occur, sorted. Several factors give a MultiIndex."""
    parts = [part if part.levels.is_monotonic_increasing else _sorted(part) for part in factors]
    if len(parts) == 1:
        return Factor(parts[0].codes, parts[0].levels.rename(names[0]))
    codes = parts[0].codes
    for part in parts[1:]:  # numbering afresh at each step keeps the keys below rows²
        codes, keys = pd.factorize(codes * len(part.levels) + part.codes, sort=True)
    example = np.empty(len(keys), np.intp)
    example[codes] = np.arange(len(codes))
    levels: list[Any] = [part.levels for part in parts]
    places: list[Any] = [part.codes[example] for part in parts]
    return Factor(codes, pd.MultiIndex(levels, places, names=list(names)))


def _sorted(factor: Factor) -> Factor:
    mixed = factor.levels.inferred_type.startswith("mixed")
    return factor.reordered((factor.levels.astype(str) if mixed else factor.levels).argsort())


def label_notes(factor: Factor, name: str) -> list[str]:
    """Points out labels that look like slips: twins but for case or spaces, and words for a missing value."""
    if factor.levels.inferred_type != "string":
        return []
    first: dict[str, str] = {}
    twins = []
    for label in factor.levels.tolist():
        if (twin := first.setdefault(label.strip().casefold(), label)) != label:
            twins.append(f"{twin!r} and {label!r}")
    notes = []
    if twins:
        more = f"; {len(twins) - 3:,} more" if len(twins) > 3 else ""
        notes.append(
            f"Column {name!r} has labels that differ only in case or surrounding spaces "
            f"({'; '.join(twins[:3])}{more}). They count as different levels."
        )
    if blanks := sorted(first[key] for key in _MISSING & first.keys()):
        notes.append(f"In column {name!r}, {listing(blanks)} counts as a level, not as a missing value.")
    return notes


def check_text_is_labels(factor: Factor, name: str, table: Table) -> list[str]:
    """Refuses text that is mostly numbers. A few whole numbers, or a few declared categories, pass with a note."""
    if factor.levels.inferred_type != "string":
        return []
    labels = [label.strip() for label in factor.levels.tolist()]
    number = np.array([bool(_NUMBER.fullmatch(label)) for label in labels])
    measured = np.array([bool(_MEASURE.fullmatch(label)) for label in labels])
    if measured.sum() > MAX_NUMBERED_LEVELS:
        number |= measured
    blank = np.array([label.casefold() in _MISSING for label in labels])
    if not number.any() or (2 * number.sum() < np.sum(~blank) and number[factor.codes].mean() < 0.5):
        many = factor.alphabetical and len(labels) > MANY_LEVELS
        return [f"Column {name!r} holds text, and is used as a factor with {len(labels):,} levels."] if many else []
    whole = sum(bool(_WHOLE.fullmatch(label)) for label in labels)
    numbering = whole == number.sum() <= MAX_NUMBERED_LEVELS and not blank.any()
    if not factor.alphabetical and whole == len(labels):
        return []
    if numbering or (not factor.alphabetical and (factor.ordered or len(labels) <= MANY_LEVELS)):
        return [f"Column {name!r} holds numbers as text, and is used as a factor with {len(labels):,} levels."]
    raise DataError(
        f"Column {name!r} looks numeric but arrived as text{why_text(factor, table)}. "
        f"Convert it to numbers, or wrap it in factor() if its {len(labels):,} values are labels."
    )


def why_text(factor: Factor, table: Table) -> str:
    """A clause that names the first value that keeps a column from being numbers."""
    labels = [str(label).strip() for label in factor.levels.tolist()]
    stray = np.array([not _NUMBER.fullmatch(label) for label in labels])
    comma = np.array(["," in label for label in labels])
    marked = np.asarray(pd.isna(pd.to_numeric(np.array(labels, dtype=object), errors="coerce")))
    for faulty, cause in [
        (stray, "is not a number"),
        (comma, 'has a comma (read decimal commas with decimal=",", and separators with thousands=",")'),
        (marked, "is not a plain number"),
    ]:
        if faulty.any():
            code = factor.codes[np.argmax(faulty[factor.codes])]
            return f": {labels[code]!r} in {table.locate(factor.codes == code)} {cause}"
    return ""


def time_order_notes(factor: Factor, name: str) -> list[str]:
    """An autoregression puts neighbouring levels one step apart: refuses a misleading order and points out gaps."""
    if factor.alphabetical:
        keys = [[float(run) for run in re.findall(r"(?:^-)?\d+(?:\.\d+)?", label)] for label in factor.levels]
        if all(keys) and keys != sorted(keys):
            raise DataError(
                f"ar1() needs the levels of {name!r} in time order, but as text they sort as "
                f"{listing(factor.levels.tolist())}. Use numbers, or a categorical with its categories in order."
            )
        if not all(keys) and len(keys) > 2:
            return [f"ar1() takes the levels of {name!r} in alphabetical order: {listing(factor.levels.tolist())}."]
    times = factor.levels.to_numpy(np.float64) if factor.levels.dtype.kind in "iuf" else factor.steps
    if times is not None and not np.allclose(np.diff(times), times[1] - times[0], atol=0):
        return [f"The levels of {name!r} in the data are unevenly spaced, but ar1() puts neighbours one step apart."]
    return []
