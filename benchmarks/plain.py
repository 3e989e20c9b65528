"""The baselines: Laplace as one would first write it in JAX, and the bare likelihood at many points."""

import jax
import jax.numpy as jnp

from benchmarks.models import Workload


def laplace(workload: Workload, params, rows, start):
    """`vmap` over all subjects, `jax.hessian`, `jnp.linalg`, undamped Newton steps and an implicit gradient.

    `rows` are shaped (subjects, rows per subject, ...).
    """

    def subject(rows, start):
        def h(params, b):
            likelihood = jax.vmap(workload.log_likelihood, (None, None, 0))(params, b, rows).sum()
            return likelihood + workload.log_density(params, b)

        def newton(params, b):
            return b - jnp.linalg.solve(jax.hessian(h, 1)(params, b), jax.grad(h, 1)(params, b))

        def step(state):
            new = newton(jax.lax.stop_gradient(params), state[0])
            return new, jnp.abs(new - state[0]).max(), state[2] + 1

        mode, _, _ = jax.lax.while_loop(lambda s: (s[1] > 1e-6) & (s[2] < 50), step, (start, jnp.inf, 0))
        # With the curvature held still, one more step has the implicit derivative of the mode.
        curvature = jax.lax.stop_gradient(-jax.hessian(h, 1)(params, mode))
        mode = mode + jnp.linalg.solve(curvature, jax.grad(h, 1)(params, mode))
        factor = jnp.linalg.cholesky(-jax.hessian(h, 1)(params, mode))
        return h(params, mode) + workload.q / 2 * jnp.log(2 * jnp.pi) - jnp.log(jnp.diag(factor)).sum()

    return jax.vmap(subject)(rows, start).sum()


def bare(workload: Workload, params, rows, modes, steps):
    """The user's row likelihood for every subject at each of `modes + steps[k]`, summed: no weights, no search."""
    subjects = jax.vmap(jax.vmap(workload.log_likelihood, (None, None, 0)), (None, 0, 0))

    def point(total, step):
        return total + subjects(params, modes + step, rows).sum(1), None

    return jax.lax.scan(point, jnp.zeros(len(modes)), steps)[0].sum()
