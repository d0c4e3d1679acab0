"""Gangs that have waited long, and the jobs that may start ahead of them."""

import pytest

from tests.scheduler.builders import PEACEFUL, SHARING, Cluster, node, pods
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.reasons import Reserved

PATIENCE = specs.Settings().reserve_after


def box(**settings):
    """One team on an 8-GPU machine."""
    cluster = Cluster(**settings)
    cluster.nodes(8)
    cluster.queue("team", 8)
    return cluster


def two_teams(**fields):
    """A gang of `large` must borrow, and waits for `first`, which borrows too."""
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.cohort("root", 12)
    cluster.queue("large", 2)
    cluster.queue("small", 2, **fields)
    cluster.submit("first", "small", pods(5, 2))
    cluster.submit("gang", "large", 8)
    cluster.wait(PATIENCE)
    return cluster


@pytest.mark.parametrize("crowd", [0, 64])
@pytest.mark.parametrize("patience", [PATIENCE, None])
def test_s5_a_large_gang_starts_within_its_patience_and_the_longest_job(patience, crowd):
    cluster, length = box(reserve_after=patience, crowd=crowd), 400
    submitted = None
    for step in range(40):
        cluster.wait(99)
        admissions = cluster.world.admissions
        cluster.finish(*[name for name in admissions if name != "gang" and admissions[name].at + length <= cluster.now])
        cluster.submit(f"small{step:02}", "team", 1)
        if step == 3:
            cluster.submit("gang", "team", 8)
            submitted = cluster.now

    assert not cluster.evictions
    if patience is None:
        assert "gang" not in cluster.started
    else:
        assert cluster.world.admissions["gang"].at <= submitted + patience + length + 100


@pytest.mark.parametrize("restart", [False, True])
def test_s5_only_a_job_that_ends_in_time_jumps_ahead(restart):
    cluster = box()
    cluster.submit("first", "team", 4, max_execution_time=3600)
    ends = cluster.now + 3600
    cluster.submit("gang", "team", 8)
    cluster.wait(PATIENCE)
    if restart:
        cluster.restart()

    cluster.submit("endless", "team", 1)
    cluster.submit("long", "team", 1, max_execution_time=3600)
    cluster.submit("short", "team", 1, max_execution_time=600)
    cluster.submit("no-gpus", "team", pods(0, cpus=1))
    cluster.submit("urgent", "team", 1, priority=1)

    assert cluster.running == {"first", "short", "no-gpus", "urgent"}
    assert cluster.reason("endless") == Reserved("gang", "team", ends)
    assert cluster.scheduler.why("gang").reserved


def test_held_jobs_start_when_the_gang_is_cancelled():
    cluster = box()
    cluster.submit("first", "team", 4)
    cluster.submit("gang", "team", 8)
    cluster.wait(PATIENCE)
    cluster.submit("small", "team", 1)

    cluster.finish("gang")

    assert cluster.running == {"first", "small"}


def test_only_the_reserved_node_is_kept_clear():
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.queue("team", 100)
    cluster.submit("a", "team", 6)
    cluster.submit("b", "team", 4)
    cluster.submit("gang", "team", 8)
    cluster.wait(PATIENCE)

    cluster.submit("fits-beside-a", "team", 2)
    cluster.submit("held", "team", 2)

    assert cluster.places("fits-beside-a") == cluster.places("a")
    assert isinstance(cluster.reason("held"), Reserved)


@pytest.mark.parametrize("restart", [False, True])
def test_a_borrower_backfills_and_gives_way_once_that_is_all_it_takes(restart):
    cluster = two_teams()
    for name in ("x", "y"):
        cluster.submit(name, "small", pods(1, 3))
    cluster.submit("z", "small", pods(2, 2))
    assert cluster.running == {"first", "x", "y"} and not cluster.evictions
    cluster.finish("z")
    if restart:
        cluster.restart()

    cluster.finish("first")
    cluster.stop(*cluster.evicting)

    assert [eviction.cause.rule for eviction in cluster.evictions] == [Rule.BACKFILL]
    assert "gang" in cluster.running


