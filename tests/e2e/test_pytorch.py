"""Real PyTorch under torchrun."""

import re

from tests.shed import ROOT, eventually

DIGITS = ROOT / "examples" / "digits.py"


def test_preempted_and_resumed_training_ends_with_the_weights_of_an_uninterrupted_run(shed):
    gang = ("--nodes", 2, "--gpus", 1)
    shed("queue", "create", "owner", "--gpus", 8)
    shed("run", "-d", "--name", "stopped", *gang, "--", "torchrun", DIGITS, "--steps", 200, "--pause", 0.04)
    eventually(lambda: shed.job("stopped")["progress"], timeout=120)

    shed("run", "--queue", "owner", "--gpus", 8, "--", "true")
    shed("wait", "stopped")
    straight = shed("run", *gang, "--", "torchrun", DIGITS, "--steps", 200).stdout

    resumed = shed("logs", "stopped").stdout
    saved_at = re.search(r"saved a checkpoint at step (\d+)", resumed)[1]
    assert 50 <= int(saved_at) < 200
    assert f"resuming at step {saved_at} on 2 ranks" in resumed
    assert re.search(r"weights \w{16}", resumed)[0] == re.search(r"weights \w{16}", straight)[0]


def test_a_failure_under_torchrun_shows_the_scripts_own_last_lines(shed):
    (shed.folder / "train.py").write_text("raise RuntimeError('the loss is NaN')\n")

    said = shed("run", "--", "torchrun", "train.py", code=1).stderr

    assert "| RuntimeError: the loss is NaN" in said
