"""How much brighter one radar orbit is than another, over the same pixels at the same time."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from cubemap.prepare.windows import Days

LONGEST_SPAN_DAYS = 50
NEAREST_DAYS = 1

Difference = tuple[str, str, float, int]
"""Two orbits in sorted order, the first minus the second in dB, and the pixels compared."""


def orbit_differences(
    decibels: NDArray[np.float32], days: Days, orbits: Sequence[str]
) -> list[Difference]:
    """Compare each pass of (time, n) values with each other orbit, interpolated to its time.

    Land cover and the season are the same on both sides of each difference, so they cancel.
    """
    passes: dict[str, list[int]] = {}
    for step in np.argsort(days):
        if not np.isnan(decibels[step]).all():
            passes.setdefault(orbits[step], []).append(step)
    found = []
    for orbit, other in permutations(sorted(passes), 2):
        others, other_days = decibels[passes[other]], days[passes[other]]
        for step in passes[orbit]:
            gaps = decibels[step] - _at(days[step], others, other_days)
            if count := int(np.isfinite(gaps).sum()):
                gap = float(np.nanmean(gaps, dtype=np.float64))
                found.append(
                    (orbit, other, gap, count) if orbit < other else (other, orbit, -gap, count)
                )
    return found


def _at(day: float, values: NDArray[np.float32], days: Days) -> NDArray[np.floating] | float:
    """Between the passes on either side of `day`, else from a near one, else NaN."""
    after = int(np.searchsorted(days, day))
    if 0 < after < len(days) and (span := days[after] - days[after - 1]) <= LONGEST_SPAN_DAYS:
        return values[after] + (values[after - 1] - values[after]) * (days[after] - day) / span
    nearest = np.abs(days - day).argmin()
    return values[nearest] if abs(days[nearest] - day) <= NEAREST_DAYS else np.nan
