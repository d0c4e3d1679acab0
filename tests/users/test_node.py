"""Limits, GPUs that are not fit to hand out, and output without end."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.node.pods import container, job
from tests.shed import eventually, is_alive
from tests.users.box import need
from trainshed.api import keys
from trainshed.files import replace_file
from trainshed.node import cgroups, logfile

_PTRACE_DETACH, _PTRACE_SEIZE, _STOP_AT_EXIT = 17, 0x4206, 0x40


def unavailable(api):
    (node,) = api.get("/trainshed/v1/nodes").json()
    return {device["id"]: device["unavailable"] for device in node["devices"] if device["unavailable"]}


def report_of(shed, name):
    (pod,) = shed.job(name)["attempts"][0]["pods"]
    return json.loads((shed.home / "pods" / pod["uid"] / "report.json").read_text())


@pytest.fixture
def limited(box):
    (node,) = box.api("bob").http.get("/trainshed/v1/nodes").json()
    need(node["enforced"] == ["cpu", "memory"], "cgroups that can be written")
    assert node["advisory"] == ["gpu"]
    return box


def test_a_job_is_held_to_its_memory_and_told_so(limited):
    hog = ["--", sys.executable, "-c", "b'x' * (200 << 20)"]

    ended = limited.bob("run", "--name", "hog", "--memory", "64Mi", *hog, code=137)

    assert "ran out of memory" in ended.stderr
    made = report_of(limited.root, "hog")["cgroups"]
    assert made
    assert not any(map(os.path.exists, made))


def test_a_job_is_held_to_its_cpu(limited):
    spin = (
        "import time; start = time.monotonic()\nwhile time.process_time() < 0.3: pass\nprint(time.monotonic() - start)"
    )
    spinner = {"name": "main", "command": [sys.executable, "-S", "-c", spin], "resources": {"limits": {"cpu": "100m"}}}

    (seconds,) = limited.api("bob").run(job("spinner", spinner))

    assert float(seconds) > 2


def test_the_cgroup_finds_a_process_that_hid_from_a_killed_supervisor(limited):
    pids = limited.bob.folder / "hidden"
    limited.api("bob").create(job("hider", container(f"(env -i setsid sleep 600 & echo $! $PPID > {pids}); sleep 600")))
    hidden, supervisor = map(int, limited.bob.read("hidden").split())
    limited.root.until("hider", "Running")

    os.kill(supervisor, 9)

    limited.root.until("hider", "Failed", outcome="Lost")
    assert not is_alive(hidden)
    assert not any(map(os.path.exists, report_of(limited.root, "hider")["cgroups"]))


def test_version_2_limits_are_written_beside_the_servers_own_cgroup(tmp_path):
    """Against plain files: it shows what is written where, and not what a kernel makes of it."""
    unit = tmp_path / "fs" / "trainshed.service"
    (unit / cgroups.LEAF).mkdir(parents=True)
    for name, text in {"controllers": "cpu io memory", "procs": "", "type": "domain"}.items():
        (unit / f"cgroup.{name}").write_text(text)
    (tmp_path / "cgroup").write_text(f"0::/trainshed.service/{cgroups.LEAF}\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 / {tmp_path / 'fs'} rw shared:4 - cgroup2 cgroup2 rw\n")

    found = cgroups.Cgroups.find(tmp_path)
    found.child("pod", cgroups.Limits(1 << 30, 1500, 1500)).create()

    assert (unit / "cgroup.subtree_control").read_text() == "+memory +cpu"
    written = {path.name: path.read_text() for path in (unit / "trainshed-pod").iterdir()}
    assert written == {
        "memory.max": "1073741824",
        "memory.swap.max": "0",
        "cpu.max": "150000 100000",
        "cpu.weight": "150",
    }


def test_p4_a_gpu_that_is_busy_or_unhealthy_is_skipped_and_reported(unstarted, cards, tmp_path):
    (first, second), env = cards
    unstarted.env |= env
    api = unstarted.serve().api()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outsider:
        replace_file(tmp_path / first, json.dumps({"pids": [outsider.pid]}).encode())

        unstarted.submit("one", "echo $CUDA_VISIBLE_DEVICES > one; sleep 600", "--gpus", 1)
        assert unstarted.read("one") == second
        eventually(lambda: f"GPU {first} is busy with process {outsider.pid}" in unstarted("nodes").stdout)
        unstarted.submit("two", "echo $CUDA_VISIBLE_DEVICES > two; sleep 600", "--gpus", 1)
        assert unstarted.job("two")["state"] == "Queued"
        assert outsider.poll() is None
        replace_file(tmp_path / first, json.dumps({"ecc": 1, "pids": [outsider.pid]}).encode())

    eventually(lambda: "needs a reset" in unavailable(api)[first])
    replace_file(tmp_path / first, b'{"lost": true}')
    eventually(lambda: unavailable(api) == {first: "unhealthy: GPU is lost"})
    (tmp_path / first).unlink()
    assert unstarted.read("two") == first


def test_a_gpu_that_an_outsider_takes_between_two_looks_is_never_said_to_be_another_servers(unstarted, cards, tmp_path):
    uuids, env = cards
    unstarted.env |= env
    api, said = unstarted.serve().api(), {}
    with api.stream("GET", "/api/v1/nodes", params={"watch": "true"}) as watch:
        for card in uuids:
            replace_file(tmp_path / card, json.dumps({"pids": [os.getpid()]}).encode())
        doc = job("late", container("true", resources={"limits": {keys.GPU: 2}}))
        api.post("/apis/batch/v1/namespaces/default/jobs", json=doc).raise_for_status()

        events = map(json.loads, watch.iter_lines())
        while not said:
            said = json.loads(next(events)["object"]["metadata"]["annotations"].get(keys.UNAVAILABLE_DEVICES, "{}"))

    assert all(reason.startswith(f"busy with process {os.getpid()}") for reason in said.values()), said


@contextmanager
def unkillable(pid):
    """A traced process stops on its way out, even after SIGKILL, until its tracer lets go."""
    ptrace = ctypes.CDLL(None).ptrace
    need(ptrace(_PTRACE_SEIZE, pid, None, ctypes.c_void_p(_STOP_AT_EXIT)) == 0, "the right to trace a process")
    try:
        yield
    finally:
        ptrace(_PTRACE_DETACH, pid, None, None)


def test_p2_a_process_that_survives_sigkill_fences_its_gpu_alone(unstarted):
    shed = unstarted.serve("--gpus", 2)
    script = "trap '' TERM; echo $$ $CUDA_VISIBLE_DEVICES > rank$PET_NODE_RANK; exec sleep 600"
    shed.submit("stuck", script, "--nodes", 2, "--gpus", 1, "--grace", "0")
    (stuck, fenced), (deaf, freed) = (shed.read(f"rank{rank}").split() for rank in (0, 1))

    with unkillable(int(stuck)):
        shed("cancel", "stuck")
        for name in ("next", "last"):
            shed.submit(name, f"echo $CUDA_VISIBLE_DEVICES > {name}; sleep 600", "--gpus", 1)
        assert shed.read("next") == freed
        assert not is_alive(deaf)
        shed.kill()
        api = shed.serve("--gpus", 2).api()
        assert "job stuck, which survived SIGKILL" in unavailable(api)[fenced]
        assert (shed.job("stuck")["state"], shed.job("last")["state"]) == ("Cancelled", "Queued")
        assert api.get("/trainshed/v1/queues").json()[0]["used_gpus"] == 1

    assert shed.read("last") == fenced


def test_p7_endless_output_harms_nobody(box):
    api, flood = box.api("ada"), r"tr '\0' '\377' < /dev/zero | head -c 400M"
    script = f"echo first; until [ -e {box.ada.folder}/go ]; do sleep 0.05; done; {flood}; echo; echo last"
    api.create(doc := job("flood", container(script)))
    (pod,) = box.root.until("flood", "Running")["attempts"][0]["pods"]
    url, follow = f"/api/v1/namespaces/default/pods/{pod['name']}/log", {"follow": "true"}
    server = psutil.Process(box.root.server_pid())
    before = server.memory_info().rss

    with api.http.stream("GET", url, params=follow), api.http.stream("GET", url, params=follow) as healthy:
        with api.http.stream("GET", url, params=follow):
            chunks = healthy.iter_raw()
            assert next(chunks) == b"first\n"
            box.ada.touch("go")
            next(chunks)
        ending = b""
        for chunk in chunks:
            ending = (ending + chunk)[-10:]
        assert server.memory_info().rss - before < 50 << 20

    assert ending.endswith(b"\xff\nlast\n")
    box.root.until("flood", "Succeeded")
    kept = sum(path.stat().st_size for path in Path(box.root.home, "pods", pod["uid"]).glob("main.log/*"))
    assert kept < (logfile.SEGMENTS_KEPT + 1) * logfile.SEGMENT_BYTES + (1 << 20)
    api.delete(doc)


def test_finished_jobs_go_in_time_and_checkpoints_stay(unstarted):
    shed = unstarted.serve("--keep", "1s")
    api = shed.api()
    shed.submit("running", "sleep 600")
    shed.submit("saver", "touch $TRAINSHED_CHECKPOINT_DIR/model")
    shed.submit("idler", "true")

    eventually(lambda: [row["name"] for row in api.get("/trainshed/v1/jobs").json()] == ["running"])

    eventually(lambda: len(list(shed.home.glob("pods/*"))) == 1, "their logs to go")
    running, saver = shed.json("checkpoints")
    assert os.listdir(saver["path"]) == ["model"]
    assert "has not ended" in shed("checkpoints", "delete", running["name"], code=1).stderr
