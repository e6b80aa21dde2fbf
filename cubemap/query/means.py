"""The mean series of points and polygons, from one pass over the chunks that they touch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import shapely
from numpy.typing import NDArray

from cubemap.cube.encoding import is_missing
from cubemap.cube.layout import STEPS_PER_CHUNK
from cubemap.cube.points import by_tile, read_chunk
from cubemap.cube.series import Series
from cubemap.grid import Grid
from cubemap.query.places import Shapes, bounding_window, pixels_in
from cubemap.window import Window

READS_AT_ONCE = 8


@dataclass(frozen=True)
class _Members:
    """The pixels of one tile that belong to places: `places[i]` has those from `starts[i]` on."""

    tile: Window
    rows: NDArray[np.intp]
    cols: NDArray[np.intp]
    places: NDArray[np.intp]
    starts: NDArray[np.intp]


def mean_series(
    series: Series, bands: Sequence[str], steps: Sequence[int], shapes: Shapes
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The mean of each shape's valid pixels, and their number, with a row for each shape.

    A row holds each step of the first band, then of the next. The shapes are in pixel
    coordinates. They may overlap, and be of any size.
    """
    sums = np.zeros((len(bands), len(series.times), len(shapes)))
    counts = np.zeros(sums.shape, np.int64)
    firsts = sorted({step - step % STEPS_PER_CHUNK for step in steps})

    def add(members: _Members, band: int, first: int) -> None:
        stored = read_chunk(series, bands[band], members.tile, first)[:, members.rows, members.cols]
        valid = ~is_missing(stored)
        span = slice(first, first + len(stored))
        sums[band, span][:, members.places] += np.add.reduceat(
            np.where(valid, stored, 0), members.starts, 1, np.float64
        )
        counts[band, span][:, members.places] += np.add.reduceat(valid, members.starts, 1, np.int64)

    with ThreadPoolExecutor(READS_AT_ONCE) as pool:
        for members in _members(series.grid, shapes):
            chunks = product([members], range(len(bands)), firsts)
            list(pool.map(lambda chunk: add(*chunk), chunks))
    scales = np.array([series.band(band).scale for band in bands])[:, None, None]
    with np.errstate(invalid="ignore"):
        means = (sums[:, steps] * scales / counts[:, steps]).astype(np.float32)
    return means.reshape(-1, len(shapes)).T, counts[:, steps].reshape(-1, len(shapes)).T


def _members(grid: Grid, shapes: Shapes) -> Iterator[_Members]:
    is_area = shapely.area(shapes) > 0
    xy, which = shapely.get_coordinates(shapes[~is_area], return_index=True)
    owners = np.flatnonzero(~is_area)[which]
    cols, rows = np.floor(xy).astype(np.int64).T
    points = dict(by_tile(grid, rows, cols))
    polygons = defaultdict(list)
    for place in np.flatnonzero(is_area):
        for tile in grid.tiles_in(bounding_window(shapes[place]) & grid.window):
            polygons[tile].append(place)
    for tile in sorted({*points, *polygons}):
        here = points.get(tile, slice(0))
        parts = [(owners[here], rows[here] - tile.row, cols[here] - tile.col)]
        for place in polygons[tile]:
            inner_rows, inner_cols = pixels_in(shapes[place], tile)
            parts.append((np.full(len(inner_rows), place), inner_rows, inner_cols))
        places, tile_rows, tile_cols = map(np.concatenate, zip(*parts, strict=True))
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        if len(starts):
            yield _Members(tile, tile_rows, tile_cols, places[starts], starts)
