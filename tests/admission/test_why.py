"""What a researcher reads in `why`, in a dry run, and when a job is refused."""

import asyncio
from itertools import pairwise

import msgspec
import pytest

from tests.admission.builders import flavor, job, node, queue, quota, workload
from trainshed.api import keys, kinds
from trainshed.controllers import teams
from trainshed.controllers.feasibility import Feasibility

NO_ESTIMATE = "No estimated start: it waits for jobs that have no time limit and report no progress."


def made_by_the_command(**guarantees):
    """Queues as `trainshed queue create` leaves them, on one box with 8 GPUs."""
    shared_flavor, cohort = teams.foundation()
    cohort["spec"]["resourceGroups"] = quota({keys.SHARED: 8 - sum(guarantees.values())})
    queues = [[teams.cluster_queue(name, n), teams.local_queue(name, "default")] for name, n in guarantees.items()]
    return [shared_flavor, cohort, teams.priorities(), node("box", 8), queues]


def asking(**requests):
    return {"containers": [{"name": "main", "resources": {"requests": requests}}]}


@pytest.fixture
async def full_box(lab):
    await lab.start(made_by_the_command(vision=4, speech=2, default=0))
    await lab.apply(job("resnet", "vision", 2), job("whisper", "speech", 2), job("sweep", "default", 4))
    return lab


async def test_it_says_what_is_short_who_holds_it_what_is_ahead_and_what_would_help(full_box):
    await full_box.apply(job("large", "vision", 6), job("vit", "vision", 2, pods=2))
    await full_box.wait()

    assert full_box.why("vit") == [
        "Waiting for quota: it needs 4 GPUs in queue vision.",
        "It is 4 GPUs short: queue vision is guaranteed 4, uses 2 and can get no more now.",
        "Held by sweep (4 GPUs, queue default) and resnet (2 GPUs).",
        "Held within their own queues' guarantees by whisper (2 GPUs, queue speech).",
        "Ahead of it in the queue: large.",
        "It would start if submitted with --priority high.",
        "With a guarantee of 6 GPUs, queue vision could take them from other queues: "
        "trainshed queue set vision --gpus 6",
        NO_ESTIMATE,
    ]
    assert full_box.message("vit") == full_box.why("vit")[0] == full_box.events("vit")[0]["message"]
    assert "lower other queues' guarantees by 2, then trainshed queue set vision --gpus 8" in full_box.why("large")[-2]


async def test_a_borrower_learns_which_owners_use_their_own(lab):
    await lab.start(made_by_the_command(vision=4, speech=4, default=0), job("resnet", "vision", 4))
    await lab.apply(job("whisper", "speech", 3))

    await lab.apply(job("sweep", "default", 2))

    assert lab.why("sweep")[1:3] == [
        "It is 1 GPU short: queue default is guaranteed 0, uses 0 and can get 1 more now.",
        "Held within their own queues' guarantees by resnet (4 GPUs, queue vision) and whisper (3 GPUs, queue speech).",
    ]


async def test_only_the_holders_of_what_a_node_lacks_are_named(lab):
    await lab.start(made_by_the_command(vision=8), job("resnet", "vision", 4))
    await lab.apply(job("tokenize", "vision", 0, pod=asking(cpu="12")))

    await lab.apply(job("vit", "vision", 0, pod=asking(cpu="8", **{keys.GPU: "1"})))

    assert lab.why("vit")[1:3] == ["It is 4 CPUs short: the node has 4 free.", "In use by tokenize (12 CPUs)."]


async def test_it_says_so_when_only_waiting_will_help(lab):
    await lab.start(made_by_the_command(vision=4, speech=4), job("resnet", "vision", 4), job("whisper", "speech", 3))

    assert lab.controller.preview(job("vit", "vision", 6)).lines[-1] == (
        "It can start when enough of that is freed: as jobs end, or are held or cancelled."
    )


