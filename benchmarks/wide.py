"""Every family and covariance structure by Laplace, from data frame to standard errors, beside glmmTMB if R has it.

python -m benchmarks.wide [--parts families covariances real] [--only WORD ...] [--rows 50000] [--data FOLDER] [--no-r]

The real part needs FOLDER/cases.json, a list of models on the tables FOLDER/data/NAME.csv. Times are CPU times, summed
over the cores, unless --wall is given.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import special, stats

import glmm_jax as gj
from benchmarks.timing import duration, print_heading, print_row

_R_FAMILIES = {
    "student_t": "t_family",
    "beta": "beta_family",
    "beta_binomial": "betabinomial",
    "gamma": "Gamma",
    "negative_binomial": "nbinom2",
    "negative_binomial1": "nbinom1",
    "truncated_negative_binomial": "truncated_nbinom2",
    "truncated_negative_binomial1": "truncated_nbinom1",
}


class Case(NamedTuple):
    name: str
    formula: str
    frame: pd.DataFrame
    options: dict[str, Any]


def _predictors(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    x = rng.normal(size=(rows, 4))
    frame = pd.DataFrame(x, columns=["x1", "x2", "x3", "x4"])
    return frame.assign(g=np.arange(rows) // 10, eta=0.3 + x @ [0.5, -0.3, 0.2, 0.1])


def families(rows: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    frame = _predictors(rows, rng)
    eta = (frame.eta + 0.6 * rng.normal(size=rows)[frame.g]).to_numpy()
    mean, p, kept = np.exp(eta), special.expit(eta), rng.uniform(size=rows) > 0.25
    poisson, size_two = stats.poisson(mean), stats.nbinom(2, 2 / (2 + mean))
    tail = rng.uniform(size=rows)
    counts = {"poisson": poisson, "negative_binomial": size_two, "negative_binomial1": stats.nbinom(mean, 0.5)}

    def case(name: str, y: np.ndarray, family: str = "", response: str = "y", **options: Any) -> Case:
        formula = f"{response} ~ x1 + x2 + x3 + x4 + (1 | g)"
        return Case(name, formula, frame.assign(y=y), {"family": family or name, **options})

    yield case("gaussian", rng.normal(eta))
    yield case("gaussian, dispersion", rng.normal(eta, np.exp(0.3 * frame.x1)), "gaussian", dispersion="~ x1")
    censored = case("gaussian, censored", np.maximum(rng.normal(eta), 0), "gaussian", "censored(lower, y)")
    yield censored._replace(frame=censored.frame.assign(lower=lambda f: f.y.where(f.y > 0, -np.inf)))
    yield case("student_t", eta + rng.standard_t(5, rows))
    yield case("lognormal", rng.lognormal(eta))
    yield case("gamma", rng.gamma(3, mean / 3))
    yield case("inverse_gaussian", rng.wald(mean, 5))
    yield case("tweedie", rng.gamma(rng.poisson(2 * mean**0.5), 0.5 * mean**0.5))
    yield case("beta", np.clip(rng.beta(10 * p, 10 * (1 - p)), 1e-9, 1 - 1e-9))
    for link, chance in {"logit": p, "probit": special.ndtr(eta), "cloglog": -np.expm1(-mean)}.items():
        yield case(f"binary, {link}", rng.binomial(1, chance), "binomial", link=link)
    yield case("binomial", rng.binomial(12, p), response="cbind(y, 12 - y)")
    yield case("beta_binomial", rng.binomial(12, rng.beta(5 * p, 5 * (1 - p))), response="cbind(y, 12 - y)")
    for link, noise in {"logit": rng.logistic(size=rows), "probit": rng.normal(size=rows)}.items():
        yield case(f"ordinal, {link}", np.digitize(eta + noise, [-1, 0, 1, 2]), "ordinal", link=link)
    for name, distribution in counts.items():
        y, positive = distribution.rvs(random_state=rng), np.maximum(distribution.isf(tail * distribution.sf(0)), 1)
        yield case(name, y)
        yield case(f"truncated_{name}", positive)
        if name != "negative_binomial1":
            yield case(f"zero-inflated {name}", kept * y, name, zero_inflation="~ 1")
            yield case(f"hurdle {name}", kept * positive, f"truncated_{name}", zero_inflation="~ 1", hurdle=True)


def covariances(rows: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    frame = _predictors(rows, rng)
    for structure, size in [("us", 2), ("us", 3), ("us", 5), ("diag", 5), ("cs", 5), ("ar1", 5), ("ar1", 10)]:
        lags, visit = np.abs(np.subtract.outer(range(size), range(size))), np.arange(rows) % size
        correlation = 0.5 ** {"diag": np.where(lags, np.inf, 0), "cs": lags > 0}.get(structure, lags)
        effects = rng.multivariate_normal(np.zeros(size), 0.4 * correlation, rows // 10 + 1)
        y = rng.poisson(np.exp(frame.eta + effects[frame.g, visit]))
        formula = f"y ~ x1 + x2 + x3 + x4 + {structure}(0 + visit | g)"
        labels = np.char.add("v", visit.astype(str))
        yield Case(f"poisson, {structure} of {size}", formula, frame.assign(y=y, visit=labels), {"family": "poisson"})


def real(folder: Path) -> Iterator[Case]:
    for case in json.loads((folder / "cases.json").read_text()):
        if case["formula"] and case["method"] == "laplace":
            keys = ("family", "link", "reml", "zero_inflation", "hurdle", "dispersion", "weights")
            options = {key.replace("weights", "trials"): case[key] for key in keys if key in case}
            yield Case(case["id"], case["formula"], pd.read_csv(folder / "data" / f"{case['data']}.csv"), options)


def r_call(case: Case) -> str | None:
    """None where glmmTMB has no such model. Its lognormal has other parameters."""
    options, family = case.options, gj.families.get_family(case.options["family"], case.options.get("link"))
    if family.name in ("ordinal", "lognormal", "inverse_gaussian") or "censored" in case.formula:
        return None
    formula = re.sub(r"\b(us|diag|cs|ar1)\(0 \+ (\w+) \|", r"\1(\2 + 0 |", case.formula)
    return (
        f"glmmTMB({formula}, d, {_R_FAMILIES.get(family.name, family.name)}('{family.link.name}'), "
        f"{options.get('zero_inflation', '~ 0')}, {options.get('dispersion', '~ 1')}, "
        f"weights = {options.get('trials', 'NULL')}, REML = {str(options.get('reml', False)).upper()})"
    )


def by_glmmtmb(cases: list[Case], wall: bool) -> dict[str, tuple[float, float]]:
    """Seconds and log likelihoods, from one R process after a first fit."""
    if shutil.which("Rscript") is None:
        return {}
    lines = ['if (!requireNamespace("glmmTMB", quietly = TRUE)) quit()', "library(glmmTMB)"]
    lines += ["invisible(glmmTMB(count ~ mined + (1 | site), Salamanders, poisson))"]
    with tempfile.TemporaryDirectory() as folder:
        for k, case in enumerate(cases):
            if call := r_call(case):
                case.frame.to_csv(Path(folder) / f"{k}.csv", index=False)
                lines += [f'd <- read.csv("{k}.csv", stringsAsFactors = TRUE)', f"s <- system.time(m <- {call})"]
                lines += [f"cat({k}, {'s[3]' if wall else 's[1] + s[2]'}, sprintf('%.6f', -m$fit$objective), '\\n')"]
        (Path(folder) / "fits.R").write_text("\n".join(lines))
        printed = subprocess.run(["Rscript", "fits.R"], cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    rows = [line.split() for line in printed.stdout.splitlines()]
    return {cases[int(k)].name: (float(seconds), float(value)) for k, seconds, value in rows}


def report(case: Case, clock: Callable[[], float], peer: tuple[float, float] | None) -> None:
    seconds = []
    while len(seconds) < 2 or (len(seconds) < 4 and seconds[-1] < 0.5):
        began = clock()
        fit = gj.glmm(case.formula, case.frame, method=gj.Laplace(), progress=False, **case.options)
        seconds.append(clock() - began)
    first, warm, cells = seconds[0], float(np.median(seconds[1:])), ["", ""]
    if peer is not None:
        gap = peer[1] - fit.log_likelihood
        cells = [duration(peer[0]) + (f" (log L {gap:+.2f})" if abs(gap) > 0.01 else ""), f"{peer[0] / warm:.1f}"]
    name = case.name + ("" if fit.converged else " (NOT converged)")
    print_row(name, f"{len(case.frame):,}", duration(first), duration(warm), str(fit.estimate.evaluations), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["families", "covariances", "real"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--no-r", action="store_true")
    parser.add_argument("--wall", action="store_true")
    arguments = parser.parse_args()
    parts = {"families": families(arguments.rows), "covariances": covariances(arguments.rows)}
    if arguments.data:
        parts["real"] = real(arguments.data)
    elif "real" in (arguments.parts or ()):
        parser.error("the real part needs --data")
    warnings.simplefilter("ignore", gj.FitWarning)
    print_heading("Model", "Rows", "First call", "Warm", "Evaluations", "glmmTMB", "glmmTMB / warm")
    for part in arguments.parts or parts:
        cases = [case for case in parts[part] if any(word in case.name for word in arguments.only)]
        peers = {} if arguments.no_r else by_glmmtmb(cases, arguments.wall)
        for case in cases:
            report(case, time.perf_counter if arguments.wall else time.process_time, peers.get(case.name))
        jax.clear_caches()  # or the process runs out of memory maps for compiled code


if __name__ == "__main__":
    main()
