"""Trainers on Ray Train: one a GPU, or CPU workers where there are none."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

from cubemap.errors import CubemapError
from cubemap.models.networks import peers
from cubemap.models.networks.group import OwnGroup, join_group
from cubemap.models.networks.predictor import own_device
from cubemap.models.networks.trainer import PROGRESS, Assignment, train
from cubemap.runtime.cluster import Cluster
from cubemap.runtime.progress import say
from cubemap.runtime.storage import Folder

RESULT = "result.json"
FAULT = "fault.json"
RESTARTS = 2
MOST_CPUS_A_TRAINER = 16
FEWEST_PATCHES = {"CPU": 4, "GPU": 2}
"""A trainer's least share of a batch. On CPUs, BatchNorm sees only that share."""


@dataclass(frozen=True)
class Team:
    trainers: int
    cpus_each: int
    has_gpus: bool


def choose_team(batch_size: int, gpus: int, cpus: int, node_cpus: list[int]) -> Team:
    """As many trainers as the batch can feed. CPU trainers share the job's `cpus`."""
    if gpus:
        return Team(min(gpus, batch_size // FEWEST_PATCHES["GPU"]), 1, has_gpus=True)
    trainers = max(min(cpus, batch_size // FEWEST_PATCHES["CPU"]), 1)
    each = min(cpus // trainers, MOST_CPUS_A_TRAINER)
    while each > 1 and sum(node // each for node in node_cpus) < trainers:
        each -= 1
    return Team(trainers, each, has_gpus=False)


def run_trainers(task: Assignment, cluster: Cluster, gpus: int | None, name: str) -> dict[str, Any]:
    """What the trainers return. `gpus` is how many to wait for; by default, those at hand."""
    cpus, gpus = cluster.cpus, cluster.gpus if gpus is None else gpus
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    team = choose_team(task.recipe.batch_size, gpus, cpus, nodes)
    _announce(team, gpus, cluster.gpus)
    for stale in (FAULT, PROGRESS):
        task.folder.delete(stale)
    # Checkpoints go through `task.folder`, so Ray's own storage holds nothing worth keeping.
    with tempfile.TemporaryDirectory() as scratch, _showing_progress(task.folder):
        trainer = TorchTrainer(
            partial(_work, task, team.cpus_each),
            torch_config=OwnGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=team.trainers,
                use_gpu=team.has_gpus,
                resources_per_worker={"CPU": team.cpus_each, "GPU": int(team.has_gpus)},
            ),
            run_config=ray.train.RunConfig(
                name=name,
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(max_failures=RESTARTS),
            ),
        )
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            raise CubemapError(
                f"{error}\nTraining stopped. A rerun resumes from the last checkpoint. "
                "If memory ran out, lower model.batch_size or model.patch."
            ) from None
    if fault := task.folder.read_json(FAULT):
        raise CubemapError(fault)
    return task.folder.read_json(RESULT)


def _announce(team: Team, wanted: int, present: int) -> None:
    say(f"train: {team.trainers} x {'GPU' if team.has_gpus else f'{team.cpus_each} CPU'}")
    if team.trainers < wanted:
        say(f"train: to use all {wanted} GPUs, set model.batch_size to {2 * wanted} or more")
    if team.has_gpus and team.trainers > present:
        say(f"train: the cluster has {present} GPUs; waiting for more to join")


def _work(task: Assignment, threads: int) -> None:
    torch.set_num_threads(threads)
    device = own_device()
    if device.type == "cuda":
        device = ray.train.torch.get_device()
        torch.backends.cudnn.benchmark = True
    join_group()
    try:
        result = train(task, device)
    except CubemapError as fault:  # A restart would only meet it again.
        task.folder.write_json(FAULT, str(fault))
        return
    own = {"device": device.type, "gpus": len(ray.get_gpu_ids())}
    result["training"]["trainers"] = peers.gathered(own)
    if peers.rank() == 0:
        task.folder.write_json(RESULT, result)


@contextmanager
def _showing_progress(folder: Folder) -> Iterator[None]:
    """Relay the first trainer's latest line, since workers' output does not reach the user."""
    finished = threading.Event()

    def relay() -> None:
        shown, is_last = None, False
        while not is_last:
            is_last = finished.wait(1)
            if (line := folder.read_json(PROGRESS)) != shown:
                say(f"train: {(shown := line)}")

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
