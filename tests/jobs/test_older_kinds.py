"""The operators' kinds, Kubernetes' Job, and YuniKorn's annotations on them."""

import json

import pytest

from tests.jobs.builders import (
    batch_job,
    env,
    gang_of,
    legacy_job,
    on_kubernetes,
    on_one_machine,
    pod,
    refusal,
    render,
    variables,
)
from trainshed import jobs
from trainshed.api import keys
from trainshed.api.objects import name_of


def test_an_elastic_job_asks_for_a_range_and_is_told_what_it_got():
    policy = {"minReplicas": 2, "maxReplicas": 8, "rdzvId": "$(id)", "rdzvConf": [{"key": "timeout", "value": "9"}]}
    job = legacy_job("PyTorchJob", {"elasticPolicy": policy}, Worker=4)

    (pod_set,) = jobs.pod_sets(gang_of(job))
    pods = render(job, launch=on_one_machine(worker=3))

    assert (pod_set["minCount"], pod_set["count"], len(pods)) == (2, 8, 3)
    assert env(pods["j-worker-2"], "PET_NNODES", "PET_RDZV", "RANK") == {
        "PET_NNODES": "2:3",
        "PET_RDZV_ENDPOINT": "127.0.0.1:40000",
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ID": "$$(id)",
        "PET_RDZV_CONF": "timeout=9",
    }


def test_world_size_counts_processes_and_a_replaced_variable_is_noted():
    worker = {"replicas": 2, "template": pod("pytorch", env=variables(RANK="7"))}
    job = legacy_job("PyTorchJob", {"nprocPerNode": "4"}, Master=1, Worker=worker)

    assert env(render(job)["j-worker-1"], "RANK", "WORLD_SIZE") == {"RANK": "2", "WORLD_SIZE": "12"}
    assert any("RANK is replaced" in note for note in gang_of(job).notes)


def test_each_pod_has_a_service_of_its_own_name():
    job = legacy_job("JAXJob", Worker=2)
    pods = render(job)

    selected = {
        name_of(service): [
            h for h, p in pods.items() if service["spec"]["selector"].items() <= p["metadata"]["labels"].items()
        ]
        for service in jobs.companions(gang_of(job), on_kubernetes())
    }

    assert selected == {hostname: [hostname] for hostname in pods}


def test_on_one_machine_every_tensorflow_task_has_its_own_port_and_all_agree():
    pods = render(legacy_job("TFJob", Chief=1, Worker=2, PS=1), launch=on_one_machine())

    clusters = [json.loads(env(p)["TF_CONFIG"])["cluster"] for p in pods.values()]

    address = "127.0.0.1:4000{}".format
    assert clusters == [{"chief": [address(0)], "worker": [address(1), address(2)], "ps": [address(3)]}] * 4


def test_tf_config_is_sparse_for_dynamic_workers_and_absent_for_one_pod():
    pods = render(legacy_job("TFJob", {"enableDynamicWorker": True}, Worker=2, PS=1))

    cluster = json.loads(env(pods["j-worker-1"])["TF_CONFIG"])["cluster"]

    assert cluster == {"ps": ["j-ps-0.default.svc:2222"], "worker": {"1": "j-worker-1.default.svc:2222"}}
    assert env(render(legacy_job("TFJob", Worker=1))["j-worker-0"], "TF_") == {}


@pytest.mark.parametrize(
    ("job", "retries"),
    [
        (legacy_job("PyTorchJob", Master=1), 6),
        (legacy_job("TFJob", Worker=1), 0),
        (legacy_job("TFJob", {"runPolicy": {"backoffLimit": 2}}, Worker=1), 2),
        (legacy_job("TFJob", {"runPolicy": {"backoffLimit": 2}}, {keys.RETRIES: "5"}, Worker=1), 5),
        (batch_job(), 6),
        (batch_job(backoffLimit=0), 0),
    ],
)
def test_retries(job, retries):
    assert gang_of(job).retries == retries


def test_the_run_policy():
    scheduling = {"priorityClass": "first", "queue": "volcano"}
    run = {"suspend": True, "activeDeadlineSeconds": 9, "ttlSecondsAfterFinished": 0, "schedulingPolicy": scheduling}
    worker = {"template": pod("jax", {"priorityClassName": "second"})}

    gang = gang_of(legacy_job("JAXJob", {"runPolicy": run}, Worker=worker))

    assert (gang.suspend, gang.deadline, gang.ttl, gang.ttl_deletes_job, gang.pod_priority_class) == (
        True,
        9,
        0,
        True,
        "first",
    )
    assert [note.partition(":")[0] for note in gang.notes] == ["spec.runPolicy.schedulingPolicy.queue"]


