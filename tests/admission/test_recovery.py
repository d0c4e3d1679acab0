"""Restarts, edits behind the controller's back, and objects that cannot be read."""

import pytest

from tests.admission.builders import (
    cluster_queue,
    flavor,
    job,
    local_queue,
    node,
    queue,
    quota,
    team,
    workload,
)
from trainshed.api import keys, kinds
from trainshed.api.configuration import AdmissionFairSharing, Configuration
from trainshed.api.objects import dig, with_metadata
from trainshed.api.placement import placement_of


def force_delete(lab, name):
    unprotected = lab.store.replace(
        kinds.CLUSTER_QUEUE, with_metadata(lab.get(name, kinds.CLUSTER_QUEUE), finalizers=[])
    )
    lab.store.remove(kinds.CLUSTER_QUEUE, unprotected)


async def test_a_restart_writes_nothing_and_hands_out_no_gpu_twice(lab):
    await lab.start(flavor(), queue("vision", 8), node("box", 4), job("a", "vision", 3), job("b", "vision", 2))
    await lab.wait()
    version = lab.store.version

    await lab.start()
    await lab.wait()
    assert lab.store.version == version

    await lab.apply(job("c", "vision", 1))
    assert placement_of(lab.get("c")).places["node"][0].devices == ("box-3",)


async def test_s1_room_freed_for_a_preemptor_stays_its_own_across_a_restart(lab):
    await lab.start(flavor(), team("vision", 0), team("speech", 8), [workload(name, "vision", 4) for name in "ab"])
    await lab.apply(workload("large", "speech", 8))
    await lab.release("a")

    await lab.start()
    assert (lab.running, lab.stopping) == (set(), {"b"})

    await lab.release("b")
    assert lab.running == {"large"}


async def test_r4_quota_cut_while_down_keeps_jobs_counted_and_refuses_new_ones(lab):
    await lab.start(flavor(), queue("vision", 8), node("box", 8), job("a", "vision", 6))

    await lab.start(cluster_queue("vision", 2), job("b", "vision", 1))

    assert lab.running == {"a"}
    assert lab.get("vision", kinds.CLUSTER_QUEUE)["status"]["flavorsUsage"][0]["resources"][0]["total"] == "6"
    await lab.finish("a")
    assert lab.running == {"b"}


async def test_r4_queue_removed_while_down_leaves_its_jobs_their_gpus(lab):
    await lab.start(flavor(), queue("vision", 8), queue("speech", 8), node("box", 8), job("a", "vision", 6))

    await lab.start(job("b", "vision", 1), job("c", "speech", 4), while_down=lambda: force_delete(lab, "vision"))
    await lab.wait()

    assert lab.running == {"a"}
    assert lab.condition("b", "QuotaReserved") == ("False", "Misconfigured")
    await lab.edit(kinds.WORKLOAD, "a", active=False)
    await lab.release("a")
    assert lab.running == {"c"}


async def test_r5_the_rest_of_a_time_limit_survives_a_restart(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4, maximumExecutionTimeSeconds=300))
    await lab.wait(240)

    await lab.start()

    await lab.wait(59)
    assert lab.running == {"a"}
    await lab.wait(1)
    assert lab.stopping == {"a"}


async def test_r5_usage_history_survives_a_restart(lab):
    decay = AdmissionFairSharing(usage_half_life_time="1h", usage_sampling_interval="1m")
    configuration = Configuration(admission_fair_sharing=decay)
    shared = cluster_queue("shared", 4, admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"})
    teams = [local_queue(name, "shared") for name in ("heavy", "light")]
    await lab.start(flavor(), shared, teams, workload("past", "heavy", 4), configuration=configuration)
    await lab.wait(1800)
    await lab.finish("past")
    await lab.wait()
    history = dig(lab.get("heavy", kinds.LOCAL_QUEUE), "status", "fairSharing", "admissionFairSharingStatus")
    assert keys.GPU in history["consumedResources"]

    await lab.start(workload("older", "heavy", 4), workload("newer", "light", 4), configuration=configuration)

    assert lab.running == {"newer"}


@pytest.mark.parametrize("change", ["deleted", "shrunk", "moved"])
async def test_s10_lent_quota_does_not_outlive_its_lender(lab, change):
    await lab.start(flavor(), team("lender", 8), team("borrower", 0), workload("a", "borrower", 4))

    if change == "deleted":
        await lab.delete(kinds.CLUSTER_QUEUE, "lender")
    elif change == "shrunk":
        await lab.edit(kinds.CLUSTER_QUEUE, "lender", resourceGroups=quota(2))
    else:
        await lab.edit(kinds.CLUSTER_QUEUE, "lender", cohortName="elsewhere")
    await lab.apply(workload("b", "borrower", 1))
    await lab.wait()

    assert lab.running == {"a"}
    usage = lab.get("borrower", kinds.CLUSTER_QUEUE)["status"]["flavorsUsage"]
    assert usage == [{"name": "gpu", "resources": [{"name": keys.GPU, "total": "4", "borrowed": "4"}]}]


async def test_v6_a_workload_that_cannot_be_read_is_set_aside_alone(lab):
    broken = workload("broken", "vision", 1)
    del broken["spec"]["podSets"]
    await lab.start(flavor(), queue("vision", 4), broken, workload("odd", "vision", "lots"), workload("a", "vision", 1))
    await lab.wait()

    assert lab.running == {"a"}
    assert lab.condition("broken", "QuotaReserved") == ("False", "Misconfigured")
    assert "the field 'podSets' is missing" in lab.message("broken")
    assert "'lots' is not a quantity" in lab.why("odd")[0]

    await lab.apply(workload("broken", "vision", 1))
    assert lab.running == {"a", "broken"}


async def test_v6_a_running_workload_that_cannot_be_read_stays_counted(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4))

    await lab.start(workload("a", "vision", "lots"), workload("b", "vision", 4))
    assert lab.running == {"a"}

    await lab.release("a")
    assert lab.running == {"b"}


async def test_v6_a_queue_that_cannot_be_read_says_so_and_affects_no_other(lab):
    await lab.start(flavor(), queue("vision", 4, {keys.MIN_RUN_TIME: "soon"}), queue("speech", 4))
    await lab.apply(workload("a", "vision", 1), workload("b", "speech", 1))
    await lab.wait()

    assert lab.running == {"b"}
    assert lab.condition("vision", "Active", kinds.CLUSTER_QUEUE) == ("False", "Misconfigured")
    assert keys.MIN_RUN_TIME in lab.message("a") and "'soon' is not a duration" in lab.message("a")
    assert [event["type"] for event in lab.events("vision")] == ["Warning"]

    await lab.apply(queue("vision", 4))
    assert lab.running == {"a", "b"}
    assert lab.condition("vision", "Active", kinds.CLUSTER_QUEUE) == ("True", "Ready")


async def test_a_rule_that_no_schema_can_check_shows_on_the_queue(lab):
    unlisted = cluster_queue("vision", 4)
    unlisted["spec"]["resourceGroups"][0]["coveredResources"].append("cpu")

    await lab.start(flavor(), unlisted, local_queue("vision"), workload("a", "vision", 1))

    assert lab.running == set()
    assert "spec.resourceGroups[0].flavors[0].resources" in lab.message("vision", "Active", kinds.CLUSTER_QUEUE)
