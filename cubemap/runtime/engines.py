"""The ways that units of work reach Ray's workers."""

from __future__ import annotations

import logging
import pickle
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from cubemap.errors import CubemapError
from cubemap.runtime.cluster import Cluster
from cubemap.runtime.storage import STORAGE_ERRORS, storage_fault

RETRY_WAITS = (1, 4)
"""Seconds before each further try of a unit that met an unforeseen error."""
CRASH_RETRIES = 2
BLOCKS_PER_WORKER = 256
TASK_BYTES = 1 << 30
"""The memory that a task asks Ray for, unless its stage knows that it needs more."""
WORKER_BYTES = 400 << 20
"""Python and the libraries, before any pixel."""
_FETCHING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Unit:
    """A piece of a step, often a tile. `fingerprint` covers all that its result depends on."""

    name: str
    fingerprint: str
    task: Any


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    error: str = ""


Work = Callable[[Unit], None]
Engine = Callable[[Cluster, Work, Sequence[Unit]], Iterator[Outcome]]


def attempt(work: Work, unit: Unit) -> Outcome:
    """Do a unit, again after an unforeseen error. An error is returned, not raised."""
    for wait in (0, *RETRY_WAITS):
        time.sleep(wait)
        try:
            work(unit)
        except CubemapError as error:
            return Outcome(unit.name, str(error))
        except STORAGE_ERRORS as error:
            cause = storage_fault(error)
        except Exception:
            cause = traceback.format_exc().rstrip()
        else:
            return Outcome(unit.name)
    return Outcome(unit.name, cause)


def in_process(cluster: Cluster, work: Work, units: Sequence[Unit]) -> Iterator[Outcome]:
    """No workers: for steps too small to be worth them."""
    return (attempt(work, unit) for unit in units)


def on_dask(
    cluster: Cluster,
    work: Work,
    units: Sequence[Unit],
    at_most: int | None = None,
    *,
    memory: int = 0,
    gpu: bool = False,
) -> Iterator[Outcome]:
    """One Dask task a unit, scheduled on Ray, with a bounded number in flight."""
    cluster.start()
    import dask
    import ray
    from ray.util.dask import ray_dask_get

    shared, waiting = ray.put(work), iter(units)
    needs = _needs(cluster, memory, gpu) | {"max_retries": CRASH_RETRIES}
    flying: dict[Any, str] = {}
    room, recount = 0, 0.0
    try:
        while True:
            if time.monotonic() > recount:  # Nodes come and go.
                room, recount = at_most or cluster.most_tasks, time.monotonic() + 1
            for unit in islice(waiting, max(room - len(flying), 0)):
                task = dask.delayed(_attempt_shared)(_Sealed(shared, unit))
                [reference] = ray_dask_get(
                    dict(task.dask), [task.key], ray_persist=True, ray_remote_args=needs
                )
                flying[reference] = unit.name
            if not flying:
                return
            ray.wait(list(flying), timeout=1)
            for ready in ray.wait(list(flying), num_returns=len(flying), timeout=0)[0]:
                name = flying.pop(ready)
                try:
                    outcome = ray.get(ready)
                except ray.exceptions.RayError as error:
                    outcome = Outcome(name, f"A worker died each time it tried this work: {error}")
                yield outcome
    finally:
        for reference in flying if ray.is_initialized() else ():
            ray.cancel(reference, force=True)


def on_ray_data(
    cluster: Cluster,
    work: Work,
    units: Sequence[Unit],
    *,
    actors: bool = True,
    gpus: int | None = 0,
    memory: int = 0,
) -> Iterator[Outcome]:
    """Ray Data fans the units out to workers that each hold one copy of `work`.

    Actors suit work that is slow to load. Each has two units under way, and one of `gpus` GPUs;
    None takes all that the cluster has. Without actors, the workers that are warm do the work.
    """
    cluster.start()
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    gpu_count = cluster.gpus if gpus is None else gpus
    size = min(gpu_count or cluster.cpus, len(units))
    most = size if gpus or cluster.workers else len(units)  # Nodes that join add to `size`.
    items = ray.data.from_items(
        [{"unit": pickle.dumps(unit)} for unit in units],
        override_num_blocks=min(len(units), BLOCKS_PER_WORKER * size),
    )
    holder = _Holder(ray.put(work))
    how = _by_actors(holder, size, most) if actors else _by_tasks(holder, most)
    # Ray Data retries for ever by default, and calls the only options that bound it deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        outcomes = items.map(**how, **_needs(cluster, memory, gpu_count > 0))
    left = {unit.name: unit for unit in units}
    try:
        for row in outcomes.iter_rows():
            if left.pop(row["name"], None):
                yield Outcome(**row)
    except ray.exceptions.RayError:
        # Ray Data does not tell which unit kills its workers. One task a unit does.
        yield from on_dask(cluster, work, list(left.values()), memory=memory, gpu=gpu_count > 0)


def _needs(cluster: Cluster, memory: int, gpu: bool) -> dict[str, Any]:
    """More memory than any node has would wait for ever, so the largest node gets to try."""
    memory = min(max(memory, TASK_BYTES), cluster.largest_memory)
    return {"num_cpus": 1, "num_gpus": int(gpu), "memory": memory}


def _by_tasks(holder: _Holder, most: int) -> dict[str, Any]:
    from ray.data import TaskPoolStrategy

    compute = TaskPoolStrategy(size=most)
    return {"fn": holder.__call__, "compute": compute, "max_retries": CRASH_RETRIES}


def _by_actors(holder: _Holder, size: int, most: int) -> dict[str, Any]:
    from ray.data import ActorPoolStrategy

    return {
        "fn": _Holder,
        "fn_constructor_args": (holder.work,),
        "compute": ActorPoolStrategy(
            min_size=1, initial_size=size, max_size=most, enable_true_multi_threading=True
        ),
        "max_concurrency": 2,
        "max_restarts": CRASH_RETRIES,
        "max_task_retries": CRASH_RETRIES,
    }


class _Sealed:
    """Hides a unit from Dask, which would search its fields for other tasks."""

    def __init__(self, work: Any, unit: Unit) -> None:
        self.work, self.unit = work, unit


def _attempt_shared(sealed: _Sealed) -> Outcome:
    return attempt(_fetch(sealed.work), sealed.unit)


class _Holder:
    """Refers to a step's work in Ray's object store."""

    def __init__(self, work: Any) -> None:
        self.work = work

    def __call__(self, row: dict[str, bytes]) -> dict[str, str]:
        with _FETCHING:  # An actor's two threads must share one copy.
            work = _fetch(self.work)
        return asdict(attempt(work, pickle.loads(row["unit"])))


@lru_cache(maxsize=1)
def _fetch(reference: Any) -> Work:
    """A worker keeps its copy of a step's work, with whatever that has loaded."""
    import ray

    return ray.get(reference)
