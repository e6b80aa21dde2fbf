"""Multiresolution region merging (Baatz and Schaepe, 2000).

A region of n pixels, with perimeter l and a bounding box of perimeter b, has the heterogeneity

    (1 - shape) * n * (sum of its layers' standard deviations)
    + shape * n * (compactness * l / sqrt(n) + (1 - compactness) * l / b).

A merger costs what it adds to that. In each round, every two neighbours that are each other's
cheapest merge at once, so the result favours no direction.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Labels = NDArray[np.int32]
Regions = NDArray[np.float32]

# A region is a row of these, followed by each layer's mean and then its sum of squared deviations.
SIZE, PERIMETER, TOP, LEFT, BOTTOM, RIGHT, HETEROGENEITY, MEANS = range(8)
_EDGE = np.dtype([("a", "i4"), ("b", "i4"), ("length", "f4"), ("cost", "f4")])
_NONE = np.iinfo(np.int64).max
_UNKNOWN = np.float32(-np.inf)
_FORBIDDEN = np.float32(np.inf)


def single_pixels(valid: NDArray[np.bool_]) -> Labels:
    """Each valid pixel as a region of its own."""
    return np.where(valid, np.cumsum(valid, dtype=np.int32).reshape(valid.shape) - 1, -1)


def merge_regions(
    layers: NDArray[np.float32],
    labels: Labels,
    *,
    scale: float,
    shape: float,
    compactness: float,
    max_extent: int,
    min_size: float = 0,
) -> Labels:
    """Merge regions for as long as that costs less than `scale` squared.

    `layers` is (y, x, layer). `labels` numbers connected regions from 0, in the order of their
    first pixels, with -1 for a pixel of none; so does the result. No merger makes a region more
    than `max_extent` pixels high or wide. Then regions under `min_size` pixels merge at any cost.
    """
    weights = tuple(np.float32([1 - shape, shape * compactness, shape * (1 - compactness)]))
    regions = describe(layers, labels)
    edges = _borders(labels)
    merged = _merge(regions, edges, weights, scale**2, np.float32(max_extent), float(min_size))
    return np.append(merged, np.int32(-1))[labels]


@njit(cache=True, nogil=True, error_model="numpy")
def describe(layers: NDArray[np.float32], labels: Labels) -> Regions:
    """Each region's row, all but its heterogeneity."""
    height, width, n_layers = layers.shape
    regions = np.zeros((labels.max() + 1, MEANS + 2 * n_layers), np.float32)
    for y in range(height):
        for x in range(width):
            r = labels[y, x]
            if r < 0:
                continue
            if regions[r, SIZE] == 0:
                regions[r, TOP], regions[r, LEFT] = y, x
            regions[r, SIZE] += 1
            joined = int(x > 0 and labels[y, x - 1] == r) + int(y > 0 and labels[y - 1, x] == r)
            regions[r, PERIMETER] += 4 - 2 * joined
            regions[r, LEFT], regions[r, BOTTOM] = min(regions[r, LEFT], np.float32(x)), y + 1
            regions[r, RIGHT] = max(regions[r, RIGHT], np.float32(x + 1))
            share = np.float32(1) / regions[r, SIZE]
            for k in range(n_layers):
                step = layers[y, x, k] - regions[r, MEANS + k]
                regions[r, MEANS + k] += step * share
                regions[r, MEANS + n_layers + k] += step * (step - step * share)
    return regions


@njit(cache=True, nogil=True)
def _borders(labels: Labels) -> NDArray[Any]:
    """An edge for each side that pixels of two regions share."""
    height, width = labels.shape
    edges, n = np.empty(2 * labels.size, _EDGE), 0
    for y in range(height):
        for x in range(width):
            a = labels[y, x]
            for b in (labels[y, min(x + 1, width - 1)], labels[min(y + 1, height - 1), x]):
                if a != b and min(a, b) >= 0:
                    edge = edges[n]
                    edge.a, edge.b, edge.length, edge.cost = min(a, b), max(a, b), 1, _UNKNOWN
                    n += 1
    return edges[:n]


