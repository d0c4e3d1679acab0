"""The faults that schedulers like this one run into. `Cluster` checks the invariants after every step."""

import pytest
from msgspec import structs

from tests.scheduler.builders import GPU, GPUS, PEACEFUL, Cluster, node, pods, quotas
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.reasons import AwaitingVictims, NoNodes, NoQuota


def box(gpus=8, **settings):
    cluster = Cluster(**settings)
    cluster.nodes(gpus)
    cluster.queue("team", gpus)
    return cluster


@pytest.mark.parametrize("placed", [True, False])
@pytest.mark.parametrize("restart", [False, True])
def test_s1_freed_room_stays_held_for_the_preemptor(placed, restart):
    cluster = box()
    cluster.submit("quick", "team", 4, placed=placed)
    cluster.submit("slow", "team", 4, placed=placed)
    cluster.submit("urgent", "team", 8, priority=1, placed=placed)
    assert cluster.evicting == {"quick", "slow"}

    cluster.stop("quick")
    if restart:
        cluster.restart()
    cluster.submit("newcomer", "team", 1, placed=placed)
    assert cluster.running == set()
    assert cluster.reason("urgent") == AwaitingVictims(("slow",))

    cluster.stop("slow")
    assert cluster.running == {"urgent"}
    assert len(cluster.evictions) == 2


def test_s1_the_nodes_are_held_against_other_cohorts_too():
    cluster = box()
    cluster.queue("strangers", 8, cohort=None)
    cluster.submit("quick", "team", 4)
    cluster.submit("slow", "team", 4)
    cluster.submit("urgent", "team", 8, priority=1)
    cluster.submit("stranger", "strangers", 4, priority=9)

    cluster.stop("quick")
    cluster.stop("slow")

    assert cluster.running == {"urgent"}


def test_s1_held_room_is_let_go_when_the_preemptor_goes():
    cluster = box()
    cluster.submit("quick", "team", 4)
    cluster.submit("slow", "team", 4)
    cluster.submit("urgent", "team", 8, priority=1)
    cluster.stop("quick")

    cluster.finish("urgent")

    assert cluster.running == {"quick"}


def test_s1_held_room_goes_to_a_more_urgent_gang_without_another_eviction():
    cluster = box()
    cluster.submit("low", "team", 8)
    cluster.submit("urgent", "team", 8, priority=1)
    cluster.submit("dire", "team", 8, priority=2)

    cluster.stop("low")

    assert cluster.started == ["low", "dire"]
    assert len(cluster.evictions) == 1


def test_s2_equal_queues_do_not_displace_each_other():
    cluster = Cluster(fair_sharing=True)
    cluster.nodes(3)
    cluster.cohort("root", 3)
    cluster.queue("a", 0)
    cluster.queue("b", 0)

    cluster.submit("first", "a", 2)
    cluster.submit("second", "b", 2)

    assert (cluster.running, cluster.evictions) == ({"first"}, [])


def test_s2_an_eviction_must_not_make_its_reverse_legal():
    # Without its 1 and its 4, queue a would be so far below b that the 1 could displace b's 5 in turn.
    cluster = Cluster(fair_sharing=True)
    cluster.cohort("root", 8)
    cluster.queue("a", 0)
    cluster.queue("b", 0)
    cluster.submit("protected", "a", 3, priority=9, placed=False)
    cluster.submit("four", "a", 4, priority=2, placed=False)
    cluster.submit("one", "a", 1, priority=1, placed=False)

    cluster.submit("five", "b", 5, placed=False)
    for _ in range(5):
        cluster.stop(*cluster.evicting)

    assert cluster.evicting == set()
    assert "five" not in [eviction.uid for eviction in cluster.evictions]


def test_s3_nothing_is_evicted_without_a_whole_placement():
    cluster = Cluster()
    cluster.nodes(4, 4)
    cluster.queue("team", 8)
    for name in ("n0", "n1"):
        there = pods(2, node_selector={specs.HOSTNAME: name})
        cluster.submit(f"protected-{name}", "team", there, priority=9)
        cluster.submit(f"preemptible-{name}", "team", there)

    cluster.submit("urgent", "team", 4, priority=5)

    assert cluster.evictions == []
    assert isinstance(cluster.reason("urgent"), NoNodes)


def test_s4_a_gang_within_quota_waits_uncharged_for_fragmented_nodes():
    cluster = Cluster()
    cluster.nodes(4, 4)
    cluster.queue("team", 8)
    for name in ("n0", "n1"):
        cluster.submit(name, "team", pods(2, node_selector={specs.HOSTNAME: name}))

    cluster.submit("whole-node", "team", 4)
    reason = cluster.reason("whole-node")
    assert (reason.fragmented, reason.free[GPU], reason.largest[GPU]) == (True, 4, 2)
    assert cluster.scheduler.cluster_queue_status("team").usage[GPUS] == 4

    cluster.submit("short", "team", 1)
    assert "short" in cluster.running


