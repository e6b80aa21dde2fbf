"""Write one COG to DISK with less and less room, and print how each try ended."""

import shutil
import sys
from pathlib import Path

import numpy as np
from odc.geo.geobox import GeoBox

from cubemap import CubemapError
from cubemap.products.cog import writing_cog
from cubemap.runtime.fingerprints import fingerprint
from tests.scenes import CRS, north_up

if __name__ == "__main__":
    disk, noise = Path(sys.argv[1]), np.random.default_rng(0).integers(100, size=(1024, 1024))
    path, geobox = disk / "map.tif", GeoBox(noise.shape, north_up(), CRS)
    for size in range(0, shutil.disk_usage(disk).free, 100_000):
        (disk / "ballast").write_bytes(bytes(size))
        try:
            with writing_cog(path, geobox, "uint8", 255, overviews="average") as raster:
                raster.write(noise.astype("uint8"), 1)
        except CubemapError:
            print("left behind" if path.exists() else "refused")
        else:
            print(fingerprint(path.read_bytes()))
            path.unlink()
