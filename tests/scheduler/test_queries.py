"""Why a workload waits, what would happen to a new one, and what could never fit."""

from fractions import Fraction

from tests.scheduler.builders import GPU, GPUS, Cluster, pods
from trainshed.scheduler import specs
from trainshed.scheduler.effects import Rule
from trainshed.scheduler.reasons import (
    Holder,
    LocalQueueMissing,
    NoNodes,
    NoQuota,
    QuotaShortfall,
    RaisePriority,
    RaiseQuota,
    Shrink,
    UncoveredResource,
    Wait,
)
from trainshed.scheduler.reports import Changes


def two_teams():
    cluster = Cluster()
    cluster.nodes(8, 8)
    cluster.queue("vision", 4)
    cluster.queue("speech", 4)
    cluster.submit("borrower", "speech", 6, priority=3)
    return cluster


def test_why_names_the_shortfall_its_holders_what_is_ahead_and_the_remedies():
    cluster = two_teams()
    cluster.submit("earlier", "vision", 8)
    cluster.submit("job", "vision", pods(1, count=5))

    outlook = cluster.scheduler.why("job")

    holders = (Holder("borrower", "speech", 6, priority=3),)
    assert outlook.reason == NoQuota("main", (QuotaShortfall(GPUS, 5, 2, 8, 4, 0, holders),))
    assert (outlook.wait, outlook.position, outlook.ahead) == (Wait.QUOTA, 1, ("earlier",))
    assert outlook.remedies == (RaisePriority(4), Shrink("main", 2), RaiseQuota(GPUS, 3))


def test_preview_foretells_the_decision_and_changes_nothing():
    cluster = two_teams()
    small = cluster.scheduler.preview(cluster.spec("small", "vision", 2))
    large = cluster.scheduler.preview(cluster.spec("large", "vision", 4))
    cluster.send()

    assert small.reason is None
    assert small.admission.pod_sets[0].places == (specs.Place("n0", ("n0/6", "n0/7")),)
    assert [(eviction.uid, eviction.cause.rule) for eviction in large.evictions] == [("borrower", Rule.RECLAIM)]
    cluster.submit("large", "vision", 4)
    assert tuple(cluster.evictions) == large.evictions


def test_never_fits_looks_past_what_will_pass():
    cluster = two_teams()
    cluster.edit_queue("vision", stop_policy=specs.StopPolicy.HOLD)
    for name in ("n0", "n1"):
        cluster.edit_node(name, schedulable=False, unavailable_devices={f"{name}/7": "in use"})

    def never(queue, *pod_sets):
        return cluster.scheduler.never_fits(cluster.spec("job", queue, *pod_sets, not_before=10**9))

    assert never("vision", 8) is None
    assert never("vision", pods(1, count=9, min_count=8)) is None
    assert never("vision", pods(1, count=9)).refusals[0].ceiling == 8
    assert isinstance(never("vision", pods(1, cpus=65)), NoNodes)
    assert never("vision", specs.PodSet("main", 1, {"tpu": 1})) == UncoveredResource("main", "tpu")
    assert never("typo", 1) == LocalQueueMissing("ns", "typo")


def test_status_and_changes_follow_the_work():
    cluster = two_teams()
    cluster.cohort("root")
    cluster.edit_queue("speech", weight=Fraction(2))
    cluster.scheduler.take_changes()

    cluster.submit("waiting", "speech", 3)

    status = cluster.scheduler.cluster_queue_status("speech")
    assert (status.pending, status.admitted, status.borrowed[GPUS], status.weighted_share) == (1, 1, 2, 125)
    assert cluster.scheduler.local_queue_status("ns", "speech").usage[specs.Cell("default", GPU)] == 6
    assert cluster.scheduler.take_changes() == Changes(("speech",), (("ns", "speech"),), ("root",))
    assert cluster.scheduler.take_changes() == Changes((), (), ())


def test_a_bare_reason_costs_no_walk_along_the_line():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.queue("team", 8)
    for name in ("runs", "first", "second"):
        cluster.submit(name, "team", 8)

    bare, whole = (cluster.scheduler.why("second", remedies=remedies) for remedies in (False, True))

    assert (bare.wait, bare.ahead) == (whole.wait, ())
    assert whole.ahead == ("first",)
