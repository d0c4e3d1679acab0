"""Statuses as the kinds' own clients read them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from kubeflow.trainer.backends.kubernetes.backend import KubernetesBackend
from kubeflow_trainer_api import models

from tests.jobs.builders import batch_job, legacy_job, prepared, running, train_job
from trainshed import jobs
from trainshed.api.objects import name_of, with_metadata
from trainshed.api.record import Attempt, Ending, Outcome, Record, State

PREEMPTED = Ending(Outcome.PREEMPTED, 20, "vision took its GPUs back")


def record(state, ending=None, **fields):
    attempts = (Attempt(0, "admission", 10, ending=ending),)
    return Record(state=state, attempts=attempts, result=ending if state.is_final else None, **fields)


def step(attempt, seen, now=100):
    """Write the status, as the controller does."""
    status = jobs.status(attempt.gang, seen, attempt.pods, now)
    attempt.gang = replace(attempt.gang, job=attempt.gang.job | {"status": status})
    return status


def conditions(status):
    return [(c["type"], c["status"], c["reason"]) for c in status.get("conditions", ())]


def sdk(attempt):
    """The real SDK's backend, whose requests are answered from the attempt."""

    def answer(value):
        return lambda *args, **options: SimpleNamespace(get=lambda timeout: value)

    pods = [with_metadata(p, creationTimestamp="2030-01-01T00:00:00Z") for p in attempt.pods]
    runtime = next(r for r in jobs.builtin_runtimes() if name_of(r) == attempt.gang.job["spec"]["runtimeRef"]["name"])
    stored = {"trainjobs": with_metadata(attempt.gang.job, namespace="default"), "trainingruntimes": prepared(runtime)}
    backend = KubernetesBackend.__new__(KubernetesBackend)
    backend.namespace = "default"
    backend.core_api = SimpleNamespace(list_namespaced_pod=answer(SimpleNamespace(to_dict=lambda: {"items": pods})))
    backend.custom_api = SimpleNamespace(
        get_namespaced_custom_object=lambda *path, **options: answer(stored[path[3]])()
    )
    return backend


def started(runtime="torch-distributed"):
    attempt = running(train_job({"runtimeRef": {"name": runtime}}, numNodes=2), runtime)
    attempt.start_due()
    return attempt


@pytest.mark.parametrize(
    ("runtime", "program"),
    [
        ("torch-distributed", "torchrun"),
        ("mpi-distributed", "mpirun"),
        ("jax-distributed", "python"),
        ("xgboost-distributed", "python"),
        ("plain", "python"),
    ],
)
def test_the_sdk_can_use_each_shipped_runtime(runtime, program):
    attempt = started(runtime)
    step(attempt, record(State.RUNNING))

    seen = sdk(attempt).get_job("j")

    assert (seen.status, sorted(s.name for s in seen.steps)) == ("Running", ["node-0", "node-1"])
    assert program in " ".join(seen.runtime.trainer.command)


def test_the_sdk_reads_a_job_as_running_only_while_it_runs():
    attempt = started()
    life = [
        (Record(), "Created", [("Suspended", "True", "Queued")]),
        (record(State.RUNNING), "Running", []),
        (record(State.STOPPING, PREEMPTED), "Created", [("Suspended", "True", "Preempted")]),
        (record(State.HELD, PREEMPTED), "Created", [("Suspended", "True", "Held")]),
        (record(State.RUNNING), "Running", []),
    ]
    for seen, reading, expected in life:
        status = step(attempt, seen)
        assert (sdk(attempt).get_job("j").status, conditions(status), status["state"]) == (
            reading,
            expected,
            seen.state,
        )


@pytest.mark.parametrize(
    ("state", "ending", "condition", "reason"),
    [
        (State.SUCCEEDED, Ending(Outcome.SUCCEEDED, 20), "Complete", "AllJobsCompleted"),
        (State.FAILED, Ending(Outcome.FAILED, 20, reason="ReachedMaxRestarts"), "Failed", "ReachedMaxRestarts"),
        (State.FAILED, Ending(Outcome.TIMED_OUT, 20), "Failed", "DeadlineExceeded"),
        (State.CANCELLED, Ending(Outcome.CANCELLED, 20), "Failed", "Cancelled"),
    ],
)
def test_the_sdk_reads_how_a_job_ended(state, ending, condition, reason):
    attempt = started()
    step(attempt, Record())

    assert conditions(step(attempt, record(state, ending))) == [(condition, "True", reason)]
    assert sdk(attempt).get_job("j").status == condition


def test_progress_and_job_counts_fit_the_sdks_models():
    progress = {"lastUpdatedTime": "2030-01-01T00:00:00Z", "progressPercentage": 40}

    parsed = models.TrainerV1alpha1TrainJobStatus.from_dict(step(started(), record(State.RUNNING, progress=progress)))

    assert parsed.trainer_status.progress_percentage == 40
    assert [(j.name, j.active, j.ready, j.succeeded, j.failed) for j in parsed.jobs_status] == [("node", 1, 1, 0, 0)]


@pytest.mark.parametrize("job", [train_job(), legacy_job("JAXJob", Worker=1), batch_job()], ids=lambda job: job["kind"])
def test_writing_a_status_again_changes_nothing(job):
    attempt = running(job)
    for seen in (Record(), record(State.RUNNING), record(State.QUEUED, PREEMPTED), record(State.SUCCEEDED)):
        assert step(attempt, seen, now=100) == step(attempt, seen, now=200)


def test_an_older_kinds_last_condition_says_how_it_stands():
    attempt = running(legacy_job("PyTorchJob", Master=1, Worker=2))
    retried = Ending(Outcome.FAILED, 20, spends_retry=True)

    life = [
        Record(),
        record(State.STARTING),
        record(State.RUNNING),
        record(State.QUEUED, retried),
        record(State.RUNNING),
    ]
    assert [conditions(step(attempt, seen))[-1][0] for seen in life] == [
        "Suspended",
        "Created",
        "Running",
        "Restarting",
        "Running",
    ]

    for hostname, code in (("j-worker-0", 0), ("j-master-0", 0), ("j-worker-1", 143)):
        attempt.exit(hostname, code)
    status = step(attempt, record(State.SUCCEEDED, Ending(Outcome.SUCCEEDED, 20)))

    assert conditions(status) == [
        ("Created", "True", "PyTorchJobCreated"),
        ("Running", "False", "PyTorchJobSucceeded"),
        ("Succeeded", "True", "PyTorchJobSucceeded"),
    ]
    assert status["replicaStatuses"] == {"Master": {"succeeded": 1}, "Worker": {"succeeded": 1}}
    assert status["completionTime"] == "1970-01-01T00:00:20Z"


def test_a_batch_jobs_status_counts_pods_and_lists_indexes():
    attempt = running(batch_job(completionMode="Indexed", completions=7, parallelism=7))
    for index in (0, 1, 2, 4):
        attempt.exit(f"j-{index}")
    attempt.exit("j-5", 1)

    status = step(attempt, record(State.FAILED, Ending(Outcome.FAILED, 20)))

    assert (status["succeeded"], status["failed"], status["active"], status["completedIndexes"]) == (4, 1, 2, "0-2,4")
    assert conditions(status)[-1] == ("Failed", "True", "BackoffLimitExceeded")
    assert "completionTime" not in status
