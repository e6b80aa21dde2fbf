"""The Ray that a job runs on."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import psutil

from cubemap.errors import CubemapError
from cubemap.runtime.lease import is_running
from cubemap.runtime.storage import STORAGE_ERRORS, storage_fault

# Ray reads its token once a process, so every Ray that this process starts shares one.
_TOKEN = secrets.token_hex(32)
_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for listening on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray Data's own actors set off a false alarm at "error".
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_WORKERS = {
    "OPENBLAS_NUM_THREADS": "1",
    # Tiles are allocated and freed all the time, and fresh pages cost as much as the work on them.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 27),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "2",
}
OBJECT_STORE_BYTES = 512 << 20
"""Pixels travel through storage, so the object store holds little more than a model."""


class Cluster:
    """Joins the Ray of this process or of `RAY_ADDRESS`, or else starts one on first use."""

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise CubemapError(f"workers is {workers}. Ask for at least 1.")
        self.workers = workers
        self._cleanup, self._is_private = ExitStack(), False

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        if _has_ray():
            return
        if address := os.environ.get("RAY_ADDRESS"):
            self._join(address)
        else:
            self._start_private()

    @property
    def cpus(self) -> int:
        """How many tasks may run at once. It grows when nodes join."""
        available = max(self._resource("CPU"), 1)
        return min(self.workers or available, available)

    @property
    def gpus(self) -> int:
        return self._resource("GPU")

    @property
    def most_tasks(self) -> int:
        """Tasks to keep in flight: one more waits for each CPU, unless `workers` holds it back."""
        return 2 * self.cpus if self.cpus >= self._resource("CPU") else self.cpus

    @property
    def largest_memory(self) -> int:
        """The bytes that the largest node offers to tasks."""
        return int(max(node["Resources"].get("memory", 0) for node in self._nodes()))

    @property
    def is_shared(self) -> bool:
        """Whether the job runs on a Ray that it did not start for itself."""
        return not self._is_private and (_has_ray() or bool(os.environ.get("RAY_ADDRESS")))

    def on_other_nodes(self, check: Callable[[], None]) -> None:
        """Call `check` on each node that has CPUs, but for this process's own."""
        if not self.is_shared:
            return
        nodes = [node["NodeID"] for node in self._nodes() if node["Resources"].get("CPU")]
        import ray

        task = ray.remote(_fault_of)
        pinned = [
            task.options(num_cpus=0, label_selector={"ray.io/node-id": node}).remote(check)
            for node in set(nodes) - {ray.get_runtime_context().get_node_id()}
        ]
        if not pinned:
            return
        # A node that is slow or has just died is left to the same check in each unit of work.
        answered, silent = ray.wait(pinned, num_returns=len(pinned), timeout=60)
        for reference in silent:
            ray.cancel(reference)
        for reference in answered:
            with suppress(ray.exceptions.RayError):
                if fault := ray.get(reference):
                    raise CubemapError(fault)

    @property
    def expected_cpus(self) -> int:
        """`cpus`, without starting a private Ray just to ask."""
        return self.cpus if self.is_shared or _has_ray() else self.workers or os.cpu_count() or 1

    def _nodes(self) -> list[dict[str, Any]]:
        self.start()
        return [node for node in sys.modules["ray"].nodes() if node["Alive"]]

    def _resource(self, name: str) -> int:
        self.start()
        return int(sys.modules["ray"].cluster_resources().get(name, 0))

    def _init(self, **options: Any) -> None:
        import ray

        self._cleanup.callback(_shut_down, options.get("_temp_dir"))
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)

    def _join(self, address: str) -> None:
        fix = "or unset it to run on this machine"
        if "://" in address:
            raise CubemapError(
                f"RAY_ADDRESS is {address}, which is not where a Ray head takes drivers. Use "
                f"`ray job submit -- cubemap run ...`, set it to the head's host:port, {fix}."
            )
        try:
            self._init(address=address)
        except ConnectionError:
            raise CubemapError(
                f"No Ray answers at RAY_ADDRESS, {address}. Start it, {fix}."
            ) from None

    def _start_private(self) -> None:
        """A Ray that listens on loopback, contacts no one and leaves no file behind."""
        self._is_private = True
        token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
        self._cleanup.enter_context(patch.dict(os.environ, _PRIVATE_RAY | token))
        scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        self._cleanup.enter_context(scratch)
        from ray._private import node, ray_constants, utils

        with (
            patch.dict(os.environ, _WORKERS),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(utils, "get_dashboard_dependency_error", ImportError),  # A lean agent.
            # The API server asks cloud metadata addresses where it runs, and no option stops that.
            # The autoscaler and the log relay have nothing to do here, and each takes a second.
            patch.multiple(
                node.Node, start_api_server=_skip, start_monitor=_skip, start_log_monitor=_skip
            ),
        ):
            self._init(
                address="local",
                num_cpus=self.workers,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                _temp_dir=scratch.name,
            )


def _shut_down(private_folder: str | None) -> None:
    """Leave Ray. A private one's agents and busy workers would linger, so they are killed."""
    family: list[psutil.Process] = []
    for child in psutil.Process().children() if private_folder else ():
        with suppress(psutil.Error):
            if any(str(private_folder) in word for word in child.cmdline()):
                family += [child, *child.children(recursive=True)]
    try:
        sys.modules["ray"].shutdown()
    finally:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 5
        while any(is_running(each.pid) for each in family) and time.monotonic() < deadline:
            time.sleep(0.01)


def _has_ray() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _fault_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except CubemapError as error:
        return str(error)
    except STORAGE_ERRORS as error:
        return f"On the node {socket.gethostname()}: {storage_fault(error)}"
    return None


def _skip(*_: object, **__: object) -> None:
    pass
