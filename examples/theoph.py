"""Theophylline after one oral dose: a one-compartment model with random absorption and clearance."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import glmm_jax as gj

frame = pd.read_csv(Path(__file__).parent / "data" / "theoph.csv")
data = gj.group(frame, by=frame.Subject)


def log_likelihood(params, b, row):
    ke, ka, clearance = params["ke"], params["ka"] * jnp.exp(b["ka"]), params["clearance"] * jnp.exp(b["clearance"])
    mean = row["Dose"] * ke * ka / (clearance * (ka - ke)) * (jnp.exp(-ke * row["Time"]) - jnp.exp(-ka * row["Time"]))
    return norm.logpdf(row["conc"], mean, params["sigma"])


def log_density(params, b):
    return sum(norm.logpdf(b[name], 0.0, params["sd"][name]) for name in b)


model = gj.Model(log_likelihood, log_density, effects={"ka": 0.0, "clearance": 0.0})
start = {"ke": 0.1, "ka": 1.0, "clearance": 0.05, "sigma": 1.0, "sd": {"ka": 0.5, "clearance": 0.5}}
fit = gj.fit(model, start, data, constraints=gj.positive)
print(fit.summary())

clearances = pd.Series(fit.params["clearance"] * np.exp(fit.modes["clearance"]), data.labels)
print(f"\nClearance of each subject (L/h/kg):\n{clearances.round(4).to_string()}")
