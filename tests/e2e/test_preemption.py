"""Teams, borrowing and preemption, with real processes."""

import json
import sys
import time

import pytest

from tests.node.pods import train_job
from tests.shed import eventually, is_alive
from trainshed.api import keys
from trainshed.controllers import teams

FOREVER = "while :; do sleep 0.05; done"
SAVES_ON_TERM = f"""
    d=$TRAINSHED_CHECKPOINT_DIR
    [ -e $d/saved$RANK ] && {{ echo resumed; exit 0; }}
    trap 'touch $d/saved$RANK; exit 0' TERM
    echo $$ > up$RANK; {FOREVER}"""


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def queue_use(shed):
    return {queue["name"]: (queue["used_gpus"], queue["borrowed_gpus"]) for queue in shed.json("queues")}


def test_an_owner_takes_its_gpus_back_and_a_borrower_that_exits_0_is_requeued(shed):
    shed("queue", "create", "vision", "--gpus", 4)
    shed("queue", "create", "speech", "--gpus", 4)
    shed.submit("borrower", SAVES_ON_TERM, "--queue", "vision", "--gpus", 8)
    shed.read("up0")
    assert queue_use(shed)["vision"] == (8, 4)

    shed.submit("owner", until("go"), "--queue", "speech", "--gpus", 4)

    shed.until("owner", "Running")
    shed.until("borrower", "Queued", preemptions=1, exit_code=None)
    assert "owner" in shed("why", "borrower").stdout
    shed.touch("go")
    shed.until("borrower", "Succeeded", preemptions=1, retries=0)
    assert shed("logs", "borrower").stdout.endswith("resumed\n")


def test_a_dry_run_previews_a_job_in_the_queue_that_comes_with_it(shed):
    shed.submit("guest", FOREVER, "--gpus", 8)
    shed.until("guest", "Running")
    job = train_job("vit", "plain", command=["true"], resourcesPerNode={"limits": {keys.GPU: 4}})
    job["metadata"]["labels"] = {keys.QUEUE_NAME: "vision"}
    text = json.dumps(
        {
            "apiVersion": "v1",
            "kind": "List",
            "items": [teams.cluster_queue("vision", 4), teams.local_queue("vision", "default"), job],
        }
    )

    results = json.loads(shed("apply", "--dry-run", "-o", "json", "-f", "-", input=text).stdout)

    assert (results[-1]["preview"]["starts"], results[-1]["preview"]["preempts"]) == (True, ["guest"])
    assert queue_use(shed) == {"default": (8, 8)}
    shed.until("guest", "Running", preemptions=0)


def test_the_default_queue_only_borrows(shed):
    shed("queue", "create", "vision", "--gpus", 2)
    shed.submit("guest", FOREVER, "--gpus", 8, "--priority", "high")
    shed.until("guest", "Running")

    shed("run", "--queue", "vision", "--gpus", 2, "--priority", "low", "--", "true")

    assert shed.job("guest")["preemptions"] == 1


def test_a_victim_goes_back_to_its_old_place(shed):
    shed.submit("first", "echo first >> order; [ $TRAINSHED_ATTEMPT = 1 ] || sleep 600", "--gpus", 8)
    shed.read("order")
    shed.submit("second", "echo second >> order", "--gpus", 8)

    shed.submit("urgent", "echo urgent >> order", "--gpus", 8, "--priority", "high")

    shed("wait", "second")
    assert shed.read("order").split() == ["first", "urgent", "first", "second"]


def test_s1_freed_gpus_stay_held_for_the_preemptor(shed):
    shed.submit("quick", FOREVER, "--gpus", 4)
    shed.submit("slow", f"trap '{until('let-go')}; exit 0' TERM; echo > up; {FOREVER}", "--gpus", 4, "--grace", "5m")
    shed.read("up")
    shed.submit("big", until("go"), "--gpus", 8, "--priority", "high")
    shed.until("quick", "Queued", preemptions=1)

    shed.submit("newcomer", "true", "--gpus", 1)
    eventually(lambda: shed.job("newcomer")["message"])

    assert [shed.job(name)["state"] for name in ("quick", "slow", "big", "newcomer")] == [
        *("Queued", "Stopping", "Queued", "Queued")
    ]
    shed.touch("let-go")
    shed.until("big", "Running")
    assert [len(shed.job(name)["attempts"]) for name in ("quick", "slow", "newcomer")] == [1, 1, 0]


def test_s6_one_gpu_costs_one_victim_however_long_it_takes_to_stop(shed):
    for n in range(8):
        shed.submit(f"small-{n}", f"trap '{until('let-go')}; exit' TERM; echo > up{n}; {FOREVER}", "--gpus", 1)
    for n in range(8):
        shed.read(f"up{n}")
    shed.submit("urgent", FOREVER, "--gpus", 1, "--priority", "high")
    for _ in range(5):
        shed("run", "--", "true")

    shed.touch("let-go")

    shed.until("urgent", "Running")
    assert sum(job["preemptions"] for job in shed.json("jobs")) == 1


def test_a_cancelled_job_that_is_still_stopping_cannot_be_released(shed):
    shed.submit("leaving", f"trap '' TERM; echo > up; {until('go')}")
    shed.read("up")
    shed("hold", "leaving")
    shed("cancel", "leaving")

    assert "was cancelled, which cannot be undone" in shed("release", "leaving", code=1).stderr
    shed.touch("go")
    shed.until("leaving", "Cancelled")


