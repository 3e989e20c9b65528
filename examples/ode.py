"""The theophylline model as an ODE, solved by diffrax once for each subject. Needs `pip install diffrax`."""

from pathlib import Path

import diffrax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import glmm_jax as gj

frame = pd.read_csv(Path(__file__).parent / "data" / "theoph.csv").sort_values("Time")
data = gj.group(frame, by=frame.Subject)


def flow(time, amounts, rates):
    (gut, blood), (ka, ke) = amounts, rates
    return jnp.stack([-ka * gut, ka * gut - ke * blood])


def log_likelihood(params, b, rows, mask):
    ke, ka, clearance = params["ke"], params["ka"] * jnp.exp(b[0]), params["clearance"] * jnp.exp(b[1])
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(flow),
        diffrax.Tsit5(),
        t0=0.0,
        t1=25.0,
        dt0=0.1,  # fixed steps keep the likelihood smooth in the effects
        y0=jnp.stack([rows["Dose"][0], 0.0]),
        args=(ka, ke),
        saveat=diffrax.SaveAt(ts=rows["Time"]),
        adjoint=diffrax.DirectAdjoint(),  # the default has no forward mode, which the curvature needs
        max_steps=256,  # compile time grows with this bound
        throw=False,  # a failed solve then fails one subject, not all
    )
    mean = solution.ys[:, 1] * ke / clearance
    return jnp.where(mask, norm.logpdf(rows["conc"], mean, params["sigma"]), 0.0).sum()


def log_density(params, b):
    return norm.logpdf(b, 0.0, params["sd"]).sum()


model = gj.Model.per_subject(log_likelihood, log_density, effects=np.zeros(2))
start = {"ke": 0.1, "ka": 1.0, "clearance": 0.05, "sigma": 1.0, "sd": np.array([0.5, 0.5])}
fit = gj.fit(model, start, data, gj.Laplace(), constraints=gj.positive)
print(fit.summary())
