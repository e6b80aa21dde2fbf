"""LOESS and linear filling along time, for many pixels whose gaps differ.

The inner loops run across a block of pixels and only select, never branch, so that they compile
to vector instructions. Without fastmath, a pixel's result is the same in any lane of any block.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cubemap.prepare.windows import Days, Windows, complete_counts, find_windows
from cubemap.sensors import MISSING

MAX_LEVERAGE = 4
"""A window supports a fit if e0' (X'WX)^-1 e0, its variance in observations', is at most this."""

BLOCK = 256

# Where a block's sums start in one flat array, which lets the compiler see that they are apart.
# With weight w, offset x in radii and value y, they are the sums of w x^k and of w x^k y, then
# the number and the range of the window's observations.
W, WX, WX2, WX3, WX4, WY, WXY, WX2Y, COUNT, LOW, HIGH, END = range(0, 12 * BLOCK, BLOCK)

_kernel = njit(cache=True, nogil=True, error_model="numpy")

Array = NDArray[Any]


def loess(
    values: Array,
    days: Days,
    targets: Days,
    *,
    radius: float,
    degree: int,
    complete: Array | None = None,
) -> Array:
    """Local regression with tricube weights (Cleveland 1979) that is safe in gaps.

    Parameters
    ----------
    values : (time, n) array
        int16 with `MISSING`, or float32 or float64 with NaN.
    days, targets : arrays
        When the values were observed, in any order, and when they are wanted.
    degree : 0, 1 or 2
        The highest degree to fit.
    complete : (target,) array, optional
        With fewer observations than this, a window has a gap, and its fit is kept within the
        range of those that it has. By default, `complete_counts` of `days`.

    Returns
    -------
    (target, n) array of the values' type
        The fit of the highest degree that the window supports. Failing a line: the straight
        line across a gap of at most two radii, then the weighted mean, then the nearest
        observation within the radius, or else missing.
    """
    if complete is None:
        complete = complete_counts(days, targets, radius)
    return _run(values, find_windows(days, targets, radius), degree, complete)


def fill_linearly(values: Array, days: Days, targets: Days, *, radius: float) -> Array:
    """Straight lines across gaps of at most two radii, else the nearest value within one."""
    windows = find_windows(days, targets, radius)
    # A window that holds nothing supports no fit.
    return _run(values, windows._replace(stop=windows.first), 1, np.zeros(len(targets)))


def _run(values: Array, windows: Windows, degree: int, complete: Array) -> Array:
    whole = values.dtype == np.int16
    real = np.dtype(np.float32 if whole else values.dtype)
    fitted = np.empty((len(windows.targets), values.shape[1]), values.dtype)
    ceiling = real.type(-MISSING - 1 if whole else np.finfo(real).max)
    values = np.ascontiguousarray(values).view()
    values.flags.writeable = False  # Dask's blocks are, and one compiled form serves both.
    _smooth(values, windows, degree, complete.astype(real), whole, ceiling, fitted)
    return fitted


@_kernel
def _smooth(
    values: Array,
    windows: Windows,
    degree: int,
    complete: Array,
    whole: bool,
    ceiling: float,
    fitted: Array,
) -> None:
    real, n_rows = complete.dtype, len(windows.rows)
    block = np.full((n_rows + 1, BLOCK), np.nan, real)  # The last row stays missing.
    before = np.full((n_rows + 1, 2 * BLOCK), np.nan, real)
    after = np.full((n_rows + 1, 2 * BLOCK), np.nan, real)
    sums, line, result = np.empty(END, real), np.empty(2 * BLOCK, real), np.empty(BLOCK, real)
    for start in range(0, values.shape[1], BLOCK):
        pixels = slice(start, start + BLOCK)
        for row in range(n_rows):
            _load(values[windows.rows[row]][pixels], ceiling, block[row])
            _carry(block[row], windows.days[row], before[row], before[row + 1])
        for row in range(n_rows - 1, -1, -1):
            _carry(block[row], windows.days[row], after[row + 1], after[row])
        for k in range(len(windows.targets)):
            split = windows.split[k]
            _interpolate(before[split], after[split], windows.targets[k], windows.radius, line)
            _sum_window(block, windows, k, line, sums)
            _solve(sums, line, degree, complete[k], ceiling, result)
            _store(result, whole, fitted[k][pixels])


@_kernel
def _load(stored: Array, ceiling: float, row: Array) -> None:
    real = row.dtype.type
    for i in range(len(stored)):
        value = real(stored[i])
        row[i] = value if abs(value) <= ceiling else real(np.nan)


