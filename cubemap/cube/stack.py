"""The features that a model sees: bands and dates of several sources, as one array."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.encoding import as_float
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
        bands = (self.series[each.source].band(each.band) for each in self.features)
        dtype = np.result_type(*{band.dtype for band in bands})
        values = np.empty((len(self.features), *window.shape), dtype)
        first = 0
        for (source, band), run in groupby(self.features, lambda each: (each.source, each.band)):
            steps = [feature.step for feature in run]
            span = range(steps[0], steps[-1] + 1)
            chosen = slice(span.start, span.stop) if steps == list(span) else steps
            stored = self.series[source].read(band, window, chosen)
            values[first : first + len(steps)] = (
                stored if stored.dtype == dtype else as_float(stored)
            )
            first += len(steps)
        return values
