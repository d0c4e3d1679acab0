"""Admitting, evicting and releasing, as the Workloads' owners see it."""

import pytest

from tests.admission.builders import (
    GPU,
    RECLAIM,
    document,
    flavor,
    job,
    node,
    pod_spec,
    priority_class,
    queue,
    team,
    workload,
)
from trainshed.api import keys, kinds
from trainshed.api.objects import timestamp, with_metadata, with_status
from trainshed.api.placement import Place, placement_of
from trainshed.translate import status


async def test_a_bare_workload_is_admitted_in_one_write(lab):
    await lab.start(flavor(), queue("vision", 8))

    await lab.apply(workload("a", "vision", 2, pods=3))
    await lab.wait()

    assert len([change for change in lab.writes if change.kind is kinds.WORKLOAD and change.old]) == 1
    assert lab.get("a")["status"]["admission"] == {
        "clusterQueue": "vision",
        "podSetAssignments": [{"name": "node", "count": 3, "flavors": {GPU: "gpu"}, "resourceUsage": {GPU: "6"}}],
    }
    assert lab.condition("a", "QuotaReserved") == ("True", "QuotaReserved")
    assert lab.condition("a", "Admitted") == ("True", "Admitted")
    assert {event["reason"] for event in lab.events("a")} == {"QuotaReserved", "Admitted"}


async def test_a_job_has_its_nodes_and_gpus_before_it_shows_as_admitted(lab):
    await lab.start(flavor(), queue("vision", 8), node("box", 4))

    await lab.apply(job("a", "vision", 2, pods=2))

    first = next(c.obj for c in lab.writes if c.kind is kinds.WORKLOAD and status.admission_of(c.obj))
    assert placement_of(first).places == {"node": (Place("box", ("box-0", "box-1")), Place("box", ("box-2", "box-3")))}


async def test_a_preemptor_starts_only_when_its_victim_has_been_released(lab):
    await lab.start(flavor(), team("vision", 4), team("speech", 4), workload("borrower", "vision", 8))
    await lab.wait(120)

    await lab.apply(workload("owner", "speech", 4))
    await lab.wait()

    assert (lab.running, lab.stopping) == (set(), {"borrower"})
    assert lab.condition("borrower", "Evicted") == ("True", "Preempted")
    assert lab.condition("borrower", "Preempted") == ("True", "InCohortReclamation")
    assert lab.condition("owner", "QuotaReserved") == ("False", "WaitingForPreemptedWorkloads")
    assert lab.get("owner")["status"]["resourceRequests"] == [{"name": "node", "resources": {GPU: "4"}}]
    assert "PreemptedWorkload" in {event["reason"] for event in lab.events("owner")}

    await lab.release("borrower")
    await lab.wait()

    assert lab.running == {"owner"}
    assert lab.condition("borrower", "QuotaReserved") == ("False", "WaitingForQuota")
    assert lab.condition("borrower", "Requeued") == ("True", "Preempted")
    assert lab.get("borrower")["status"]["accumulatedPastExecutionTimeSeconds"] == 122
    assert lab.get("borrower")["status"]["schedulingStats"] == {
        "evictions": [{"reason": "Preempted", "underlyingCause": "", "count": 1}]
    }

    await lab.finish("owner")

    assert lab.running == {"borrower"}
    assert lab.condition("borrower", "Evicted") == lab.condition("borrower", "Preempted") == ("False", "QuotaReserved")


async def test_a_retry_gets_a_new_placement_and_not_before_its_time(lab):
    await lab.start(flavor(), queue("vision", 4), node("box", 4), job("a", "vision", 4))
    first, due = placement_of(lab.get("a")).id, lab.clock() + 30

    await lab.release("a", requeue_at=due)
    await lab.wait(29)

    assert lab.running == set()
    assert lab.get("a")["status"]["requeueState"] == {"count": 1, "requeueAt": timestamp(due)}
    assert timestamp(due) in lab.message("a")

    await lab.wait(1)

    assert lab.running == {"a"}
    assert placement_of(lab.get("a")).id != first
    assert lab.condition("a", "Requeued") == ("True", "BackoffFinished")


