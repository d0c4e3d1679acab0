"""One job at a time, from `trainshed run` to its exit code."""

import json
import os
import re
import signal
import socket
import sys
from functools import partial

from tests.shed import eventually, is_alive

DUMP = "import json, os, sys; print(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ), 'cwd': os.getcwd()}))"
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.05; done"


def dump(shed, *options, words=(), **popen):
    return json.loads(shed("run", *options, "--", sys.executable, "-c", DUMP, *words, **popen).stdout)


def test_the_first_command_starts_the_server_and_runs_the_job(unstarted):
    done = unstarted("run", "--", "sh", "-c", "echo hello; echo trouble >&2")

    assert done.stdout == "hello\ntrouble\n"
    assert [(job["queue"], job["state"], job["exit_code"]) for job in unstarted.json("jobs")] == [
        ("default", "Succeeded", 0)
    ]
    assert "torch-distributed" in [runtime["name"] for runtime in unstarted.json("runtimes")]
    assert unstarted.json("nodes")[0]["cpus"] == len(os.sched_getaffinity(0))


def test_commands_that_start_together_share_one_server(unstarted):
    commands = [unstarted.spawn("run", "--", "echo", n) for n in range(3)]

    assert [command.communicate()[0] for command in commands] == ["0\n", "1\n", "2\n"]
    assert len(unstarted.json("jobs")) == 3


def test_a_job_runs_in_the_submitters_folder_with_their_umask(shared_shed):
    shared_shed("run", "--", "touch", "made", umask=0o027)

    assert (shared_shed.folder / "made").stat().st_mode & 0o777 == 0o640


def test_plain_processes_get_the_rendezvous_variables(shared_shed):
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $MASTER_ADDR $MASTER_PORT $TRAINSHED_ATTEMPT"
    lines = sorted(shared_shed("run", "--nodes", 3, "--", "sh", "-c", script, env={"RANK": "9"}).stdout.splitlines())

    port = lines[0].split()[-2]
    assert lines == [f"[{rank}] {rank} 3 0 127.0.0.1 {port} 0" for rank in range(3)]


def test_v5_arguments_and_variables_arrive_byte_for_byte(shared_shed):
    values = ["two words", "'single' \"double\"", "a=b=c", "$HOME $(RANK) $$ $", "<in >out", "line\nbreak", "", "é☃"]
    options = [f"--env=V{n}={value}" for n, value in enumerate(values)]
    exported = {"EXPORTED": "$(RANK)\n=", "NOT_UTF8": os.fsdecode(b"\xff\xfe")}

    seen = dump(shared_shed, *options, words=[*values, "--gpus"], env=exported)

    assert seen["argv"] == [*values, "--gpus"]
    assert [seen["env"][f"V{n}"] for n in range(len(values))] == values
    assert {name: seen["env"][name] for name in exported} == exported


def test_v5_a_job_sent_with_no_environment_gets_the_base_one_and_none_of_the_servers(unstarted):
    unstarted.env["SERVER_SECRET"] = "hunter2"
    unstarted.serve()
    trainer = {"command": [sys.executable, "-c", DUMP]}
    job = {"metadata": {"name": "bare"}, "spec": {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer}}
    job |= {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"}
    unstarted.api().post(
        "/apis/trainer.kubeflow.org/v1alpha1/namespaces/default/trainjobs", json=job
    ).raise_for_status()
    unstarted("wait", "bare")

    env = json.loads(unstarted("logs", "bare").stdout)["env"]

    assert "SERVER_SECRET" not in env
    assert env["PATH"].endswith(unstarted.env["PATH"])
    assert {"HOME", "LANG", "PYTHONUNBUFFERED", "TRAINSHED_ATTEMPT", "TRAINSHED_CHECKPOINT_DIR"} <= env.keys()


def test_p5_a_job_that_asks_for_no_gpu_sees_none_and_is_told(shared_shed):
    done = shared_shed("run", "--", "printenv", "CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": "0,1"})

    assert done.stdout == "\n"
    assert "will see none of the 8" in done.stderr


