"""Plots through matplotlib. Each takes the axes to draw on, or makes a figure, and returns the axes."""

from typing import Any

import numpy as np
import scipy
lazy import pandas as pd

from glmm_jax.inference.intervals import normal_quantile
from glmm_jax.inference.responses import Responses, generator
lazy from glmm_jax.inference.result import Fit

_MAX_POINTS = 5000
_MAX_LABELS = 60
_MAX_PANELS = 36
GREY = "0.55"


def text(label: Any) -> str:
    """A label as plain text: matplotlib reads mathematics between dollar signs."""
    return (":".join(map(str, label)) if isinstance(label, tuple) else str(label)).replace("$", r"\$")


def panels(ax: Any, count: int, height: float = 3.2, **options: Any) -> np.ndarray:
    """`count` axes in a flat array."""
    if ax is not None:
        if len(axes := np.ravel(np.array(ax, dtype=object))) != count:
            raise ValueError(f"This plot has {count} panels, but ax holds {len(axes)}.")
        return axes
    if count > _MAX_PANELS:
        raise ValueError(f"This plot would have {count:,} panels, and the limit is {_MAX_PANELS}. Choose fewer.")
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError('Plots need matplotlib: pip install "glmm_jax[plots]".') from error
    columns = count if count <= 4 else int(np.ceil(np.sqrt(count)))
    rows, width = -(-count // columns), 5.2 if count == 1 else 3.6
    size = width * columns, height * rows
    axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)[1].ravel()
    for spare in axes[count:]:
        spare.remove()
    for one in axes[:count]:
        one.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def _thinned(n: int) -> np.ndarray:
    """Evenly spaced places among `n`, with the first and the last."""
    return np.linspace(0, n - 1, min(n, _MAX_POINTS)).round().astype(int)