@njit(cache=True, nogil=True, error_model="numpy")
def _merge(
    regions: Regions,
    edges: NDArray[Any],
    weights: Any,
    limit: float,
    max_extent: np.float32,
    min_size: float,
) -> NDArray[np.int32]:
    """For each region, the index of the one that it ends in."""
    n = len(regions)
    for r in range(n):
        regions[r, HETEROGENEITY] = _own_heterogeneity(regions, r, weights)
    spare, cheapest = np.empty_like(edges), np.empty(n, np.int64)
    edges = _rewire(edges, np.arange(n, dtype=np.int32), np.full(n, -1, np.int32), n, spare)
    history = []
    for small in (0.0, min_size):
        while True:
            partner = _pair_up(regions, edges, cheapest[:n], weights, limit, max_extent, small)
            renamed, left = _fuse(regions, edges, partner)
            if left == n:
                break
            history.append(renamed)
            edges, n = _rewire(edges, renamed, partner, left, spare), left
    final = np.arange(n, dtype=np.int32)
    for renamed in history[::-1]:
        for r in range(len(renamed)):
            renamed[r] = final[renamed[r]]
        final = renamed
    return final


@njit(cache=True, nogil=True, error_model="numpy")
def _pair_up(
    regions: Regions,
    edges: NDArray[Any],
    cheapest: NDArray[np.int64],
    weights: Any,
    limit: float,
    max_extent: np.float32,
    small: float,
) -> NDArray[np.int32]:
    """For each region, the edge along which it merges in this round, or -1."""
    for e in range(len(edges)):
        edge = edges[e]
        if edge.cost == _UNKNOWN:
            edge.cost = _cost(regions, edge.a, edge.b, edge.length, weights, max_extent)
    cheapest[:] = _NONE
    for e in range(len(edges)):
        edge = edges[e]
        if edge.cost < limit or (
            edge.cost != _FORBIDDEN and min(regions[edge.a, SIZE], regions[edge.b, SIZE]) < small
        ):
            rank = _rank(edge.cost, e)
            cheapest[edge.a] = min(cheapest[edge.a], rank)
            cheapest[edge.b] = min(cheapest[edge.b], rank)
    partner = np.full(len(cheapest), -1, np.int32)
    for r in range(len(cheapest)):
        if cheapest[r] != _NONE:
            e = _edge_of(cheapest[r])
            partner[r] = e if cheapest[edges[e].a] == cheapest[edges[e].b] else -1
    return partner


@njit(cache=True, nogil=True, inline="always")
def _rank(cost: np.float32, edge: int) -> int:
    """An integer that sorts like `cost`. Equal costs fall in a scrambled order of their edges."""
    bits = int(np.float32(cost).view(np.int32))
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | edge * 0x9E3779B1 & 0xFFFFFFFF


@njit(cache=True, nogil=True, inline="always")
def _edge_of(rank: int) -> int:
    """The factor is the inverse of that in `_rank`, modulo 2**32."""
    return (rank & 0xFFFFFFFF) * 0x0E8B2F51 & 0xFFFFFFFF


@njit(cache=True, nogil=True, error_model="numpy", inline="always")
def _cost(
    regions: Regions, a: int, b: int, shared: np.float32, weights: Any, max_extent: np.float32
) -> np.float32:
    height = max(regions[a, BOTTOM], regions[b, BOTTOM]) - min(regions[a, TOP], regions[b, TOP])
    width = max(regions[a, RIGHT], regions[b, RIGHT]) - min(regions[a, LEFT], regions[b, LEFT])
    if max(height, width) > max_extent:
        return _FORBIDDEN
    n_layers = (regions.shape[1] - MEANS) // 2
    size, pairs = regions[a, SIZE] + regions[b, SIZE], regions[a, SIZE] * regions[b, SIZE]
    spread = np.float32(0)
    for k in range(MEANS, MEANS + n_layers):
        step = regions[a, k] - regions[b, k]
        squares = regions[a, k + n_layers] + regions[b, k + n_layers]
        spread += np.sqrt(size * squares + pairs * step * step)
    perimeter = regions[a, PERIMETER] + regions[b, PERIMETER] - shared - shared
    merged = _heterogeneity(spread, size, perimeter, height + width, weights)
    return merged - regions[a, HETEROGENEITY] - regions[b, HETEROGENEITY]


