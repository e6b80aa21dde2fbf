"""cubemap against itself: start-up, a second worker, and sixteen times the pixels."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.counties import FOLDER, County
from benchmarks.processes import Usage, python
from benchmarks.report import Row, best_of
from benchmarks.whole_job import PARCELS, run_command


def fresh_run(size: int, *options: str, memory: bool = False) -> Usage:
    county = County.simulate(size)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        return run_command(county, Path(folder), PARCELS, *options, memory=memory)


def measure() -> Iterator[Row]:
    for work, arguments, limit in (
        ("`cubemap --help`", ("-m", "cubemap", "--help"), 0.3),
        ("`import cubemap`", ("-c", "import cubemap"), 0.2),
    ):
        yield Row(work, "its limit", best_of(partial(python, *arguments)), limit, 1)
    two, one = (fresh_run(4096, "--workers", count).seconds for count in "21")
    yield Row("Two workers, 4096 x 4096", "one worker", two, one, 1.7)
    small, large = (fresh_run(size, memory=True) for size in (1024, 4096))
    note = (
        f"Peak of all processes {large.peak_gb:.2f} GB against {small.peak_gb:.2f} GB "
        f"({large.peak_gb / small.peak_gb - 1:+.0%}); of the largest, {large.largest_gb:.2f} GB"
    )
    yield Row("4096 x 4096", "16 jobs of 1024 x 1024", large.seconds, 16 * small.seconds, 1, note)
