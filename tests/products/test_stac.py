import json
import re

import numpy as np
import pystac
import pytest
import rasterio
from affine import Affine
from odc.geo.geobox import GeoBox
from rasterio.warp import transform_bounds

from tests.products import made
from tests.products.schemas import check_core_schema


def test_the_item_is_valid_and_describes_the_files(published):
    check_core_schema(json.loads((published / "item.json").read_bytes()))
    item = pystac.Item.from_file(published / "item.json")
    assert {"map", "confidence", "parcels", "areas", "report", "thumbnail"} < item.assets.keys()
    assert all((published / asset.href).is_file() for asset in item.assets.values())
    assert item.common_metadata.end_datetime.isoformat() == "2023-06-30T23:59:59+00:00"
    with rasterio.open(item.assets["map"].get_absolute_href()) as raster:
        assert item.bbox == pytest.approx(transform_bounds(raster.crs, 4326, *raster.bounds))
        assert (item.ext.proj.epsg, item.ext.proj.shape) == (32649, list(raster.shape))
        assert Affine(*item.ext.proj.transform) == raster.transform
        classes = item.assets["map"].ext.classification.classes
        assert [each.properties["title"] for each in classes] == list(made.NAMES)
        for each in classes:
            assert re.fullmatch(r"[0-9A-Za-z_-]+", each.name)
            assert tuple(bytes.fromhex(each.color_hint)) == raster.colormap(1)[each.value][:3]


def test_an_undated_map_across_the_date_line_in_a_crs_of_its_own(tmp_path):
    crs = "+proj=laea +lon_0=180 +lat_0=-17 +ellps=WGS84"
    geobox = GeoBox((40, 40), Affine(1000, 0, -20_000, 0, -1000, 20_000), crs)
    made.Run(tmp_path, np.zeros((40, 40), np.uint8), geobox).publish()
    item = json.loads((tmp_path / "item.json").read_bytes())
    check_core_schema(item)
    assert item["bbox"] == pytest.approx([179.812, -17.181, -179.812, -16.819], abs=1e-3)
    assert item["geometry"]["type"] == "MultiPolygon"
    assert rasterio.CRS.from_wkt(item["properties"]["proj:wkt2"]) == rasterio.CRS.from_string(crs)
