"""How well each mapped class overlaps the true one."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cubemap.metrics.confusion import ratio


def overlap_scores(matrix: ArrayLike) -> list[dict[str, Any]]:
    """Each class's IoU and F1 from a confusion matrix; None where it is neither mapped nor true."""
    cells = np.asarray(matrix, np.float64)
    either = cells.sum(0) + cells.sum(1)
    return [
        {"iou": ratio(both, total - both), "f1": ratio(2 * both, total)}
        for both, total in zip(cells.diagonal(), either, strict=True)
    ]


def mean_scores(by_class: list[dict[str, Any]], names: tuple[str, ...]) -> dict[str, float | None]:
    """The mean of each named score over the classes that have it."""
    found = {name: [each[name] for each in by_class if each[name] is not None] for name in names}
    return {name: ratio(sum(values), len(values)) for name, values in found.items()}
