"""The errors that a formula or its data can raise, and the wording they share."""

import difflib
from collections.abc import Iterable, Sequence


class FormulaError(ValueError):
    """The formula is malformed, or asks for something that formulas do not offer."""


class DataError(ValueError):
    """The data cannot serve the formula."""


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to a misspelt name; empty where none is close."""
    folded = {choice.strip().casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name.strip().casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def listing(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, quoted, and how many more there are."""
    shown = ", ".join(repr(str(item)) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def count_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
