"""Everything that follows from a fit: the CPU time of a first and a later call, and what each compiles.

python -m benchmarks.post_fit [--only binary gaussian] [--rows 2000 200000] [--tasks predict residuals]
"""

import argparse
import gc
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import glmm_jax as gj
from benchmarks.timing import duration, print_heading, print_row
from benchmarks.workloads import FIXED, WORKLOADS

AT = {"x1": [-1, 0, 1]}


def save_and_load(fit: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder) / "model.fit")
        return gj.load(path) if hasattr(fit, "formula") else gj.load(path, fit.model)


TASKS: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "summary": lambda fit, frame: str(fit.summary()),
    "confint": lambda fit, frame: fit.confint(),
    "coef_table": lambda fit, frame: fit.coef_table(),
    "anova": lambda fit, frame: fit.anova(),
    "derive": lambda fit, frame: fit.derive(lambda params: np.exp(params["coef"]["x1"])),
    "compare": lambda fit, frame: gj.compare(fit.smaller, fit),
    "confint by profile, an SD": lambda fit, frame: fit.confint("profile", parameters="sd.Intercept | g"),
    "profile, a slope": lambda fit, frame: fit.profile("x1"),
    "sandwich": lambda fit, frame: fit.sandwich_covariance,
    "influence, 30 refits": lambda fit, frame: fit.influence(),
    "random_effects": lambda fit, frame: fit.random_effects,
    "random_effects_sd": lambda fit, frame: fit.random_effects_sd,
    "effects_for, 100 rows": lambda fit, frame: fit.effects_for(frame[:100].assign(g=-1 - frame.g)),
    "predict": lambda fit, frame: fit.predict(frame),
    "predict, marginal": lambda fit, frame: fit.predict(frame, "marginal"),
    "predict, confidence": lambda fit, frame: fit.predict(frame, interval="confidence"),
    "predict, prediction, 100 rows": lambda fit, frame: fit.predict(frame[:100], interval="prediction"),
    "marginal_means": lambda fit, frame: fit.marginal_means("x1", at=AT, effects="marginal"),
    "pairwise": lambda fit, frame: fit.pairwise("x1", at=AT),
    "icc and r_squared": lambda fit, frame: (fit.icc, fit.r_squared),
    "simulate, 10 sets": lambda fit, frame: fit.simulate(10, seed=0),
    "residuals, Pearson": lambda fit, frame: fit.residuals("pearson"),
    "residuals, quantile": lambda fit, frame: fit.residuals(),
    "check_dispersion, 40 sets": lambda fit, frame: fit.check_dispersion(40),
    "save and load": lambda fit, frame: save_and_load(fit),
}
BY_HAND: dict[str, Callable[[Any, pd.DataFrame], Any]] = {
    "derive": lambda fit, frame: fit.derive(lambda params: np.exp(params["beta"][1])),
    "confint by profile, an SD": lambda fit, frame: fit.confint("profile", parameters="sd"),
    "profile, a slope": lambda fit, frame: fit.profile("beta[1]"),
    "predict": lambda fit, frame: fit.predict(mean=chance),
    "predict, marginal": lambda fit, frame: fit.predict(effects="marginal", mean=chance),
    "predict, confidence": lambda fit, frame: fit.predict(mean=chance, interval="confidence"),
}
FORMULAS_ONLY = ("coef_table", "anova", "effects_for", "predict, prediction", "marginal_means", "pairwise", "icc")
compiled: list[str] = []


def chance(params: Any, b: Any, row: Any) -> Any:
    return jax.nn.sigmoid(row["x"] @ params["beta"] + b)


def fit_by_hand(frame: pd.DataFrame, columns: list[str]) -> Any:
    """The binary workload."""
    model = gj.Model(
        lambda params, b, row: jax.nn.log_sigmoid((2 * row["y"] - 1) * (row["x"] @ params["beta"] + b)),
        lambda params, b: norm.logpdf(b, 0.0, params["sd"]),
        effects=0.0,
        concave=True,
    )
    sampler = gj.Sampler(
        "y",
        lambda key, params, b, row: 1.0 * jax.random.bernoulli(key, chance(params, b, row)),
        lambda key, params: params["sd"] * jax.random.normal(key),
    )
    x = np.column_stack([np.ones(len(frame)), frame[columns]])
    data, start = gj.group({"x": x, "y": frame.y.to_numpy(float)}, frame.g), {"beta": np.zeros(x.shape[1]), "sd": 1.0}
    return gj.fit(model, start, data, constraints={"sd": gj.positive}, sampler=sampler)


def fitted(name: str, frame: pd.DataFrame, columns: list[str]) -> Any:
    if name == "by_hand":
        return fit_by_hand(frame, columns)
    formula = WORKLOADS[name].formula.replace(" + ".join(FIXED), " + ".join(columns))
    return gj.glmm(formula, frame, WORKLOADS[name].family)


def count_compilation(event: str, _: float, **facts: Any) -> None:
    if event.endswith("backend_compile_duration"):
        compiled.append(facts["fun_name"])


def measured(run: Callable[[], Any]) -> tuple[str, Any]:
    gc.collect()
    began, before = time.process_time(), len(compiled)
    result = run()
    count = len(compiled) - before
    return duration(time.process_time() - began) + f" [{count}]" * bool(count), result


def column(name: str, rows: int, tasks: list[str]) -> list[str]:
    """The later call is on a new fit, so that it finds compiled code and no stored result."""
    workload, cells = WORKLOADS.get(name, WORKLOADS["binary"]), dict[str, list[str]]()
    functions, lacking = (TASKS | BY_HAND, FORMULAS_ONLY) if name == "by_hand" else (TASKS, ())
    lacking += ("sandwich", "influence") * (name == "crossed")  # it has no independent subjects
    for seed in range(2):
        frame = workload.simulate(rows, seed)
        cell, fit = measured(partial(fitted, name, frame, FIXED))
        cells.setdefault("fit", []).append(cell)
        if "compare" in tasks:
            fit.smaller = fitted(name, frame, FIXED[:-1])
        for task in tasks:
            cell = "" if task.startswith(lacking) else measured(partial(functions[task], fit, frame))[0]
            cells.setdefault(task, []).append(cell)
    return ["" if not first else f"{later} ({first})" for first, later in cells.values()]


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [k for k, w in WORKLOADS.items() if w.nodes == 1]
    parser.add_argument(
        "--only", nargs="+", choices=[*names, "by_hand"], default=["binary", "ragged_nb", "gaussian", "by_hand"]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[2000, 200_000])
    parser.add_argument("--tasks", nargs="+", default=[""], help="the beginnings of their names")
    arguments = parser.parse_args()
    tasks = [task for task in TASKS if task.startswith(tuple(arguments.tasks))]
    cases = [(name, rows) for name in arguments.only for rows in arguments.rows]
    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    with warnings.catch_warnings(action="ignore", category=gj.FitWarning):
        columns = [column(*case, tasks) for case in cases]
    print("CPU time of a later call (and of the first); [n] counts compilations. Columns share compiled code.")
    print_heading("Task", *(f"{name}, {rows:,} rows" for name, rows in cases))
    for row in zip(["fit", *tasks], *columns, strict=True):
        print_row(*row)


if __name__ == "__main__":
    main()
