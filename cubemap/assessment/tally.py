"""One pass over a map, block by block: areas by zone and class, and the class of each unit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from odc.geo.geobox import GeoBox

from cubemap.assessment.kernels import OUTSIDE, UNMAPPED, sum_spans
from cubemap.assessment.spans import Outlines, partition
from cubemap.ground import M2_PER_HA, strip_areas
from cubemap.window import Window

BLOCK = 2048
# Less than a pixel: it settles ties, and speaks for a unit that holds no pixel's centre.
_ANCHOR_VOTE = 0.5

# Under "areas" and "votes", entries of [zone or unit, class, amount].
BlockSums = dict[str, list[list[float]]]


@dataclass(frozen=True)
class Tally:
    """Hectares by (zone, class), with a last row for land in no zone, and each unit's class.

    A unit's class is that of most of its mapped pixels, or else `UNMAPPED` or `OUTSIDE`.
    `classless_ha` is each zone's land on the grid that is either of these.
    """

    hectares: NDArray[np.float64]
    unmapped_ha: float
    classless_ha: NDArray[np.float64]
    unit_classes: NDArray[np.int64]


@dataclass(frozen=True)
class Overlay:
    """Zones and reference units in a map's pixel coordinates. `anchors` are (column, row)."""

    geobox: GeoBox
    zones: Outlines
    units: Outlines
    anchors: NDArray[np.int64]

    def sum_block(self, classes: NDArray[np.int16], window: Window) -> BlockSums:
        """`window` starts at a multiple of `BLOCK`."""
        return {"areas": self._areas(classes, window), "votes": self._votes(classes, window)}

    def add_up(self, blocks: Iterable[BlockSums], positions: NDArray[np.int64]) -> Tally:
        """`positions` gives each of the blocks' classes its place in the tally."""
        n_classes = int(positions.max(initial=-1)) + 1
        columns = np.append(positions, [OUTSIDE, UNMAPPED])
        areas = np.zeros((len(self.zones.bounds) + 1, n_classes + 2))
        votes = np.zeros((len(self.anchors), n_classes + 2))
        for block in blocks:
            for table, entries in (areas, block["areas"]), (votes, block["votes"]):
                owner, code, amount = np.reshape(entries, (-1, 3)).T
                np.add.at(table, (owner.astype(int), columns[code.astype(int)]), amount)
        mapped = votes[:, :n_classes].any(axis=1)
        classes = np.where(votes[:, UNMAPPED] > 0, UNMAPPED, OUTSIDE)
        classes[mapped] = votes[mapped, : max(n_classes, 1)].argmax(axis=1)
        areas /= M2_PER_HA
        unmapped, classless = float(areas[:, UNMAPPED].sum()), areas[:, n_classes:].sum(axis=1)
        return Tally(areas[:, :n_classes], unmapped, classless, classes)

    def _areas(self, classes: NDArray[np.int16], window: Window) -> list[list[float]]:
        near = self.zones.near(window)
        spans = partition(self.zones.spans(near, window), len(near), window)
        sums = sum_spans(classes, spans, len(near) + 1, strip_areas(self.geobox, window))
        return _entries(np.append(near, len(self.zones.bounds)), sums)

    def _votes(self, classes: NDArray[np.int16], window: Window) -> list[list[float]]:
        near = self.units.near(window)
        col, row = (self.anchors[near] - [window.col, window.row]).T
        here = (col >= 0) & (col < window.width) & (row >= 0) & (row < window.height)
        anchors = np.broadcast_arrays(near[here], classes[row[here], col[here]], _ANCHOR_VOTE)
        spans = self.units.spans(near, window)
        inside = _entries(near, sum_spans(classes, spans, len(near))) if len(spans) else []
        return np.column_stack(anchors).tolist() + inside


def _entries(owners: NDArray[np.int64], sums: NDArray[np.float64]) -> list[list[float]]:
    owner, column = np.nonzero(sums)
    return np.column_stack([owners[owner], column + OUTSIDE, sums[owner, column]]).tolist()
