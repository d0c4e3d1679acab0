"""Merging a TrainJob into its runtime."""

import copy
from pathlib import Path

import pytest
import yaml

from tests.jobs.builders import (
    builtin,
    env,
    gang_of,
    main,
    on_kubernetes,
    on_one_machine,
    pod,
    prepared,
    refusal,
    render,
    replicated,
    runtime,
    train_job,
    variables,
)
from trainshed import jobs
from trainshed.api import keys, kinds
from trainshed.api.errors import Invalid
from trainshed.api.objects import name_of

GPU = keys.GPU
TOPOLOGY = "kueue.x-k8s.io/podset-"


def one_role(template, **fields):
    return runtime(replicated("node", "trainer", template), **fields)


@pytest.mark.parametrize("word", ["brief", "long" * 5000], ids=["small", "large"])
def test_a_namesake_gets_its_own_pods_and_any_edit_of_a_job_or_its_runtime_counts(word):
    job = train_job(args=[word])
    first, second = (jobs.pods(gang_of(job, runtime(), uid), on_kubernetes(node=1))[0] for uid in "ab")

    assert [each["metadata"]["labels"][keys.JOB_UID] for each in (first, second)] == ["a", "b"]
    assert gang_of(job, runtime(policy={"numNodes": 2})).roles[0].count == 2
    assert gang_of(train_job(args=[word], numNodes=3), runtime()).roles[0].count == 3
    assert gang_of(train_job(args=[word], labels={keys.QUEUE_NAME: "vision"}), runtime()).queue == "vision"
    assert gang_of(train_job(args=[word], annotations={keys.RETRIES: "4"}), runtime()).retries == 4


def test_only_a_train_job_names_a_runtime():
    namespaced = train_job({"runtimeRef": {"name": "ours", "kind": "TrainingRuntime"}})

    assert jobs.runtime_key(train_job()) == (kinds.CLUSTER_TRAINING_RUNTIME, "custom")
    assert jobs.runtime_key(namespaced) == (kinds.TRAINING_RUNTIME, "ours")
    assert jobs.runtime_key({"kind": "Job"}) is None
    with pytest.raises(Invalid, match=r'spec\.runtimeRef\.name: there is no runtime "ours"'):
        jobs.describe(namespaced, None)


def test_the_job_wins_field_by_field():
    base = pod(
        "node",
        args=["--old"],
        env=variables(A="1", B="1"),
        resources={"requests": {"memory": "1Gi", GPU: 2}, "limits": {GPU: 2}},
    )
    job = train_job(command=["new"], env=variables(B="2"), resourcesPerNode={"limits": {GPU: 4}})

    (rendered,) = render(job, one_role(base)).values()

    assert (main(rendered)["image"], main(rendered)["command"], main(rendered)["args"]) == ("image", ["new"], ["--old"])
    assert env(rendered, "A", "B") == {"A": "1", "B": "2"}
    assert main(rendered)["resources"] == {"requests": {"memory": "1Gi"}, "limits": {GPU: 4}}


def test_pods_are_named_after_the_job_and_the_attempt_and_rendering_changes_nothing():
    gang, successor = gang_of(train_job(numNodes=2)), gang_of(train_job(numNodes=2), uid="5678")
    before = copy.deepcopy(gang.roles)

    first, second = jobs.pods(gang, on_kubernetes(0)), jobs.pods(gang, on_kubernetes(1))

    assert len({name_of(p) for p in first + second + jobs.pods(successor, on_kubernetes(0))}) == 6
    assert first == jobs.pods(gang, on_kubernetes(0))
    assert gang.roles == before
    assert {
        keys.JOB_NAME: "j",
        keys.JOB_UID: "1234",
        keys.ROLE: "node",
        keys.ATTEMPT: "1",
        keys.RANK: "1",
        "jobset.sigs.k8s.io/jobset-name": "j",
        "batch.kubernetes.io/job-completion-index": "1",
    }.items() <= second[1]["metadata"]["labels"].items()
    assert env(second[1], "TRAINSHED", "JOB") == {"TRAINSHED_ATTEMPT": "1", "JOB_COMPLETION_INDEX": "1"}
    assert (second[1]["spec"]["restartPolicy"], second[1]["metadata"]["annotations"][keys.SLOT]) == ("Never", "1")