@pytest.mark.parametrize("remember_preemptors", [True, False])
def test_s6_room_being_vacated_counts_in_later_passes(remember_preemptors):
    cluster = box()
    for number in range(8):
        cluster.submit(f"small-{number}", "team", 1)

    cluster.submit("urgent", "team", 1, priority=1)
    for number in range(5):
        cluster.edit_queue("team", groups=quotas(8, cpu=10**6 + number))
        cluster.restart(remember_preemptors=remember_preemptors)

    assert [eviction.uid for eviction in cluster.evictions] == ["small-7"]
    cluster.stop("small-7")
    assert "urgent" in cluster.running


def test_s6_a_second_preemptor_uses_what_the_first_leaves_over():
    cluster = box()
    cluster.submit("kept", "team", 4)
    cluster.submit("victim", "team", 4)
    cluster.submit("first", "team", 2, priority=1)
    cluster.submit("second", "team", 2, priority=1)

    cluster.stop("victim")

    assert cluster.running == {"kept", "first", "second"}
    assert len(cluster.evictions) == 1


def test_s7_a_gang_is_evicted_and_requeued_whole():
    cluster = box(4)
    cluster.submit("gang", "team", pods(1, count=4))
    cluster.submit("urgent", "team", 1, priority=1)

    cluster.stop("gang")
    assert cluster.running == {"urgent"}

    cluster.finish("urgent")
    assert cluster.places("gang") == ["n0"] * 4


def test_s8_one_failure_sets_aside_all_like_gangs():
    cluster = box()
    cluster.submit("hog", "team", 8)
    scheduler = cluster.scheduler
    for number in range(5000):
        scheduler.handle(events.WorkloadUpserted(cluster.spec(f"blocked-{number:04}", "team", 8)))
    scheduler.handle(events.WorkloadUpserted(cluster.spec("cpu", "team", pods(0, cpus=1))))

    scheduler.schedule(max_cycles=2)

    assert scheduler.admission("cpu")


def test_s8_jobs_that_keep_ending_do_not_send_the_scan_back_to_the_start():
    cluster = box()
    cluster.submit("hog", "team", 1, priority=9999)
    for number in range(7):
        cluster.submit(f"brief-{number}", "team", 1, priority=9999)
    scheduler = cluster.scheduler
    for number in range(5000):  # No two are alike, so each has to be tried.
        scheduler.handle(events.WorkloadUpserted(cluster.spec(f"blocked-{number}", "team", 8, priority=number + 1)))
    scheduler.handle(events.WorkloadUpserted(cluster.spec("cpu", "team", pods(0, cpus=1))))

    for number in range(7):
        scheduler.handle(events.WorkloadFinished(f"brief-{number}"))
        scheduler.schedule(max_cycles=1000)

    assert scheduler.admission("cpu")


TAINT = specs.Taint("maintenance")
BLOCKS_AND_CURES = {
    "quota": (lambda c: c.edit_queue("team", groups=quotas(4)), lambda c: c.edit_queue("team", groups=quotas(8))),
    "priority": (lambda c: c.submit("hog", "team", 8), lambda c: (c.edit("job", priority=1), c.stop("hog"))),
    "their priority": (lambda c: c.submit("hog", "team", 8), lambda c: (c.edit("hog", priority=-1), c.stop("hog"))),
    "label": (lambda c: c.edit_node("n0", labels={}), lambda c: c.nodes(8)),
    "taint": (lambda c: c.edit_node("n0", taints=(TAINT,)), lambda c: c.nodes(8)),
    "cordon": (lambda c: c.edit_node("n0", schedulable=False), lambda c: c.nodes(8)),
    "outside GPU use": (lambda c: c.edit_node("n0", unavailable_devices={"n0/3": "in use"}), lambda c: c.nodes(8)),
    "others' pods": (lambda c: c.edit_node("n0", used_by_others={GPU: 1}), lambda c: c.nodes(8)),
}


@pytest.mark.parametrize("crowd", [0, 64])
@pytest.mark.parametrize("change", BLOCKS_AND_CURES)
def test_s9_each_change_alone_wakes_a_blocked_job(change, crowd):
    block, cure = BLOCKS_AND_CURES[change]
    cluster = box(crowd=crowd)
    block(cluster)
    cluster.submit("job", "team", pods(8, node_selector={specs.HOSTNAME: "n0"}))
    assert "job" not in cluster.running

    cure(cluster)

    assert "job" in cluster.running


