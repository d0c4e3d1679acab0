"""What queues and cohorts report, and when they may go."""

from tests.admission.builders import GPU, document, flavor, local_queue, queue, team, workload
from trainshed.api import kinds
from trainshed.api.configuration import Configuration, FairSharing
from trainshed.api.objects import condition


async def test_queues_report_their_workloads_and_usage(lab):
    await lab.start(flavor(), team("vision", 4), team("speech", 4))

    await lab.apply(workload("a", "vision", 6), workload("b", "vision", 6))
    await lab.wait()

    for kind, borrowed in ((kinds.CLUSTER_QUEUE, {"borrowed": "2"}), (kinds.LOCAL_QUEUE, {})):
        usage = [{"name": "gpu", "resources": [{"name": GPU, "total": "6", **borrowed}]}]
        assert lab.get("vision", kind)["status"] | {"conditions": None} == {
            "conditions": None,
            "pendingWorkloads": 1,
            "reservingWorkloads": 1,
            "admittedWorkloads": 1,
            "flavorsReservation": usage,
            "flavorsUsage": usage,
        }


async def test_a_stream_of_admissions_shares_a_few_writes_of_queue_status(lab):
    await lab.start(flavor(), queue("vision", 100))
    await lab.wait()
    lab.writes.clear()

    for n in range(50):
        await lab.apply(workload(f"w{n}", "vision", 1))
    await lab.wait()

    assert lab.get("vision", kinds.CLUSTER_QUEUE)["status"]["admittedWorkloads"] == 50
    assert len([change for change in lab.writes if change.kind is kinds.CLUSTER_QUEUE]) == 1


async def test_active_follows_what_a_queue_refers_to_at_once(lab):
    await lab.start(queue("vision", 4), local_queue("stray", "nowhere"))

    assert lab.condition("vision", "Active", kinds.CLUSTER_QUEUE) == ("False", "FlavorNotFound")
    assert lab.condition("vision", "Active", kinds.LOCAL_QUEUE) == ("False", "ClusterQueueIsInactive")
    assert lab.condition("stray", "Active", kinds.LOCAL_QUEUE) == ("False", "ClusterQueueDoesNotExist")

    await lab.apply(flavor())
    assert lab.condition("vision", "Active", kinds.CLUSTER_QUEUE) == ("True", "Ready")
    assert lab.condition("vision", "Active", kinds.LOCAL_QUEUE) == ("True", "Ready")

    await lab.edit(kinds.CLUSTER_QUEUE, "vision", stopPolicy="Hold")
    active = condition(lab.get("vision", kinds.CLUSTER_QUEUE), "Active")
    assert (active["reason"], active["observedGeneration"]) == ("Stopped", 2)


async def test_with_fair_sharing_queues_and_cohorts_report_their_share(lab):
    lender = queue("speech", 8, cohortName="company")
    cohort = document(kinds.COHORT, "lab", spec={"parentName": "company", "fairSharing": {"weight": "2"}})
    await lab.start(
        flavor(), lender, cohort, team("vision", 0), configuration=Configuration(fair_sharing=FairSharing())
    )

    await lab.apply(workload("a", "vision", 2))
    await lab.wait()

    assert lab.get("vision", kinds.CLUSTER_QUEUE)["status"]["fairSharing"] == {"weightedShare": 250}
    assert lab.get("lab", kinds.COHORT)["status"]["fairSharing"] == {"weightedShare": 125}


async def test_a_queue_and_its_flavor_are_deleted_only_when_the_last_job_has_ended(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 1))

    await lab.delete(kinds.RESOURCE_FLAVOR, "gpu")
    await lab.delete(kinds.CLUSTER_QUEUE, "vision")
    await lab.apply(workload("b", "vision", 1))
    await lab.wait()

    assert lab.running == {"a"}
    assert lab.condition("vision", "Active", kinds.CLUSTER_QUEUE) == ("False", "Terminating")
    assert lab.get("gpu", kinds.RESOURCE_FLAVOR)

    await lab.finish("a")
    await lab.wait()

    assert lab.get("vision", kinds.CLUSTER_QUEUE) is None
    assert lab.get("gpu", kinds.RESOURCE_FLAVOR) is None


async def test_an_unused_queue_goes_at_once(lab):
    await lab.start(flavor(), queue("vision", 4))

    await lab.delete(kinds.CLUSTER_QUEUE, "vision")

    assert lab.get("vision", kinds.CLUSTER_QUEUE) is None
