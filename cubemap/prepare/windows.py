"""Which observations each target of a local fit sees."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Days = NDArray[np.float64]


class Windows(NamedTuple):
    """`rows` lists the observations in order of time, and `days` their days.

    A target's window is `rows[first:stop]`, and those before `split` are no later than it.
    """

    rows: NDArray[np.int64]
    days: Days
    targets: Days
    radius: float
    first: NDArray[np.int64]
    split: NDArray[np.int64]
    stop: NDArray[np.int64]


def days_since(origin: Any, times: Any) -> Days:
    """The days, with their fractions, from one date or time to many."""
    return (np.array(times, "datetime64[us]") - np.datetime64(origin, "us")) / np.timedelta64(
        1, "D"
    )


def find_windows(days: Days, targets: Days, radius: float) -> Windows:
    rows = np.argsort(days, kind="stable")
    ordered = days[rows]
    return Windows(
        rows,
        ordered,
        np.array(targets, np.float64),
        float(radius),
        np.searchsorted(ordered, targets - radius, "right"),
        np.searchsorted(ordered, targets, "right"),
        np.searchsorted(ordered, targets + radius, "left"),
    )


def complete_counts(timeline: Days, targets: Days, radius: float) -> NDArray[Any]:
    """The passes in each window, or infinity where they are one-sided or leave a hole."""
    if len(timeline) < 2:
        return np.full(len(targets), np.inf)
    windows = find_windows(timeline, targets, radius)
    spacings = np.diff(windows.days)
    holes = np.cumsum([0, *(spacings > max(radius / 2, 1.5 * float(np.median(spacings))))])
    no_hole = holes[np.maximum(windows.first - 1, 0)] == holes[windows.stop.clip(max=len(spacings))]
    # A target is a date's midnight, so a pass later on that date makes it no extrapolation.
    two_sided = (targets > windows.days[0] - 1) & (targets < windows.days[-1] + 1)
    return np.where(no_hole & two_sided, windows.stop - windows.first, np.inf)
