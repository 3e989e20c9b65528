"""Models and data that the tests of `fit` share, so that they share compiled code too."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma, multivariate_normal, norm, poisson
from scipy import optimize, stats

import glmm_jax as gj

DATA = Path(__file__).parents[2] / "examples" / "data"
POSITIVE = {"sd": gj.positive}
BOTH_POSITIVE = {"sd": gj.positive, "sigma": gj.positive}


def read(name):
    with open(DATA / f"{name}.csv", newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.array(rows).T, strict=True))


def normal_effects(params, b):
    return norm.logpdf(b, 0.0, params["sd"]).sum()


def logistic_row(params, b, row):
    eta = row["x"] @ params["beta"] + b[0]
    return row["y"] * eta - jax.nn.softplus(eta)


def gaussian_row(params, b, row):
    return norm.logpdf(row["y"], row["x"] @ params["beta"] + b[0], params["sigma"])


LOGISTIC = gj.Model(logistic_row, normal_effects, np.zeros(1))
GAUSSIAN = gj.Model(gaussian_row, normal_effects, np.zeros(1))
CORRELATED = gj.Model(
    lambda params, b, row: norm.logpdf(row, b, 0.5).sum(),
    lambda params, b: multivariate_normal.logpdf(b, jnp.zeros(2), params["cov"]),
    np.zeros(2),
)
FRAILTY = gj.Model(
    lambda params, b, y: poisson.logpmf(y, b * jnp.exp(params["log_rate"])),
    lambda params, b: gamma.logpdf(b, params["shape"], scale=1 / params["shape"]),
    1.0,
    support=gj.positive,
)
TOENAIL_START = {"beta": np.zeros(4), "sd": 1.0}
GAUSSIAN_START = {"beta": np.zeros(2), "sd": 1.0, "sigma": 1.0}


def toenail_rows():
    columns = read("toenail")
    treated, time = columns["treatment"] == "terbinafine", columns["time"].astype(float)
    x = np.column_stack([np.ones(len(time)), treated, time, treated * time])
    return {"x": x, "y": 1.0 * (columns["outcome"] == "severe")}, columns["patientID"].astype(int)


def toenail(**options):
    return gj.group(*toenail_rows(), **options)


def gaussian_rows(seed=0, subjects=30, size=5, sd=1.5):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(subjects), size)
    x = np.column_stack([np.ones(len(labels)), rng.normal(size=len(labels))])
    return {
        "x": x,
        "y": x @ [2.0, -1.0] + sd * rng.normal(size=subjects)[labels] + rng.normal(size=len(labels)),
    }, labels


def gaussian_log_likelihood(rows, labels, beta, sd, sigma):
    """The closed form, for groups of one size."""
    residuals = (rows["y"] - rows["x"] @ beta).reshape(labels.max() + 1, -1)
    return stats.multivariate_normal(cov=sd**2 + sigma**2 * np.eye(residuals.shape[1])).logpdf(residuals).sum()


def maximise(f, start):
    """The maximiser, maximum and inverse curvature of a NumPy function, by SciPy and second differences."""
    x = optimize.minimize(lambda x: -f(x), start, method="BFGS", jac="3-point", options={"gtol": 1e-8}).x
    steps = np.diag(1e-4 * (0.1 + np.abs(x)))
    hessian = [
        [(f(x + a + b) - f(x + a - b) - f(x - a + b) + f(x - a - b)) / (4 * a.sum() * b.sum()) for a in steps]
        for b in steps
    ]
    return x, f(x), np.linalg.inv(-np.array(hessian))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def oral_dose_row(params, b, row):
    ke, ka, clearance = jnp.exp(params["log_rates"] + jnp.array([0.0, b[0], b[1]]))
    mean = row["Dose"] * ke * ka / (clearance * (ka - ke)) * (jnp.exp(-ke * row["Time"]) - jnp.exp(-ka * row["Time"]))
    return norm.logpdf(row["conc"], mean, params["sigma"])


ORAL_DOSE = gj.Model(oral_dose_row, normal_effects, np.zeros(2))


def theoph():
    columns = read("theoph")
    return gj.group({name: columns[name].astype(float) for name in ("Dose", "Time", "conc")}, by=columns["Subject"])