async def test_deactivating_evicts_and_reactivating_queues_again(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4))

    await lab.edit(kinds.WORKLOAD, "a", active=False)
    assert lab.condition("a", "Evicted") == ("True", "Deactivated")
    await lab.release("a")
    await lab.wait()
    assert (lab.running, lab.condition("a", "Requeued")) == (set(), ("False", "Deactivated"))

    await lab.edit(kinds.WORKLOAD, "a", active=True)
    assert (lab.running, lab.condition("a", "Requeued")) == ({"a"}, ("True", "Reactivated"))


@pytest.mark.parametrize("kind", [kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE], ids=str)
async def test_a_drained_queue_evicts_until_it_is_restarted(lab, kind):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4))

    await lab.edit(kind, "vision", stopPolicy="HoldAndDrain")
    assert lab.condition("a", "Evicted") == ("True", f"{kind.name}Stopped")
    await lab.release("a")
    await lab.wait()
    assert lab.condition("a", "QuotaReserved") == ("False", "Suspended")

    await lab.edit(kind, "vision", stopPolicy="None")
    assert (lab.running, lab.condition("a", "Requeued")) == ({"a"}, ("True", f"{kind.name}Restarted"))


async def test_running_out_of_time_is_never_seen_as_a_hold(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4, maximumExecutionTimeSeconds=600))
    await lab.wait(120)
    await lab.release("a")

    await lab.wait(479)
    assert lab.running == {"a"}
    await lab.wait(1)

    inactive = [c.obj for c in lab.writes if c.kind is kinds.WORKLOAD and not status.is_active(c.obj)]
    assert {status.eviction_reason(seen) for seen in inactive} == {"DeactivatedDueToMaximumExecutionTimeExceeded"}
    assert lab.get("a")["status"]["schedulingStats"]["evictions"] == [
        {"reason": "Deactivated", "underlyingCause": "MaximumExecutionTimeExceeded", "count": 1}
    ]

    await lab.release("a")
    await lab.edit(kinds.WORKLOAD, "a", active=True)
    await lab.wait(599)
    assert lab.running == {"a"}


async def test_a_workload_whose_time_ran_out_while_it_was_stopping_does_not_wait_for_ever(lab):
    limited = workload("a", "vision", 4, maximumExecutionTimeSeconds=60)
    await lab.start(flavor(), queue("vision", 4, preemption=RECLAIM), limited)
    await lab.wait(50)
    await lab.apply(workload("urgent", "vision", 4, priority=10))
    await lab.wait(20)

    await lab.release("a")
    await lab.wait()

    assert status.eviction_reason(lab.get("a")) == status.TIMED_OUT
    assert not status.is_active(lab.get("a"))


async def test_a_workload_that_is_being_deleted_holds_its_quota_and_gets_no_more(lab):
    kept = [with_metadata(workload(name, "vision", 4), finalizers=["example.com/pods"]) for name in "ab"]
    await lab.start(flavor(), queue("vision", 4), kept, workload("c", "vision", 4))

    await lab.delete(kinds.WORKLOAD, "a")
    await lab.delete(kinds.WORKLOAD, "b")
    assert lab.running == {"a"}

    await lab.finish("a")
    assert lab.running == {"c"}


async def test_a_namesake_inherits_nothing(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4), workload("b", "vision", 4))

    lab.store.remove(kinds.WORKLOAD, lab.get("a"))
    await lab.apply(workload("a", "vision", 4))

    assert lab.running == {"b"}


async def test_reclaimable_pods_give_their_quota_back(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 1, pods=4), workload("b", "vision", 2))

    await lab.write_status(with_status(lab.get("a"), reclaimablePods=[{"name": "node", "count": 2}]))

    assert lab.running == {"a", "b"}


async def test_editing_a_priority_class_reorders_the_workloads_that_name_it(lab):
    batch = {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "batch"}
    await lab.start(flavor(), queue("vision", 4), priority_class("batch", 0), workload("first", "vision", 4))
    await lab.apply(workload("second", "vision", 4), workload("third", "vision", 4, priority=0, priorityClassRef=batch))

    await lab.apply(priority_class("batch", 5))

    assert lab.get("third")["spec"]["priority"] == 5
    places = lab.controller.queue_positions()
    assert [places[lab.get(name)["metadata"]["uid"]] for name in ("third", "second")] == [1, 2]


