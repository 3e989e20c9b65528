"""NUTS over the population parameters alone, with the effects integrated out. Needs `pip install numpyro`.

Cases of pleuropneumonia in 15 herds over four periods. The sampler sees five parameters and no funnel.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from jax.scipy.stats import norm
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

import glmm_jax as gj

jax.config.update("jax_enable_x64", True)

frame = pd.read_csv(Path(__file__).parent / "data" / "cbpp.csv")
x = np.column_stack([np.ones(len(frame)), pd.get_dummies(frame.period, drop_first=True)])
data = gj.group({"x": x, "cases": frame.incidence, "size": frame["size"]}, by=frame.herd)


def log_likelihood(params, b, row):
    eta = row["x"] @ params["beta"] + params["sd"] * b
    return row["cases"] * eta - row["size"] * jax.nn.softplus(eta)  # a sampler needs no binomial coefficient


model = gj.Model(log_likelihood, lambda params, b: norm.logpdf(b), effects=0.0)


def population(data):
    params = {
        "beta": numpyro.sample("beta", distributions.Normal(jnp.zeros(4), 5.0)),
        "sd": numpyro.sample("sd", distributions.HalfNormal(2.0)),
    }
    numpyro.factor("herds", gj.log_marginal(model, params, data, gj.Quadrature(nodes=7)))


mcmc = MCMC(NUTS(population), num_warmup=500, num_samples=1000, progress_bar=False)
mcmc.run(jax.random.key(0), data)
mcmc.print_summary()
