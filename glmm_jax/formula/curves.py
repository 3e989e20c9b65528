"""`FormulaFit.plot_curve`: marginal means along one predictor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glmm_jax.formula.grids import as_names, has_two_values, predictor_columns
from glmm_jax.inference import plots
lazy from glmm_jax.formula.result import FormulaFit

_POINTS = 100
_MAX_CURVES = 20


def plot_curve(
    fit: FormulaFit,
    variable: str,
    by: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Marginal means with confidence bands over the range of `variable`, or with bars at each of its levels.

    There is a curve for each level of `by`, or for its quartiles. `at` and `options` are those of `marginal_means`.
    """
    if not isinstance(variable, str):
        raise TypeError(f"variable must be the name of one column, not {variable!r}. Give others as by=.")
    labelled, table = predictor_columns(fit, fit.design.groups), fit.design.table.columns
    names, scale = as_names(by), options.get("scale", "response")
    numbers = {
        name: table[name].to_numpy(float)
        for name in [*names, variable]
        if not labelled.get(name, True) and not has_two_values(table[name])
    }
    spread = {name: np.unique(np.quantile(x, [0.25, 0.5, 0.75])) for name, x in numbers.items()}
    if variable in numbers:
        spread[variable] = np.linspace(numbers[variable].min(), numbers[variable].max(), _POINTS)
    means = fit.marginal_means([*names, variable], at=spread | dict(at or {}), **options)
    if scale == "probability":
        means = means.swaplevel()
    if (count := len(means) // means.index.get_level_values(-1).nunique()) > _MAX_CURVES:
        raise ValueError(
            f"This plot would have {count:,} curves, and the limit is {_MAX_CURVES}. Choose some with at=."
        )
    response = "Probability" if fit.family.takes_trials else fit.design.response.name
    label = {"response": response, "link": "Linear predictor"}.get(scale, scale.replace("_", " ").capitalize())
    return plots.curves(means, variable in numbers, label, ax)
