"""Kubeflow's own SDK, unchanged, against the embedded server; and a job's life as Kubeflow defines it."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from kubeflow.common.types import KubernetesBackendConfig
from kubeflow.trainer import CustomTrainer, TrainerClient
from kubernetes.client import CustomObjectsApi
from kubernetes.config import new_client_from_config

from tests.node.pods import Api, container, job, replicated, runtime, train_job
from tests.node.wheels import package_index
from tests.shed import ROOT, eventually

SCRIPT = """
def train():
    import labtool
    print("the answer is", labtool.answer())

# Whatever else the user's file holds.
"""


@pytest.fixture(scope="module")
def api(shared_shed):
    return Api(shared_shed)


@pytest.fixture(scope="module")
def kubeconfig(api):
    api.shed.env["PATH"] += f":{ROOT}/.tools/mpi/bin"
    return api.shed.kubeconfig()


@pytest.fixture(scope="module")
def client(kubeconfig):
    return TrainerClient(KubernetesBackendConfig(config_file=str(kubeconfig), namespace="default"))


def test_sdk_check(kubeconfig):
    command = [sys.executable, Path(__file__).parent / "kubeflow/sdk_check.py", "--timeout", "150"]

    result = subprocess.run(command, env=os.environ | {"KUBECONFIG": str(kubeconfig)}, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("11 passed, 0 failed\n")


def test_the_sdk_lists_a_job_that_asked_only_for_memory(api, client):
    api.shed("run", "--name", "memory-only", "--memory", "64Mi", "--", "true")

    assert {job.name: job.status for job in client.list_jobs()}["memory-only"] == "Complete"
    client.delete_job("memory-only")


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"memory": "64Mi"},
        {"ephemeral-storage": "1Mi", "memory": 2**26},
        {"cpu": 0.5},
        {"amd.com/gpu": 0},
        {"nvidia.com/mig-1g.5gb": 0, "nvidia.com/mig-2g.10gb": 0},
    ],
    ids=str,
)
def test_the_sdk_lists_jobs_whatever_limits_they_and_their_bare_runtimes_have(api, client, limits):
    resources = {"limits": limits}
    steps = {"dataset-initializer": "dataset-initializer", "node": "trainer"}
    parts = (replicated(name, container("true", name, resources=resources), step=step) for name, step in steps.items())
    bare = runtime("bare", *parts)
    own = train_job("own-limits", "plain", command=["true"], resourcesPerNode=resources)
    theirs = train_job("runtimes-limits", "bare")
    api.create(bare, own, theirs)
    try:
        for name in ("own-limits", "runtimes-limits"):
            api.shed.until(name, "Succeeded")

        assert {job.name: len(job.steps) for job in client.list_jobs()} == {"own-limits": 1, "runtimes-limits": 2}
        assert "bare" not in [found.name for found in client.list_runtimes()]
        assert api.pods("own-limits")[0]["spec"]["containers"][0]["resources"].get("limits", {}).keys() == limits.keys()
    finally:
        for document in (own, theirs, bare):
            api.delete(document)


@pytest.mark.parametrize("verb", ["replace", "patch"])
def test_a_python_client_that_edits_what_it_read_stores_only_its_edit(api, kubeconfig, verb):
    def edited(doc):
        doc["metadata"].setdefault("labels", {})["team"] = "vision"
        [node] = doc["spec"]["template"]["spec"]["replicatedJobs"]
        containers = node["template"]["spec"]["template"]["spec"]["containers"]
        containers[0]["resources"]["limits"]["memory"] = "1Gi"
        containers.insert(0, container("true", "helper"))
        return doc

    node = container("true", "node", resources={"limits": {"memory": "64Mi"}})
    api.create(bare := runtime("bare", replicated("node", node, step="trainer")))
    place = ("trainer.kubeflow.org", "v1alpha1", "clustertrainingruntimes", "bare")
    try:
        wanted = edited(api.get(bare))
        with new_client_from_config(str(kubeconfig)) as connection:
            objects = CustomObjectsApi(connection)
            getattr(objects, f"{verb}_cluster_custom_object")(*place, edited(objects.get_cluster_custom_object(*place)))

        stored = api.get(bare)
        assert (stored["spec"], stored["metadata"]["labels"]) == (wanted["spec"], {"team": "vision"})
    finally:
        api.delete(bare)


def report_and_wait():
    import time

    from kubeflow.trainer.backends.kubernetes.utils import update_trainjob_status

    assert update_trainjob_status(progress_percent=37, metrics={"loss": 0.25})
    time.sleep(600)


def test_a_running_job_reads_running_and_shows_its_progress_and_a_queued_one_does_not(api, client):
    trainer = CustomTrainer(func=report_and_wait, resources_per_node={"gpu": 8})
    running = client.train(runtime="plain", trainer=trainer)
    client.wait_for_job_status(running, {"Running"}, timeout=60, polling_interval=1)
    queued = client.train(runtime="plain", trainer=trainer)

    eventually(lambda: api.shed.job(running)["progress"], "the report")

    assert {job.name: job.status for job in client.list_jobs()} == {running: "Running", queued: "Created"}
    assert "37%" in api.shed("jobs").stdout
    for name in (queued, running):
        client.delete_job(name)


@pytest.mark.parametrize(("runtime_name", "nodes", "ranks"), [("torch-distributed", 1, 1), ("mpi-distributed", 2, 4)])
def test_packages_to_install_change_no_environment_and_no_script(api, client, tmp_path, runtime_name, nodes, ranks):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    # The worst case: a runtime that works in the very folder of the user's script.
    shipped = api.get(runtime(runtime_name))
    own = shipped | {"metadata": {"name": f"own-{runtime_name}", "labels": shipped["metadata"]["labels"]}}
    own["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"][0] |= {
        "workingDir": str(tmp_path)
    }
    if mpi := own["spec"]["mlPolicy"].get("mpi"):
        mpi["numProcPerNode"] = ranks // nodes
    api.create(own)
    trainer = CustomTrainer(
        func=runpy.run_path(str(script))["train"],
        num_nodes=nodes,
        packages_to_install=["labtool"],
        pip_index_urls=[package_index(tmp_path)],
    )

    lines = api.ended(client.train(runtime=own["metadata"]["name"], trainer=trainer))

    assert "\n".join(lines).count("the answer is") == ranks
    assert script.read_text() == SCRIPT
    assert sorted(os.listdir(tmp_path)) == ["index", "train.py"]
    importlib.invalidate_caches()
    assert importlib.util.find_spec("labtool") is None
    assert not os.path.exists("/home/mpiuser/train.py")


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_v4_a_job_resumes_with_the_runtime_that_it_was_submitted_with(api, change):
    def saying(word):
        script = f'echo {word} $TRAINSHED_ATTEMPT; [ "$TRAINSHED_ATTEMPT" = 1 ] || sleep 600'
        return runtime(change, replicated("node", container(script, "node"), step="trainer"))

    submitted = train_job(change, change)
    api.create(saying("old"), submitted)
    api.shed.until(change, "Running")
    api.patch(submitted, {"spec": {"suspend": True}})
    api.shed.until(change, "Held")
    if change == "edited":
        api.patch(saying("new"), saying("new"))
    else:
        api.delete(saying("old"))

    api.patch(submitted, {"spec": {"suspend": False}})

    assert "old 1" in api.ended(change)


def test_after_its_time_to_live_a_job_goes_and_a_train_job_loses_its_pods(api):
    batch, train = job("brief", container("true")), train_job("stays", "brief")
    batch["spec"]["ttlSecondsAfterFinished"] = 1
    brief = runtime("brief", replicated("node", container("true", "node"), step="trainer"), ttlSecondsAfterFinished=1)
    api.create(brief, batch, train)

    api.shed.until("stays", "Succeeded")
    eventually(lambda: not (api.get(batch) or api.pods("brief") or api.pods("stays")), "the clean-up")

    assert api.get(train)["status"]["conditions"][0]["type"] == "Complete"


def test_a_job_fails_at_its_deadline(api):
    late = train_job("late", "plain", {"activeDeadlineSeconds": 1}, command=["sleep", "600"])

    api.run(late, state="Failed")

    assert eventually(lambda: api.get(late)["status"].get("conditions"))[0]["reason"] == "DeadlineExceeded"
