"""The engine under jit, grad, jvp, hessian and vmap; what it compiles, and how much memory that takes."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import glmm_jax as gj
from glmm_jax.engine import marginal
from tests.engine import models as m


def slope_row(params, b, row):
    return m.binary_row(params, [b[0] + row["x"] * b[-1] * (1 + params[1] * b[0] / 9)], row)


SLOPES = gj.Model(slope_row, m.normal_effects, np.zeros(2))
RAGGED = gj.group(*m.simulate((1, 2, 3, 70, 5), binary=True), weights=[1, 2, 0.5, 1, 3])
# Rules this coarse make the movement of their points a large part of the gradient.
COARSE = [m.LAPLACE, gj.Quadrature(2), gj.Importance(20, m.KEY)]


@pytest.mark.parametrize("method", COARSE, ids=m.name)
@pytest.mark.slow
def test_derivatives_are_those_of_the_value(method):
    def value(params):
        return gj.log_marginal(SLOPES, params, RAGGED, method)

    all_three = m.up_to_hessian(value)
    found, gradient, hessian = all_three(m.PARAMS)
    value = jax.jit(value)
    assert found == approx(float(value(m.PARAMS)), rel=1e-13)
    assert_allclose(gradient, m.differences(value, m.PARAMS), rtol=1e-8)
    assert_allclose(hessian, m.differences(lambda x: m.differences(value, x), m.PARAMS), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("method", COARSE, ids=m.name)
@pytest.mark.slow
def test_jvp_of_every_output(method):
    def outputs(params):
        out = gj.integrate(m.POISSON, params, m.DATA, method)
        return jnp.stack([out.log_likelihood, out.mode[:, 0], out.log_height, out.log_det])

    along = jax.jit(lambda params: jax.jvp(outputs, (params,), (np.array([1.0, 2.0, -1.0]),)))
    expected = m.differences(lambda params: along(params)[0], m.PARAMS) @ np.array([1.0, 2.0, -1.0])
    assert_allclose(along(m.PARAMS)[1], expected, atol=1e-8)


@pytest.mark.slow
def test_hessian_from_warm_modes_inside_a_callers_loop():
    warm = gj.integrate(m.FRAILTY, m.PARAMS, m.DATA).mode

    def value(params):
        return gj.integrate(m.FRAILTY, params, m.DATA, COARSE[1], start=warm).log_likelihood.sum()

    all_three = m.up_to_hessian(lambda params: jax.lax.map(value, jnp.stack([params, params])).sum())
    expected = m.differences(lambda params: all_three(params)[1], m.PARAMS)
    assert_allclose(all_three(m.PARAMS)[2], expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_reverse_over_reverse_and_third_derivatives():
    def value(sd):
        return gj.log_marginal(m.POISSON, (0.3, -0.4, sd), m.DATA, COARSE[1])

    second_and_third = jax.jit(lambda sd: jax.jvp(jax.grad(jax.grad(value)), (sd,), (1.0,)))
    second = m.differences(lambda x: m.differences(lambda sd: value(sd[0]), x), np.array([0.8]))
    third = m.differences(lambda sd: second_and_third(float(sd[0]))[0], np.array([0.8]))
    assert second_and_third(0.8) == approx((second.item(), third.item()), rel=1e-7)


@pytest.mark.parametrize("method", m.METHODS, ids=m.name)
@pytest.mark.slow
def test_vmap_over_parameters_data_and_keys(method):
    def run(params, data, key):
        rule = gj.Importance(1024, key) if method is m.IMPORTANCE else method
        return gj.integrate(m.POISSON, params, data, rule).log_likelihood

    cases = [(m.PARAMS + k, gj.group(*m.simulate(seed=k)), jax.random.key(k)) for k in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *cases)
    assert_allclose(jax.vmap(run)(*stacked), [run(*case) for case in cases], rtol=1e-12)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_gaussian_value_and_gradient(self):
        ours = self.variant(jax.value_and_grad(lambda params, data: gj.log_marginal(m.GAUSSIAN, params, data)))
        exact = jax.jit(jax.value_and_grad(lambda params: m.gaussian_exact(params, m.ROWS, m.BY, 10).sum()))
        chex.assert_trees_all_close(ours(m.PARAMS, m.DATA), exact(m.PARAMS), rtol=1e-11)

    @chex.variants(with_jit=True, without_jit=True)
    def test_methods_are_arguments(self):
        run = self.variant(lambda method: gj.integrate(m.POISSON, m.PARAMS, m.DATA, method).log_likelihood)
        assert_allclose(run(m.IMPORTANCE), run(m.QUADRATURE), atol=0.01)


def test_a_jitted_caller_traces_the_model_once():
    chex.clear_trace_counter()
    model = gj.Model(chex.assert_max_traces(m.poisson_row, n=1), m.normal_effects, np.zeros(1))
    run = jax.jit(lambda params, data, method: gj.integrate(model, params, data, method).log_likelihood.sum())
    cases = [(m.PARAMS + k, gj.group(*m.simulate(seed=k)), gj.Importance(1024, jax.random.key(k))) for k in range(3)]
    assert len({float(run(*case)) for case in cases}) == 3


def test_eager_calls_reuse_compiled_code_across_closures_and_labels():
    def run(shift, labels):
        model = gj.Model(lambda p, b, row: m.binary_row(p, b + shift, row), m.normal_effects, np.zeros(1))
        return gj.log_marginal(model, m.PARAMS, gj.group(m.ROWS, labels))

    first, compiled = run(np.array([0.0]), m.BY), marginal._total._cache_size()
    assert run(np.array([1.0]), m.BY.astype(str)) != first
    assert marginal._total._cache_size() == compiled


@pytest.mark.parametrize("kind", ["float", "array", "scan", "custom_jvp"])
def test_a_changed_closure_never_goes_stale(kind):
    held = {}

    def h(b):
        scale = held["scale"]
        if kind == "scan":
            return jax.lax.scan(lambda total, _: (total - scale[0] * b**2 / 2, None), 0 * b, length=2)[0]
        if kind == "custom_jvp":
            square = jax.custom_jvp(lambda x: (scale * x**2).sum())
            square.defjvp(lambda x, dx: (square(*x), (2 * scale * x[0] * dx[0]).sum()))
            return -square(b)
        return -(float(scale[0]) if kind == "float" else (scale * jnp.ones(1)).sum()) * b**2

    for scale in (1.0, 3.0):
        held["scale"] = np.array([scale])
        assert gj.log_integral(h, 1.0).log_likelihood == approx(np.log(np.pi / scale) / 2)


def test_other_leaves_of_params_pass_through():
    def row(params, b, row):
        assert (params["link"], params["order"], params["none"]) == ("log", 2, None)
        return params["row"](params["values"], b, row)

    model = gj.Model(row, lambda params, b: m.normal_effects(params["values"], b), np.zeros(1))
    params = {"link": "log", "order": 2, "none": None, "row": m.poisson_row, "values": m.PARAMS}
    expected = gj.integrate(m.POISSON, m.PARAMS, m.DATA).log_likelihood
    assert_allclose(gj.integrate(model, params, m.DATA).log_likelihood, expected)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
@pytest.mark.parametrize(
    "rules",
    [(gj.Quadrature(15), gj.Quadrature(1023)), (gj.Importance(256), gj.Importance(2**18))],
    ids=["nodes", "draws"],
)
@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_points(rules, transform):
    data = gj.group(*m.simulate((10,) * 800))

    def memory(rule):
        run = jax.jit(transform(lambda params, data: gj.integrate(m.POISSON, params, data, rule).log_likelihood.sum()))
        return run.lower(m.PARAMS, data).compile().memory_analysis().temp_size_in_bytes

    few, many = map(memory, rules)
    assert many <= 1.1 * few < 4e6


@pytest.mark.parametrize("method", COARSE, ids=m.name)
@pytest.mark.parametrize("q", [2, 7])
def test_export_for_cuda_has_no_host_callback(method, q, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # the tiles and arithmetic chosen for an accelerator
    model = gj.Model(slope_row, m.normal_effects, np.zeros(q))
    run = jax.jit(jax.value_and_grad(lambda params: gj.log_marginal(model, params, RAGGED, method)))
    text = jax.export.export(run, platforms=["cuda"])(m.PARAMS).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*(callback|lapack)|stablehlo\.(send|recv|infeed|outfeed)", text)
