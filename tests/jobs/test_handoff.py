"""What each of the other schedulers is given. None of them is run."""

import json
import re

import pytest

from tests.jobs.builders import builtin, corpus, gang_of, legacy_job, on_kubernetes, pod, prepared, train_job
from trainshed import jobs
from trainshed.jobs import handoff
from trainshed.jobs.handoff import Groups, Handoff

YK = "yunikorn.apache.org/"
TWO_GPUS = {"requests": {"cpu": "1500m"}, "limits": {"nvidia.com/gpu": 2}}


def with_policy(name="torch-distributed", annotations=None, **policy):
    runtime = builtin(name)
    runtime["spec"]["podGroupPolicy"] = policy
    runtime["spec"]["template"]["metadata"] = {"annotations": annotations or {}}
    return runtime


def handed(job, runtime=None, attempt=0, override=None, uid="1234"):
    """The PodGroups and the marked pods."""
    gang = gang_of(job, runtime, uid)
    groups = Groups(handoff.choose(gang, runtime and prepared(runtime), override), gang, attempt)
    pods = jobs.pods(gang, on_kubernetes(attempt))
    return groups.objects(pods), [groups.mark(p) for p in pods]


def yunikorn_job(**spec):
    def role(count, resources, **more):
        template = pod("pytorch", {"schedulerName": "yunikorn", **more}, resources=resources)
        return {"replicas": count, "template": template}

    workers = role(3, TWO_GPUS, nodeSelector={"gpu": "h100"}, tolerations=[{"key": "gpu", "operator": "Exists"}])
    return legacy_job("PyTorchJob", spec, Master=role(1, {"requests": {"memory": "1Gi"}}), Worker=workers)


def test_a_gang_that_names_no_other_scheduler_stays_ours():
    assert handoff.choose(gang_of(train_job()), prepared(builtin("torch-distributed"))) is None
    assert handoff.choose(gang_of(legacy_job("PyTorchJob", Worker=2)), None) is None


def test_coscheduling_gets_the_gangs_total_and_a_label_on_every_pod():
    runtime = with_policy(coscheduling={"scheduleTimeoutSeconds": 90})

    (group,), pods = handed(train_job(numNodes=3, resourcesPerNode=TWO_GPUS), runtime)

    assert (group["apiVersion"], group["kind"]) == ("scheduling.x-k8s.io/v1alpha1", "PodGroup")
    resources = {"cpu": "4500m", "nvidia.com/gpu": "6"}
    assert group["spec"] == {"minMember": 3, "minResources": resources, "scheduleTimeoutSeconds": 90}
    assert [p["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] for p in pods] == [group["metadata"]["name"]] * 3
    assert not any("schedulerName" in p["spec"] or "nodeName" in p["spec"] for p in pods)


def test_volcano_gets_its_queue_topology_and_roles():
    queue = {"scheduling.volcano.sh/queue-name": "research"}
    runtime = with_policy(annotations=queue, volcano={"networkTopology": {"highestTierAllowed": 2}})

    (group,), pods = handed(train_job(numNodes=2, resourcesPerNode=TWO_GPUS), runtime)

    assert group["apiVersion"] == "scheduling.volcano.sh/v1beta1"
    assert group["spec"] == {
        "minMember": 2,
        "minTaskMember": {"node": 2},
        "minResources": {"cpu": "3", "nvidia.com/gpu": "4"},
        "queue": "research",
        "networkTopology": {"mode": "hard", "highestTierAllowed": 2},
    }
    marks = {"scheduling.k8s.io/group-name": group["metadata"]["name"], "volcano.sh/task-spec": "node"}
    assert [marks.items() <= p["metadata"]["annotations"].items() for p in pods] == [True, True]
    assert {p["spec"]["schedulerName"] for p in pods} == {"volcano"}


def test_a_jobs_volcano_queue_wins_over_its_runtimes():
    runtime = with_policy(annotations={"scheduling.volcano.sh/queue-name": "research"}, volcano={})

    (group,), _ = handed(train_job(annotations={"scheduling.volcano.sh/queue-name": "urgent"}), runtime)

    assert group["spec"]["queue"] == "urgent"


def test_kubeflows_volcano_example():
    runtime, job = corpus("kubeflow/trainjobs/volcano.yaml")

    (group,), _ = handed(job, runtime)

    assert (group["spec"]["minMember"], group["spec"]["minResources"]) == (4, {"cpu": "4", "memory": "8Gi"})
    assert group["spec"]["queue"] == "default"


def test_yunikorn_gets_a_task_group_for_each_role_and_no_object():
    groups, pods = handed(yunikorn_job())

    assert groups == []
    annotations = [p["metadata"]["annotations"] for p in pods]
    assert [a[YK + "task-group-name"] for a in annotations] == ["master", "worker", "worker", "worker"]
    (listed,) = {a[YK + "task-groups"] for a in annotations}
    assert json.loads(listed) == [
        {"name": "master", "minMember": 1, "minResource": {"memory": "1Gi"}},
        {
            "name": "worker",
            "minMember": 3,
            "minResource": {"cpu": "1500m", "nvidia.com/gpu": "2"},
            "nodeSelector": {"gpu": "h100"},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
        },
    ]
    parameters = "placeholderTimeoutInSeconds=900 gangSchedulingStyle=Hard"
    assert {a[YK + "schedulingPolicyParameters"] for a in annotations} == {parameters}


def test_an_elastic_gang_counts_its_minimum():
    _, pods = handed(yunikorn_job(elasticPolicy={"minReplicas": 2, "maxReplicas": 3}))

    _, workers = json.loads(pods[0]["metadata"]["annotations"][YK + "task-groups"])
    assert workers["minMember"] == 2


def test_each_attempt_of_each_job_is_a_new_application():
    def application(**which):
        (only,) = {p["metadata"]["labels"][YK + "app-id"] for p in handed(yunikorn_job(), **which)[1]}
        return only

    assert application() == application()
    assert len({application(), application(attempt=1), application(uid="a namesake")}) == 3


def test_a_long_name_still_gives_a_valid_label():
    (group,), _ = handed(train_job(name="a" * 39 + "-" + "b" * 14), with_policy(coscheduling={}), attempt=12345)

    assert re.fullmatch("[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", group["metadata"]["name"])


def test_pods_that_wait_for_others_are_a_group_of_their_own():
    runtime = with_policy("torch-with-initializers", volcano={})

    groups, pods = handed(train_job(numNodes=4), runtime)

    members = [p["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for p in pods]
    assert [members.count(g["metadata"]["name"]) for g in groups] == [g["spec"]["minMember"] for g in groups] == [4, 2]


@pytest.mark.parametrize("runtime", [builtin("torch-distributed"), with_policy(volcano={})])
def test_an_override_wins_over_the_runtime(runtime):
    groups, (only,) = handed(train_job(), runtime, override=Handoff("yunikorn", queue="root.vision"))

    assert groups == []
    assert (only["spec"]["schedulerName"], only["metadata"]["labels"][YK + "queue"]) == ("yunikorn", "root.vision")


def test_what_the_other_scheduler_honours_is_no_longer_noted():
    queued = yunikorn_job()
    queued["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["metadata"]["labels"] = {YK + "queue": "root.a"}

    for job, runtime in ((train_job(), prepared(with_policy(volcano={}))), (queued, None)):
        gang = gang_of(job, runtime)
        assert len(handoff.notes(gang, None)) == 1
        assert handoff.notes(gang, handoff.choose(gang, runtime)) == []
