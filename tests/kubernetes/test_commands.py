"""The commands against real kubelets. The operator runs beside the cluster, with the rights that we ship."""

import json
import signal
from functools import partial

import pytest
import yaml

from tests.jobs.builders import batch_job, builtin, train_job
from tests.kubernetes.lab import IMAGE, eventually, install_for_outside
from tests.kubernetes.testcluster import started
from tests.pools.test_commands import pool
from tests.shed import opened
from trainshed.api import keys, kinds
from trainshed.api.objects import with_metadata
from trainshed.controllers import teams
from trainshed.jobs.handoff import POD_GROUPS

ADA = "system:serviceaccount:vision:ada"
FOREVER = "trap 'exit 0' TERM; echo begun; while true; do sleep 0.2; done"
ANY_MAP = {"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": True}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Ada and Bob may edit the namespace `vision`. Only Ada may also see the queues."""
    root = tmp_path_factory.mktemp("commands")
    with started(root / "cluster", "--nodes", "2", "--gpus", "4") as cluster, opened(root) as shed:
        access = install_for_outside(cluster)
        for words in (
            "namespace vision",
            "serviceaccount -n vision ada",
            "serviceaccount -n vision bob",
            "rolebinding -n vision team --clusterrole=edit --group=system:serviceaccounts:vision",
            f"clusterrolebinding ada --clusterrole=trainshed-observer --user={ADA}",
        ):
            cluster.kubectl("create", *words.split())
        with (root / "serve.log").open("w") as log:
            shed.server = shed.spawn("operator", "--kubeconfig", access, stderr=log)
        assert "ready" in shed.server.stdout.readline(), shed.logged()
        yield cluster


def user(root, kubeconfig):
    with opened(root) as shed:
        shed.env["TRAINSHED_KUBECONFIG"] = str(kubeconfig)
        yield shed
    assert not shed.home.exists(), "a command went to the embedded server"


@pytest.fixture
def admin(cluster, tmp_path):
    yield from user(tmp_path / "admin", cluster.kubeconfig)


@pytest.fixture
def ada(cluster, tmp_path):
    yield from user(tmp_path / "ada", cluster.kubeconfig_for("vision", "ada"))


@pytest.fixture
def bob(cluster, tmp_path):
    yield from user(tmp_path / "bob", cluster.kubeconfig_for("vision", "bob"))


@pytest.fixture(autouse=True)
def tidy(cluster):
    yield
    cluster.kubectl("delete", "trainjobs,jobs,workloads,clusterqueues", "-A", "--field-selector=metadata.name!=default")


def run(shed, name, script, *options, **more):
    return shed("run", "--name", name, "--image", IMAGE, "--runtime", "plain", *options, "sh", "-c", script, **more)


def until(cluster, name, state):
    def record():
        found = cluster.listed(kinds.WORKLOAD, f"{keys.JOB_NAME}={name}")
        return json.loads(found[0]["metadata"]["annotations"][keys.RECORD]) if found else {"state": None}

    eventually(lambda: record().get("state", "Queued") == state, f"{name} to be {state}")


def job_of(name, script="true", runtime="plain", **trainer):
    spec = {"runtimeRef": {"name": runtime}}
    return train_job(spec, name, image=IMAGE, command=["sh", "-c", script], **trainer)


def test_run_streams_every_rank_and_exits_with_the_jobs_code(cluster, ada):
    meet = "until nc first-node-0-0.first 9000 2> /dev/null; do sleep 0.2; done"  # Rank 0 has spoken by then.
    script = f'echo "$GIVEN, $PRIVATE."; case $(hostname) in *1) {meet}; echo broken; exit 3;; *) nc -l -p 9000;; esac'

    done = run(ada, "first", script, "--nodes", 2, "--gpus", 1, "--env", "GIVEN=hi", env={"PRIVATE": "key"}, code=3)

    assert sorted(done.stdout.splitlines()) == ["[0] hi, .", "[1] broken", "[1] hi, ."]
    assert done.stderr.count("folder and environment are not sent") == done.stderr.count("no checkpoint volume") == 1
    assert "rank 1 exited with code 3. Its last lines:\n  | hi, .\n  | broken" in done.stderr
    assert cluster.get("secrets", "-n", "vision")["items"] == []
    (row,) = ada.json("jobs")
    assert (row["namespace"], row["owner"], row["state"], row["exit_code"]) == ("vision", ADA, "Failed", 3)
    assert ada("logs", "first", "--rank", 0).stdout == "hi, .\n"
    assert "already ended" in ada("cancel", "first", code=1).stderr


def test_a_pool_has_its_node_and_a_job_is_moved_off_it_when_that_is_disabled(cluster, admin, ada):
    ours, other = (node["name"] for node in admin.json("nodes"))
    spec = {"nodeSelector": {keys.HOSTNAME: ours}, "taskDefaults": {"env": [{"name": "FROM", "value": "pool"}]}}
    admin.apply(pool("lab", namespaces=["vision"], **spec))
    cluster.kubectl("wait", "resourcepool/lab", "--for=condition=Ready")
    run(ada, "mover", f"echo $FROM; {FOREVER}", "-d", "--pool", "lab", "--gpus", 4)
    until(cluster, "mover", "Running")
    assert [(row["gpus"], row["used_gpus"], row["message"]) for row in ada.json("pools")] == [(4, 4, "")]

    admin("node", "disable", ours)
    until(cluster, "mover", "Queued")
    ada("move", "mover", "--queue", "default")
    until(cluster, "mover", "Running")

    job = ada.json("why", "mover")
    assert ([attempt["pods"][0]["node"] for attempt in job["attempts"]], job["retries"]) == ([ours, other], 0)
    eventually(lambda: ada("logs", "mover").stdout.count("pool\n") == 2)
    admin("node", "enable", ours)
    cluster.kubectl("delete", "resourcepool/lab")
    cluster.kubectl("wait", "--for=delete", "resourceflavor/lab")


def test_a_team_takes_back_its_gpus_and_the_commands_tell_the_story(cluster, admin, ada):
    admin("queue", "create", "vision", "--gpus", 4, "-n", "vision")
    assert "more than the 8 left" in admin("queue", "set", "vision", "--gpus", 9, code=1).stderr
    admin("queue", "set", "vision", "--gpus", 8)
    run(admin, "borrower", FOREVER, "-d", "--nodes", 2, "--gpus", 4)
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # Even if the tests run in the background.
    follower = admin.spawn("logs", "-f", "borrower", "--rank", 0, preexec_fn=interruptible)
    assert follower.stdout.readline() == "begun\n"
    until(cluster, "borrower", "Running")
    assert [node["used_gpus"] for node in admin.json("nodes")] == [4, 4]
    assert {q["name"]: q["borrowed_gpus"] for q in ada.json("queues")} == {"default": 8, "vision": 0}

    preview = run(ada, "owner", FOREVER, "--dry-run", "--queue", "vision", "--gpus", 4)
    assert "preempt" in preview.stdout and "borrower" in preview.stdout
    assert ada.json("jobs") == []

    run(ada, "owner", FOREVER, "-d", "--queue", "vision", "--gpus", 4)
    until(cluster, "owner", "Running")
    why = admin("why", "borrower").stdout
    assert "It is 4 GPUs short" in why and "attempt 0, Preempted" in why
    assert [row["name"] for row in admin.json("jobs")] == ["borrower"]
    assert len(admin.json("jobs", "-A")) == 2
    assert "still has jobs (owner)" in admin("queue", "delete", "vision", code=1).stderr

    ada("cancel", "owner")
    ada("wait", "owner", code=143)
    assert follower.stdout.readline() == "begun\n"
    follower.send_signal(signal.SIGINT)
    assert follower.communicate()[1].endswith("Cancel it:  trainshed cancel borrower\n")
    admin("queue", "delete", "vision")
    eventually(lambda: "vision" not in cluster.kubectl("get", "clusterqueues,localqueues", "-A", "-o", "name").stdout)


def test_a_researcher_holds_and_releases_without_writing_workloads(cluster, admin, ada):
    job = job_of("paused", FOREVER)
    ada.apply(job | {"spec": job["spec"] | {"suspend": True}})
    until(cluster, "paused", "Running")

    ada("hold", "paused")
    until(cluster, "paused", "Held")
    ada("release", "paused")
    until(cluster, "paused", "Running")

    admin("hold", "-n", "vision", "paused")
    until(cluster, "paused", "Held")
    ada("release", "paused")
    until(cluster, "paused", "Running")


def test_a_user_who_cannot_see_the_queues_is_told_so_and_can_still_work(cluster, bob):
    done = run(bob, "blind", "echo fine")
    assert done.stdout == "fine\n"
    assert "whether the job can ever start was not checked" in done.stderr

    run(bob, "huge", "true", "-d", "--gpus", 99)
    why = eventually(lambda: "99" in (said := bob("why", "huge").stdout) and said)
    assert "No more can be said: you may not list" in why
    assert "When it would start is unknown" in run(bob, "maybe", "true", "--dry-run").stdout
    assert "trainshed-observer" in bob("queues", code=1).stderr
    assert "outside the namespace vision" in bob("jobs", "-A").stderr
    assert "forbidden" in bob("logs", "-n", "default", "blind", code=1).stderr


def test_bad_input_gets_the_embedded_servers_messages_and_changes_nothing(cluster, admin, shed):
    good = teams.cluster_queue("speech", 1)
    bad = [job_of("typo", numNode=2), job_of("lost", runtime="nowhere"), job_of("Bad_Name"), {"kind": "JobSet"}]

    there, here = (place.apply(good, *bad, code=1).stderr for place in (admin, shed))

    assert there == here
    assert len(there.splitlines()) == 1 + len(bad)
    assert "speech" not in cluster.kubectl("get", "clusterqueues").stdout
    assert "--queue: there is no LocalQueue" in run(admin, "j", "true", "--queue", "none", code=1).stderr


def test_one_document_that_the_cluster_refuses_stops_them_all(ada):
    said = ada.apply(job_of("fine"), teams.cluster_queue("mine", 1), code=1).stderr

    assert "nothing was changed" in said and "cannot create resource" in said
    assert ada.json("jobs") == []


def test_apply_converts_older_versions_and_takes_turns_with_kubectl(cluster, admin):
    flavors = [{"name": "trainshed", "resources": [{"name": "cpu", "nominalQuota": 2}]}]
    spec = {"cohort": "old", "resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}]}
    queue = {"apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "ClusterQueue", "metadata": {"name": "old"}, "spec": spec}
    space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new"}}
    everything = (with_metadata(job_of("applied"), namespace="new"), queue, space)

    def actions(*documents):
        return [line.split()[1] for line in admin.apply(*documents).stdout.splitlines()]

    assert actions(*everything) == ["created"] * 3
    assert cluster.get("clusterqueue", "old")["spec"]["cohortName"] == "old"
    assert actions(*everything) == ["unchanged"] * 3
    assert actions(queue | {"spec": {"resourceGroups": spec["resourceGroups"]}}) == ["configured"]
    assert "cohortName" not in cluster.get("clusterqueue", "old")["spec"]
    cluster.apply(everything[0])
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}}
    assert [actions(service | {"spec": {"ports": [{"port": n}]}}) for n in (80, 81)] == [["created"], ["configured"]]

    delete = partial(admin, "delete", "-f", "-", input=yaml.safe_dump(queue))
    assert [delete().stdout, admin("delete", "-n", "new", "applied").stdout] == [
        "clusterqueue/old deleted\n",
        "trainjob/applied deleted\n",
    ]
    eventually(lambda: delete().stdout == "clusterqueue/old not found\n")


def test_a_batch_job_goes_through_the_queue(cluster, ada):
    job = batch_job()
    job["spec"]["template"]["spec"]["containers"][0] |= {"image": IMAGE, "command": ["sh", "-c", FOREVER]}
    cluster.kubectl("create", "job", "-n", "vision", "unqueued", f"--image={IMAGE}", "--", "true")

    ada.apply(job)
    until(cluster, "j", "Running")

    assert ada.apply(job).stdout == "job/j unchanged\n"
    assert [(row["name"], row["queue"]) for row in ada.json("jobs")] == [("j", "default")]
    assert ada("logs", "j").stdout == "begun\n"


def test_a_cluster_is_used_only_when_it_is_named(cluster, unstarted):
    def nodes(*words, **env):
        return len(json.loads(unstarted(*words, "-o", "json", env=env).stdout))

    file, context = str(cluster.kubeconfig), yaml.safe_load(cluster.kubeconfig.read_text())["current-context"]

    assert nodes("--kubeconfig", file, "nodes") == nodes("nodes", "--kubeconfig", file) == 2
    assert nodes("nodes", "--context", context, KUBECONFIG=file) == 2
    assert nodes("nodes", KUBECONFIG=file) == 1
    assert "talks to no cluster" in unstarted("--kubeconfig", file, "stop", code=2).stderr
    assert "there is no kubeconfig at" in unstarted("jobs", "--kubeconfig", "missing", code=1).stderr


def test_text_that_is_no_name_stays_out_of_paths(admin):
    assert "is not a namespace" in admin("jobs", "-n", "../nodes", code=1).stderr
    assert "there is no job" in admin("why", "a?watch=true", code=1).stderr


def stand_in_for(kind, **fields):
    """A CRD with the fields of the real one that we write. Any other would be pruned."""
    spec = {"type": "object", "properties": {"minMember": {"type": "integer"}, "minResources": ANY_MAP, **fields}}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    version = {"name": kind.versions[0], "served": True, "storage": True, "schema": schema}
    names = {"kind": kind.name, "plural": kind.plural}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {"group": kind.group, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def runtime_with(name, pod_spec=None, **policy):
    runtime = with_metadata(builtin("plain"), name=name)
    runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"] |= pod_spec or {}
    return runtime | {"spec": runtime["spec"] | ({"podGroupPolicy": policy} if policy else {})}


def pods_of(cluster, attempt, count):
    def found():
        pods = cluster.listed(kinds.POD, f"{keys.JOB_NAME}=handed,{keys.ATTEMPT}={attempt}")
        return len(pods) == count and pods

    return eventually(found, f"the pods of attempt {attempt}")


def test_a_gang_handed_to_coscheduling_is_not_pinned_and_is_still_ours_to_preempt(cluster, admin):
    """The default scheduler binds the pods, and knows nothing of their group."""
    cluster.apply(stand_in_for(POD_GROUPS["coscheduling"], scheduleTimeoutSeconds={"type": "integer"}))
    cluster.await_definitions()
    job = job_of("handed", FOREVER, "grouped", numNodes=2, resourcesPerNode={"limits": {keys.GPU: 4}})

    assert "podGroupPolicy" not in admin.apply(runtime_with("grouped", coscheduling={}), job).stderr
    until(cluster, "handed", "Running")

    (group,) = cluster.get("podgroups.scheduling.x-k8s.io")["items"]
    assert group["spec"] == {"minMember": 2, "minResources": {keys.GPU: "8"}, "scheduleTimeoutSeconds": 60}
    assert group["metadata"]["ownerReferences"][0]["name"] == "handed"
    for pod in pods_of(cluster, 0, 2):
        assert "affinity" not in pod["spec"]
        assert pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] == group["metadata"]["name"]

    run(admin, "urgent", FOREVER, "-d", "--priority", "high", "--gpus", 1)
    until(cluster, "urgent", "Running")
    assert "attempt 0, Preempted" in admin("why", "handed").stdout
    assert cluster.get("podgroups.scheduling.x-k8s.io")["items"] == []


def test_a_gang_handed_to_volcano_waits_for_its_kind_and_then_has_a_group(cluster, admin):
    admin.apply(runtime_with("volcanic", volcano={}), job_of("handed", runtime="volcanic", numNodes=2))
    eventually(lambda: "has no PodGroups of scheduling.volcano.sh/v1beta1" in admin("why", "handed").stdout)

    cluster.apply(stand_in_for(POD_GROUPS["volcano"], queue={"type": "string"}, minTaskMember=ANY_MAP))
    (group,) = eventually(
        lambda: cluster.kubectl("get", "podgroups.scheduling.volcano.sh", "-o", "name", check=False).stdout.split()
    )

    spec = {"minMember": 2, "minResources": {}, "minTaskMember": {"node": 2}, "queue": "default"}
    assert cluster.get(group)["spec"] == spec
    for pod in pods_of(cluster, group.rpartition("-")[2], 2):
        assert pod["spec"]["schedulerName"] == "volcano"
        assert group.endswith("/" + pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"])


def test_a_pools_gang_scheduler_takes_the_jobs_that_name_none(cluster, admin):
    admin.apply(pool("theirs", gangScheduler="yunikorn", nodeSelector={keys.HOSTNAME: "node-2"}))
    cluster.kubectl("wait", "resourcepool/theirs", "--for=condition=Ready")
    eventually(lambda: "theirs" in cluster.kubectl("get", "localqueues").stdout)

    run(admin, "handed", "true", "-d", "--pool", "theirs", "--nodes", 2, "--gpus", 2)

    for pod in pods_of(cluster, 0, 2):
        assert pod["spec"]["schedulerName"] == "yunikorn" and "affinity" not in pod["spec"]
        (group,) = json.loads(pod["metadata"]["annotations"]["yunikorn.apache.org/task-groups"])
        assert (group["minMember"], group["nodeSelector"][keys.HOSTNAME]) == (2, "node-2")
    cluster.kubectl("delete", "trainjob/handed", "resourcepool/theirs")
    cluster.kubectl("wait", "--for=delete", "resourceflavor/theirs")


def test_a_gang_handed_to_yunikorn_is_a_new_application_each_time_and_keeps_to_its_flavor(cluster, admin):
    linux = {"kubernetes.io/os": "linux"}
    cluster.kubectl(
        "patch", "resourceflavor", keys.SHARED, "--type=merge", "-p", json.dumps({"spec": {"nodeLabels": linux}})
    )
    job = job_of("handed", runtime="unicorn", resourcesPerNode={"limits": {keys.GPU: 1}})
    admin.apply(runtime_with("unicorn", {"schedulerName": "yunikorn"}), job)
    (first,) = pods_of(cluster, 0, 1)

    admin("hold", "handed")
    until(cluster, "handed", "Held")
    admin("release", "handed")
    (second,) = pods_of(cluster, 1, 1)

    assert len({pod["metadata"]["labels"]["yunikorn.apache.org/app-id"] for pod in (first, second)}) == 2
    assert json.loads(second["metadata"]["annotations"]["yunikorn.apache.org/task-groups"]) == [
        {"name": "node", "minMember": 1, "minResource": {keys.GPU: "1"}, "nodeSelector": linux}
    ]
