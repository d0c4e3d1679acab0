"""Jobs on real kubelets, with two replicas of the operator running as pods under the shipped RBAC."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx
import pytest

from tests.jobs.builders import builtin
from tests.kubernetes.lab import (
    CLAIM,
    HOME,
    document,
    eventually,
    operator_pods,
    outcomes,
    runtime,
    shell_pod,
    train_job,
    with_host_python,
)
from tests.kubernetes.testcluster import TOOL
from tests.shed import ROOT
from trainshed import jobs
from trainshed.api import keys
from trainshed.api.objects import name_of, with_metadata
from trainshed.api.record import Outcome
from trainshed.controllers import teams
from trainshed.operator.install.deployment import HEALTH_PORT, REPORT_PORT
from trainshed.operator.tokens import AUDIENCE
from trainshed.server.reports import REPORT_PATH

TORCH = {"name": "torch-distributed"}
BOTH = ["node-1", "node-2"]


@pytest.fixture(scope="module", autouse=True)
def checkpoints(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with operator_pods(cluster, "--checkpoint-host-path", folder, replicas=2):
        (torch,) = json.loads(
            json.dumps([r for r in jobs.builtin_runtimes() if r["metadata"]["name"] == TORCH["name"]])
        )
        with_host_python(torch["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"])
        cluster.kubectl("patch", "clustertrainingruntime", TORCH["name"], "--type=merge", "-p", json.dumps(torch))
        yield folder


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
            form = {"token": re.search(r'name="token" value="(.+?)"', shown)[1]}
            browser.post(f"{page}/cancel", data=form)

            lab.until(name, "Cancelled")
            eventually(lambda page=page, form=form: "has already ended" in browser.post(f"{page}/hold", data=form).text)
        assert all(workload["spec"]["active"] for workload in lab.get("workloads")["items"])


def test_a_report_token_is_in_no_object_and_is_good_only_for_its_own_attempts_reports(cluster, lab):
    lab.submit("reporter", "cat $KUBEFLOW_TRAINER_SERVER_TOKEN; echo; sleep 600")
    lab.until("reporter", "Running")
    token = eventually(lambda: lab.logs("reporter").strip())
    (pod,) = lab.pods("reporter")
    for_the_api = lab.kubectl(
        "create", "token", "default", "--bound-object-kind=Pod", f"--bound-object-name={name_of(pod)}"
    )
    of_no_pod = lab.kubectl("create", "token", "default", f"--audience={AUDIENCE}")

    assert token not in lab.kubectl("get", "pods,workloads,secrets,configmaps", "-o", "json").stdout
    assert "Unauthorized" in lab.kubectl("get", "--raw", "/apis", "--token", token, check=False).stderr
    with cluster.forwarded(keys.SYSTEM_NAMESPACE, "service/trainshed", REPORT_PORT) as address:

        def report(token):
            options = {"headers": {"Authorization": f"Bearer {token}"}, "verify": False, "trust_env": False}
            return httpx.post(
                f"https://{address}{REPORT_PATH}", json={"checkpointAge": 0}, timeout=60, **options
            ).status_code

        assert [report(other.strip()) for other in (for_the_api.stdout, of_no_pod.stdout, "nonsense")] == [403] * 3
        assert report(token) == 200 and lab.record("reporter").current.checkpoint_at
        lab.kubectl("annotate", "trainjob/reporter", f"{keys.CANCEL}=true")
        eventually(lambda: report(token) == 403)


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


@pytest.mark.parametrize("retention", ["Delete", "Retain"])
def test_a_jobs_claim_is_shared_by_its_nodes_and_goes_with_it_unless_it_is_retained(lab, tmp_path, retention):
    pod = shell_pod("touch /work/$(hostname); until [ $(ls /work | wc -l) = 2 ]; do sleep 0.2; done", 4)
    pod["containers"][0]["volumeMounts"] = [{"name": "work", "mountPath": "/work"}]
    sharing, template = runtime("sharing", pod), {"metadata": {"name": "work"}, "spec": CLAIM}
    policy = {"templates": [template], "retentionPolicy": {"whenDeleted": retention}}
    sharing["spec"]["template"]["spec"]["volumeClaimPolicies"] = [policy]
    lab.volume("work-sharing", tmp_path)

    lab.apply(sharing, train_job("sharing", 2))

    lab.until("sharing", "Succeeded")
    assert lab.nodes("sharing") == BOTH and len([*tmp_path.iterdir()]) == 2
    lab.kubectl("delete", "trainjob/sharing")
    eventually(lambda: not lab.get("pods,services")["items"])
    eventually(lambda: len(lab.get("persistentvolumeclaims")["items"]) == (retention == "Retain"))


def test_mpirun_starts_ranks_on_both_nodes_over_ssh(lab):
    """The built-in runtime, with the account and the ssh settings that its image would bring."""
    debian = TOOL["DEBIAN"]
    libraries = f"{next(debian.glob('usr/lib/*/libwrap.so.0')).parent}"
    files = {
        "/etc/passwd": "mpiuser:x:1000:1000::/home/mpiuser:/bin/sh\n",
        "/etc/ssh/ssh_config": "Port 2222\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n",
        "/home/mpiuser/.sshd_config": "Port 2222\nHostKey /home/mpiuser/.ssh/id_rsa\nStrictModes no\nPidFile none\n",
    }
    image = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "image"}}
    image["data"] = {Path(path).name: text for path, text in files.items()}
    mpi = with_metadata(builtin("mpi-distributed"), name="mpi") | {"kind": "TrainingRuntime"}
    for role in mpi["spec"]["template"]["spec"]["replicatedJobs"]:
        pod = role["template"]["spec"]["template"]["spec"]
        pod["volumes"] = [
            {"name": "image", "configMap": {"name": "image"}},
            {"name": "ssh", "hostPath": {"path": str(debian)}},
        ]
        pod["terminationGracePeriodSeconds"] = 1
        (container,) = pod["containers"]
        container["volumeMounts"] = [{"name": "image", "mountPath": path, "subPath": Path(path).name} for path in files]
        container["volumeMounts"].append({"name": "ssh", "mountPath": "/ssh", "readOnly": True})
        container["env"] = [{"name": "LD_LIBRARY_PATH", "value": libraries.replace(str(debian), "/ssh")}]
        if "command" in container:
            container["command"][0] = "/ssh" + container["command"][0]
        with_host_python(pod)
    command = [
        "mpirun.openmpi",
        "--mca",
        "plm_rsh_agent",
        "/ssh/usr/bin/ssh",
        "sh",
        "-c",
        "echo rank $OMPI_COMM_WORLD_RANK on $(hostname)",
    ]
    size = {"resourcesPerNode": {"limits": {keys.GPU: 4}}, "numProcPerNode": 1}

    lab.apply(image, mpi, train_job("mpi", 2, command=command, **size))

    eventually(lambda: lab.record("mpi").result)
    assert lab.record("mpi").state == "Succeeded", lab.logs("mpi")
    assert sorted(re.findall(r"rank \d on \S+", lab.logs("mpi"))) == [
        "rank 0 on mpi-launcher-0-0",
        "rank 1 on mpi-node-0-0",
    ]
    assert lab.nodes("mpi") == BOTH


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
