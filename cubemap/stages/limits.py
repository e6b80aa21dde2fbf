"""Refuse at once a job that could never finish."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cubemap.cube.planning import SourcePlan
from cubemap.cube.series import find_series
from cubemap.errors import CubemapError
from cubemap.job.fields import is_url
from cubemap.job.period import Period
from cubemap.prepare.timeline import steps_of
from cubemap.runtime.storage import Folder

MOST_BANDS = 256
MOST_PASSES = 20_000
MOST_FEATURES = 20_000
BEST_COMPRESSION = 0.4
"""The share of its size that a cloudy cube keeps at least. Radar keeps about 0.75."""


def check_limits(plans: Iterable[SourcePlan], period: Period | None, output: Folder) -> None:
    features = needed = 0.0
    for plan in plans:
        series, bands = plan.series, len(plan.inventory.bands)
        _at_most(MOST_BANDS, bands, f"bands in '{series.source}'", "List fewer under bands.")
        _at_most(
            MOST_PASSES, len(plan.passes), f"passes in '{series.source}'", "Shorten the period."
        )
        steps = len(steps_of(plan.source.smooth, period)) if period and series.is_dated else 1
        features += bands * steps
        stored = find_series(output, "prepared", series.source)
        if stored is None or stored.grid.geobox != series.grid.geobox:
            pixels = series.grid.region.area / series.grid.resolution**2
            needed += pixels * bands * steps * np.dtype(series.bands[0].dtype).itemsize
    fix = "Use fewer bands, a shorter period or a larger period.step_days."
    _at_most(MOST_FEATURES, math.ceil(features), "features (bands times steps)", fix)
    if not is_url(str(output)):
        _check_disk(Path(str(output)), needed * BEST_COMPRESSION)


def _at_most(limit: int, count: int, what: str, fix: str) -> None:
    if count > limit:
        raise CubemapError(f"The job has {count:,} {what}, and the limit is {limit:,}. {fix}")


def _check_disk(output: Path, needed: float) -> None:
    free = shutil.disk_usage(next(each for each in (output, *output.parents) if each.exists())).free
    if needed > free:
        raise CubemapError(
            f"The cube needs over {needed / 1e9:,.1f} GB, and the disk of {output} has "
            f"{free / 1e9:,.1f} GB free. Choose another output, or a smaller region, a coarser "
            "grid.resolution or fewer bands. `cubemap plan` shows the sizes."
        )
