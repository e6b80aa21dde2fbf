"""Refuse at the outset what would else fail after hours, or replace someone else's files."""

from functools import partial
from pathlib import Path

from cubemap.cube.series import CUBE, stored_sources
from cubemap.errors import CubemapError
from cubemap.job.fields import is_url
from cubemap.models.bundle import CARD
from cubemap.products.change import CHANGE_FILES
from cubemap.products.shelf import refuse_others_files
from cubemap.products.stage import check_output
from cubemap.runtime.cluster import Cluster
from cubemap.runtime.runner import Runner
from cubemap.runtime.storage import require_files
from cubemap.samples.raster_labels import LabelRasters
from cubemap.stages.preflight import GRID_FILE, Inputs

FILES_TRIED = 100


def check_outset(runner: Runner, inputs: Inputs) -> None:
    check_output(runner)
    optional = {CHANGE_FILES: inputs.previous, ("parcels.parquet",): inputs.job.parcels}
    refuse_others_files(runner, [name for names, on in optional.items() if on for name in names])
    _refuse_others_folders(runner)
    _check_nodes_see_scenes(runner.cluster, inputs)


def _refuse_others_folders(runner: Runner) -> None:
    output = runner.output
    has_cube = any((output / CUBE).version(name) for name in ("zarr.json", ".zgroup", ".zarray"))
    card = output.read(f"model/{CARD}")
    is_strangers = {
        CUBE: has_cube
        and not (runner.work.version(GRID_FILE) or stored_sources(output, "observed")),
        f"model/{CARD}": card is not None and b'"cubemap_version"' not in card,
    }
    for name in filter(is_strangers.get, is_strangers):
        raise CubemapError(
            f"{output}/{name} was not written by cubemap, and the run would write over it. "
            "Move it, or choose another output folder."
        )


def _check_nodes_see_scenes(cluster: Cluster, inputs: Inputs) -> None:
    """Else `skip_bad_scenes` would take a node's blindness for damaged scenes."""
    plans = [plan for year in (inputs, *inputs.surveys) for plan in year.plans.values()]
    scenes = [scene for plan in plans for each in plan.passes for scene in each.scenes]
    if isinstance(inputs.label_source, LabelRasters):
        scenes += inputs.label_source.scenes
    paths = (a.href for scene in scenes for a in scene.assets.values() if not is_url(a.href))
    one_a_folder = list({Path(path).parent: path for path in paths if Path(path).exists()}.values())
    if spread := one_a_folder[:: len(one_a_folder) // FILES_TRIED + 1]:
        cluster.on_other_nodes(partial(require_files, spread))
