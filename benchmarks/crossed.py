"""Large crossed designs: InstEval beside lme4, and the memory of a million rows.

python -m benchmarks.crossed  # InstEval needs R with lme4, which also supplies its data
"""

import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from io import StringIO
from multiprocessing import get_context

import numpy as np
import pandas as pd

import glmm_jax as gj
from benchmarks.formulas import AGREEMENT
from benchmarks.peers import in_r, timed
from benchmarks.timing import duration, typical

INSTEVAL = "y ~ service + (1 | s) + (1 | d) + (1 | dept)"


def insteval() -> None:
    script = "write.csv(lme4::InstEval, row.names = FALSE)"
    frame = pd.read_csv(StringIO(subprocess.check_output(["Rscript", "-e", script], text=True)))
    for reml in (False, True):

        def ours(reml: bool = reml) -> tuple[float, float]:
            return timed(lambda: gj.glmm(INSTEVAL, frame, reml=reml, progress=False).log_likelihood)

        first, (warm, value) = ours()[0], typical(ours)
        seconds, theirs = in_r("lme4", f"lmer({INSTEVAL}, d, REML = {str(reml).upper()})", frame)
        assert abs(value - theirs) < AGREEMENT
        print(
            f"InstEval by {'REML' if reml else 'ML'}: {duration(warm)} warm, {duration(first)} at first; "
            f"lme4 {duration(seconds)}, {seconds / warm:.1f} times as long (the target is 2)"
        )


def million_rows() -> str:
    rng, rows = np.random.default_rng(0), 1_000_000
    g, h, x = np.arange(rows) // 20, rng.integers(2000, size=rows), rng.normal(size=rows)
    eta = 0.5 * x + 0.8 * rng.normal(size=50_000)[g] + 0.5 * rng.normal(size=2000)[h]
    frame = pd.DataFrame({"g": g, "h": h, "x": x, "y": rng.binomial(1, 1 / (1 + np.exp(-eta)))})
    began = time.perf_counter()
    assert gj.glmm("y ~ x + (1 | g) + (1 | h)", frame, "binomial", progress=False).converged
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return f"{duration(time.perf_counter() - began)} with compiling, {peak:.2f} GiB at most (the target is 4)"


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print("A million binary rows, 50,000 by 2,000 levels:", pool.submit(million_rows).result())
    if shutil.which("Rscript"):
        insteval()
