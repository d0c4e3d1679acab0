"""What a real API server adds: writes that take time or fail, and events that come late."""

import asyncio

from tests.admission.builders import RECLAIM, flavor, job, node, queue, workload
from trainshed.api import kinds
from trainshed.api.errors import Forbidden
from trainshed.api.objects import with_annotations
from trainshed.api.placement import placement_of
from trainshed.cluster.store import Store


class Distant(Store):
    """A Workload's status write waits at a gate, and may then fail before or after it lands."""

    def __init__(self, path):
        super().__init__(path)
        self.gate, self.in_flight = asyncio.Event(), 0
        self.gate.set()
        self.failures, self.lost_replies = [], 0
        self.delayed = None

    async def update_status(self, kind, obj):
        if kind is not kinds.WORKLOAD:
            return self.replace_status(kind, obj)
        self.in_flight += 1
        await self.gate.wait()
        self.in_flight -= 1
        if self.failures:
            raise self.failures.pop()
        written = self.replace_status(kind, obj)
        if self.lost_replies:
            self.lost_replies -= 1
            raise ConnectionResetError
        return written

    def _announce(self, change):
        if self.delayed is None:
            super()._announce(change)
        else:
            self.delayed.append(change)

    def deliver(self, change):
        super()._announce(change)


async def start(lab, gpus=4):
    await lab.start(flavor(), queue("vision", gpus, preemption=RECLAIM), node("box", gpus), store=Distant)
    return lab.store


async def test_writes_for_different_workloads_go_out_together(lab):
    store = await start(lab)
    store.gate.clear()

    await lab.apply([workload(name, "vision", 1) for name in "abcd"])

    assert store.in_flight == 4


async def test_a_change_that_crosses_an_admission_does_not_undo_it(lab):
    store = await start(lab)
    store.gate.clear()
    await lab.apply(workload("a", "vision", 4))

    await lab.apply(with_annotations(lab.get("a"), {"note": "edited"}), workload("b", "vision", 4, priority=0))
    store.gate.set()
    await lab.wait()

    assert lab.running == {"a"}


async def test_a_late_event_does_not_undo_an_admission(lab):
    store = await start(lab)
    await lab.apply(workload("a", "vision", 4), workload("b", "vision", 4))
    before_admission = next(change for change in lab.writes if change.kind is kinds.WORKLOAD)

    store.deliver(before_admission)
    await lab.wait()

    assert lab.running == {"a"}


async def test_a_release_is_noticed_though_the_watch_never_showed_the_admission(lab):
    store = await start(lab)
    store.gate.clear()
    await lab.apply(workload("a", "vision", 4), workload("b", "vision", 4))
    store.delayed = []
    store.gate.set()
    await lab.settle()
    await lab.release("a", requeue_at=lab.clock() + 600)

    last, store.delayed = store.delayed[-1], None
    store.deliver(last)
    await lab.settle()

    assert lab.running == {"b"}


async def test_a_hold_that_crosses_an_admission_frees_the_room_with_no_eviction(lab):
    store = await start(lab)
    store.gate.clear()
    await lab.apply(job("a", "vision", 4), job("b", "vision", 4))

    await lab.edit(kinds.WORKLOAD, "a", active=False)
    store.gate.set()
    await lab.wait()

    assert (lab.running, lab.stopping) == ({"b"}, set())


async def test_a_workload_that_grows_during_its_admission_is_judged_again(lab):
    store = await start(lab)
    store.gate.clear()
    await lab.apply(workload("a", "vision", 4))

    await lab.apply(workload("a", "vision", 8))
    store.gate.set()
    await lab.wait()

    assert lab.condition("a", "QuotaReserved") == ("False", "ExceedsMaxQuota")


async def test_a_failed_admission_keeps_its_room_and_is_tried_again(lab):
    store, lab.expects_errors = await start(lab), True
    store.failures = [ConnectionRefusedError(), TimeoutError()]

    await lab.apply(workload("a", "vision", 4), workload("b", "vision", 4))
    assert lab.running == set()

    await lab.wait()
    assert lab.running == {"a"}


async def test_an_admission_whose_reply_was_lost_is_not_made_twice(lab):
    store, lab.expects_errors = await start(lab), True
    store.gate.clear()
    await lab.apply(job("a", "vision", 4), job("b", "vision", 4))
    placed = placement_of(lab.get("a"))

    store.lost_replies, store.delayed = 1, []
    store.gate.set()
    await lab.wait()

    assert lab.running == {"a"}
    assert placement_of(lab.get("a")) == placed


async def test_a_failed_eviction_is_tried_again(lab):
    store, lab.expects_errors = await start(lab), True
    await lab.apply(workload("a", "vision", 4))
    store.failures = [ConnectionRefusedError()]

    await lab.apply(workload("urgent", "vision", 4, priority=10))
    assert lab.stopping == set()

    await lab.wait()
    assert lab.stopping == {"a"}


async def test_an_admission_that_is_refused_outright_is_undone_and_shown(lab):
    store, lab.expects_errors = await start(lab), True
    store.failures = [Forbidden("denied by policy")]

    await lab.apply(workload("a", "vision", 4), workload("b", "vision", 4))
    await lab.wait()

    assert lab.running == {"b"}
    assert "denied by policy" in lab.message("a")
    await lab.finish("b")
    await lab.wait(60)
    assert lab.running == {"a"}
