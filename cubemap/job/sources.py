"""Where imagery comes from."""

from typing import Literal

from pydantic import NonNegativeFloat

from cubemap.job.fields import Location, Section
from cubemap.job.smoothing import Smooth
from cubemap.sensors import Sensor


class Source(Section):
    catalog: str | None = None
    collection: str | None = None
    files: tuple[Location, ...] | None = None
    sensor: Sensor | None = None
    bands: tuple[str, ...] | None = None
    smooth: Smooth = Smooth()
    speckle: Literal["refined-lee"] | None = None
    cloud_margin_m: NonNegativeFloat = 0
    skip_bad_scenes: bool = False
