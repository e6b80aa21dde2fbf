"""Ray Train and Ray Data. Each test has a Ray of its own, in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil

import cubemap
from tests.models.networks.small import stripes, stripes_job
from tests.scenes import read_band, write_raster


def written(job, folder):
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def test_two_workers_train_and_a_rerun_resumes(tmp_path):
    job, home = stripes_job(tmp_path, epochs=6), tmp_path / "home"
    values, classes = stripes(128)
    alpha = np.full((1, 128, 128), 255)
    alpha[0, 50:70, 30:60] = alpha[0, 100, 100] = 0
    rgba = np.concatenate([values, alpha]).astype(np.uint8)
    write_raster(tmp_path / "image.tif", rgba, photometric="RGB", alpha="YES")
    home.mkdir()
    command = [sys.executable, "-m", "cubemap", "run", written(job, tmp_path), "--workers", "2"]
    environment = os.environ | {"HOME": str(home)}

    first = psutil.Popen(command, env=environment)
    while not any(tmp_path.glob("out/.cubemap/network/*/unet/checkpoint.pt")):
        assert first.poll() is None
        time.sleep(0.05)
    family = [first, *first.children(recursive=True)]
    sockets = [each for process in family for each in process.net_connections()]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    first.wait()
    subprocess.run(command, env=environment, check=True)

    training = cubemap.load_model(tmp_path / "out/model").card.training
    assert len(training["trainers"]) == 2
    assert 1 <= training["resumed_after_epoch"] < len(training["curves"]["training_loss"])
    mapped, seen = read_band(tmp_path / "out/map.tif"), alpha[0] > 0
    np.testing.assert_array_equal(mapped != 255, seen)
    assert np.mean((mapped == classes)[seen]) > 0.95
    assert not any(tmp_path.glob("out/.cubemap/network/**/checkpoint.pt"))
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert not any(home.iterdir())


def test_trainers_and_actors_wait_for_the_node_with_gpus_and_land_on_it(tmp_path):
    job = stripes_job(tmp_path, epochs=1) | {"resources": {"gpus": 1}}
    command = [sys.executable, "-m", "tests.models.networks.late_gpu", written(job, tmp_path)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert found["trainers"] == found["classifiers"] == [found["gpu_node"]]
    training = cubemap.load_model(tmp_path / "out/model").card.training
    assert [each["gpus"] for each in training["trainers"]] == [1]
