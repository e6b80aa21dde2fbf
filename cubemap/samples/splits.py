"""Folds for validation that hold out whole fields and blocks, never neighbouring pixels."""

import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from cubemap.samples.labels import LabelPixels

FOLDS = 5
BLOCKS = 40
"""Blocks shrink until about this many hold labels."""
SAME_FIELD = 10
"""Labels of one class within this many pixels of each other are taken to share a field."""
NEIGHBOURS = 2
"""A fold is not trained on pixels within this many of one that it holds out."""


def spatial_folds(samples: LabelPixels, seed: int = 0) -> NDArray[np.int64]:
    """The fold of each sample. All are 0 if the labels are too few to hold any out."""
    from sklearn.model_selection import StratifiedGroupKFold

    _, firsts, group = np.unique(samples.groups, return_index=True, return_inverse=True)
    classes = samples.classes[firsts]
    centres = _centres(np.column_stack([samples.rows, samples.cols]), group)
    blocks = _blocks(centres, classes)
    folds = np.zeros(len(classes), np.int64)
    count = min(FOLDS, blocks.max() + 1, np.bincount(classes).max())
    if count > 1:
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About rare classes.
            for fold, (_, held_out) in enumerate(splitter.split(centres, classes, blocks)):
                folds[held_out] = fold
    return folds[group]


def splits(
    samples: LabelPixels, folds: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.bool_]]]:
    """For each fold, which samples to train on and which to test."""
    places = np.column_stack([samples.rows, samples.cols])
    for fold in np.unique(folds):
        test = folds == fold
        distance, _ = KDTree(places[test]).query(
            places, p=np.inf, distance_upper_bound=NEIGHBOURS + 0.5
        )
        if (train := np.isinf(distance)).any():
            yield train, test


def _centres(places: NDArray, group: NDArray[np.int64]) -> NDArray[np.float64]:
    """The mean place of each group."""
    sums = [np.bincount(group, axis) for axis in places.T]
    return np.column_stack(sums) / np.bincount(group)[:, None]


def _blocks(centres: NDArray[np.float64], classes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The square that each label falls in. Labels that share a field go to the same one."""
    size = float(np.ptp(centres, axis=0).max()) + 1
    while size > 2 * SAME_FIELD and _squares(centres, size).max() < BLOCKS:
        size /= 1.25
    field = _fields(centres, classes)
    middles = _centres(centres, field)[field]
    # Dense labels chain across the region, and such a chain is no field.
    sprawling = np.isin(field, field[np.abs(centres - middles).max(axis=1) > size])
    return _squares(np.where(sprawling[:, None], centres, middles), size)


def _squares(places: NDArray[np.float64], size: float) -> NDArray[np.int64]:
    rows, cols = (places // size).astype(np.int64).T
    return np.unique_inverse(rows * (cols.max() + 1) + cols).inverse_indices


def _fields(centres: NDArray[np.float64], classes: NDArray[np.int64]) -> NDArray[np.int64]:
    apart = np.column_stack([centres, classes * 2.0 * SAME_FIELD])
    pairs = KDTree(apart).query_pairs(SAME_FIELD, output_type="ndarray")
    links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(centres),) * 2)
    return connected_components(links, directed=False)[1]
