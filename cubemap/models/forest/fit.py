"""Grow a random forest with scikit-learn.

The trees are those of `RandomForestClassifier`, grown one by one by scikit-learn's builder. Its
estimators check their input anew for each tree, under the GIL, for as long as a small tree takes.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.tree._criterion import Gini
from sklearn.tree._splitter import BestSplitter
from sklearn.tree._tree import DepthFirstTreeBuilder, Tree

from cubemap.models.forest.trees import Forest

T = TypeVar("T")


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
    seeds = np.random.RandomState(seed).randint(np.iinfo(np.int32).max, size=trees).tolist()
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
        self._columns = np.asfortranarray(self.values)  # A split sorts one feature at a time.
        self._targets = self.classes.astype(np.float64).reshape(-1, 1)
        gaps = np.isnan(self.values).any(axis=0)
        self._gaps = gaps if gaps.any() else None

    def grow(self, seed: int) -> tuple[Forest, NDArray[np.int64]]:
        """One tree, and the number of times that it drew each sample."""
        (n, n_features), classes = self.values.shape, np.array([self.n_classes], np.intp)
        random = np.random.RandomState(seed)
        draws = np.bincount(random.choice(n, n, p=self.chances), minlength=n)
        random.seed(seed)
        leaves = {"min_samples_leaf": 1, "min_weight_leaf": 0}
        splitter = BestSplitter(
            Gini(1, classes),
            max_features=math.isqrt(n_features),
            random_state=random,
            monotonic_cst=None,
            **leaves,
        )
        builder = DepthFirstTreeBuilder(
            splitter, min_samples_split=2, max_depth=n, min_impurity_decrease=0, **leaves
        )
        tree = Tree(n_features, classes, 1)
        builder.build(tree, self._columns, self._targets, draws.astype(np.float64), self._gaps)
        return from_scikit_learn(tree), draws


def from_scikit_learn(tree: Tree) -> Forest:
    """A forest of one tree, with its splits in the order in which the kernel meets them."""
    is_leaf = tree.children_left < 0
    by_depth = np.argsort(tree.compute_node_depths(), kind="stable")
    splits = by_depth[~is_leaf[by_depth]]
    shares, n_classes = tree.value[is_leaf, 0], tree.max_n_classes
    is_mixed = np.count_nonzero(shares, axis=1) > 1
    names = np.empty(tree.node_count, np.int32)
    names[splits] = np.arange(len(splits))
    names[is_leaf] = ~np.where(is_mixed, n_classes + np.cumsum(is_mixed) - 1, shares.argmax(axis=1))
    if not len(splits):
        splits = by_depth  # A lone leaf becomes a split with that leaf on both sides.
    return Forest(
        n_features=tree.n_features,
        starts=np.array([0, len(splits)], np.int32),
        feature=tree.feature[splits].clip(0).astype(np.int32),
        threshold=_round_down(tree.threshold[splits]),
        missing_left=tree.missing_go_to_left[splits] == 1,
        children=names[np.column_stack([tree.children_left[splits], tree.children_right[splits]])],
        mixed=shares[is_mixed],
    )


def _round_down(thresholds: NDArray[np.float64]) -> NDArray[Any]:
    """As float32, such that every float32 value stays on its side."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
