"""Deal the components of nested and crossed data into tiles, and build each tile's `Graph`, on the host."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from glmm_jax.engine import lapack
from glmm_jax.engine.crossing_layout import Levels, RowStrips, crossing
from glmm_jax.engine.factors import Factors, Order
from glmm_jax.engine.graph import Graph, Nodes
from glmm_jax.engine.seating import Seats, Sizing, Slots, strips_of
from glmm_jax.engine.tiling import (
    FEW_WIDTHS,
    Block,
    Placement,
    balance,
    cheapest_width,
    fitting_width,
    least_rows,
    rank_within,
    round_up,
)

MAX_DENSE_EFFECTS = 12_000
_CROWD = 64  # descendants
_SMALL_ROWS, _SMALL_SIDE = 2**15, 512  # of a block for which several times the work costs far less than compiling
_STRIP_COST = 7  # in rows, at the least: a narrow nested strip has a node to itself
_NESTED_ENTRIES, _CROSSED_ENTRIES, _LEAST_SIDE = 16, 256, 64  # the shortest tables of a reusable tile


@lru_cache(maxsize=4)
def graph_blocks(factors: Factors, order: Order, budget: int, reusable: bool = False) -> tuple[Block, ...]:
    """One block for each class of components of about the same size, in tiles of about `budget` rows.

    `reusable` asks for tiles of few shapes, where their padding costs little.
    """
    leaf = order.names[0]
    counts = np.bincount(factors.subject[leaf][factors.codes[leaf]])
    sides = dense_sides(factors, order)
    rank = np.argsort(np.argsort(-counts, kind="stable")).astype(np.int32)
    return tuple(_block(factors, order, members, sides, rank, budget, reusable) for members in _classes(sides, counts))


def dense_sides(factors: Factors, order: Order) -> np.ndarray:
    """Each component's number of effects outside the chain. Refuses too many."""
    dense = list(zip(order.names, order.sizes, strict=True))[order.depth :]
    sides = np.zeros(factors.subject[order.names[0]].max() + 1, int)
    for name, size in dense:
        sides += size * np.bincount(factors.subject[name])
    if sides.max() > MAX_DENSE_EFFECTS:
        raise ValueError(
            f"This crossed design has {sides.max():,} connected effects outside its largest factor "
            f"{order.names[0]!r}, in {', '.join(repr(name) for name, _ in dense)}; the limit is "
            f"{MAX_DENSE_EFFECTS:,}. Give those factors fewer effects or levels."
        )
    return sides


