"""Random trees, nodes and events, with the invariants checked after every event."""

import itertools
import os
import random
from fractions import Fraction

import pytest

from tests.scheduler.builders import GPU, PLENTY, Cluster, node, pods
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Evict, Preempted, Rule, Waiting
from trainshed.scheduler.reasons import Wait
from trainshed.scheduler.specs import Preempt

SEEDS = int(os.environ.get("SCHEDULER_SEEDS", "60"))
RACK = "rack"


class Chaos:
    def __init__(self, seed, crowd=None):
        self.random = r = random.Random(seed)
        crowd = r.choice([0, 2, 64]) if crowd is None else crowd
        self.cluster = Cluster(
            fair_sharing=seed % 3 == 0, fit=r.choice(list(specs.Fit)), crowd=crowd, reserve_after=5 if seed % 2 else 600
        )
        self.world = self.cluster.world
        self.flavors = ["old", "new"][: r.randint(1, 2)]
        self.racks = r.random() < 0.3
        self.placed = r.choice([0, 0.7, 1, 1])
        self.names = (f"w{number:03}" for number in itertools.count())
        self.cluster.send(events.TopologyUpserted(specs.TopologySpec("racks", (RACK, specs.HOSTNAME))))
        for name in self.flavors:
            flavor = specs.FlavorSpec(name, {"model": name}, topology="racks" if self.racks else None)
            self.cluster.send(events.FlavorUpserted(flavor))
        for name in ("root", "left", "right"):
            self.edit_cohort(name)
        for name in "abcd":
            self.edit_queue(name)
        for name in ("n0", "n1", "n2", "n3"):
            self.edit_node(name)

    def maybe(self, chance, value, otherwise=None):
        return value if self.random.random() < chance else otherwise

    def groups(self, most, limited):
        r = self.random

        def gpus():
            nominal = r.randint(0, most)
            limits = self.maybe(0.2, r.randint(0, 6)), self.maybe(0.2, r.randint(0, nominal))
            return specs.Quota(nominal, *(limits if limited else ()))

        cpu = specs.Quota(self.maybe(0.3, r.randint(2, 16) * 1000, PLENTY))
        listed = tuple(specs.FlavorQuotas(name, {GPU: gpus(), "cpu": cpu}) for name in self.flavors)
        return (specs.ResourceGroup((GPU, "cpu"), listed),)

    def edit_cohort(self, name=None):
        name = name or self.random.choice(["root", "left", "right"])
        parent = None if name == "root" else self.maybe(0.8, "root")
        spec = specs.CohortSpec(name, parent, self.groups(3, limited=parent), Fraction(self.random.randint(0, 3)))
        self.cluster.send(events.CohortUpserted(spec))

    def edit_queue(self, name=None):
        r = self.random
        cohort = r.choice(["root", "root", "root", "left", "left", "right", None])
        reclaim = r.choice([Preempt.NEVER, Preempt.LOWER_PRIORITY, Preempt.ANY, Preempt.ANY])
        policy = specs.PreemptionPolicy(
            r.choice([Preempt.NEVER, Preempt.LOWER_PRIORITY, Preempt.LOWER_OR_NEWER_EQUAL_PRIORITY]),
            reclaim,
            self.maybe(0.5 * (reclaim is not Preempt.NEVER), Preempt.LOWER_PRIORITY, Preempt.NEVER),
            self.maybe(0.2, 1),
        )
        limits = specs.Limits(*(self.maybe(0.1, 20, 0) for _ in range(2)), *(self.maybe(0.1, cap) for cap in (3, 2, 4)))
        self.cluster.queue(
            name or r.choice("abcd"),
            self.groups(6, limited=cohort),
            cohort=cohort,
            preemption=policy,
            strategy=self.maybe(0.2, specs.Strategy.STRICT_FIFO, specs.Strategy.BEST_EFFORT_FIFO),
            stop_policy=self.maybe(0.1, r.choice(list(specs.StopPolicy)), specs.StopPolicy.NONE),
            fungibility=specs.Fungibility(*(r.random() < 0.5 for _ in range(3))),
            weight=Fraction(r.randint(0, 3)),
            limits=limits,
        )

    def edit_node(self, name=None):
        r = self.random
        name = name or f"n{r.randrange(5)}"
        spec = node(
            name,
            8 if name == "n0" else 4,
            cpus=r.choice([4, 8, 16]),
            labels={"model": r.choice(self.flavors), RACK: r.choice("xy")},
            schedulable=r.random() < 0.9,
            unavailable_devices=self.maybe(0.2, {f"{name}/1": "in use"}, {}),
            used_by_others=self.maybe(0.2, {"cpu": 2000}, {}),
        )
        self.cluster.send(events.NodeUpserted(spec))

    def submit(self):
        r = self.random
        count = r.choice([1, 1, 1, 2, 3])
        wishes = [specs.TopologyRequest(required=RACK), specs.TopologyRequest(preferred=specs.HOSTNAME), None, None]
        pod_sets = [
            pods(
                r.choice([0, 1, 1, 1, 2, 2, 4]),
                count,
                cpus=r.choice([0, 1, 1, 2, 4]),
                min_count=self.maybe(0.1, 1),
                node_selector=self.maybe(0.1, {RACK: "x"}, {}),
                topology=r.choice(wishes) if self.racks else None,
            ),
            *self.maybe(0.15, [pods(0, cpus=1, name="launcher")], []),
        ]
        self.cluster.submit(
            next(self.names),
            r.choice("abcd"),
            *pod_sets,
            placed=r.random() < self.placed,
            priority=r.randint(0, 3),
            user=r.choice(["ann", "bob"]),
            max_execution_time=self.maybe(0.1, 30),
            not_before=self.maybe(0.1, self.cluster.now + 10, 0),
        )

    def any_of(self, names):
        return self.random.choice([*sorted(names), "nobody"][: max(1, len(names))])

    def finish(self):
        name = self.any_of(self.maybe(0.7, self.world.admissions, self.world.workloads))
        held, seen = self.world.admissions.get(name), len(self.cluster.effects)
        calm = not self.world.evicting
        self.cluster.finish(name)
        if held and calm and all(isinstance(effect, Waiting) for effect in self.cluster.effects[seen:]):
            check_nobody_could_preempt(self.world, self.cluster.scheduler, held.cluster_queue)

    def stop(self):
        self.cluster.stop(self.any_of(self.maybe(0.9, self.world.evicting, self.world.workloads)))

    def edit_workload(self):
        name = self.any_of(self.world.workloads)
        if name in self.world.workloads:
            changes = [{"priority": self.random.randint(0, 3)}, {"active": not self.world.workloads[name].active}, {}]
            self.cluster.edit(name, **self.random.choice([*changes, {"reclaimable": {"main": 1}}]))

    def remove(self):
        r = self.random
        removals = [events.NodeRemoved(f"n{r.randrange(5)}"), events.ClusterQueueRemoved(r.choice("abcd"))]
        self.cluster.send(r.choice([*removals, events.CohortRemoved(r.choice(["root", "left"]))]))

    def wait(self):
        self.cluster.wait(15)

    def report(self):
        self.cluster.report(self.any_of(self.world.admissions), saved_ago=self.random.randint(0, 5), left=20)
        self.cluster.scheduler.estimates()

    def restart(self):
        self.cluster.restart(remember_preemptors=self.random.random() < 0.5)

    def step(self):
        weights = {self.submit: 40, self.finish: 14, self.stop: 20, self.edit_workload: 5, self.wait: 4}
        weights |= {self.report: 8}
        weights |= {self.edit_node: 3, self.edit_queue: 2, self.edit_cohort: 1, self.remove: 1, self.restart: 2}
        (action,) = self.random.choices(list(weights), list(weights.values()))
        scheduler, world = self.cluster.scheduler, self.world
        promised = any(wait is Wait.VICTIMS for wait in world.reported.values())
        seen = len(self.cluster.effects)
        action()
        world.check_reasons(self.cluster.scheduler)
        preemptions = [e for e in self.cluster.effects[seen:] if isinstance(e, Evict) and type(e.cause) is Preempted]
        # With one preemption under way, and nothing else since, its circumstances can be read off the present state.
        alone = len({e.cause.preemptor for e in preemptions}) == 1 and not promised and action != self.restart
        if alone and [e for e in self.cluster.effects[seen:] if hasattr(e, "uid")][-1] == preemptions[-1]:
            check_victims(world, scheduler, preemptions)


