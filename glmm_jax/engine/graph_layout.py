"""Deal the components of nested and crossed data into tiles, and build each tile's `Graph`, on the host."""

from functools import lru_cache
from typing import Any

import numpy as np

from glmm_jax.engine import lapack
from glmm_jax.engine.factors import Factors, Order
from glmm_jax.engine.graph import Crossing, Edges, Graph, Nodes
from glmm_jax.engine.tiling import Block, Placement, balance, cheapest_width, rank_within, round_up

MAX_DENSE_EFFECTS = 12_000
_CROWD = 64  # descendants
_EDGE_WIDTHS = (1, 2, 4, 8)
_PRODUCTS_PER_CHUNK = 2**18
_SCATTER_COST = 150  # of adding one product to a scattered place, in multiplications inside a matrix product
_PANEL_ENTRIES = 2**18  # so that a panel fits the cache,
_PANEL_NODES = 512  # unless adding its product to S would then be the main cost


@lru_cache(maxsize=4)
def graph_blocks(factors: Factors, order: Order, budget: int) -> tuple[Block, ...]:
    """One block for each class of components of about the same size."""
    leaf = order.names[0]
    counts = np.bincount(factors.subject[leaf][factors.codes[leaf]])
    sides = dense_sides(factors, order)
    rank = np.argsort(np.argsort(-counts, kind="stable")).astype(np.int32)
    return tuple(_block(factors, order, members, sides, rank, budget) for members in _classes(sides, counts))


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
    return [part for alike in by_side for part in split(alike, counts, lapack.max_batch(sides[alike].max()), 2e4)]


class _Seats:
    """A place in a tile for each item, in the order of the items' slots. `seat` is tile · slots + slot, or -1."""

    def __init__(self, seat: np.ndarray, n_tiles: int, n_slots: int) -> None:
        self.tile = seat // n_slots
        self.items = np.argsort(seat, kind="stable")[np.count_nonzero(seat < 0) :]
        self._tile, self._n_tiles = self.tile[self.items], n_tiles
        self._place = rank_within(self._tile)
        self.place = np.zeros(len(seat), np.int32)
        self.place[self.items] = self._place
        self.capacity = round_up(self._place.max() + 1)

    def table(self, values: np.ndarray, fill: Any = None) -> np.ndarray:
        """`(tiles, capacity, ...)`, padded with `fill` or with each tile's first entry."""
        values = values[self.items]
        dtype = np.int32 if values.dtype.kind == "i" else values.dtype
        table = np.empty((self._n_tiles, self.capacity, *values.shape[1:]), dtype)
        table[:] = values[self._place == 0][:, None] if fill is None else fill
        table[self._tile, self._place] = values
        return table

    def lanes_last(self, values: np.ndarray, fill: Any = None) -> np.ndarray:
        """`table`, as `(tiles, ..., capacity)`."""
        return np.ascontiguousarray(np.moveaxis(self.table(values, fill), 1, -1))


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct keys, and each key's place among them."""
    if keys.max() > 16 * keys.size:
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(keys.max() + 1, bool)
    seen[keys] = True
    place, distinct = np.empty(len(seen), np.int32), np.flatnonzero(seen)
    place[distinct] = np.arange(len(distinct))
    return distinct, place[keys]


