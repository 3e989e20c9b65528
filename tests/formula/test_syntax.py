"""The grammar, the algebra of terms, and what a formula may not do."""

import itertools
from contextlib import suppress

import formulaic
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glmm_jax.formula.design import build_design
from glmm_jax.formula.errors import DataError, FormulaError
from glmm_jax.formula.functions import ALLOWED, OPERATORS
from glmm_jax.formula.terms import parse_formula, term_name
from tests.formula.frames import fixed, sample

FRAME = sample(24)


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a * b - a", "Intercept b a:b"),
        ("-1 + a", "a"),
        ("a + -1", "a"),
        ("0 + a + 1", "Intercept a"),
        ("(0 + a) + b", "a b"),
        ("a + (b - a)", "Intercept a b"),
        ("a + b + c - (a + b)", "Intercept c"),
        ("(a + b + c)^2", "Intercept a b c a:b a:c b:c"),
        ("a/b/c", "Intercept a a:b a:b:c"),
        ("a + b %in% a", "Intercept a b:a"),
        ("a:b + b:a", "Intercept a:b"),
        ("(1 | g) - 1 + a", "a"),
        ("(0 + a | g)", "Intercept"),
        ("a +\n b", "Intercept a b"),
    ],
)
def test_terms_expand_as_in_r(right, terms):
    assert [term_name(term) for term in parse_formula(f"y ~ {right}").terms] == terms.split()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "at its end"),
        ("y + x", "exactly one '~'"),
        ("y ~ x ~ z", "exactly one '~'"),
        ("~ x", "needs a response"),
        ("y ~ x +", "at its end: expected a column"),
        ("y ~ x z", r"'z' \(character 7\): expected an operator"),
        ("y ~ (1 | g", "never closed"),
        ("y ~ x)", "closes nothing"),
        ("y ~ `x", "never closed"),
        ("y ~ x + 1 | g", "brackets of its own"),
        ("y ~ (| g)", "expected a column"),
        ("y ~ (0 | g)", "no effects"),
        ("y ~ (1 | g + h)", "not a grouping factor"),
        ("y ~ (1 | g | h)", "on its own"),
        ("y ~ x:(1 | g)", "on its own"),
        ("y ~ x - (1 | g)", "cannot be subtracted"),
        ("y ~ (offset(x) | g)", "on its own"),
        ("y ~ cs(x)", "single bar"),
        ("y ~ ar1(f | g)", "no intercept"),
        ("y ~ ar1(0 + n | g)", r"write factor\(n\)"),
        ("y ~ (x | g) + (z | g)", "repeats the random effect 'Intercept'"),
        ("y ~ x^2", r"inside I\(\)"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ .", "name each predictor"),
        ("y ~ y + x", "also appears"),
        ("y + x ~ z", "one response"),
        ("cbind(y) ~ x", "two arguments"),
        ("y ~ cbind(x, z)", "whole response"),
        ("y ~ np.log(z)", "Did you mean 'log'"),
        ("y ~ poly(x, degre=2)", "degre"),
        ("y ~ poly(x, 1000000)", "from 1 to 100"),
        ("y ~ poly(n, 7)", "distinct values, which is 7"),
        ("y ~ ns(x, knots=99)", "inside the data"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nested more than"),
        ("y ~ " + ":".join("x" * 500), "nested more than"),
        ("y ~ " + "*".join("abcdefghijklmnopqrstuvwx"), "limit"),
        ("y ~ (" + "+".join(f"x{i}" for i in range(100)) + ")^8", "limit"),
        (None, "must be text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_formula_names_its_fault(formula, message):
    with pytest.raises(FormulaError, match=message):
        build_design(formula, FRAME)


@pytest.mark.parametrize(
    "term",
    [
        "open('{path}', 'w')",
        "I(open('{path}', 'w'))",
        "x.to_csv('{path}')",
        "np.save('{path}', x)",
        "I((x).tofile('{path}'))",
        "(1 | open('{path}', 'w'))",
        "offset(open('{path}', 'w'))",
        "`open('{path}', 'w')`",
        "eval('x')",
        "I(__import__('math').pi * x)",
        "I(x.__class__)",
        "I((lambda: x)())",
        "I(x[0])",
        "I([v for v in x])",
        "{{x + 1}}",
        "I(f'{{x}}')",
        "I(*x)",
        "sqrt(z, out=x)",
        "scale(x, _state=1)",
    ],
)
def test_a_formula_cannot_run_code(term, tmp_path):
    with pytest.raises((FormulaError, DataError)):
        build_design("y ~ " + term.format(path=tmp_path / "written"), FRAME)
    assert not list(tmp_path.iterdir())


def test_a_thousand_terms_do_not_exhaust_the_stack():
    assert len(parse_formula("y ~ " + " + ".join(f"x{i}" for i in range(1000))).terms) == 1001


def joined(parts, operators):
    return st.builds("({} {} {})".format, parts, st.sampled_from(operators), parts)


@settings(max_examples=80)
@given(
    st.sampled_from(["", "0 + "]),
    st.recursive(
        st.sampled_from(["x", "f", "h", "log(z)", "poly(z,2)", "bs(x, df=4)", "C(n)"]),
        lambda parts: joined(parts, ["+", ":", "*", "/"]),
        max_leaves=4,
    ),
)
def test_columns_are_those_of_formulaic(intercept, terms):
    expected = formulaic.model_matrix(intercept + terms, sample())
    found = fixed(f"y ~ {intercept}{terms}")
    assert found.all_names == list(expected.columns)
    np.testing.assert_allclose(found.matrix, expected[list(found.names)].to_numpy(float), atol=1e-14)


def build_or_refuse(formula):
    with suppress(FormulaError, DataError):
        design = build_design(formula, FRAME)
        mean = design.predictors["mean"]
        assert len(design.response.values) == len(FRAME)
        for columns in [mean.fixed, *(term.columns for term in mean.random)]:
            assert columns.matrix.shape == (len(FRAME), len(columns.names))
            assert np.isfinite(columns.matrix).all()


ATOMS = [*FRAME.columns, "0", "1", "2", "0.5", "1e999", "9" * 30, "'a'", "TRUE", "Inf", "pi", "`x`", "c()", "c(1, 2)"]
CALLS = [*ALLOWED, "offset", "cbind", "censored", "diag", "cs", "ar1"]
KEYWORDS = ["", "", "", "df=", "knots=", "levels=", "ref=", "raw=", "center=", "scale=", "constraints=", "ordered="]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda parts: st.one_of(
        joined(parts, [*OPERATORS, ":", "||", "%in%", "~"]),
        st.builds("{}{}".format, st.sampled_from("-!"), parts),
        st.builds("{}({})".format, st.sampled_from(CALLS), parts),
        st.builds("{}({}, {}{})".format, st.sampled_from(CALLS), parts, st.sampled_from(KEYWORDS), parts),
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.text() | st.lists(st.sampled_from([*ATOMS, *OPERATORS, *"(((())))~:,=`'. ", "log", "cs"])).map("".join))
def test_any_text_builds_or_gets_a_clear_error(text):
    build_or_refuse(text)
    build_or_refuse(f"y ~ {text}")


@settings(max_examples=400)
@given(EXPRESSIONS)
def test_any_expression_builds_or_gets_a_clear_error(text):
    for template in ["y ~ {}", "y ~ I({})", "{} ~ 1", "y ~ ({} | g)", "y ~ (1 | {})", "y ~ ar1(0 + {} | g)"]:
        build_or_refuse(template.format(text))


def test_contrasts_are_those_of_formulaic_whichever_terms_are_present():
    frame = sample().assign(k=lambda frame: np.resize(["p", "q", "r"], len(frame)))
    products = [":".join(term) for size in (1, 2, 3, 4) for term in itertools.permutations("fhkx", size)]
    rng = np.random.default_rng(0)
    for _ in range(60):
        terms = " + ".join([rng.choice(["0", "1"]), *rng.choice(products, rng.integers(1, 6))])
        assert fixed(f"y ~ {terms}", frame).all_names == list(formulaic.model_matrix(terms, frame).columns), terms
