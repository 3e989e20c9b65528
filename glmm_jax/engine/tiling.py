"""Cut ragged subjects into tiles of one shape, small enough for the cache and compiled once.

A tile holds `(width, strips)` rows and some slots for subjects. A strip is up to `width` rows of one subject. Where
subjects are about equally large, each has one strip. Otherwise large subjects take several, and `owner` gives each
strip's slot, so that one huge subject pads nobody.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from glmm_jax.engine.backend import on_cpu
from glmm_jax.engine.bijections import namespace
from glmm_jax.engine.data import GroupedData, SizeClasses, take

_STRIP_WIDTHS = (1, 2, 4, 8, 16, 32)
_USUAL_WIDTH = 8  # preferred where it costs little more, so that similar data share code
FEW_WIDTHS = (1, _USUAL_WIDTH)
_STRIP_OVERHEAD = 2  # the cost of gathering to a strip and summing from it, in rows
_ROOMY = 8191  # rows
_MAX_UNSPLIT = 32  # XLA sums longer axes in a slower way


def rows_per_tile() -> int:
    """An accelerator wants enough work to fill it. A CPU wants a tile in its cache, and under the 4,096 elements
    from which XLA hands sums to a library, unfused and twice as slow."""
    return 4095 if on_cpu() else 2**21


class Room(NamedTuple):
    """The most rows and slots that a tile should have, and the fewest rows.

    With no least, tiles fit the data snugly. With one, they come in few shapes, so that other data reuse the code.
    """

    rows: int
    slots: int
    least: int = 0
    may_grow: bool = False  # whether `rows` is a preference, and not a limit of memory or LAPACK

    def round(self, strips: int, width: int) -> int:
        return round_up(max(strips, -(-self.least // width)), 1) if self.least else round_up(strips)


def least_rows() -> int:
    """Of a reusable tile of cheap rows. Its evaluation is then still mostly overhead."""
    return 2047 if on_cpu() else 2**14


def reusable(room: Room, cheap: bool, effects: int) -> Room:
    """Where rows are `cheap`, a CPU is as fast on tiles so small that padding any data to fill one costs little.

    They are smaller still for more effects, whose grids have more points.
    """
    if not on_cpu():
        return room._replace(least=least_rows())
    rows = least_rows() if effects <= 2 else least_rows() // 2
    return Room(min(room.rows, rows), room.slots, rows, may_grow=True) if cheap else room._replace(least=64)


class Placement(NamedTuple):
    """Which subjects and rows go into a tile, or into several along a leading axis."""

    ranks: Any  # each slot's subject, by its rank in size; -1 for an empty slot
    owner: Any  # each strip's slot; None when strip i belongs to slot i
    offset: Any  # each strip's first row within its subject
    graph: Any = None  # with several grouping factors, a `Graph`


@dataclass(frozen=True, eq=False)
class Block:
    """Tiles of one shape."""

    width: int
    placements: Placement

    @property
    def shape(self) -> tuple[int, ...]:
        """The width, the number of slots and, where subjects are split, the number of strips."""
        return self.width, *(table.shape[1] for table in self.placements[:2] if table is not None)

    @property
    def n_tiles(self) -> int:
        return len(self.placements.ranks)


class Tile(NamedTuple):
    subject: Any  # each slot's position in the data; empty slots repeat the largest subject
    live: Any
    seeds: Any
    owner: Any
    mask: Any  # (width, strips): false for padding
    graph: Any = None


def cut(data: GroupedData, width: int, placement: Placement) -> tuple[Tile, Any]:
    """A tile, or several, and the `(width, strips)` numbers of its rows. Padding repeats a subject's last row."""
    xp = namespace(data.counts, placement.ranks)
    subject = take(data.by_size, xp.maximum(placement.ranks, 0))
    if (graph := placement.graph) is not None:
        tile = Tile(subject, placement.ranks >= 0, take(data.seeds, subject), placement.owner, graph.mask, graph)
        return tile, graph.rows
    strip_subject = subject if placement.owner is None else xp.take_along_axis(subject, placement.owner, -1)
    start, count = take((data.starts, data.counts), strip_subject[..., None, :])
    within = np.arange(width, dtype=np.int32)[:, None] + (
        0 if placement.offset is None else placement.offset[..., None, :]
    )
    tile = Tile(subject, placement.ranks >= 0, take(data.seeds, subject), placement.owner, within < count)
    return tile, start + xp.minimum(within, count - 1)


def mode_places(tile: Tile, names: tuple[str, ...] | None) -> Any:
    """Where a tile's modes stand among all: by subject, or for the factors `names` by level. -1 for padding."""
    if names is None:
        return namespace(tile.subject).where(tile.live, tile.subject, -1)
    return {name: nodes.level for name, nodes in zip(names, tile.graph.nodes, strict=True)}


def materialise(tile: Tile, tree: Any) -> Any:
    """Have XLA store these arrays, and their cotangents.

    Its CPU compiler copies cheap arithmetic into every consumer, so that a subject's is redone for each of its rows.
    It never copies a division, and cannot know that this one is by 1.
    """

    def store(x: jax.Array) -> jax.Array:
        position = sum(jax.lax.broadcasted_iota(np.int32, x.shape, axis) for axis in range(x.ndim))
        return x / (position + tile.subject[0] >= 0).astype(x.dtype)

    return jax.tree.map(store, tree) if on_cpu() else tree


