"""What each sensor's bands are called, and how their values are stored."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Sensor = Literal["sentinel-1-rtc", "sentinel-2-l2a", "image"]
RADAR: Sensor = "sentinel-1-rtc"
OPTICAL: Sensor = "sentinel-2-l2a"
IMAGE: Sensor = "image"

MISSING = -32768
"""A missing value in int16. In float32 it is NaN."""

NO_CLASS = 255
"""A pixel without a class or a label."""

POLARISATIONS = ("vv", "vh", "hh", "hv")
REFLECTANCES = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B11", "B12")
SCENE_CLASSES = "SCL"
RADAR_MASK = "mask"

INDEX_INPUTS = {
    "NDVI": ("B08", "B04"),
    "EVI": ("B08", "B04", "B02"),
    "NDWI": ("B03", "B08"),
    "NDMI": ("B08", "B11"),
    "VH_VV": ("vh", "vv"),
    "RVI": ("vh", "vv"),
}
BAND_NAMES: dict[Sensor, tuple[str, ...]] = {
    RADAR: (*POLARISATIONS, "VH_VV", "RVI"),
    OPTICAL: (*REFLECTANCES, "NDVI", "EVI", "NDWI", "NDMI"),
}


@dataclass(frozen=True, slots=True)
class Band:
    """A stored band: its value in `units` is the stored number times `scale`."""

    name: str
    dtype: Literal["int16", "float32"] = "int16"
    scale: float = 1.0
    units: str = "1"

    @property
    def missing(self) -> float:
        return MISSING if self.dtype == "int16" else float("nan")


def sentinel_band(name: str) -> Band:
    if name in POLARISATIONS or name == "VH_VV":
        return Band(name, scale=0.01, units="dB")
    return Band(name, scale=0.0002 if name == "RVI" else 0.0001)


def measured_bands(sensor: Sensor, names: Iterable[str]) -> tuple[str, ...]:
    """The bands that must be read to make `names`: an index stands for its inputs."""
    if sensor == IMAGE:
        return tuple(names)
    return tuple(dict.fromkeys(band for name in names for band in INDEX_INPUTS.get(name, (name,))))
