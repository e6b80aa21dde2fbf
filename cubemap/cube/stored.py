"""A series as one stage hands it to the next."""

from dataclasses import dataclass

from cubemap.cube.layers import Versions
from cubemap.cube.series import Series


@dataclass(frozen=True)
class Stored:
    """A finished series. `versions` covers its values, times and coordinates, tile by tile."""

    series: Series
    versions: Versions