async def test_a_namespace_is_selected_by_its_labels(lab):
    await lab.start(flavor(), queue("vision", 4, namespaceSelector={"matchLabels": {"team": "vision"}}))
    await lab.apply(document(kinds.NAMESPACE, "default"), workload("a", "vision", 1))
    assert lab.running == set()

    await lab.apply(document(kinds.NAMESPACE, "default", labels={"team": "vision"}))
    assert lab.running == {"a"}


async def test_the_pod_of_another_takes_room_until_it_ends(lab):
    stranger = document(kinds.POD, "stranger", spec=pod_spec(2, nodeName="box"))
    await lab.start(flavor(), queue("vision", 4), node("box", 4), stranger, job("a", "vision", 4))
    assert lab.running == set()

    lab.store.replace_status(kinds.POD, with_status(lab.get("stranger", kinds.POD), phase="Succeeded"))
    await lab.settle()

    assert lab.running == {"a"}


async def test_an_unavailable_gpu_is_skipped(lab):
    box = node("box", 2, annotations={keys.UNAVAILABLE_DEVICES: '{"box-0": "in use by process 7"}'})
    await lab.start(flavor(), queue("vision", 4), box, job("a", "vision", 1), job("b", "vision", 1))

    assert placement_of(lab.get("a")).places["node"] == (Place("box", ("box-1",)),)
    assert "GPU box-0 on box is unavailable: in use by process 7." in lab.why("b")


def racks():
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": keys.HOSTNAME}]
    nodes = [node(f"n{n}", 4, labels={"rack": rack, "pool": "gpu"}) for n, rack in enumerate("abb")]
    racked = flavor(topologyName="racks", nodeLabels={"pool": "gpu"})
    return [document(kinds.TOPOLOGY, "racks", spec={"levels": levels}), racked, *nodes, *queue("vision", 16)]


async def test_a_topology_assignment_is_written_and_read_back_after_a_restart(lab):
    in_a_rack = {"pods": 2, "pod_set": {"topologyRequest": {"required": "rack"}}}
    await lab.start(racks(), workload("a", "vision", 4, **in_a_rack))

    assert lab.get("a")["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] == {
        "levels": [keys.HOSTNAME],
        "slices": [
            {
                "domainCount": 2,
                "valuesPerLevel": [{"individual": {"roots": ["n1", "n2"]}}],
                "podCounts": {"universal": 1},
            }
        ],
    }

    await lab.start(workload("b", "vision", 4, **in_a_rack))
    await lab.wait()

    assert lab.condition("b", "QuotaReserved") == ("False", "TopologyPlacementFailed")


async def test_a_bare_workload_is_evicted_when_a_node_of_its_assignment_goes(lab):
    await lab.start(racks(), workload("a", "vision", 4, pods=2, pod_set={"topologyRequest": {"required": "rack"}}))

    await lab.delete(kinds.NODE, "n0")
    assert lab.running == {"a"}
    await lab.delete(kinds.NODE, "n1")
    assert lab.condition("a", "Evicted") == ("True", "NodeFailures")


async def test_with_no_new_input_every_waiter_has_a_reason_and_writes_stop(lab):
    waiters = [workload(f"w{n}", "vision", 2 + n % 4) for n in range(40)]
    await lab.start(flavor(), queue("vision", 4, queueingStrategy="StrictFIFO"), waiters)
    for _ in range(3):
        await lab.wait()

    assert all(lab.condition(f"w{n}", "QuotaReserved")[0] == "False" for n in range(1, 40))
    version = lab.store.version
    await lab.wait(600)
    assert lab.store.version == version


async def test_a_reason_follows_an_edit_that_leaves_its_kind_alone(lab):
    await lab.start(flavor(), queue("vision", 2), workload("a", "vision", 8))
    await lab.wait()
    assert "never have more than 2 GPUs" in lab.message("a")

    await lab.apply(queue("vision", 4))
    await lab.wait()

    assert "never have more than 4 GPUs" in lab.message("a")


async def test_conditions_that_another_writer_left_bare_are_understood(lab):
    await lab.start(flavor(), queue("vision", 4), workload("a", "vision", 4))

    await lab.write_status(with_status(lab.get("a"), conditions=[{"type": "Evicted", "status": "True"}]))
    assert lab.stopping == {"a"}

    await lab.write_status(with_status(lab.get("a"), admission=None))
    assert lab.running == {"a"}
