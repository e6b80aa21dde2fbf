"""The features that a model sees: bands and dates of several sources, as one array."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cubemap.cube.encoding import as_float
from cubemap.cube.points import read_pixels
from cubemap.cube.series import Series
from cubemap.grid import Grid
from cubemap.window import Window


@dataclass(frozen=True, slots=True)
class Feature:
    """One band at one step of the season."""

    source: str
    band: str
    step: int


@dataclass(frozen=True)
class Stack:
    """Prepared series by source, read in the order of `features`."""

    series: dict[str, Series]
    features: tuple[Feature, ...]

    @classmethod
    def of(cls, series: dict[str, Series]) -> Stack:
        """Every feature, sorted by name, so that the order in the job file changes nothing."""
        features = (
            Feature(source, band, step)
            for source in sorted(series)
            for band in sorted(band.name for band in series[source].bands)
            for step in range(len(series[source].times))
        )
        return cls(series, tuple(features))

    @property
    def grid(self) -> Grid:
        return next(iter(self.series.values())).grid

    @property
    def scales(self) -> NDArray[np.float32]:
        """For each feature, what one stored unit is worth."""
        scales = [self.series[each.source].band(each.band).scale for each in self.features]
        return np.array(scales, np.float32)

    def read(self, window: Window) -> NDArray[Any]:
        """Stored numbers as (feature, y, x): int16 if every band is, else float32."""
        values = np.empty((len(self.features), *window.shape), self._dtype)
        for part, series, band, steps in self._bands():
            values[part] = self._unified(series.read(band, window, steps))
        return values

    def read_pixels(self, rows: ArrayLike, cols: ArrayLike) -> NDArray[Any]:
        """The same for scattered pixels, as (feature, pixel)."""
        values = np.empty((len(self.features), np.size(rows)), self._dtype)
        for part, series, band, steps in self._bands():
            values[part] = self._unified(read_pixels(series, band, rows, cols)[steps])
        return values

    @cached_property
    def _dtype(self) -> np.dtype[Any]:
        bands = (self.series[each.source].band(each.band) for each in self.features)
        return np.result_type(*{band.dtype for band in bands})

    def _unified(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored if stored.dtype == self._dtype else as_float(stored)

    def _bands(self) -> Iterator[tuple[slice, Series, str, list[int]]]:
        """Each run of features from one band: where it lies in the stack, and its steps."""
        first = 0
        for (source, band), run in groupby(self.features, lambda each: (each.source, each.band)):
            steps = [feature.step for feature in run]
            yield slice(first, first + len(steps)), self.series[source], band, steps
            first += len(steps)
