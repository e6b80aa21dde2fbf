"""The majority vote inside each parcel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.sensors import NO_CLASS


def count_votes(
    parcels: NDArray[Any],
    classes: NDArray[Any],
    confidence: NDArray[Any],
    *,
    n_parcels: int,
    n_classes: int,
) -> NDArray[np.int64]:
    """(2, parcel, class): the pixels of each class, and the sum of their whole percentages.

    The arguments hold one value a pixel. An unmapped pixel casts no vote. Tallies add across tiles.
    """
    mapped = classes != NO_CLASS
    cell = parcels[mapped].astype(np.int64) * n_classes + classes[mapped]
    cells = n_parcels * n_classes
    tally = np.bincount(cell, None, cells), np.bincount(cell, confidence[mapped], cells)
    return np.array(tally, np.int64).reshape(2, n_parcels, n_classes)


def elect(tally: NDArray[np.int64], target: int | None) -> NDArray[np.uint8]:
    """The class with the most pixels, or `NO_CLASS` if there are none.

    A tie goes to `target` if it is among the tied, or else to the higher summed probability.
    """
    votes, confidence = tally
    tied = votes == votes.max(axis=1, keepdims=True)
    winner = np.where(tied, confidence, -1).argmax(axis=1)
    if target is not None:
        winner[tied[:, target]] = target
    return np.where(votes.any(axis=1), winner, NO_CLASS).astype(np.uint8)
