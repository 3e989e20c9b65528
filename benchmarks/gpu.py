"""A GPU against one CPU core of the same machine: the same results, and how much sooner.

python -m benchmarks.gpu [--subjects 1000000] [--sample 20000] [--responses 1200]

The core works meanwhile in its own process, on a sample of the subjects, and its times are scaled up. Without a GPU
both sides run on the CPU. The exit code is 1 if any result differs by more than its tolerance. It needs Linux.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import glmm_jax as gj
from benchmarks import many
from benchmarks.models import counts
from benchmarks.scale import value_and_gradient
from benchmarks.timing import duration, print_heading, print_row, race

ROWS, DRAWS = 10, 1024
SAMPLING = gj.Importance(DRAWS)
SAMPLED, SINGLE, BARE = "Importance, 1,024 draws", "Importance, float32 against float64", "Bare likelihood"
METHODS = {"Laplace": gj.Laplace(), "Quadrature, 15 nodes": gj.Quadrature(15), SAMPLED: SAMPLING}
VALUE, FIT, MANY = "Importance, value alone", "Fit by Auto", "glmm_many"
TOLERANCES = dict.fromkeys([*METHODS, VALUE], 1e-10) | {FIT: 1e-6, MANY: 1e-6, SINGLE: 1e-4}


def contenders(workload, data, responses: int | None):
    """Functions that each return a vector of results."""

    def flat(function):
        return lambda: np.hstack(jax.tree.leaves(jax.device_get(function(workload.params, data))))

    def fit():
        found = gj.fit(workload.model, workload.start, data, progress=False)
        return np.append(found.entries.values, found.log_likelihood)

    def fit_many():
        fits = gj.glmm_many(many.RIGHT, frame, genes, "negative_binomial", method=gj.Laplace(), progress=False)
        return fits.log_likelihood.to_numpy()

    found = {name: flat(value_and_gradient(workload, method)) for name, method in METHODS.items()}
    found[VALUE] = flat(jax.jit(lambda params, data: gj.log_marginal(workload.model, params, data, SAMPLING)))
    if responses is None:
        return found | {FIT: fit}
    frame, genes = many.counts(400, 50, responses, 1.0)
    return found | {FIT: fit, MANY: fit_many}


def on_one_core(subjects: int, responses: int):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    workload = counts(subjects, ROWS)
    return race(contenders(workload, workload.grouped(), responses), 1)


def bare_likelihood(workload, data):
    """The user's two functions at as many points around the same modes, summed: no search, draws or weights."""
    rows = jax.tree.map(lambda x: x.reshape(-1, ROWS, *x.shape[1:]), data.rows)
    modes = gj.integrate(workload.model, workload.params, data).mode

    def h(params, b, own):
        terms = jax.vmap(partial(workload.log_likelihood, params, b))(own)
        return terms.sum() + workload.log_density(params, b)

    @jax.jit
    def total(params, modes, rows):
        def add(heights, step):
            return heights + jax.vmap(partial(h, params))(modes + step, rows), None

        return lax.scan(add, jnp.zeros(len(modes)), jnp.linspace(-1, 1, DRAWS))[0].sum()

    return lambda: total(workload.params, modes, rows)


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.max(np.abs(found - expected) / np.maximum(np.abs(expected), 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"subjects": 1_000_000, "sample": 20_000, "responses": 1200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes, began, cores = parser.parse_args(), time.perf_counter(), sorted(os.sched_getaffinity(0))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        os.sched_setaffinity(0, cores[:1])  # the new process inherits it
        waiting = pool.submit(on_one_core, sizes.sample, sizes.responses)
        os.sched_setaffinity(0, cores[1:] or cores)
        jax.config.update("jax_enable_x64", True)

        sample, whole = counts(sizes.sample, ROWS), counts(sizes.subjects, ROWS)
        checks = {name: run() for name, run in contenders(sample, sample.grouped(), None).items()}
        core = waiting.result()

    data, single = whole.grouped(), gj.group(whole.rows, whole.labels, dtype=np.float32)
    runs = {BARE: bare_likelihood(whole, data)} | contenders(whole, data, sizes.responses)
    runs |= {SINGLE: contenders(whole, single, None)[SAMPLED], MANY: runs.pop(MANY)}
    title, timings, failed = f"{sizes.subjects:,} subjects of {ROWS} rows", {}, []
    print_heading(title, "First call", "Later", "One core, scaled up", "Speed-up", "Relative difference", "Tolerance")
    for name, run in runs.items():  # each row is complete when printed, in case a time limit ends the run
        timings |= race({name: run}, 1 if name in (FIT, MANY) else 3)
        timing, speed, error = timings[name], ["", ""], None
        if name in core:
            seconds = core[name].warm * (1 if name == MANY else sizes.subjects / sizes.sample)
            speed = [duration(seconds), f"{seconds / timing.warm:.3g}"]
            error = difference(checks.get(name, timing.result), core[name].result)
        elif name == SINGLE:
            error = np.linalg.norm(timing.result - timings[SAMPLED].result) / np.linalg.norm(timings[SAMPLED].result)
        check = ["", ""] if error is None else [f"{error:.1e}", f"{TOLERANCES[name]:.0e}"]
        print_row(name, duration(timing.first), duration(timing.warm), *speed, *check)
        if error is not None and not error <= TOLERANCES[name]:
            failed.append(name)
    print(f"\nImportance sampling takes {timings[VALUE].warm / timings[BARE].warm:.2f} bare likelihoods.")
    print(f"The methods' times are for a value and a gradient. All this took {duration(time.perf_counter() - began)}.")
    if failed:
        sys.exit(f"Results differ: {', '.join(failed)}")


if __name__ == "__main__":
    main()