def test_s6_nobody_is_evicted_for_room_that_a_cancelled_job_is_leaving(shed):
    shed.submit("leaving", f"trap '' TERM; echo > up; {until('go')}", "--gpus", 4)
    shed.read("up")
    shed.submit("bystander", FOREVER, "--gpus", 4, "--priority", "low")
    shed.until("bystander", "Running")
    shed("cancel", "leaving")
    shed.until("leaving", "Stopping")

    shed.submit("urgent", "true", "--gpus", 4, "--priority", "high")

    assert "It starts as soon as leaving has stopped." in shed("why", "urgent").stdout
    shed.touch("go")
    shed.until("urgent", "Succeeded")
    shed.until("bystander", "Running", preemptions=0)


def test_s7_a_gang_is_evicted_whole(shed):
    shed.submit("gang", SAVES_ON_TERM, "--nodes", 4, "--gpus", 2)
    ranks = [shed.read(f"up{rank}") for rank in range(4)]

    shed.submit("urgent", until("go"), "--gpus", 1, "--priority", "high")

    shed.until("urgent", "Running")
    assert not any(map(is_alive, ranks))
    assert queue_use(shed)["default"][0] == 1
    shed.touch("go")
    shed("wait", "gang")
    assert shed("logs", "gang").stdout.count("resumed") == 4


def test_s12_a_preemption_spends_no_retry_and_waiting_spends_no_time(shed):
    shed.submit("limited", FOREVER, "--gpus", 8, "--time", "16s")
    eventually(lambda: shed.job("limited")["run_time_s"] > 6)

    shed("run", "--gpus", 8, "--priority", "high", "--", "sleep", 11)

    job = shed.until("limited", "Failed", preemptions=1, retries=0)
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["Preempted", "TimedOut"]
    # Each attempt is counted in whole seconds. Counting the wait would give about 7, and starting afresh over 22.
    assert 14 <= job["run_time_s"] < 20


def test_p2_a_job_that_ignores_sigterm_is_killed_after_its_grace(shed):
    shed.submit("deaf", f"trap '' TERM; echo $$ > up; {FOREVER}", "--gpus", 8, "--grace", "2s")
    pid, start = shed.read("up"), time.monotonic()

    shed("run", "--gpus", 8, "--priority", "high", "--", "sh", "-c", f"! kill -0 {pid}")

    assert time.monotonic() - start >= 2


def test_a_script_under_a_shell_wrapper_is_signalled_and_has_its_grace(shed):
    (shed.folder / "train.py").write_text(
        "import signal, sys, time\n"
        "def save(*_):\n    time.sleep(3); print('saved'); sys.exit(0)\n"
        "signal.signal(signal.SIGTERM, save); print(file=open('up', 'w'), flush=True); time.sleep(600)\n"
    )
    shed.submit("wrapped", f"{sys.executable} train.py; echo never")
    shed.read("up")

    shed("hold", "wrapped")

    shed.until("wrapped", "Held")
    assert shed("logs", "wrapped").stdout == "saved\n"


def test_a_job_that_lets_its_notice_pass_is_signalled_only_then(shed):
    (shed.folder / "train.py").write_text(
        "import os, signal, time\nfrom trainshed import training\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('signalled'))\n"
        "while not training.should_stop():\n    training.checkpoint_saved(); time.sleep(0.05)\n"
        "print('noticed'); time.sleep(600)\n"
    )
    shed("run", "-d", "--name", "dawdler", "--grace", "3s", "--", "python", "train.py")
    eventually(lambda: any(attempt["checkpoint_saved"] for attempt in shed.job("dawdler")["attempts"]))
    start = time.monotonic()

    shed("hold", "dawdler")

    shed.until("dawdler", "Held")
    assert time.monotonic() - start >= 3
    assert shed("logs", "dawdler").stdout == "noticed\nsignalled\n"


def test_a_queues_guarantee_can_change_but_never_exceed_the_machine(shed):
    shed("queue", "create", "vision", "--gpus", 6)

    assert "more than the 2 left" in shed("queue", "create", "speech", "--gpus", 3, code=1).stderr
    assert "already exists" in shed("queue", "create", "vision", "--gpus", 1, code=1).stderr
    assert "more than the 8 left" in shed("queue", "set", "vision", "--gpus", 9, code=1).stderr
    shed("queue", "set", "vision", "--gpus", 5)
    shed("queue", "create", "speech", "--gpus", 3)
    assert {q["name"]: q["guaranteed_gpus"] for q in shed.json("queues")} == {"default": 0, "speech": 3, "vision": 5}


@pytest.mark.parametrize("ending", ["cancel", "finish"])
def test_a_queue_is_deleted_only_once_empty_and_its_gpus_return_to_all(shed, ending):
    shed("queue", "create", "vision", "--gpus", 8)
    shed.submit("last", until("go"), "--queue", "vision")
    assert "still has jobs (last)" in shed("queue", "delete", "vision", code=1).stderr

    shed("cancel", "last") if ending == "cancel" else shed.touch("go")
    shed("wait", "last", code=None)
    shed("queue", "delete", "vision")

    shed("run", "--gpus", 8, "--", "true")
    assert list(queue_use(shed)) == ["default"]