async def test_the_command_that_it_suggests_starts_the_job(full_box):
    await full_box.apply(job("vit", "vision", 4))
    gpus = int(full_box.why("vit")[-2].rpartition("--gpus ")[2])

    await full_box.apply(made_by_the_command(vision=gpus, speech=2, default=0))
    await full_box.release("sweep")

    assert full_box.running == {"resnet", "whisper", "vit"}


async def test_a_victim_learns_who_displaced_it_under_which_rule_and_why_it_was_chosen(lab):
    await lab.start(made_by_the_command(vision=4, default=0), job("old", "default", 4))
    await lab.wait(10)
    await lab.apply(job("new", "default", 4))

    await lab.apply(job("vit", "vision", 4))

    assert lab.message("new", "Preempted") == lab.message("new", "Evicted")
    assert lab.message("new", "Preempted") == (
        "Displaced by vit: queue vision is taking back GPUs that queue default borrowed. "
        "This job was chosen because it started last among jobs of its priority."
    )
    assert lab.why("vit") == [
        "Waiting for preempted jobs to stop. Their room is held for it.",
        "It starts as soon as new has stopped.",
    ]


async def test_a_dry_run_says_where_and_whom_it_would_preempt_and_changes_nothing(full_box):
    preview = full_box.controller.preview(job("vit", "vision", 2))
    await full_box.wait()

    assert preview.lines == [
        "It would start in queue vision with 2 GPUs on box, by preempting sweep.",
        "It may preempt sweep because queue vision is taking back GPUs that queue default borrowed.",
    ]
    data = msgspec.json.decode(msgspec.json.encode(preview))
    assert (data["starts"], data["preempts"]) == (True, ["sweep"])
    assert data["names"][data["outlook"]["evictions"][0]["uid"]] == "sweep"
    assert full_box.stopping == set()

    await full_box.finish("sweep")
    assert full_box.controller.preview(job("vit", "vision", 2)).lines == [
        "It would start now in queue vision with 2 GPUs on box."
    ]
    assert not full_box.controller.preview(job("huge", "vision", 8)).starts


async def test_s4_fragmentation_is_named(lab):
    nodes = [node("n1", 4), node("n2", 4), node("n3", 4, unschedulable=True)]
    await lab.start(flavor(), queue("vision", 16), nodes, [job(name, "vision", 3) for name in "ab"])

    await lab.apply(job("c", "vision", 2))

    assert lab.why("c") == [
        "Waiting for room on the nodes: it needs 1 pod with 2 GPUs.",
        "The free room is fragmented: 2 GPUs in all, at most 1 on one node.",
        "Some nodes are ruled out: 1 cordoned or not ready.",
        "In use by a (3 GPUs) and b (3 GPUs).",
        "It can start when enough of that is freed: as jobs end, or are held or cancelled.",
        NO_ESTIMATE,
    ]


async def test_flavors_are_named_only_where_there_is_a_choice(lab):
    flavors = [flavor("a100"), flavor("spot", nodeTaints=[{"key": "spot", "effect": "NoSchedule"}]), flavor("t4")]
    await lab.start(flavors, queue("vision", {"a100": 4, "spot": 8, "t4": 2}), workload("a", "vision", 3))

    await lab.apply(workload("b", "vision", 4))

    assert lab.why("b")[1:] == [
        "It is 3 GPUs (a100) short: queue vision is guaranteed 4, uses 3 and can get 1 more now.",
        "Held by a (3 GPUs).",
        "It can never have more than 2 GPUs (t4).",
        "It does not tolerate the taint spot:NoSchedule of flavor spot.",
        "It would start if queue vision were guaranteed 7 GPUs (a100): raise the ClusterQueue's nominalQuota.",
        NO_ESTIMATE,
    ]


