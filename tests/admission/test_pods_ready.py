"""Kueue's waitForPodsReady, for the Workloads of other controllers."""

from tests.admission.builders import flavor, job, node, queue, workload
from trainshed.api import kinds
from trainshed.api.configuration import Configuration, RequeuingStrategy, WaitForPodsReady
from trainshed.api.objects import with_condition, with_metadata
from trainshed.translate import status


async def start(lab, *documents, **settings):
    configuration = Configuration(wait_for_pods_ready=WaitForPodsReady(timeout="5m", **settings))
    await lab.start(flavor(), queue("vision", 4), node("box", 4), *documents, configuration=configuration)


async def report(lab, name, ready, reason):
    await lab.write_status(with_condition(lab.get(name), "PodsReady", ready, reason, "", lab.clock()))


async def test_pods_that_are_late_back_off_for_longer_each_time_and_then_for_good(lab):
    await start(lab, workload("a", "vision", 4), requeuing_strategy=RequeuingStrategy(backoff_limit_count=2))

    for pause in (60, 120):
        await lab.wait(299)
        assert lab.running == {"a"}
        await lab.wait(1)
        assert lab.condition("a", "Evicted") == ("True", "PodsReadyTimeout")
        await lab.release("a")
        await lab.wait(pause - 1)
        assert lab.running == set()
        await lab.wait(1)
    await lab.wait(300)

    assert lab.condition("a", "Evicted") == ("True", "DeactivatedDueToRequeuingLimitExceeded")
    assert not status.is_active(lab.get("a"))


async def test_it_then_queues_behind_those_that_were_waiting(lab):
    waiters = [workload(name, "vision", 4) for name in "abc"]
    await start(lab, waiters, requeuing_strategy=RequeuingStrategy(backoff_base_seconds=1))
    await lab.wait(300)
    await lab.release("a")
    await lab.wait()

    await lab.finish("b")

    assert lab.running == {"c"}


async def test_ready_pods_and_our_own_jobs_are_left_alone_but_a_recovery_has_a_limit(lab):
    await start(lab, workload("a", "vision", 2), job("ours", "vision", 2), recovery_timeout="1m")
    await report(lab, "a", True, "Started")
    await lab.wait(3600)
    await report(lab, "a", False, "WaitForRecovery")

    await lab.wait(59)
    assert lab.running == {"a", "ours"}
    await lab.wait(1)
    assert (lab.running, lab.stopping) == ({"ours"}, {"a"})


async def test_block_admission_starts_them_one_at_a_time(lab):
    await start(lab, [workload(name, "vision", 1) for name in "abc"], job("ours", "vision", 1), block_admission=True)

    assert lab.running == {"a", "ours"}
    assert lab.condition("b", "QuotaReserved") == ("False", "WaitingForPodsReady")

    await report(lab, "a", True, "Started")
    assert lab.running == {"a", "b", "ours"}


async def test_kueues_finalizer_does_not_keep_a_workload_that_has_no_owner(lab):
    await start(lab, with_metadata(workload("a", "vision", 1), finalizers=["kueue.x-k8s.io/resource-in-use"]))

    await lab.delete(kinds.WORKLOAD, "a")

    assert lab.get("a") is None
