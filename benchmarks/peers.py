"""Other tools' maximum-likelihood fits with standard errors. Each returns its seconds and its log likelihood, or None
if it is not installed or does not fit that model."""

import importlib.util
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.workloads import FIXED, Workload

Result = tuple[float, float] | None


def timed(fit: Callable[[], float]) -> Result:
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        log_likelihood = fit()
    return time.perf_counter() - began, log_likelihood


def by_glmm(workload: Workload, frame: pd.DataFrame) -> Result:
    if importlib.util.find_spec("glmm") is None:
        return None
    import glmm

    # Without its extra tests, which would cost it refits.
    options = {"reml": False, "satterthwaite": False, "anova_test": "Wald", "nagq": workload.nodes}
    columns = {name: frame[name].to_numpy() for name in frame}
    return timed(lambda: glmm.fit(columns, workload.formula, workload.family.replace("_", ""), **options).loglik)


def by_gpboost(workload: Workload, frame: pd.DataFrame) -> Result:
    # It has neither quadrature nor correlated slopes.
    if importlib.util.find_spec("gpboost") is None or workload.nodes > 1 or workload.slope:
        return None
    import gpboost

    def fit() -> float:
        likelihood = {"binomial": "bernoulli_logit"}.get(workload.family, workload.family)
        model = gpboost.GPModel(group_data=frame.filter(["g", "h"]).to_numpy(), likelihood=likelihood)
        model.fit(y=frame["y"].to_numpy(), X=np.column_stack([np.ones(len(frame)), frame[FIXED]]))
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return timed(fit)


def in_r(package: str, call: str, frame: pd.DataFrame) -> Result:
    if shutil.which("Rscript") is None:
        return None
    script = f"""
        if (!requireNamespace("{package}", quietly = TRUE)) quit()
        library({package}); d <- read.csv("rows.csv")
        seconds <- system.time({{m <- {call}; vcov(m)}})[["elapsed"]]
        cat(sprintf("%.6f", c(seconds, logLik(m))))"""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(Path(folder) / "rows.csv", index=False)
        printed = subprocess.run(["Rscript", "-e", script], cwd=folder, check=True, capture_output=True, text=True)
    numbers = [float(word) for word in printed.stdout.split()[-2:]]
    return (numbers[0], numbers[1]) if numbers else None


def by_lme4(workload: Workload, frame: pd.DataFrame) -> Result:
    # Its quadrature is for scalar effects, and its negative binomial is a slow loop around glmer.
    if (workload.nodes > 1 and workload.slope) or workload.family == "negative_binomial":
        return None
    if workload.family == "gaussian":
        return in_r("lme4", f"lmer({workload.formula}, d, REML = FALSE)", frame)
    return in_r("lme4", f"glmer({workload.formula}, d, {workload.family}, nAGQ = {workload.nodes})", frame)


def by_glmmtmb(workload: Workload, frame: pd.DataFrame) -> Result:
    family = {"negative_binomial": "nbinom2"}.get(workload.family, workload.family)
    return None if workload.nodes > 1 else in_r("glmmTMB", f"glmmTMB({workload.formula}, d, {family})", frame)


PEERS = {"glmm": by_glmm, "gpboost": by_gpboost, "lme4": by_lme4, "glmmTMB": by_glmmtmb}
