"""One subject's integrand beside its Laplace approximation, and the weights of importance draws from it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from glmm_jax.engine.arguments import check_count
from glmm_jax.engine.proposals import StudentT
from glmm_jax.inference.plots import GREY, panels, text
from glmm_jax.inference.responses import generator
from glmm_jax.inference.user_rows import on_device, with_subject
lazy from glmm_jax.inference.result import Fit

_REACH = 6  # standard deviations of the approximation


def _log_integrand(fit: Fit, place: int) -> Callable[[jax.Array], jax.Array]:
    """h(u), in unconstrained coordinates."""
    model, data = fit.model, fit.data
    count, start = int(np.asarray(data.counts)[place]), int(np.asarray(data.starts)[place])
    density: Any = model.log_density

    def h(u: jax.Array) -> jax.Array:
        params = on_device(fit.estimate.parameters.to_params(fit.estimate.theta))
        b, subject = model.coordinates.to_effects(u), with_subject(data, place)
        rows = data.read(start + np.arange(count))
        total = density(params, b, *subject) + model.coordinates.log_jacobian(u)
        if model.subject_term is not None:
            total += model.subject_term(params, b, *subject)
        if not count:
            return total
        if model.whole_subjects:
            return total + model.log_likelihood(params, b, rows, jnp.ones(count, bool), *subject)
        return total + jax.vmap(lambda row: model.log_likelihood(params, b, row, *subject))(rows).sum()

    return h


def plot_integrand(
    fit: Fit, subject: Any, *, effect: int = 0, draws: int = 1024, df: float = 4.0, ax: Any = None
) -> np.ndarray:
    """Two axes: the subject's integrand beside its Laplace approximation, and the weights of importance draws.

    `effect` is the number of the effect to show. The draws come from Student's t with `df` degrees of freedom around
    the mode; `np.inf` gives the normal.
    """

    if fit.data.factors is not None or not fit.random_effects:
        raise ValueError("A subject's integrand needs a model with exactly one grouping factor.")
    if subject not in (labels := fit.data.labels.tolist()):
        raise ValueError(f"The fit has no subject {subject!r}. Its labels are {labels[:3]} and so on.")
    check_count("draws", draws, 2)
    check_count("effect", effect, 0)
    place = labels.index(subject)
    mode, df = fit.estimate.modes[place], StudentT(df).df
    if effect >= len(axes_by_name := fit._effect_axes()):
        raise ValueError(f"effect must be below the subject's number of effects, {len(axes_by_name)}, not {effect}.")
    name, along = axes_by_name[effect]
    if not along.any():
        raise ValueError(f"The effect {name!r} has a variance of zero, so there is no integrand to show.")
    h, steps = _log_integrand(fit, place), np.linspace(-_REACH, _REACH, 301)
    with jax.enable_x64(True):
        covariance = np.linalg.inv(-np.asarray(jax.jit(jax.jacfwd(jax.jacfwd(h)))(mode)))
        # Along this line the other effects stay at their best, as far as the approximation can tell.
        line = mode + np.outer(steps, covariance @ along / np.sqrt(along @ covariance @ along))
        proposal = scipy.stats.multivariate_t(mode, covariance, df, seed=generator(0))
        points = proposal.rvs(draws).reshape(draws, -1)
        heights = np.asarray(jax.jit(lambda u: jax.lax.map(h, u, batch_size=64))(np.vstack([mode, line, points])))
    heights = np.nan_to_num(heights - heights[0], nan=-np.inf, neginf=-np.inf)
    weights = scipy.special.softmax(heights[1 + len(line) :] - proposal.logpdf(points))

    left, right = axes = panels(ax, 2, sharex=True)
    x, name = line @ along, text(name)
    left.plot(x, np.exp(heights[1 : 1 + len(line)]), label="Integrand")
    left.plot(x, np.exp(-(steps**2) / 2), "--", label="Laplace")
    left.legend(frameon=False)
    left.set(xlabel=name, ylabel="Height, relative to the mode", title=f"Subject {text(subject)}", ylim=(0, None))
    right.axhline(1, color=GREY, linewidth=0.8)
    right.plot(points @ along, draws * weights, ".", markersize=3, alpha=0.6)
    title = f"Effective size {1 / (weights**2).sum():,.0f} of {draws:,} draws"
    right.set(xlabel=name, ylabel="Importance weight / mean", title=title, xlim=x[[0, -1]], ylim=(0, None))
    return axes
