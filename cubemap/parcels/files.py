"""The table of parcels as GeoParquet and as a GeoPackage, streamed."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyproj import CRS

from cubemap.segment.tables import BBOX


def write_geoparquet(path: Path, pieces: Iterator[pa.Table], crs: str) -> Path:
    """One row group a piece. There must be at least one piece."""
    geometry = {
        "encoding": "WKB",
        "geometry_types": [],
        "crs": CRS(crs).to_json_dict(),
        "covering": {"bbox": {side: ["bbox", side] for side in BBOX}},
    }
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": geometry}}
    first = next(pieces)
    schema = first.schema.with_metadata({"geo": json.dumps(geo)})
    with pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name != "geometry"],
        write_statistics=[f"bbox.{side}" for side in BBOX],
    ) as writer:
        for piece in chain([first], pieces):
            writer.write_table(piece)
    return path


def write_geopackage(path: Path, pieces: Iterator[pa.Table], crs: str) -> Path:
    import pyogrio

    plain = (piece.drop_columns("bbox") for piece in pieces)
    first = next(plain)
    batches = (batch for piece in chain([first], plain) for batch in piece.to_batches())
    pyogrio.write_arrow(
        pa.RecordBatchReader.from_batches(first.schema, batches),
        path,
        layer="parcels",
        geometry_name="geometry",
        geometry_type="Unknown",
        crs=crs,
        # The usual name, fid, may be a user's column, whose values need not be unique.
        layer_options={"FID": "cubemap_fid", "GEOMETRY_NAME": "geometry"},
    )
    return path
