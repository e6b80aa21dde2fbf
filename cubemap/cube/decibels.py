"""Linear power as stored dB, in one pass over the pixels."""

import math

import numpy as np
from numpy.typing import NDArray

from cubemap.compiling import kernel
from cubemap.sensors import MISSING

_MANTISSA_BITS = 23
_SQRT_HALF_BITS, _LARGEST_BITS = 0x3F3504F3, 0x7F7FFFFF


@kernel(error_model="numpy")
def store_decibels(power: NDArray[np.float32], step: float, out: NDArray[np.int16]) -> None:
    """10 log10 of (y, x) `power` in units of `step` dB, or missing where that cannot be stored.

    The logarithm is a series, good to 0.0001 dB, because a call to `log` would not vectorise.
    With power = m 2^e and m between the square roots of 1/2 and 2, ln m = 2 atanh((m-1)/(m+1)).
    """
    real, whole = np.float32, np.int32
    per_neper, ln_2 = real(10 / math.log(10) / step), real(math.log(2))
    ratios, twos = np.empty(power.shape[1], real), np.empty(power.shape[1], real)
    for row in range(power.shape[0]):
        values, stored = power[row], out[row]
        # In one loop, the CPU would wait on the division and run out of registers.
        for col in range(len(values)):
            bits = real(values[col]).view(whole)
            exponent = whole(whole(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
            mantissa = whole(bits - (exponent << _MANTISSA_BITS)).view(real)
            ratios[col] = (mantissa - real(1)) / (mantissa + real(1))
            has_logarithm = np.uint32(bits - 1) < np.uint32(_LARGEST_BITS)
            twos[col] = real(exponent) * ln_2 if has_logarithm else real(np.inf)
        for col in range(len(values)):
            s = ratios[col]
            z = s * s
            ln = s * (real(2) + z * (real(2 / 3) + z * (real(2 / 5) + z * real(2 / 7))))
            steps = np.rint((twos[col] + ln) * per_neper)
            stored[col] = whole(steps if abs(steps) < real(-MISSING) else real(MISSING))
