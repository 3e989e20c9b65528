"""A logistic model with a random intercept, by all three rules and by the default.

294 patients have at most seven binary outcomes each, and differ widely: the case in which Laplace is most biased.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import glmm_jax as gj

frame = pd.read_csv(Path(__file__).parent / "data" / "toenail.csv")
treated = frame.treatment == "terbinafine"
x = np.column_stack([np.ones(len(frame)), treated, frame.time, treated * frame.time])
data = gj.group({"x": x, "y": frame.outcome == "severe"}, by=frame.patientID)


def log_likelihood(params, b, row):
    eta = row["x"] @ params["beta"] + b[0]
    return row["y"] * eta - jax.nn.softplus(eta)


def log_density(params, b):
    return norm.logpdf(b[0], 0.0, params["sd"])


model = gj.Model(log_likelihood, log_density, effects=jnp.zeros(1))
start = {"beta": np.zeros(4), "sd": 1.0}
methods = {
    "laplace": gj.Laplace(),
    "quadrature": gj.Quadrature(nodes=63),
    "importance": gj.Importance(draws=1024, key=jax.random.key(0)),
    "auto": gj.Auto(),
}

fits = {}
for name, method in methods.items():
    fits[name] = fit = gj.fit(model, start, data, method, constraints={"sd": gj.positive})
    print(f"{name:10}  log likelihood {fit.log_likelihood:.4f}  sd {fit.params['sd']:.3f}")
print(f"\n{fits['auto'].summary()}")
