"""The two loops that touch every pixel."""

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel

# A block of classes holds an index from 0, or one of these.
UNMAPPED, OUTSIDE, UNSEEN = -1, -2, -3
SLOTS = 1 << 16
_LANES = 4


@kernel
def recode(
    values: NDArray[np.integer],
    keys: NDArray[np.integer],
    codes: NDArray[np.int16],
    out: NDArray[np.int16],
) -> None:
    """Look each value up in the slot of its low 16 bits. It is `UNSEEN` if another is there."""
    for i in range(values.size):
        slot = np.uint16(values[i])
        out[i] = codes[slot] if values.itemsize <= 2 or keys[slot] == values[i] else UNSEEN


@kernel
def add_spans(
    classes: NDArray[np.int16],
    spans: NDArray[np.int64],
    areas: NDArray[np.float64],
    step: int,
    lanes: NDArray[np.float64],
) -> None:
    """Add each pixel's area to `lanes[owner, class - OUTSIDE, any lane]`.

    Neighbours are mostly of one class. In separate lanes their sums need not wait for each other.
    """
    for span in range(len(spans)):
        row, start, stop = spans[span, 1], spans[span, 2], spans[span, 3]
        sums = lanes[spans[span, 0]].ravel()
        while start < stop:
            strip = start // step
            run, area = classes[row, start : min(stop, (strip + 1) * step)], areas[row, strip]
            for i in range(run.size):
                sums[np.uint32((run[i] - OUTSIDE) * _LANES + (i & (_LANES - 1)))] += area
            start += run.size


def sum_spans(
    classes: NDArray[np.int16],
    spans: NDArray[np.int64],
    n_owners: int,
    strips: tuple[NDArray[np.float64], int] | None = None,
) -> NDArray[np.float64]:
    """Pixels by (owner, class - OUTSIDE), or their areas if `strips` gives `strip_areas`."""
    areas, step = strips or (np.ones((len(classes), 1)), classes.shape[1])
    lanes = np.zeros((n_owners, int(classes.max()) - OUTSIDE + 1, _LANES))
    add_spans(classes, np.ascontiguousarray(spans), np.ascontiguousarray(areas), step, lanes)
    return lanes.sum(axis=2)
