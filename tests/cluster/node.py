"""One more worker node for the cluster at RAY_ADDRESS. `ray start` refuses to stay on loopback."""

import os
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
    size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
    settings = RayParams(
        gcs_address=os.environ["RAY_ADDRESS"], include_log_monitor=False, **ports, **size
    )
    Node(settings, head=False)
    sys.stdin.read()