async def test_a_strict_queue_names_its_head(lab):
    waiters = [workload(name, "vision", gpus) for name, gpus in (("a", 3), ("b", 3), ("c", 1))]
    await lab.start(flavor(), queue("vision", 4, queueingStrategy="StrictFIFO"), waiters)

    assert lab.why("b")[-2].endswith("were guaranteed 6 GPUs: trainshed queue set vision --gpus 6")
    assert lab.why("c") == [
        "Waiting its turn in queue vision.",
        "b has to start first.",
        "It would start at priority 1.",
        NO_ESTIMATE,
    ]


async def test_a_cap_names_the_jobs_that_fill_it(lab):
    capped = queue("vision", 8, {keys.MAX_GPUS_PER_USER: "4"})
    await lab.start(flavor(), capped, node("box", 8), job("a", "vision", 3), job("b", "vision", 2))

    assert lab.why("b") == [
        "Queue vision allows each user 4 GPUs, and it needs 2.",
        "3 GPUs held by ada: a.",
        "An administrator can raise the cap: "
        "kubectl annotate --overwrite clusterqueue vision trainshed.dev/max-gpus-per-user=5",
        NO_ESTIMATE,
    ]


async def test_a_preemption_delay_says_how_long_is_left_and_ends_by_itself(lab):
    patient = queue("vision", 4, {keys.PREEMPTION_DELAY: "10m"}, preemption={"withinClusterQueue": "LowerPriority"})
    await lab.start(flavor(), patient, workload("a", "vision", 4))
    await lab.apply(workload("b", "vision", 4, priority=1))

    await lab.wait(240)
    assert "It can preempt its way in after 6m more." in lab.why("b")

    await lab.wait(360)
    assert lab.stopping == {"a"}


@pytest.mark.parametrize(
    ("wish", "refusal"),
    [
        (job("a", "vision", 9), "It needs 9 GPUs, but queue vision can never have more than 8 GPUs"),
        (job("a", "vision", 0, pod=asking(cpu="64")), "Each pod needs 64 CPUs, but the largest node has 16. Ask"),
        (job("a", "vision", 0, pods=3, pod=asking(memory="30Gi")), "It needs 90Gi of memory, but the nodes have 64Gi"),
        (job("a", "vision", 1, pod={"nodeSelector": {"zone": "b"}}), "No node suits it: 1 without the labels"),
        (job("a", "vision", 0, pod=asking(**{"amd.com/gpu": "1"})), "It asks for amd.com/gpu, for which queue vision"),
        (job("a", "vison", 1), "There is no queue vison in namespace default."),
    ],
    ids=["quota", "node", "nodes", "selector", "uncovered", "queue"],
)
async def test_a_job_that_could_never_start_is_told_why(full_box, wish, refusal):
    assert Feasibility(full_box.store).check(wish).startswith(refusal)


async def test_a_job_that_only_has_to_wait_is_feasible(full_box):
    await full_box.edit(kinds.CLUSTER_QUEUE, "vision", stopPolicy="Hold")

    assert Feasibility(full_box.store).check(job("a", "vision", 8)) is None


async def test_feasibility_sees_a_transaction_and_its_rollback(lab):
    await lab.start(flavor(), node("box", 8))
    feasibility, wish = Feasibility(lab.store), job("a", "vision", 4)

    with lab.store.transaction(dry_run=True):
        for kind, document in zip((kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE), queue("vision", 4), strict=True):
            lab.store.insert(kind, document)
        assert feasibility.check(wish) is None

    assert "There is no queue vision" in feasibility.check(wish)


async def test_jobs_start_while_a_long_line_s_estimates_are_worked_out(lab):
    await lab.start(made_by_the_command(vision=8))
    await lab.apply(*(job(f"job-{n:03}", "vision", 8, maximumExecutionTimeSeconds=600) for n in range(200)))
    finishing = asyncio.create_task(lab.finish("job-000"))

    starts = sorted((await lab.controller.estimates()).values())

    assert lab.running == {"job-001"}
    assert {later - earlier for earlier, later in pairwise(starts)} == {600}
    await finishing
