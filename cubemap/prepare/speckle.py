"""The 7 x 7 Refined Lee filter (Lee 1981), with the speckle's variance estimated locally."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel

MARGIN = 3

# A step across each kind of edge, as (row, column): vertical, horizontal and the two diagonals.
_ACROSS = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])
_QUIETEST = 5

_kernel = kernel(error_model="numpy")

Array = NDArray[Any]


def refined_lee(power: NDArray[np.float32]) -> NDArray[np.float32]:
    """Filter a (y, x) image of linear power, and return it less `MARGIN` pixels on each side.

    Each pixel moves towards the mean of the half of its window that lies on its side of the
    strongest edge, by as much as speckle explains that half's variance. A pixel that is NaN
    stays so, and takes no part in its neighbours' statistics.
    """
    row, col = np.indices((2 * MARGIN + 1,) * 2).reshape(2, -1) - MARGIN
    sides = [sign * (row * down + col * right) >= 0 for down, right in _ACROSS for sign in (1, -1)]
    halves = np.array([(row * power.shape[1] + col)[side] for side in sides])
    power = np.ascontiguousarray(power)
    return _filter(power, *_subwindows(power), halves)


@_kernel
def _subwindows(power: Array) -> tuple[Array, Array]:
    """The mean, and the variance over the squared mean, of the 3 x 3 pixels round each pixel."""
    height, width = power.shape
    means, noises = np.full(power.shape, np.nan), np.full(power.shape, np.inf)
    pixels = power.ravel()
    offsets = np.array([row * width + col for row in (-1, 0, 1) for col in (-1, 0, 1)])
    for row in range(1, height - 1):
        for col in range(1, width - 1):
            means[row, col], variance = _moments(pixels, row * width + col, offsets)
            if not np.isnan(variance):
                noises[row, col] = variance / means[row, col] ** 2
    return means, noises


@_kernel
def _filter(power: Array, means: Array, noises: Array, halves: Array) -> Array:
    height, width = power.shape
    filtered = np.full((height - 2 * MARGIN, width - 2 * MARGIN), np.nan, np.float32)
    pixels, around, quietest = power.ravel(), np.empty((3, 3)), np.empty(_QUIETEST)
    for row in range(MARGIN, height - MARGIN):
        for col in range(MARGIN, width - MARGIN):
            if np.isnan(power[row, col]):
                continue
            quietest[:] = np.inf
            for down in range(3):
                for right in range(3):
                    at = row + 2 * down - 2, col + 2 * right - 2
                    around[down, right] = means[row, col] if np.isnan(means[at]) else means[at]
                    _keep_least(quietest, noises[at])
            mean, variance = _moments(pixels, row * width + col, halves[_own_half(around)])
            noise = _finite_mean(quietest)
            signal = (variance - mean**2 * noise) / (1 + noise)
            gain = signal / variance if signal > 0 else 0
            filtered[row - MARGIN, col - MARGIN] = mean + gain * (power[row, col] - mean)
    return filtered


@kernel(error_model="numpy", inline="always")
def _moments(pixels: Array, centre: int, offsets: Array) -> tuple[float, float]:
    """The mean and sample variance of the valid pixels; NaN where there are too few."""
    count = total = squares = 0.0
    for offset in offsets:
        value = float(pixels[np.uintp(centre + offset)])
        if not np.isnan(value):
            count, total, squares = count + 1, total + value, squares + value * value
    mean = total / count
    return mean, (squares - total * mean) / (count - 1) if count > 1 else np.nan


@kernel(inline="always")
def _own_half(around: Array) -> int:
    """The side of the strongest edge whose mean is nearer the centre's, as an index of halves."""
    strongest, half = -1.0, 0
    for edge in range(len(_ACROSS)):
        down, right = _ACROSS[edge, 0], _ACROSS[edge, 1]
        gradient = 0.0
        for row in range(3):
            for col in range(3):
                gradient += np.sign((row - 1) * down + (col - 1) * right) * around[row, col]
        if abs(gradient) > strongest:
            ahead = abs(around[1 + down, 1 + right] - around[1, 1])
            behind = abs(around[1 - down, 1 - right] - around[1, 1])
            strongest, half = abs(gradient), 2 * edge + (behind < ahead)
    return half


@kernel(inline="always")
def _keep_least(ordered: Array, value: float) -> None:
    for place in range(_QUIETEST):
        ordered[place], value = min(ordered[place], value), max(ordered[place], value)


@kernel(error_model="numpy", inline="always")
def _finite_mean(values: Array) -> float:
    count = total = 0.0
    for value in values:
        if value < np.inf:
            count, total = count + 1, total + value
    return total / count
