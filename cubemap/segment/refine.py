"""Straighten the borders that region merging leaves.

Merging never takes a step back, so a pixel that noise sent across a field's edge in the first
rounds stays there. Once the regions' means are known, border pixels can choose again.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel
from cubemap.segment.merge import Labels, Records, describe

SWEEPS = 4
PULL = 2.0
"""What each of a pixel's eight neighbours is worth, in squared units of the layers' noise."""


def refine_borders(layers: NDArray[np.float32], labels: Labels, max_extent: int) -> Labels:
    """Move border pixels to the neighbour that they resemble most (iterated conditional modes)."""
    padded = np.pad(labels, 1, constant_values=-1)
    _sweep(layers, padded, describe(layers, labels), max_extent)
    return _connected(padded)


@kernel
def _sweep(layers: NDArray[np.float32], padded: Labels, regions: Records, max_extent: int) -> None:
    height, width, n_layers = layers.shape
    # A quarter of the pixels at a time, none of them neighbours, so that borders do not drift.
    for turn in range(4 * SWEEPS):
        for y in range(turn % 2, height, 2):
            for x in range((turn + turn // 2) % 2, width, 2):
                own = padded[y + 1, x + 1]
                up, down = padded[y, x + 1], padded[y + 2, x + 1]
                left, right = padded[y + 1, x], padded[y + 1, x + 2]
                if own < 0 or (up ^ own) | (down ^ own) | (left ^ own) | (right ^ own) == 0:
                    continue
                best, least = -1, np.inf
                for r in (own, up, down, left, right):
                    is_tried = r == best or (r == own and best >= 0)
                    if r < 0 or is_tried or _extent_with(regions[r], y, x) > max_extent:
                        continue
                    misfit = PULL * (r == own)  # The pixel is no neighbour of its own.
                    for near in range(y, y + 3):
                        for across in range(x, x + 3):
                            misfit -= PULL * (padded[near, across] == r)
                    for k in range(n_layers):
                        misfit += (layers[y, x, k] - regions[r].mean[k]) ** 2
                    if misfit < least:
                        best, least = r, misfit
                padded[y + 1, x + 1], region = best, regions[best]
                region.top, region.bottom = min(region.top, y), max(region.bottom, y + 1)
                region.left, region.right = min(region.left, x), max(region.right, x + 1)


@kernel
def _extent_with(region: Any, y: int, x: int) -> int:
    return max(region.bottom - y, y + 1 - region.top, region.right - x, x + 1 - region.left)


@kernel
def _connected(padded: Labels) -> Labels:
    """The 4-connected pieces of the regions, numbered in the order of their first pixels."""
    flat, width = padded.ravel(), padded.shape[1]
    pieces, waiting = np.full(flat.size, -1, np.int32), np.empty(flat.size, np.int64)
    n_pieces = 0
    for first in range(flat.size):
        if flat[first] < 0 or pieces[first] >= 0:
            continue
        pieces[first], waiting[0], n_waiting = n_pieces, first, 1
        while n_waiting:
            n_waiting -= 1
            pixel = waiting[n_waiting]
            for near in (pixel - width, pixel + width, pixel - 1, pixel + 1):
                if flat[near] == flat[first] and pieces[near] < 0:
                    pieces[near], waiting[n_waiting] = n_pieces, near
                    n_waiting += 1
        n_pieces += 1
    return pieces.reshape(padded.shape)[1:-1, 1:-1].copy()