@_kernel
def _store(result: Array, whole: bool, stored: Array) -> None:
    real = result.dtype.type
    for i in range(len(stored)):
        rounded = real(MISSING) if np.isnan(result[i]) else np.rint(result[i])
        stored[i] = rounded if whole else result[i]


@_kernel
def _carry(row: Array, day: float, previous: Array, nearest: Array) -> None:
    """Each pixel's nearest observation so far: the values, followed by their days."""
    today = row.dtype.type(day)
    for i in range(BLOCK):
        value, old_value, old_day = row[i], previous[i], previous[BLOCK + i]
        nearest[i] = old_value if np.isnan(value) else value
        nearest[BLOCK + i] = old_day if np.isnan(value) else today


@_kernel
def _interpolate(before: Array, after: Array, target: float, radius: float, line: Array) -> None:
    """Linear filling at `target`: the values, followed by 1 where they bridge a gap."""
    real = line.dtype.type
    today, reach = real(target), real(radius)
    for i in range(BLOCK):
        early, late = before[i], after[i]
        since, until = today - before[BLOCK + i], after[BLOCK + i] - today
        bridged = (since + until <= reach + reach) | (since == real(0))
        held = early if since <= reach else (late if until <= reach else real(np.nan))
        across = early + (late - early) * (since / (since + until))
        line[i] = across if bridged & (since > real(0)) else held
        line[BLOCK + i] = real(1) if bridged else real(0)


@_kernel
def _sum_window(block: Array, windows: Windows, k: int, line: Array, sums: Array) -> None:
    real = sums.dtype.type
    for i in range(LOW):
        sums[i] = 0
    for i in range(BLOCK):
        sums[LOW + i], sums[HIGH + i] = np.inf, -np.inf
    for row in range(windows.first[k], windows.stop[k]):
        x = (windows.days[row] - windows.targets[k]) / windows.radius
        w = (1 - abs(x) ** 3) ** 3
        powers = real(w), real(w * x), real(w * x**2), real(w * x**3), real(w * x**4)
        _add(block[row], powers, line, sums)


@_kernel
def _add(row: Array, powers: Any, line: Array, sums: Array) -> None:
    """Values count from the line across the gap, which keeps float32's sums small and exact."""
    real = sums.dtype.type
    w, wx, wx2, wx3, wx4 = powers
    for i in range(BLOCK):
        value, origin, low, high = row[i], line[i], sums[LOW + i], sums[HIGH + i]
        seen = real(0) if np.isnan(value) else real(1)
        y = real(0) if np.isnan(value) else value - origin
        sums[W + i] += w * seen
        sums[WX + i] += wx * seen
        sums[WX2 + i] += wx2 * seen
        sums[WX3 + i] += wx3 * seen
        sums[WX4 + i] += wx4 * seen
        sums[WY + i] += w * y
        sums[WXY + i] += wx * y
        sums[WX2Y + i] += wx2 * y
        sums[COUNT + i] += seen
        sums[LOW + i] = value if value < low else low
        sums[HIGH + i] = value if value > high else high


@_kernel
def _solve(
    sums: Array, line: Array, degree: int, complete: float, ceiling: float, result: Array
) -> None:
    """Eliminate x, then x squared. Each step leaves `moment / weight`, of leverage 1 / weight."""
    real = sums.dtype.type
    least, pivot = real(1 / MAX_LEVERAGE), real(1000 * np.finfo(real).eps)
    for i in range(BLOCK):
        w0, m0, wx, wx2, wx3 = sums[W + i], sums[WY + i], sums[WX + i], sums[WX2 + i], sums[WX3 + i]
        a, b = wx / wx2, wx3 / wx2
        w1, m1 = w0 - a * wx, m0 - a * sums[WXY + i]
        cross, bend = wx2 - b * wx, sums[WX4 + i] - b * wx3
        c = cross / bend
        w2, m2 = w1 - c * cross, m1 - c * (sums[WX2Y + i] - b * sums[WXY + i])
        quadratic = (degree > 1) & (w2 >= least) & (bend > pivot * sums[WX4 + i])
        linear = (degree > 0) & (w1 >= least)
        constant = (w0 >= least) & ((degree == 0) | (line[BLOCK + i] == real(0)))
        weight = w2 if quadratic else (w1 if linear else w0)
        moment = m2 if quadratic else (m1 if linear else m0)
        origin, low, high = line[i], sums[LOW + i], sums[HIGH + i]
        fit = origin + moment / weight
        bounded = low if fit < low else (high if fit > high else fit)
        free = (sums[COUNT + i] >= complete) & (abs(fit) <= ceiling)
        result[i] = (fit if free else bounded) if quadratic | linear | constant else origin
