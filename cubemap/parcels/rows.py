"""The rows of the table of parcels, put together a piece at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cubemap.parcels.decide import VERDICT, read_verdicts
from cubemap.runtime.storage import Folder
from cubemap.segment.outlines import Outlines
from cubemap.segment.spill import spilling
from cubemap.segment.supplied import Placed
from cubemap.segment.tables import geometry_table, read_table
from cubemap.sensors import NO_CLASS

FIXED_NAMES = ("class", "area_ha", "confidence", "bbox", "geometry")


def segment_rows(
    outlines: Outlines, geometry: Folder, verdicts: Folder, names: Sequence[str]
) -> Iterator[pa.Table]:
    if not outlines.groups:
        yield _rows(np.empty(0, VERDICT), geometry_table(np.empty(0, object), np.empty(0)), names)
    for group in outlines.groups:
        yield _rows(read_verdicts(verdicts, group), read_table(geometry, group.name), names)


def supplied_rows(placed: Placed, verdicts: Folder, names: Sequence[str]) -> Iterator[pa.Table]:
    """Every row of the user's file, in its order. The verdicts are stored by place."""
    with spilling(VERDICT) as spill:
        for group in placed.outlines.groups:
            found = read_verdicts(verdicts, group)
            spill.add(found, np.searchsorted(placed.firsts, found["id"], side="right") - 1)
        for batch, first in enumerate(placed.firsts):
            own, found = read_table(placed.own, str(batch)), spill.read(batch)
            in_order = np.zeros(len(own), VERDICT)
            in_order["id"], in_order["class"] = own.column(0), NO_CLASS
            in_order[found["id"] - first] = found
            rows = _rows(in_order, read_table(placed.geometry, str(batch)), names)
            yield _joined(rows, own.remove_column(0))


def _rows(verdicts: NDArray[Any], geometry: pa.Table, names: Sequence[str]) -> pa.Table:
    undecided = verdicts["class"] == NO_CLASS

    def where_decided(column: str) -> pa.Array:
        return pa.array(verdicts[column].copy(), mask=undecided)

    return pa.table(
        {
            "parcel_id": verdicts["id"].copy(),
            "class": pa.array(names, pa.string()).take(where_decided("class")),
            "area_ha": geometry["area_ha"],
            "confidence": where_decided("confidence"),
            "agreement": where_decided("agreement"),
            "pixels": verdicts["pixels"].copy(),
            "bbox": geometry["bbox"],
            "geometry": geometry["geometry"],
        }
    )


def _joined(rows: pa.Table, own: pa.Table) -> pa.Table:
    """Both sets of columns. The user's names stay, unless readers of the product count on them."""
    taken = {*FIXED_NAMES, *(name.casefold() for name in own.column_names)}

    def free(name: str, prefix: str) -> str:
        while name.casefold() in taken:
            name = prefix + name
        taken.add(name.casefold())
        return name

    theirs = [
        free(name, "supplied_") if name.casefold() in FIXED_NAMES else name
        for name in own.column_names
    ]
    ours = [name if name in FIXED_NAMES else free(name, "cubemap_") for name in rows.column_names]
    return pa.table([*rows.columns, *own.columns], names=[*ours, *theirs])
