"""Describe the data that a model is trained on, for its card."""

from collections.abc import Sequence
from datetime import date
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubemap.cube.stack import Feature, Stack
from cubemap.samples.pixels import Samples


def importance_rows(stack: Stack, decreases: NDArray[np.floating]) -> list[dict[str, Any]]:
    return [
        {"source": each.source, "band": each.band, "date": _date(stack, each), "decrease": decrease}
        for each, decrease in zip(stack.features, decreases.round(6).tolist(), strict=True)
    ]


def class_profiles(
    stack: Stack, samples: Samples, classes: Sequence[str]
) -> dict[str, dict[str, list[float | None]]]:
    """Each class's mean series by `source/band`, in dB or reflectance."""
    profiles = {}
    for index in np.unique(samples.classes):
        own = samples.take(samples.classes == index)
        with np.errstate(invalid="ignore"):
            means = own.weights @ np.nan_to_num(own.values) / (own.weights @ ~np.isnan(own.values))
        pairs = zip(stack.features, (means * stack.scales).round(4).tolist(), strict=True)
        profiles[classes[index]] = {
            band: [None if np.isnan(mean) else mean for _, mean in series]
            for band, series in groupby(pairs, lambda pair: f"{pair[0].source}/{pair[0].band}")
        }
    return profiles


def label_counts(samples: Samples, classes: Sequence[str]) -> dict[str, Any]:
    groups = (samples.groups[samples.classes == index] for index in range(len(classes)))
    labels = {name: len(np.unique(own)) for name, own in zip(classes, groups, strict=True)}
    return {"labels": labels, "pixels": len(samples)}


def timeline(stack: Stack, source: str) -> list[date] | None:
    series = stack.series[source]
    return [time.date() for time in series.times] if series.is_dated else None


def _date(stack: Stack, feature: Feature) -> str | None:
    dates = timeline(stack, feature.source)
    return dates[feature.step].isoformat() if dates else None