def test_only_an_indexed_job_tells_its_pods_their_index():
    indexed = render(batch_job(completionMode="Indexed", completions=3, parallelism=9))
    queue = render(batch_job(parallelism=2))

    assert [env(p)["JOB_COMPLETION_INDEX"] for p in indexed.values()] == ["0", "1", "2"]
    assert [env(p, "JOB_") for p in queue.values()] == [{}, {}]


@pytest.mark.parametrize(
    ("job", "field"),
    [
        (legacy_job("PyTorchJob", Master=2), "spec.pytorchReplicaSpecs.Master.replicas"),
        (legacy_job("PyTorchJob", Boss=1), "spec.pytorchReplicaSpecs"),
        (
            legacy_job("PyTorchJob", Worker={"template": pod("main")}),
            "spec.pytorchReplicaSpecs.Worker.template.spec.containers",
        ),
        (
            legacy_job("PyTorchJob", {"elasticPolicy": {"minReplicas": 3, "maxReplicas": 2}}, Worker=2),
            "spec.elasticPolicy",
        ),
        (legacy_job("PyTorchJob", {"nprocPerNode": "many"}, Worker=2), "spec.nprocPerNode"),
        (legacy_job("TFJob", Chief=1, Master=1), "spec.tfReplicaSpecs"),
        (legacy_job("TFJob", PS=1), "spec.tfReplicaSpecs"),
        (legacy_job("TFJob", Worker=5000), "spec.tfReplicaSpecs"),
        (legacy_job("XGBoostJob", Worker=1), "spec.xgbReplicaSpecs"),
        (legacy_job("JAXJob", Worker=0), "spec.jaxReplicaSpecs"),
        (legacy_job("MPIJob", Worker=1), "spec.mpiReplicaSpecs"),
        (legacy_job("MPIJob", {"mainContainer": "x"}, Launcher=1, Worker=1), "spec.mainContainer"),
        (batch_job(parallelism=0), "spec.parallelism"),
        (batch_job(completions=2_000_000_000), "spec.completions"),
        (batch_job(completionMode="Indexed", completions=2, backoffLimitPerIndex=1), "spec.backoffLimitPerIndex"),
        (
            batch_job(completionMode="Indexed", completions=2, successPolicy={"rules": [{"succeededIndexes": "1-2"}]}),
            "spec.successPolicy",
        ),
    ],
)
def test_refusals(job, field):
    (found,) = refusal(job)

    assert found.startswith(field)


def yunikorn(
    group="g", groups='[{"name": "g", "minMember": 2, "minResource": {}}]', parameters="gangSchedulingStyle=Hard"
):
    written = {"task-group-name": group, "task-groups": groups, "schedulingPolicyParameters": parameters}
    annotations = {f"yunikorn.apache.org/{key}": value for key, value in written.items()}
    return batch_job(parallelism=2, template=pod("main", {"restartPolicy": "Never"}, annotations))


def test_yunikorns_timeout_has_its_default():
    assert gang_of(yunikorn()).start_timeout == 900


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (yunikorn(groups="[{"), "JSON list"),
        (yunikorn(groups='[{"name": "g", "minMember": 2}]'), "missing required field `minResource`"),
        (yunikorn(groups='[{"name": "g", "minMember": 2, "minResource": {"cpu": "lots"}}]'), "lots"),
        (yunikorn(groups='[{"name": "g", "minMember": 3, "minResource": {}}]'), "could never be complete"),
        (yunikorn(group="other"), '"other" is not among'),
        (yunikorn(parameters="placeholderTimeoutSeconds=60"), "is not a parameter"),
        (yunikorn(parameters="placeholderTimeoutInSeconds=0"), "whole number from 1"),
        (yunikorn(parameters="gangSchedulingStyle=hard"), "Soft or Hard"),
    ],
)
def test_what_yunikorn_would_pass_over_in_silence_is_refused(job, words):
    causes = refusal(job)

    assert all("annotations[yunikorn.apache.org/" in field for field in causes)
    assert words in str(causes)