def awaiting_b():
    """The gang is promised the node of `b`. The other node has `a`, and `x`, which started ahead of the gang."""
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.cohort("root", 8)
    for name, gpus in {"large": 0, "small": 0, "owner": 8}.items():
        cluster.queue(name, gpus)
    cluster.submit("a", "small", 5)
    cluster.submit("b", "small", 4)
    cluster.submit("gang", "large", 8)
    cluster.wait(PATIENCE)
    cluster.submit("x", "small", 3)
    assert cluster.places("x") == cluster.places("a")
    return cluster


@pytest.mark.parametrize(
    ("age", "saved_ago", "evicted"), [(60, None, {"x"}), (7200, None, set()), (7200, 60, {"x"}), (7200, 3600, set())]
)
def test_a_gang_starts_sooner_than_promised_only_if_that_loses_little(age, saved_ago, evicted):
    cluster = awaiting_b()
    cluster.wait(age)
    cluster.report("x", saved_ago=saved_ago)

    cluster.finish("a")

    assert cluster.evicting == evicted


def test_s5_backfill_does_not_delay_the_promised_start_however_much_it_loses():
    cluster = awaiting_b()
    cluster.submit("y", "small", 4)
    cluster.wait(7 * 86400)

    cluster.finish("b")
    cluster.stop("y")

    assert cluster.running == {"a", "x", "gang"}


def test_s5_a_restart_does_not_make_a_gang_wait_for_its_backfill():
    cluster = awaiting_b()
    cluster.submit("y", "small", 4)
    cluster.wait(7 * 86400)
    cluster.restart()
    assert not cluster.evictions

    cluster.finish("a", "b")
    cluster.stop(*cluster.evicting)

    assert "gang" in cluster.running


def test_s5_a_restart_lets_no_held_job_into_the_reserved_room():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.cohort("root", 8)
    for team in ("large", "small"):
        cluster.queue(team, 0)
    cluster.submit("b", "small", 4)
    cluster.submit("gang", "large", 8)
    cluster.wait(PATIENCE)
    cluster.submit("held", "small", 4)

    cluster.restart()
    cluster.finish("b")

    assert cluster.running == {"gang"}


def test_s5_an_urgent_job_elsewhere_does_not_make_a_restart_forget_the_backfill():
    cluster = awaiting_b()
    cluster.submit("y", "small", 4)
    cluster.send(events.NodeUpserted(node("small", 2)))
    cluster.cohort("root", 10)
    cluster.submit("urgent", "owner", 2, priority=1)
    cluster.wait(86400)
    cluster.restart()

    cluster.finish("a", "b")
    cluster.stop(*cluster.evicting)

    assert "gang" in cluster.running


def test_s5_a_gang_does_not_wait_for_a_job_that_is_not_in_its_way():
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.cohort("root", 16)
    for name, gpus in {"large": 0, "small": 0, "owner": 1}.items():
        cluster.queue(name, gpus)
    for name, queue, gpus in [("b", "small", 4), ("brief", "small", 4), ("own", "owner", 1), ("notebook", "small", 1)]:
        cluster.submit(name, queue, gpus)
    cluster.finish("brief")
    cluster.submit("gang", "large", 8)
    cluster.wait(PATIENCE)
    cluster.submit("y", "small", 4)
    cluster.submit("z", "small", 4)
    cluster.wait(86400)

    cluster.finish("b")
    cluster.stop(*cluster.evicting)

    assert {"gang", "notebook"} < cluster.running


def two_gangs(preemption, **settings):
    """Each team has a node to its name, a job on it, and a gang that needs the whole of it."""
    cluster = Cluster(**settings)
    cluster.nodes(8, 8)
    for team in "ab":
        cluster.queue(team, 8, preemption=preemption)
        cluster.submit(f"{team}-job", team, 5)
    for team in "ab":
        cluster.submit(f"{team}-gang", team, 8)
    cluster.wait(PATIENCE)
    return cluster