def test_p5_each_pod_sees_only_its_own_gpus(shared_shed):
    command = ("printenv", "CUDA_VISIBLE_DEVICES")
    done = shared_shed("run", "--nodes", 4, "--gpus", 2, "--", *command, env={"CUDA_VISIBLE_DEVICES": "7"})

    seen = [line.split()[1].split(",") for line in done.stdout.splitlines()]
    assert [len(devices) for devices in seen] == [2, 2, 2, 2]
    assert sorted(device for devices in seen for device in devices) == list("01234567")


def test_a_failed_job_names_the_rank_its_code_and_its_last_lines(shared_shed):
    script = 'if [ $RANK = 1 ]; then seq 100; echo "out of memory"; exit 7; fi; sleep 60'
    done = shared_shed("run", "--name", "fails", "--nodes", 3, "--", "sh", "-c", script, code=7)

    for said in (done.stderr, shared_shed("wait", "fails", code=7).stderr, shared_shed("why", "fails").stdout):
        assert "rank 1 exited with code 7" in said
        assert "| 100\n  | out of memory" in said
        assert "| 50\n" not in said


def test_a_command_that_does_not_exist_fails_as_in_a_shell(shared_shed):
    assert "no-such-program: command not found" in shared_shed("run", "--", "no-such-program", code=127).stderr


def test_a_job_killed_by_a_signal_exits_as_in_a_shell(shared_shed):
    assert "code 137" in shared_shed("run", "--", "sh", "-c", "kill -9 $$", code=137).stderr


def test_p6_one_rank_dying_restarts_the_gang_once_the_old_ranks_are_gone(shared_shed):
    script = """
        d=$TRAINSHED_CHECKPOINT_DIR
        if [ $TRAINSHED_ATTEMPT = 1 ]; then for pid in $(cat $d/pid*); do kill -0 $pid && exit 99; done; exit 0; fi
        trap 'sleep 0.5; exit 1' TERM
        echo $$ > $d/pid$RANK
        until [ $(ls $d | wc -l) = 4 ]; do sleep 0.05; done
        [ $RANK = 2 ] && exit 5
        while :; do sleep 0.05; done"""
    shared_shed.submit("p6", script, "--nodes", 4, "--retries", 1)

    job = shared_shed.until("p6", "Succeeded")

    assert (job["retries"], job["attempts"][0]["message"]) == (1, "rank 2 exited with code 5")


def test_p6_rank_zero_finishing_does_not_hide_a_later_failure(shared_shed):
    shared_shed.submit(
        "p6-late", "[ $RANK = 0 ] && exit 0; until [ -e fail ]; do sleep 0.05; done; exit 4", "--nodes", 2
    )
    eventually(
        lambda: [p["phase"] for a in shared_shed.job("p6-late")["attempts"] for p in a["pods"]][:1] == ["Succeeded"]
    )
    shared_shed.touch("fail")

    assert shared_shed.until("p6-late", "Failed", exit_code=4)["message"] == "rank 1 exited with code 4"


def test_p6_deleting_a_pod_fails_its_gang(shared_shed):
    shared_shed.submit("p6-deleted", "trap 'exit 0' TERM; sleep 600", "--nodes", 4)
    pod = shared_shed.until("p6-deleted", "Running")["attempts"][0]["pods"][2]["name"]

    shared_shed.api().delete(f"/api/v1/namespaces/default/pods/{pod}").raise_for_status()

    assert shared_shed.until("p6-deleted", "Failed")["message"] == "rank 2 was deleted"


def test_p1_a_detached_grandchild_is_gone_before_its_gpu_is_offered_again(shed):
    hide = "(env -i setsid sh -c 'trap \"\" TERM; echo $$ > {0}; while :; do sleep 0.05; done' &)"
    for name, end in (("cancelled", "sleep 600"), ("left", WAIT_FOR_GO)):
        shed.submit(name, f"{hide.format(name)}; {end}", "--gpus", 8, "--grace", "1s")
        orphan = shed.read(name)
        shed.submit(f"after-{name}", f"! kill -0 {orphan}", "--gpus", 8)
        assert is_alive(orphan)

        shed("cancel", name) if name == "cancelled" else shed.touch("go")

        shed("wait", f"after-{name}")
    assert [job["state"] for job in shed.json("jobs")] == ["Cancelled", "Succeeded", "Succeeded", "Succeeded"]


