"""The map in which each parcel shows its class."""

from dataclasses import dataclass

import numpy as np

from cubemap.cube.layers import Layer
from cubemap.parcels.decide import read_verdicts
from cubemap.runtime.storage import Folder
from cubemap.segment.outlines import Group, read_shapes
from cubemap.segment.runs import PARCEL, clip, labels_in
from cubemap.sensors import NO_CLASS
from cubemap.window import Window


@dataclass(frozen=True, kw_only=True)
class Painter:
    """Copies a tile of the pixels' classes and confidence, and paints the parcels over it.

    Unmapped pixels stay unmapped. Where parcels overlap the smallest shows, or else the first.
    """

    pixels: tuple[Layer, Layer]
    painted: tuple[Layer, Layer]
    shapes: Folder
    verdicts: Folder

    def __call__(self, task: tuple[Window, list[Group]]) -> None:
        tile, groups = task
        classes, confidence = (layer.read(tile) for layer in self.pixels)
        if groups:
            verdicts, parcel = self._parcels(tile, groups)
            covered = (parcel >= 0) & (classes != NO_CLASS)
            classes = np.where(covered, verdicts["class"][parcel], classes)
            percent = np.rint(verdicts["confidence"]).astype(np.uint8)
            confidence = np.where(covered, percent[parcel], confidence)
        for layer, values in zip(self.painted, (classes, confidence), strict=True):
            layer.write(tile, values)

    def _parcels(self, tile: Window, groups: list[Group]) -> tuple[np.ndarray, np.ndarray]:
        """The verdicts of the groups, and for each pixel the index of the one that shows, or -1."""
        shapes = [read_shapes(self.shapes, group) for group in groups]
        verdicts = np.concatenate([read_verdicts(self.verdicts, group) for group in groups])
        sizes = np.concatenate([each.sizes for each in shapes])
        parts = [clip(each.runs, tile) for each in shapes]
        firsts = np.cumsum([0, *(len(each.ids) for each in shapes[:-1])])
        runs = np.concatenate(parts)
        runs[:, PARCEL] += np.repeat(firsts, [len(part) for part in parts])
        runs = runs[sizes[runs[:, PARCEL]] > 0]
        last_on_top = np.lexsort((-verdicts["id"][runs[:, PARCEL]], -sizes[runs[:, PARCEL]]))
        return verdicts, labels_in(runs[last_on_top], Window(0, 0, *tile.shape))