@njit(cache=True, nogil=True, error_model="numpy", inline="always")
def _own_heterogeneity(regions: Regions, r: int, weights: Any) -> np.float32:
    spread = np.float32(0)
    for k in range((regions.shape[1] + MEANS) // 2, regions.shape[1]):
        spread += np.sqrt(regions[r, SIZE] * regions[r, k])
    sides = regions[r, BOTTOM] - regions[r, TOP] + regions[r, RIGHT] - regions[r, LEFT]
    return _heterogeneity(spread, regions[r, SIZE], regions[r, PERIMETER], sides, weights)


@njit(cache=True, nogil=True, error_model="numpy", inline="always")
def _heterogeneity(spread: Any, size: Any, perimeter: Any, sides: Any, weights: Any) -> np.float32:
    colour, compact, smooth = weights
    return colour * spread + perimeter * (compact * np.sqrt(size) + smooth * size / (sides + sides))


@njit(cache=True, nogil=True, error_model="numpy")
def _fuse(
    regions: Regions, edges: NDArray[Any], partner: NDArray[np.int32]
) -> tuple[NDArray[np.int32], int]:
    """Merge the pairs and close up the rows. Gives each region's new index, and their count."""
    n_layers = (regions.shape[1] - MEANS) // 2
    renamed, left = np.empty(len(partner), np.int32), 0
    for b in range(len(partner)):
        if partner[b] < 0 or edges[partner[b]].a == b:
            renamed[b] = left
            for k in range(regions.shape[1]):
                regions[left, k] = regions[b, k]
            left += 1
            continue
        edge = edges[partner[b]]
        a = renamed[b] = renamed[edge.a]
        share = regions[b, SIZE] / (regions[a, SIZE] + regions[b, SIZE])
        for k in range(MEANS, MEANS + n_layers):
            step = regions[b, k] - regions[a, k]
            regions[a, k] += step * share
            between = step * step * share * regions[a, SIZE]
            regions[a, k + n_layers] += regions[b, k + n_layers] + between
        regions[a, SIZE] += regions[b, SIZE]
        regions[a, PERIMETER] += regions[b, PERIMETER] - edge.length - edge.length
        regions[a, HETEROGENEITY] += regions[b, HETEROGENEITY] + edge.cost
        for k in (TOP, LEFT):
            regions[a, k] = min(regions[a, k], regions[b, k])
        for k in (BOTTOM, RIGHT):
            regions[a, k] = max(regions[a, k], regions[b, k])
    return renamed, left


@njit(cache=True, nogil=True)
def _rewire(
    edges: NDArray[Any],
    renamed: NDArray[np.int32],
    partner: NDArray[np.int32],
    n: int,
    spare: NDArray[Any],
) -> NDArray[Any]:
    """One edge for each two renamed neighbours. A counting sort brings twin edges together."""
    ends = np.zeros(n + 1, np.int32)
    for e in range(len(edges)):
        edge = edges[e]
        a, b = renamed[edge.a], renamed[edge.b]
        edge.cost = edge.cost if max(partner[edge.a], partner[edge.b]) < 0 else _UNKNOWN
        edge.a, edge.b = min(a, b), max(a, b)
        ends[edge.a + 1] += 1
    for r in range(n):
        ends[r + 1] += ends[r]
    for e in range(len(edges)):
        spare[ends[edges[e].a]] = edges[e]
        ends[edges[e].a] += 1
    latest, kept = np.zeros(n, np.int32), 0
    for e in range(len(edges)):
        edge = spare[e]
        twin = latest[edge.b]
        if twin < kept and edges[twin].a == edge.a and edges[twin].b == edge.b:
            edges[twin].length += edge.length
        elif edge.a != edge.b:
            edges[kept], latest[edge.b] = edge, kept
            kept += 1
    return edges[:kept]
