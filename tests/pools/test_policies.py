"""A pool's policy, fit and auxiliary cap, with Determined's worked examples."""

import random
from collections import Counter

import pytest

from tests.scheduler.builders import GPU, PEACEFUL, Cluster, node, pods, quotas
from trainshed.scheduler import events, reasons, specs
from trainshed.scheduler.effects import Disabled
from trainshed.scheduler.specs import WHOLE_WEIGHT, Fit, Policy, Preempt

PREEMPTING = specs.PreemptionPolicy(Preempt.LOWER_OR_NEWER_EQUAL_PRIORITY)
REBALANCING = specs.PreemptionPolicy(Preempt.ANY)


class Pool(Cluster):
    """One pool, "p", of nodes of these sizes."""

    def __init__(self, *sizes, policy=Policy.PRIORITY, preemption=PEACEFUL, max_slots=None, crowd=64, **rules):
        super().__init__(crowd=crowd)
        self.rules = specs.PoolSpec("p", **rules)
        self.send(events.FlavorUpserted(specs.FlavorSpec("p", pool=self.rules)))
        self.nodes(*sizes, pool=self.rules)
        preemption = REBALANCING if policy is Policy.FAIR_SHARE else preemption
        groups = quotas({"p": sum(sizes)})
        self.queue("p", groups, cohort=None, preemption=preemption, policy=policy, max_slots=max_slots)

    def sweep(self, group, count, gpus=1, **share):
        share = specs.ShareSpec(group, **share)
        self.wait(1)
        self.send(*(events.WorkloadUpserted(self.spec(f"{group}{i}", "p", gpus, share=share)) for i in range(count)))

    def settle(self):
        while self.evicting:
            self.stop(*sorted(self.evicting))
        self.world.check_reasons(self.scheduler)

    @property
    def shares(self):
        self.settle()
        return Counter(self.world.workloads[uid].share.group for uid in self.running)


def test_a_job_that_does_not_fit_holds_up_lower_priorities_but_not_its_own():
    pool = Pool(8)
    pool.submit("running", "p", 4)
    pool.submit("large", "p", 8, priority=5)
    pool.submit("lower", "p", 1)
    pool.submit("equal", "p", 1, priority=5)
    pool.submit("no-gpu", "p", pods(0, cpus=1))

    assert pool.running == {"running", "equal", "no-gpu"}
    assert pool.reason("lower") == reasons.Behind("large", "p")

    pool.finish("large")

    assert "lower" in pool.running


def test_a_job_that_can_never_fit_starves_nobody():
    pool = Pool(8)
    pool.submit("hopeless", "p", 16, priority=5)
    pool.submit("lower", "p", 1)

    assert pool.running == {"lower"}


def test_with_preemption_lower_priorities_backfill_and_give_way_once_that_is_enough():
    pool = Pool(8, preemption=PREEMPTING)
    pool.submit("top", "p", 4, priority=9)
    pool.submit("large", "p", 8, priority=5)
    pool.submit("backfill", "p", 2)
    pool.submit("queued-later", "p", 2, priority=5)
    assert pool.running == {"top", "backfill", "queued-later"}

    pool.finish("top")
    assert pool.evicting == {"backfill", "queued-later"}
    pool.settle()

    assert pool.running == {"large"}


def test_victims_are_the_least_urgent_and_newest_and_none_on_other_machines():
    pool = Pool(4, 4, preemption=PREEMPTING)
    for name, gpus, priority in (("a", 3, 9), ("useless", 1, 0), ("old", 2, 1), ("new", 2, 1)):
        pool.submit(name, "p", gpus, priority=priority)

    pool.submit("urgent", "p", 2, priority=5)

    assert pool.evicting == {"new"}


def test_jobs_with_and_without_gpus_never_evict_each_other():
    pool = Pool(8, preemption=PREEMPTING)
    pool.submit("training", "p", pods(1, cpus=64))
    pool.submit("notebook", "p", pods(0, cpus=1), priority=9)

    assert (pool.running, pool.evicting) == ({"training"}, set())


