"""The server is killed, and jobs do not notice."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
from msgspec.structs import replace

from tests.node import pods
from tests.shed import eventually, is_alive, opened
from trainshed.api import keys
from trainshed.api.kinds import CLUSTER_QUEUE, POD, TRAIN_JOB, WORKLOAD
from trainshed.api.objects import seconds_of, timestamp, with_annotations
from trainshed.api.record import record_of, with_record
from trainshed.cluster.database import Database
from trainshed.cluster.store import Store
from trainshed.translate import status

OPTIONS = ("--gpus", 8, "--cpus", 16)


def counted(name, rest):
    """A script that notes each of its starts."""
    return f"echo $$ >> {name}.starts; {rest}"


def until(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


def starts(shed, name):
    return shed.read(f"{name}.starts").split()


@contextmanager
def stored(shed):
    """Write to a dead server's store, as if it had done so just before it died."""
    store = Store(shed.home / "store.db")
    yield store

    async def commit():
        writer = asyncio.create_task(store.run())
        await store.durable()
        writer.cancel()

    asyncio.run(commit())
    store.close()


def test_r1_jobs_are_adopted_with_their_logs_and_true_exit_codes(shed):
    shed.submit(
        "lives", counted("lives", f"echo before; {until('dead')}; echo during; {until('go')}; echo after"), "--gpus", 4
    )
    shed.submit("dies", counted("dies", f"{until('dead')}; echo bye; exit 3"), "--gpus", 4)
    shed.submit("waits", counted("waits", "true"), "--gpus", 8)
    (dying,), _ = starts(shed, "dies"), starts(shed, "lives")

    shed.kill()
    shed.touch("dead")
    eventually(lambda: not is_alive(dying))

    assert "| bye" in shed("wait", "dies", code=3).stderr
    assert [job["state"] for job in shed.json("jobs")] == ["Running", "Failed", "Queued"]
    assert shed.json("nodes")[0]["gpus"] == 8
    shed.touch("go")
    shed("wait", "waits")
    assert shed("logs", "lives").stdout == "before\nduring\nafter\n"
    assert [len(starts(shed, name)) for name in ("lives", "dies", "waits")] == [1, 1, 1]


def test_an_attached_run_outlasts_a_crash_and_a_stop_and_prints_each_line_once(shed):
    run = shed.spawn("run", "--", "sh", "-c", f"echo one; {until('two')}; echo two; {until('three')}; echo three")
    assert run.stdout.readline() == "one\n"

    shed.kill()
    shed.touch("two")
    assert run.stdout.readline() == "two\n"
    shed("stop")
    eventually(lambda: "was stopped" in run.stderr.readline())
    shed.touch("three")
    shed.serve(*OPTIONS)

    assert (run.stdout.read(), run.wait()) == ("three\n", 0)


def test_r2_a_start_that_was_recorded_and_not_made_is_made_once(shed):
    shed.submit("first", counted("first", "sleep 600"))
    (pid,) = starts(shed, "first")
    shed.until("first", "Running")
    shed.close()  # Ends the job too, and below we remove all sign that it ever started.
    subprocess.run(["rm", "-r", *shed.home.glob("pods/*"), shed.folder / "first.starts"], check=True)
    with stored(shed) as store:
        store.replace_status(POD, store.all(POD)[0] | {"status": {"phase": "Pending"}})

    shed.serve(*OPTIONS).until("first", "Running")

    assert len(starts(shed, "first")) == 1
    assert not is_alive(pid)


def test_r2_a_start_that_was_made_and_not_recorded_is_not_repeated(shed):
    shed.submit("first", counted("first", until("go")))
    shed.until("first", "Running")
    shed.kill()
    with stored(shed) as store:
        store.replace_status(POD, store.all(POD)[0] | {"status": {"phase": "Pending"}})

    shed.serve(*OPTIONS).touch("go")

    shed("wait", "first")
    assert len(starts(shed, "first")) == 1


def test_r2_a_cancel_and_an_eviction_that_were_only_recorded_are_carried_out(shed):
    for name in ("cancelled", "evicted"):
        shed.submit(name, counted(name, "[ $TRAINSHED_ATTEMPT = 1 ] || sleep 600"))
    pids = [starts(shed, name)[0] for name in ("cancelled", "evicted")]
    shed.kill()
    with stored(shed) as store:
        store.replace(TRAIN_JOB, with_annotations(store.get(TRAIN_JOB, "cancelled", "default"), {keys.CANCEL: "true"}))
        victim = store.all(WORKLOAD)[1]
        store.replace_status(WORKLOAD, status.preempted(victim, "another", "InClusterQueue", "why", time.time()))

    shed.serve(*OPTIONS)

    shed.until("cancelled", "Cancelled")
    shed.until("evicted", "Succeeded", preemptions=1)
    assert not any(map(is_alive, pids))