def check_nobody_could_preempt(world, scheduler, released):
    """A release gives all of its tree's workloads another look for victims, so one that led to nothing left none."""
    roots = {name: world.ancestry(queue)[-1].name for name, queue in world.queues.items()}
    strict = {roots[name] for name, queue in world.queues.items() if queue.strategy is specs.Strategy.STRICT_FIFO}
    for uid, spec in world.workloads.items():
        if uid not in world.admissions and roots.get(spec.queue, "") == roots.get(released) not in strict:
            outlook = scheduler.preview(spec)
            assert not outlook.admission or world.reported[uid] is Wait.INACTIVE, f"{uid} could preempt: {outlook}"


def check_victims(world, scheduler, preemptions):
    """The preemptor fits without its victims; each was borrowing if it had to be; and none could have stayed."""
    uid = preemptions[0].cause.preemptor
    if [other for other, wait in world.reported.items() if wait is Wait.VICTIMS] != [uid]:
        return
    admission, spec = scheduler.why(uid).admission, world.workloads[uid]
    ours, need = world.queues[admission.cluster_queue], world.charge(uid, admission)
    staying = {other: a for other, a in world.admissions.items() if other not in world.evicting}
    assert world.fits_quota(uid, admission, staying)
    for place, wanted in world.pods({uid: admission}):
        free = world.free(place.node, staying | {uid: admission})
        assert all(free[resource] >= 0 for resource, amount in wanted.requests.items() if amount)
    everyone = staying | {e.uid: world.admissions[e.uid] for e in preemptions}
    # Kueue's nominal pass also takes the victims without which the preemptor would have to borrow.
    nominal_pass = not world.settings.fair_sharing and any(
        e.cause.rule in (Rule.RECLAIM, Rule.BACKFILL)
        or (e.cause.cells and ours.preemption.while_borrowing is Preempt.NEVER)
        for e in preemptions
    )
    for eviction in preemptions:
        theirs = world.queues[world.admissions[eviction.uid].cluster_queue]
        shared = {account.name for account in world.ancestry(ours)}
        for account in world.ancestry(theirs):
            if account.name not in shared:
                assert any(
                    world.used(account, cell, everyone) > world.quota(account, cell) for cell in account_cells(world)
                )
        spared = staying | {eviction.uid: world.admissions[eviction.uid]}
        borrows = any(world.used(ours, cell, spared) + v > world.quota(ours, cell) for cell, v in need.items())
        needed = not world.fits_quota(uid, admission, spared) or not has_nodes(world, spec, admission, spared)
        assert needed or (borrows and nominal_pass), f"{eviction.uid} could have stayed"


