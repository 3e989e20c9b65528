"""How often 95% intervals hold the truth, how often tests reject it, and whether quantile residuals are uniform.

python -m benchmarks.coverage [--replicates 1000] [--only binary counts] [--bootstrap 200]
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from tqdm import trange

import glmm_jax as gj

INTERCEPT, SLOPE, ARM, SD = 0.3, 0.5, -0.4, 0.8
TRUTH = {"coef.Intercept": INTERCEPT, "coef.x": SLOPE, "coef.arm": ARM, "sd.Intercept | g": SD}
FORMULA = "y ~ x + arm + (1 | g)"


class Study(NamedTuple):
    """`arm` varies between groups and `x` within them."""

    family: str
    sizes: np.ndarray
    draw: Callable[[np.random.Generator, np.ndarray], np.ndarray]
    truth: dict[str, float]
    methods: tuple[str, ...] = ("wald", "sandwich", "profile")

    def frame(self, rng: np.random.Generator, sd: float = SD) -> pd.DataFrame:
        g = np.repeat(np.arange(len(self.sizes)), self.sizes)
        x, arm = rng.normal(size=len(g)), g % 2
        eta = INTERCEPT + SLOPE * x + ARM * arm + sd * rng.normal(size=len(self.sizes))[g]
        return pd.DataFrame({"y": self.draw(rng, eta), "x": x, "arm": arm, "g": g})

    def fit(self, frame: pd.DataFrame, formula: str = FORMULA) -> gj.FormulaFit:
        return gj.glmm(formula, frame, self.family, reml=self.family == "gaussian", progress=False)


STUDIES = {
    "binary": Study("binomial", np.full(150, 10), lambda rng, eta: rng.binomial(1, special.expit(eta)), TRUTH),
    "counts": Study(
        "negative_binomial",
        np.full(150, 8),
        lambda rng, eta: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
        TRUTH | {"family.theta": 2.0},
    ),
    # Too few groups for the normal distribution: this is what Satterthwaite's t is for.
    "few": Study(
        "gaussian",
        np.resize([4, 6, 8], 12),
        lambda rng, eta: rng.normal(eta),
        TRUTH | {"family.sigma": 1.0},
        ("wald", "satterthwaite", "profile"),
    ),
}


def intervals(fit: gj.FormulaFit, method: str, n: int, seed: int) -> pd.DataFrame:
    if method == "satterthwaite":
        return fit.coef_table().add_prefix("coef.", axis=0)
    return fit.confint(method, n=n, seed=seed, progress=False)


def run(name: str, study: Study, replicates: int, bootstrap: int) -> None:
    rng, truth = np.random.default_rng(0), pd.Series(study.truth)
    covered, rejected, quantiles = defaultdict(list), defaultdict(list), []
    for seed in trange(replicates, desc=name, leave=False, disable=None):
        fit = study.fit(study.frame(rng))
        for method in study.methods + ("bootstrap",) * bool(bootstrap):
            found = intervals(fit, method, bootstrap or 1, seed)
            known = truth[found.index]
            covered[method].append((found.lower <= known) & (known <= found.upper))  # no interval is a miss
        rejected["joint test of x and arm"].append(fit.test(["x", "arm"], [SLOPE, ARM]).p_value.iloc[0])
        # One row of each replicate, so that the quantiles are independent.
        quantiles.append(fit.residuals("quantile", seed=seed).iloc[rng.integers(fit.n_obs)])
        flat = study.frame(rng, sd=0)
        ratio = gj.compare(study.fit(flat, "y ~ x + arm"), study.fit(flat))
        rejected["likelihood ratio for a variance of zero"].append(ratio.p_value.iloc[1])
    table = pd.DataFrame({method: 100 * pd.DataFrame(rows).mean() for method, rows in covered.items()})
    print(f"\n{name}: {study.family}, {len(study.sizes)} groups, {study.sizes.sum():,} rows")
    print(f"Coverage in %, with a Monte Carlo error of {100 * np.sqrt(0.95 * 0.05 / replicates):.1f}")
    print(table.round(1).to_string(na_rep=""))
    for test, p_values in rejected.items():
        print(f"Rejections at 5%, {test}: {100 * np.mean(np.array(p_values) < 0.05):.1f}%")
    uniformity = stats.kstest(quantiles, "uniform").pvalue
    print(f"Quantile residuals against the uniform, by Kolmogorov-Smirnov: p = {uniformity:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--bootstrap", type=int, default=0, help="replicates of a bootstrap within each replicate")
    options = parser.parse_args()
    warnings.simplefilter("default", gj.FitWarning)
    for name in options.only:
        run(name, STUDIES[name], options.replicates, options.bootstrap)


if __name__ == "__main__":
    main()
