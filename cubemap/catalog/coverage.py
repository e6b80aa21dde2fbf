"""Where and when a source's passes leave a region unseen."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import pairwise

import shapely
from shapely.geometry.base import BaseGeometry

from cubemap.catalog.listings import Notes
from cubemap.catalog.scenes import Pass
from cubemap.errors import some
from cubemap.job.period import Period

# Footprints are drawn roughly, and swath edges move a little from pass to pass.
WHOLE_PASS = 0.9
WHOLE_REGION = 0.99


def pass_cover(one: Pass, region: BaseGeometry | None) -> BaseGeometry:
    cover = shapely.union_all([scene.footprint for scene in one.scenes])
    return cover if region is None else cover & region


def outline(region: BaseGeometry) -> BaseGeometry:
    """`region` with few enough corners to be cut by hundreds of passes."""
    return shapely.make_valid(region.simplify(region.area**0.5 / 2000))


def report_gaps(passes: Sequence[Pass], region: BaseGeometry | None, notes: Notes) -> None:
    """Warn of land that no scene covers, and of passes that lack a part of their track."""
    if region is None and len(passes) == 1:
        return
    region = outline(region) if region is not None and region.area else None
    covers = [pass_cover(one, region) for one in passes]
    by_orbit = defaultdict(list)
    for one, cover in zip(passes, covers, strict=True):
        by_orbit[one.orbit].append(cover)
    tracks = {orbit: shapely.union_all(parts) for orbit, parts in by_orbit.items()}
    if region is not None:
        share = shapely.union_all(list(tracks.values())).area / region.area
        if share < WHOLE_REGION:
            notes.warn(
                f"there is a gap in coverage: no scene covers {1 - share:.0%} of the region."
            )
    partial = [
        f"{one.time:%Y-%m-%d} ({cover.area / tracks[one.orbit].area:.0%})"
        for one, cover in zip(passes, covers, strict=True)
        if cover.area < WHOLE_PASS * tracks[one.orbit].area
    ]
    if partial:
        notes.warn(
            f"there are gaps in coverage: {len(partial)} of {len(passes)} passes cover only part "
            f"of what their orbit covers on other dates: {some(sorted(partial))}."
        )


def gaps_in_time(
    passes: Sequence[Pass], period: Period | None, longer_than_days: float
) -> list[tuple[date, date]]:
    """The first and last day of each long stretch without a pass."""
    day = timedelta(days=1)
    days = [one.time.date() for one in passes if one.time]
    if days and period:
        days = [period.start - day, *days, period.end + day]
    return [(a + day, b - day) for a, b in pairwise(days) if (b - a).days - 1 > longer_than_days]
