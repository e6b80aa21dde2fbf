"""A reference sample as its file gives it: units, their true classes, and their strata."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from cubemap.assessment.designs import StoredStrata
from cubemap.errors import CubemapError
from cubemap.inputs.classes import class_name, match_classes, sort_classes, unify_spellings
from cubemap.inputs.labelled import read_labelled
from cubemap.inputs.vectors import find_column, read_vector
from cubemap.job.assessment import Design, ReferenceFile

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

# A Shapefile cuts "stratum_pixels" to ten letters.
_PIXEL_COLUMNS = "stratum_pixels", "stratum_pi"


@dataclass(frozen=True, kw_only=True)
class Reference:
    """`units` has a `label` and a `geometry` for each unit, indexed by its row in the file.

    `stratum` names each unit's stratum if the file does; `strata` is set if it has their sizes.
    """

    path: str
    units: GeoDataFrame
    unlabelled: int
    design: Design | None
    stratum: NDArray[np.object_] | None
    strata: StoredStrata | None

    def relabelled(self, labels: list[str | None]) -> Self:
        """The same sample with other labels. Units whose label is None are left out."""
        keep = np.array([label is not None for label in labels])
        return replace(
            self,
            units=self.units.assign(label=labels)[keep],
            unlabelled=self.unlabelled + int((~keep).sum()),
            stratum=None if self.stratum is None else self.stratum[keep],
        )


def read_reference(file: ReferenceFile) -> Reference:
    labelled = read_labelled(file, file.column)
    units = _one_point_a_row(labelled.frame.set_axis(labelled.rows))
    column = find_column(list(units.columns), "stratum")
    # Rows that were left without a label still tell the size of their stratum.
    rows = read_vector(file, file.column) if column and labelled.empty else units
    return Reference(
        path=file.path,
        units=units,
        unlabelled=labelled.empty,
        design=file.design,
        stratum=np.array(unify_spellings(units[column]), object) if column else None,
        strata=_stored_strata(rows[rows.geometry.notna()], column, file.path) if column else None,
    )


def _one_point_a_row(frame: GeoDataFrame) -> GeoDataFrame:
    """A multipoint is a unit for each point; a multipolygon is one unit."""
    import pandas as pd

    several = frame.geom_type == "MultiPoint"
    return pd.concat([frame[~several], frame[several].explode()])


def _stored_strata(rows: GeoDataFrame, column: str, path: str) -> StoredStrata | None:
    hectares, weights = _numbers(rows, path, "stratum_ha"), _numbers(rows, path, "weight")
    pixels = _numbers(rows, path, *_PIXEL_COLUMNS)
    if hectares is None and pixels is None and weights is None:
        return None
    spelt = unify_spellings(rows[column])
    if None in spelt:
        raise CubemapError(
            f"{spelt.count(None)} rows of {path} have no stratum. Units that were added after "
            "the draw are no part of the sample: remove them."
        )
    names = sort_classes(filter(None, spelt))
    stratum = np.array(match_classes(spelt, names))

    def by_stratum(values: NDArray[np.float64]) -> NDArray[np.float64]:
        means = np.bincount(stratum, values) / np.bincount(stratum)
        for unit in np.flatnonzero(~np.isclose(values, means[stratum], rtol=1e-3)):
            raise CubemapError(
                f"Stratum '{spelt[unit]}' of {path} has several sizes or weights. If the file "
                "joins two samples, assess each alone."
            )
        return means

    counts = None if pixels is None else by_stratum(pixels)
    if hectares is not None:
        sizes = by_stratum(hectares)
        return StoredStrata(names=names, sizes=sizes, hectares=sizes.sum(), pixels=counts)
    if counts is not None:
        return StoredStrata(names=names, sizes=counts, pixels=counts)
    assert weights is not None
    return StoredStrata(names=names, sizes=by_stratum(weights) * np.bincount(stratum))


def _numbers(rows: GeoDataFrame, path: str, *names: str) -> NDArray[np.float64] | None:
    """The positive numbers in the first of these columns that there is."""
    from cubemap.inputs.tables import read_number

    for column in filter(None, (find_column(list(rows.columns), name) for name in names)):
        cells = [cell for cell in rows[column] if class_name(cell) is not None]
        numbers = np.array([read_number(cell, f"Column '{column}' of {path}") for cell in cells])
        if len(cells) < len(rows) or (numbers <= 0).any():
            raise CubemapError(
                f"Column '{column}' of {path} needs a positive number in every row. Restore "
                "the values of the draw, and remove units that were added after it."
            )
        return numbers
    return None
