"""Checks of the arguments that many public functions share."""

from typing import Any

import numpy as np


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}.")


def check_count(name: str, value: Any, lowest: int = 1, highest: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not lowest <= value <= highest:
        limit = f" to {highest:,}" if highest < np.inf else ""
        raise ValueError(f"{name} must be a whole number from {lowest}{limit}, not {value!r}.")


def check_level(level: float) -> None:
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}.")
