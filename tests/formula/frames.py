"""The data and shortcuts that the formula tests share."""

from pathlib import Path

import numpy as np
import pandas as pd

from glmm_jax.formula.design import build_design


def sample(rows=60):
    rng = np.random.default_rng(0)
    row = np.arange(rows)
    return pd.DataFrame(
        {
            "y": rng.normal(size=rows),
            "x": rng.normal(size=rows),
            "z": rng.uniform(1, 2, rows),
            "n": row % 7 + 1,
            "f": np.array(["b", "a", "c"])[row % 3],
            "h": np.array(["u", "v"])[row % 2],
            "g": row // 10,
        }
    )


def fixed(formula, frame=None, **options):
    return build_design(formula, sample() if frame is None else frame, **options).predictors["mean"].fixed


def random(formula, frame=None):
    return build_design(formula, sample() if frame is None else frame).predictors["mean"].random


def assert_same_arrays(one, other):
    def arrays(design):
        found = [design.response.values, *design.weights.values()]
        for name, group in design.groups.items():
            found += [name, group.codes, group.levels.tolist()]
        for predictor in design.predictors.values():
            found.append(predictor.offset)
            for columns in [predictor.fixed, *(term.columns for term in predictor.random)]:
                found += [columns.names, columns.matrix]
        return found

    np.testing.assert_equal(arrays(one), arrays(other))


def example(name):
    return pd.read_csv(Path(__file__).parents[2] / "examples" / "data" / f"{name}.csv")


def clustered(seed=0, groups=30):
    """Groups of ten rows, so that tests share compiled code; `eta` has a random intercept and slope."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), 10)
    x, z, u = rng.normal(size=len(g)), rng.normal(size=len(g)), rng.normal(size=(groups, 2))
    eta = 0.3 + 0.5 * x - 0.3 * z + 0.8 * u[g, 0] + (0.2 * u[g, 0] + 0.5 * u[g, 1]) * x
    frame = pd.DataFrame({"g": g, "x": x, "z": z, "f": np.array(["a", "b", "c"])[np.arange(len(g)) % 3], "eta": eta})
    binary = rng.binomial(1, 1 / (1 + np.exp(-eta)))
    return frame.assign(y=rng.normal(eta), binary=binary, count=rng.poisson(np.exp(eta)))


def assert_same_fit(one, other):
    assert one.converged and other.converged and one.singular == other.singular
    assert abs(one.log_likelihood - other.log_likelihood) < 1e-6
    np.testing.assert_allclose(one.coef, other.coef[one.coef.index], atol=1e-4)
    np.testing.assert_allclose(one.coef_se, other.coef_se[one.coef.index], rtol=1e-3)
    np.testing.assert_allclose(*(np.sort(fit.variance_components["sd"]) for fit in (one, other)), atol=1e-4)
