"""Stop policies, time, caps and order."""

from fractions import Fraction

from tests.scheduler.builders import GPU, GPUS, Cluster, pods
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Deactivated, Drained, Evict, OutOfTime
from trainshed.scheduler.reasons import Behind, Cap, CapReached, Inactive, Inactivity, NotBefore, Wait, WaitUntil
from trainshed.scheduler.specs import Limits, LocalQueueSpec, StopPolicy


def box(gpus=4, settings=None, **fields):
    cluster = Cluster(**settings or {})
    cluster.nodes(gpus)
    cluster.queue("team", gpus, **fields)
    return cluster


def test_hold_lets_gangs_run_and_drain_evicts_them():
    cluster = box()
    cluster.submit("running", "team", 1)
    cluster.edit_queue("team", stop_policy=StopPolicy.HOLD)
    cluster.submit("held", "team", 1)
    assert (cluster.running, cluster.world.reported) == ({"running"}, {"held": Wait.SUSPENDED})

    cluster.edit_queue("team", stop_policy=StopPolicy.HOLD_AND_DRAIN)
    cluster.stop("running")
    assert cluster.evictions == [Evict("running", Drained("team", local=False))]

    cluster.edit_queue("team", stop_policy=StopPolicy.NONE)
    assert cluster.running == {"running", "held"}


def test_a_deactivated_workload_is_evicted_and_stays_out():
    cluster = box()
    cluster.submit("job", "team", 1)

    cluster.edit("job", active=False)
    cluster.stop("job")

    assert cluster.evictions == [Evict("job", Deactivated())]
    assert cluster.reason("job") == Inactive()
    assert cluster.scheduler.cluster_queue_status("team").pending == 0


def test_execution_time_is_summed_over_admissions():
    cluster = box()
    cluster.submit("job", "team", 4, max_execution_time=600)
    cluster.wait(119)
    cluster.submit("urgent", "team", 4, priority=1)
    cluster.stop("job")
    cluster.edit("job", past_execution_time=120)
    cluster.wait(3600)
    cluster.finish("urgent")
    assert cluster.scheduler.next_due() == cluster.now + 480

    cluster.wait(480)
    cluster.stop("job")

    assert cluster.evictions[-1] == Evict("job", OutOfTime(600))
    assert cluster.reason("job") == Inactive(out_of_time=True)
    assert cluster.scheduler.next_due() is None


def test_a_workload_waits_out_its_backoff():
    cluster = box()
    cluster.submit("job", "team", 1, not_before=2000)
    assert (cluster.reason("job"), cluster.scheduler.next_due()) == (NotBefore(2000), 2000)

    cluster.send(events.TimePassed(2000))

    assert cluster.running == {"job"}


def test_minimum_run_time_and_preemption_delay_put_off_a_preemption():
    for limits, since in [(Limits(min_run_time=60), 1001), (Limits(preemption_delay=60), 1002)]:
        cluster = box(limits=limits)
        cluster.submit("low", "team", 4)
        cluster.submit("urgent", "team", 4, priority=1)
        assert cluster.evictions == []
        assert WaitUntil(since + 60) in cluster.scheduler.why("urgent").remedies

        cluster.send(events.TimePassed(cluster.scheduler.next_due()))

        assert (cluster.now, cluster.evicting) == (since + 60, {"low"})


def test_one_users_cap_does_not_block_a_strict_queue():
    cluster = box(strategy=specs.Strategy.STRICT_FIFO, limits=Limits(max_gpus_per_user=2, max_running=2))
    cluster.submit("ann-1", "team", 2, user="ann")
    cluster.submit("ann-2", "team", 1, user="ann")
    assert cluster.reason("ann-2") == CapReached(Cap.GPUS_PER_USER, 2, 2, 1, ("ann-1",))

    cluster.submit("bob-1", "team", 1, user="bob")
    cluster.submit("bob-2", "team", 1, user="bob")
    assert cluster.reason("bob-2").cap is Cap.RUNNING

    cluster.finish("ann-1")
    assert cluster.running == {"ann-2", "bob-1"}


