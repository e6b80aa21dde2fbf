"""Parcels as runs of pixels, which unlike a raster of indices may overlap.

Runs are an (n, 4) int32 array of parcel, row, first column and last column + 1, on the grid.
"""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from cubemap.window import Window

Runs = NDArray[np.int32]
PARCEL, ROW, START, STOP = range(4)


def runs_of_labels(labels: NDArray[np.int32], window: Window) -> Runs:
    """The runs of a raster that covers `window`, row by row. -1 is no parcel."""
    begins = np.ones(labels.shape, bool)
    begins[:, 1:] = labels[:, 1:] != labels[:, :-1]
    first = np.flatnonzero(begins)
    row, start = np.divmod(first, window.width)
    stop = start + np.diff(first, append=labels.size)
    runs = np.column_stack([labels.flat[first], row, start, stop])
    runs[:, ROW:] += window.row, window.col, window.col
    return runs[runs[:, PARCEL] >= 0].astype(np.int32)


def runs_of_polygons(polygons: NDArray[Any], window: Window) -> Runs:
    """The pixels of `window` whose centres lie in each valid polygon, given in pixel coordinates.

    A centre on a border that two polygons share goes to exactly one of them.
    """
    return runs_of_edges(*edges_of(polygons), window)


def edges_of(shapes: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Each edge as x and y of its upper and then its lower end, and the shape that it is of.

    Both owners of an edge must work from the same end, or they would round differently.
    """
    parts, shape_of_part = shapely.get_parts(shapes, return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    points, ring = shapely.get_coordinates(rings, return_index=True)
    edge = np.flatnonzero(ring[1:] == ring[:-1])
    rises = points[edge, 1] > points[edge + 1, 1]
    ends = np.hstack([points[edge + rises], points[edge + ~rises]])
    return ends, shape_of_part[part_of_ring[ring[edge]]]


def runs_of_edges(edges: NDArray[np.float64], owners: NDArray[np.int64], window: Window) -> Runs:
    x0, y0, x1, y1 = edges.T
    top, bottom = (_first_centre(y, window.row, window.bottom) for y in (y0, y1))
    crossed, row = spread(top, bottom - top)
    x = x0[crossed] + (row + 0.5 - y0[crossed]) * (x1 - x0)[crossed] / (y1 - y0)[crossed]
    col = _first_centre(x, window.col, window.right)
    size = owners.max(initial=0) + 1, window.height, window.width + 1
    crossings = np.ravel_multi_index((owners[crossed], row - window.row, col - window.col), size)
    owner, row, col = np.unravel_index(np.sort(crossings), size)
    runs = np.column_stack([owner[::2], row[::2], col[::2], col[1::2]]).astype(np.int32)
    runs[:, ROW:] += np.array([window.row, window.col, window.col], np.int32)
    return runs[runs[:, START] < runs[:, STOP]]


def runs_of_pixels(parcels: NDArray[Any], rows: NDArray[Any], cols: NDArray[Any]) -> Runs:
    return np.column_stack([parcels, rows, cols, cols + 1]).astype(np.int32)


def clip(runs: Runs, window: Window) -> Runs:
    """The parts of the runs inside `window`, counted from its corner."""
    runs = runs[(runs[:, ROW] >= window.row) & (runs[:, ROW] < window.bottom)]
    runs[:, ROW:] -= np.array([window.row, window.col, window.col], np.int32)
    runs[:, START:] = runs[:, START:].clip(0, window.width)
    return runs[runs[:, START] < runs[:, STOP]]


def pixels_in(runs: Runs, window: Window) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """For each pixel of the runs inside `window`: its parcel, and its flat index in the window."""
    parcel, row, start, stop = clip(runs, window).T
    run, index = spread(row.astype(np.int64) * window.width + start, stop - start)
    return parcel[run], index


def labels_in(runs: Runs, window: Window) -> NDArray[np.int32]:
    """Each pixel's parcel, or -1. Where runs overlap, the last one shows."""
    labels = np.full(window.shape, -1, np.int32)
    parcel, index = pixels_in(runs, window)
    labels.put(index, parcel)
    return labels


def sizes_of(runs: Runs, n_parcels: int) -> NDArray[np.int64]:
    lengths = runs[:, STOP] - runs[:, START]
    return np.bincount(runs[:, PARCEL], lengths, n_parcels).astype(np.int64)


def reach_of(runs: Runs) -> Window:
    """The smallest window that holds the runs. There must be one."""
    row, col = int(runs[:, ROW].min()), int(runs[:, START].min())
    return Window(row, col, int(runs[:, ROW].max()) + 1 - row, int(runs[:, STOP].max()) - col)


def spread(firsts: NDArray[Any], counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Ranges laid end to end: for each member, the range that it is of, and its value."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.repeat(firsts - np.cumsum(counts) + counts, counts) + np.arange(len(owner))


def _first_centre(position: NDArray[np.float64], low: int, high: int) -> NDArray[np.int64]:
    """The first pixel whose centre is at or after `position`."""
    return np.ceil(position - 0.5).clip(low, high).astype(np.int64)
