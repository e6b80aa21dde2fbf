"""Layers to segments: merge, straighten the borders, and merge what that cut off."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cubemap.segment.merge import Labels, merge_regions, single_pixels
from cubemap.segment.refine import refine_borders


@dataclass(frozen=True, kw_only=True)
class Segmenter:
    """Lengths and sizes are in pixels."""

    scale: float
    shape: float
    compactness: float
    refine: bool
    max_extent: int
    min_size: float = 0

    def __call__(self, layers: NDArray[np.float32], valid: NDArray[np.bool_]) -> Labels:
        """The segments of (y, x, layer), numbered from 0. A pixel that is not valid gets -1."""
        labels = single_pixels(valid)
        if self.refine:
            labels = refine_borders(layers, self.merge(layers, labels), self.max_extent)
        return self.merge(layers, labels, min_size=self.min_size)

    @property
    def merge(self) -> partial[Labels]:
        return partial(
            merge_regions,
            scale=self.scale,
            shape=self.shape,
            compactness=self.compactness,
            max_extent=self.max_extent,
        )
