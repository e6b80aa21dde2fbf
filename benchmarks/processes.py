"""Time whole processes, start-up included."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Usage:
    """`peak_gb` is of all processes together, with shared pages counted once."""

    seconds: float
    peak_gb: float
    largest_gb: float


def python(*arguments: object, memory: bool = False, variables: dict | None = None) -> Usage:
    """Run Python to its end. Watching `memory` costs time, so do not compare such a run's."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | (variables or {})
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=log, env=environment)
        samples = [[0]]
        while memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                samples.append([each.memory_full_info().pss for each in family])
            time.sleep(0.25)
        status = process.wait()
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.stderr.write(log.read())
            raise subprocess.CalledProcessError(status, process.args)
    return Usage(seconds, max(map(sum, samples)) / 1e9, max(map(max, samples)) / 1e9)


@contextlib.contextmanager
def rehearsal_cluster() -> Iterator[dict[str, str]]:
    """The variables of a head and one worker node on this machine, which has all the CPUs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [sys.executable, "cluster/one_machine.py", "--nodes=1", f"--port={port}"]
    with tempfile.TemporaryDirectory() as home:
        own = {"HOME": home, "RAY_TMPDIR": home}
        with subprocess.Popen(script, stdout=subprocess.PIPE, env=os.environ | own) as cluster:
            try:
                _, *settings = cluster.stdout.readline().decode().split()
                yield own | dict(setting.split("=") for setting in settings)
            finally:
                cluster.terminate()
