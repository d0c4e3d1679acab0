import pytest
from kubeflow_trainer_api import models

from tests.api.builders import JOB, MPI_JOB, PYTORCH_JOB, RUNTIME, TRAIN_JOB, edited, prepared, refusal
from trainshed.api import documents, keys, kinds

QUEUE_LABEL = f"metadata.labels[{keys.QUEUE_NAME}]"
PATCHED_POD = "spec.runtimePatches[0].trainingRuntimeSpec.template.spec.replicatedJobs[0].template.spec.template.spec"
PATCH = {"manager": "acme.io/me", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [{"name": "node"}]}}}}
PATCHED = edited(TRAIN_JOB, {"spec.runtimePatches": [PATCH], f"{PATCHED_POD}.serviceAccountName": "me"})


@pytest.mark.parametrize(("given", "field", "annotation"), [("auto", None, "auto"), ("4", 4, None), (4, 4, None)])
def test_the_sdk_can_read_every_spelling_of_processes_per_node(given, field, annotation):
    doc = edited(TRAIN_JOB, {"spec.trainer.numProcPerNode": given})
    stored = prepared(doc)
    job = models.TrainerV1alpha1TrainJob.from_dict(stored)
    assert job.spec.trainer.num_proc_per_node == field
    assert (job.metadata.annotations or {}).get(keys.NUM_PROC_PER_NODE) == annotation
    assert job.spec.runtime_ref.kind == "ClusterTrainingRuntime"
    assert prepared(doc, stored) == stored


@pytest.mark.parametrize(
    ("policy", "stored"),
    [
        ({"torch": {}}, {"torch": {}}),
        ({"torch": None}, {"torch": {}}),
        ({"torch": None, "jax": {}}, {"jax": {}}),
        ({"numNodes": 2}, {"numNodes": 2}),
    ],
)
def test_a_policy_is_chosen_by_being_there(policy, stored):
    assert prepared(edited(RUNTIME, {"spec.mlPolicy": policy}))["spec"]["mlPolicy"] == stored


@pytest.mark.parametrize(
    ("doc", "field", "value", "words"),
    [
        (RUNTIME, "spec.mlPolicy", {"torch": {}, "mpi": {}}, "keep one policy"),
        (TRAIN_JOB, "spec.managedBy", "kueue.x-k8s.io/multikueue", "MultiKueue"),
        (TRAIN_JOB, "spec.trainer.command", "python train.py", "must be a list"),
        (TRAIN_JOB, "spec.trainer.args", ["a"] * 129, "at most 128"),
        (TRAIN_JOB, "spec.trainer.numProcPerNode", "0", "auto, cpu, gpu or a number"),
        (TRAIN_JOB, "spec.initializer.model.storageUri", "org/name", "a URI"),
        (PATCHED, "spec.runtimePatches[0].manager", "me", "a domain and a path"),
        (PATCHED, f"{PATCHED_POD}.priorityClassName", "high", "unknown field"),
        (TRAIN_JOB, f"metadata.annotations[{keys.GRACE}]", "30", "no unit"),
        (JOB, f"metadata.annotations[{keys.RETRIES}]", "many", "whole number"),
        (PYTORCH_JOB, "metadata.annotations[trainshed.dev/retry]", "3", f'did you mean "{keys.RETRIES}"'),
        (TRAIN_JOB, f"metadata.labels[{keys.GRACE}]", "30s", "put it under annotations"),
        (TRAIN_JOB, f"metadata.labels[{keys.MAX_EXEC_TIME}]", "1h", "whole number"),
        (JOB, "spec.template.spec.restartPolicy", "Always", "Never or OnFailure"),
        (MPI_JOB, "spec.runLauncherAsWorker", True, "v2beta1"),
    ],
)
def test_refusals(doc, field, value, words):
    assert words in refusal(edited(doc, {field: value}))[field]


def test_an_mpi_job_stays_the_version_that_it_was_submitted_as():
    v2 = prepared(edited(MPI_JOB, {"apiVersion": "kubeflow.org/v2beta1", "spec.mpiImplementation": "Intel"}))
    assert (v2["apiVersion"], v2["metadata"]["annotations"]) == ("kubeflow.org/v1", {keys.MPI_VERSION: "v2beta1"})
    for stored in (v2, prepared(MPI_JOB)):
        for version in kinds.MPI_JOB.versions:
            assert prepared(documents.served(kinds.MPI_JOB, stored, version), stored) == stored


@pytest.mark.parametrize(
    ("doc", "suspend", "placement", "fixed", "active"),
    [
        (PATCHED, "spec.suspend", PATCHED_POD, "spec.trainer.numNodes", {"jobsStatus": [{"active": 1}]}),
        (JOB, "spec.suspend", "spec.template.spec", "spec.parallelism", {"active": 1}),
        (
            PYTORCH_JOB,
            "spec.runPolicy.suspend",
            "spec.pytorchReplicaSpecs.Worker.template.spec",
            "spec.pytorchReplicaSpecs.Worker.replicas",
            {"replicaStatuses": {"Worker": {"active": 1}}},
        ),
    ],
)
def test_only_a_job_at_rest_may_change_its_queue_and_placement(doc, suspend, placement, fixed, active):
    running = prepared(doc)
    suspended = prepared(edited(running, {suspend: True}), running)
    stopping = suspended | {"status": active}
    for move in ({QUEUE_LABEL: "other"}, {f"{placement}.nodeSelector": {"zone": "b"}}):
        assert prepared(edited(suspended, move), suspended) == edited(suspended, move)
        for old in (running, stopping):
            assert "immutable" in str(refusal(edited(old, move), old))
    for change in ({fixed: 5}, {f"{placement}.serviceAccountName": "root"}):
        assert "immutable" in str(refusal(edited(suspended, change), suspended))
