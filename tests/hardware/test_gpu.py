"""On a real NVIDIA GPU. The machine's GPUs must be idle, and a job's `python` must have PyTorch for CUDA."""

import os
import re
import shutil
import subprocess

import pytest

from tests.shed import eventually, opened
from trainshed import training

HOLD = "import time, torch; held = torch.ones(1 << 28, device='cuda'); print('holding', flush=True); time.sleep(600)"
TRAIN = """
import os, torch, torch.distributed as dist, training

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
saved = training.checkpoint_dir() / "steps.pt"
steps = torch.load(saved) if saved.exists() else torch.zeros(1, device="cuda")
print("from step", int(steps), flush=True)
most = torch.empty(torch.cuda.mem_get_info()[1] * 3 // 4, dtype=torch.uint8, device="cuda")
while not training.should_stop() and not training.attempt():
    steps += 1
    dist.all_reduce(steps, dist.ReduceOp.MAX)
    if steps == 10:
        print("training", flush=True)
torch.save(steps, saved)
training.checkpoint_saved()
print("to step", int(steps))
dist.destroy_process_group()
"""


def smi(query):
    command = ["nvidia-smi", query, "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture
def card():
    return smi("--query-gpu=uuid")[0]


def until_said(shed, name, words):
    eventually(lambda: words in shed("logs", name, code=None).stdout, f"{name} to say {words}")


def test_a_job_gets_the_card_that_was_found_and_one_that_asks_for_none_sees_none(unstarted):
    cards = smi("--query-gpu=uuid")
    seen = "from torch.cuda import *\nfor n in range(device_count()): print(f'GPU-{get_device_properties(n).uuid}')"

    assert sorted(unstarted("run", "--gpus", len(cards), "--", "python", "-c", seen).stdout.split()) == sorted(cards)
    assert unstarted("run", "--gpus", 0, "--", "python", "-c", seen).stdout.split() == []
    (node,) = unstarted.json("nodes")
    assert [device["id"] for device in node["devices"]] == cards


def test_a_preempted_nccl_job_frees_its_memory_first_and_resumes_from_its_checkpoint(unstarted):
    shed = unstarted.serve("--gpus", 1)
    (shed.folder / "train.py").write_text(TRAIN)
    shutil.copy(training.__file__, shed.folder)
    shed("run", "-d", "--name", "long", "--gpus", 1, "--", "torchrun", "train.py")
    until_said(shed, "long", "training")

    most = "import torch; torch.empty(torch.cuda.mem_get_info()[1] * 3 // 4, dtype=torch.uint8, device='cuda')"
    shed("run", "--priority", "high", "--gpus", 1, "--", "python", "-c", most)

    shed.until("long", "Succeeded", preemptions=1, retries=0)
    first, saved, resumed, _ = map(int, re.findall(r"step (\d+)", shed("logs", "long").stdout))
    assert first == 0 and resumed == saved >= 10


def test_a_job_that_is_killed_on_the_card_hands_it_on_with_no_process_left(unstarted):
    shed = unstarted.serve("--gpus", 1)
    deaf = f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); {HOLD}"
    shed("run", "-d", "--name", "deaf", "--gpus", 1, "--grace", "1s", "--", "python", "-c", deaf)
    until_said(shed, "deaf", "holding")
    assert len(smi("--query-compute-apps=pid")) == 1

    listing = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    assert shed("run", "--priority", "high", "--gpus", 1, "--", *listing).stdout.split() == []


def test_a_card_that_an_outsider_computes_on_is_skipped_until_it_leaves(unstarted, card):
    shed = unstarted.serve("--gpus", 1)
    python, env = shutil.which("python", path=shed.env["PATH"]), os.environ | {"CUDA_VISIBLE_DEVICES": card}
    with subprocess.Popen([python, "-c", HOLD], env=env, stdout=subprocess.PIPE) as outsider:
        try:
            outsider.stdout.readline()
            shed.submit("waiter", "true", "--gpus", 1)
            eventually(lambda: f"GPU {card} is busy with process {outsider.pid}" in shed("nodes").stdout)
            assert (shed.job("waiter")["state"], outsider.poll()) == ("Queued", None)
        finally:
            outsider.kill()

    shed.until("waiter", "Succeeded", retries=0)


def test_a_job_keeps_its_card_through_its_servers_death_and_from_a_second_server(tmp_path):
    with opened(tmp_path / "a") as first, opened(tmp_path / "b") as second:
        first.serve("--gpus", 1)("run", "-d", "--name", "holder", "--gpus", 1, "--", "python", "-c", HOLD)
        until_said(first, "holder", "holding")
        first.kill()

        second.serve("--gpus", 1).submit("waiter", "true", "--gpus", 1)
        eventually(lambda: "another Trainshed server" in second("nodes").stdout)
        assert second.job("waiter")["state"] == "Queued"
        first.serve("--gpus", 1).until("holder", "Running", retries=0)
        assert "busy" not in first("nodes").stdout

        first("cancel", "holder")
        second.until("waiter", "Succeeded", retries=0)
