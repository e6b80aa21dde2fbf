"""A real S3 server, and a small job that lives on it."""

import json

import geopandas
import numpy as np
import rasterio
import shapely

from cubemap.runtime.storage import Folder
from tests.scenes import CRS, north_up, two_crop_job, write_labels
from tests.servers import Server

BUCKET = "s3://maps"
SIZE, TILES = 32, 4


class S3Server(Server):
    """A request is written as in "PUT /maps/a/map.tif", and `match` is a regular expression."""

    module = "tests.cluster.s3_server"

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def hold(self, match):
        """Keep matching requests waiting. They are never carried out."""
        self._control(fault={"match": match, "status": None, "seconds": 0})

    def refuse(self, match, status, seconds=0):
        """Refuse matching requests or, with `seconds`, all requests from the first match on."""
        self._control(fault={"match": match, "status": status, "seconds": seconds})

    def mend(self):
        self._control(fault={})

    def stopped(self):
        """The requests that were held or refused."""
        return self._control()["held"]


def write_job(folder, year=2021):
    """A job with every stage, whose files all lie in `folder`."""

    def boxes(name, *corners):
        shapes = [shapely.box(*(north_up() @ a), *(north_up() @ b)) for a, b in corners]
        names = [f"{name} {number}" for number in range(len(shapes))]
        geopandas.GeoDataFrame({"name": names}, geometry=shapes, crs=CRS).to_file(folder / name)
        return name

    job = two_crop_job(folder, year, size=SIZE)
    labels = geopandas.read_file(folder / "labels.gpkg")
    labels[labels.geometry.y > (north_up() @ (0, 30))[1]].to_file(folder / "labels.gpkg")
    write_labels(folder / "check.geojson", [2, 4, 20, 30], [31] * 4, ["maize"] * 2 + ["rice"] * 2)
    job["sources"]["s1"]["catalog"] = "items.json"
    job |= {
        "region": boxes("region.shp", ((0, 0), (SIZE, SIZE))),
        "grid": {"tile": 16},
        "labels": {"path": "labels.gpkg", "column": "crop"},
        "parcels": {"path": boxes("fields.gpkg", ((10, 4), (20, 24))), "rule": "vote"},
        "reference": {"path": "check.geojson", "column": "crop"},
        "zones": {
            "path": boxes("zones.gpkg", ((0, 0), (32, 8)), ((0, 8), (32, 32))),
            "column": "name",
        },
        "output": "out",
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return job


def upload(folder, url):
    for path in folder.iterdir():
        if path.is_file():
            Folder.at(url).write(path.name, path)


def results(output):
    """What a user takes from a finished job, wherever it is stored."""
    folder, found = Folder.at(output), {}
    for name in ("map.tif", "pixel_map.tif", "confidence.tif"):
        with rasterio.MemoryFile(folder.read(name)) as file, file.open() as raster:
            found[name] = np.asarray(raster.read(1)).tolist()
    summary = folder.read_json("summary.json")
    return found | {key: summary[key] for key in ("area_ha", "accuracy", "zones", "validation")}
