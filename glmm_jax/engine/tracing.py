"""Turn a Python function into a `Program`: calls inlined, small arrays unrolled, repeated work merged."""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from glmm_jax.engine import fast_math, unrolling
from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.derivatives import perturbed
from glmm_jax.engine.fingerprint import array_key, equation_key, primitive_names
from glmm_jax.engine.program import Node, Operation, Program, Step, Traced, Values
from glmm_jax.engine.pure import Pure

MAX_UNROLLED = 6
_POLES = {"xlogy": 0, "xlog1py": -1}
# How JAX wraps a negative index around.
_INDEX_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "lt": operator.lt,
    "add": operator.add,
    "select_n": lambda which, *cases: cases[which],
}

# A whole array is one node; an unrolled one is a NumPy array of scalar nodes.
type Value = Node | np.ndarray


def trace(function: Callable[..., Any], *examples: Any, unroll: Collection[int] = ()) -> Traced:
    """Trace `function` on the shapes of `examples`, unrolling what depends on the arguments at positions `unroll`."""
    if isinstance(function, Pure):
        return _trace_once(function, examples, tuple(unroll))
    # A new lambda, because JAX caches traces by function and would keep a closure's old values.
    with jax.disable_jit(False):
        closed, shapes = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)(*examples)
    builder = _Builder()
    arguments = tuple(builder.new_node(aval) for aval in closed.in_avals)
    positions = [position for position, example in enumerate(examples) for _ in jax.tree.leaves(example)]
    builder.unrolled.update(node for node, position in zip(arguments, positions, strict=True) if position in unroll)
    outputs = tuple(builder.whole(value) for value in builder.inline(closed, arguments))
    program = Program(tuple(builder.steps), outputs, tuple(builder.types)).pruned()
    captured = {node: value for node, value in builder.captured.items() if node in program.inputs}
    return Traced(program, arguments, jax.tree.structure(shapes), captured)


def _trace_once(pure: Pure, examples: tuple[Any, ...], unroll: tuple[int, ...]) -> Traced:
    """The constants are traced as a last argument, and handed back as if they had been captured."""
    leaves, structure = jax.tree.flatten((examples, pure.constants))
    types, n = tuple(_type(x.shape, x.dtype) for x in leaves), len(jax.tree.leaves(examples))
    if not (slot := _kept(pure.key, structure, types, unroll, on_cpu(), jax.enable_x64.value)):
        shapes, constants = jax.tree.unflatten(structure, types)
        slot.append(trace(lambda *given: pure.function(given[-1], *given[:-1]), *shapes, constants, unroll=unroll))
    kept = slot[0]
    given = {node: x for node, x in zip(kept.arguments[n:], leaves[n:], strict=True) if node in kept.program.inputs}
    return replace(kept, arguments=kept.arguments[:n], captured=kept.captured | given)


@lru_cache(maxsize=128)
def _kept(*key: Hashable) -> list[Traced]:
    """A place for one trace. The function stays out of the cache, for its closure may hold data."""
    return []


def _with_fast_math(operation: Operation, equation: core.JaxprEqn) -> Operation:
    name, key = equation.primitive.name, ("fast", operation.key)
    if name in fast_math.REPLACEMENTS:
        return replace(operation, key=key, apply=lambda x: [fast_math.REPLACEMENTS[name](x)])
    if name != "custom_jvp_call" or operation.primitives.isdisjoint(fast_math.REPLACEMENTS):
        return operation

    # Such as softplus: keep its derivative rule, and make the replacements in both the value and the rule.
    def retraced(function: Callable[..., Any], *arguments: Any) -> Any:
        return trace(function, *arguments, unroll=range(len(arguments)))(*arguments)

    def rule(primals: Any, tangents: Any) -> Any:
        def original(primals: Any, dots: Any) -> Any:
            moving, _, rebuild = perturbed(primals, tangents)
            return jax.jvp(lambda moving: operation.apply(*rebuild(moving)), (moving,), (dots,))

        return retraced(original, primals, perturbed(primals, tangents)[1])

    primal = core.jaxpr_as_fun(equation.params["call_jaxpr"])
    wrapped = jax.custom_jvp(lambda *arrays: retraced(primal, *arrays))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return replace(operation, key=key, apply=wrapped)