def test_p3_each_attempt_has_a_free_port_and_a_rendezvous_id_of_its_own(shared_shed):
    meet = """
import os, socket, sys, time
job, port = sys.argv[1], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    peer = socket.create_server(("", port)).accept()[0]
    assert peer.recv(9).decode() == job
    print(port, os.environ["PET_RDZV_ID"])
    sys.exit(os.environ["TRAINSHED_ATTEMPT"] == "0")
while (link := socket.socket()).connect_ex((os.environ["MASTER_ADDR"], port)):
    time.sleep(0.05)
link.send(job.encode())"""
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        squatter.bind(("127.0.0.1", 29500))
        squatter.listen()
        options = ("run", "--nodes", 2, "--retries", 1, "--", sys.executable, "-c", meet)
        runs = [shared_shed.spawn(*options, name) for name in "ab"]
        seen = [line.split()[1:] for run in runs for line in run.communicate()[0].splitlines()]

    assert [run.returncode for run in runs] == [0, 0]
    assert len({identity for _, identity in seen}) == len(seen) == 4
    assert seen[0][0] != seen[1][0] != "29500"


def test_ctrl_c_detaches_and_says_how_to_cancel(shared_shed):
    # A shell's `&` hands an ignored SIGINT down to pytest, and a terminal never does.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    run = shared_shed.spawn("run", "--name", "stays", "sh", "-c", "echo up; sleep 600", preexec_fn=as_in_a_terminal)
    assert run.stdout.readline() == "up\n"

    run.send_signal(signal.SIGINT)

    assert "trainshed cancel stays" in run.communicate()[1]
    assert (run.returncode, shared_shed.job("stays")["state"]) == (130, "Running")
    shared_shed("cancel", "stays")
    assert "was cancelled" in shared_shed("wait", "stays", code=143).stderr
    assert "already ended" in shared_shed("cancel", "stays", code=1).stderr


def test_hold_stops_a_job_and_release_resumes_it_under_a_follower(shared_shed):
    shared_shed.submit("paused", "echo attempt $TRAINSHED_ATTEMPT; [ $TRAINSHED_ATTEMPT = 1 ] || sleep 600")
    follower = shared_shed.spawn("logs", "-f", "paused")
    assert follower.stdout.readline() == "attempt 0\n"

    shared_shed("hold", "paused")
    shared_shed.until("paused", "Held")
    assert "trainshed release paused" in shared_shed("why", "paused").stdout
    shared_shed("release", "paused")

    assert follower.stdout.read() == "attempt 1\n"
    shared_shed.until("paused", "Succeeded", retries=0, preemptions=0)
    assert shared_shed("logs", "paused").stdout == "attempt 0\nattempt 1\n"


def test_a_time_limit_ends_the_job(shared_shed):
    done = shared_shed("run", "--time", "1s", "--", "sh", "-c", "trap 'exit 0' TERM; sleep 600", code=124)

    assert "time limit of 1s" in done.stderr


def test_deleting_a_running_job_ends_it_and_keeps_its_checkpoints(shared_shed):
    shared_shed.submit(
        "doomed", "touch $TRAINSHED_CHECKPOINT_DIR/model; echo $$ $TRAINSHED_CHECKPOINT_DIR > doomed; sleep 600"
    )
    pid, checkpoints = shared_shed.read("doomed").split()

    shared_shed("delete", "doomed")

    eventually(lambda: not is_alive(pid))
    assert re.search('no job "doomed"', shared_shed("logs", "doomed", code=1).stderr)
    assert os.listdir(checkpoints) == ["model"]
