"""Large problems on a CPU. Each measurement has a process of its own, whose peak memory includes the data.

python -m benchmarks.scale [--only million rows devices streaming] [--fraction 0.01]

`--fraction` shrinks every size, for a trial, and leaves the picture in docs/images alone. It needs Linux.
"""

import argparse
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import jax
import numpy as np

import glmm_jax as gj
from benchmarks.models import counts
from benchmarks.timing import duration, print_heading, print_row, race

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "scaling.png"


def in_new_process(function, *arguments, cores=None):
    """On the first `cores` of this process's cores, which the new one inherits."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.sched_setaffinity(0, allowed)


def memory(field: str = "VmHWM") -> float:
    """In GiB: the peak resident size, or another field of the process's status."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) / 2**20


@contextmanager
def watching_heap():
    """Samples of resident memory without mapped files' pages, which the system can drop whenever it needs room."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.append(memory("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def value_and_gradient(workload, method):
    return jax.jit(jax.value_and_grad(lambda params, data: gj.log_marginal(workload.model, params, data, method)))


def sampled_once(subjects: int):
    jax.config.update("jax_enable_x64", True)
    workload = counts(subjects, 5)
    data, began = workload.grouped(), time.perf_counter()
    value, gradient = value_and_gradient(workload, gj.Importance(1024))(workload.params, data)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((value, gradient)))
    return time.perf_counter() - began, memory()


def million(fraction: float) -> None:
    subjects = int(1e6 * fraction)
    seconds, peak = in_new_process(sampled_once, subjects)
    print_heading("Subjects of 5 rows", "Value and gradient, 1,024 draws, with compiling", "Peak memory")
    print_row(f"{subjects:,}", duration(seconds), f"{peak:.2f} GiB")


def fitted(rows: int):
    """A first fit compiles, so it is made on few rows in tiles of the same shape."""

    def fit(workload):
        began = time.perf_counter()
        assert gj.fit(workload.model, workload.start, workload.grouped(), gj.Laplace(), progress=False).converged
        return time.perf_counter() - began

    fit(counts(min(rows // 10, 2000), 10))
    before = memory()
    return fit(counts(rows // 10, 10)), memory(), before


def growth(fraction: float) -> None:
    sizes = sorted({max(int(rows * fraction), 1000) for rows in (1e4, 1e5, 1e6, 3e6, 1e7)})
    seconds, peaks, idle = np.transpose([in_new_process(fitted, rows) for rows in sizes])
    print_heading("Rows", "Grouping and a Laplace fit", "For a million rows", "Peak memory", "Above a small fit's")
    for rows, took, peak, base in zip(sizes, seconds, peaks, idle, strict=True):
        print_row(f"{rows:,}", duration(took), duration(took * 1e6 / rows), f"{peak:.2f} GiB", f"{peak - base:.3f} GiB")
    plot(np.array(sizes), seconds, peaks, PICTURE if fraction == 1 else Path(tempfile.gettempdir()) / PICTURE.name)


def plot(sizes: np.ndarray, seconds: np.ndarray, peaks: np.ndarray, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.loglog(sizes, seconds, "o-", label="Grouping and fit")
    left.loglog(sizes, seconds[-1] * sizes / sizes[-1], ":", color="gray", label="Proportional to rows")
    left.set(xlabel="Rows", ylabel="Seconds")
    left.legend(frameon=False)
    right.plot(sizes / 1e6, peaks, "o-")
    right.set(xlabel="Rows, millions", ylabel="Peak memory, GiB", ylim=0)
    figure.savefig(path, dpi=100)
    print(f"\nWrote {path}")


def on_devices(n_devices: int, subjects: int):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", n_devices)
    workload = counts(subjects, 10)
    data = gj.group(workload.rows, workload.labels, devices=jax.devices() if n_devices > 1 else None)
    methods = {"Laplace": gj.Laplace(), "15 nodes": gj.Quadrature(15)}
    functions = {name: value_and_gradient(workload, method) for name, method in methods.items()}
    timings = race({name: lambda f=f: f(workload.params, data) for name, f in functions.items()}, 7)
    return {name: (timing.warm, float(timing.result[0])) for name, timing in timings.items()}


def devices(fraction: float) -> None:
    subjects = int(2e5 * fraction)
    one, two = (in_new_process(on_devices, n, subjects, cores=n) for n in (1, 2))
    print_heading(f"Value and gradient, {subjects:,} subjects", "One core", "Two devices on two cores", "Ratio")
    for name in one:
        np.testing.assert_allclose(two[name][1], one[name][1], rtol=1e-10)
        print_row(name, duration(one[name][0]), duration(two[name][0]), f"{one[name][0] / two[name][0]:.2f}")


def from_files(folder: Path, stream: bool):
    files = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("x", "y", "labels")}
    labels, small = files.pop("labels"), counts(2000, 10, files["x"].shape[1])
    gj.fit(small.model, small.start, small.grouped(), gj.Laplace())
    with watching_heap() as samples:
        began = time.perf_counter()
        fit = gj.fit(small.model, small.start, gj.group(files, labels, stream=stream), gj.Laplace(), progress=False)
    return time.perf_counter() - began, max(samples), fit.log_likelihood


def streaming(fraction: float) -> None:
    workload = counts(int(3e5 * fraction), 10, 16)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", workload.rows["x"].astype(np.float32))
        np.save(f"{folder}/y.npy", workload.rows["y"].astype(np.int16))
        np.save(f"{folder}/labels.npy", workload.labels)
        resident, streamed = (in_new_process(from_files, Path(folder), stream) for stream in (False, True))
    np.testing.assert_allclose(streamed[2], resident[2], rtol=1e-10)
    print_heading(
        f"{len(workload.labels):,} rows of 16 columns", "Grouping and a Laplace fit", "Peak memory, less files"
    )
    for name, (seconds, peak, _) in {"Resident": resident, "Streamed": streamed}.items():
        print_row(name, duration(seconds), f"{peak:.2f} GiB")


def main() -> None:
    parts = {"million": million, "rows": growth, "devices": devices, "streaming": streaming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--fraction", type=float, default=1.0)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments.fraction)
        print()


if __name__ == "__main__":
    main()