def plot_residuals(fit: Fit, against: Any = None, *, seed: Any = 0, ax: Any = None) -> np.ndarray:
    """Two axes of quantile residuals: against normal quantiles, and with their quartiles along a predictor.

    `against` is a column's name, or a value for each row. By default it is the rank of the mean at zero effects.
    """
    column, label = _along(fit.responses, against)
    uniform = fit.residuals("quantile", seed=seed).to_numpy()
    left, right = axes = panels(ax, 2)
    n, normal = len(uniform), scipy.special.ndtri(np.sort(uniform).clip(2.0**-53, 1 - 2.0**-53))
    ranks = np.unique(np.r_[: min(n, 200), _thinned(n), max(n - 200, 0) : n])
    expected = scipy.special.ndtri((ranks + 0.5) / n)
    band = [scipy.special.ndtri(scipy.special.betaincinv(ranks + 1, n - ranks, p)) for p in (0.025, 0.975)]
    left.fill_between(expected, *band, color="0.88", linewidth=0)
    left.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
    left.plot(expected, normal[ranks], ".", markersize=4)
    left.set(xlabel="Normal quantile", ylabel="Residual's normal score")

    if column.dtype.kind in "iuf":
        x = column.to_numpy(float)
        bins = pd.qcut(column.rank(), int(np.clip(n // 40, 1, 12)), labels=False, duplicates="drop").fillna(0)
    else:
        bins, labels = pd.factorize(column, sort=True)
        x = bins + np.random.default_rng(0).uniform(-0.25, 0.25, n)
        if len(labels) <= _MAX_LABELS:
            right.set_xticks(range(len(labels)), [text(name) for name in labels], rotation=90 * (len(labels) > 5))
    shown = np.random.default_rng(0).permutation(n)[:_MAX_POINTS]
    right.plot(x[shown], uniform[shown], ".", markersize=3, alpha=0.4)
    grouped = pd.DataFrame({"x": x, "u": uniform}).groupby(np.asarray(bins))
    for quartile in 0.25, 0.5, 0.75:
        right.axhline(quartile, color=GREY, linewidth=0.8)
        right.plot(grouped["x"].median(), grouped["u"].quantile(quartile), ".-", color="C3", linewidth=1.2)
    right.set(xlabel=text(label), ylabel="Quantile residual", ylim=(-0.02, 1.02), yticks=[0, 0.25, 0.5, 0.75, 1])
    return axes


def _along(responses: Responses, against: Any) -> tuple[pd.Series, Any]:
    if against is None:  # a mean that used the modes would depend on the response, and so show a false trend
        means = responses.in_order(
            responses.on_response_scale(responses.moments(responses.effects("zero"), generator(0))[0])
        )
        return pd.Series(means).rank(pct=True), "Rank of the predicted mean"
    if isinstance(against, str):
        return pd.Series(responses.column(against)), against
    if isinstance(against, pd.Series) and against.index.is_unique:
        against = against.reindex(responses.index)
    if np.shape(against) != (len(responses.index),) or (column := pd.Series(against)).isna().any():
        raise ValueError(f"against must be a column's name, or a value for each of the {len(responses.index):,} rows.")
    return column, "Predictor" if column.name is None else column.name


def plot_random_effects(fit: Fit, group: str | None = None, *, level: float = 0.95, ax: Any = None) -> np.ndarray:
    """A caterpillar plot of one grouping factor's effects with intervals: axes for each effect, sorted by the first."""
    tables = fit.random_effects
    if not tables:
        raise ValueError("The model has no random effects.")
    if group not in tables and (group is not None or len(tables) > 1):
        raise ValueError(f"group must name a grouping factor, one of {list(tables)}, not {group!r}.")
    group = next(iter(tables)) if group is None else group
    modes, deviations = tables[group], fit.random_effects_sd[group]
    z, order = normal_quantile(level), np.argsort(modes.iloc[:, 0].to_numpy(), kind="stable")
    order = order[_thinned(len(order))]
    named, y = len(order) <= _MAX_LABELS, np.arange(len(order))
    axes = panels(ax, modes.shape[1], max(3.2, 0.17 * len(order) + 0.7) if named else 4, sharey=True)
    for one, name in zip(axes, modes.columns, strict=True):
        centre, reach = modes[name].to_numpy()[order], z * deviations[name].to_numpy()[order]
        one.axvline(0, color=GREY, linewidth=0.8)
        one.hlines(y, centre - reach, centre + reach, linewidth=1.2 if named else 0.4, alpha=1 if named else 0.4)
        one.plot(centre, y, "o", markersize=4 if named else 1, color="C0" if named else "k")
        one.set_yticks(y if named else [], [text(label) for label in modes.index[order]] if named else [], size=8)
        one.set_xlabel(text(name))
    axes[0].set_ylabel(text(tuple(modes.index.names)))
    return axes


def curves(table: pd.DataFrame, numeric: bool, ylabel: str, ax: Any) -> Any:
    """Estimates along the last level of the index, with bands or bars, in a colour for each value of the others."""
    (one,), (*others, name) = panels(ax, 1), table.index.names
    levels = list(range(len(others))) if len(others) > 1 else 0
    lines = list(table.groupby(level=levels, sort=False)) if others else [(None, table)]
    handles = []
    for k, (_, part) in enumerate(lines):
        part = part.sort_index() if numeric else part
        x = part.index.get_level_values(-1)
        if numeric:
            handles += one.plot(x, part["estimate"])
            one.fill_between(x, part["lower"], part["upper"], color=handles[-1].get_color(), alpha=0.2, linewidth=0)
        else:
            places = np.arange(len(x)) + 0.5 * ((k + 0.5) / len(lines) - 0.5)
            handles += one.plot(places, part["estimate"], "o", markersize=5)
            one.vlines(places, part["lower"], part["upper"], color=handles[-1].get_color())
            one.set_xticks(range(len(x)), [text(label) for label in x])
            one.set_xlim(-0.5, len(x) - 0.5)
    if others:
        names = [" " + text(f"{label:.4g}" if isinstance(label, float) else label) for label, _ in lines]
        one.legend(handles, names, title=text(tuple(others)), frameon=False)
    one.set(xlabel=text(name), ylabel=text(ylabel))
    return one


def plot_profile(fit: Fit, parameters: Any = None, *, level: float = 0.95, ax: Any = None) -> np.ndarray:
    """Axes for each parameter's profile, which is a V with straight arms where a Wald interval is right.

    `parameters` are as in `profile`, or its result. The limits at `level` are where a curve meets the dashed line.
    """
    z = normal_quantile(level)
    table = parameters if isinstance(parameters, pd.DataFrame) else fit.profile(parameters, level=1 - (1 - level) / 5)
    if not {"parameter", "value", "zeta"}.issubset(table.columns):
        raise ValueError("parameters must be names, or the frame that fit.profile returns.")
    finite = np.isfinite(table[["value", "zeta"]].to_numpy(float)).all(1)
    parts = list(table[finite].groupby("parameter", sort=False))
    if not parts:
        raise ValueError("None of these parameters has a finite value on its profile, so there is nothing to plot.")
    axes = panels(ax, len(parts), 2.6, sharey=True)
    for one, (name, part) in zip(axes, parts, strict=True):
        part = part.sort_values("value").drop_duplicates("value")
        x, zeta = part["value"].to_numpy(), part["zeta"].to_numpy()
        dense = np.union1d(x, np.linspace(x[0], x[-1], 200))
        one.axhline(z, color=GREY, linewidth=0.8, linestyle="--")
        one.plot(dense, np.abs(scipy.interpolate.PchipInterpolator(x, zeta)(dense) if len(x) > 1 else zeta), color="C0")
        one.plot(x, np.abs(zeta), ".", color="C0")
        one.set(xlabel=text(name), ylim=(0, 1.3 * z))
        if (place := one.get_subplotspec()) is None or place.is_first_col():
            one.set_ylabel("√(2 × fall in log likelihood)")
    return axes
