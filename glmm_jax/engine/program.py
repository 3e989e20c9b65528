"""A traced function as a flat list of steps, which can be cut into stages and compared by content."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

Node = int
type Values = dict[Node, jax.Array]


@dataclass(frozen=True)
class Operation:
    """A function from arrays to a list of arrays. Operations with equal keys compute the same thing."""

    key: Hashable
    apply: Callable[..., Sequence[Any]] = field(compare=False)
    primitives: frozenset[str] = field(default=frozenset(), compare=False)
    has_effects: bool = False


class Step(NamedTuple):
    operation: Operation
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


@dataclass(frozen=True)
class Program:
    """Steps over numbered nodes. `types[node]` is a node's shape and dtype."""

    steps: tuple[Step, ...]
    outputs: tuple[Node, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """The nodes that are read or returned but not computed."""
        needed = {*step.inputs for step in self.steps}.union(self.outputs)
        return tuple(sorted(needed.difference([*step.outputs for step in self.steps])))

    @cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset().union(*(step.operation.primitives for step in self.steps))

    def __call__(self, values: Mapping[Node, Any]) -> list[jax.Array]:
        known = dict(values)
        for operation, inputs, outputs in self.steps:
            known.update(zip(outputs, operation.apply(*(known[node] for node in inputs)), strict=True))
        return [known[node] for node in self.outputs]

    def descendants(self, sources: Iterable[Node]) -> set[Node]:
        """`sources` and every node that depends on one of them."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def pruned(self) -> Program:
        """The program without the steps that no output needs."""
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if step.operation.has_effects or not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        return Program(tuple(reversed(kept)), self.outputs, self.types)

    def split(self, sources: Iterable[Node]) -> tuple[Program, Program]:
        """Cut into a first stage that does not depend on `sources`, and the rest, which reads its outputs.

        Literals are repeated in both, so that the compiler can still fold them.
        """
        late = self.descendants(sources)
        is_late = [not late.isdisjoint(step.inputs) for step in self.steps]
        steps = list(zip(self.steps, is_late, strict=True))
        rest = Program(tuple(s for s, later in steps if later or not s.inputs), self.outputs, self.types).pruned()
        handed_on = tuple(node for node in rest.inputs if node not in late)
        return Program(tuple(s for s, later in steps if not later), handed_on, self.types).pruned(), rest

    def depth(self, node: Node, value: jax.Array) -> int:
        """How many leading axes `value` has beyond the node's own: 1 for lanes, 2 for rows and lanes."""
        return value.ndim - len(self.types[node].shape)

    def over_lanes(self, values: Mapping[Node, jax.Array]) -> list[jax.Array]:
        """Run on values shaped `(*own)`, `(lanes, *own)` or `(rows, lanes, *own)`.

        Each output is as deep as it must be. Lanes are mapped innermost, so that the long axis comes last.
        """
        values = {node: values[node] for node in self.inputs}
        run: Callable[[Values], list[jax.Array]] = self.__call__
        for depth in (1, 2):
            mapped = {node for node, value in values.items() if self.depth(node, value) >= depth}
            if mapped:
                reached = self.descendants(mapped)
                in_axes = {node: 0 if node in mapped else None for node in values}
                run = jax.vmap(run, (in_axes,), [0 if node in reached else None for node in self.outputs])
        return run(values)

    def stage(self, values: Mapping[Node, jax.Array]) -> Values:
        """`over_lanes`, with the outputs keyed by node for the next stage."""
        return dict(zip(self.outputs, self.over_lanes(values), strict=True))


@partial(jax.tree_util.register_dataclass, data_fields=["captured"], meta_fields=["program", "arguments", "structure"])
@dataclass(frozen=True)
class Traced:
    """A function as a pytree: its code is compared by content and the arrays it captured are leaves.

    Passing one to a jitted function reuses compiled code across closures and never keeps a stale value.
    """

    program: Program
    arguments: tuple[Node, ...]
    structure: Any
    captured: Values

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.arguments, jax.tree.leaves(arguments), strict=True))
        return jax.tree.unflatten(self.structure, self.program({**self.captured, **values}))
