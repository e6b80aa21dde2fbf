"""Whether a year's imagery looks like that which a model was trained on."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.planning import SourcePlan
from cubemap.cube.stack import Stack
from cubemap.models.bundle import Card

FAR_SHIFT = 1.0
"""Between two years' median series, in standard deviations of the training region's pixels."""
FEW_PASSES = 0.5
MORE_GAPS = 0.15
TILES_COUNTED = 100


def describe_imagery(
    stack: Stack, region: NDArray[np.float32], plans: Mapping[str, SourcePlan]
) -> dict[str, dict[str, Any]]:
    """By source: its passes, its gaps and each band's median series, from (pixel, feature)."""
    values, described = region * stack.scales, {}
    sources, bands = np.array([(each.source, each.band) for each in stack.features]).T
    for source in dict.fromkeys(sources.tolist()):
        own = sources == source
        described[source] = {
            "passes": _passes_over_a_tile(plans[source]),
            "missing": round(float(np.isnan(values[:, own]).mean()), 4),
            "bands": {
                band: _describe_band(values[:, own & (bands == band)])
                for band in dict.fromkeys(bands[own].tolist())
            },
        }
    return described


def drift_warnings(card: Card, now: dict[str, dict[str, Any]]) -> Iterator[str]:
    advice = "Check the map against a reference, or train on labels of this year and place."
    for source, then in card.training["imagery"].items():
        passes, missing = now[source]["passes"], now[source]["missing"]
        if passes < FEW_PASSES * then["passes"] or missing > then["missing"] + MORE_GAPS:
            yield (
                f"The coverage of '{source}' is far from the model's: {passes} passes leave "
                f"{missing:.0%} of the series missing, against {then['passes']} passes and "
                f"{then['missing']:.0%} in training. {advice}"
            )
        shifts = {
            band: _shift(now[source]["bands"][band], was) for band, was in then["bands"].items()
        }
        if far := [f"{band} by {shift:.1f}" for band, shift in shifts.items() if shift > FAR_SHIFT]:
            yield (
                f"The imagery of '{source}' is far from the model's. In standard deviations, its "
                f"median series has moved: {', '.join(far)}. {advice}"
            )


def _passes_over_a_tile(plan: SourcePlan) -> int:
    """A province has several times the passes of a county in it, and no more over any field."""
    tiles = plan.series.grid.tiles
    spread = tiles[:: len(tiles) // TILES_COUNTED + 1]
    return round(np.median([sum(map(bool, plan.scenes_over(tile))) for tile in spread]))


def _describe_band(values: NDArray[np.float32]) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Steps of NaN alone.
        medians = np.nanmedian(values, axis=0)
        spread = np.nanstd(values - medians)
    return {
        "median": [None if np.isnan(each) else round(each, 4) for each in medians.tolist()],
        "spread": round(float(np.nan_to_num(spread)), 5),
    }


def _shift(now: dict[str, Any], then: dict[str, Any]) -> float:
    pairs = zip(now["median"], then["median"], strict=True)
    distances = [abs(a - b) for a, b in pairs if a is not None and b is not None]
    return float(np.mean(distances)) / max(then["spread"], 1e-4) if distances else 0.0
