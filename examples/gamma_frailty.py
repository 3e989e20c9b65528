"""Censored Weibull survival times with a gamma frailty shared within each family, against the closed form.

The effect is positive and not normal. `support=gj.positive` integrates over its logarithm and adds the Jacobian.
"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import gamma
from scipy.special import gammaln

import glmm_jax as gj

rng = np.random.default_rng(0)
family = np.repeat(np.arange(300), 4)
treated = rng.integers(0, 2, len(family))
frailty = rng.gamma(2.0, 0.5, 300)[family]  # mean 1, variance 0.5
lifetime = (rng.exponential(size=len(family)) / (0.3 * frailty * np.exp(-0.7 * treated))) ** (1 / 1.5)
rows = {"time": np.minimum(lifetime, 4.0), "event": lifetime < 4.0, "treated": treated}


def log_likelihood(params, frailty, row):
    cumulative = frailty * params["rate"] * jnp.exp(params["beta"] * row["treated"]) * row["time"] ** params["shape"]
    return row["event"] * jnp.log(cumulative * params["shape"] / row["time"]) - cumulative


def log_density(params, frailty):
    return gamma.logpdf(frailty, 1 / params["variance"], scale=params["variance"])


def closed_form(params):
    """With d events and cumulative hazard Λ, ∫ bᵈ exp(-bΛ) Gamma(b; k, k) db = kᵏ Γ(k + d) / (Γ(k) (k + Λ)ᵏ⁺ᵈ)."""
    cumulative = params["rate"] * np.exp(params["beta"] * treated) * rows["time"] ** params["shape"]
    k, events, total = 1 / params["variance"], np.bincount(family, rows["event"]), np.bincount(family, cumulative)
    integrals = k * np.log(k) + gammaln(k + events) - gammaln(k) - (k + events) * np.log(k + total)
    return integrals.sum() + rows["event"] @ np.log(cumulative * params["shape"] / rows["time"])


model = gj.Model(log_likelihood, log_density, effects=1.0, support=gj.positive)
start = {"beta": 0.0, "rate": 1.0, "shape": 1.0, "variance": 1.0}
constraints = {"rate": gj.positive, "shape": gj.positive, "variance": gj.positive}
fit = gj.fit(model, start, gj.group(rows, by=family), constraints=constraints)
print(fit.summary())
print(f"\nClosed form at the estimates: {closed_form(fit.params):.4f}")
