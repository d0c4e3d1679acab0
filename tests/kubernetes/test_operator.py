"""Jobs on real kubelets, with two replicas of the operator running as pods under the shipped RBAC."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import httpx
import pytest

from tests.kubernetes.lab import (
    HOME,
    document,
    eventually,
    operator_pods,
    runtime,
    shell_pod,
    train_job,
    with_host_python,
)
from tests.shed import ROOT
from trainshed import jobs
from trainshed.api import keys
from trainshed.api.record import Outcome
from trainshed.controllers import teams
from trainshed.operator.install.deployment import HEALTH_PORT, REPORT_PORT

START_WITHIN = """
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
waitForPodsReady: {timeout: 20s}
"""
TORCH = {"name": "torch-distributed"}
BOTH = ["node-1", "node-2"]


@pytest.fixture(scope="module", autouse=True)
def checkpoints(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with operator_pods(cluster, "--checkpoint-host-path", folder, replicas=2, configuration=START_WITHIN):
        (torch,) = json.loads(
            json.dumps([r for r in jobs.builtin_runtimes() if r["metadata"]["name"] == TORCH["name"]])
        )
        with_host_python(torch["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"])
        cluster.kubectl("patch", "clustertrainingruntime", TORCH["name"], "--type=merge", "-p", json.dumps(torch))
        yield folder


def outcomes(record):
    return [attempt.ending.outcome for attempt in record.attempts if attempt.ending]


def test_pytorch_on_two_nodes_is_preempted_by_another_team_and_resumes_from_its_checkpoint(lab, checkpoints):
    lab.queue("owner", 8)
    command = ["torchrun", str(ROOT / "examples/digits.py"), "--steps", "200", "--pause", "0.08"]
    size = {"resourcesPerNode": {"limits": {keys.GPU: 4}}, "numProcPerNode": 1}
    lab.apply(train_job("digits", 2, runtime_ref=TORCH, command=command, **size))
    eventually(lambda: lab.record("digits").progress, lambda: lab.logs("digits"))

    lab.submit("urgent", "true", nodes=2, queue="owner")

    record = lab.until("digits", "Succeeded")
    assert outcomes(record) == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
    assert record.attempts[0].listens and record.attempts[0].checkpoint_at
    assert lab.record("urgent").attempts[0].started >= record.attempts[0].ended
    saved_at = re.search(r"saved a checkpoint at step (\d+)", lab.logs("digits"))[1]
    assert f"resuming at step {saved_at} on 2 ranks" in lab.logs("digits")
    assert lab.nodes("digits", 0) == lab.nodes("digits", 1) == BOTH
    assert list(checkpoints.glob(f"{lab.namespace}/digits-*/digits.pt"))
    assert lab.cluster.get(*HOME, "configmap", keys.INFO)["data"]["checkpoints"] == "true"


def test_the_kubeflow_sdk_check(cluster):
    command = [sys.executable, ROOT / "tests/conformance/kubeflow/sdk_check.py", "--timeout", "150"]

    result = subprocess.run(
        command, env=os.environ | {"KUBECONFIG": cluster.kubeconfig}, capture_output=True, text=True
    )

    assert result.stdout.endswith("11 passed, 0 failed\n"), result.stdout + result.stderr


def test_each_replica_serves_metrics_and_a_dashboard_from_which_a_job_is_cancelled(cluster, lab, unstarted):
    replicas = [pod["metadata"]["name"] for pod in cluster.get(*HOME, "pods")["items"]]
    link = httpx.URL(unstarted("dashboard", "--url", "--kubeconfig", cluster.kubeconfig).stdout.strip())
    assert len(replicas) == 2

    for replica in replicas:
        name = f"on-{replica[-5:]}"
        lab.submit(name, "echo six times seven is $((6 * 7)); sleep 600")
        lab.until(name, "Running")
        eventually(partial(lab.logs, name))
        path = f"/api/v1/namespaces/{keys.SYSTEM_NAMESPACE}/pods/{replica}:{HEALTH_PORT}/proxy/metrics"
        metrics = cluster.kubectl("get", "--raw", path).stdout
        assert f'trainshed_node_used_gpus{{node="{lab.nodes(name)[0]}"}} 4.0' in metrics

        with (
            cluster.forwarded(keys.SYSTEM_NAMESPACE, replica, REPORT_PORT) as address,
            httpx.Client(base_url=f"https://{address}", verify=False, trust_env=False, timeout=60) as browser,
        ):
            assert browser.get("/dashboard/").status_code == 401
            overview = browser.get(link.raw_path.decode(), follow_redirects=True)
            assert name in overview.text
            page = f"{overview.url.path}jobs/{lab.namespace}/TrainJob/{name}"
            shown = browser.get(page).text
            assert "six times seven is 42" in shown
            browser.post(f"{page}/cancel", data={"token": re.search(r'name="token" value="(.+?)"', shown)[1]})

        lab.until(name, "Cancelled")


def test_two_gangs_that_each_need_the_whole_cluster_never_hold_half_of_it_each(lab):
    # Quota would allow both, so that only the nodes decide.
    roomy = teams.cluster_queue("roomy", 16)
    roomy["spec"] = {key: roomy["spec"][key] for key in ("namespaceSelector", "resourceGroups")}
    lab.apply(roomy, teams.local_queue("roomy", lab.namespace))
    pod = shell_pod("sleep 2", 2)

    lab.apply(runtime("a", pod), runtime("b", pod), train_job("a", 4, "roomy"), train_job("b", 4, "roomy"))

    for name in "ab":
        assert outcomes(lab.until(name, "Succeeded")) == [Outcome.SUCCEEDED]
    first, second = sorted(map(lab.pods, "ab"), key=lambda pods: pods[0]["metadata"]["creationTimestamp"])
    last_end = max(pod["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"] for pod in first)
    assert len(first) == len(second) == 4
    assert min(pod["metadata"]["creationTimestamp"] for pod in second) >= last_end


def test_a_script_that_saves_on_sigterm_and_exits_0_is_requeued_and_its_log_is_kept(lab):
    script = "trap 'echo saved; exit 0' TERM; echo attempt $TRAINSHED_ATTEMPT; [ $TRAINSHED_ATTEMPT = 1 ] || sleep 600"
    lab.submit("saver", script, nodes=2, priority="low")
    lab.until("saver", "Running")

    lab.submit("urgent", "true", priority="high")

    assert outcomes(lab.until("saver", "Succeeded")) == [Outcome.PREEMPTED, Outcome.SUCCEEDED]
    assert sorted(lab.logs("saver").splitlines()) == 2 * ["attempt 0"] + 2 * ["attempt 1"] + 2 * ["saved"]


def test_a_job_that_lets_its_notice_pass_is_killed_without_a_second_grace(lab):
    script = "from trainshed import training; import time; training.should_stop(); time.sleep(600)"
    pod = with_host_python(shell_pod("", 4, terminationGracePeriodSeconds=15))
    lab.apply(runtime("deaf", pod), train_job("deaf", command=["python", "-c", script]))
    eventually(lambda: (attempt := lab.record("deaf").current) and attempt.listens, "its report")

    lab.kubectl("annotate", "trainjob/deaf", f"{keys.CANCEL}=true")

    (attempt,) = lab.until("deaf", "Cancelled").attempts
    assert 15 <= attempt.ended - attempt.ending.at < 2 * 15


def test_a_failed_rank_is_named_and_takes_its_gang_with_it(lab):
    lab.submit("broken", "case $(hostname) in *-1) echo bad; exit 7;; *) sleep 600;; esac", nodes=2)

    result = lab.until("broken", "Failed").result

    assert (result.rank, result.exit_code) == (1, 7)
    lab.said("trainjob/broken", "rank 1 exited with code 7", "Failed")
    assert lab.kubectl("logs", "-l", f"{keys.RANK}=1").stdout == "bad\n"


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


@pytest.fixture
def fast_queue(lab):
    """A queue whose flavor is node-2, which is tainted."""
    taint = {"key": "example.com/fast", "effect": "NoSchedule"}
    flavor = {"nodeLabels": {keys.HOSTNAME: "node-2"}, "tolerations": [taint | {"operator": "Exists"}]}
    queue = json.loads(json.dumps(teams.cluster_queue("fast", 4)).replace('"name": "trainshed"', '"name": "fast"'))
    lab.apply(
        document(queue["apiVersion"], "ResourceFlavor", "fast", **flavor),
        queue,
        teams.local_queue("fast", lab.namespace),
    )
    lab.kubectl("taint", "node", "node-2", "example.com/fast:NoSchedule")
    yield "fast"
    lab.kubectl("taint", "node", "node-2", "example.com/fast-")


def batch_job(name, labels, suspend):
    template = {"spec": shell_pod("sleep 600", 2)}
    return document("batch/v1", "Job", name, labels, suspend=suspend, parallelism=2, completions=2, template=template)


def test_a_suspended_job_with_a_queue_label_is_admitted_and_preempted_and_other_jobs_are_left_alone(lab, fast_queue):
    queued = {keys.QUEUE_NAME: fast_queue, keys.PRIORITY_CLASS: "low"}
    lab.apply(batch_job("ours", queued, True), batch_job("unlabelled", {}, True), batch_job("running", queued, False))
    lab.until("ours", "Running")
    assert lab.nodes("ours") == ["node-2", "node-2"]
    assert lab.get("job/ours")["spec"]["template"]["spec"]["nodeSelector"] == {keys.HOSTNAME: "node-2"}

    lab.submit("urgent", queue=fast_queue, priority="high")

    lab.until("urgent", "Running")
    assert lab.pods("urgent")[0]["spec"]["nodeSelector"] == {keys.HOSTNAME: "node-2"}
    assert lab.get("job/ours")["spec"]["suspend"] and lab.pods("ours") == []
    lab.kubectl("delete", "trainjob/urgent")
    assert outcomes(lab.until("ours", "Running", attempts=2)) == [Outcome.PREEMPTED]
    assert [lab.get("job", name)["metadata"]["generation"] for name in ("unlabelled", "running")] == [1, 1]
    assert len(lab.get("workloads")["items"]) == 1


def test_a_job_with_more_completions_than_places_takes_turns_in_them_and_gives_its_quota_back(lab):
    job = batch_job("turns", {keys.QUEUE_NAME: "default"}, True)
    job["spec"] |= {"completions": 3, "completionMode": "Indexed", "template": {"spec": shell_pod("true", 4)}}

    lab.apply(job)

    assert outcomes(lab.until("turns", "Succeeded")) == [Outcome.SUCCEEDED]
    assert lab.get("job/turns")["status"]["succeeded"] == 3
    eventually(lambda: lab.get("localqueue/default")["status"]["admittedWorkloads"] == 0)


def test_a_job_waits_for_its_runtime_its_queue_and_enough_nodes_and_says_which(lab):
    lab.apply(train_job("early", queue="later"))
    lab.said("trainjob/early", 'there is no TrainingRuntime "early"', "Suspended")
    faulty = runtime("early", shell_pod("true", 1))
    faulty["spec"]["template"]["spec"]["replicatedJobs"] *= 2
    faulty["spec"]["template"]["spec"]["replicatedJobs"][1] = faulty["spec"]["template"]["spec"]["replicatedJobs"][
        0
    ] | {"name": "b", "dependsOn": [{"name": "absent", "status": "Ready"}]}
    lab.apply(faulty)
    lab.said("trainjob/early", 'TrainingRuntime "early" is invalid', "Suspended")
    lab.apply(runtime("early", shell_pod("true", 1)))
    lab.said("trainjob/early", "later", "Suspended")
    lab.queue("later", 0)
    lab.until("early", "Succeeded")

    lab.submit("huge", nodes=3)

    assert lab.said("trainjob/huge", "12")["type"] == "Suspended"


def test_a_faulty_job_fails_alone_and_a_faulty_edit_changes_nothing(lab):
    faulty = train_job("faulty")
    faulty["metadata"]["annotations"][keys.GRACE] = "soon"
    lab.apply(faulty)
    lab.submit("sound")
    lab.said("trainjob/faulty", keys.GRACE, "Failed")
    assert lab.event("faulty", keys.GRACE)["type"] == "Warning"
    lab.until("sound", "Running")

    lab.kubectl("patch", "trainjob/sound", "--type=merge", "-p", '{"spec": {"trainer": {"numNodes": 2}}}')

    lab.event("sound", "stays in force")
    assert lab.record("sound").state == "Running" and len(lab.pods("sound")) == 1
    lab.kubectl("annotate", "trainjob/sound", f"{keys.CANCEL}=true")
    lab.until("sound", "Cancelled")


def test_a_faulty_edit_of_a_queue_is_shown_and_leaves_the_queue_as_it_was(lab):
    lab.queue("team", 4)
    lab.said("clusterqueue/team", "Can admit")

    lab.kubectl("annotate", "clusterqueue/team", f"{keys.MIN_RUN_TIME}=long")

    assert lab.said("clusterqueue/team", keys.MIN_RUN_TIME)["reason"] == "EditRefused"
    lab.event("team", keys.MIN_RUN_TIME)
    lab.submit("admitted", "true", queue="team")
    lab.until("admitted", "Succeeded")
    assert lab.get("clusterqueue/team")["metadata"]["annotations"][keys.MIN_RUN_TIME] == "long"
    lab.kubectl("annotate", "clusterqueue/team", f"{keys.MIN_RUN_TIME}-")
    eventually(lambda: [c["type"] for c in lab.get("clusterqueue/team")["status"]["conditions"]] == ["Active"])
    lab.queue("greedy", 5)
    assert lab.said("clusterqueue/greedy", "the nodes have 8")["reason"] == "OverCapacity"


def test_an_edit_that_makes_a_cycle_of_cohorts_takes_effect_once_the_cycle_is_gone(lab):
    def cohort(name, **spec):
        return document("kueue.x-k8s.io/v1beta2", "Cohort", name, **spec)

    lab.apply(cohort("top"), cohort("under", parentName="top"))

    lab.apply(cohort("top", parentName="under"))

    lab.event("top", "top -> under -> top")
    lab.said("cohort/top", "stays in force")
    lab.apply(cohort("under"))
    eventually(lambda: not lab.get("cohort/top")["status"].get("conditions"))
