"""A neural network for binary outcomes with a random intercept, trained by optax on minibatches of subjects."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm

import glmm_jax as gj

jax.config.update("jax_enable_x64", True)


def true_logit(x):
    return 2 * np.sin(2 * x[:, 0]) + x[:, 1] ** 2 - 1


rng = np.random.default_rng(0)
subject = np.repeat(np.arange(1000), rng.integers(4, 13, 1000))
x = rng.uniform(-2, 2, (len(subject), 2))
y = rng.logistic(true_logit(x) + rng.normal(0, 1.5, 1000)[subject]) > 0
data = gj.group({"x": x, "y": y}, by=subject)


def network(params, x):
    return jnp.tanh(x @ params["hidden"] + params["bias"]) @ params["output"] + params["intercept"]


def log_likelihood(params, b, row):
    eta = network(params, row["x"]) + b
    return row["y"] * eta - jax.nn.softplus(eta)


def log_density(params, b):
    return norm.logpdf(b, 0.0, jnp.exp(params["log_sd"]))


model = gj.Model(log_likelihood, log_density, effects=0.0)
params = {
    "hidden": rng.normal(size=(2, 16)),
    "bias": rng.normal(size=16),
    "output": rng.normal(size=16) / 4,
    "intercept": np.zeros(()),
    "log_sd": np.zeros(()),
}
optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000))


@jax.jit
def step(params, state, batch):
    def loss(params):
        return -gj.log_marginal(model, params, batch, gj.Quadrature(nodes=7)) / len(subject)

    value, gradient = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


state = optimizer.init(params)
for epoch, key in enumerate(jax.random.split(jax.random.key(0), 100), 1):
    losses = []
    for batch in data.batches(100, key):
        params, state, value = step(params, state, batch)
        losses.append(value)
    if epoch % 25 == 0:
        print(f"epoch {epoch:3}  loss per row {np.mean(losses):.4f}")

new_x = rng.uniform(-2, 2, (1000, 2))
sd = np.exp(params["log_sd"])
rmse = np.sqrt(np.mean((network(params, new_x) - true_logit(new_x)) ** 2))
print(f"SD of the intercept {sd:.2f} (true 1.5); RMSE of the logit at new points {rmse:.2f}")
