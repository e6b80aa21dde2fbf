"""Run a job on a cluster whose only GPU, a logical one, joins once training has asked for it."""

import json
import os
import sys
import threading
import time
from pathlib import Path

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def main(job):
    import ray
    from ray._private import node, state
    from ray.cluster_utils import Cluster

    import cubemap

    def join_late():
        while "TrainController" not in str(state.actors()):
            time.sleep(0.2)
        joined.append(cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=100 << 20))

    def nodes_of(name):
        actors = [each for each in state.actors().values() if name in each["ActorClassName"]]
        return sorted({each["Address"]["NodeID"] for each in actors})

    node.Node.start_api_server = lambda *_, **__: None  # It would ask which cloud it is on.
    head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}
    cluster, joined = Cluster(initialize_head=True, head_node_args=head), []
    try:
        ray.init(address=cluster.address, log_to_driver=False)
        threading.Thread(target=join_late, daemon=True).start()
        cubemap.run(job, until="classify")
        found = {"trainers": nodes_of("RayTrainWorker"), "classifiers": nodes_of("MapWorker")}
        print(json.dumps(found | {"gpu_node": joined[0].node_id}))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