@pytest.mark.parametrize("crowd", [0, 64])
@pytest.mark.parametrize(
    ("preemption", "hours", "reserved"), [(PEACEFUL, 0, True), (SHARING, 0, False), (SHARING, 48, True)]
)
def test_s5_a_gang_waits_at_most_two_days_for_its_tree_s_reservation(preemption, hours, reserved, crowd):
    cluster = two_gangs(preemption, crowd=crowd)

    cluster.wait(hours * 3600)

    assert cluster.scheduler.why("a-gang").reserved
    assert cluster.scheduler.why("b-gang").reserved == reserved


@pytest.mark.parametrize("crowd", [0, 64])
def test_a_reservation_passes_to_the_next_gang_of_the_tree(crowd):
    cluster = two_gangs(SHARING, crowd=crowd)

    cluster.finish("a-gang")

    assert cluster.scheduler.why("b-gang").reserved


@pytest.mark.parametrize(("days", "keeps"), [(1, False), (3, True)])
def test_an_urgent_gang_takes_the_tree_s_reservation_only_from_one_that_takes_turns(days, keeps):
    cluster = two_gangs(SHARING)
    cluster.finish("b-gang")
    cluster.edit("b-job", priority=1)
    cluster.wait(days * 86400)

    cluster.submit("urgent", "b", 8, priority=1)
    cluster.wait(PATIENCE)

    assert cluster.scheduler.why("urgent").reserved
    assert cluster.scheduler.why("a-gang").reserved == keeps


def test_held_jobs_start_when_the_reservation_moves_to_another_node():
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.queue("team", 100, preemption=PEACEFUL)
    cluster.submit("endless", "team", 5)
    cluster.submit("brief", "team", 4)
    cluster.submit("limited", "team", 4, max_execution_time=90_000)
    cluster.submit("gang", "team", 8)
    cluster.wait(PATIENCE)
    cluster.finish("brief")
    cluster.submit("urgent", "team", 4, priority=1, max_execution_time=90_000)
    cluster.submit("held", "team", 1)
    assert "held" not in cluster.running

    cluster.wait(PATIENCE)

    assert cluster.places("held") == cluster.places("endless")


def test_a_gang_whose_node_went_to_an_urgent_job_looks_for_another():
    cluster = awaiting_b()
    cluster.wait(7200)
    urgent = cluster.spec("urgent", "owner", 8, priority=1)
    cluster.send(events.WorkloadFinished("b"), events.WorkloadUpserted(urgent))
    assert cluster.running == {"a", "x", "urgent"}

    cluster.finish("a")
    cluster.stop("x")

    assert cluster.running == {"urgent", "gang"}


def test_backfill_that_an_owner_reclaims_in_the_same_cycle_is_evicted_once():
    cluster = Cluster()
    cluster.cohort("root", 4)
    for name, gpus in {"large": 0, "small": 0, "owner": 4}.items():
        cluster.queue(name, gpus)
    for name, queue, gpus in [("a", "small", 3), ("b", "small", 2), ("gang", "large", 4)]:
        cluster.submit(name, queue, gpus, placed=False)
    cluster.wait(PATIENCE)
    cluster.submit("x", "small", 3, placed=False)

    cluster.send(events.WorkloadFinished("a"), events.WorkloadUpserted(cluster.spec("mine", "owner", 4, placed=False)))

    assert [(eviction.uid, eviction.cause.preemptor) for eviction in cluster.evictions] == [("x", "mine")]


@pytest.mark.parametrize(("nodes", "hours", "starts"), [(2, 13, True), (3, 1, True), (3, 13, False), (4, 1, False)])
def test_a_wide_gang_does_not_backfill_by_being_preemptible(nodes, hours, starts):
    cluster = Cluster()
    cluster.nodes(*[8] * 12)
    cluster.cohort("root", 88)
    cluster.queue("large", 4)
    cluster.queue("small", 4)
    cluster.submit("first", "small", 8)
    cluster.submit("gang", "large", pods(8, 12))
    cluster.wait(hours * 3600)

    cluster.submit("wide", "small", pods(8, nodes))

    assert ("wide" in cluster.running) == starts


