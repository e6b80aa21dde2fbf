"""Polygons as runs of pixels along rows.

Counting along runs costs a polygon's perimeter where burning it costs its area, and lets
polygons overlap. A span is (owner, row, start, stop), relative to a window.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from cubemap.window import Window

Spans = NDArray[np.int64]


@dataclass(frozen=True)
class Outlines:
    """Polygons in pixel coordinates. Polygon i has the `edges` from `first[i]` to `first[i + 1]`.

    An edge is (x, y) of its upper end and (x, y) of its lower one, so that neighbours cut the
    edge that they share at exactly the same pixels.
    """

    edges: NDArray[np.float64]
    first: NDArray[np.int64]
    bounds: NDArray[np.float64]

    @classmethod
    def of(cls, shapes: NDArray[np.object_]) -> Outlines:
        """Points and lines have no outline."""
        parts, shape_of_part = shapely.get_parts(shapes, return_index=True)
        rings, part_of_ring = shapely.get_rings(parts, return_index=True)
        points, ring = shapely.get_coordinates(rings, return_index=True)
        joined = ring[:-1] == ring[1:]
        edges = np.hstack([points[:-1], points[1:]])[joined]
        edges = np.where(edges[:, [1]] > edges[:, [3]], edges[:, [2, 3, 0, 1]], edges)
        owners = shape_of_part[part_of_ring[ring[:-1][joined]]]
        return cls(edges, np.searchsorted(owners, range(len(shapes) + 1)), shapely.bounds(shapes))

    def near(self, window: Window) -> NDArray[np.int64]:
        """The shapes whose bounds meet `window`."""
        left, top, right, bottom = self.bounds.T
        meets = (left < window.right) & (right >= window.col)
        return np.flatnonzero(meets & (top < window.bottom) & (bottom >= window.row))

    def spans(self, shapes: NDArray[np.int64], window: Window) -> Spans:
        """The pixels whose centres each of `shapes` holds. Owners are positions in `shapes`."""
        owner, edge = _ranges(self.first[shapes], self.first[shapes + 1])
        x0, y0, x1, y1 = self.edges[edge].T
        i, row = _ranges(*(_next_centre(y, window.row, window.bottom) for y in (y0, y1)))
        x = x0[i] + (row + 0.5 - y0[i]) * (x1 - x0)[i] / (y1 - y0)[i]
        col = _next_centre(x, window.col, window.right)
        size = len(shapes) or 1, window.height, window.width + 1
        crossings = np.ravel_multi_index((owner[i], row - window.row, col - window.col), size)
        owner, row, col = np.unravel_index(np.sort(crossings), size)
        spans = np.column_stack([owner[::2], row[::2], col[::2], col[1::2]])
        return spans[spans[:, 2] < spans[:, 3]]


def partition(spans: Spans, rest: int, window: Window) -> Spans:
    """Spans that hold each pixel once. Overlaps go to one owner, and gaps to `rest`."""
    ends = np.full((window.height, 4), [rest, 0, window.width, window.width])
    ends[:, 1] = range(window.height)
    spans = np.vstack([spans, ends])
    offsets = spans[:, 1] * (window.width + 1)
    order = np.argsort(offsets + spans[:, 2], kind="stable")
    (owner, row, start, stop), offsets = spans[order].T, offsets[order]
    reached = np.maximum.accumulate(np.append(0, offsets + stop))[:-1]
    done = np.maximum(reached - offsets, 0)
    owned = np.column_stack([owner, row, np.maximum(start, done), stop])
    gaps = np.column_stack([np.full_like(owner, rest), row, done, start])
    spans = np.vstack([owned, gaps])
    return spans[spans[:, 2] < spans[:, 3]]


def _next_centre(at: NDArray[np.float64], low: int, high: int) -> NDArray[np.int64]:
    return np.clip(np.ceil(at - 0.5), low, high).astype(np.int64)


def _ranges(starts: NDArray, stops: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each number of each range, which range it is in, and the number."""
    lengths = stops - starts
    which = np.repeat(np.arange(len(starts)), lengths)
    return which, np.arange(len(which)) + (stops - lengths.cumsum())[which]
