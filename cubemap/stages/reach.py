"""Refuse at the start the scenes that lie on a disk which some node lacks."""

from functools import partial
from pathlib import Path

from cubemap.job.fields import is_url
from cubemap.runtime.cluster import Cluster
from cubemap.runtime.storage import require_files
from cubemap.samples.raster_labels import LabelRasters
from cubemap.stages.preflight import Inputs

FILES_TRIED = 100


def check_nodes_see_scenes(cluster: Cluster, inputs: Inputs) -> None:
    """Else `skip_bad_scenes` would take a node's blindness for damaged scenes."""
    plans = [plan for year in (inputs, *inputs.surveys) for plan in year.plans.values()]
    scenes = [scene for plan in plans for each in plan.passes for scene in each.scenes]
    if isinstance(inputs.label_source, LabelRasters):
        scenes += inputs.label_source.scenes
    paths = (a.href for scene in scenes for a in scene.assets.values() if not is_url(a.href))
    one_a_folder = list({Path(path).parent: path for path in paths if Path(path).exists()}.values())
    if spread := one_a_folder[:: len(one_a_folder) // FILES_TRIED + 1]:
        cluster.on_other_nodes(partial(require_files, spread))