def whole_subject_classes(classes: SizeClasses) -> list[tuple[int, int, int]]:
    """`(width, first rank, number of subjects)` of a few classes, each padded by at most about half."""
    merged: list[list[int]] = []
    rank = rows = 0
    for size, count in classes:
        if merged and merged[-1][0] * (merged[-1][2] + count) <= 1.5 * (rows + size * count) + 1024:
            merged[-1][2] += count
            rows += size * count
        else:
            merged.append([max(size, 1), rank, count])
            rows = size * count
        rank += count
    return [(width, first, count) for width, first, count in merged]


@lru_cache(maxsize=32)
def unsplit_block(width: int, first: int, count: int, room: Room) -> Block:
    """One strip for each subject."""
    slots = min(room.round(count, width), _round_down(min(room.slots, max(room.rows // width, 1))))
    ranks = np.arange(-(-count // slots) * slots, dtype=np.int32)
    return Block(width, Placement(np.where(ranks < count, first + ranks, -1).reshape(-1, slots), None, None))


@lru_cache(maxsize=32)
def row_block(classes: SizeClasses, room: Room) -> Block:
    """The cheapest layout for a likelihood that is a sum over rows."""
    sizes, counts = np.array(classes).T
    width = cheapest_width(sizes, counts)
    if sizes[0] <= _MAX_UNSPLIT and sizes[0] * counts.sum() <= _strips_cost(sizes, counts, width):
        width = max(int(sizes[0]), 1)
        return unsplit_block(
            round_up(width + width % 2) if room.least and width > 4 else width, 0, int(counts.sum()), room
        )
    if room.least and _strips_cost(sizes, counts, _USUAL_WIDTH) < 1.1 * _strips_cost(sizes, counts, width):
        width = _USUAL_WIDTH
    strips = np.repeat(-(-sizes // width), counts)
    # The largest subject must fit in a tile, and its size varies widely between data sets of one kind.
    rows = max(room.rows, _ROOMY) if room.may_grow and 16 * sizes[0] > room.rows else room.rows
    usual = _round_down(rows // width)
    n_tiles = max(-(-strips.sum() // max(usual - max(strips[-1], 1), strips[0])), -(-len(strips) // room.slots))
    tile = balance(strips, n_tiles)

    ranks = np.argsort(tile, kind="stable")
    slot = rank_within(tile[ranks])
    of_strip = np.repeat(np.arange(len(ranks)), strips[ranks])
    strip_tile = tile[ranks][of_strip]
    lane = rank_within(strip_tile)
    n_lanes, n_slots = round_up(lane.max() + 1), round_up(slot.max() + 1)
    if room.least:
        n_lanes = max(n_lanes, min(room.round(n_lanes, width), usual) if rows == room.rows else usual)
        in_full_tile = max(slot.max() + 1, int(1.05 * n_lanes / strips.mean()))
        n_slots = max(slot.max() + 1, min(round_up(in_full_tile, 1), n_lanes, room.slots))

    slot_table = np.full((n_tiles, n_slots), -1, np.int32)
    slot_table[tile[ranks], slot] = ranks
    owner = np.zeros((n_tiles, n_lanes), np.int32)
    offset = np.full_like(owner, sizes[0])  # past every subject's rows, so spare strips are masked
    owner[strip_tile, lane] = slot[of_strip]
    offset[strip_tile, lane] = width * rank_within(of_strip)
    return Block(width, Placement(slot_table, owner, offset))


def _strips_cost(sizes: np.ndarray, counts: np.ndarray, width: int) -> int:
    return (-(-sizes // width) @ counts) * (width + _STRIP_OVERHEAD)


def cheapest_width(sizes: np.ndarray, counts: np.ndarray, widths: tuple[int, ...] = _STRIP_WIDTHS) -> int:
    """The best width of strips for `counts` groups of each of `sizes` rows."""
    return min(widths, key=lambda width: _strips_cost(sizes, counts, width))


def fitting_width(sizes: np.ndarray, counts: np.ndarray) -> int:
    """A power of two, which similar data sets then share, unless another width saves a tenth."""
    usual, best = cheapest_width(sizes, counts), cheapest_width(sizes, counts, tuple(range(1, _MAX_UNSPLIT + 1)))
    return best if _strips_cost(sizes, counts, best) < 0.9 * _strips_cost(sizes, counts, usual) else usual


def balance(loads: np.ndarray, n_tiles: int) -> np.ndarray:
    """Give each of the descending `loads` to the emptiest tile, as many at a time as that rule allows."""
    tile, filled, done = np.empty(len(loads), int), np.zeros(n_tiles, int), 0
    while done < len(loads):
        emptiest = np.argsort(filled, kind="stable")
        n = min(int(np.count_nonzero(filled < filled.min() + loads[done])) or n_tiles, len(loads) - done)
        tile[done : done + n] = emptiest[:n]
        filled[emptiest[:n]] += loads[done : done + n]
        done += n
    return tile


def rank_within(groups: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each run of a sorted array."""
    counts = np.bincount(groups)
    return np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def _round_down(n: int) -> int:
    step = 1 << max(int(n).bit_length() - 3, 0)
    return n // step * step


def round_up(n: int, bits: int = 3) -> int:
    """To a few significant bits, so that similar data sets share compiled code."""
    step = 1 << max(int(n).bit_length() - bits, 0)
    return int(-(-n // step) * step)
