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
SMALL_BLOCK, FEWEST_BLOCKS = 100, 10
"""Blocks of under this many pixels cut many fields, so they shrink only to reach that number."""
SAME_FIELD = 10
"""Labels of one class within this many pixels of each other are taken to share a field."""
NEIGHBOURS = 2
"""A fold is not trained on pixels within this many of one that it holds out."""
FIELD_REACH, MOST_SPARED = 20, 0.25
"""A point within this many pixels of a held-out label may lie in its field. Up to this share of
each class's points, the nearest first, is kept out of training for that."""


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
    for fold in np.unique(folds):
        test = folds == fold
        if (train := np.isinf(_distances(samples, test, NEIGHBOURS))).any():
            yield train, test


def clear_of_fields(
    samples: LabelPixels, train: NDArray[np.bool_], test: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """`train` without the points that may share a field with `test`. A polygon is its own field."""
    distances, clear = _distances(samples, test, FIELD_REACH), train.copy()
    points = train & (np.bincount(samples.groups)[samples.groups] == 1)
    for index in np.unique(samples.classes[points]):
        own = np.flatnonzero(points & (samples.classes == index))
        nearest = own[np.argsort(distances[own], kind="stable")[: int(MOST_SPARED * len(own))]]
        clear[nearest] = np.isinf(distances[nearest])
    return clear


def _distances(samples: LabelPixels, test: NDArray[np.bool_], reach: int) -> NDArray[np.float64]:
    """The rows or columns from each sample to the nearest of `test`, infinite beyond `reach`."""
    places = np.column_stack([samples.rows, samples.cols])
    return KDTree(places[test]).query(places, p=np.inf, distance_upper_bound=reach + 0.5)[0]


def _centres(places: NDArray, group: NDArray[np.int64]) -> NDArray[np.float64]:
    """The mean place of each group."""
    sums = [np.bincount(group, axis) for axis in places.T]
    return np.column_stack(sums) / np.bincount(group)[:, None]


def _blocks(centres: NDArray[np.float64], classes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The square that each label falls in. Labels that share a field go to the same one."""
    size = float(np.ptp(centres, axis=0).max()) + 1
    for smallest, enough in ((SMALL_BLOCK, BLOCKS), (2 * SAME_FIELD, FEWEST_BLOCKS)):
        while size > smallest and _squares(centres, size).max() < enough:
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
