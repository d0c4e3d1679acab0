"""In a file of its own, because it mostly waits, and files run side by side."""

import re

from tests.shed import eventually

SLOW_SAVER = """
import sys, time
import torch.distributed as dist
from trainshed import training

if training.attempt():
    sys.exit(print("found", sorted(path.name for path in training.checkpoint_dir().iterdir())))
dist.init_process_group("gloo")
step = 0
while not training.should_stop():
    step += 1
    training.report_progress(step, 10**6)
    time.sleep(0.01 * (1 + dist.get_rank()))
print("stopped at step", step)
time.sleep(45)
(training.checkpoint_dir() / f"rank{dist.get_rank()}").touch()
"""


def test_45_seconds_of_checkpointing_under_torchrun_complete_and_all_ranks_stop_at_one_step(shed):
    (shed.folder / "train.py").write_text(SLOW_SAVER)
    shed("run", "-d", "--name", "slow", "--nodes", 2, "--gpus", 1, "--grace", "2m", "--", "torchrun", "train.py")
    eventually(lambda: shed.job("slow")["progress"], timeout=120)

    shed("run", "--gpus", 8, "--priority", "high", "--", "true")
    shed("wait", "slow")

    log = shed("logs", "slow").stdout
    first, second = re.findall(r"stopped at step (\d+)", log)
    assert first == second
    assert log.count("found ['rank0', 'rank1']") == 2