def account_cells(world):
    return [(flavor, resource) for flavor in world.flavors for resource in (GPU, "cpu")]


def has_nodes(world, spec, admission, others):
    """Whether the gang fits on the nodes: tried every way for one pod set, and on its promised places for more."""
    placed = [(a, w) for a, w in zip(admission.pod_sets, spec.pod_sets, strict=True) if a.places]
    if len(placed) != 1:
        after = others | {spec.uid: admission}
        pods_ = world.pods({spec.uid: admission})
        return all(world.free(p.node, after)[r] >= 0 for p, wanted in pods_ for r, v in wanted.requests.items() if v)
    ((assigned, wanted),) = placed
    labels = dict(wanted.node_selector)
    for flavor in assigned.flavors.values():
        labels |= world.flavors[flavor].node_labels
    level = wanted.topology and wanted.topology.required
    room = {}
    for name, candidate in world.nodes.items():
        if candidate.schedulable and labels.items() <= candidate.labels.items():
            free = world.free(name, others)
            fit = min((max(0, free[r]) // v for r, v in wanted.requests.items() if v), default=assigned.count)
            room[candidate.labels.get(level)] = room.get(candidate.labels.get(level), 0) + fit
    return max(room.values(), default=0) >= assigned.count


# In 783 a reservation ends in the cycle in which it holds a job. In 2591 a gang's only pods left are its launcher's.
@pytest.mark.parametrize("seed", sorted({*range(SEEDS), 783, 2591}))
def test_invariants_hold_after_every_event(seed):
    chaos = Chaos(seed)
    for _ in range(100):
        chaos.step()

    for _ in range(20):
        chaos.cluster.stop(*sorted(chaos.world.evicting))
    assert not chaos.world.evicting, "evictions do not end"


@pytest.mark.parametrize("seed", sorted({*range(SEEDS // 6), 93}))  # An eviction frees quota that is never lent.
def test_s9_nothing_that_could_start_is_left_waiting_in_a_crowd(seed):
    chaos = Chaos(seed, crowd=2)
    for _ in range(60):
        chaos.submit()
    for _ in range(40):
        chaos.cluster.stop(*sorted(chaos.world.evicting))
        chaos.finish()
        chaos.world.check_reasons(chaos.cluster.scheduler)


def test_the_same_events_give_the_same_effects():
    runs = [Chaos(7), Chaos(7)]
    for chaos in runs:
        for _ in range(100):
            chaos.step()

    assert runs[0].cluster.effects == runs[1].cluster.effects
