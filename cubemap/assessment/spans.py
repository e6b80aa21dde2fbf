"""Polygons as runs of pixels along rows.

Counting along runs costs a polygon's perimeter where burning it costs its area, and lets
polygons overlap. A span is (owner, row, start, stop), relative to a window.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from cubemap.segment.runs import edges_of, runs_of_edges, spread
from cubemap.window import Window

Spans = NDArray[np.int64]


@dataclass(frozen=True)
class Outlines:
    """Polygons in pixel coordinates. Polygon i has `edges[first[i] : first[i + 1]]`."""

    edges: NDArray[np.float64]
    first: NDArray[np.int64]
    bounds: NDArray[np.float64]

    @classmethod
    def of(cls, shapes: NDArray[np.object_]) -> Outlines:
        """Points and lines have no outline."""
        edges, owners = edges_of(shapes)
        return cls(edges, np.searchsorted(owners, range(len(shapes) + 1)), shapely.bounds(shapes))

    def near(self, window: Window) -> NDArray[np.int64]:
        """The shapes whose bounds meet `window`."""
        left, top, right, bottom = self.bounds.T
        meets = (left < window.right) & (right >= window.col)
        return np.flatnonzero(meets & (top < window.bottom) & (bottom >= window.row))

    def spans(self, shapes: NDArray[np.int64], window: Window) -> Spans:
        """The pixels whose centres each of `shapes` holds. Owners are positions in `shapes`."""
        owner, edge = spread(self.first[shapes], np.diff(self.first)[shapes])
        corner = np.array([0, window.row, window.col, window.col], np.int64)
        return runs_of_edges(self.edges[edge], owner, window) - corner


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
