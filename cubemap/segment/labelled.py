"""The parcels that given pixels lie in, with their mean series and a sample of their pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.layers import Versions
from cubemap.cube.stack import Stack
from cubemap.runtime.runner import Runner
from cubemap.segment.means import sum_series
from cubemap.segment.outlines import Group, Outlines, Shapes, read_shapes, write_shapes
from cubemap.segment.runs import PARCEL, ROW, START, STOP, Runs, runs_of_pixels, spread

Indices = NDArray[np.int64]

VOTERS = 31
"""The most pixels that stand for one parcel."""
POLLED = 2000
"""About how many parcels get such pixels."""


@dataclass(frozen=True)
class Surroundings:
    """`parcel` is each given pixel's, or -1. `voter_parcel` is that of each sampled pixel.

    `means` is (parcel, feature) and `voters` is (voter, feature), in stored units.
    """

    parcel: Indices
    means: NDArray[np.float32]
    voter_parcel: Indices
    voters: NDArray[np.float32]


def read_surroundings(
    runner: Runner,
    outlines: Outlines,
    stack: Stack,
    versions: Versions,
    steps: NDArray[np.float64],
    places: tuple[Indices, Indices],
) -> Surroundings:
    """A voter is summed as a parcel of one pixel, so that one reading of a tile serves both."""
    grid, folder = stack.grid, runner.work / "parcels" / "labelled-shapes"
    held = list(_holders(outlines, *places, grid.window.width))
    every = max(sum(len(shapes.ids) for _, shapes, _ in held) // POLLED, 1)
    parcel, smallest = np.full(len(places[0]), -1), np.full(len(places[0]), np.inf)
    groups, counts, voter_parcels, first = [], [], [], 0
    for name, shapes, (inside, owner) in held:
        np.minimum.at(smallest, inside, shapes.sizes[owner])
        shows = shapes.sizes[owner] == smallest[inside]
        parcel[inside[shows]] = first + owner[shows]
        n = len(shapes.ids)
        voter_parcel, rows, cols = _voters(shapes, (first + np.arange(n)) % every == 0)
        runs = np.concatenate([shapes.runs, runs_of_pixels(n + np.arange(len(rows)), rows, cols)])
        groups.append(write_shapes(folder, name, Shapes(shapes.ids, shapes.sizes, runs)))
        counts.append((n, n + len(rows)))
        voter_parcels.append(first + voter_parcel)
        first += n

    sums = sum_series(runner, "labelled", Outlines(folder, tuple(groups)), stack, versions, steps)
    means, voters = [np.empty((0, len(steps)), "f4")], [np.empty((0, len(steps)), "f4")]
    for group, (n_parcels, n_rows) in zip(groups, counts, strict=True):
        both = sums.means(group, grid.tiles_in(group.reach), n_rows).T
        means.append(both[:n_parcels])
        voters.append(both[n_parcels:])
    voter_parcel = np.concatenate([np.empty(0, np.int64), *voter_parcels])
    return Surroundings(parcel, np.concatenate(means), voter_parcel, np.concatenate(voters))


def _holders(
    outlines: Outlines, rows: Indices, cols: Indices, width: int
) -> Iterator[tuple[str, Shapes, tuple[Indices, Indices]]]:
    """By group: the parcels that hold any of the pixels, and the pairs of pixel and parcel."""
    order = np.argsort(rows * width + cols, kind="stable")
    flat = (rows * width + cols)[order]
    for group in outlines.groups:
        if not _reaches(group, rows, cols):
            continue
        shapes = read_shapes(outlines.folder, group)
        runs = shapes.runs[shapes.sizes[shapes.runs[:, PARCEL]] > 0]
        firsts, ends = np.searchsorted(flat, runs[:, ROW] * np.int64(width) + runs[:, START:].T)
        run, found = spread(firsts, ends - firsts)
        holders, owner = np.unique(runs[run, PARCEL], return_inverse=True)
        if len(holders):
            runs = runs[np.isin(runs[:, PARCEL], holders)]
            runs[:, PARCEL] = np.searchsorted(holders, runs[:, PARCEL])
            kept = Shapes(shapes.ids[holders], shapes.sizes[holders], runs)
            yield group.name, kept, (order[found], owner)


def _reaches(group: Group, rows: Indices, cols: Indices) -> bool:
    box = group.reach
    return bool(
        ((rows >= box.row) & (rows < box.bottom) & (cols >= box.col) & (cols < box.right)).any()
    )


def _voters(shapes: Shapes, polled: NDArray[np.bool_]) -> tuple[Any, Any, Any]:
    """The parcel, row and column of pixels spread evenly through each polled parcel."""
    runs: Runs = shapes.runs[np.argsort(shapes.runs[:, PARCEL], kind="stable")]
    counts = np.minimum(shapes.sizes, VOTERS) * polled
    parcel, nth = spread(np.zeros_like(counts), counts)
    within = (2 * nth + 1) * shapes.sizes[parcel] // (2 * counts[parcel])
    pixel = (np.cumsum(shapes.sizes) - shapes.sizes)[parcel] + within
    ends = np.cumsum(runs[:, STOP] - runs[:, START])
    run = np.searchsorted(ends, pixel, side="right")
    return parcel, runs[run, ROW], runs[run, STOP] - (ends[run] - pixel)
