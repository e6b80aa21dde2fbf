"""Means and medians of the passes in each step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel
from cubemap.cube.encoding import as_float
from cubemap.prepare.windows import Days
from cubemap.sensors import MISSING


def composite(
    values: NDArray[Any], days: Days, starts: Days, stops: Days, *, median: bool
) -> NDArray[Any]:
    """The mean or median of each pixel's observations with `start <= day < stop`.

    `values` is (time, n), int16 with `MISSING` or float32 with NaN, and the result is (step, n)
    of the same type. A step with no observation is missing: nothing is borrowed from another.
    """
    order = np.argsort(days, kind="stable")
    combined = np.empty((len(starts), values.shape[1]), values.dtype)
    for step, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        passes = as_float(values[order[(days[order] >= start) & (days[order] < stop)]])
        result = _median(passes) if median else _mean(passes)
        whole = values.dtype == np.int16
        combined[step] = np.where(np.isnan(result), MISSING, np.rint(result)) if whole else result
    return combined


@kernel(error_model="numpy")
def _mean(passes: NDArray[np.float32]) -> NDArray[np.float64]:
    total, count = np.zeros(passes.shape[1]), np.zeros(passes.shape[1])
    for row in range(len(passes)):
        for i in range(passes.shape[1]):
            value = passes[row, i]
            total[i] += 0 if np.isnan(value) else value
            count[i] += 0 if np.isnan(value) else 1
    return total / count


@kernel
def _median(passes: NDArray[np.float32]) -> NDArray[np.float64]:
    """Sorts `passes` in place by exchanges between whole rows, with missing values last."""
    n_rows, n_pixels = passes.shape
    for unsorted in range(n_rows, 1, -1):
        for row in range(1, unsorted):
            lower, upper = passes[row - 1], passes[row]
            for i in range(n_pixels):
                low, high = lower[i], upper[i]
                swap = (high < low) | np.isnan(low)
                lower[i], upper[i] = (high if swap else low), (low if swap else high)
    medians = np.full(n_pixels, np.nan)
    for i in range(n_pixels):
        count = n_rows
        while count and np.isnan(passes[count - 1, i]):
            count -= 1
        if count:
            medians[i] = (np.float64(passes[(count - 1) // 2, i]) + passes[count // 2, i]) / 2
    return medians
