"""The Ray that a job runs on."""

from __future__ import annotations

import logging
import os
import secrets
import sys
import tempfile
from contextlib import ExitStack
from unittest.mock import patch

from cubemap.errors import CubemapError

# Ray reads its token once a process, so every Ray that this process starts shares one.
_TOKEN = secrets.token_hex(32)
_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for listening on loopback only.
    "RAY_USAGE_STATS_ENABLED": "0",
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
        self._cleanup = ExitStack()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        if _is_running():
            return
        if address := os.environ.get("RAY_ADDRESS"):
            self._init(address=address)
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
    def expected_cpus(self) -> int:
        """`cpus`, without starting a private Ray just to ask."""
        if _is_running() or "RAY_ADDRESS" in os.environ:
            return self.cpus
        return self.workers or os.cpu_count() or 1

    def _resource(self, name: str) -> int:
        self.start()
        return int(sys.modules["ray"].cluster_resources().get(name, 0))

    def _init(self, **options: object) -> None:
        import ray

        self._cleanup.callback(ray.shutdown, wait_for_processes=True)
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)  # type: ignore[arg-type]

    def _start_private(self) -> None:
        """A Ray that listens on loopback, contacts no one and leaves no file behind."""
        token = {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
        self._cleanup.enter_context(patch.dict(os.environ, _PRIVATE_RAY | token))
        scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        self._cleanup.enter_context(scratch)
        from ray._private import node, ray_constants

        with (
            patch.dict(os.environ, _WORKERS),
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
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


def _is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _skip(*_: object, **__: object) -> None:
    pass
