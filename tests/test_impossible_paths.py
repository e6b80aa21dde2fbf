"""A command that is given a path that cannot exist names it, with no traceback."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from cubemap.cli import main
from tests.assessment.simulated import write_map
from tests.prepare.cubes import times_of, write_observed
from tests.scenes import two_crop_job

FOLDERS = {"below a file": "file/new", "too long": "n" * 300, "a loop of links": "loop/new"}
COMMANDS = [
    "extract cube points.csv --observed --out {}/a.csv",
    "extract cube points.csv --observed --out {}/a.parquet",
    "extract cube points.csv --observed --column crop --plot {}/a.png",
    "extract {} points.csv --out a.csv",
    "sample map.tif --output {}/a.gpkg",
    "change map.tif map.tif --output {}",
    "demo {} --size 64 --no-run",
    "init {}/job.yaml",
    "run job.yaml --set output={}",
    "season job.yaml --set output={}",
    "status {}",
    "view {}",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "file").touch()
    (folder / "loop").symlink_to("loop")
    (folder / "job.yaml").write_text(json.dumps(two_crop_job(folder)))
    (folder / "points.csv").write_text("lon,lat,crop\n3.0003,51.0012,maize\n")
    write_map(folder / "map.tif", np.uint8([[1, 2]] * 60))
    write_observed(folder / "cube", {"vv": np.zeros((2, 32, 32))}, times_of([0, 9]))
    return folder


@pytest.mark.parametrize("folder", FOLDERS.values(), ids=FOLDERS)
@pytest.mark.parametrize("command", COMMANDS)
def test_the_path_is_named(inputs, monkeypatch, command, folder):
    monkeypatch.chdir(inputs)
    result = CliRunner().invoke(main, command.format(folder).split(), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    assert folder in result.stderr.partition("Error: ")[2]