def test_r2_a_job_that_saves_and_exits_0_while_the_server_is_dead_is_still_requeued(shed):
    script = (
        f"[ $TRAINSHED_ATTEMPT = 1 ] && exit; trap 'echo > told; {until('dead')}; exit 0' TERM; echo $$ > up; sleep 600"
    )
    shed.submit("victim", script, "--gpus", 8)
    pid = shed.read("up")
    shed.submit("urgent", counted("urgent", "true"), "--gpus", 8, "--priority", "high")
    shed.read("told")

    shed.kill()
    shed.touch("dead")
    eventually(lambda: not is_alive(pid))

    shed("wait", "victim")
    assert [attempt["outcome"] for attempt in shed.job("victim")["attempts"]] == ["Preempted", "Succeeded"]
    assert len(starts(shed, "urgent")) == 1


def test_r2_killing_the_server_at_random_loses_no_job_and_runs_none_twice(shed):
    chance, count = random.Random(2), 0
    for _ in range(8):
        names = [f"job-{count + n}" for n in range(6)]
        count += len(names)
        shed.apply(*(shell_job(name, f"echo $RANK >> {shed.folder}/{name}; sleep 0.05") for name in names))
        time.sleep(chance.uniform(0, 0.1))
        shed.kill()

    eventually(lambda: [job["state"] for job in shed.json("jobs")] == ["Succeeded"] * count)
    assert [sorted(shed.read(f"job-{n}").split()) for n in range(count)] == [["0", "1"]] * count


def shell_job(name, script):
    trainer = {"command": ["sh", "-c", script], "numNodes": 2, "resourcesPerNode": {"limits": {keys.GPU: 2}}}
    spec = {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer}
    return {"apiVersion": TRAIN_JOB.api_version, "kind": "TrainJob", "metadata": {"name": name}, "spec": spec}


def test_r3_a_second_server_refuses_and_a_successor_reloads(shed):
    shed.submit("runs", counted("runs", "sleep 600"), "--gpus", 8)
    shed.submit("deleted", counted("deleted", "true"), "--gpus", 8)

    assert "already running" in shed("serve", "--gpus", 1, code=75).stderr

    shed("delete", "deleted")
    shed("stop")
    shed("cancel", "runs")
    shed("run", "--gpus", 8, "--", "true")
    assert len(starts(shed, "runs")) == 1
    assert not (shed.folder / "deleted.starts").exists()


def test_r4_jobs_stay_counted_and_cancellable_when_their_queue_went_while_the_server_was_down(shed):
    shed("queue", "create", "vision", "--gpus", 6)
    shed.submit("orphan", "sleep 600", "--queue", "vision", "--gpus", 6)
    shed.until("orphan", "Running")
    shed("stop")
    with closing(sqlite3.connect(shed.home / "store.db")) as database, database:
        database.execute("DELETE FROM objects WHERE kind = ? AND name = 'vision'", (CLUSTER_QUEUE.name,))

    shed.submit("next", "true", "--gpus", 4)

    eventually(lambda: shed.job("next")["message"])
    assert [job["state"] for job in shed.json("jobs")] == ["Running", "Queued"]
    assert "does not exist" in shed("run", "--queue", "vision", "--", "true", code=1).stderr
    shed("cancel", "orphan")
    shed("wait", "next")


def test_r5_submit_times_order_and_the_time_left_survive_a_restart(shed):
    shed.submit("timed", "sleep 600", "--gpus", 8, "--time", "5m")
    for name in ("z-first", "a-second"):
        shed.submit(name, f"echo {name} >> order", "--gpus", 8)
    shed.until("timed", "Running")
    submitted = [job["submitted"] for job in shed.json("jobs")]
    shed.kill()
    with stored(shed) as store:  # All but four seconds of its five minutes have passed.
        workload, began = store.all(WORKLOAD)[0], time.time() - 296
        record = record_of(workload)
        record = replace(record, attempts=(replace(record.attempts[0], started=began),))
        workload = store.replace(WORKLOAD, with_record(workload, record))
        aged = [c | {"lastTransitionTime": timestamp(began)} for c in workload["status"]["conditions"]]
        store.replace_status(WORKLOAD, workload | {"status": workload["status"] | {"conditions": aged}})

    shed("wait", "a-second")

    jobs = shed.json("jobs")
    assert [job["submitted"] for job in jobs] == submitted
    assert jobs[0]["outcome"] == "TimedOut"
    assert seconds_of(jobs[0]["finished"]) >= int(began) + 300
    assert shed.read("order").split() == ["z-first", "a-second"]


def test_r6_a_stranger_with_a_recorded_process_id_is_left_alone_and_the_job_is_lost(shed):
    shed.submit("rebooted", counted("rebooted", "exec sleep 600"))
    job = psutil.Process(int(starts(shed, "rebooted")[0]))
    shed.until("rebooted", "Running")
    shed.kill()
    job.parent().kill()
    job.kill()
    (path,) = shed.home.glob("pods/*/report.json")
    with subprocess.Popen(["sleep", "600"]) as stranger:
        path.write_text(path.read_text().replace(f"/{job.pid}/", f"/{stranger.pid}/"))
        assert f"/{stranger.pid}/" in json.loads(path.read_text())["runs"]["node"]["identity"]

        said = shed("wait", "rebooted", code=1).stderr

        survived = stranger.poll() is None
        stranger.kill()
    assert survived
    assert "rank 0 was lost" in said
    assert shed.job("rebooted")["outcome"] == "Lost"