@pytest.mark.parametrize(("cap", "expected"), [(None, {"a": 2, "b": 6}), (4, {"a": 4, "b": 4})])
def test_a_full_pool_rebalances_by_weight_up_to_a_groups_cap(cap, expected):
    pool = Pool(8, policy=Policy.FAIR_SHARE)
    pool.sweep("a", 10)
    assert pool.shares == {"a": 8}

    pool.sweep("b", 10, weight=3 * WHOLE_WEIGHT, max_slots=cap)

    assert len(pool.evicting) == expected["b"], "all victims stop at once"
    assert pool.shares == expected
    assert len(pool.evictions) == expected["b"]


def test_a_namesake_group_of_another_user_has_a_share_and_a_weight_of_its_own():
    pool = Pool(8, policy=Policy.FAIR_SHARE)
    for user, weight in (("ada", 3 * WHOLE_WEIGHT), ("bob", WHOLE_WEIGHT)):
        for n in range(8):
            pool.submit(f"{user}{n}", "p", 1, share=specs.ShareSpec("sweep", weight=weight), user=user)

    pool.settle()

    assert Counter(name[:3] for name in pool.running) == {"ada": 6, "bob": 2}


def test_the_pools_slot_cap_holds_though_gpus_are_idle():
    pool = Pool(8, policy=Policy.FAIR_SHARE, max_slots=2)
    pool.sweep("a", 3, max_slots=5)

    assert pool.reason("a2") == reasons.CapReached(reasons.Cap.GPUS_PER_GROUP, 2, 2, 1, ("a0", "a1"))
    pool.finish("a0")
    assert pool.running == {"a1", "a2"}


def test_two_gangs_do_not_deadlock_on_half_a_share_each():
    pool = Pool(8, policy=Policy.FAIR_SHARE)
    pool.submit("first", "p", 8)
    pool.submit("second", "p", 8)

    assert (pool.running, pool.evicting) == ({"first"}, set())


def test_what_a_group_does_not_want_goes_to_the_others():
    pool = Pool(8, policy=Policy.FAIR_SHARE)
    pool.sweep("a", 10)
    pool.sweep("b", 10)
    pool.sweep("c", 2)

    assert pool.shares == {"a": 3, "b": 3, "c": 2}


def test_a_preview_counts_the_newcomer_in_the_shares():
    pool = Pool(8, policy=Policy.FAIR_SHARE)
    pool.sweep("a", 8)

    assert len(pool.scheduler.preview(pool.spec("new", "p", 2)).evictions) == 2
    assert pool.evicting == set()


def test_round_robin_cycles_through_groups_fewest_held_first():
    pool = Pool(8, policy=Policy.ROUND_ROBIN)
    pool.submit("plug", "p", 5)
    pool.sweep("a", 9)
    pool.sweep("b", 9)
    pool.wait(1)
    before = len(pool.started)

    pool.finish("plug")

    assert pool.started[before:] == ["b0", "a3", "b1", "a4", "b2"]
    assert pool.evictions == []


def test_in_round_robin_a_group_whose_next_job_does_not_fit_sits_out():
    pool = Pool(8, policy=Policy.ROUND_ROBIN)
    pool.submit("plug", "p", 4)
    pool.submit("large", "p", 8, share=specs.ShareSpec("a"))
    pool.submit("small", "p", 1, share=specs.ShareSpec("a"))
    pool.submit("other", "p", 1)

    assert pool.running == {"plug", "other"}
    assert pool.reason("small") == reasons.Behind("large", "p")


@pytest.mark.parametrize(("fit", "nodes"), [(Fit.BEST, 1), (Fit.WORST, 2)])
def test_best_fit_packs_and_worst_fit_spreads(fit, nodes):
    pool = Pool(8, 8, fit=fit)
    pool.submit("a", "p", 2)
    pool.submit("b", "p", 2)

    assert len({*pool.places("a"), *pool.places("b")}) == nodes


@pytest.mark.parametrize(
    ("sizes", "gang", "expected"),
    [
        ((8, 8), [pods(12)], None),
        ((8, 8), [pods(6, 2)], [["n0", "n1"]]),
        ((8, 6, 4), [pods(8), pods(4, name="rest")], [["n0"], ["n2"]]),
        ((8, 6, 4), [pods(6), pods(4, name="rest")], [["n1"], ["n2"]]),
    ],
)
def test_a_gang_fits_whatever_machines_hold_its_pods(sizes, gang, expected):
    """Determined could run neither 12 GPUs on machines of 8, nor 10 on machines of 8, 6 and 4."""
    pool = Pool(*sizes)
    pool.submit("gang", "p", *gang)

    assert ([pool.places("gang", index) for index in range(len(gang))] if pool.running else None) == expected