LOSSES = {
    "deleted": lambda c: c.send(events.ClusterQueueRemoved("lender"), events.LocalQueueRemoved("ns", "lender")),
    "shrunk": lambda c: c.edit_queue("lender", groups=quotas(1)),
    "moved": lambda c: c.edit_queue("lender", cohort="elsewhere"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_s10_lent_quota_does_not_outlive_its_lender(loss):
    cluster = Cluster()
    cluster.nodes(16)
    cluster.queue("lender", 8)
    cluster.queue("borrower", 2)
    cluster.submit("borrowed", "borrower", 6)

    LOSSES[loss](cluster)
    cluster.submit("more", "borrower", 1)

    assert cluster.running == {"borrowed"}
    assert cluster.scheduler.cluster_queue_status("borrower").borrowed[GPUS] == 4
    assert isinstance(cluster.reason("more"), NoQuota)


@pytest.mark.parametrize(("count", "steps"), [(500, 20_000), (499, 100)], ids=["one rank short", "out of steps"])
def test_s11_a_hopeless_search_evicts_nothing_and_stalls_nobody(count, steps):
    cluster = Cluster(search_steps=steps)
    cluster.queue("team", 8000)
    cluster.queue("other", 0)
    scheduler = cluster.scheduler
    for number in range(500):
        scheduler.handle(events.NodeUpserted(node(f"n{number}", 8)))
        scheduler.handle(events.WorkloadUpserted(cluster.spec(f"w{number}", "team", 8, priority=0 if number else 9)))
    scheduler.schedule()

    scheduler.handle(events.WorkloadUpserted(cluster.spec("huge", "team", pods(8, count), priority=5)))
    scheduler.handle(events.WorkloadUpserted(cluster.spec("fits", "other", pods(0, cpus=1))))
    effects = scheduler.schedule(max_cycles=1)

    assert [effect.uid for effect in effects if hasattr(effect, "uid")] == ["fits"]


def test_r4_running_gangs_outlive_their_queue_across_a_restart():
    cluster = box()
    cluster.queue("other", 8, cohort=None, preemption=PEACEFUL)
    cluster.submit("old", "team", 6)
    cluster.send(events.ClusterQueueRemoved("team"))

    cluster.restart()
    cluster.submit("new", "other", 4)
    assert cluster.running == {"old"}

    cluster.finish("old")
    assert cluster.running == {"new"}


def test_repeated_and_late_events_change_nothing():
    cluster = box()
    cluster.submit("job", "team", 8)
    spec, first = cluster.world.workloads["job"], cluster.world.admissions["job"]
    cluster.send(events.GangStopped("job", first.attempt))
    second = cluster.world.admissions["job"]

    cluster.send(events.GangStopped("job", first.attempt), events.WorkloadUpserted(spec), events.TimePassed(0))
    cluster.send(events.WorkloadUpserted(spec, first, evicting=True), events.WorkloadFinished("unknown"))

    assert cluster.scheduler.admission("job") == second == structs.replace(first, attempt=1)
    cluster.submit("urgent", "team", 8, priority=1)
    assert [eviction.cause.rule for eviction in cluster.evictions] == [Rule.IN_QUEUE]


def test_s9_a_job_is_not_lost_among_many_that_nearly_fit():
    cluster = Cluster()
    cluster.nodes(2, cpus=30)
    cluster.queue("team", 100, preemption=PEACEFUL)
    cluster.submit("stays", "team", pods(0, cpus=13))
    cluster.submit("leaves", "team", pods(2, cpus=17))
    for number in range(70):
        cluster.submit(f"large-{number}", "team", specs.PodSet("main", 1, {GPU: 1, "cpu": 17_001 + number}))
    cluster.submit("fits", "team", pods(1, cpus=17))

    cluster.finish("leaves")

    assert cluster.running == {"stays", "fits"}


def test_s9_a_release_in_another_tree_does_not_cut_a_sweep_short():
    cluster = Cluster(crowd=0, fair_sharing=True)
    cluster.cohort("root", 6)
    cluster.queue("team", 0, preemption=PEACEFUL)
    cluster.queue("apart", 1, cohort=None, preemption=PEACEFUL)
    for name, queue, gpus in [("hog", "team", 6), ("other", "apart", 1), *((f"w{n}", "team", n) for n in (1, 2, 3))]:
        cluster.submit(name, queue, gpus, placed=False)

    for name in ("hog", "other"):
        cluster.scheduler.handle(events.WorkloadFinished(name))
        cluster.scheduler.schedule(max_cycles=1)
    cluster.scheduler.schedule()

    assert all(cluster.scheduler.admission(name) for name in ("w1", "w2", "w3"))
