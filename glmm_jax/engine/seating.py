"""Tables that give the items of a design (rows, levels, edges) their places in tiles, on the host."""

from typing import Any, NamedTuple

import numpy as np

from glmm_jax.engine.tiling import rank_within, round_up


class Sizing(NamedTuple):
    """The length of a table. By default it fits snugly; otherwise it has few values, so that other data reuse code."""

    least: int = 0
    stretch: float = 1.0  # how many times as much a full tile of such data would hold

    def __call__(self, count: int) -> int:
        return max(round_up(int(count * self.stretch), 1), self.least) if self.least else round_up(count)


class Seats:
    """A place in a tile for each item, in the order of the items' slots. `seat` is tile · slots + slot, or -1."""

    def __init__(self, seat: np.ndarray, n_tiles: int, n_slots: int, sizing: Sizing) -> None:
        self.tile = seat // n_slots
        self.items = np.argsort(seat, kind="stable")[np.count_nonzero(seat < 0) :]
        self._tile, self._n_tiles = self.tile[self.items], n_tiles
        self._place = rank_within(self._tile)
        self.place = np.zeros(len(seat), np.int32)
        self.place[self.items] = self._place
        self.capacity = sizing(self._place.max() + 1)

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


class Slots(NamedTuple):
    """The components of one block, one to a slot."""

    own: Seats
    seat: np.ndarray  # each component's, as `Seats` takes it
    n_tiles: int
    side: int  # of a slot's dense block
    sizing: Sizing

    def seats(self, component: np.ndarray) -> Seats:
        """For items that lie in these components."""
        return Seats(self.seat[component], self.n_tiles, self.own.capacity, self.sizing)


def strips_of(counts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For items sorted by owner: each strip's owner, and the `(strips, width)` item numbers and mask."""
    owner = np.repeat(np.arange(len(counts)), -(-counts // width))
    within = (width * rank_within(owner))[:, None] + np.arange(width)
    count = counts[owner, None]
    return owner, (np.cumsum(counts) - counts)[owner, None] + np.minimum(within, count - 1), within < count
