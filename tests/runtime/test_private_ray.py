"""The Ray that the command starts, watched from outside."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.scenes import two_crop_job

# Loaded by every Python process of the run. It records and stops any step towards another host.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", os.uname().nodename):
        with open(os.environ["CONTACTS"], "a") as log:
            print(host, *sys.argv, file=log)
        raise OSError(f"{host} is not this machine")

sys.addaudithook(guard)
"""


class Watched:
    """`cubemap run` with an empty home, and none of the settings that would quieten Ray."""

    def __init__(self, folder, scratch):
        self.home, self.scratch, self.contacts = folder / "home", scratch, folder / "contacts"
        self.home.mkdir()
        (folder / "sitecustomize.py").write_text(GUARD)
        (folder / "job.yaml").write_text(json.dumps(two_crop_job(folder)))
        own = {
            "HOME": self.home,
            "TMPDIR": scratch,
            "PYTHONPATH": folder,
            "CONTACTS": self.contacts,
        }
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "cubemap", "run", folder / "job.yaml"],
            env=inherited | {key: str(value) for key, value in own.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.children, self.addresses = {}, set()

    def watch(self, until=lambda: False):
        while self.process.poll() is None and not until():
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    self.children[child] = child.name()
                for each in [psutil.Process(self.process.pid), *filter(is_alive, self.children)]:
                    for socket in each.net_connections():
                        self.addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}
            time.sleep(0.1)

    def survivors(self):
        return [self.children[child] for child in filter(is_alive, self.children)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def watched(tmp_path, short_tmp_path):
    return Watched(tmp_path, short_tmp_path)


def test_it_stays_on_loopback_and_leaves_nothing_behind(watched, tmp_path):
    watched.watch()
    out, log = watched.process.communicate()
    assert watched.process.returncode == 0, log
    assert out == f"{tmp_path / 'out'}\n"
    for stage in ("cube", "prepare", "train", "classify", "assess", "publish"):
        assert any(line.startswith(stage) for line in log.splitlines()), log
    assert "\x1b" not in log and "\r" not in log
    assert "raylet" in watched.children.values()
    assert watched.addresses
    for address in watched.addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    assert not watched.contacts.exists(), watched.contacts.read_text()
    assert watched.survivors() == []
    assert list(watched.home.iterdir()) == list(watched.scratch.iterdir()) == []


@pytest.mark.parametrize("running", ["gcs_server", "ray::"])
def test_it_is_gone_after_ctrl_c(watched, tmp_path, running):
    watched.watch(until=lambda: any(name.startswith(running) for name in watched.children.values()))
    os.killpg(watched.process.pid, signal.SIGINT)
    watched.watch()
    _, log = watched.process.communicate()
    assert watched.process.returncode == 130, log
    assert "Traceback" not in log
    assert watched.survivors() == []
    assert not (tmp_path / "out" / "map.tif").exists()
