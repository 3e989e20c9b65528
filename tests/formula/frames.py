"""The data and shortcuts that the formula tests share."""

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