def test_a_job_with_a_minimum_run_time_does_not_backfill():
    cluster = two_teams(limits=specs.Limits(min_run_time=3600))

    cluster.submit("small", "small", 1)

    assert isinstance(cluster.reason("small"), Reserved)


def test_jobs_that_could_never_be_preempted_are_held_instead():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.queue("a", 4, preemption=PEACEFUL)
    cluster.queue("b", 4, preemption=PEACEFUL)
    cluster.submit("first", "a", 1)
    cluster.submit("gang", "a", 8)
    cluster.wait(PATIENCE)

    cluster.submit("small", "b", 5)
    cluster.finish("first")

    assert cluster.running == {"gang"} and not cluster.evictions


def test_a_borrowing_gang_keeps_nobody_from_their_guarantee():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.queue("a", 4)
    cluster.queue("b", 4)
    cluster.submit("first", "a", 2)
    cluster.submit("gang", "a", 8)
    cluster.wait(PATIENCE)

    cluster.submit("owner", "b", 2)
    cluster.finish("first")

    assert cluster.running == {"owner"} and not cluster.evictions


def test_starts_are_estimated_from_limits_and_progress_in_the_order_of_the_line():
    cluster = box()
    cluster.submit("limited", "team", 4, max_execution_time=1000)
    limit = cluster.now + 1000
    cluster.submit("reporting", "team", 4)
    cluster.submit("second", "team", 8, max_execution_time=500)
    cluster.submit("third", "team", 8)
    cluster.submit("fourth", "team", 8)
    assert cluster.scheduler.estimates() == {"second": None, "third": None, "fourth": None}

    cluster.report("reporting", left=300)

    assert cluster.scheduler.estimates() == {"second": limit, "third": limit + 500, "fourth": None}
    assert cluster.running == {"limited", "reporting"}


def test_a_long_line_s_estimates_follow_changes_within_half_a_minute():
    cluster = box()
    for number in range(60):
        cluster.submit(f"job{number:02}", "team", 8, max_execution_time=1000)
    before = cluster.scheduler.estimates()["job59"]

    cluster.finish("job30")
    assert cluster.scheduler.estimates()["job59"] == before
    cluster.wait(31)

    assert cluster.scheduler.estimates()["job59"] == before - 1000


@pytest.mark.parametrize(
    ("queue", "edit"), [("small", {"limits": specs.Limits(min_run_time=86400)}), ("large", {"preemption": PEACEFUL})]
)
def test_backfill_is_safe_once_an_edit_protects_it(queue, edit):
    cluster = two_teams()
    for name in ("x", "y"):
        cluster.submit(name, "small", pods(1, 3))

    cluster.edit_queue(queue, **edit)
    cluster.finish("first")

    assert cluster.running == {"x", "y"} and not cluster.evictions
    cluster.finish("x", "y")
    assert cluster.running == {"gang"}


def test_an_edit_that_protects_nobody_leaves_backfill_as_it_was():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.cohort("root", 8)
    cluster.queue("team", 12)
    cluster.queue("other", 1)
    for name, gpus in {"a": 2, "b": 3, "gang": 8}.items():
        cluster.submit(name, "team", gpus)
    cluster.wait(PATIENCE)
    cluster.submit("x", "team", 1)
    cluster.finish("a")

    cluster.queue("unrelated", 0)
    cluster.submit("y", "team", 1)
    cluster.finish("b")

    assert cluster.evicting == {"x", "y"}


def test_a_few_estimates_in_a_long_line_follow_changes_at_once():
    cluster = box()
    cluster.submit("running", "team", 8, max_execution_time=1000)
    for number in range(60):
        cluster.submit(f"job{number:02}", "team", 8)
    before = cluster.scheduler.estimates()["job00"]

    cluster.report("running", left=100)

    assert cluster.scheduler.estimates()["job00"] == cluster.now + 100 < before