def test_the_largest_gang_shares_its_template_and_one_more_pod_is_refused():
    pods = list(render(train_job(numNodes=10_000, command=["torchrun"])).values())

    assert len(pods) == 10_000
    assert main(pods[0])["command"] is main(pods[-1])["command"]
    assert "limit is 10,000" in refusal(train_job(numNodes=10_001))["spec.trainer.numNodes"]


def test_settings_come_from_labels_and_annotations_before_the_manifest():
    base = one_role(
        pod("node", {"terminationGracePeriodSeconds": 0, "priorityClassName": "urgent"}),
        failurePolicy={"maxRestarts": 3},
        ttlSecondsAfterFinished=60,
    )
    labels = {keys.QUEUE_NAME: "vision", keys.PRIORITY_CLASS: "high", keys.MAX_EXEC_TIME: "600"}
    spec = {"suspend": True, "activeDeadlineSeconds": 90}

    usual, plain = gang_of(train_job()), gang_of(train_job(), base)
    told = gang_of(train_job(spec, labels=labels, annotations={keys.GRACE: "2m", keys.RETRIES: "0"}), base)

    assert (usual.queue, usual.grace, usual.retries, usual.notes) == ("default", 30, 0, ())
    assert (plain.grace, plain.retries, plain.pod_priority_class, plain.ttl, plain.ttl_deletes_job) == (
        0,
        3,
        "urgent",
        60,
        False,
    )
    assert (told.queue, told.priority_class, told.time_limit, told.deadline) == ("vision", "high", 600, 90)
    assert (told.grace, told.retries, told.suspend) == (120, 0, True)
    assert jobs.pods(told, on_kubernetes())[0]["spec"]["terminationGracePeriodSeconds"] == 120


CHANGE = {
    "nodeSelector": {"zone": "a"},
    "tolerations": [{"key": "new", "operator": "Exists"}],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "mine"}}],
    "containers": [{"name": "node", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
}


def runtime_patch(spec, target="node"):
    patch = {
        "template": {"spec": {"replicatedJobs": [{"name": target, "template": {"spec": {"template": {"spec": spec}}}}]}}
    }
    return {"runtimePatches": [{"manager": "example.com/team", "trainingRuntimeSpec": patch}]}


@pytest.mark.parametrize(
    "spec",
    [
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **CHANGE}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": CHANGE}]},
        runtime_patch(CHANGE),
    ],
    ids=lambda spec: next(iter(spec)),
)
def test_every_spelling_of_a_patch_gives_the_same_pod(spec):
    old = {
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"key": "old", "operator": "Exists"}],
        "volumes": [{"name": "data", "emptyDir": {}}],
    }

    (rendered,) = render(train_job(spec), one_role(pod("node", old))).values()

    assert rendered["spec"]["nodeSelector"] == {"disk": "ssd", "zone": "a"}
    assert (rendered["spec"]["tolerations"], rendered["spec"]["volumes"]) == (CHANGE["tolerations"], CHANGE["volumes"])
    assert (main(rendered)["command"], main(rendered)["volumeMounts"][0]["mountPath"]) == (["work"], "/data")


