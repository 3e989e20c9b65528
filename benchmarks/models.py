"""The simulated models that the engine is timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm

import glmm_jax as gj


@dataclass(frozen=True)
class Workload:
    name: str
    log_likelihood: Callable[..., Any]
    log_density: Callable[..., Any]
    q: int
    params: dict[str, Any]
    start: dict[str, Any]
    rows: dict[str, np.ndarray]
    labels: np.ndarray

    @property
    def model(self) -> gj.Model:
        return gj.Model(self.log_likelihood, self.log_density, np.zeros(self.q))

    def grouped(self) -> gj.GroupedData:
        return gj.group(self.rows, by=self.labels)


def normal_effects(params, b):
    return norm.logpdf(b, 0.0, jnp.exp(params["log_sd"])).sum()


def poisson_row(params, b, row):
    eta = row["x"] @ params["beta"] + row["z"] @ b
    return row["y"] * eta - jnp.exp(eta) - gammaln(row["y"] + 1)


def concentration(log_rates, dose, time, xp=jnp):
    """One compartment with first-order absorption; `log_rates` holds log ka, log clearance and log volume."""
    ka, clearance, volume = xp.exp(log_rates)
    ke = clearance / volume
    return dose * ka / (volume * (ka - ke)) * (xp.exp(-ke * time) - xp.exp(-ka * time))


def pk_row(params, b, row):
    mean = concentration(params["mu"] + b, row["dose"], row["time"])
    return norm.logpdf(row["y"], mean, jnp.exp(params["log_sigma"]))


def poisson(sizes: np.ndarray, seed: int = 0) -> Workload:
    """Counts with five fixed effects and a random intercept and slope."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    x = np.column_stack([np.ones(len(labels)), rng.normal(size=(len(labels), 4))])
    params = {"beta": np.array([-0.2, 0.5, -0.3, 0.2, 0.1]), "log_sd": np.log([0.8, 0.3])}
    b = rng.normal(size=(len(sizes), 2)) * np.exp(params["log_sd"])
    y = rng.poisson(np.exp(x @ params["beta"] + (x[:, :2] * b[labels]).sum(1))).astype(float)
    start = {"beta": np.zeros(5), "log_sd": np.zeros(2)}
    return Workload(
        "Poisson, q = 2", poisson_row, normal_effects, 2, params, start, {"x": x, "z": x[:, :2], "y": y}, labels
    )


def oral_pk(subjects: int, seed: int = 0) -> Workload:
    """Ten concentrations after one oral dose, with random absorption, clearance and volume."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(subjects), 10)
    time = np.tile([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], subjects)
    dose = rng.uniform(250, 350, subjects)[labels]
    params = {"mu": np.log([1.5, 2.8, 32.0]), "log_sd": np.log([0.4, 0.25, 0.2]), "log_sigma": np.log(0.5)}
    b = rng.normal(size=(subjects, 3)) * np.exp(params["log_sd"])
    y = rng.normal(concentration((params["mu"] + b[labels]).T, dose, time, np), np.exp(params["log_sigma"]))
    start = {"mu": np.log([1.0, 2.0, 25.0]), "log_sd": np.log([0.3, 0.3, 0.3]), "log_sigma": np.log(1.0)}
    return Workload(
        "Oral PK, q = 3", pk_row, normal_effects, 3, params, start, {"dose": dose, "time": time, "y": y}, labels
    )


def intercept_row(params, b, row):
    eta = row["x"] @ params["beta"] + b[0]
    return row["y"] * eta - jnp.exp(eta)


def counts(subjects: int, size: int, columns: int = 3, seed: int = 0) -> Workload:
    """Counts with a random intercept, in groups of one size."""
    rng = np.random.default_rng(seed)
    labels, x = np.repeat(np.arange(subjects, dtype=np.int32), size), rng.normal(size=(subjects * size, columns))
    x[:, 0] = 1
    params = {"beta": 0.5 * np.cos(np.arange(columns)) / np.sqrt(columns), "log_sd": np.log([0.7])}
    y = rng.poisson(np.exp(x @ params["beta"] + rng.normal(0, 0.7, subjects)[labels])).astype(float)
    start = {"beta": np.zeros(columns), "log_sd": np.zeros(1)}
    return Workload("Poisson, q = 1", intercept_row, normal_effects, 1, params, start, {"x": x, "y": y}, labels)
