"""Victims, chosen by the work that they would lose."""

import pytest

from tests.scheduler.builders import Cluster
from trainshed.scheduler.effects import Choice


def borrowed(*jobs, nodes=(8,), **settings):
    """Each job is a name, GPUs and a priority, and has run for an hour more than the next."""
    cluster = Cluster(**settings)
    cluster.nodes(*nodes)
    cluster.queue("owner", sum(nodes))
    cluster.queue("guest", 0)
    for name, gpus, priority in jobs:
        cluster.submit(name, "guest", gpus, priority=priority)
        cluster.wait(3600)
    return cluster


@pytest.mark.parametrize("fair_sharing", [False, True])
def test_the_job_that_has_just_saved_goes_in_place_of_the_newest(fair_sharing):
    cluster = borrowed(("old", 4, 0), ("new", 4, 0), fair_sharing=fair_sharing)
    cluster.report("old", saved_ago=10)

    cluster.submit("mine", "owner", 4)

    assert [(e.uid, e.cause.choice) for e in cluster.evictions] == [("old", Choice.LEAST_LOSS)]


@pytest.mark.parametrize(("reports", "spare_work"), [(False, True), (True, False)])
def test_without_reports_or_when_switched_off_the_newest_goes(reports, spare_work):
    cluster = borrowed(("old", 1, 0), ("new", 7, 0), spare_work=spare_work)
    if reports:
        cluster.report("old", saved_ago=10)

    cluster.submit("mine", "owner", 1)

    assert cluster.evicting == {"new"}


@pytest.mark.parametrize(("age", "evicted"), [(60, {"b", "c"}), (20_000, {"a", "d"})])
def test_without_reports_another_node_is_cleared_only_to_save_much(age, evicted):
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.queue("owner", 16)
    cluster.queue("guest", 0)
    for name, gpus, later in [("a", 1, 1), ("brief", 7, 1), ("b", 4, 1), ("c", 4, age)]:
        cluster.submit(name, "guest", gpus)
        cluster.wait(later)
    cluster.finish("brief")
    cluster.submit("d", "guest", 7)

    cluster.submit("mine", "owner", 8)

    assert cluster.evicting == evicted


def test_a_higher_priority_is_spared_however_little_it_would_lose():
    cluster = borrowed(("high", 4, 1), ("low", 4, 0))
    cluster.report("high", saved_ago=0)

    cluster.submit("mine", "owner", 4)

    assert cluster.evicting == {"low"}


def test_a_large_gang_is_not_stopped_for_one_gpu():
    cluster = borrowed(("small", 1, 0), ("large", 7, 0))
    cluster.report("small", saved_ago=300)
    cluster.report("large", saved_ago=100)

    cluster.submit("mine", "owner", 1)

    assert cluster.evicting == {"small"}


def test_the_node_that_is_cheapest_to_clear_is_cleared():
    cluster = borrowed(("a", 4, 0), ("b", 4, 0), ("c", 4, 0), ("d", 4, 0), nodes=(8, 8))
    for name, ago in {"a": 0, "b": 1000, "c": 900, "d": 800}.items():
        cluster.report(name, saved_ago=ago)

    cluster.submit("mine", "owner", 8)

    assert cluster.evicting == {"a", "b"}
