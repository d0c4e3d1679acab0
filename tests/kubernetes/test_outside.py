"""The operator run from outside the cluster, with only the CRDs, over a connection on which things go wrong."""

import json
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.conformance.test_kueue import FAIR_SHARING
from tests.kubernetes.lab import (
    CLAIM,
    HOME,
    IMAGE,
    Lab,
    document,
    eventually,
    manifests,
    operator_process,
    outcomes,
    shell_pod,
    trainshed_command,
)
from tests.kubernetes.proxy import proxied
from trainshed.api import keys, kinds, schema
from trainshed.api.objects import with_condition
from trainshed.api.record import Outcome


@pytest.fixture(scope="module", autouse=True)
def definitions(cluster):
    definitions = manifests("--crds")
    cluster.apply(*definitions)
    return {definition["spec"]["names"]["kind"]: definition for definition in definitions}


@pytest.fixture
def proxy(cluster, tmp_path):
    with proxied(cluster, tmp_path) as proxy:
        yield proxy


@pytest.fixture
def operator(proxy, tmp_path):
    with operator_process(proxy.kubeconfig, tmp_path / "operator.log") as process:
        yield process


def refusal(*options):
    done = subprocess.run(trainshed_command("operator", *options), capture_output=True, text=True, timeout=60)
    assert done.returncode and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_with_no_volume_there_is_no_checkpoint_folder_and_a_job_costs_few_writes(proxy, operator, lab):
    proxy.writes.clear()

    lab.submit("plain", 'echo "[$TRAINSHED_CHECKPOINT_DIR]"', nodes=2)

    lab.until("plain", "Succeeded")
    assert lab.logs("plain") == "[]\n[]\n"
    assert lab.cluster.get(*HOME, "configmap", keys.INFO)["data"]["checkpoints"] == "false"
    ours = [path for _, path in proxy.writes if lab.namespace in path and "/events" not in path]
    assert len(ours) <= 30, Counter(ours)


def test_checkpoints_on_a_claim_are_shared_by_a_jobs_ranks_and_attempts_and_by_no_other_job(cluster, tmp_path):
    lab, volume = Lab(cluster), tmp_path / "volume"
    volume.mkdir()
    lab.volume("saved", volume)
    lab.apply(document("v1", "PersistentVolumeClaim", "saved", **CLAIM))
    save = "cd $TRAINSHED_CHECKPOINT_DIR; [ $TRAINSHED_ATTEMPT = 1 ] && exec ls; touch $(hostname); sleep 600"

    with operator_process(cluster.kubeconfig, tmp_path / "log", "--checkpoint-claim", "saved"), closing(lab):
        lab.submit("low", save, nodes=2, priority="low")
        eventually(lambda: len([*volume.glob(f"{lab.namespace}/low-*/low-*")]) == 2)
        lab.submit("high", "ls $TRAINSHED_CHECKPOINT_DIR/", priority="high")

        assert outcomes(lab.until("low", "Succeeded")) == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
        assert sorted(lab.logs("low").split()) == 2 * ["low-node-0-0"] + 2 * ["low-node-0-1"]
        assert lab.logs("high") == ""


def test_a_workload_is_requeued_when_its_owner_gives_it_back_as_kueues_clients_do(operator, lab):
    """They apply a status without the admission. That leaves the field in place, since it is not theirs."""
    pod_sets = [{"name": "main", "count": 2, "template": {"spec": shell_pod("", 4)}}]

    def workload(name, priority):
        spec = {"queueName": "team", "priority": priority, "podSets": pod_sets}
        return document(kinds.WORKLOAD.api_version, "Workload", name, **spec)

    lab.queue("team", 8)
    lab.apply(workload("low", 0))
    lab.said("workload/low", "is admitted")
    lab.apply(workload("high", 1))
    lab.said("workload/low", "", "Evicted")
    given_back = with_condition(workload("low", 0), "QuotaReserved", False, "Pending", "Evicted", time.time())

    lab.kubectl(
        "apply", "--server-side", "--force-conflicts", "--subresource=status", "-f", "-", input=json.dumps(given_back)
    )

    lab.said("workload/high", "is admitted")
    eventually(lambda: "admission" not in lab.get("workload/low")["status"])
    lab.kubectl("delete", "workloads", "--all")


def test_r3_a_standby_waits_and_a_leader_that_wakes_up_deposed_writes_nothing(cluster, proxy, operator, tmp_path):
    with operator_process(cluster.kubeconfig, tmp_path / "standby.log") as standby:
        assert "standing by" in standby.said
        operator.send_signal(signal.SIGSTOP)
        try:
            assert "leading" in standby.stdout.readline()
            # News that the old leader would act on, if it still could.
            cluster.kubectl("patch", "cohort", keys.SHARED, "--type=merge", "-p", '{"spec": {"resourceGroups": []}}')
            proxy.writes.clear()
        finally:
            operator.send_signal(signal.SIGCONT)

        assert operator.wait(30) == 1
        eventually(lambda: cluster.get("cohort", keys.SHARED)["spec"]["resourceGroups"])

    assert proxy.writes == []
    assert "Lease" in (tmp_path / "operator.log").read_text()


