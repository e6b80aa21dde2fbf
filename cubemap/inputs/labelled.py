"""Features with a name each: labels, reference units and zones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cubemap.errors import CubemapError
from cubemap.inputs.classes import sort_classes, unify_spellings
from cubemap.inputs.vectors import read_vector
from cubemap.job.fields import VectorFile

if TYPE_CHECKING:
    from geopandas import GeoDataFrame


@dataclass(frozen=True)
class Labelled:
    """`frame` has the file's columns, `geometry` and `label`, in one spelling a class.

    `empty` counts the rows that were left out for want of a label or a geometry, and `rows`
    gives the others' positions in the file.
    """

    frame: GeoDataFrame
    empty: int
    rows: NDArray[np.int64]

    @property
    def classes(self) -> list[str]:
        return sort_classes(self.frame["label"])


def read_labelled(file: VectorFile, column: str) -> Labelled:
    frame = read_vector(file, column)
    frame["label"] = unify_spellings(frame[column])
    usable = frame["label"].notna() & ~(frame.geometry.isna() | frame.geometry.is_empty)
    if not usable.any():
        raise CubemapError(
            f"None of the {len(frame)} rows of {file.path} has both a location and a value in "
            f"'{column}'. Fill that column in, or name another."
        )
    return Labelled(
        frame[usable].reset_index(drop=True), int((~usable).sum()), np.flatnonzero(usable)
    )
