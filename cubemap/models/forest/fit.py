"""A random forest, whose trees are those of scikit-learn's `RandomForestClassifier`."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cubemap.models.forest.growing import grow_tree
from cubemap.models.forest.trees import Forest

T = TypeVar("T")
_MOST_SEED = 2**31 - 1


def fit_forest(
    values: NDArray[np.float32],
    classes: NDArray[np.integer],
    weights: NDArray[np.floating] | None = None,
    *,
    n_classes: int,
    trees: int,
    seed: int,
    threads: int | None = None,
) -> Forest:
    """Fit on (n, feature) `values` with NaN where missing, and (n,) `classes` below `n_classes`.

    A sample is drawn for a tree in proportion to its weight. A class without samples gets no
    vote. `threads` is one a CPU by default, and does not change the result.
    """
    bagging = Bagging(values, classes, weights, n_classes)
    return Forest.join(for_each_tree(lambda each: bagging.grow(each)[0], trees, seed, threads))


def for_each_tree(work: Callable[[int], T], trees: int, seed: int, threads: int | None) -> list[T]:
    """Call `work` with the seed of each tree."""
    seeds = np.random.RandomState(seed).randint(_MOST_SEED, size=trees).tolist()
    pool = ThreadPoolExecutor(threads or os.cpu_count())
    try:
        return list(pool.map(work, seeds))
    finally:
        pool.shutdown(cancel_futures=True)


class Bagging:
    """Samples from which each tree draws its own."""

    def __init__(
        self,
        values: NDArray[np.float32],
        classes: NDArray[np.integer],
        weights: NDArray[np.floating] | None,
        n_classes: int,
    ) -> None:
        self.values = np.ascontiguousarray(values, np.float32)
        self.classes, self.n_classes = np.asarray(classes, np.int64), n_classes
        self.chances = None if weights is None else weights / np.sum(weights, dtype=np.float64)
        self._ranks, known = np.empty(self.values.T.shape, np.uint32), []
        for column, ranks in zip(self.values.T, self._ranks, strict=True):
            distinct, ranks[:] = np.unique(column, return_inverse=True)
            known.append(distinct[~np.isnan(distinct)])
        # NaN ranks last. A cut just before it has an infinite threshold.
        self._missing = np.array([len(each) for each in known])
        self._levels = np.concatenate([np.append(each, np.inf) for each in known], dtype=np.float64)
        self._firsts = np.cumsum(self._missing + 1) - self._missing - 1

    def grow(self, seed: int) -> tuple[Forest, NDArray[np.int64]]:
        """One tree, and the number of times that it drew each sample."""
        (n, n_features), random = self.values.shape, np.random.RandomState(seed)
        draws = np.bincount(random.choice(n, n, p=self.chances), minlength=n)
        random.seed(seed)
        given = self._ranks, self._missing, self.classes, draws, self.n_classes
        nodes, order = grow_tree(*given, random.randint(_MOST_SEED))
        firsts = self._firsts[nodes["feature"]]
        below, above = (self._levels[firsts + nodes[side]] for side in ("below", "above"))
        tree = as_forest(
            n_features,
            children=np.column_stack([nodes["left"], nodes["right"]]),
            depth=nodes["depth"],
            feature=nodes["feature"],
            threshold=below / 2 + above / 2,
            missing_left=nodes["missing_left"],
            shares=self._shares(nodes[nodes["left"] == 0], order, draws),
        )
        return tree, draws

    def _shares(self, leaves: NDArray[Any], order: NDArray[Any], draws: NDArray[Any]) -> Any:
        """(leaf, class)"""
        in_order = np.argsort(leaves["start"])
        leaf = np.repeat(in_order, (leaves["stop"] - leaves["start"])[in_order])
        cells = leaf * self.n_classes + self.classes[order]
        counts = np.bincount(cells, draws[order], len(leaves) * self.n_classes)
        counts = counts.reshape(len(leaves), self.n_classes)
        return counts / counts.sum(axis=1, keepdims=True)


def as_forest(
    n_features: int,
    *,
    children: NDArray[Any],
    depth: NDArray[Any],
    feature: NDArray[Any],
    threshold: NDArray[np.float64],
    missing_left: NDArray[np.bool_],
    shares: NDArray[np.float64],
) -> Forest:
    """A forest of one tree, with its splits in the order in which the kernel meets them.

    The arrays have a row for each node, the root first, but `shares` has one for each leaf.
    A leaf's children are 0 or less.
    """
    is_leaf, n_classes = children[:, 0] <= 0, shares.shape[1]
    by_depth = np.argsort(depth, kind="stable")
    splits = by_depth[~is_leaf[by_depth]]
    is_mixed = np.count_nonzero(shares, axis=1) > 1
    names = np.empty(len(children), np.int32)
    names[splits] = np.arange(len(splits))
    names[is_leaf] = ~np.where(is_mixed, n_classes + np.cumsum(is_mixed) - 1, shares.argmax(axis=1))
    if not len(splits):
        splits = by_depth  # A lone leaf becomes a split with that leaf on both sides.
    return Forest(
        n_features=n_features,
        starts=np.array([0, len(splits)], np.int32),
        feature=feature[splits].clip(0).astype(np.int32),
        threshold=_round_down(threshold[splits]),
        missing_left=missing_left[splits],
        children=names[children[splits]],
        mixed=shares[is_mixed],
    )


def _round_down(thresholds: NDArray[np.float64]) -> NDArray[Any]:
    """As float32, such that every float32 value stays on its side."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