@pytest.fixture
def fair_operator(cluster, tmp_path):
    (tmp_path / "fair.yaml").write_text(FAIR_SHARING)
    with operator_process(cluster.kubeconfig, tmp_path / "log", "--config", tmp_path / "fair.yaml"):
        yield


def test_a_dry_run_names_the_victim_that_the_operators_fair_sharing_then_takes(cluster, fair_operator, lab, unstarted):
    run = ("run", "--kubeconfig", cluster.kubeconfig, "-n", lab.namespace, "--image", IMAGE, "--runtime", "plain")
    run += ("--name", "equal", "--queue", "newcomer", "--gpus", 4)
    lab.queue("newcomer", 0)
    for name, priority in (("kept", "high"), ("taken", "normal")):
        lab.submit(name, priority=priority)
        lab.until(name, "Running")

    preview = unstarted(*run, "--dry-run", "true").stdout
    unstarted(*run, "true")

    assert "taken" in preview and "kept" not in preview
    assert lab.record("taken").attempts[0].ending.outcome == Outcome.PREEMPTED


@pytest.mark.parametrize(
    ("rival", "lease"), [("Kueue", "c1f6bfd2.kueue.x-k8s.io"), ("Kubeflow Trainer", "trainer.kubeflow.org")]
)
def test_it_refuses_to_start_beside_a_live_rival_and_not_beside_a_dead_ones_lease(cluster, tmp_path, rival, lease):
    def renewed(when):
        spec = {
            "holderIdentity": "rival-0",
            "leaseDurationSeconds": 60,
            "renewTime": when.isoformat("T", "microseconds"),
        }
        return document("coordination.k8s.io/v1", "Lease", lease, **spec)

    cluster.apply(renewed(datetime.now(UTC)))
    try:
        assert f"{rival}'s controller is running here: rival-0" in refusal("--kubeconfig", cluster.kubeconfig)
    finally:
        cluster.apply(renewed(datetime(2001, 1, 1, tzinfo=UTC)))

    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"https://127.0.0.1:{taken.getsockname()[1]}"
        with operator_process(cluster.kubeconfig, tmp_path / "log", "--report-url", url) as process:
            assert "leading" in process.said
    assert "does not serve jobs' reports" in (tmp_path / "log").read_text()


def test_bad_options_are_explained(cluster, tmp_path):
    assert "name one cluster" in refusal()
    assert "there is no kubeconfig" in refusal("--kubeconfig", tmp_path / "absent")
    assert "https://HOST:PORT" in refusal("--kubeconfig", cluster.kubeconfig, "--report-url", "http://plain")


@pytest.fixture
def older_versions(cluster, definitions):
    """Workloads as an older Kueue serves them, and MPIJobs as the MPI Operator does."""
    changed = {kinds.WORKLOAD: "v1beta1", kinds.MPI_JOB: "v2beta1"}
    names = [definitions[kind.name]["metadata"]["name"] for kind in changed]
    cluster.kubectl("delete", "crd", *names)
    assert "no CRDs for Workload" in refusal("--kubeconfig", cluster.kubeconfig)
    for kind, version in changed.items():
        definition = json.loads(json.dumps(definitions[kind.name]))
        definition["spec"]["versions"][0] |= {
            "name": version,
            "schema": {"openAPIV3Schema": schema.openapi(kind, version)},
        }
        cluster.apply(definition)
    cluster.await_definitions()
    cluster.kubectl("api-resources")  # kubectl keeps the versions that it last saw, until it is asked for this.
    yield
    cluster.kubectl("delete", "crd", *names)
    cluster.apply(*definitions.values())
    cluster.await_definitions()
    cluster.kubectl("api-resources")


def test_an_mpi_job_gets_its_hostfile_and_keys_where_only_other_versions_are_served(older_versions, operator, lab):
    def role(script):
        return {"replicas": 1, "template": {"spec": shell_pod(script, 1)}}

    roles = {
        "Launcher": role("cat /etc/mpi/hostfile /root/.ssh/id_rsa.pub"),
        "Worker": role("cat /root/.ssh/authorized_keys; sleep 600"),
    }
    labels = {keys.PRIORITY_CLASS: "high"}

    lab.apply(document("kubeflow.org/v2beta1", "MPIJob", "mpi", labels, mpiReplicaSpecs=roles))

    lab.until("mpi", "Succeeded")
    public, same, host = sorted(lab.logs("mpi").splitlines())
    assert public == same and public.startswith("ecdsa-sha2-nistp256 ") and host.startswith("mpi-worker-0")
    (workload,) = lab.get("workloads")["items"]
    assert workload["spec"]["priorityClassName"] == "high"
    assert workload["metadata"]["ownerReferences"][0]["apiVersion"] == "kubeflow.org/v2beta1"
