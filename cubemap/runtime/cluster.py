"""The Ray that a job runs on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Cluster:
    """Joins the Ray of this process or of `RAY_ADDRESS`, or else starts one on first use."""

    workers: int | None = None
    _started_here: bool = False

    def start(self) -> None:
        import ray

        if not ray.is_initialized():
            ray.init(num_cpus=self.workers, include_dashboard=False)
            self._started_here = True

    @property
    def cpus(self) -> int:
        import ray

        self.start()
        return self.workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self._started_here:
            import ray

            ray.shutdown()
