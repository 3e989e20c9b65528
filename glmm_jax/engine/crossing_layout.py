"""The `Crossing` of a block's tiles: which dense effects each row and each node of the chain meets."""

from typing import Any, NamedTuple

import numpy as np

from glmm_jax.engine.factors import Factors, Order
from glmm_jax.engine.graph import Crossing, Edges
from glmm_jax.engine.seating import Seats, Slots, strips_of
from glmm_jax.engine.tiling import FEW_WIDTHS, rank_within

_EDGE_WIDTHS = (1, 2, 4, 8)
_PRODUCTS_PER_CHUNK = 2**18
_SCATTER_COST = 150  # of adding one product to a scattered place, in multiplications inside a matrix product
_PANEL_ENTRIES = 2**18  # so that a panel fits the cache,
_PANEL_NODES = 512  # unless adding its product to S would then be the main cost


class Levels(NamedTuple):
    """The levels of one factor."""

    component: np.ndarray
    seats: Seats
    parents: np.ndarray | None  # in the next factor of the chain
    link: np.ndarray  # as in `Nodes`
    size: int  # effects for each


class RowStrips(NamedTuple):
    """The rows, in strips of one level of the finest factor each."""

    leaf: np.ndarray
    rows: np.ndarray  # (strips, width)
    seats: Seats


def crossing(
    factors: Factors, order: Order, levels: list[Levels], strips: RowStrips, slots: Slots, sides: np.ndarray
) -> Crossing:
    """`sides` holds each component's number of dense effects."""
    chain, dense = levels[: order.depth], dict(zip(order.names[order.depth :], levels[order.depth :], strict=True))
    first, *others = dense
    cell: Any = factors.codes[first]
    for name in others:
        cell = _distinct(cell * np.int64(len(factors.subject[name])) + factors.codes[name])[1]
    example = np.empty(cell.max() + 1, int)  # a row of each cell
    example[cell] = np.arange(len(cell))
    position = np.stack(
        [own.link[factors.codes[name][example]] + j for name, own in dense.items() for j in range(own.size)], 1
    )
    cells, cell = slots.seats(chain[0].component[factors.codes[order.names[0]][example]]), cell[strips.rows]
    edge, edges = _edges(strips.leaf[:, None, None], position[cell].swapaxes(1, 2), chain, slots)
    unused, by_row = np.arange(slots.side) >= slots.own.table(sides, 0)[..., None], strips.seats.lanes_last
    return Crossing(by_row(cells.place[cell]), cells.lanes_last(position), by_row(edge), edges, unused)


def _edges(
    level: np.ndarray, position: np.ndarray, chain: list[Levels], slots: Slots
) -> tuple[np.ndarray, tuple[Edges, ...]]:
    """The edges of the chain's first factor and those above, and the edge of each `(level, position)` meeting."""
    own, span = chain[0], slots.own.capacity * slots.side
    keys, meeting = _distinct(level.astype(np.int64) * span + position)
    counts = np.bincount(keys // span, minlength=len(own.component))

    def pair_cost(width: int) -> int:
        strips = -(-counts // width)
        return int(strips @ (strips + 1)) // 2 * (width + 1) ** 2

    if slots.sizing.least:  # the wide one unless it costs far more
        width = min(FEW_WIDTHS, key=lambda width: pair_cost(width) * (4 if width == 1 else 1))
    else:
        width = min(_EDGE_WIDTHS, key=pair_cost)
    owner, items, mask = strips_of(counts, width)
    strips, positions = slots.seats(own.component[owner]), keys[items] % span
    flat = (strips.place[:, None] + strips.capacity * np.arange(width))[mask]
    up, above = None, tuple[Edges, ...]()
    if own.parents is not None:
        up, above = _edges(own.parents[owner, None], positions, chain[1:], slots)
        up = strips.lanes_last(up)
    node, pairs, panels = strips.table(own.seats.place[owner]), None, None
    panel_cost = np.count_nonzero(counts) * slots.side**2 * own.size
    if slots.own.capacity == 1 and panel_cost < _SCATTER_COST * pair_cost(width):
        panels = _panels(own, owner, strips, slots)
    else:
        pairs = _pairs(own, owner, strips, slots, positions)
    edges = Edges(node, np.tile(node, width), strips.lanes_last(positions), up, pairs, panels)
    return flat[meeting].reshape(position.shape), (edges, *above)


def _panels(own: Levels, owner: np.ndarray, strips: Seats, slots: Slots) -> np.ndarray:
    """`Edges.panels`, for strips of the levels `owner`."""
    run = _chunk(own.seats.capacity, max(_PANEL_ENTRIES // (slots.side * own.size), _PANEL_NODES))
    n_panels = own.seats.capacity // run
    runs = Seats(strips.tile * n_panels + own.seats.place[owner] // run, slots.n_tiles * n_panels, 1, slots.sizing)
    return runs.table(strips.place, -1).reshape(slots.n_tiles, n_panels, -1)


def _pairs(own: Levels, owner: np.ndarray, strips: Seats, slots: Slots, positions: np.ndarray) -> np.ndarray:
    """`Edges.pairs`, ordered so that near rows of S come together."""
    a = np.repeat(np.arange(len(owner)), rank_within(owner) + 1)
    both = np.stack([a, a - rank_within(a)], 1)[np.argsort(positions[a, 0], kind="stable")]
    jobs = slots.seats(own.component[owner[both[:, 0]]])
    pairs = jobs.table(strips.place[both], (-1, 0))  # a padding pair has a < b, which gives it no weight
    size = _chunk(jobs.capacity, _PRODUCTS_PER_CHUNK // positions.shape[1] ** 2)
    return np.ascontiguousarray(pairs.reshape(len(pairs), -1, size, 2).swapaxes(2, 3))


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct keys, and each key's place among them."""
    if keys.max() > 16 * keys.size:
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(keys.max() + 1, bool)
    seen[keys] = True
    place, distinct = np.empty(len(seen), np.int32), np.flatnonzero(seen)
    place[distinct] = np.arange(len(distinct))
    return distinct, place[keys]


def _chunk(capacity: int, wanted: int) -> int:
    """A size near `wanted` that divides `capacity`."""
    return capacity if capacity <= wanted else min(1 << (wanted.bit_length() - 1), capacity & -capacity)