@lru_cache(maxsize=1024)
def _type(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """One object for equal types, which are slow to make and to compare."""
    return jax.ShapeDtypeStruct(shape, dtype)


def _avals(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


class _Builder:
    def __init__(self) -> None:
        self.types: list[jax.ShapeDtypeStruct] = []
        self.steps: list[Step] = []
        self.captured: Values = {}
        self.unrolled: set[Node] = set()
        self._scalars: dict[Node, Any] = {}  # literals, and indices computed from them
        self._emitted: dict[Hashable, tuple[Node, ...]] = {}

    def new_node(self, aval: Any) -> Node:
        self.types.append(_type(aval.shape, aval.dtype))
        return len(self.types) - 1

    def emit(self, operation: Operation, inputs: Sequence[Node], avals: Sequence[Any]) -> tuple[Node, ...]:
        inputs = tuple(map(int, inputs))
        if operation.has_effects or (operation, inputs) not in self._emitted:
            outputs = self._emitted[operation, inputs] = tuple(map(self.new_node, avals))
            self.steps.append(Step(operation, inputs, outputs))
            if not self.unrolled.isdisjoint(inputs):
                self.unrolled.update(outputs)
        return self._emitted[operation, inputs]

    def inline(self, closed: core.ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            node = values[variable] = self.new_node(variable.aval)
            self.captured[node] = constant

        def read(atom: Any) -> Value:
            return self.literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def literal(self, value: Any, aval: Any) -> Node:
        array = np.asarray(value, aval.dtype)
        (node,) = self.emit(Operation(array_key(array), lambda: [array]), (), [aval])
        if array.shape == ():
            self._scalars[node] = array.item()
        return node

    def equation(self, equation: core.JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        name, avals = equation.primitive.name, _avals(equation.outvars)
        if name == "jit":
            return self.inline(equation.params["jaxpr"], inputs)
        if name == "custom_jvp_call":
            inputs = self._off_pole(equation, inputs)
        if not self._can_unroll(equation, inputs):
            return self.bind(equation, [self.whole(value) for value in inputs], avals)
        entries = [self.entries(value) for value in inputs]
        if name in unrolling.ELEMENTWISE:
            scalar = [_type((), avals[0].dtype)]
            return [np.vectorize(lambda *nodes: self.bind(equation, nodes, scalar)[0], otypes=[int])(*entries)]
        results = unrolling.RULES[name](self.arithmetic, *entries, **equation.params)
        return [np.asarray(result) for result in (results if equation.primitive.multiple_results else [results])]

    def _off_pole(self, equation: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        """JAX gives x log y the slope 0 / 0 at x = y = 0, where it is flat: as for a certain Bernoulli outcome."""
        pole = _POLES.get(equation.params["call_jaxpr"].jaxpr.debug_info.func_name)
        if pole is None or len(inputs) != 2:
            return inputs
        moved = jax.make_jaxpr(lambda x, y: (x, jnp.where((x == 0) & (y == pole), 1, y)))
        return self.inline(moved(*_avals(equation.invars)), inputs)

    def _check_index(self, array: Node, starts: Sequence[Node], sizes: Sequence[int]) -> None:
        """JAX would move an index past the end back inside, which turns a slip into another model."""
        shape = self.types[array].shape
        for start, size, length in zip(starts, sizes, shape, strict=True):
            index = self._scalars.get(start, 0)
            if size == 1 and not 0 <= index < length:
                raise IndexError(
                    f"Index {index if index > 0 else index - length} is out of range for an array of shape {shape}. "
                    "Check the shapes of effects=, the parameters and the data."
                )

    def _can_unroll(self, equation: core.JaxprEqn, inputs: list[Value]) -> bool:
        name, avals = equation.primitive.name, _avals([*equation.invars, *equation.outvars])
        return (
            (name in unrolling.ELEMENTWISE or (name in unrolling.RULES and len({a.dtype for a in avals}) == 1))
            and any(not self.unrolled.isdisjoint(np.ravel(value).tolist()) for value in inputs)
            and all(0 < a.size <= MAX_UNROLLED**2 and max(a.shape, default=1) <= MAX_UNROLLED for a in avals)
        )

    def bind(self, equation: core.JaxprEqn, inputs: Sequence[Node], avals: Sequence[Any]) -> Sequence[Node]:
        primitive, params, context = equation.primitive, equation.params, equation.ctx
        if primitive.name == "convert_element_type" and self.types[inputs[0]].dtype == avals[0].dtype:
            return inputs
        if primitive.name == "mul":  # forward derivatives start from a tangent of 1
            for one, other in (inputs, inputs[::-1]):
                if self._scalars.get(one) == 1 and self.types[other].dtype == avals[0].dtype:
                    return [other]
        if primitive.name == "dynamic_slice":
            self._check_index(inputs[0], inputs[1:], params["slice_sizes"])
        if primitive.name in ("add", "add_any", "mul"):
            inputs = sorted(inputs)

        def apply(*arrays: Any) -> Sequence[Any]:
            with context.manager:
                result = primitive.bind(*arrays, **primitive.get_bind_params(params))
            return result if primitive.multiple_results else [result]

        operation = Operation(equation_key(equation), apply, primitive_names(equation), bool(equation.effects))
        if not self.unrolled.isdisjoint(inputs) and avals and fast_math.applies(avals[0].dtype):
            operation = _with_fast_math(operation, equation)
        outputs = self.emit(operation, inputs, avals)
        if primitive.name in _INDEX_ARITHMETIC and all(isinstance(self._scalars.get(node), int) for node in inputs):
            self._scalars[outputs[0]] = _INDEX_ARITHMETIC[primitive.name](*(self._scalars[node] for node in inputs))
        return outputs

    def arithmetic(self, name: str, a: Node, b: Node) -> Node:
        return self.emit(Operation(name, lambda x, y: [getattr(lax, name)(x, y)]), (a, b), [self.types[a]])[0]

    def entries(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray) or not self.types[value].shape:
            return np.asarray(value)
        shape, scalar = self.types[value].shape, _type((), self.types[value].dtype)

        def entry(index: tuple[int, ...]) -> Node:
            return self.emit(Operation(("entry", index), lambda x: [jnp.asarray(x)[index]]), [value], [scalar])[0]

        return np.reshape([entry(index) for index in np.ndindex(shape)], shape)

    def whole(self, value: Value) -> Node:
        if not isinstance(value, np.ndarray) or not value.shape:
            return int(value)
        shape = value.shape
        operation = Operation(("whole", shape), lambda *entries: [jnp.stack(entries).reshape(shape)])
        return self.emit(
            operation, value.ravel().tolist(), [jax.ShapeDtypeStruct(shape, self.types[value.flat[0]].dtype)]
        )[0]
