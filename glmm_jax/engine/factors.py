"""Several grouping factors: which nest in which, and the connected components that they make of the rows."""

import hashlib
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy

type Codes = dict[str, np.ndarray]


class Order(NamedTuple):
    """The order of elimination: a chain of nested factors from the finest up, then the rest as one dense block."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]  # effects for each level
    depth: int  # how many of them make the chain

    @property
    def crossed(self) -> bool:
        return self.depth < len(self.names)


def coarser_codes(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray | None:
    """The coarse level that holds each fine one, or None if some fine level lies in several."""
    parents = np.empty(fine.max() + 1, coarse.dtype)
    parents[fine] = coarse
    return parents if np.array_equal(parents[fine], coarse) else None


def check_distinct(codes: Codes) -> None:
    for name, column in codes.items():
        if not column.any():
            raise ValueError(
                f"The grouping factor {name!r} has only one level. A variance between groups needs two or more."
            )
    for (a, first), (b, second) in combinations(codes.items(), 2):
        if first.max() == second.max() and coarser_codes(first, second) is not None:
            raise ValueError(
                f"The grouping factors {a!r} and {b!r} split the rows into the same groups under other labels. "
                "Keep one of them, and give it the effects of both if they differ."
            )


def coarsest_factor(codes: Codes) -> str:
    return min(sorted(codes), key=lambda name: codes[name].max())


def components(codes: Codes) -> np.ndarray:
    """Each row's component, numbered in the order of the coarsest factor's levels."""
    coarsest = codes[coarsest_factor(codes)]
    others = [column for column in codes.values() if coarser_codes(column, coarsest) is None]
    if not others:
        return coarsest

    # Two coarse levels are linked when a level of another factor occurs in both.
    partners = []
    for column in others:
        example = np.empty(column.max() + 1, coarsest.dtype)
        example[column] = coarsest
        partners.append(example[column])
    ends, size = (np.tile(coarsest, len(others)), np.concatenate(partners)), coarsest.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(ends[0]), bool), ends), (size, size))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1][coarsest]


class Factors:
    """Each row's level of every factor. Static data of a pytree, compared by content.

    Attributes:
        codes: for each factor, each sorted row's place among that factor's sorted labels.
        subject: for each factor, the component that holds each level.
    """

    def __init__(self, codes: Codes, seeds: Codes, row_subject: np.ndarray) -> None:
        self.codes = {name: codes[name].astype(np.int32) for name in sorted(codes)}
        self.seeds = seeds
        self.subject: Codes = {}
        for name, column in self.codes.items():
            self.subject[name] = np.empty(len(seeds[name]), np.int32)
            self.subject[name][column] = row_subject

    @cached_property
    def parents(self) -> dict[tuple[str, str], np.ndarray]:
        """For each `(fine, coarse)` pair of nested factors, the coarse level that holds each fine one."""
        by_size = sorted(self.codes, key=lambda name: -len(self.subject[name]))
        found = {(a, b): coarser_codes(self.codes[a], self.codes[b]) for a, b in combinations(by_size, 2)}
        return {pair: parents for pair, parents in found.items() if parents is not None}

    @property
    def crossed(self) -> bool:
        return 2 * len(self.parents) < len(self.codes) * (len(self.codes) - 1)

    def order(self, sizes: dict[str, int]) -> Order:
        """Choose the chain that holds the most effects, which leaves the dense block smallest."""

        def effects(chain: tuple[str, ...]) -> int:
            return sum(len(self.subject[name]) * sizes[name] for name in chain)

        best: dict[str, tuple[str, ...]] = {}
        for name in sorted(self.codes, key=lambda name: len(self.subject[name])):
            above = [chain for coarse, chain in best.items() if (name, coarse) in self.parents]
            best[name] = (name, *max(above, key=effects, default=()))
        chain = max(best.values(), key=effects)
        names = (*chain, *(name for name in self.codes if name not in chain))
        return Order(names, tuple(sizes[name] for name in names), len(chain))

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha1(
            repr([(name, len(x)) for name, x in self.subject.items()]).encode(), usedforsecurity=False
        )
        for name, column in self.codes.items():
            digest.update(column.data)
            digest.update(self.seeds[name].data)
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factors) and self._digest == other._digest
