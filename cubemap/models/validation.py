"""How a forest does on labels that it has not seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.metrics.confusion import accuracies, confusion_matrix
from cubemap.models.forest.fit import fit_forest
from cubemap.samples.labels import LabelPixels
from cubemap.samples.splits import clear_of_fields, splits

MOST_TREES = 60
"""In each fold's forest. More would move the scores far less than the choice of folds does."""


def cross_validate(
    values: NDArray[np.float32],
    samples: LabelPixels,
    folds: NDArray[np.int64],
    *,
    n_classes: int,
    trees: int,
    seed: int,
    threads: int | None = None,
) -> NDArray[np.float32]:
    """(class, sample) probabilities from the forest of the other folds, NaN where there is none.

    `values` is (sample, feature).
    """
    held_out = np.full((n_classes, len(samples)), np.nan, np.float32)
    for others, test in splits(samples, folds):
        train = clear_of_fields(samples, others, test)
        if np.ptp(samples.classes[train]) == 0:
            continue  # A forest of one class has learnt nothing to test.
        forest = fit_forest(
            values[train],
            samples.classes[train],
            samples.weights[train],
            n_classes=n_classes,
            trees=min(trees, MOST_TREES),
            seed=seed,
            threads=threads,
        )
        held_out[:, test] = forest.probabilities(np.ascontiguousarray(values[test].T))
    return held_out


def scores(
    held_out: NDArray[np.float32], samples: LabelPixels, classes: Sequence[str]
) -> dict[str, Any] | None:
    """Accuracies in which each label counts once, however many pixels it has."""
    tested = ~np.isnan(held_out[0])
    if not tested.any():
        return None
    mapped, truth = held_out[:, tested].argmax(axis=0), samples.take(tested)
    matrix = confusion_matrix(mapped, truth.classes, len(classes), truth.weights)
    return accuracies(matrix, classes) | {"matrix": matrix.round(2).tolist()}
