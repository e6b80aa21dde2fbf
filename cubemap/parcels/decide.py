"""The class of each parcel of a group, from all of its pixels, whatever tiles they lie in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.layers import Layer
from cubemap.models.parcel_forest import ParcelForest
from cubemap.runtime.pieces import read_arrays, write_arrays
from cubemap.runtime.storage import Folder
from cubemap.segment.means import Sums
from cubemap.segment.outlines import Group, Shapes, read_shapes
from cubemap.segment.runs import pixels_in
from cubemap.segment.vote import count_votes, elect
from cubemap.sensors import NO_CLASS
from cubemap.window import Window

READ_PX = 2048
VERDICT = np.dtype(
    [("id", "i8"), ("class", "u1"), ("confidence", "f4"), ("agreement", "f4"), ("pixels", "i8")]
)


@dataclass(frozen=True, kw_only=True)
class Decider:
    """Stores a `VERDICT` for each parcel: by `forest` on the means of `sums`, or else by vote."""

    classes: Layer
    confidence: Layer
    n_classes: int
    target: int | None
    verdicts: Folder
    sums: Sums | None = None
    forest: ParcelForest | None = None

    def __call__(self, task: tuple[Folder, Group, list[Window]]) -> tuple[int, int]:
        """How many parcels the group has, and how many of them get a class."""
        folder, group, tiles = task
        shapes = read_shapes(folder, group)
        tally = self._tally(shapes, group.reach)
        votes, mapped = tally[0], tally[0].sum(axis=1)
        if self.sums and self.forest:
            means = self.sums.means(group, tiles, len(shapes.ids))
            percent = 100 * self.forest.probabilities(means).T
            winner = np.where(mapped > 0, percent.argmax(axis=1), NO_CLASS)
        else:
            percent = tally[1] / mapped.clip(1)[:, None]
            winner = elect(tally, self.target)

        verdicts = np.zeros(len(winner), VERDICT)
        verdicts["id"], verdicts["class"] = shapes.ids, winner
        verdicts["pixels"] = np.where(shapes.sizes > 0, mapped, 0)
        decided = np.flatnonzero(mapped)
        verdicts["confidence"][decided] = percent[decided, winner[decided]]
        verdicts["agreement"][decided] = 100 * votes[decided, winner[decided]] / mapped[decided]
        write_arrays(self.verdicts, group.name, [verdicts])
        return len(verdicts), len(decided)

    def _tally(self, shapes: Shapes, reach: Window) -> NDArray[np.int64]:
        tally = np.zeros((2, len(shapes.ids), self.n_classes), np.int64)
        side = min(max(reach.shape), READ_PX)
        for square in Window(0, 0, *reach.shape).squares(side):
            window = Window(reach.row + square.row, reach.col + square.col, side, side) & reach
            parcels, index = pixels_in(shapes.runs, window)
            tally += count_votes(
                parcels,
                self.classes.read(window).take(index),
                self.confidence.read(window).take(index),
                n_parcels=len(shapes.ids),
                n_classes=self.n_classes,
            )
        return tally


def read_verdicts(folder: Folder, group: Group) -> NDArray[Any]:
    return read_arrays(folder, group.name)[0]
