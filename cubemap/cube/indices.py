"""Indices that a job may list among its bands."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from cubemap.sensors import INDEX_INPUTS

Values = NDArray[np.float32]


def compute_index(name: str, bands: Mapping[str, Values]) -> Values:
    """An index from reflectances, or from backscatter in dB. It is NaN where it is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _FORMULAS[name](*(bands[band] for band in INDEX_INPUTS[name]))


def _normalised_difference(first: Values, second: Values) -> Values:
    # Atmospheric correction leaves slightly negative reflectances, which would push this past 1.
    first, second = np.maximum(first, 0), np.maximum(second, 0)
    return (first - second) / (first + second)


def _enhanced_vegetation(nir: Values, red: Values, blue: Values) -> Values:
    denominator = nir + 6 * red - 7.5 * blue + 1
    return np.where(denominator > 0, 2.5 * (nir - red) / denominator, np.nan)


def _radar_vegetation(vh: Values, vv: Values) -> Values:
    """4 VH / (VV + VH), in linear power."""
    return 4 / (1 + 10 ** ((vv - vh) / 10))


_FORMULAS: dict[str, Callable[..., Values]] = {
    "NDVI": _normalised_difference,
    "EVI": _enhanced_vegetation,
    "NDWI": _normalised_difference,
    "NDMI": _normalised_difference,
    "VH_VV": np.subtract,
    "RVI": _radar_vegetation,
}
