"""A forest as plain arrays, which are stored without pickle."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.errors import CubemapError
from cubemap.models.forest.kernel import Kernel
from cubemap.models.forest.ranks import Comparisons

_MOST_CLASSES = 255
_DTYPES = {
    "starts": np.int32,
    "feature": np.int32,
    "threshold": np.float32,
    "missing_left": np.bool_,
    "children": np.int32,
    "mixed": np.float64,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Forest:
    """The splits of all trees in a row. Tree `t` has those from `starts[t]`, its root, on.

    A value goes left if it is at most `threshold`, and a missing one if `missing_left`.
    `children` is (split, 2). A child is a later split of its tree, or `~leaf`. A leaf below
    `n_classes` holds that class alone; any other has the shares `mixed[leaf - n_classes]`.
    """

    n_features: int
    starts: NDArray[np.int32]
    feature: NDArray[np.int32]
    threshold: NDArray[np.float32]
    missing_left: NDArray[np.bool_]
    children: NDArray[np.int32]
    mixed: NDArray[np.float64]

    @property
    def n_classes(self) -> int:
        return self.mixed.shape[1]

    @property
    def n_trees(self) -> int:
        return len(self.starts) - 1

    def probabilities(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """The mean vote of the trees as (class, n), as scikit-learn's `predict_proba` gives it.

        `values` is (feature, n), in the units of training: int16 with `MISSING`, or float32
        with NaN. A pixel's result does not depend on the others.
        """
        if values.ndim != 2 or len(values) != self.n_features:
            raise CubemapError(
                f"The forest was trained on {self.n_features} features, but the values have the "
                f"shape {values.shape}. Give them as (feature, pixel)."
            )
        if values.dtype != np.int16:
            values = values.astype(np.float32, copy=False)
        return self._kernel.mean_votes(values)

    @cached_property
    def _kernel(self) -> Kernel:
        table = Comparisons.of(self.feature, self.threshold, self.missing_left, self.n_features)
        return Kernel(table, self.starts, self.children, self.mixed)

    @classmethod
    def join(cls, forests: Sequence[Forest]) -> Forest:
        """One forest of all their trees."""
        starts, children, n_splits, n_mixed = [np.zeros(1, np.int32)], [], 0, 0
        for forest in forests:
            is_split, is_mixed = forest.children >= 0, ~forest.children >= forest.n_classes
            children.append(forest.children + is_split * n_splits - is_mixed * n_mixed)
            starts.append(forest.starts[1:] + n_splits)
            n_splits, n_mixed = n_splits + len(forest.feature), n_mixed + len(forest.mixed)
        return cls(
            n_features=forests[0].n_features,
            starts=np.concatenate(starts),
            children=np.concatenate(children, dtype=np.int32),
            **{
                name: np.concatenate([getattr(forest, name) for forest in forests])
                for name in ("feature", "threshold", "missing_left", "mixed")
            },
        )

    def to_bytes(self) -> bytes:
        """An .npz file."""
        content = io.BytesIO()
        arrays = {name: getattr(self, name) for name in _DTYPES}
        np.savez(content, n_features=self.n_features, **arrays)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Forest:
        """Read what `to_bytes` gave. The kernel trusts its indices, so all are checked here."""
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as stored:
                arrays: dict[str, Any] = {
                    name: np.asarray(stored[name]).astype(dtype, order="C", casting="equiv")
                    for name, dtype in _DTYPES.items()
                }
                forest = cls(n_features=int(stored["n_features"]), **arrays)
            _check(forest)
        except Exception as error:  # zipfile and numpy raise a dozen kinds on damaged input.
            raise CubemapError(
                f"The forest's file is damaged ({error}). Copy the model again, or retrain it."
            ) from None
        return forest


def _check(forest: Forest) -> None:
    n_splits, children = len(forest.feature), forest.children
    columns = (forest.feature, forest.threshold, forest.missing_left)
    _require(
        all(column.shape == (n_splits,) for column in columns)
        and children.shape == (n_splits, 2)
        and (forest.starts.ndim, forest.mixed.ndim) == (1, 2)
        and 0 < forest.n_classes <= _MOST_CLASSES,
        "its arrays do not fit together",
    )
    sizes: NDArray[Any] = np.diff(forest.starts.astype(np.int64))
    _require(
        len(sizes) and forest.starts[0] == 0 and sizes.sum() == n_splits and sizes.min() > 0,
        "its trees do not cover its splits",
    )
    _require(
        0 <= forest.feature.min() <= forest.feature.max() < forest.n_features,
        "a split has an unknown feature",
    )
    _require(not np.isnan(forest.threshold).any(), "a threshold is not a number")
    _require(~children.min() < forest.n_classes + len(forest.mixed), "a leaf is unknown")
    _require(
        (forest.mixed >= 0).all() and np.allclose(forest.mixed.sum(axis=1), 1),
        "a leaf's shares do not add up to one",
    )
    parent, child = np.nonzero(children >= 0)[0], children[children >= 0]
    end = np.repeat(forest.starts[1:], sizes)[parent]
    _require(
        ((parent < child) & (child < end)).all()
        and (np.bincount(np.append(child, forest.starts[:-1]), minlength=n_splits) == 1).all(),
        "its splits do not form trees",
    )


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
