"""`gj.glmm` beside other tools, from data frame to standard errors, and its memory at scale.

python -m benchmarks.formulas [--rows 200000] [--only binary slopes] [--peers glmm gpboost]
"""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

import glmm_jax as gj
from benchmarks.peers import PEERS, timed
from benchmarks.timing import duration, print_heading, print_row
from benchmarks.workloads import WORKLOADS, Workload

AGREEMENT = 0.05  # in the log likelihood


def ours(workload: Workload, frame: pd.DataFrame, method=None) -> tuple[float, float]:
    def fit() -> float:
        rule = method or (gj.Quadrature(workload.nodes) if workload.nodes > 1 else gj.Laplace())
        result = gj.glmm(workload.formula, frame, family=workload.family, method=rule, progress=False)
        assert result.converged and np.isfinite(result.coef_se).all()
        return result.log_likelihood

    return timed(fit)


def typical(run) -> tuple[float, float] | None:
    """The median of three runs, where a run is quick."""
    first = run()
    return first if first is None or first[0] > 3 else sorted([first, run(), run()])[1]


def compare(name: str, rows: int, peers: list[str]) -> None:
    workload = WORKLOADS[name]
    first, _ = ours(workload, workload.simulate(rows, seed=1))
    frame = workload.simulate(rows, seed=0)
    warm, log_likelihood = typical(lambda: ours(workload, frame))
    default = ""
    if workload.nodes == 1:
        ours(workload, workload.simulate(rows // 4, seed=1), gj.Auto())
        default = duration(typical(lambda: ours(workload, frame, gj.Auto()))[0])
    cells, fastest = [], np.inf
    for peer in peers:
        if (result := typical(lambda peer=peer: PEERS[peer](workload, frame))) is None:
            cells.append("")
            continue
        seconds, gap = result[0], result[1] - log_likelihood
        estimated = peer == "gpboost" and workload.second  # its determinant is then a random estimate
        assert gap < AGREEMENT or estimated, f"{peer} found a log likelihood higher by {gap:.3f} on {name}"
        cells.append(duration(seconds) + (f" (log L {gap:+.2f})" if abs(gap) > AGREEMENT else ""))
        fastest = min(fastest, seconds)
    print_row(name, duration(warm), duration(first), default, *cells, f"{fastest / warm:.1f}" if any(cells) else "")


def peak_memory(name: str, rows: int) -> tuple[float, float]:
    seconds, _ = ours(WORKLOADS[name], WORKLOADS[name].simulate(rows, seed=0), gj.Auto())
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    rows, scaled = (
        10 * arguments.rows,
        [name for name in arguments.only if WORKLOADS[name].nodes == 1 and not WORKLOADS[name].second],
    )
    # New processes, and before this one grows: a child inherits its parent's peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        peaks = list(pool.map(peak_memory, scaled, [rows] * len(scaled)))
    print_heading("Workload", "Warm", "First call", "Warm, Auto", *arguments.peers, "Fastest peer / warm")
    for name in arguments.only:
        compare(name, arguments.rows, arguments.peers)
    print(f"\nA whole process with {rows:,} rows, by Auto, compiling included:")
    for name, (seconds, peak) in zip(scaled, peaks, strict=True):
        print(
            f"{name}: {duration(seconds)}, {peak:.2f} GiB at most" + (" MISSED the target of 2 GiB" if peak > 2 else "")
        )


if __name__ == "__main__":
    main()
