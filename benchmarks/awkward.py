"""Small simulated data sets of awkward kinds, fitted by Laplace beside PyPI's `glmm`, and by the default `Auto`.

python -m benchmarks.awkward [--count 1000] [--seed 0] [--only 17 342] [--no-auto]

It fails if a fit crashes, or converges to a log likelihood more than 1e-3 below that at glmm's estimates.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

import glmm_jax as gj
from benchmarks.timing import print_heading, print_row
from glmm_jax.inference.likelihood import reopened

TOLERANCE = 1e-3
FAMILIES = ("binomial", "poisson", "negative_binomial", "gamma", "gaussian")
TERMS = {"intercept": "(1 | g)", "slope": "(1 + x | g)", "nested": "(1 | g) + (1 | h)"}
# Each list of group sizes is compiled once for each family and term, so there are few.
SIZES = {"few": [8] * 4, "even": [6] * 16, "unbalanced": [1] * 8 + [2] * 6 + [3] * 3 + [5, 9, 25]}
KINDS = ("few groups", "rare events", "variance near 0", "correlation near 1", "huge variance", "unbalanced", "large")
FAULTS = ("crashed", "worse, converged", "Auto crashed")
COLUMNS = (
    "fitted",
    "singular",
    "better",
    "not converged",
    *FAULTS,
    "Auto not converged",
    "glmm failed",
    "glmm differs",
)


class Case(NamedTuple):
    kind: str
    family: str
    formula: str
    frame: pd.DataFrame


def simulate(seed: int, number: int) -> Case:
    rng = np.random.default_rng([seed, number])
    kind, family = KINDS[number % len(KINDS)], str(rng.choice(FAMILIES))
    if kind in ("rare events", "large"):
        family = str(rng.choice(FAMILIES[:3] if kind == "rare events" else FAMILIES[1:]))
    term = "slope" if kind == "correlation near 1" else str(rng.choice(list(TERMS), p=[0.4, 0.45, 0.15]))
    layout = {"few groups": "few", "unbalanced": "unbalanced"}.get(kind) or rng.choice(list(SIZES), p=[0.2, 0.6, 0.2])
    if term == "nested" and layout != "even":
        term = "slope"
    g = np.repeat(np.arange(len(SIZES[layout])), SIZES[layout])
    h, x = np.arange(len(g)) // 2, rng.normal(size=len(g))

    sd = rng.uniform(0.2, 1.2, 2)
    if kind == "variance near 0":
        sd = (
            rng.permutation([rng.choice([0, 0.03, 0.1]), rng.choice([0, 0.1, 0.7])]) if term != "intercept" else sd / 10
        )
    if kind == "huge variance":
        sd *= {"gaussian": 300, "binomial": 6}.get(family, 3.5)
    correlation = (
        rng.choice([-1, 1]) * rng.choice([0.9, 0.99, 1]) if kind.startswith("corr") else rng.uniform(-0.7, 0.7)
    )
    u = rng.normal(size=(2, len(g)))
    second = {"slope": (correlation * u[0, g] + np.sqrt(1 - correlation**2) * u[1, g]) * x / 2, "nested": u[1, h]}
    level = {"rare events": rng.uniform(-3.5, -2), "large": rng.uniform(6, 14)}.get(kind, rng.uniform(-0.5, 1.5))
    eta = level + 0.5 * x + sd[0] * u[0, g] + sd[1] * second.get(term, 0)

    shape, y = rng.choice([0.5, 2, 20]), np.zeros(len(g))
    while y.std() == 0:  # a constant response has no estimates to compare
        y = {
            "binomial": lambda eta: rng.binomial(1, 1 / (1 + np.exp(-eta))),
            "poisson": lambda eta: rng.poisson(np.exp(eta)),
            "negative_binomial": lambda eta: rng.poisson(rng.gamma(shape, np.exp(eta) / shape)),
            "gamma": lambda eta: rng.gamma(shape, np.exp(eta) / shape),
            "gaussian": rng.normal,
        }[family](eta)
        eta = 0.9 * eta
    return Case(kind, family, f"y ~ x + {TERMS[term]}", pd.DataFrame({"y": y.astype(float), "x": x, "g": g, "h": h}))


def fit_by_glmm(case: Case) -> Any:
    import glmm

    columns = {name: case.frame[name].to_numpy(str if name in "gh" else float) for name in case.frame}
    options = {"reml": False, "satterthwaite": False, "anova_test": "Wald"}
    return glmm.fit(columns, case.formula, case.family.replace("_", ""), **options)


def ours_at(fit: gj.FormulaFit, peer: Any) -> float:
    """Our likelihood at glmm's estimates. Its own value can be of another function, or lost to rounding."""
    mean, places, theta = fit.submodels["mean"], fit.quantities.places, fit.estimate.theta.copy()
    if mean.separation is not None:  # we then have fewer coefficients
        return peer.loglik
    theta[places["mean"]] = (np.linalg.solve(mean.basis.transform, peer.beta) - mean.origin) / mean.unit
    covariances = {group: packed for (group, _), packed in zip(peer.re_groups, peer.varcorr, strict=True)}
    for component in fit.quantities.components:
        size, packed = len(component.sd), np.asarray(covariances[component.effects.term.group])
        values, vectors = np.linalg.eigh(packed[np.add.outer(range(size), range(size))])
        root = np.linalg.solve(component.transform, vectors * np.sqrt(np.maximum(values, 0)))
        theta[component.coordinates] = np.linalg.qr(root.T, mode="r").T[np.tril_indices(size)]
    if "dispersion" in places:
        power = {"gaussian": 0.5, "gamma": -1, "negative_binomial": 1}[fit.family.name]
        theta[places["dispersion"]] = power * np.log(peer.dispersion) - fit.submodels["dispersion"].origin
    with reopened(fit.model, fit.data, fit.estimate) as (objective, peak):
        return objective(theta, peak).value


