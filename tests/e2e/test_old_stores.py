"""A store from each released format, which every later release must open whole. Never rewrite one."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["format-1.db", "format-2.db"])
def test_it_opens_with_its_queues_history_and_accounts_and_its_held_job_goes_on(unstarted, name):
    unstarted.home.mkdir()
    shutil.copy(Path(__file__).parent / "stores" / name, unstarted.home / "store.db")

    shed = unstarted.serve("--gpus", 8, "--keep", 0)

    fields = ("name", "queue", "state", "exit_code", "retries", "preemptions")
    assert [tuple(job[field] for field in fields) for job in shed.json("jobs")] == [
        ("done", "vision", "Succeeded", 0, 0, 0),
        ("failed", "default", "Failed", 1, 1, 0),
        ("held", "vision", "Held", None, 0, 1),
        ("urgent", "vision", "Succeeded", 0, 0, 0),
    ]
    assert {queue["name"]: queue["guaranteed_gpus"] for queue in shed.json("queues")} == {"default": 0, "vision": 4}
    assert [row["queue"] for row in shed.json("usage", "--since", "2020-01-01")] == ["default", "vision"]
    shed("release", "held")
    job = shed.until("held", "Succeeded")
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["Preempted", "Held", "Succeeded"]
