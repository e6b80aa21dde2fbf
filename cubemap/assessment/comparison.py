"""The pixel map against the parcel map, on the same reference units."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.metrics.confusion import confusion_matrix


def compare_maps(pixel_right: NDArray[np.bool_], parcel_right: NDArray[np.bool_]) -> dict[str, Any]:
    """Plain accuracies, and McNemar's exact test of whether the maps differ by more than chance."""
    from statsmodels.stats.contingency_tables import mcnemar

    table = confusion_matrix(pixel_right, parcel_right, 2)
    return {
        "units": len(pixel_right),
        "pixel_overall": float(pixel_right.mean()),
        "parcel_overall": float(parcel_right.mean()),
        "only_pixel_right": int(table[1, 0]),
        "only_parcel_right": int(table[0, 1]),
        "p_value": float(mcnemar(table, exact=True).pvalue),
    }