def test_v5_an_initializer_gets_its_uri_byte_for_byte_and_a_claim_that_it_shares_with_the_trainer():
    mounts = [{"name": "initializer", "mountPath": "/workspace"}]
    claim = {"metadata": {"name": "initializer"}, "spec": {"accessModes": ["ReadWriteOnce"]}}
    base = runtime(
        replicated("fetch", "dataset-initializer", pod("dataset-initializer", volumeMounts=mounts)),
        replicated("node", "trainer", pod("node", volumeMounts=mounts)),
        volumeClaimPolicies=[{"templates": [claim], "retentionPolicy": {"whenDeleted": "Retain"}}],
    )
    dataset = {"storageUri": "s3://bucket/$(HOME) a$$b", "env": variables(REGION="north"), "secretRef": {"name": "key"}}
    gang = gang_of(train_job({"initializer": {"dataset": dataset}}), base)

    trainer, fetch = jobs.pods(gang, on_one_machine())
    (made,) = jobs.companions(gang, on_one_machine())

    assert env(fetch, "STORAGE", "REGION") == {"STORAGE_URI": "s3://bucket/$$(HOME) a$$$$b", "REGION": "north"}
    assert main(fetch)["envFrom"] == [{"secretRef": {"name": "key"}}]
    volume = {"name": "initializer", "persistentVolumeClaim": {"claimName": "initializer-j"}}
    assert trainer["spec"]["volumes"] == fetch["spec"]["volumes"] == [volume]
    assert (name_of(made), made["spec"], made["metadata"]["annotations"]) == (
        "initializer-j",
        claim["spec"],
        {keys.RETAIN: "true"},
    )