def _strips(counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For items sorted by owner: each strip's owner, and the `(strips, width)` item numbers and mask."""
    owner = np.repeat(np.arange(len(counts)), -(-counts // width))
    within = (width * rank_within(owner))[:, None] + np.arange(width)
    count = counts[owner, None]
    return owner, (np.cumsum(counts) - counts)[owner, None] + np.minimum(within, count - 1), within < count


def _block(
    factors: Factors, order: Order, members: np.ndarray, sides: np.ndarray, rank: np.ndarray, budget: int
) -> Block:
    leaf_codes, leaf_subject = factors.codes[order.names[0]], factors.subject[order.names[0]]
    leaf_counts = np.bincount(leaf_codes) * np.isin(leaf_subject, members)
    width = cheapest_width(*np.unique(leaf_counts, return_counts=True), any_width=True)
    strip_leaf, strip_rows, mask = _strips(leaf_counts, width)
    by_leaf = np.argsort(leaf_codes, kind="stable")
    strip_rows = by_leaf[leaf_counts[leaf_codes[by_leaf]] > 0][strip_rows]

    side = int(sides[members].max())
    side = round_up(side, bits=5)
    loads = np.bincount(leaf_subject[strip_leaf], minlength=len(sides))[members]
    room = max(budget // width * 7 // 8, loads.max())  # capacities are rounded up
    n_tiles = min(int(max(-(-loads.sum() // room), -(-len(members) // lapack.max_batch(side)))), len(members))
    heaviest = np.argsort(-loads, kind="stable")
    tile = np.full(len(sides), -1)
    tile[members[heaviest]] = balance(loads[heaviest], n_tiles)
    if np.bincount(tile[members]).max() > lapack.max_batch(side):
        tile[members[heaviest]] = np.arange(len(members)) % n_tiles
    slots = _Seats(tile, n_tiles, 1)
    seat = np.where(tile < 0, -1, tile * slots.capacity + slots.place)

    def seats(subject: np.ndarray) -> _Seats:
        return _Seats(seat[subject], n_tiles, slots.capacity)

    subjects = [factors.subject[name] for name in order.names]
    placed = [seats(subject) for subject in subjects]
    parents = [factors.parents[pair] for pair in zip(order.names, order.names[1 : order.depth], strict=False)]
    links = [above.place[parent] for above, parent in zip(placed[1:], parents, strict=False)]
    links.append(slots.place[subjects[order.depth - 1]])
    filled: Any = slots.place * side
    for subject, size in list(zip(subjects, order.sizes, strict=True))[order.depth :]:
        by_subject, number = np.argsort(subject, kind="stable"), np.empty_like(subject)
        number[by_subject] = rank_within(subject[by_subject])
        links.append(filled[subject] + size * number)
        filled = filled + size * np.bincount(subject)
    nodes = list(
        Nodes(at.table(np.arange(len(subject)), -1), *map(at.table, (slots.place[subject], factors.seeds[name], link)))
        for name, at, subject, link in zip(order.names, placed, subjects, links, strict=True)
    )
    descendants: Any = np.zeros(len(leaf_subject))
    for k, parent in enumerate(() if order.crossed else parents, 1):
        if (descendants := np.bincount(parent, descendants + 1)).max() >= _CROWD:
            nodes[k] = nodes[k]._replace(crowded=placed[k].table(descendants >= _CROWD, False))
    by_row = seats(leaf_subject[strip_leaf]).lanes_last
    crossing = None
    if order.crossed:
        dense = list(zip(order.names, order.sizes, links, strict=True))[order.depth :]
        cell: Any = factors.codes[dense[0][0]]
        for name, _, _ in dense[1:]:
            cell = _distinct(cell * np.int64(len(factors.subject[name])) + factors.codes[name])[1]
        example = np.empty(cell.max() + 1, int)
        example[cell] = np.arange(len(cell))
        position = np.stack([link[factors.codes[name][example]] + j for name, q, link in dense for j in range(q)], 1)
        cells, cell = seats(leaf_subject[leaf_codes[example]]), cell[strip_rows]
        chain = list(zip(subjects, placed, [*parents, None], order.sizes, strict=False))
        edge, edges = _edges(
            strip_leaf[:, None, None], position[cell].swapaxes(1, 2), chain, seats, slots.capacity, side
        )
        unused = np.arange(side) >= slots.table(sides, 0)[..., None]
        crossing = Crossing(by_row(cells.place[cell]), cells.lanes_last(position), by_row(edge), edges, unused)
    graph = Graph(tuple(nodes), by_row(placed[0].place[strip_leaf]), by_row(strip_rows), by_row(mask, False), crossing)
    return Block(width, Placement(slots.table(rank, -1), by_row(slots.place[leaf_subject[strip_leaf]]), None, graph))


def _edges(
    level: np.ndarray, position: np.ndarray, chain: list[Any], seats: Any, n_slots: int, side: int
) -> tuple[np.ndarray, tuple[Edges, ...]]:
    """The edges of the chain's first factor and those above, and the edge of each `(level, position)` meeting."""
    (subject, nodes, parents, size), span = chain[0], n_slots * side
    keys, meeting = _distinct(level.astype(np.int64) * span + position)
    counts = np.bincount(keys // span, minlength=len(subject))

    def pair_cost(width: int) -> int:
        strips = -(-counts // width)
        return int(strips @ (strips + 1)) // 2 * (width + 1) ** 2

    width = min(_EDGE_WIDTHS, key=pair_cost)
    owner, items, mask = _strips(counts, width)
    strips, positions = seats(subject[owner]), keys[items] % span
    flat = (strips.place[:, None] + strips.capacity * np.arange(width))[mask]
    up, above = None, tuple[Edges, ...]()
    if parents is not None:
        up, above = _edges(parents[owner, None], positions, chain[1:], seats, n_slots, side)
        up = strips.lanes_last(up)
    node, pairs, panels = strips.table(nodes.place[owner]), None, None
    if n_slots == 1 and np.count_nonzero(counts) * side**2 * size < _SCATTER_COST * pair_cost(width):
        n_panels = nodes.capacity // _chunk(nodes.capacity, max(_PANEL_ENTRIES // (side * size), _PANEL_NODES))
        runs = _Seats(
            strips.tile * n_panels + nodes.place[owner] // (nodes.capacity // n_panels), len(node) * n_panels, 1
        )
        panels = runs.table(strips.place, -1).reshape(len(node), n_panels, -1)
    else:
        a = np.repeat(np.arange(len(owner)), rank_within(owner) + 1)
        both = np.stack([a, a - rank_within(a)], 1)[
            np.argsort(positions[a, 0], kind="stable")
        ]  # near rows of S together
        jobs = seats(subject[owner[both[:, 0]]])
        # A padding pair has a < b, which gives it no weight.
        pairs = jobs.table(strips.place[both], (-1, 0))
        pairs = pairs.reshape(len(pairs), -1, _chunk(jobs.capacity, _PRODUCTS_PER_CHUNK // width**2), 2)
        pairs = np.ascontiguousarray(pairs.swapaxes(2, 3))
    edges = Edges(node, np.tile(node, width), strips.lanes_last(positions), up, pairs, panels)
    return flat[meeting].reshape(position.shape), (edges, *above)


def _chunk(capacity: int, wanted: int) -> int:
    """A size near `wanted` that divides `capacity`."""
    return capacity if capacity <= wanted else min(1 << (wanted.bit_length() - 1), capacity & -capacity)
