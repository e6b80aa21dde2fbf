"""Read and check all that a job names, before Ray starts and before anything is replaced."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cubemap.assessment.stage import Checks, read_checks
from cubemap.catalog.find import Inventory, find_scenes
from cubemap.cube.gridding import choose_grid, distinct_scenes
from cubemap.cube.planning import SourcePlan, plan_source
from cubemap.grid import Grid
from cubemap.inputs.region import Region, read_region
from cubemap.job.models import SavedModel
from cubemap.job.networks import NETWORK_KINDS
from cubemap.job.period import Period
from cubemap.models.bundle import Model, load_model
from cubemap.models.compatibility import check_sources, period_for_model
from cubemap.parcels.stage import check_parcels, read_parcels
from cubemap.runtime.fingerprints import fingerprint
from cubemap.runtime.runner import WORK_FOLDER
from cubemap.runtime.storage import Folder
from cubemap.samples.labels import Labels, LabelSource, read_labels

if TYPE_CHECKING:
    from cubemap.job.schema import Job
    from cubemap.segment.supplied import Supplied

GRID_FILE = "grid.json"


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A job with all that it names. `period` is filled in where the job leaves it out."""

    job: Job
    output: Folder
    period: Period | None
    grid: Grid
    grid_key: str
    plans: dict[str, SourcePlan]
    saved: Model | None
    label_source: LabelSource | None
    labels: Labels | None
    parcels: Supplied | None
    checks: Checks

    def keep_grid(self) -> None:
        """Later runs use this grid, even if scenes in another CRS arrive."""
        kept = {"key": self.grid_key, "grid": self.grid.to_json()}
        (self.output / WORK_FOLDER).write_json(GRID_FILE, kept)


def read_inputs(job: Job, *, to_read: bool = True) -> Inputs:
    """Users' own files come first, so that a slip in one is refused before any search.

    Without `to_read`, no scene is sampled, no provider's key is needed and nothing is written.
    """
    output = Folder.at(job.output)
    saved = load_model(job.model.path) if isinstance(job.model, SavedModel) else None
    period = period_for_model(saved.card, job.period) if saved else job.period
    if (saved.card.kind if saved else getattr(job.model, "kind", None)) in NETWORK_KINDS:
        from cubemap.models.networks import check_installed

        check_installed()
    label_source = read_labels(job.labels) if job.labels else None
    region = read_region(job.region) if job.region else None
    parcels = read_parcels(job.parcels) if job.parcels else None
    checks = read_checks(job.reference, job.zones)

    memory = output / WORK_FOLDER / "scenes" if to_read else None
    inventories = {
        name: find_scenes(
            name, source, region and region.lonlat, job.period, memory, to_read=to_read
        )
        for name, source in job.sources.items()
    }
    grid, grid_key = _grid(job, region, inventories, output)
    plans = {
        name: plan_source(output, name, job.sources[name], inventory, grid)
        for name, inventory in inventories.items()
    }
    if period is None:
        period = _span(plans)
        period = period_for_model(saved.card, period) if saved else period
    if saved:
        check_sources(saved.card, plans, period)
    labels = label_source.on(grid) if label_source and job.model and not saved else None
    if job.parcels and (mapped := saved or labels):
        check_parcels(job.parcels, mapped.classes, saved)
    return Inputs(
        job=job,
        output=output,
        period=period,
        grid=grid,
        grid_key=grid_key,
        plans=plans,
        saved=saved,
        label_source=label_source,
        labels=labels,
        parcels=parcels,
        checks=checks,
    )


def _grid(
    job: Job, region: Region | None, inventories: dict[str, Inventory], output: Folder
) -> tuple[Grid, str]:
    extent = region or [
        sorted(scene.footprint.wkb for scene in distinct_scenes(each))
        for each in inventories.values()
    ]
    bands = {name: (each.sensor, sorted(each.bands)) for name, each in inventories.items()}
    key = fingerprint(job.grid.crs, job.grid.resolution, extent, bands)
    kept = (output / WORK_FOLDER).read_json(GRID_FILE)
    if kept and kept["key"] == key:
        return replace(Grid.from_json(kept["grid"]), tile=job.grid.tile), key
    chosen = choose_grid(job.grid, region, inventories.values())
    return Grid.from_json(chosen.to_json()), key


def _span(plans: dict[str, SourcePlan]) -> Period | None:
    times = [time for plan in plans.values() if plan.series.is_dated for time in plan.series.times]
    return Period(start=min(times).date(), end=max(times).date()) if times else None
