"""The engine against its speed and memory targets, on whatever device JAX uses.

python -m benchmarks.engine [--subjects 20000] [--only laplace points ragged memory fit]
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import glmm_jax as gj
from benchmarks import models, plain
from benchmarks.models import Workload
from benchmarks.timing import Timing, duration, print_heading, print_row, race

HERE = Path(__file__).parent


def at_least(ratio: float, target: float) -> tuple[str, str]:
    return f"{ratio:.1f}× faster", f"≥ {target:g}" + (" MISSED" if ratio < target else "")


def at_most(ratio: float, target: float) -> tuple[str, str]:
    return f"{ratio:.2f}× the cost", f"≤ {target:g}" + (" MISSED" if ratio > target else "")


def both(timing: Timing) -> str:
    return f"{duration(timing.warm)} ({duration(timing.first)})"


class Case:
    """A workload with its parameters moved by 0.01 from those at which `modes` were found, as within a fit."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.name, self.model, self.data = workload, workload.name, workload.model, workload.grouped()
        self.modes = gj.integrate(self.model, workload.params, self.data).mode
        self.params = jax.tree.map(lambda x: jnp.asarray(x + 0.01), workload.params)

    def rows_by_subject(self):
        return jax.tree.map(lambda x: x.reshape(len(self.modes), -1, *x.shape[1:]), self.data.rows)

    def jitted(self, method, transform=lambda f: f):
        return jax.jit(
            transform(lambda params, data, start: gj.log_marginal(self.model, params, data, method, start=start))
        )

    def call(self, method, transform=lambda f: f):
        return partial(self.jitted(method, transform), self.params, self.data, self.modes)


def laplace(cases: list[Case]) -> None:
    for case in cases:
        baseline = jax.jit(jax.value_and_grad(partial(plain.laplace, case.workload)))
        contenders = {
            "ours": case.call(gj.Laplace(), jax.value_and_grad),
            "plain": partial(baseline, case.params, case.rows_by_subject(), case.modes),
        }
        ours, theirs = race(contenders, rounds=31).values()
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), ours.result, theirs.result)
        name = f"{case.name}: Laplace value and gradient"
        print_row(name, both(ours), "plain JAX", both(theirs), *at_least(theirs.warm / ours.warm, 4))


def points(cases: list[Case]) -> None:
    for case in cases:
        q, rng = case.workload.q, np.random.default_rng(0)
        nodes = 15 if q == 2 else 7
        for method, count in ((gj.Quadrature(nodes), nodes**q), (gj.Importance(1024, jax.random.key(0)), 1024)):
            steps = jnp.asarray(0.1 * rng.normal(size=(count, q)))
            bare = partial(
                jax.jit(partial(plain.bare, case.workload)), case.params, case.rows_by_subject(), case.modes, steps
            )
            contenders = {"bare": bare, "value": case.call(method), "gradient": case.call(method, jax.value_and_grad)}
            bare, value, gradient = race(contenders, rounds=3).values()
            name = f"{case.name}: {type(method).__name__}, {count} points"
            print_row(f"{name}, value", both(value), "bare likelihood", both(bare), *at_most(value.warm / bare.warm, 2))
            print_row(
                f"{name}, with gradient",
                both(gradient),
                "its value",
                both(value),
                *at_most(gradient.warm / value.warm, 3),
            )


def ragged(cases: list[Case]) -> None:
    rows, rng = cases[0].data.n_rows, np.random.default_rng(0)
    shapes = {"mostly small": rng.lognormal(1.2, 1.5, rows), "log-uniform": 10 ** rng.uniform(0, 4, rows)}
    for shape, draws in shapes.items():
        sizes = np.append([1, 10_000], np.clip(draws, 1, 10_000).astype(int))
        sizes = sizes[: np.searchsorted(np.cumsum(sizes), rows) + 1]
        uneven, even = (Case(models.poisson(s)) for s in (sizes, np.full(len(sizes), round(sizes.mean()))))
        contenders = {name: case.call(gj.Laplace(), jax.value_and_grad) for name, case in (("a", uneven), ("b", even))}
        ours, equal = race(contenders, rounds=21).values()
        name = f"{uneven.name}: {len(sizes):,} groups of 1 to 10,000 rows, {shape}"
        print_row(name, both(ours), "equal groups", both(equal), *at_most(ours.warm / equal.warm, 2))


def memory(cases: list[Case]) -> None:
    case = cases[0]
    for few, many in ((gj.Quadrature(7), gj.Quadrature(255)), (gj.Importance(64), gj.Importance(65_536))):
        programs = [case.jitted(m, jax.value_and_grad).lower(case.params, case.data, case.modes) for m in (few, many)]
        small, large = (program.compile().memory_analysis().temp_size_in_bytes / 2**20 for program in programs)
        name = f"{case.name}: working memory of a gradient, {many}"
        print_row(name, f"{large:.1f} MiB", str(few), f"{small:.1f} MiB", *at_most(large / small, 1.05))


def fit(cases: list[Case]) -> None:
    case = cases[1]
    run = partial(gj.fit, case.model, case.workload.start, case.data, progress=False)
    (ours,) = race({"ours": partial(run, gj.Laplace())}, rounds=3).values()
    wall, cpu = time.perf_counter(), time.process_time()
    run(gj.Laplace())
    cores = (time.process_time() - cpu) / (time.perf_counter() - wall)
    name = f"{case.name}: whole fit with standard errors"
    print_row(f"{name}, cores busy", f"{cores:.1f}", "", "", "", "")
    (default,) = race({"ours": run}, rounds=1).values()
    if shutil.which("Rscript") is None:
        for label, timing in (("Laplace", ours), (f"Auto ({default.result.method})", default)):
            print_row(f"{name}, {label}", both(timing), "TMB", "needs R", "", "")
        return
    tmb = fit_by_tmb(case.workload)
    assert abs(tmb.result - ours.result.log_likelihood) < 1e-2, (tmb.result, ours.result.log_likelihood)
    print_row(f"{name}, Laplace", both(ours), "TMB", both(tmb), *at_least(tmb.warm / ours.warm, 15))
    print_row(
        f"{name}, Auto ({default.result.method})",
        both(default),
        "TMB, Laplace",
        both(tmb),
        f"{tmb.warm / default.warm:.1f}× faster",
        "",
    )


def fit_by_tmb(workload: Workload) -> Timing:
    start = np.hstack([workload.start[name] for name in ("mu", "log_sd", "log_sigma")])
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "oral_pk.cpp", folder)
        pd.DataFrame(workload.rows).assign(subject=workload.labels).to_csv(Path(folder) / "rows.csv", index=False)
        command = ["Rscript", str(HERE / "oral_pk.R"), *map(str, start)]
        printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    setup, fitting, log_likelihood = map(float, printed.split()[-3:])
    return Timing(setup + fitting, fitting, log_likelihood)


def main() -> None:
    parts = {part.__name__: part for part in (laplace, points, ragged, memory, fit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=20_000)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    cases = [Case(models.poisson(np.full(arguments.subjects, 10))), Case(models.oral_pk(arguments.subjects))]
    print_heading("Task", "Warm (first call)", "Against", "Warm (first call)", "Ratio", "Target")
    for name in arguments.only:
        parts[name](cases)


if __name__ == "__main__":
    main()