@pytest.mark.parametrize("crowd", [0, 64])
def test_pods_without_gpus_are_capped_on_each_node_and_keep_no_gang_away(crowd):
    pool = Pool(4, 4, max_aux=1, crowd=crowd)
    for name in "abc":
        pool.submit(name, "p", pods(0, cpus=1))
    pool.submit("gang", "p", pods(4, 2), pods(0, name="launcher"))
    pool.restart()
    assert pool.running == {"a", "b", "gang"}

    pool.finish("a")

    assert "c" in pool.running


def split_machine(**settings):
    """Of four GPUs, the pool has the first two and a team the others."""
    cluster, rules = Cluster(**settings), specs.PoolSpec("p", partial=True)
    cluster.send(events.FlavorUpserted(specs.FlavorSpec("p", pool=rules)))
    cluster.send(events.NodeUpserted(node("n", 4, device_pools={"n/0": rules, "n/1": rules})))
    cluster.queue("p", quotas({"p": 9}), cohort=None, preemption=PREEMPTING, policy=Policy.PRIORITY)
    cluster.queue("team", 9)
    return cluster


def devices(cluster, name):
    return [device for place in cluster.world.admissions[name].pod_sets[0].places for device in place.devices]


def test_a_pool_of_gpus_and_the_rest_of_its_machine_keep_to_their_own():
    cluster = split_machine()
    cluster.submit("too-large", "team", 3)
    cluster.submit("team", "team", 2)
    cluster.submit("low", "p", 2)
    cluster.submit("high", "p", 1, priority=5)
    cluster.restart()
    cluster.stop("low")

    assert cluster.running == {"team", "high"}
    assert (devices(cluster, "team"), devices(cluster, "high")) == (["n/2", "n/3"], ["n/0"])
    assert cluster.reason("low").free[GPU] == 1


def test_a_job_keeps_a_gpu_that_is_put_in_a_pool_until_it_ends():
    cluster = split_machine()
    pooled = cluster.world.nodes["n"].device_pools
    cluster.edit_node("n", device_pools={})
    cluster.submit("early", "team", 1)
    cluster.edit_node("n", device_pools=pooled)
    cluster.submit("pooled", "p", 2)
    cluster.submit("late", "team", 2)
    assert cluster.running == {"early", "late"}

    cluster.finish("early")

    assert devices(cluster, "pooled") == ["n/0", "n/1"]


def test_disabling_a_gpu_stops_only_the_job_that_has_it():
    pool = Pool(4)
    pool.submit("a", "p", 1)
    pool.submit("b", "p", 1)

    pool.edit_node("n0", unavailable_devices={"n0/1": "disabled"}, disabled=frozenset({"n0/1"}))

    assert [(eviction.uid, eviction.cause) for eviction in pool.evictions] == [("b", Disabled("n0", "n0/1"))]
    pool.stop("b")
    assert devices(pool, "b") == ["n0/2"]


@pytest.mark.parametrize("policy", Policy)
@pytest.mark.parametrize("seed", range(6))
def test_any_history_settles_with_a_reason_for_every_wait_and_ends(policy, seed):
    dice = random.Random(seed)
    pool = Pool(4, 4, 2, policy=policy, max_aux=1, crowd=dice.choice([0, 64]))
    for step in range(40):
        if dice.random() < 0.7 or not pool.world.workloads:
            share = specs.ShareSpec(dice.choice(["", "a", "b"]), dice.choice([1, 3]), dice.choice([None, 8]))
            gang = pods(dice.choice([0, 1, 1, 2, 4]), dice.choice([1, 1, 2]), cpus=1)
            pool.submit(f"job{step}", "p", gang, priority=dice.choice([0, 0, 5]), share=share)
        else:
            pool.finish(dice.choice(sorted(pool.world.workloads)))
        if dice.random() < 0.1:
            pool.restart()
        if dice.random() < 0.6:
            pool.settle()
    while pool.world.workloads:
        pool.settle()
        assert pool.running
        pool.finish(min(pool.running))
