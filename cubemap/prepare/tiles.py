"""The work on one tile of the prepared cube."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.encoding import decode, encode, is_missing
from cubemap.cube.indices import compute_index
from cubemap.cube.points import step_batches
from cubemap.cube.series import Series
from cubemap.job.period import Period
from cubemap.job.smoothing import Smooth
from cubemap.prepare.regular import regularise
from cubemap.prepare.speckle import MARGIN, refined_lee
from cubemap.sensors import INDEX_INPUTS, RADAR
from cubemap.window import Window

Planes = dict[int, NDArray[Any]]
"""Stored numbers by observed step. A pass with no value in the tile is left out."""


@dataclass(frozen=True, kw_only=True)
class TilePreparer:
    """Levels and filters radar, then makes each band regular. Undated, `period` is None."""

    observed: Series
    prepared: Series
    smooth: Smooth
    period: Period | None
    despeckle: bool

    @property
    def margin(self) -> int:
        return MARGIN if self.despeckle else 0

    def __call__(self, tile: Window) -> None:
        names = [band.name for band in self.prepared.bands]
        # An observed radar index still has its orbit's level and its speckle in it.
        indices = [name for name in names if self.observed.sensor == RADAR and name in INDEX_INPUTS]
        needed = {band for index in indices for band in INDEX_INPUTS[index]}
        inputs = {band: self._read(band, tile) for band in needed}
        for name in names:
            if name in indices:
                self._write(name, tile, self._index(name, inputs))
            else:
                self._write(name, tile, inputs[name] if name in inputs else self._read(name, tile))

    def _read(self, band: str, tile: Window) -> Planes:
        planes = {}
        for steps in step_batches(self.observed):
            stored = self.observed.read(band, tile.padded(self.margin), steps)
            present = np.flatnonzero([not is_missing(plane).all() for plane in stored])
            # A copy, so that the absent passes' memory is freed.
            kept = stored if len(present) == len(stored) else stored[present]
            for step, plane in zip((present + steps.start).tolist(), kept, strict=True):
                planes[step] = self._corrected(band, step, plane)
        return planes

    def _corrected(self, name: str, step: int, stored: NDArray[Any]) -> NDArray[Any]:
        levels = self.prepared.notes["orbit_levels"].get(name)
        level = levels[self.observed.coordinates["orbit"][step]] if levels else 0
        if not level and not self.despeckle:
            return stored
        band = self.observed.band(name)
        decibels = decode(stored, band)
        if self.despeckle:
            decibels = 10 * np.log10(refined_lee(10 ** (decibels / 10)))
        return encode(decibels - np.float32(level), band)

    def _index(self, name: str, inputs: dict[str, Planes]) -> Planes:
        bands = [self.observed.band(band) for band in INDEX_INPUTS[name]]
        planes = {}
        for step in set.intersection(*(set(inputs[band.name]) for band in bands)):
            values = {band.name: decode(inputs[band.name][step], band) for band in bands}
            planes[step] = encode(compute_index(name, values), self.prepared.band(name))
        return planes

    def _write(self, name: str, tile: Window, planes: Planes) -> None:
        band = self.prepared.band(name)
        if not planes:
            values = np.full((len(self.prepared.times), *tile.shape), band.missing, band.dtype)
        else:
            values = np.stack(list(planes.values())).reshape(len(planes), -1)
            if self.period:
                times = self.observed.times
                values = regularise(values, times, self.smooth, self.period, list(planes))
        self.prepared.write(name, tile, values.reshape(-1, *tile.shape))


def copy_tile(observed: Series, prepared: Series, tile: Window) -> None:
    """Pass an undated tile through as the bytes of its one chunk, without decoding them."""
    chunk = f"c/0/{tile.row // observed.grid.tile}/{tile.col // observed.grid.tile}"
    for band in prepared.bands:
        content = (observed.folder / band.name).read(chunk)
        if content is None:
            (prepared.folder / band.name).delete(chunk)
        else:
            (prepared.folder / band.name).write(chunk, content)
