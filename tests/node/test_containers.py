"""The order in which containers start, and when a pod is ready."""

import os
import socket

import pytest

from tests.node.pods import container, job, mount, replicated, runtime, train_job
from tests.shed import eventually, is_alive

SHARED = {"volumes": [{"name": "shared", "emptyDir": {}}]}
MOUNTED = {"volumeMounts": [mount("shared", "/lab")]}


def test_init_containers_run_in_order_and_a_sidecar_lasts_as_long_as_the_others(api):
    up = {"exec": {"command": ["test", "-s", "/lab/pid"]}, "periodSeconds": 1}
    first = container("echo first >/lab/log", "first", **MOUNTED)
    sidecar = container("sleep 0.2; echo $$$$ >/lab/pid; exec sleep 600", "side", restartPolicy="Always", **MOUNTED)
    second = container('kill -0 "$(cat /lab/pid)"; echo second >>/lab/log', "second", **MOUNTED)
    main = container("cat /lab/log /lab/pid", **MOUNTED)

    *order, pid = api.run(
        job("ordered", main, initContainers=[first, sidecar | {"startupProbe": up}, second], **SHARED)
    )

    assert order == ["first", "second"]
    assert not is_alive(pid)


def test_a_failed_init_container_fails_the_job_and_nothing_else_runs(api):
    lines = api.run(job("init", container("echo main"), initContainers=[container("exit 7", "first")]), state="Failed")

    assert "main" not in lines
    assert api.shed.job("init")["exit_code"] == 7


def test_a_startup_probe_that_hangs_fails_the_pod(api):
    probe = {"exec": {"command": ["sleep", "600"]}, "failureThreshold": 1}

    assert "did not pass its startupProbe" in api.failure(job("hung", container("sleep 600", startupProbe=probe)))


@pytest.mark.parametrize("kind", ["tcp", "http", "exec"])
def test_a_pod_that_depends_on_another_starts_once_its_probe_passes(api, kind):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    probe = {
        "tcp": {"tcpSocket": {"port": port}},
        "http": {"httpGet": {"port": "web", "path": "/up"}},
        "exec": {"exec": {"command": ["test", "-e", "/lab/up"]}},
    }[kind]
    go, serve = api.shed.folder / kind, f"python -m http.server -b 127.0.0.1 -d /lab {port} >/dev/null 2>&1 &"
    wait = f"until [ -e {go} ]; do sleep 0.05; done"
    # The HTTP server is there from the start, and answers 404.
    script = f"{wait}; {serve} wait" if kind == "tcp" else f"{serve} {wait}; touch /lab/up; wait"
    server = container(script, ports=[{"name": "web", "containerPort": port}], readinessProbe=probe, **MOUNTED)
    client = container(f"ls {go}", "node")
    roles = (
        replicated("server", server, spec=SHARED),
        replicated("node", client, step="trainer", dependsOn=[{"name": "server", "status": "Ready"}]),
    )
    api.create(
        runtime(kind, *roles, successPolicy={"operator": "All", "targetReplicatedJobs": ["node"]}),
        train_job(kind, kind),
    )

    (pod,) = eventually(lambda: [pod for pod in api.pods(kind) if pod["status"]["phase"] == "Running"])
    assert pod["status"]["conditions"] == [{"type": "Ready", "status": "False"}]
    assert len(api.pods(kind)) == 1
    go.touch()

    assert str(go) in api.ended(kind)


def test_a_plain_run_sees_the_submitters_path_and_the_machines_mounts(api):
    seen = api.shed("run", "--", "sh", "-c", "echo $PATH; readlink /proc/self/ns/mnt").stdout.split()

    assert seen == [api.shed.env["PATH"], os.readlink("/proc/self/ns/mnt")]