def test_a_strict_head_is_named_as_the_reason():
    cluster = box(strategy=specs.Strategy.STRICT_FIFO)
    for name, gpus in {"running": 1, "head": 4, "small": 1}.items():
        cluster.submit(name, "team", gpus)

    assert cluster.reason("small") == Behind("head", "team")
    assert cluster.world.reported == {"head": Wait.QUOTA, "small": Wait.BEHIND}
    assert cluster.scheduler.queue_order("team") == ["head", "small"]


def test_partial_admission_takes_what_the_nodes_allow_and_reclaimable_pods_give_back():
    cluster = box()
    cluster.queue("team", 100)
    cluster.submit("elastic", "team", pods(1, 6, min_count=2), pods(0, cpus=1, name="launcher"))
    cluster.submit("next", "team", 4)
    assert len(cluster.places("elastic")) == 4

    cluster.edit("elastic", reclaimable={"main": 5})
    assert cluster.scheduler.cluster_queue_status("team").usage[GPUS] == 1
    assert cluster.running == {"elastic"}

    cluster.edit("elastic", reclaimable={"main": 6})
    assert cluster.running == {"elastic", "next"}


def test_the_local_queue_that_has_used_least_goes_first():
    cluster = box(settings={"usage_decay": specs.UsageDecay(half_life=600, sampling_interval=600)}, usage_based=True)
    cluster.send(events.LocalQueueUpserted(LocalQueueSpec("ns", "light", "team", weight=Fraction(1))))
    cluster.submit("heavy-1", "team", 4)
    cluster.submit("heavy-2", "team", 4)
    cluster.submit("light-1", "light", 4)
    cluster.send(events.TimePassed(cluster.scheduler.next_due()))
    assert cluster.scheduler.local_queue_status("ns", "team").consumed == {GPU: 3000}

    cluster.finish("heavy-1")

    assert cluster.running == {"light-1"}


def test_a_namespace_is_admitted_once_it_has_the_labels():
    cluster = box(namespace_selector=(specs.Requirement("team", specs.Operator.EXISTS),))
    cluster.submit("job", "team", 1)
    assert cluster.world.reported == {"job": Wait.MISCONFIGURED}

    cluster.send(events.NamespaceUpserted("ns", {"team": "vision"}))

    assert cluster.running == {"job"}


def test_a_cycle_of_cohorts_admits_nothing_until_it_is_broken():
    cluster = box()
    cluster.cohort("root", parent="upper")
    cluster.cohort("upper", parent="root")
    cluster.submit("job", "team", 1)
    assert cluster.reason("job").why is Inactivity.COHORT_CYCLE

    cluster.cohort("upper")

    assert cluster.running == {"job"}


def test_a_crowded_tree_still_starts_the_most_urgent_and_oldest_first():
    cluster = box(2, settings={"crowd": 0}, preemption=specs.PreemptionPolicy())
    cluster.submit("hog", "team", 2)
    for number, priority in enumerate([0, 1, 0, 1, 1]):
        cluster.queue(f"q{number}", 0, preemption=specs.PreemptionPolicy())
        cluster.submit(f"w{number}", f"q{number}", 1, priority=priority)

    cluster.finish("hog")

    assert cluster.running == {"w1", "w3"}


def test_a_borrower_can_move_to_another_queue_in_the_second_that_it_started():
    cluster = Cluster()
    cluster.nodes(8)
    cluster.cohort("root", 8)
    for name in "abz":
        cluster.queue(name, 0)
    cluster.submit("mover", "a", 2)
    cluster.scheduler.preview(cluster.spec("dry", "z", 8))
    cluster.send(events.WorkloadUpserted(cluster.spec("brief", "b", 1)))
    cluster.finish("brief")

    cluster.edit("mover", queue="b")
    cluster.stop("mover")

    assert cluster.scheduler.preview(cluster.spec("dry", "z", 8)).admission is None
    assert cluster.world.admissions["mover"].cluster_queue == "b"
