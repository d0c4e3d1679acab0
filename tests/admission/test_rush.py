"""What is written, and what waits, while Workloads come faster than anybody could read of them."""

from tests.admission.builders import flavor, queue, workload
from trainshed.api import kinds
from trainshed.api.objects import condition
from trainshed.controllers import rush


async def keep_up_the_rush(lab, seconds):
    for step in range(4 * seconds):
        await lab.apply([workload(f"later-{step}-{n}", "vision", 1) for n in range(int(rush.RATE))])
        await lab.wait(0.25)


def with_a_reason(lab):
    return [w for w in lab.store.all(kinds.WORKLOAD) if (condition(w, "QuotaReserved") or {}).get("status") == "False"]


async def start(lab):
    await lab.start(flavor(), queue("vision", 4))
    await lab.apply([workload(f"early-{n}", "vision", 1) for n in range(2 * rush.BURST)])


async def test_in_a_rush_an_admission_is_one_write_and_why_is_still_current(lab):
    await start(lab)

    await keep_up_the_rush(lab, 3)

    assert len(lab.running) == 4 and 0 < len(with_a_reason(lab)) <= 15
    assert len([c for c in lab.writes if c.kind is kinds.WORKLOAD and c.old]) == 4 + len(with_a_reason(lab))
    assert lab.store.all(kinds.EVENT) == []
    assert lab.why("later-11-0")[0] == "Waiting for quota: it needs 1 GPU in queue vision."


async def test_after_a_rush_every_reason_and_count_is_written(lab):
    await start(lab)
    await keep_up_the_rush(lab, 1)

    await lab.wait()
    await lab.wait()

    waiting = len(lab.store.all(kinds.WORKLOAD)) - 4
    assert len(with_a_reason(lab)) == waiting
    assert lab.get("vision", kinds.CLUSTER_QUEUE)["status"]["pendingWorkloads"] == waiting
