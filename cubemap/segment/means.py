"""Each parcel's mean series. It is summed in integers, so tiles add up exactly in any order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel
from cubemap.cube.layers import Versions
from cubemap.cube.stack import Stack
from cubemap.runtime.engines import Unit
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.pieces import read_arrays, write_arrays
from cubemap.runtime.runner import Runner
from cubemap.runtime.storage import Folder
from cubemap.segment.outlines import Group, Outlines, read_shapes
from cubemap.segment.runs import PARCEL, Runs, clip
from cubemap.sensors import MISSING
from cubemap.window import Window

FLOAT_BITS = 20
LARGEST_TERM = 2.0**32


def float_steps(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each feature of (n, feature) samples, the step that its floats are rounded to."""
    _, exponent = np.frexp(np.nanmax(np.abs(values), axis=0, initial=0))
    return np.ldexp(1.0, exponent - FLOAT_BITS)


def sum_runs(
    values: NDArray[Any], runs: Runs, n_parcels: int, steps: NDArray[np.float64]
) -> NDArray[np.int64]:
    """(2, feature, parcel): the sum of the values that are present, in `steps`, and their count."""
    totals = np.zeros((2, len(values), n_parcels), np.int64)
    for layer, step, total, count in zip(values, steps, *totals, strict=True):
        if layer.dtype == np.int16:
            _add_runs(layer, MISSING, runs, total, count)
        else:
            missing = 2 * LARGEST_TERM
            whole = np.nan_to_num(
                np.rint(layer / step).clip(-LARGEST_TERM, LARGEST_TERM), nan=missing
            )
            _add_runs(whole.astype(np.int64), int(missing), runs, total, count)
    return totals


@kernel
def _add_runs(
    layer: NDArray[Any], missing: int, runs: Runs, totals: NDArray[Any], counts: NDArray[Any]
) -> None:
    for run in range(len(runs)):
        pixels = layer[runs[run, 1], runs[run, 2] : runs[run, 3]]
        total = count = 0
        for at in range(len(pixels)):
            total += pixels[at] if pixels[at] != missing else 0
            count += pixels[at] != missing
        totals[runs[run, 0]] += total
        counts[runs[run, 0]] += count


@dataclass(frozen=True)
class Sums:
    """Where each tile's share of each group's sums is stored."""

    stack: Stack
    shapes: Folder
    folder: Folder
    steps: NDArray[np.float64]

    def store(self, task: tuple[Window, list[Group]]) -> None:
        tile, groups = task
        values = self.stack.read(tile)
        for group in groups:
            runs = clip(read_shapes(self.shapes, group).runs, tile)
            present, runs[:, PARCEL] = np.unique(runs[:, PARCEL], return_inverse=True)
            totals = sum_runs(values, runs, len(present), self.steps)
            write_arrays(self.folder / tile.name, group.name, [present, totals])

    def means(self, group: Group, tiles: list[Window], n_parcels: int) -> NDArray[np.float32]:
        """(feature, parcel) in stored units, with NaN where no pixel has a value."""
        totals = np.zeros((2, len(self.steps), n_parcels), np.int64)
        for tile in tiles:
            present, share = read_arrays(self.folder / tile.name, group.name)
            totals[:, :, present] += share
        with np.errstate(invalid="ignore"):
            return (totals[0] / totals[1] * self.steps[:, None]).astype(np.float32)


def sum_series(
    runner: Runner,
    step: str,
    outlines: Outlines,
    stack: Stack,
    versions: Versions,
    steps: NDArray[np.float64],
) -> Sums:
    """Read each tile once, for all parcels in it. `steps` counts only if the stack is of floats."""
    if all(stack.series[f.source].band(f.band).dtype == "int16" for f in stack.features):
        steps = np.ones(len(steps))
    sums = Sums(stack, outlines.folder, runner.work / "parcels" / step, steps)
    shared = fingerprint(stack.features, steps)
    units = (
        Unit(tile.name, fingerprint(shared, tile, groups, versions.of(tile)), (tile, groups))
        for tile, groups in outlines.by_tile(stack.grid).items()
    )
    runner.map(step, sums.store, units)
    return sums
