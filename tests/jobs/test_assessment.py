"""Which pods start when, and how an attempt ends."""

import pytest

from tests.jobs.builders import Attempt, batch_job, gang_of, legacy_job, replicated, running, runtime, train_job
from trainshed.api import keys
from trainshed.api.objects import with_annotations, with_metadata, with_status
from trainshed.jobs import Retry

DISRUPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]


def deleted_at(second):
    return lambda p: with_metadata(
        p, deletionTimestamp=f"2030-01-01T00:00:{second + 30}Z", deletionGracePeriodSeconds=30
    )


def test_a_train_job_succeeds_when_every_node_has():
    attempt = running(train_job(numNodes=2))

    assert attempt.exit("j-node-0-0") is None
    assert attempt.assessment.done == {"node": 1}
    assert attempt.exit("j-node-0-1") == "succeeded"


def test_p6_the_rank_that_failed_first_is_named_even_after_rank_0_has_exited_0():
    attempt = running(train_job(numNodes=4))

    attempt.exit("j-node-0-0")
    attempt.exit("j-node-0-2", 7)
    attempt.exit("j-node-0-1", 1)

    assert attempt.outcome == (2, 7, Retry.COUNTED, "FailedJobs")


def test_p6_a_deleted_pod_is_a_failure_before_it_has_ended():
    attempt = running(train_job(numNodes=4))

    attempt.edit("j-node-0-2", deleted_at(5))

    assert attempt.outcome == (2, None, Retry.COUNTED, "FailedJobs")


@pytest.mark.parametrize(
    "stop",
    [
        deleted_at(5),
        lambda p: with_annotations(p, {keys.NOTICE: "2030-01-01T00:01:00Z"}),
        lambda p: with_status(p, conditions=DISRUPTED),
        lambda p: with_status(p, phase="Failed", reason="Stopped"),
    ],
)
def test_exiting_0_when_told_to_stop_is_no_success(stop):
    attempt = running(train_job())

    attempt.exit("j-node-0-0")
    attempt.edit("j-node-0-0", stop)

    assert attempt.outcome[:2] == (0, None)


def test_a_pod_deleted_after_it_had_finished_did_succeed():
    attempt = running(train_job())

    attempt.exit("j-node-0-0")
    attempt.edit("j-node-0-0", deleted_at(20))

    assert attempt.outcome == "succeeded"


def test_one_failed_container_fails_the_gang_while_its_pod_runs_on():
    assert running(train_job()).exit("j-node-0-0", 3, phase="Running")[:2] == (0, 3)


def test_stages_start_in_turn_and_give_their_places_back():
    base = runtime(
        replicated("fetch"),
        replicated("serve", dependsOn=[{"name": "fetch", "status": "Complete"}]),
        replicated("node", "trainer", dependsOn=[{"name": "serve", "status": "Ready"}]),
        successPolicy={"operator": "All", "targetReplicatedJobs": ["node"]},
    )
    attempt = Attempt(gang_of(train_job(), base))

    assert not attempt.assessment.running
    assert attempt.start_due() == ["j-fetch-0-0"]
    assert (attempt.assessment.running, attempt.assessment.due) == (True, [])
    attempt.exit("j-fetch-0-0")
    assert attempt.start_due(ready=False) == ["j-serve-0-0"]
    assert (attempt.assessment.running, attempt.assessment.due, attempt.assessment.done) == (False, [], {"fetch": 1})
    attempt.edit("j-serve-0-0", lambda p: with_status(p, conditions=[{"type": "Ready", "status": "True"}]))
    assert attempt.start_due() == ["j-node-0-0"]
    assert attempt.assessment.running
    assert attempt.exit("j-node-0-0") == "succeeded"


def test_in_order_starts_one_job_at_a_time():
    roles = replicated("a"), replicated("node", "trainer")
    attempt = Attempt(gang_of(train_job(), runtime(*roles, startupPolicy={"startupPolicyOrder": "InOrder"})))

    assert [attempt.start_due(), attempt.start_due()] == [["j-a-0-0"], ["j-node-0-0"]]


def test_a_lone_mpi_launcher_waits_for_what_its_nodes_would_have_and_its_success_is_the_jobs():
    node = replicated("node", dependsOn=[{"name": "fetch", "status": "Complete"}])
    roles = replicated("fetch"), replicated("monitor"), node, replicated("launcher", "trainer")
    attempt = Attempt(gang_of(train_job(), runtime(*roles, policy={"mpi": {"runLauncherAsNode": True}})))

    assert attempt.start_due() == ["j-fetch-0-0", "j-monitor-0-0"]
    attempt.exit("j-fetch-0-0")
    assert attempt.start_due() == ["j-launcher-0-0"]
    assert attempt.exit("j-launcher-0-0") == "succeeded"


def test_any_needs_one_whole_job():
    base = runtime(replicated("try", replicas=2, job={"parallelism": 2}), successPolicy={"operator": "Any"})
    attempt = running(train_job(), base)

    assert [attempt.exit(host) for host in ("j-try-0-1", "j-try-1-0", "j-try-1-1")] == [None, None, "succeeded"]


