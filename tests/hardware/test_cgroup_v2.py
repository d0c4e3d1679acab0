"""On a kernel with cgroup v2 alone, as root."""

import os
import sys
from pathlib import Path

import pytest

from tests.node.pods import job
from tests.shed import eventually, is_alive, opened
from trainshed.node import cgroups

ROOT = Path("/sys/fs/cgroup")


@pytest.fixture
def shed(tmp_path):
    """A server with a cgroup to itself, as systemd's `Delegate=` would give it."""
    (ROOT / "cgroup.subtree_control").write_text("+cpu +memory")
    unit = ROOT / f"trainshed-test-{os.getpid()}"
    unit.mkdir()
    try:
        with opened(tmp_path) as shed:
            shed.prefix = ["sh", "-c", f'echo 0 > {unit}/cgroup.procs && exec "$@"', "-"]
            shed.serve("--gpus", 0)
            shed.prefix = []
            yield shed
    finally:
        eventually(lambda: cgroups.remove([unit]) or not unit.exists(), "its processes to go")


def test_a_job_is_held_to_its_memory_and_told_so(shed):
    hog = ["--", sys.executable, "-c", "b'x' * (200 << 20)"]

    shed("run", "--memory", "400Mi", *hog)
    assert "ran out of memory" in shed("run", "--memory", "64Mi", *hog, code=137).stderr


def test_a_job_is_held_to_its_cpu(shed):
    spin = "import os; a = os.times()\nwhile (b := os.times()).user < a.user + 0.3: pass\nprint(b.elapsed - a.elapsed)"
    spinner = {"name": "main", "command": [sys.executable, "-S", "-c", spin], "resources": {"limits": {"cpu": "100m"}}}

    shed.apply(job("spinner", spinner))

    shed.until("spinner", "Succeeded")
    assert float(shed("logs", "spinner").stdout) > 2


def test_the_cgroup_finds_a_process_that_hid_from_a_killed_supervisor(shed):
    shed.submit("hider", "(env -i setsid sleep 600 & echo $! $PPID > hidden); sleep 600")
    hidden, supervisor = map(int, shed.read("hidden").split())
    shed.until("hider", "Running")

    os.kill(supervisor, 9)

    shed.until("hider", "Failed", outcome="Lost")
    eventually(lambda: not is_alive(hidden))