def outcomes(case: Case, with_auto: bool) -> dict[str, str]:
    """The columns in which this case counts, each with any details."""
    found = {"fitted": ""}
    if with_auto:
        try:
            if not gj.glmm(case.formula, case.frame, case.family, progress=False).converged:
                found["Auto not converged"] = "."
        except Exception as error:
            found["Auto crashed"] = repr(error)
    try:
        fit = gj.glmm(case.formula, case.frame, case.family, method=gj.Laplace(), progress=False)
    except Exception as error:
        return found | {"crashed": repr(error)}
    found |= {"singular": ""} if fit.singular else {}
    found |= {} if fit.converged else {"not converged": f"at {fit.log_likelihood:.4f}"}
    if not np.isfinite((peer := fit_by_glmm(case)).loglik):
        return found | {"glmm failed": ""}
    theirs = ours_at(fit, peer)
    found |= {} if abs(theirs - peer.loglik) < TOLERANCE else {"glmm differs": ""}
    if fit.log_likelihood > theirs + TOLERANCE:
        found["better"] = ""
    elif fit.converged and fit.log_likelihood < theirs - TOLERANCE:
        found["worse, converged"] = f"{fit.log_likelihood:.4f} against {theirs:.4f}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of some data sets")
    parser.add_argument("--no-auto", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = {number: simulate(arguments.seed, number) for number in arguments.only or range(arguments.count)}
    counts, last = defaultdict(Counter), None
    for number, case in sorted(cases.items(), key=lambda item: item[1].family):
        if case.family != last:  # or the process runs out of memory maps for compiled code
            jax.clear_caches()
        found, last = outcomes(case, not arguments.no_auto), case.family
        for row in (case.kind, "all"):
            counts[row].update(list(found))
        for column, details in found.items():
            if details:
                print(f"{number} ({case.kind}, {case.family}, {case.formula}): {column} {details}", flush=True)
    print_heading("Kind", *COLUMNS)
    for row in (*KINDS, "all"):
        print_row(row, *(str(counts[row][column]) for column in COLUMNS))
    sys.exit(any(counts["all"][column] for column in FAULTS))


if __name__ == "__main__":
    main()
