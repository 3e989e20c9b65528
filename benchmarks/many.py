"""Many responses and the bootstrap, beside other tools.

python -m benchmarks.many [--only genes cells bootstrap] [--responses 5000] [--replicates 1000]

Each of our first calls runs in a new process, and so includes all compiling. Peers fit one response at a time, so they
are timed on a sample, and their time is scaled up.
"""

import argparse
import importlib.util
import resource
import shutil
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import glmm_jax as gj
from benchmarks.timing import duration, print_heading, print_row

AGREEMENT = 0.05  # in the log likelihood
RIGHT = "~ x + (1 | g)"
CBPP = Path(__file__).parents[1] / "examples" / "data" / "cbpp.csv"


def counts(rows: int, groups: int, responses: int, level: float) -> tuple[pd.DataFrame, sparse.csc_array]:
    """Negative binomial genes, each with its own level, slope, standard deviation and dispersion."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.arange(rows) % groups, "x": rng.normal(size=rows)})
    g, x, columns = frame.g.to_numpy(), frame.x.to_numpy(), []
    for _ in range(responses):
        eta = rng.normal(level, 0.7) + rng.normal(0, 0.3) * x + rng.normal(0, rng.uniform(0.2, 0.8), groups)[g]
        size = rng.uniform(1, 5)
        columns.append(sparse.csc_array(rng.negative_binomial(size, size / (size + np.exp(eta)))[:, None]))
    return frame, sparse.hstack(columns, format="csc")


def twice(run):
    """The seconds of a first and a second call, the result, and the process's peak memory in GiB."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return *seconds, result, peak


def our_many(frame: pd.DataFrame, responses):
    def run() -> np.ndarray:
        fits = gj.glmm_many(RIGHT, frame, responses, "negative_binomial", method=gj.Laplace(), progress=False)
        assert fits.converged.all() and fits.test("x").fdr.notna().all()
        return fits.log_likelihood.to_numpy()

    return twice(run)


def our_bootstrap(replicates: int):
    def run() -> tuple[float, np.ndarray]:
        formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
        fit = gj.glmm(formula, pd.read_csv(CBPP), "binomial", method=gj.Laplace())
        found = fit.bootstrap(replicates, seed=0, progress=False)
        assert found.n_failed == 0
        return fit.log_likelihood, found.replicates.median().to_numpy()

    return twice(run)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def by_glmm(frame: pd.DataFrame, responses: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Seconds for each response, and the log likelihoods."""
    if importlib.util.find_spec("glmm") is None:
        return None
    import glmm

    options = {"reml": False, "satterthwaite": False, "anova_test": "Wald", "nagq": 1}
    columns, began = {name: frame[name].to_numpy() for name in frame}, time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        found = [glmm.fit(columns | {"y": y}, "y" + RIGHT, "negativebinomial", **options).loglik for y in responses.T]
    return (time.perf_counter() - began) / len(found), np.array(found)


def by_bootmer(replicates: int) -> tuple[float, float, np.ndarray, np.ndarray] | None:
    """Seconds for each replicate, the fit's log likelihood, and the replicates' medians and standard deviations."""
    if shutil.which("Rscript") is None:
        return None
    script = f"""
        if (!requireNamespace("lme4", quietly = TRUE)) quit()
        library(lme4); m <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial)
        estimates <- function(m) c(fixef(m), getME(m, "theta"))
        seconds <- system.time(b <- bootMer(m, estimates, {replicates}, seed = 1))[["elapsed"]]
        cat(seconds / {replicates}, logLik(m), apply(b$t, 2, median), apply(b$t, 2, mad))"""
    printed = subprocess.run(["Rscript", "-e", script], check=True, capture_output=True, text=True).stdout
    numbers = np.array(printed.split(), float)
    return (*numbers[:2], *np.split(numbers[2:], 2)) if len(numbers) else None


def report(name: str, first: float, warm: float, peak: float, peer: str, seconds: float | None) -> None:
    cells = ["", "", ""]
    if seconds is not None:
        cells = [f"{duration(seconds)} ({peer})", f"{seconds / first:.1f}", f"{seconds / warm:.1f}"]
    print_row(name, duration(first), duration(warm), f"{peak:.2f} GiB", *cells)


def compare_many(name: str, frame: pd.DataFrame, responses, sample: int) -> None:
    first, warm, ours, peak = in_new_process(our_many, frame, responses)
    seconds = None
    if peer := by_glmm(frame, sparse.csc_array(responses[:, :sample]).toarray().astype(float)):
        seconds, gaps = peer[0] * len(ours), peer[1] - ours[:sample]
        assert gaps.max() < AGREEMENT, f"glmm found a log likelihood higher by {gaps.max():.3f}"
        name += f" (glmm's log L up to {-gaps.min():.2f} lower)" if gaps.min() < -AGREEMENT else ""
    report(name, first, warm, peak, f"glmm, from {sample}", seconds)


def compare_bootstrap(replicates: int, sample: int) -> None:
    first, warm, (log_likelihood, medians), peak = in_new_process(our_bootstrap, replicates)
    seconds = None
    if peer := by_bootmer(sample):
        seconds, noise = peer[0] * replicates, 1.25 * peer[3] * np.sqrt(1 / sample + 1 / replicates)
        assert abs(peer[1] - log_likelihood) < AGREEMENT and (np.abs(peer[2] - medians) < 4 * noise).all()
    report(f"cbpp: the fit and {replicates:,} replicates", first, warm, peak, f"bootMer, from {sample}", seconds)


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["bootstrap", "genes", "cells"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--responses", type=int, default=5000)
    parser.add_argument("--replicates", type=int, default=1000)
    arguments = parser.parse_args()
    print_heading("Workload", "First call", "Warm", "Peak memory", "Peer", "Peer / first call", "Peer / warm")
    if "bootstrap" in arguments.only:
        compare_bootstrap(arguments.replicates, min(arguments.replicates, 300))
    if "genes" in arguments.only:
        frame, responses = counts(400, 50, arguments.responses, level=1.5)
        name = f"{arguments.responses:,} responses, 400 rows in 50 groups"
        compare_many(name, frame, responses.toarray(), min(arguments.responses, 1000))
    if "cells" in arguments.only:
        frame, responses = counts(100_000, 60, max(arguments.responses // 50, 1), level=-2.5)
        filled = responses.nnz / np.prod(responses.shape)
        name = f"{responses.shape[1]} responses, 100,000 rows in 60 groups, {filled:.0%} nonzero"
        compare_many(name, frame, responses, min(responses.shape[1], 5))


if __name__ == "__main__":
    main()