def _classes(sides: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Sets of components that can share a tile's shape: padding adds at most half to their cost, or costs little."""

    def split(members: np.ndarray, costs: np.ndarray, per_tile: int, little: float) -> list[np.ndarray]:
        ordered, classes = members[np.argsort(-costs[members], kind="stable")], []
        while len(ordered):
            padded = costs[ordered[0]] * np.ceil(np.arange(1, len(ordered) + 1) / per_tile)
            too_costly = padded > 1.5 * np.cumsum(costs[ordered]) + little
            count = int(too_costly.argmax()) if too_costly.any() else len(ordered)
            classes.append(np.sort(ordered[:count]))
            ordered = ordered[count:]
        return classes

    # By the cost of factoring; then by rows, for a tile takes only so many dense blocks.
    by_side = split(np.arange(len(sides)), sides.astype(float) ** 3, 1, 1e7)
    return [*split(alike, counts, lapack.max_batch(sides[alike].max()), 2e4) for alike in by_side]


def _block(
    factors: Factors,
    order: Order,
    members: np.ndarray,
    sides: np.ndarray,
    rank: np.ndarray,
    budget: int,
    reusable: bool,
) -> Block:
    codes, component = factors.codes[order.names[0]], factors.subject[order.names[0]]
    counts, side = np.bincount(codes) * np.isin(component, members), int(sides[members].max())
    sizes, small = np.unique(counts, return_counts=True), counts.sum() <= _SMALL_ROWS and side <= _SMALL_SIDE
    alone = reusable and small and order.crossed and len(members) == 1
    width = cheapest_width(*sizes, FEW_WIDTHS) if alone else fitting_width(*sizes)
    leaf, rows, mask = strips_of(counts, width)
    by_leaf = np.argsort(codes, kind="stable")
    rows = by_leaf[counts[codes[by_leaf]] > 0][rows]

    loads = np.bincount(component[leaf], minlength=len(sides))[members]
    deal, room = partial(_deal, members, loads, len(sides)), budget // width
    full = _power_below(max(budget // max(width, _STRIP_COST), 1))
    if alone:
        slots = _slots(deal(room, 1), max(round_up(side, 2), _LEAST_SIDE), Sizing(), Sizing(_CROSSED_ENTRIES))
    elif reusable and not order.crossed and (small or 4 * loads.max() <= full):
        slots = _slots_of_full_tiles(deal, members, loads, full, round_up(-(-least_rows() // width), 1))
    else:
        side = round_up(side, bits=5)
        slots = _slots(deal(room * 7 // 8, lapack.max_batch(side)), side, Sizing(), Sizing())  # capacities round up
    levels, strips = _levels(factors, order, slots), RowStrips(leaf, rows, slots.seats(component[leaf]))
    crossed = crossing(factors, order, levels, strips, slots, sides) if order.crossed else None
    by_row, nodes = strips.seats.lanes_last, _nodes(factors, order, levels, slots)
    graph = Graph(nodes, by_row(levels[0].seats.place[leaf]), by_row(rows), by_row(mask, False), crossed)
    return Block(width, Placement(slots.own.table(rank, -1), by_row(slots.own.place[component[leaf]]), None, graph))


def _deal(members: np.ndarray, loads: np.ndarray, n_components: int, room: int, most: int) -> np.ndarray:
    """Each component's tile, or -1. Tiles share `members` evenly, with about `room` strips and at `most` so many."""
    n_tiles = min(int(max(-(-loads.sum() // max(room, loads.max())), -(-len(members) // most))), len(members))
    heaviest, tile = np.argsort(-loads, kind="stable"), np.full(n_components, -1)
    tile[members[heaviest]] = balance(loads[heaviest], n_tiles)
    if np.bincount(tile[members]).max() > most:
        tile[members[heaviest]] = np.arange(len(members)) % n_tiles
    return tile


def _slots(tile: np.ndarray, side: int, of_slots: Sizing, of_others: Sizing) -> Slots:
    own = Seats(tile, n_tiles := int(tile.max()) + 1, 1, of_slots)
    return Slots(own, np.where(tile < 0, -1, tile * own.capacity + own.place), n_tiles, side, of_others)


def _slots_of_full_tiles(
    deal: Callable[[int, int], np.ndarray], members: np.ndarray, loads: np.ndarray, full: int, least: int
) -> Slots:
    """Nested tiles of `least` to `full` strips, whose other tables are as long as such data would make them."""
    share = 1 - np.clip(loads.max() / full, 1 / 8, 1 / 4)  # leaves room for the last component
    tile = deal(int(share * full), len(members))
    sizing = Sizing(_NESTED_ENTRIES, max(share * min(least, full) / np.bincount(tile[members], loads).max(), 1))
    return _slots(tile, 0, sizing if 2 * loads.max() <= full else Sizing(), sizing)  # one slot needs no scatter


def _power_below(n: int) -> int:
    return 1 << n.bit_length() >> 1


def _levels(factors: Factors, order: Order, slots: Slots) -> list[Levels]:
    components = [factors.subject[name] for name in order.names]
    seats, found = list(map(slots.seats, components)), []
    filled: Any = slots.own.place * slots.side  # each component's next free dense position
    for k, (component, size) in enumerate(zip(components, order.sizes, strict=True)):
        parents = None
        if k < order.depth - 1:
            parents = factors.parents[order.names[k], order.names[k + 1]]
            link = seats[k + 1].place[parents]
        elif k < order.depth:
            link = slots.own.place[component]
        else:
            by_component, number = np.argsort(component, kind="stable"), np.empty_like(component)
            number[by_component] = rank_within(component[by_component])
            link, filled = filled[component] + size * number, filled + size * np.bincount(component)
        found.append(Levels(component, seats[k], parents, link, size))
    return found


def _nodes(factors: Factors, order: Order, levels: list[Levels], slots: Slots) -> tuple[Nodes, ...]:
    nodes = []
    descendants: Any = np.zeros(len(levels[0].component))
    for name, own in zip(order.names, levels, strict=True):
        table, crowded = own.seats.table, descendants >= _CROWD
        columns = table(slots.own.place[own.component]), table(factors.seeds[name]), table(own.link)
        flags = table(crowded, False) if crowded.any() else None
        nodes.append(Nodes(table(np.arange(len(own.component)), -1), *columns, flags))
        if own.parents is not None and not order.crossed:
            descendants = np.bincount(own.parents, descendants + 1)
    return tuple(nodes)
