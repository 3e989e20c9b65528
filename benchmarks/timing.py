"""Timing on a noisy machine: contenders take turns, and only ratios from one run are reported."""

import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True)
class Timing:
    first: float  # seconds, with tracing and compiling
    warm: float  # the median of the later calls
    result: Any


def race(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            began = time.perf_counter()
            results[name] = jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - began)
    return {name: Timing(first, float(np.median(rest)), results[name]) for name, (first, *rest) in seconds.items()}


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(*cells: str) -> None:
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {device}\n")
    print_row(*cells)
    print_row(*["---"] * len(cells))


def typical(run: Callable[[], Any]) -> Any:
    """Of results that begin with their seconds, the median of three where a run is quick. None passes through."""
    first = run()
    return first if first is None or first[0] > 3 else sorted([first, run(), run()])[1]
