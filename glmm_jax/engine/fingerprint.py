"""Keys that are equal exactly when two traced operations compute the same thing."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend import core

# Custom derivative rules are stored as new closures on every trace. Equal primal code has equal derivatives.
_RULE_HOLDERS = ("custom_jvp_call", "custom_vjp_call")
_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


@dataclass(frozen=True)
class _Outline:
    key: Hashable
    digest: int
    primitives: frozenset[str]

    def __hash__(self) -> int:
        return self.digest


_outlines: WeakKeyDictionary[core.Jaxpr, _Outline] = WeakKeyDictionary()


def equation_key(equation: core.JaxprEqn) -> Hashable:
    params = equation.params
    if equation.primitive.name in _RULE_HOLDERS:
        if params["num_consts"]:  # captured arrays are inputs of the primal code, but frozen into the rule
            return object()
        params = {name: _rule_key(value) for name, value in params.items()}
    return equation.primitive, tuple((name, _key(value)) for name, value in sorted(params.items()))


def array_key(value: Any) -> Hashable:
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def primitive_names(equation: core.JaxprEqn) -> frozenset[str]:
    """The primitives of an equation and of the code nested in it."""
    nested = (_outline(jaxpr).primitives for jaxpr in core.jaxprs_in_params(equation.params))
    return frozenset([equation.primitive.name]).union(*nested)


def _rule_key(value: Any) -> Any:
    if isinstance(value, (*_JAXPRS, bool, int)):
        return value
    return getattr(getattr(value, "debug_info", None), "func_src_info", None)


def _key(value: Any) -> Hashable:
    if isinstance(value, _JAXPRS):
        return _outline(value if isinstance(value, core.Jaxpr) else value.jaxpr), _key(
            tuple(getattr(value, "consts", ()))
        )
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return array_key(jax.random.key_data(value) if is_key else value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing: costs a compilation, never a wrong reuse
    return value


def _outline(jaxpr: core.Jaxpr) -> _Outline:
    """Remembered, for JAX hands back the same code each time that a jitted function is called."""
    if jaxpr not in _outlines:
        key = _jaxpr_key(jaxpr)
        _outlines[jaxpr] = _Outline(key, hash(key), frozenset().union(*map(primitive_names, jaxpr.eqns)))
    return _outlines[jaxpr]


def _jaxpr_key(jaxpr: core.Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atoms: Any) -> Hashable:
        return tuple(
            array_key(atom.val)
            if isinstance(atom, core.Literal)
            else (numbers.setdefault(atom, len(numbers)), atom.aval)
            for atom in atoms
        )

    inputs = name([*jaxpr.constvars, *jaxpr.invars])
    return inputs, tuple((equation_key(e), name(e.invars), name(e.outvars)) for e in jaxpr.eqns), name(jaxpr.outvars)
