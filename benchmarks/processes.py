"""Time whole processes, start-up included."""

import contextlib
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Usage:
    """`peak_gb` is of all processes together, with shared pages counted once."""

    seconds: float
    peak_gb: float
    largest_gb: float


def python(*arguments: object, memory: bool = False) -> Usage:
    """Run Python to its end. Watching `memory` costs time, so do not compare such a run's."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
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