def test_addresses_follow_the_runtimes_own_names_and_a_service_makes_them_resolve():
    base = runtime(
        replicated("cache", replicas=2, job={"parallelism": 2}),
        replicated("train", "trainer"),
        policy={"torch": {}},
        network={"subdomain": "net"},
    )

    pods = render(train_job(), base)
    (service,) = jobs.companions(gang_of(train_job(), base), on_kubernetes())

    assert list(pods) == ["j-train-0-0", "j-cache-0-0", "j-cache-0-1", "j-cache-1-0", "j-cache-1-1"]
    assert env(pods["j-train-0-0"])["PET_MASTER_ADDR"] == "j-train-0-0.net"
    assert env(pods["j-cache-1-0"]) == {"TRAINSHED_ATTEMPT": "0", "JOB_COMPLETION_INDEX": "0"}
    assert (name_of(service), service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == (
        "net",
        "None",
        True,
    )
    assert all(service["spec"]["selector"].items() <= p["metadata"]["labels"].items() for p in pods.values())


def test_topology_annotations_become_the_pod_sets_request():
    wishes = {
        f"{TOPOLOGY}required-topology": "block",
        f"{TOPOLOGY}slice-required-topology": "rack",
        f"{TOPOLOGY}slice-size": "2",
    }

    (pod_set,) = jobs.pod_sets(gang_of(train_job(numNodes=4), one_role(pod("node", annotations=wishes))))

    assert (pod_set["name"], pod_set["count"], pod_set.get("minCount")) == ("node", 4, None)
    assert pod_set["topologyRequest"] == {
        "required": "block",
        "podSetSliceRequiredTopology": "rack",
        "podSetSliceSize": 2,
    }


@pytest.mark.parametrize("name", ["a.b", "1st", "a/b", "Upper", "x" * 55])
def test_v1_a_name_that_would_break_later_is_refused_at_once(name):
    assert list(refusal(train_job(name=name))) == ["metadata.name"]


def test_v1_the_longest_name_depends_on_the_last_rank():
    assert len(next(iter(render(train_job(name="x" * 54, numNodes=10))))) == 63
    assert "shorten the name to 53" in refusal(train_job(name="x" * 54, numNodes=11))["metadata.name"]


@pytest.mark.parametrize(
    ("job", "field", "words"),
    [
        (train_job(numNodes=0), "spec.trainer.numNodes", "at least"),
        (train_job(env=variables(PET_NNODES="9")), "spec.trainer.env[0].name", "torch policy"),
        (train_job(numProcPerNode="gpu"), "spec.trainer.numProcPerNode", "request GPUs"),
        (
            train_job({"initializer": {"model": {"storageUri": "hf://a/b"}}}),
            "spec.initializer.model",
            "no replicated job",
        ),
        (train_job({"managedBy": "kueue.x-k8s.io/multikueue"}), "spec.managedBy", "MultiKueue"),
        (train_job(annotations={keys.GRACE: "soon"}), f"[{keys.GRACE}]", "soon"),
        (train_job(annotations={keys.RETRIES: "-1"}), f"[{keys.RETRIES}]", "-1"),
        (train_job(labels={keys.MAX_EXEC_TIME: "1h"}), f"[{keys.MAX_EXEC_TIME}]", "1h"),
        (train_job(runtime_patch({}, "nodes")), "replicatedJobs[0].name", "it has node"),
        (train_job(runtime_patch({"containers": [{"name": "extra"}]})), "containers[0].name", "cannot add"),
        (
            train_job(runtime_patch({"containers": [{"name": "node", "env": variables(A="1")}]})),
            "containers[0].env",
            "spec.trainer.env",
        ),
        (train_job(runtime_patch({"containers": CHANGE["containers"]})), "volumeMounts", 'no volume "data"'),
    ],
)
def test_a_job_that_could_not_run_is_refused_by_field(job, field, words):
    ((found, message),) = refusal(job).items()

    assert found.endswith(field)
    assert words in message


@pytest.mark.parametrize(
    ("template", "field"),
    [
        (pod("node", resources={"limits": {"cpu": 1}}), "requests[cpu]"),
        (pod("node", {"nodeName": "a"}), "nodeName"),
        (
            pod("node", annotations={f"{TOPOLOGY}required-topology": "a", f"{TOPOLOGY}preferred-topology": "b"}),
            "preferred-topology]",
        ),
        (
            pod("node", annotations={f"{TOPOLOGY}slice-required-topology": "a", f"{TOPOLOGY}slice-size": "2"}),
            "slice-size]",
        ),
    ],
)
def test_the_merged_pod_is_checked(template, field):
    (found,) = refusal(train_job(resourcesPerNode={"requests": {"cpu": 2}}), one_role(template))

    assert found.endswith(field)


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (one_role(pod("main")), 'container named "node"'),
        (runtime(replicated("node", "trainer", replicas=2)), "must be 1"),
        (runtime(replicated("a", "trainer"), replicated("b", "trainer")), "label only one"),
        (runtime(replicated("a", dependsOn=[{"name": "b", "status": "Ready"}]), replicated("b")), "list it earlier"),
        (runtime(successPolicy={"operator": "All", "targetReplicatedJobs": ["other"]}), 'no replicated job "other"'),
        (
            runtime(
                failurePolicy={"rules": [{"name": "r", "action": "FailJobSet", "onJobFailureMessagePatterns": ["("]}]}
            ),
            "regular expression",
        ),
        (runtime(replicated("node"), policy={"torch": {}}), "ancestor-step: trainer"),
        (runtime(policy={"mpi": {}}), 'replicated job "launcher"'),
        (
            runtime(policy={"torch": {"envInjection": {"targets": [{"jobName": "node", "containerNames": ["x"]}]}}}),
            'no container "x"',
        ),
    ],
)
def test_a_runtime_that_no_job_could_use_is_refused(broken, words):
    with pytest.raises(Invalid, match=words):
        jobs.check_runtime(broken)


def test_what_is_not_honoured_is_noted():
    base = builtin("plain")
    base["spec"]["podGroupPolicy"] = {"coscheduling": {}}

    notes = jobs.describe(prepared(train_job({"labels": {"a": "b"}}, numProcPerNode=4)), prepared(base)).notes

    assert [note.partition(":")[0] for note in notes] == [
        "spec.runtimeRef",
        "spec.labels",
        "spec.trainer.numProcPerNode",
    ]


def test_the_guides_example_renders():
    guide = (Path(__file__).parents[2] / "docs" / "runtimes.md").read_text()
    vision, job = yaml.safe_load_all(guide.split("```yaml")[1].split("```")[0])

    pods = render(job, vision)

    assert list(pods) == ["resnet-node-0-0", "resnet-node-0-1", "resnet-dataset-initializer-0-0"]
    assert gang_of(job, vision).retries == 2
