"""What a new process pays: on the toenail data beside the least that JAX allows, and on 2 million rows beside peers.

python -m benchmarks.first_call [--only small binary slopes] [--rows 2000000]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.formulas import ours
from benchmarks.peers import PEERS
from benchmarks.timing import duration, print_heading, print_row
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
FLOOR = "import jax, pandas; jax.jit(lambda x: x + 1)(1.0)"
TOENAIL = """
import pandas as pd, glmm_jax as gj
frame = pd.read_csv("examples/data/toenail.csv")[:{rows}]
print(gj.glmm("outcome ~ treatment * time + (1 | patientID)", frame, family="binomial").summary())
"""


def process_seconds(code: str, **variables: str) -> float:
    """With bytecode cached, as it is in an installed package."""
    unwanted = ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted} | variables
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def small(rounds: int = 15) -> None:
    whole, part = TOENAIL.format(rows=None), TOENAIL.format(rows=1200)
    with tempfile.TemporaryDirectory() as folder:
        cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        process_seconds(whole, **cache)
        stored = sorted(Path(folder).glob("*-cache"))
        runs = {
            "Import jax and pandas, and jit x + 1": (FLOOR, {}, ""),
            "Fit toenail and print the summary": (whole, {}, "3"),
            "The same, with the persistent cache": (whole, cache, "2"),
            "1,200 of its rows, with that cache": (part, cache, "2"),
        }
        seconds = np.median(
            [[process_seconds(code, **env) for code, env, _ in runs.values()] for _ in range(rounds)], 0
        )
        assert stored and stored == sorted(Path(folder).glob("*-cache")), "the cache did not serve the other data"
    print_heading("A whole process", "Time", "Ratio", "Target")
    for (name, (*_, target)), taken in zip(runs.items(), seconds, strict=True):
        print_row(name, duration(taken), f"{taken / seconds[0]:.1f}", target)


def first_fit(name: str, rows: int, tool: str) -> tuple[float, float] | None:
    """Seconds from the data frame to standard errors, and the process's peak memory in GiB."""
    workload = WORKLOADS[name]
    frame = workload.simulate(rows, seed=0)
    result = ours(workload, frame) if tool == "ours" else PEERS[tool](workload, frame)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return result and (result[0], peak)


def large(rows: int, names: list[str]) -> None:
    tools = ["ours", "glmm", "gpboost"]
    print_heading(f"{rows:,} rows", "First call", "Peak memory", *tools[1:], "Fastest peer / first call")
    for name in names:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            (seconds, peak), *peers = pool.map(first_fit, [name] * 3, [rows] * 3, tools)
        cells = [duration(peer[0]) if peer else "" for peer in peers]
        ratio = f"{min(peer[0] for peer in peers if peer) / seconds:.1f}" if any(peers) else ""
        print_row(name, duration(seconds), f"{peak:.2f} GiB", *cells, ratio)


def main() -> None:
    single = [name for name, workload in WORKLOADS.items() if not workload.second]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["small", *single], default=["small", *single])
    parser.add_argument("--rows", type=int, default=2_000_000)
    arguments = parser.parse_args()
    if "small" in arguments.only:
        small()
    if names := [name for name in arguments.only if name != "small"]:
        large(arguments.rows, names)


if __name__ == "__main__":
    main()
