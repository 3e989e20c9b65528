"""Predicting a million rows beside fitting them; or, with --calibration, coverage and residuals under true models.

python -m benchmarks.prediction [--rows 1000000] [--only binary slopes]
python -m benchmarks.prediction --calibration [--replicates 300]
python -m benchmarks.prediction --checks [--replicates 300]
"""

import argparse

import numpy as np
import pandas as pd
from scipy import special, stats

import glmm_jax as gj
from benchmarks.timing import duration, print_heading, print_row, race
from benchmarks.workloads import WORKLOADS

TASKS = {
    "Conditional": lambda fit, frame: fit.predict(frame),
    "Marginal": lambda fit, frame: fit.predict(frame, "marginal"),
    "Marginal means": lambda fit, frame: fit.marginal_means("x1", at={"x1": [-1, 0, 1]}, effects="marginal"),
    "Conditional, with intervals": lambda fit, frame: fit.predict(frame, interval="confidence"),
    "Marginal, with intervals": lambda fit, frame: fit.predict(frame, "marginal", interval="confidence"),
}


def speed(name: str, rows: int) -> None:
    """Each cell is the warm time, then the first call's. The target is for the first three tasks together."""
    workload = WORKLOADS[name]
    frame, fits = workload.simulate(rows, seed=0), {}
    contenders = {"Fit": lambda: fits.update(last=gj.glmm(workload.formula, frame, workload.family, progress=False))}
    contenders |= {title: lambda task=task: len(task(fits["last"], frame)) for title, task in TASKS.items()}
    fit, *timings = race(contenders, rounds=3).values()
    share = sum(timing.warm for timing in timings[:3]) / fit.warm
    cells = [f"{duration(timing.warm)} ({duration(timing.first)})" for timing in (fit, *timings)]
    print_row(name, *cells, f"{share:.2f}" + " MISSED the target of 1" * (share > 1))


def calibration(family: str, replicates: int) -> None:
    """100 groups of 6 rows. The truth is known for each row's own mean, and for the marginal mean at x = 1."""
    rng, g = np.random.default_rng(0), np.arange(600) // 6
    inverse, draw = {
        "binomial": (special.expit, lambda mean: rng.binomial(1, mean)),
        "poisson": (np.exp, rng.poisson),
        "gaussian": (np.asarray, rng.normal),
    }[family]
    marginal, records, pooled = stats.norm(0.7, 1).expect(inverse, lb=-12, ub=14), [], []

    def covered(table: pd.DataFrame, truth: np.ndarray) -> float:
        return ((table["lower"] <= truth) & (truth <= table["upper"])).mean()

    for seed in range(replicates):
        x = rng.normal(size=len(g))
        means = inverse(0.2 + 0.5 * x + rng.normal(size=100)[g])
        fit = gj.glmm("y ~ x + (1 | g)", {"g": g, "x": x, "y": draw(means)}, family)
        pooled.append(fit.residuals(seed=seed))
        records.append(
            [
                covered(fit.predict(interval="confidence"), means),
                covered(fit.predict({"x": [1.0]}, "marginal", interval="confidence"), marginal),
                stats.kstest(pooled[-1], "uniform").pvalue < 0.05,
            ]
        )
    uniformity = stats.kstest(np.concatenate(pooled), "uniform")
    shares = [f"{share:.1%}" for share in np.mean(records, axis=0)]
    print_row(family, *shares, f"{uniformity.statistic:.4f} (p = {uniformity.pvalue:.2f})")


def checks(replicates: int) -> None:
    """How often the checks reject a Poisson model at 5%, in 40 groups of 6 rows."""
    rng, g = np.random.default_rng(0), np.arange(240) // 6
    truths = {
        "Poisson": rng.poisson,
        "Negative binomial, theta 8": lambda means: rng.negative_binomial(8, 8 / (8 + means)),
        "Poisson with 10% more zeros": lambda means: rng.poisson(means) * (rng.random(len(g)) > 0.1),
    }
    print_heading("Truth", "Dispersion rejected", "Zeros rejected")
    for name, draw in truths.items():
        p_values = []
        for seed in range(replicates):
            x = rng.normal(size=len(g))
            y = draw(np.exp(0.2 + 0.5 * x + rng.normal(size=40)[g]))
            fit = gj.glmm("y ~ x + (1 | g)", {"g": g, "x": x, "y": y}, "poisson", method=gj.Laplace())
            p_values.append([check(400, seed)["p_value"] for check in (fit.check_dispersion, fit.check_zeros)])
        print_row(name, *(f"{share:.0%}" for share in np.mean(np.less(p_values, 0.05), axis=0)))


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [k for k, w in WORKLOADS.items() if w.nodes == 1]
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--calibration", action="store_true")
    parser.add_argument("--checks", action="store_true")
    parser.add_argument("--replicates", type=int, default=300)
    arguments = parser.parse_args()
    if arguments.checks:
        checks(arguments.replicates)
        return
    if arguments.calibration:
        alarms = "Residuals rejected at 5%", "Pooled residuals, KS distance"
        print_heading("Family", "Conditional covered", "Marginal covered", *alarms)
        for family in "binomial", "poisson", "gaussian":
            calibration(family, arguments.replicates)
        return
    print_heading("Workload", "Fit", *TASKS, "Predicting / fitting")
    for name in arguments.only:
        speed(name, arguments.rows)


if __name__ == "__main__":
    main()
