"""Seeded data frames on which `gj.glmm` and its peers are timed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

FIXED = ["x1", "x2", "x3", "x4"]


@dataclass(frozen=True)
class Workload:
    title: str
    target: float  # how many times faster than the fastest peer a warm fit should be
    family: str
    slope: bool = False
    nodes: int = 1
    ragged: bool = False
    second: str = ""  # a factor h that is "nested" in g, or "crossed" with it

    @property
    def formula(self) -> str:
        return f"y ~ {' + '.join(FIXED)} + (1{' + x1' * self.slope} | g){' + (1 | h)' * bool(self.second)}"

    def simulate(self, rows: int, seed: int) -> pd.DataFrame:
        size = {"nested": 100, "crossed": 50}.get(self.second, 10)
        rng, groups, g = np.random.default_rng(seed), rows // size, np.arange(rows) // size
        if self.ragged:
            share = rng.lognormal(0, 1.5, groups)
            g = np.sort(rng.choice(groups, rows, p=share / share.sum()))
        x, u = rng.normal(size=(rows, 4)), rng.normal(size=(groups, 2))
        eta = -0.2 + x @ [0.5, -0.3, 0.2, 0.1] + 0.8 * u[g, 0] + self.slope * (0.1 * u[g, 0] + 0.3 * u[g, 1]) * x[:, 0]
        factors = {"g": g}
        if self.second:
            factors["h"] = h = (
                np.arange(rows) // 10 if self.second == "nested" else rng.integers(rows // 500, size=rows)
            )
            eta += 0.5 * rng.normal(size=h.max() + 1)[h]
        y = {
            "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-eta))),
            "poisson": lambda: rng.poisson(np.exp(eta)),
            "negative_binomial": lambda: rng.negative_binomial(2, 2 / (2 + np.exp(eta))),
            "gaussian": lambda: rng.normal(eta),
        }[self.family]()
        return pd.DataFrame(x, columns=FIXED).assign(**factors, y=y)


WORKLOADS = {
    "binary": Workload("Binary", 5, "binomial"),
    "binary_agq": Workload("Binary, 11 nodes", 5, "binomial", nodes=11),
    "slopes": Workload("Poisson, random slopes", 15, "poisson", slope=True),
    "slopes_agq": Workload("The same, 7 by 7 nodes", 20, "poisson", slope=True, nodes=7),
    "ragged_nb": Workload("Negative binomial, ragged", 2, "negative_binomial", ragged=True),
    "gaussian": Workload("Gaussian, random slopes", 1, "gaussian", slope=True),
    "nested": Workload("Binary, nested", 10, "binomial", second="nested"),
    "crossed": Workload("Binary, crossed", 2, "binomial", second="crossed"),
}
