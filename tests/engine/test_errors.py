"""Bad input gets an error that names its cause; precision is never lost in silence."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import glmm_jax as gj
from tests.engine import models as m


def run(log_likelihood=m.poisson_row, log_density=m.normal_effects, q=1, method=m.LAPLACE, start=None, **options):
    model = gj.Model(log_likelihood, log_density, np.zeros(q), **options)
    return gj.integrate(model, m.PARAMS, m.DATA, method, start=start)


MISTAKES = {
    r"rows\['x'\] has length 2, but by has 3 labels": lambda: gj.group({"x": [1, 2]}, [0, 0, 1]),
    "must not be empty": lambda: gj.group({"x": []}, []),
    "rows is empty": lambda: gj.group({}, [0]),
    "missing label at position 1": lambda: gj.group([1, 2], [0.0, np.nan]),
    "missing label at position 0": lambda: gj.group([1, 2], [None, "a"]),
    "mixes labels of type int and str": lambda: gj.group([1, 2], [1, "1"]),
    r"rows\['x'\] is not numeric": lambda: gj.group({"x": ["a"]}, [0]),
    "too large for int32": lambda: gj.group([2**40], [0], dtype=np.float32),
    "by is being traced": lambda: jax.jit(lambda by: gj.group(np.ones(1), by))(np.zeros(1)),
    "subjects has no entry for subject 2": lambda: gj.group([1, 2], [1, 2], subjects={1: 0.0}),
    "not negative, unlike that of subject 'b'": lambda: gj.group([1, 2], ["a", "b"], weights=[1, -1]),
    "weights has length 3, but there are 2 subjects": lambda: gj.group([1, 2, 3], [0, 0, 1], weights=[1, 1, 1]),
    "size must be a positive whole number": lambda: m.DATA.batches(0, m.KEY),
    r"log_likelihood must return a scalar, but returned an array of shape \(1,\)": lambda: run(lambda p, b, row: b),
    "log_density must return a scalar, but returned NoneType": lambda: run(log_density=lambda p, b: None),
    r"log_likelihood must take \(params, b, row\)": lambda: run(lambda b, row: 0.0),
    "the data need a table": lambda: run(subject_term=lambda p, b, subject: 0.0),
    "support must hold": lambda: run(support="positive"),
    r"support\['sd'\] matches nothing": lambda: gj.log_integral(jnp.sum, {"b": 0.0}, support={"sd": gj.positive}),
    r"by=frame\['id'\]": lambda: gj.group([1.0], "id"),
    r"Index 1 is out of range for an array of shape \(1,\)": lambda: run(lambda p, b, row: b[0] + b[1]),
    r"Index -4 is out of range for an array of shape \(3,\)": lambda: run(lambda p, b, row: b[-1] + p[-4]),
    "effects must be finite": lambda: gj.Model(m.poisson_row, m.normal_effects, np.array([np.nan])),
    "start must be finite": lambda: gj.log_integral(lambda b: -(b**2), np.inf),
    "not a count": lambda: gj.Model(m.poisson_row, m.normal_effects, 2),
    "effects has 0 entries": lambda: run(q=0),
    r"start has shape \(3, 1\)": lambda: run(start=np.zeros((3, 1))),
    "the limit is 1,048,576": lambda: run(q=50, method=m.QUADRATURE),
    "nodes must be a whole number": lambda: gj.Quadrature(0),
    "draws must be a whole number": lambda: gj.Importance(1e3),
    "key must be a JAX random key": lambda: run(method=gj.Importance(64, 0)),
    "df must be from 1 to": lambda: gj.StudentT(1e15),
    "Each of the centres has 2 entries": lambda: run(method=gj.Importance(proposal=gj.Mixture([[0, 1]]))),
    "is for gj.fit": lambda: run(method=gj.Auto()),
    "data must come from gj.group": lambda: gj.log_marginal(m.POISSON, m.PARAMS, m.ROWS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_32_bit_mode_is_refused_and_grouping_keeps_full_precision():
    with jax.enable_x64(False):
        data = gj.group(m.ROWS, m.BY)
        for function in (gj.log_marginal, gj.integrate, gj.posterior):
            with pytest.raises(RuntimeError, match="jax_enable_x64"):
                function(m.POISSON, m.PARAMS, data)
    assert (np.asarray(data.rows["x"]) == m.ROWS["x"]).all()


@pytest.mark.parametrize(("method", "x64"), [(m.LAPLACE, False), (m.QUADRATURE, True), (m.IMPORTANCE, False)])
@pytest.mark.slow
def test_single_precision_on_request(method, x64):
    with jax.enable_x64(x64):
        data = gj.group(m.ROWS, m.BY, dtype=jnp.float32)
        value, gradient = jax.value_and_grad(lambda p: gj.log_marginal(m.POISSON, p, data, method))(m.PARAMS)

    def double(params):
        return gj.integrate(m.POISSON, params, m.DATA, method).log_likelihood.sum()

    assert value.dtype == np.float32
    assert_allclose(value, double(m.PARAMS), rtol=1e-5)
    assert_allclose(gradient, m.differences(double, m.PARAMS), atol=1e-3)


@pytest.mark.parametrize("captured", [np.ones(1, np.float32), jnp.ones((), np.float32)], ids=["vector", "scalar"])
def test_captured_float32_arrays_give_a_warning(captured):
    with pytest.warns(gj.IntegrationWarning, match="log_likelihood has captured float32"):
        jax.eval_shape(lambda: run(lambda params, b, row: m.poisson_row(params, b * captured, row)))


def test_importing_leaves_the_configuration_alone():
    code = "import jax; before = dict(jax.config.values); import glmm_jax; assert jax.config.values == before"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(gj.__file__).parents[1])
