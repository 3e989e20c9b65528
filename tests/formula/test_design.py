"""What each piece of a formula means."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

from glmm_jax.formula.design import build_design
from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.formula.evaluation import Evaluator
from glmm_jax.formula.frames import read_table
from glmm_jax.formula.syntax import parse
from tests.formula.frames import fixed, random, sample


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("x", []),
        ("(x | g)", [("g", "us", "Intercept x")]),
        ("(0 + x | g) + (1 | g)", [("g", "us", "x"), ("g", "us", "Intercept")]),
        ("(x - 1 | g)", [("g", "us", "x")]),
        ("(1 + f || g)", [("g", "diag", "Intercept f[T.b] f[T.c]")]),
        ("diag(x | g)", [("g", "diag", "Intercept x")]),
        ("cs(0 + h | g)", [("g", "cs", "h[u] h[v]")]),
        ("ar1(0 + h | g) + diag(0 + h | g)", [("g", "ar1", "h[u] h[v]"), ("g", "diag", "h[u] h[v]")]),
        ("(1 | g:f) + (0 + x | f:g)", [("g:f", "us", "Intercept"), ("g:f", "us", "x")]),
        ("(1 | g/f/h)", [(group, "us", "Intercept") for group in ["g", "f:g", "h:f:g"]]),
    ],
)
def test_random_terms(right, expected):
    assert [(t.group, t.covariance, " ".join(t.columns.names)) for t in random(f"y ~ {right}")] == expected


def test_three_predictors_share_rows_and_groups():
    frame = sample()
    design = build_design(
        "y ~ x * h + offset(log(z)) + offset(n) + (x | g)", frame, zero_inflation="~ (1 | g)", dispersion="~ 0 + h"
    )
    mean, zero, dispersion = design.predictors.values()
    assert mean.fixed.terms == ("Intercept", "x", "h", "x:h")
    assert_allclose(mean.offset, np.log(frame.z) + frame.n)
    assert_array_equal(mean.random[0].columns.matrix, np.column_stack([np.ones(60), frame.x]))
    assert (zero.fixed.names, zero.offset, zero.random[0].group) == (("Intercept",), None, "g")
    assert dispersion.fixed.names == ("h[u]", "h[v]")
    assert (list(design.groups), design.notes, design.n_dropped) == (["g"], (), 0)


def test_a_model_may_have_no_fixed_effects():
    assert fixed("y ~ 0 + (1 | g)").matrix.shape == (60, 0)


def test_group_labels_are_sorted_and_combinations_never_merge():
    frame = {"y": [1, 2, 3], "a": pd.Categorical(["p:q", "p", "p"], ["z", "p:q", "p"]), "b": ["r", "q:r", "q:r"]}
    groups = build_design("y ~ (1 | a)", frame).groups | build_design("y ~ (1 | a:b)", frame).groups
    assert groups["a"].levels.tolist() == ["p", "p:q"]
    assert groups["a:b"].levels.tolist() == [("p", "q:r"), ("p:q", "r")]
    assert groups["a"].codes.tolist() == groups["a:b"].codes.tolist() == [1, 0, 0]


def test_ar1_follows_numeric_or_declared_order():
    frame = sample().assign(t=np.arange(60) % 3 + 9)
    assert random("y ~ ar1(0 + factor(t) | g)", frame)[0].columns.names == tuple(f"factor(t)[{t}]" for t in (9, 10, 11))
    frame["f"] = pd.Categorical(frame.f, ["c", "a", "b"])
    assert random("y ~ ar1(0 + f | g)", frame)[0].columns.names == ("f[c]", "f[a]", "f[b]")
    with pytest.raises(DataError, match="time order"):
        random("y ~ ar1(0 + t | g)", frame.assign(t="day" + frame.t.astype(str)))
    for gappy in [frame.assign(f=frame.t**2), frame.assign(f=frame.f.cat.set_categories(["c", "lost", "a", "b"]))]:
        assert "unevenly spaced" in build_design("y ~ ar1(0 + factor(f) | g)", gappy).notes[0]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(n^2)", lambda d: d.n**2),
        ("I(-n^2 + 2^-1 * 2^3^2)", lambda d: 256 - d.n**2),
        ("I(n - 1 - x / 2 / z)", lambda d: d.n - 1 - d.x / 2 / d.z),
        ("I(x - mean(x))", lambda d: d.x - d.x.mean()),
        ("scale(x)", lambda d: (d.x - d.x.mean()) / d.x.std()),
        ("I(f == 'a' | !x > 0)", lambda d: (d.f == "a") | (d.x <= 0)),
        ("I(f %in% c('a', 'c'))", lambda d: d.f != "b"),
        ("ifelse(x > 0, log(x), 0)", lambda d: np.log(d.x.where(d.x > 0, 1))),
        ("sin(2 * pi * z)", lambda d: np.sin(2 * np.pi * d.z)),
        ("log(z, base=2)", lambda d: np.log2(d.z)),
    ],
)
def test_expressions(term, expected):
    assert_allclose(fixed(f"y ~ 0 + {term}").matrix[:, 0], expected(sample()))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "Int16", "int64"])
def test_integers_do_not_overflow(dtype):
    frame = pd.DataFrame({"y": [1, 2, 3], "n": pd.array([2, 100, 127], dtype)})
    assert_allclose(fixed("y ~ 0 + I(n^10)", frame).matrix[:, 0], np.array([2.0, 100, 127]) ** 10)


def test_backticked_and_dotted_names():
    frame = sample().rename(columns={"x": "dose (mg) | day", "z": "body.mass", "g": "site id", "n": "class"})
    design = build_design("y ~ `dose (mg) | day` + log(body.mass) + class + (1 | `site id`)", frame)
    assert design.predictors["mean"].fixed.names == ("Intercept", "dose (mg) | day", "log(body.mass)", "class")
    assert list(design.groups) == ["site id"]


def test_choosing_the_reference_level():
    columns = fixed("y ~ relevel(f, ref='c')")
    assert_array_equal(columns.matrix[:, 1], sample().f == "a")
    assert_array_equal(fixed("y ~ factor(f, levels=c('c', 'a', 'b'))").matrix, columns.matrix)


def test_ns_spans_natural_splines_with_knots_at_quantiles():
    x = sample().x.to_numpy()
    spline = CubicSpline(np.quantile(x, [0, 1 / 3, 2 / 3, 1]), [0, 2, -1, 3], bc_type="natural")(x)
    basis = fixed("y ~ 0 + ns(x, 3)").matrix
    assert basis.shape == (60, 3)
    assert_allclose(basis @ np.linalg.lstsq(basis, spline)[0], spline, atol=1e-12)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 3)", "bs(x, 5)", "ns(x, 3)", "cr(x, 4)", "I(x / sd(x))"])
def test_states_reproduce_a_single_row(term):
    design = build_design(f"y ~ 0 + {term}", sample())
    value = Evaluator(read_table(sample().iloc[[7]], ["x"]), {}, design.states).variable(parse(term))
    row = np.ravel(list(value.values()) if isinstance(value, dict) else value)
    assert_allclose(row, design.predictors["mean"].fixed.matrix[7], atol=1e-14)


def test_the_users_functions():
    def shift(x, by):
        x += by
        return x

    functions = {"shift": shift, "both": lambda x: np.c_[x, x**2], "side": lambda x: np.where(x > 0, "up", "down")}
    columns = fixed("y ~ 0 + shift(x, by=2) + x + both(z) + side(x):n", functions=functions)
    assert columns.names[2:] == ("both(z)[0]", "both(z)[1]", "side(x)[down]:n", "side(x)[up]:n")
    assert_array_equal(columns.matrix[:, :2], np.c_[sample().x + 2, sample().x])
    with pytest.raises(FormulaError, match="each of 60 rows"):
        fixed("y ~ total(x)", functions={"total": np.sum})


def test_responses():
    frame = sample().assign(o=lambda d: pd.Categorical(d.f, ["c", "unused", "b", "a"], ordered=True))

    def response(text):
        return build_design(f"{text} ~ 1", frame).response

    assert (response("log(z)").name, response("log(z)").kind) == ("log(z)", "numeric")
    assert_array_equal(response("x > 0").values, frame.x > 0)
    assert_array_equal(response("h").values, frame.h == "v")
    assert_array_equal(response("cbind(n, 9 - n)").values, np.c_[frame.n, 9 - frame.n])
    assert (response("o").levels.tolist(), response("o").ordered, response("f").ordered) == (list("cba"), True, False)
    assert_array_equal(response("o").values[:3], [1, 2, 0])


def test_a_missing_or_infinite_censoring_bound_is_open():
    frame = {"lo": [1, None, 2, -np.inf, None, 0], "hi": [1, 3, None, 4, None, np.inf]}
    design = build_design("censored(log(lo), log(hi)) ~ 1", frame)
    assert_allclose(np.exp(design.response.values), [[1, 1], [0, 3], [2, np.inf], [0, 4], [0, np.inf]])
    assert design.positions.tolist() == [0, 1, 2, 3, 5]
    events = {"t": [1, 2, 3], "seen": [True, None, False]}
    response = build_design("censored(t, ifelse(seen, t, Inf)) ~ 1", events).response
    assert response.values.tolist() == [[1, 1], [3, np.inf]]
    with pytest.raises(DataError, match=r"row 1 \(lo = 5, hi = 3\)"):
        build_design("censored(lo, hi) ~ 1", {"lo": [1, 5], "hi": [2, 3]})
    with pytest.raises(DataError, match=r"'log\(lo\)' is not a number"):
        build_design("censored(log(lo), hi) ~ 1", {"lo": [1, -5], "hi": [2, 3]})


def test_memory_follows_rows_and_not_groups():
    rows = 100_000
    frame = {name: np.random.default_rng(seed).normal(size=rows) for seed, name in enumerate("yab")}
    tracemalloc.start()
    design = build_design("y ~ a + b + (a | g)", {**frame, "g": np.arange(rows) // 5})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(design.groups["g"].levels) == 20_000
    assert peak < 16 * 8 * rows
