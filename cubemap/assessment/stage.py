"""The `assess` stage of a job."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cubemap.assessment.checks import Checks, Placed, place
from cubemap.inputs.classes import match_classes
from cubemap.runtime.engines import Unit, in_process, on_dask
from cubemap.runtime.fingerprints import fingerprint
from cubemap.sensors import NO_CLASS
from cubemap.window import Window

if TYPE_CHECKING:
    from geopandas import GeoSeries

    from cubemap.assessment.tally import BlockSums, Overlay, Tally
    from cubemap.classify.maps import ClassMap
    from cubemap.cube.layers import Layer
    from cubemap.runtime.runner import Runner
    from cubemap.samples.labels import Labels


_BLOCKS_WORTH_WORKERS = 16
_MASK_BLOCK = 256


def assess_map(
    runner: Runner,
    checks: Checks,
    final: ClassMap,
    pixels: ClassMap | None,
    training: GeoSeries | None,
    masks: Labels | None = None,
) -> dict[str, Any]:
    """The summary's areas and, with a reference, its accuracy. `pixels` precedes any parcels.

    `training` has the shapes that the model learnt from, and `masks` such labels as are rasters.
    """
    from cubemap.assessment.accuracy import (
        NothingToCheckError,
        describe_accuracy,
        partly_mapped,
        zone_rows,
    )

    placed = place(checks, final.classes.grid.geobox, training)
    if masks is not None:
        on_masks = _are_labelled(placed.overlay.anchors, masks)
        placed = replace(placed, in_training=placed.in_training | on_masks)
    tally = _tally(runner, "assess", placed.overlay, final)
    summary: dict[str, Any] = {
        "area_ha": dict(zip(final.names, tally.hectares.sum(axis=0).tolist(), strict=True)),
        "unmapped_ha": tally.unmapped_ha,
        "zones": {
            zone: dict(zip(final.names, tally.hectares[row].tolist(), strict=True))
            for zone, row in zone_rows(placed, tally).items()
        },
        "warnings": checks.warnings + partly_mapped(placed, tally),
    }
    if not checks.reference:
        return summary
    try:
        summary["accuracy"] = describe_accuracy(placed, tally, final.names)
    except NothingToCheckError as error:
        summary["warnings"] += [str(error)]
        return summary
    summary["warnings"] += summary["accuracy"]["warnings"]
    if pixels is not None and pixels is not final:
        summary |= _pixel_vs_parcel(runner, placed, tally, pixels)
    return summary


def _are_labelled(anchors: NDArray[np.int64], masks: Labels) -> NDArray[np.bool_]:
    found, (col, row) = np.zeros(len(anchors), bool), anchors.T
    for block in masks.blocks(_MASK_BLOCK):
        here = (col >= block.col) & (col < block.right) & (row >= block.row) & (row < block.bottom)
        if here.any():
            found[here] = (
                masks.burn(block)[row[here] - block.row, col[here] - block.col] != NO_CLASS
            )
    return found


def _pixel_vs_parcel(runner: Runner, placed: Placed, final: Tally, pixels: ClassMap) -> dict:
    from cubemap.assessment.comparison import compare_maps

    assert placed.checks.reference is not None
    truth = np.array(match_classes(placed.checks.reference.units["label"], pixels.names))
    before = _tally(runner, "pixel-map", placed.overlay, pixels).unit_classes
    both = (before >= 0) & (final.unit_classes >= 0) & ~placed.in_training
    right = (before == truth)[both], (final.unit_classes == truth)[both]
    return {"pixel_vs_parcel": compare_maps(*right)} if both.any() else {}


def _tally(runner: Runner, step: str, overlay: Overlay, source: ClassMap) -> Tally:
    from cubemap.assessment.tally import BLOCK

    grid = source.classes.grid
    shared = fingerprint(grid, overlay.zones, overlay.units, overlay.anchors)
    units = [
        Unit(block.name, fingerprint(shared, source.versions.of(block)), block)
        for block in grid.blocks(BLOCK)
    ]
    engine = on_dask if len(units) > _BLOCKS_WORTH_WORKERS else in_process
    sums = runner.map(step, _SumBlock(overlay, source.classes), units, engine)
    return overlay.add_up(sums.values(), np.arange(len(source.names)))


@dataclass(frozen=True)
class _SumBlock:
    overlay: Overlay
    layer: Layer

    def __call__(self, window: Window) -> BlockSums:
        from cubemap.assessment.kernels import OUTSIDE, UNMAPPED

        classes = self.layer.read(window).astype(np.int16)
        classes[classes == NO_CLASS] = UNMAPPED
        classes[~self.layer.grid.inside(window)] = OUTSIDE
        return self.overlay.sum_block(classes, window)
