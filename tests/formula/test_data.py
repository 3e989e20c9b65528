"""Data as users hold it gives the arrays of clean data, or an error that names the cause."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmm_jax.formula.design import build_design
from glmm_jax.formula.errors import DataError, FormulaError
from tests.formula.frames import assert_same_arrays, fixed, sample

FORMULA = "y ~ scale(x) + poly(z, 2) + f + flag + offset(log(z)) + (1 + x | g) + (1 | h:g)"
OPTIONS = {"dispersion": "~ factor(n)", "columns": {"frequency": "n"}}


def lists(frame):
    return {name: [None if pd.isna(value) else value for value in column] for name, column in frame.items()}


FORMS = {
    "pandas": lambda d: d,
    "nullable": lambda d: d.convert_dtypes(),
    "object": lambda d: d.astype(object),
    "categorical": lambda d: d.astype({"f": pd.CategoricalDtype(["0", "a", "b", "c", "d"]), "g": "category"}),
    "lists": lists,
    "arrays": lambda d: {name: column.to_numpy() for name, column in d.items()},
    "series": dict,
    "masked": lambda d: {**dict(d), "x": np.ma.array(d.x.fillna(9.0).to_numpy(), mask=d.x.isna().to_numpy())},
    "decimal": lambda d: d.assign(x=[None if np.isnan(x) else Decimal(x) for x in d.x]),
    "polars": lambda d: pl.DataFrame(lists(d)),
    "polars categories": lambda d: pl.DataFrame(lists(d)).cast({"f": pl.Enum(list("abcd")), "h": pl.Categorical}),
    "polars series": lambda d: pl.DataFrame(lists(d)).cast({"g": pl.Int16, "n": pl.Int128}).to_dict(),
}


def with_holes():
    frame = sample().assign(flag=lambda d: (d.y > 0).astype(object), unused=np.nan)
    frame.loc[3, "f"] = "d"  # a level that only a dropped row has
    for row, name in enumerate(["y", "x", "z", "n", "f", "h", "g", "flag"]):
        frame[name] = frame[name].where(frame.index != 3 * row + 3)
    return frame


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_as_if_cleaned_by_hand(form):
    clean = with_holes().drop(columns="unused").dropna().astype({"n": int, "g": int, "flag": bool})
    design = build_design(FORMULA, FORMS[form](with_holes()), **OPTIONS)
    assert_same_arrays(design, build_design(FORMULA, clean, **OPTIONS))
    assert design.index.tolist() == design.positions.tolist() == clean.index.tolist()
    assert design.n_dropped == 8
    assert len(design.notes) == 1
    assert design.notes[0].startswith("Dropped 8 rows of 60 for missing values (y: 1, x: 1")


@given(st.permutations(range(60)))
def test_a_shuffled_index_with_repeats_is_kept(order):
    frame = with_holes().iloc[order].rename(index=lambda row: f"r{row // 2}")
    design = build_design("y ~ x + f + (1 | g)", frame)
    kept = frame.dropna(subset=["y", "x", "f", "g"])
    assert design.index.equals(kept.index)
    np.testing.assert_array_equal(design.response.values, kept.y)
    np.testing.assert_array_equal(design.groups["g"].labels(), frame.g.iloc[design.positions])


@pytest.mark.parametrize("kind", [dict, pl.DataFrame])
def test_long_integer_labels_stay_distinct_beside_a_missing_one(kind):
    frame = kind({"y": [1, 2, 3], "g": [2**60, None, 2**60 + 1]})
    assert build_design("y ~ (1 | g)", frame).groups["g"].levels.tolist() == [2**60, 2**60 + 1]


def changed(name, value):
    frame = sample().rename(index="r{}".format)
    return frame.assign(**{name: frame[name].astype(object).where(frame.index != "r5", value)})


@pytest.mark.parametrize(
    ("formula", "frame", "message"),
    [
        ("y ~ dose", sample().assign(**{"Dose ": 1}), "no column 'dose'. Did you mean 'Dose '"),
        ("y ~ (1 | subject)", sample(), "no column 'subject'. Its columns are 'y', 'x'"),
        ("y ~ x", changed("x", np.inf), "'x' is infinite in row 'r5'"),
        ("y ~ poly(x, 2)", changed("x", np.inf), "'x' is infinite in row 'r5'"),
        ("y ~ x", changed("y", -np.inf), "'y' is infinite in row 'r5'"),
        ("y ~ offset(log(z))", changed("z", 0.0), r"'log\(z\)' is infinite in row 'r5' \(z = 0.0\)"),
        ("y ~ I(sqrt(z) > 1)", changed("z", -1.0), r"not a number \(NaN\) in row 'r5'"),
        ("y ~ x:z", sample().assign(x=1e200, z=1e200), "'x:z' is infinite in row 0 and 59"),
        ("y ~ x", changed("x", "n/a"), "'x' looks numeric but arrived as text: 'n/a' in row 'r5'"),
        ("y ~ x", changed("y", "1.2 kg"), "'y' looks numeric.*'1.2 kg' in row 'r5'"),
        ("y ~ n", changed("n", "n/a"), "'n' looks numeric"),
        ("y ~ log(z)", changed("z", "?"), r"'z' is used as a number.*'\?' in row 'r5'"),
        ("y ~ x", sample().assign(x=lambda d: [f"{x:.2f}".replace(".", ",") for x in d.x]), "'x'.*decimal commas"),
        ("y ~ x", sample().astype({"x": str}), "'x' looks numeric"),
        ("y ~ x", sample().assign(x=[f"{x} mg" for x in np.arange(60) / 4]), "'x' looks numeric"),
        ("y ~ x", sample().assign(x=pd.date_range("2020", periods=60)), "'x' holds dates"),
        ("y ~ x", sample().assign(x=[f"{x} mg" for x in range(60)]), "'x' looks numeric"),
        ("y ~ x", sample().astype({"x": str}).astype({"x": "category"}), "'x' looks numeric"),
        ("y ~ x", sample().assign(x=1j), "'x' holds complex"),
        ("y ~ x", sample().assign(x=[[1]] * 60), "'x' must hold one value per row"),
        ("y ~ x", sample().iloc[:0], "no rows"),
        ("y ~ x", {}, "no columns"),
        ("y ~ x", sample().assign(x=None), r"every row has a missing value \(x: 60\)"),
        ("y ~ f", sample().query("f == 'a'"), "'f' has only one level, 'a'"),
        ("y ~ (1 | g)", sample().head(10), "'g' has only one level"),
        ("h ~ x", sample().query("h == 'v'"), "'h' has only one level"),
        ("y ~ factor(x) * factor(z)", sample(), "3,600 columns and the limit is 2,000"),
        ("y ~ (factor(x) | g)", sample(300), "300 columns and the limit is 200"),
        ("y ~ Intercept", sample().assign(Intercept=1), "would be named 'Intercept'"),
        ("y ~ x", sample().rename(columns={"z": "x"}), "2 columns named 'x'"),
        ("y ~ x", {"y": [1, 2], "x": [1]}, "'x' has 1 row"),
        ("y ~ x", {"y": [1, 2], "x": np.eye(2)}, "shape is"),
        ("y ~ x", {"y": sample().y, "x": sample().x[::-1]}, "different index"),
        ("y ~ x", pl.LazyFrame({"y": [1]}), "not LazyFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_names_its_fault(formula, frame, message):
    with pytest.raises(DataError, match=message):
        build_design(formula, frame)


@pytest.mark.parametrize(
    ("formula", "frame", "note"),
    [
        ("y ~ f", changed("f", "A"), "('A' and 'a')"),
        ("y ~ (1 | f)", changed("f", "a "), "('a' and 'a ')"),
        ("y ~ (1 | f)", changed("f", "NA"), "'NA' counts as a level"),
        ("y ~ n", sample().astype({"n": str}), "used as a factor with 7 levels"),
        ("y ~ n", changed("n", "8+"), "used as a factor with 8 levels"),
        ("y ~ x", sample(20).astype({"x": str}).astype({"x": "category"}), "used as a factor with 20 levels"),
        ("y ~ x", sample().assign(x=pd.date_range("2020", periods=60).astype(str)), "a factor with 60 levels"),
    ],
)
def test_doubtful_labels_are_pointed_out(formula, frame, note):
    (found,) = build_design(formula, frame).notes
    assert note in found


def test_numbers_as_text_are_labels_where_the_formula_says_so():
    frame = sample().astype({"x": str})
    assert build_design("y ~ (1 | x)", frame).notes == ()
    assert len(fixed("y ~ factor(x)", frame).names) == 60


def test_rows_of_zero_weight_are_absent():
    frame = sample().assign(w=lambda d: 1.0 * (d.f != "a"), v=lambda d: d.g + 0.5)
    columns = {"frequency": "w", "trials": "n", "precision": "z", "group_weights": "v"}
    design = build_design("y ~ f + (1 | g)", frame, columns=columns)
    assert_same_arrays(design, build_design("y ~ f + (1 | g)", frame.query("w > 0"), columns=columns))
    np.testing.assert_array_equal(design.weights["precision"], frame.z[frame.w > 0])
    assert (design.n_dropped, design.notes) == (20, ("Dropped 20 rows with a zero in 'w'.",))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"trials": "z"}, "trials='z' must hold whole numbers.*row 0"),
        ({"precision": "x"}, "precision='x'.*not negative"),
        ({"frequency": "f"}, "'f' is used as a number"),
        ({"group_weights": "n"}, "varies within g 0"),
        ({"frequency": np.ones(60)}, "name of a column"),
        ({"weights": "n"}, "not a kind of weight"),
    ],
)
def test_bad_weights(columns, message):
    with pytest.raises((DataError, FormulaError), match=message):
        build_design("y ~ (1 | g)", sample(), columns=columns)
