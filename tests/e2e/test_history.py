"""What a server's jobs report decides victims and estimates, and its history can be replayed."""

import json
import sys

import yaml

from tests.shed import eventually
from tests.simulator.builders import manifests


def test_a_reported_checkpoint_chooses_the_victim_and_the_history_replays(shed, tmp_path):
    shed("queue", "create", "owner", "--gpus", 8)
    saving = "from trainshed import training; import time; training.checkpoint_saved(); time.sleep(600)"
    shed("run", "-d", "--name", "saver", "--gpus", 1, "--grace", "1s", "--", sys.executable, "-c", saving)
    eventually(lambda: [a for a in shed.json("why", "saver")["attempts"] if a["checkpoint_saved"]])
    eventually(lambda: shed.job("saver")["run_time_s"] > 1)  # Kueue tells who is newest by whole seconds.
    shed.submit("newest", "sleep 600", "--gpus", 7, "--time", "1h")
    shed.until("newest", "Running")

    shed.submit("mine", "sleep 600", "--gpus", 1, "--queue", "owner")

    shed.until("mine", "Running")
    assert "lost the least work" in shed.until("saver", "Queued", preemptions=1)["attempts"][0]["message"]
    assert "Estimated start: in " in shed("why", "saver").stdout
    assert [job["name"] for job in shed.json("jobs") if job["estimated_start"]] == ["saver"]

    (tmp_path / "history.csv").write_text(shed("jobs", "-o", "csv").stdout)
    (tmp_path / "site.yaml").write_text(yaml.safe_dump_all(manifests([8], default=0, owner=8)))
    replayed = shed("simulate", tmp_path / "history.csv", "-f", tmp_path / "site.yaml", "-o", "json")
    assert json.loads(replayed.stdout)["jobs_finished"] == 3