def test_r6_a_new_job_never_meets_the_logs_or_checkpoints_of_an_old_namesake(shed):
    shed("run", "--name", "same", "--", "sh", "-c", "echo old; touch $TRAINSHED_CHECKPOINT_DIR/old")
    shed("delete", "same")

    shed("run", "--name", "same", "--", "sh", "-c", "echo new; ls $TRAINSHED_CHECKPOINT_DIR")

    assert shed("logs", "same").stdout == "new\n"


def test_a_killed_supervisors_processes_are_ended_before_their_gpus_are_reused(shed):
    shed.submit("bereft", counted("bereft", "setsid sleep 600 & echo $! > child; wait"), "--gpus", 8)
    child = shed.read("child")
    shed.submit("next", f"! grep -qv ') Z' /proc/{child}/stat", "--gpus", 8)

    psutil.Process(int(starts(shed, "bereft")[0])).parent().kill()

    shed("wait", "next")
    assert shed.job("bereft")["outcome"] == "Lost"


def test_a_job_that_saves_when_the_machine_shuts_down_is_requeued_at_no_cost(shed):
    shed.submit(
        "interrupted", counted("interrupted", "[ $TRAINSHED_ATTEMPT = 1 ] && exit; trap 'exit 0' TERM; sleep 600")
    )

    os.kill(psutil.Process(int(starts(shed, "interrupted")[0])).ppid(), signal.SIGTERM)

    job = shed.until("interrupted", "Succeeded", retries=0)
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["Withdrawn", "Succeeded"]
    assert job["attempts"][0]["message"] == "rank 0 was stopped from outside, as at a shutdown"


def shut_down(pids):
    """As systemd does it: these jobs' processes and their supervisors all get SIGTERM at one moment."""
    processes = [process for job in map(psutil.Process, pids) for process in (job.parent(), job)]
    for signum in (signal.SIGSTOP, signal.SIGTERM):
        for process in processes:
            process.send_signal(signum)
    for process in reversed(processes):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)
        time.sleep(0.05)  # The job is the quicker to go.
    eventually(lambda: not any(is_alive(process.pid) for process in processes))


def test_the_time_that_a_machine_is_off_is_not_charged_to_the_jobs_that_it_stopped(shed):
    def script(name):
        return counted(name, f"[ -e {shed.folder}/rebooted ] || exec sleep 600")

    early = pods.job(
        "early", pods.container("true"), initContainers=[pods.container(f"cd {shed.folder}; {script('early')}", "init")]
    )
    early["metadata"]["labels"] = {keys.MAX_EXEC_TIME: "15"}
    shed.apply(json.loads(json.dumps(early).replace("$$", "$$$$")))
    shed.submit("paused", script("paused"), "--time", "15s")
    pids = [int(starts(shed, name)[0]) for name in ("early", "paused")]
    shed.kill()
    shut_down(pids)
    stopped = time.time()
    time.sleep(15)
    shed.touch("rebooted")

    shed.serve(*OPTIONS)

    for name in ("early", "paused"):
        first, _ = shed.until(name, "Succeeded", retries=0)["attempts"]
        assert seconds_of(first["ended"]) <= stopped + 1


def test_the_time_that_a_shells_child_takes_to_save_is_charged(shed):
    saver = "trap 'sleep 3; exit' TERM; echo > ready; sleep 600 & wait"
    shed.submit("wrapped", f'sh -c "{saver}"; echo done')
    shed.read("ready")

    shed("hold", "wrapped")

    assert shed.until("wrapped", "Held")["run_time_s"] >= 3


def test_v6_a_stored_job_that_cannot_be_read_fails_alone(tmp_path):
    with opened(tmp_path, faults_expected=True) as shed:
        shed.serve(*OPTIONS).submit("blocker", until("go"), "--gpus", 8)
        for name in ("broken", "sound"):
            shed.submit(name, "true", "--gpus", 8)
        shed("stop")
        with stored(shed) as store:
            store.replace(TRAIN_JOB, store.get(TRAIN_JOB, "broken", "default") | {"spec": {"trainer": 7}})

        shed.touch("go")

        shed("wait", "sound")
        assert "cannot be read" in shed("wait", "broken", code=1).stderr


def newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


def scribbled(path):
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (newer, "format 99"),
        (scribbled, "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 99), "damaged"),
    ],
)
def test_r7_a_newer_or_damaged_store_is_refused_and_never_replaced(unstarted, harm, complaint):
    unstarted.home.mkdir()
    path = unstarted.home / "store.db"
    Database(path).close()
    harm(path)
    before = path.read_bytes()

    assert complaint in unstarted("jobs", code=1).stderr
    assert path.read_bytes() == before
