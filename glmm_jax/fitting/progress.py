"""A progress bar that appears only on long jobs."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

lazy from tqdm import tqdm

from glmm_jax.fitting.objective import Point

_DELAY = 3.0  # seconds


def _wanted(show: bool | None) -> bool:
    interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return interactive if show is None else show


def track(
    items: Iterable[Any], total: int, description: str, show: bool | None, size: Callable[[Any], int] = lambda _: 1
) -> Iterator[Any]:
    """The items, under a bar on which each counts for its `size`. `show` is as in `Progress`."""
    with tqdm(
        total=total, desc=description, leave=False, delay=0 if show else _DELAY, disable=not _wanted(show)
    ) as bar:
        for item in items:
            yield item
            bar.update(size(item))


class Progress:
    """`show` is True for always, False for never, and None for long fits in a terminal or notebook."""

    def __init__(self, show: bool | None) -> None:
        self._show = _wanted(show)
        self._due = time.monotonic() + (0 if show else _DELAY)
        self._bar: Any = None
        self._count = 0

    def __call__(self, point: Point) -> None:
        self._count += 1
        if self._bar is None and self._show and time.monotonic() >= self._due:
            self._bar = tqdm(desc="Fitting", unit=" evaluations", initial=self._count - 1, leave=False)
        if self._bar is not None:
            self._bar.set_postfix_str(f"objective {point.value:.3f}, {point.rule}", refresh=False)
            self._bar.update()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
