"""Choose the scale from the data.

As the scale grows, the number of segments first falls steeply, while pixels that differ by noise
alone merge. It levels off when the fields are whole, and falls again when fields merge.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cubemap.segment.merge import single_pixels
from cubemap.segment.segmenter import Segmenter

SCALES = np.round(2 ** np.arange(1.5, 4.3, 0.25), 1)
LEVEL = 1.5
"""The count has levelled off where it falls more slowly than the scale to this power."""


def choose_scale(
    segmenter: Segmenter,
    windows: Sequence[NDArray[np.float32]],
    valid: Sequence[NDArray[np.bool_]],
) -> float:
    """The first scale at which the count of segments in the (y, x, layer) `windows` levels off."""
    counts = np.sum(
        [_counts(segmenter, *each) for each in zip(windows, valid, strict=True)], axis=0
    )
    slopes = -np.diff(np.log(counts)) / np.diff(np.log(SCALES))
    steepest = slopes.argmax()
    level = slopes[steepest:] <= max(LEVEL, slopes[steepest:].min())
    return float(SCALES[steepest + level.argmax()])


def _counts(
    segmenter: Segmenter, layers: NDArray[np.float32], valid: NDArray[np.bool_]
) -> list[int]:
    labels, counts = single_pixels(valid), []
    for scale in SCALES:
        labels = segmenter.merge(layers, labels, scale=float(scale))
        counts.append(int(labels.max()) + 1)
    return counts
