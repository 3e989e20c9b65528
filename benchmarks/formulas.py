"""`gj.glmm` beside other tools, from data frame to standard errors.

python -m benchmarks.formulas [--rows 200000] [--only binary slopes] [--peers glmm gpboost] [--chart speed.png]
"""

import argparse
from typing import NamedTuple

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


class Standing(NamedTuple):
    """Warm seconds."""

    same_rule: float
    default: float | None
    peer: str
    fastest_peer: float


def compare(name: str, rows: int, peers: list[str]) -> Standing:
    """Contenders take turns. Each has the median of five runs, or of one where a run is slow."""
    workload = WORKLOADS[name]
    first, _ = ours(workload, workload.simulate(rows, seed=1))
    frame = workload.simulate(rows, seed=0)
    contenders = {"warm": lambda: ours(workload, frame)}
    if workload.nodes == 1:
        ours(workload, workload.simulate(rows // 4, seed=1), gj.Auto())
        contenders["default"] = lambda: ours(workload, frame, gj.Auto())
    contenders |= {peer: lambda peer=peer: PEERS[peer](workload, frame) for peer in peers}
    runs = {key: [result] for key, run in contenders.items() if (result := run()) is not None}
    for _ in range(4):
        for key, results in runs.items():
            results += [contenders[key]()] if results[0][0] < 4 else []
    seconds = {key: float(np.median([taken for taken, _ in results])) for key, results in runs.items()}
    cells = {key: duration(taken) for key, taken in seconds.items()}
    for peer in (found := [peer for peer in peers if peer in runs]):
        gap = runs[peer][0][1] - runs["warm"][0][1]
        estimated = peer == "gpboost" and workload.second  # its determinant is then a random estimate
        assert gap < AGREEMENT or estimated, f"{peer} found a log likelihood higher by {gap:.3f} on {name}"
        cells[peer] += f" (log L {gap:+.2f})" if abs(gap) > AGREEMENT else ""
    fastest = min(found, key=seconds.get, default="")
    ratio = f"{seconds[fastest] / seconds['warm']:.1f}" if fastest else ""
    others = (cells.get(key, "") for key in ("default", *peers))
    print_row(name, cells["warm"], duration(first), *others, ratio, f"{workload.target:g}")
    return Standing(seconds["warm"], seconds.get("default"), fastest, seconds.get(fastest, np.nan))


def draw(standings: dict[str, Standing], rows: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.55 * len(standings)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(standings))
    for shift, field, label, colour in [
        (-0.27, "same_rule", "glmm_jax, same rule", "#08519c"),
        (0, "default", "glmm_jax, default (Auto)", "#6baed6"),
        (0.27, "fastest_peer", "fastest other tool", "#969696"),
    ]:
        seconds = [getattr(standing, field) or np.nan for standing in standings.values()]
        tools = [f" ({standing.peer})" * (field == "fastest_peer") for standing in standings.values()]
        texts = [duration(s) + tool if np.isfinite(s) else "" for s, tool in zip(seconds, tools, strict=True)]
        axes.bar_label(axes.barh(places + shift, seconds, 0.26, label=label, color=colour), texts, padding=3, size=8)
    axes.set_yticks(places, [WORKLOADS[name].title for name in standings])
    axes.set(xscale="log", xlim=(0.01, 100), xlabel=f"Seconds for {rows:,} rows, once compiled (log scale)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", help="a file to draw the times in")
    arguments = parser.parse_args()
    print_heading("Workload", "Warm", "First call", "Warm, Auto", *arguments.peers, "Fastest peer / warm", "Target")
    standings = {name: compare(name, arguments.rows, arguments.peers) for name in arguments.only}
    if arguments.chart:
        draw(standings, arguments.rows, arguments.chart)


if __name__ == "__main__":
    main()
