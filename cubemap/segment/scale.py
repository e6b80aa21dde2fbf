"""Choose the scale from the data.

As the scale grows, the number of segments first falls steeply, while pixels that differ by noise
alone merge. It levels off when the fields are whole, and falls again when fields merge. Where
land is textured at every size it never levels off, and the variance inside segments sets the limit.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cubemap.segment.merge import describe, single_pixels
from cubemap.segment.segmenter import Segmenter

SCALES = np.round(2 ** np.arange(1, 4.3, 0.25), 1)
LEVEL = 1.5
"""The count has levelled off where it falls more slowly than the scale to this power."""
MOST_VARIANCE = 2.5
"""Inside segments, as a multiple of the noise's. Real fields vary inside by more than noise."""


def choose_scale(
    segmenter: Segmenter,
    windows: Sequence[NDArray[np.float32]],
    valid: Sequence[NDArray[np.bool_]],
) -> float:
    """The scale for `windows` of (y, x, layer), whose noise has a variance of 1."""
    ladders = [list(_ladder(segmenter, *each)) for each in zip(windows, valid, strict=True)]
    counts, squares = np.sum(ladders, axis=0).T
    freedom = sum(map(np.count_nonzero, valid)) - counts
    last = max(int(np.sum(squares <= MOST_VARIANCE * freedom)) - 1, 1)
    slopes = (-np.diff(np.log(counts)) / np.diff(np.log(SCALES)))[:last]
    level = (step + 1 for step in range(slopes.argmax(), last) if slopes[step] <= LEVEL)
    return float(SCALES[next(level, last)])


def _ladder(
    segmenter: Segmenter, layers: NDArray[np.float32], valid: NDArray[np.bool_]
) -> Iterator[tuple[int, float]]:
    """At each scale, the number of segments and a layer's squared deviations inside them."""
    labels, n_layers = single_pixels(valid), layers.shape[-1]
    for scale in SCALES:
        labels = segmenter.merge(layers, labels, scale=float(scale))
        regions = describe(layers, labels)
        yield len(regions), regions["squares"].sum(dtype=np.float64) / n_layers
