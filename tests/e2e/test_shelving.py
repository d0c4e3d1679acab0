"""A history too long to keep in memory."""

from contextlib import closing

from bench.history import with_history
from tests.shed import eventually
from trainshed.api.kinds import POD, TRAIN_JOB, WORKLOAD
from trainshed.cluster.store import Store
from trainshed.server.shelving import KEPT_AT_HAND

COPIES = KEPT_AT_HAND + 20


def held(shed):
    """For jobs, Workloads and pods: how many a server would start with in memory, and how many there are."""
    shed("stop")
    shed.server.wait()
    with closing(Store(shed.home / "store.db")) as store:
        return {(len(store.at_hand(kind)), len(store.all(kind))) for kind in (TRAIN_JOB, WORKLOAD, POD)}


def test_old_jobs_leave_memory_and_keep_their_rows_logs_and_hours_until_their_time_is_up(shed):
    with_history(shed, COPIES).serve("--gpus", 8)
    shed("run", "--name", "new", "--", "true")

    assert [job["name"] for job in shed.json("jobs")] == ["original", *(f"copy-{n}" for n in range(COPIES)), "new"]
    assert shed.json("jobs", "--active") == []
    assert "hello" in shed("logs", "original").stdout
    pods = shed.api().get(POD.path("default"), params={"labelSelector": "jobset.sigs.k8s.io/jobset-name=original"})
    assert len(pods.json()["items"]) == 1
    [hours] = shed.json("usage")
    assert held(shed) == {(KEPT_AT_HAND, COPIES + 2)}

    shed.serve("--gpus", 8, "--keep", "1s")
    eventually(lambda: not shed.json("jobs") and not any((shed.home / "pods").iterdir()), "the clearing up")
    assert shed.json("usage") == [hours]
    assert held(shed) == {(0, 0)}
