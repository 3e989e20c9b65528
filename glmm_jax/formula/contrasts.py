"""Which factors of each term drop their first level, and what the columns are then called: both as in formulaic.

A factor's indicators span the constant and its contrasts. So a term spans one piece for each way of leaving some of
its factors out and taking the others' contrasts, and it gets the pieces that no earlier term has.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from glmm_jax.formula.evaluation import Variable
from glmm_jax.formula.factors import Factor


class Part(NamedTuple):
    label: str
    reduced: bool  # a factor without its first level


type Piece = tuple[Part, ...]


class Block(NamedTuple):
    """Columns that are the products of those of `parts`, the first of which changes fastest."""

    term: tuple[str, ...]  # the labels of its variables
    parts: Piece
    names: tuple[str, ...]


def width(value: Variable) -> int:
    return len(value.levels) if isinstance(value, Factor) else len(value) if isinstance(value, dict) else 1


def new_pieces(terms: Sequence[tuple[str, ...]], variables: Mapping[str, Variable]) -> Iterator[list[Piece]]:
    """For each term, those that it adds to the span."""
    spanned: set[frozenset[Part]] = set()
    for term in terms:
        options = [[(Part(x, True),), ()] if isinstance(variables[x], Factor) else [(Part(x, False),)] for x in term]
        pieces = [sum(choice, ()) for choice in itertools.product(*options)]
        yield [piece for piece in pieces if frozenset(piece) not in spanned]
        spanned.update(map(frozenset, pieces))


def blocks(term: tuple[str, ...], pieces: list[Piece], variables: Mapping[str, Variable]) -> Iterator[Block]:
    for parts in _joined(pieces):
        products = itertools.product(*(_names(part, variables[part.label]) for part in parts[::-1]))
        yield Block(term, parts, tuple(":".join(names[::-1]) or "Intercept" for names in products))


def _joined(pieces: list[Piece]) -> list[Piece]:
    """A piece with a factor's contrasts and the same piece without that factor are one with all its levels."""
    kept: list[Piece] = []
    for piece in sorted(pieces, key=len):
        without = {frozenset(piece) - {part}: part for part in piece if part.reduced}
        smaller = next((other for other in kept if frozenset(other) in without), None)
        if smaller is None:
            kept.append(piece)
        else:
            whole = tuple(Part(x.label, False) if x == without[frozenset(smaller)] else x for x in piece)
            kept = _joined([*(other for other in kept if other != smaller), whole])
    return kept


def _names(part: Part, value: Variable) -> list[str]:
    if isinstance(value, Factor):
        return [f"{part.label}[{'T.' * part.reduced}{level!s}]" for level in value.levels[int(part.reduced) :]]
    return [f"{part.label}[{suffix}]" for suffix in value] if isinstance(value, dict) else [part.label]
