"""The simulated inputs, which are written once and kept under out/benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio

from cubemap.demo.county import write_county
from cubemap.inputs.class_rasters import read_class_names

FOLDER = Path("out/benchmarks").absolute()


@dataclass(frozen=True)
class County:
    job: Path

    @classmethod
    def simulate(cls, size: int, seed: int = 11, optical: bool = False, **settings) -> "County":
        name = "-".join(map(str, [size, seed, "both" if optical else "radar", *settings.values()]))
        return cls(write_county(FOLDER / name, size=size, seed=seed, optical=optical, **settings))

    @property
    def inputs(self) -> Path:
        return self.job.parent / "simulated"

    @property
    def catalog(self) -> Path:
        return self.inputs / "catalog" / "catalog.json"

    def accuracy(self, map_path: Path) -> float:
        """The share of pixels that are right. Every map here sorts the same class names."""
        with rasterio.open(self.inputs / "truth.tif") as truth, rasterio.open(map_path) as mapped:
            assert mapped.bounds == truth.bounds
            assert read_class_names(mapped) in ({}, read_class_names(truth))
            expected = truth.read(1, masked=True)
            return float(np.mean(mapped.read(1) == expected))
