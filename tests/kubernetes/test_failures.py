"""Leaders, servers, nodes and pods that fail, with two replicas of the operator as pods under the shipped RBAC."""

import json

import pytest

from tests.kubernetes.lab import (
    HOME,
    document,
    eventually,
    operator_pods,
    outcomes,
    runtime,
    shell_pod,
    train_job,
)
from trainshed.api import keys
from trainshed.api.record import Outcome

START_WITHIN = """
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
waitForPodsReady: {timeout: 20s}
"""


@pytest.fixture(scope="module", autouse=True)
def checkpoints(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with operator_pods(cluster, "--checkpoint-host-path", folder, replicas=2, configuration=START_WITHIN):
        yield folder


def test_r3_the_leader_is_killed_in_mid_preemption_and_no_job_is_lost_or_doubled(lab, checkpoints):
    wait = "trap 'until [ -e $TRAINSHED_CHECKPOINT_DIR/go ]; do sleep 0.2; done; exit 0' TERM"
    slow = {"terminationGracePeriodSeconds": 120}
    lab.submit("victim", f"{wait}; [ $TRAINSHED_ATTEMPT = 1 ] || sleep 600", nodes=2, priority="low", pod=slow)
    lab.until("victim", "Running")
    lab.submit("urgent", "true", nodes=2, priority="high")
    lab.until("victim", "Stopping")
    leader = lab.cluster.get(*HOME, "lease", "trainshed")["spec"]["holderIdentity"]

    lab.cluster.kill_pod(keys.SYSTEM_NAMESPACE, leader.rpartition("_")[0])
    next(checkpoints.glob(f"{lab.namespace}/victim-*")).joinpath("go").touch()

    assert outcomes(lab.until("urgent", "Succeeded")) == [Outcome.SUCCEEDED]
    assert outcomes(lab.until("victim", "Succeeded")) == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
    assert (len(lab.pods("urgent")), len(lab.pods("victim"))) == (2, 4)
    stopped = [pod["status"]["containerStatuses"][0]["state"]["terminated"] for pod in lab.pods("victim", 0)]
    made = min(pod["metadata"]["creationTimestamp"] for pod in lab.pods("urgent"))
    assert [state["exitCode"] for state in stopped] == [0, 0] and max(state["finishedAt"] for state in stopped) <= made
    assert lab.cluster.get(*HOME, "lease", "trainshed")["spec"]["holderIdentity"] != leader


def test_jobs_run_on_and_are_still_preempted_after_the_api_server_restarts(lab):
    lab.submit("steady", "[ $TRAINSHED_ATTEMPT = 1 ] || sleep 600", nodes=2, priority="low")
    lab.until("steady", "Running")

    lab.cluster.restart_api_server()
    lab.submit("urgent", "true", priority="high")

    assert outcomes(lab.until("steady", "Succeeded")) == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
    assert (len(lab.pods("urgent")), len(lab.pods("steady"))) == (1, 4)


def test_k2_a_job_sent_again_under_its_name_is_untouched_by_its_namesakes_end(lab):
    lab.submit("twin", "trap 'sleep 3; exit 1' TERM; sleep 600", gpus=1, nodes=2)
    lab.until("twin", "Running")
    lookup = f"until nslookup -type=a twin-node-0-0.twin.{lab.namespace}.svc.cluster.local; do sleep 1; done"
    again = train_job("twin", 2, command=["sh", "-c", f"{lookup}; sleep 5"])

    lab.kubectl("replace", "--force", "-f", "-", input=json.dumps(again))

    lab.said("trainjob/twin", "succeeded", "Complete")
    assert outcomes(lab.record("twin")) == [Outcome.SUCCEEDED]


def test_k4_a_victim_that_never_ends_gives_up_its_quota_and_its_gpus_stay_unavailable(lab):
    lab.submit("stuck", priority="low", pod={"terminationGracePeriodSeconds": 1})
    lab.submit("other", priority="high")
    for name in ("stuck", "other"):
        lab.until(name, "Running")
    (sick,), (well,) = lab.nodes("stuck"), lab.nodes("other")

    with lab.cluster.frozen(sick, "containerd"):
        lab.submit("urgent", priority="high")
        assert outcomes(lab.until("stuck", "Queued", attempts=1)) == [Outcome.PREEMPTED]
        assert lab.nodes("stuck") == [sick]
        lab.kubectl("delete", "trainjob/other")
        assert len(lab.until("urgent", "Running").attempts) == 1
        assert lab.nodes("urgent") == [well]

    lab.until("stuck", "Running", attempts=2)


def test_a_lost_node_restarts_the_gang_elsewhere_with_no_retry_spent(lab, checkpoints):
    # The rank that is left dies long before Kubernetes notices, as one does in a collective.
    told = "[ -e $TRAINSHED_CHECKPOINT_DIR/$(hostname) ]"
    script = f"[ $TRAINSHED_ATTEMPT = 1 ] && exit; until {told}; do sleep 0.2; done; exit 1"
    lab.submit("filler", gpus=2, pod={"nodeSelector": {keys.HOSTNAME: "node-1"}})
    lab.submit("spacer", gpus=2, pod={"nodeSelector": {keys.HOSTNAME: "node-2"}})
    for name in ("filler", "spacer"):
        lab.until(name, "Running")
    lab.submit("gang", script, nodes=2, gpus=2)
    lab.until("gang", "Running")
    (survivor,) = (pod["spec"]["hostname"] for pod in lab.pods("gang") if pod["spec"]["nodeName"] == "node-1")

    with lab.cluster.frozen("node-2", "kubelet"):
        next(checkpoints.glob(f"{lab.namespace}/gang-*")).joinpath(survivor).touch()
        lab.kubectl("delete", "trainjob/filler")
        record = lab.until("gang", "Succeeded")
        assert outcomes(record) == [Outcome.WITHDRAWN, Outcome.SUCCEEDED]
        assert (record.attempts[0].ending.message, record.retries_spent) == ("node node-2 was lost", 0)
        assert lab.nodes("gang", 1) == ["node-1", "node-1"]
        assert outcomes(lab.record("spacer")) == [Outcome.WITHDRAWN]

    lab.until("spacer", "Running", attempts=2)


def test_k5_a_gang_with_a_pod_that_cannot_get_its_image_is_withdrawn_whole_and_says_why(lab):
    half = runtime("half", shell_pod("sleep 600", 1))
    roles = half["spec"]["template"]["spec"]["replicatedJobs"]
    absent = shell_pod("true", 1)
    absent["containers"][0]["image"] = "localhost/absent:1"
    roles.append({"name": "helper", "template": {"spec": {"template": {"spec": absent}}}})

    lab.apply(half, train_job("half", 3))

    eventually(lambda: [pod["status"]["phase"] for pod in lab.pods("half")].count("Running") == 3)
    assert lab.record("half").state == "Starting"
    lab.said("trainjob/half", "localhost/absent:1", "Suspended")
    first, second = lab.until("half", "Starting", attempts=2).attempts
    assert second.started - first.ended >= 5
    assert {pod["status"]["phase"] for pod in lab.pods("half", 0)} == {"Failed"}
    lab.event("half", "rank 3 did not start")


def test_k5_a_pod_that_is_refused_withdraws_its_gang_at_once_and_retries_back_off(lab):
    lab.kubectl("create", "quota", "few", f"--hard=requests.{keys.GPU}=3")
    eventually(lambda: lab.get("quota/few")["status"])

    lab.submit("four", "[ $TRAINSHED_ATTEMPT = 2 ] || sleep 600", nodes=4, gpus=1)

    lab.said("trainjob/four", "exceeded quota: few", "Suspended")
    lab.until("four", "Queued", attempts=2)
    lab.kubectl("delete", "quota/few")
    first, second, third = lab.until("four", "Succeeded").attempts
    assert second.started - first.ended >= 5 and third.started - second.ended >= 10


def test_k5_a_gang_that_kube_scheduler_keeps_off_its_node_is_tried_on_another(lab):
    port = [{"containerPort": 80, "hostPort": 8080}]
    squatter, pod = shell_pod("sleep 600", 1, nodeName="node-1"), shell_pod("true", 1)
    for spec in (squatter, pod):
        spec["containers"][0]["ports"] = port
    lab.apply(document("v1", "Pod", "squatter", **squatter))

    # The squatter's GPU makes its node the tighter fit.
    lab.apply(runtime("port", pod), train_job("port"))

    first, _ = lab.until("port", "Succeeded").attempts
    assert "did not start on node-1" in first.ending.message and "free ports" in first.ending.message
    assert lab.nodes("port") == ["node-2"]
    lab.kubectl("delete", "pod/squatter")
