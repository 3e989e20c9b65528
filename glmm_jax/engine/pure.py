"""Functions whose traces can be kept. A user's never is one: its closure may change between calls."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any


@dataclass(frozen=True, eq=False)
class Pure:
    """`function(constants, ...)`, which reads nothing else. Under equal keys, functions compute the same thing."""

    key: Hashable
    function: Callable[..., Any]
    constants: Any = ()  # a pytree of arrays

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.constants, *arguments)


def around(function: Callable[..., Any], outer: Callable[..., Any], key: Hashable | None) -> Callable[..., Any]:
    """`outer(function, ...)`. It is pure if `function` is, and a `key` stands for all else that `outer` reads."""
    if key is None or not isinstance(function, Pure):
        return wraps(function, updated=())(lambda *arguments: outer(function, *arguments))
    inner = function.function
    return Pure((function.key, key), lambda own, *rest: outer(partial(inner, own), *rest), function.constants)