@pytest.mark.parametrize(("order", "outcome"), [(1, "succeeded"), (-1, (1, 143, Retry.COUNTED, "FailedJobs"))])
def test_an_mpi_worker_may_die_after_its_launcher_has_succeeded_but_not_before(order, outcome):
    attempt = running(train_job(numNodes=2), "mpi-distributed")
    assert attempt.start_due() == ["j-launcher-0-0"]

    for hostname, code in [("j-launcher-0-0", 0), ("j-node-0-0", 143)][::order]:
        attempt.exit(hostname, code)

    assert attempt.outcome == outcome


@pytest.mark.parametrize(
    ("hostname", "code", "status", "retry", "reason"),
    [
        ("j-node-0-0", 1, {}, Retry.COUNTED, "ReachedMaxRestarts"),
        ("j-node-0-0", 42, {}, Retry.NEVER, "FailJobSetFailurePolicyAction"),
        ("j-node-0-0", 43, {}, Retry.FREE, "ReachedMaxRestarts"),
        ("j-node-0-0", 75, {}, Retry.FREE, "FailedJobs"),
        ("j-node-0-0", 137, {"conditions": DISRUPTED}, Retry.FREE, "FailedJobs"),
        ("j-helper-0-0", 42, {}, Retry.FREE, "ReachedMaxRestarts"),
    ],
)
def test_failure_policies(hostname, code, status, retry, reason):
    pod_rules = [
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42, 43]}},
        {"action": "Ignore", "onExitCodes": {"containerName": "node", "operator": "In", "values": [75]}},
    ]
    rules = [
        {"name": "a", "action": "RestartJobSetAndIgnoreMaxRestarts", "targetReplicatedJobs": ["helper"]},
        {"name": "b", "action": "RestartJobSetAndIgnoreMaxRestarts", "onJobFailureMessagePatterns": ["exit code 43"]},
        {"name": "c", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]},
    ]
    node = replicated("node", "trainer", job={"podFailurePolicy": {"rules": pod_rules}})
    attempt = running(
        train_job(), runtime(node, replicated("helper"), failurePolicy={"maxRestarts": 2, "rules": rules})
    )

    assert attempt.exit(hostname, code, **status)[2:] == (retry, reason)


@pytest.mark.parametrize(
    ("job", "exits"),
    [
        (legacy_job("PyTorchJob", Master=1, Worker=2), "worker-0 master-0"),
        (legacy_job("PyTorchJob", Worker=2), "worker-0 worker-1"),
        (legacy_job("PyTorchJob", {"elasticPolicy": {}}, Worker=2), "worker-1"),
        (legacy_job("TFJob", Chief=1, Worker=2, PS=1), "worker-0 chief-0"),
        (legacy_job("TFJob", Worker=3, PS=1), "worker-1 worker-0"),
        (legacy_job("TFJob", {"successPolicy": "AllWorkers"}, Worker=2, PS=1), "worker-0 worker-1"),
        (legacy_job("XGBoostJob", Master=1, Worker=2), "worker-0 master-0"),
        (legacy_job("JAXJob", Worker=2), "worker-0 worker-1"),
        (batch_job(parallelism=2), "0 1"),
        (
            batch_job(
                completionMode="Indexed",
                completions=4,
                parallelism=4,
                successPolicy={"rules": [{"succeededIndexes": "1-3", "succeededCount": 2}]},
            ),
            "0 1 3",
        ),
    ],
)
def test_each_kind_succeeds_by_its_own_rule(job, exits):
    attempt = running(job)

    *before, last = [attempt.exit(f"j-{host}") for host in exits.split()]

    assert (any(before), last) == (False, "succeeded")


@pytest.mark.parametrize(
    ("restart", "code", "annotations", "retry"),
    [
        ("Never", 137, {}, Retry.NEVER),
        ("Never", 1, {keys.RETRIES: "1"}, Retry.COUNTED),
        ("OnFailure", 1, {}, Retry.COUNTED),
        ("ExitCode", 127, {}, Retry.NEVER),
        ("ExitCode", 128, {}, Retry.COUNTED),
    ],
)
def test_restart_policies(restart, code, annotations, retry):
    attempt = running(legacy_job("JAXJob", annotations=annotations, Worker={"restartPolicy": restart}))

    assert attempt.exit("j-worker-0", code) == (0, code, retry, "JAXJobFailed")


def test_a_dynamic_tensorflow_job_outlives_workers_until_it_can_no_longer_succeed():
    attempt = running(legacy_job("TFJob", {"enableDynamicWorker": True}, Worker=3, PS=1))

    assert attempt.exit("j-worker-2", 1) is None
    assert attempt.exit("j-worker-0", 2)[:2] == (2, 1)


def test_completions_take_turns_in_the_places():
    job = batch_job({"kueue.x-k8s.io/job-min-parallelism": "2"}, completionMode="Indexed", completions=5, parallelism=3)
    attempt = Attempt(gang_of(job), main=2)

    assert [(role.min_count, role.count) for role in attempt.gang.roles] == [(2, 3)]
    assert [p["metadata"]["annotations"][keys.SLOT] for p in attempt.planned] == list("01010")
    assert attempt.start_due() == ["j-0", "j-1"]
    for finished, started, done in [("j-1", ["j-3"], {}), ("j-3", [], {"main": 1}), ("j-0", ["j-2"], {"main": 1})]:
        attempt.exit(finished)
        assert (attempt.start_due(), attempt.assessment.done) == (started, done)
    assert attempt.exit("j-2", 9) == (2, 9, Retry.COUNTED, "BackoffLimitExceeded")
    assert attempt.assessment.due == []
