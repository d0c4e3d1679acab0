"""Where pods go, and who makes way for them."""

import pytest

from tests.scheduler.builders import GPU, GPUS, Cluster, node, pods, quotas
from trainshed.scheduler import events, specs
from trainshed.scheduler.effects import Choice, Preempted, Rule
from trainshed.scheduler.reasons import TopologyMismatch
from trainshed.scheduler.specs import HOSTNAME, Domain, Operator, Requirement, Slice, TopologyRequest


def on(host, gpus, **fields):
    return pods(gpus, node_selector={HOSTNAME: host}, **fields)


def lab(*sizes, owner, cpus=64):
    """Queues as `trainshed queue create` makes them."""
    cluster = Cluster()
    cluster.nodes(*sizes, cpus=cpus)
    cluster.cohort("root", sum(sizes) - owner)
    cluster.queue("default", 0)
    cluster.queue("owner", owner)
    return cluster


@pytest.mark.parametrize(
    ("fit", "nodes"), [(specs.Fit.BEST, ["n1", "n1", "n2"]), (specs.Fit.WORST, ["n0", "n1", "n2"])]
)
def test_best_fit_packs_and_worst_fit_spreads(fit, nodes):
    cluster = Cluster(fit=fit)
    cluster.nodes(8, 2, 4)
    cluster.queue("team", 14)

    cluster.submit("job", "team", pods(1, count=3))

    assert cluster.places("job") == nodes


def test_affinity_and_taints_choose_the_nodes():
    cluster = lab(1, 1, 1, owner=3)
    cluster.edit_node("n0", labels={"memory": "40"})
    cluster.edit_node("n1", labels={"memory": "80"}, taints=(specs.Taint("reserved", "yes"),))
    cluster.edit_node("n2", labels={"memory": "80"}, taints=(specs.Taint("old", effect="PreferNoSchedule"),))
    large = (specs.NodeTerm((Requirement("memory", Operator.GT, ("64",)),)),)

    cluster.submit("first", "owner", pods(1, affinity=large))
    cluster.submit("second", "owner", pods(1, affinity=large))
    cluster.submit("tolerant", "owner", pods(1, affinity=large, tolerations=(specs.Toleration("reserved"),)))

    assert (cluster.places("first"), cluster.places("tolerant")) == (["n2"], ["n1"])
    assert (cluster.reason("second").mismatched, cluster.reason("second").tainted) == (1, 1)


def test_a_pod_set_with_no_choice_gets_its_node_first():
    cluster = lab(2, 4, owner=6)

    cluster.submit("job", "owner", pods(2, name="free"), on("n0", 1, name="pinned"))

    assert (cluster.places("job", 0), cluster.places("job", 1)) == (["n1"], ["n0"])


def test_a_flavor_with_free_nodes_goes_before_a_preemption():
    cluster = Cluster()
    for name in ("old", "new"):
        flavor = specs.FlavorSpec(name, {"model": name})
        cluster.send(events.FlavorUpserted(flavor), events.NodeUpserted(node(name, 4, labels={"model": name})))
    cluster.queue("team", quotas({"old": 8, "new": 8}))
    cluster.submit("low", "team", 4)

    cluster.submit("urgent", "team", 4, priority=1)

    assert (cluster.places("low"), cluster.places("urgent"), cluster.evictions) == (["old"], ["new"], [])


def test_victims_are_taken_from_one_node_when_the_newest_are_scattered():
    cluster = lab(2, 2, owner=2)
    cluster.queue("default", 2)
    cluster.cohort("root", 0)
    for name, place in {"a": "n0", "b": "n1", "c": "n0", "d": "n1"}.items():
        cluster.submit(name, "default", on(place, 1))

    cluster.submit("job", "owner", 2)

    assert cluster.evicting == {"b", "d"}
    assert {e.uid: e.cause.choice for e in cluster.evictions} == {"d": Choice.NEWEST, "b": Choice.FREES_ENOUGH}


def test_an_owner_gets_a_nodes_cpus_back_from_gpu_borrowers():
    cluster = lab(8, owner=4, cpus=16)
    cluster.submit("borrower", "default", pods(1, cpus=12), priority=9)
    cluster.submit("cpu-only", "default", pods(0, cpus=4))

    cluster.submit("job", "owner", pods(4, cpus=4))

    (eviction,) = cluster.evictions
    assert eviction.uid == "borrower"
    assert eviction.cause == Preempted("job", "owner", Rule.RECLAIM, Choice.ONLY_CANDIDATE, nodes=("n0",))


def test_a_cpu_only_job_preempts_in_its_own_queue_and_no_other():
    cluster = lab(8, owner=4, cpus=16)
    cluster.submit("borrower", "default", pods(1, cpus=8))
    cluster.submit("low", "owner", pods(0, cpus=8))

    cluster.submit("all-cpus", "owner", pods(0, cpus=16), priority=1)
    assert cluster.evictions == []

    cluster.submit("urgent", "owner", pods(0, cpus=8), priority=1)
    assert cluster.evicting == {"low"}


def test_an_unavailable_gpu_is_not_freed_by_evicting_its_user():
    cluster = lab(2, owner=2)
    cluster.submit("low", "owner", 2)
    cluster.edit_node("n0", unavailable_devices={"n0/0": "ECC errors"})

    cluster.submit("urgent", "owner", 2, priority=1)

    assert cluster.evictions == []
    assert cluster.reason("urgent").unavailable_devices == (("n0", "n0/0", "ECC errors"),)


def racks(**nodes):
    """Each keyword is a node, named for its block, rack and number, and its GPUs."""
    cluster = Cluster()
    cluster.send(
        events.TopologyUpserted(specs.TopologySpec("racks", ("block", "rack", HOSTNAME))),
        events.FlavorUpserted(specs.FlavorSpec("default", topology="racks")),
        *(events.NodeUpserted(node(n, gpus, labels={"block": n[0], "rack": n[:2]})) for n, gpus in nodes.items()),
    )
    cluster.queue("team", 100)
    return cluster


@pytest.mark.parametrize("placed", [True, False])
@pytest.mark.parametrize(
    ("count", "wish", "nodes"),
    [
        (4, TopologyRequest(required="rack"), "ay1 ay1 ay2 ay2"),
        (5, TopologyRequest(required="rack"), "ax1 ax1 ax1 ax1 ax2"),
        (7, TopologyRequest(required="rack"), None),
        (7, TopologyRequest(preferred="rack"), "ax1 ax1 ax1 ax1 ax2 ax2 ay1"),
        (11, TopologyRequest(preferred="rack"), "ax1 ax1 ax1 ax1 ax2 ax2 ay1 ay1 ay2 ay2 bx1"),
        (3, TopologyRequest(unconstrained=True), "bx1 bx1 bx1"),
        (5, None, "ax2 ax2 ay1 ay1 ay2"),
        (6, TopologyRequest(slices=(Slice(HOSTNAME, 3),)), "ax1 ax1 ax1 bx1 bx1 bx1"),
        (6, TopologyRequest(required="block", slices=(Slice(HOSTNAME, 3),)), None),
        (8, TopologyRequest(slices=(Slice("rack", 4), Slice(HOSTNAME, 2))), "ax1 ax1 ax1 ax1 ay1 ay1 ay2 ay2"),
    ],
)
def test_topology_keeps_neighbouring_ranks_together(count, wish, nodes, placed):
    cluster = racks(ax1=4, ax2=2, ay1=2, ay2=2, bx1=3)

    cluster.submit("job", "team", pods(1, count, topology=wish), placed=placed)

    assert (" ".join(cluster.places("job")) if cluster.running else None) == nodes


def test_a_group_of_pod_sets_shares_a_domain():
    cluster = racks(ax1=4, ay1=4, ay2=1)
    wish = TopologyRequest(required="rack", group="all")

    cluster.submit("job", "team", pods(1, name="leader", topology=wish), pods(2, 2, name="workers", topology=wish))

    assert (cluster.places("job", 0), cluster.places("job", 1)) == (["ay2"], ["ay1", "ay1"])


def test_victims_clear_one_rack():
    cluster = racks(ax1=1, ax2=1, ay1=1, ay2=1)
    for name in ("ax1", "ay1", "ax2", "ay2"):
        cluster.submit(name, "team", on(name, 1), priority=name == "ay1")

    cluster.submit("job", "team", pods(1, 2, topology=TopologyRequest(required="rack")), priority=1)

    assert cluster.evicting == {"ax1", "ax2"}


def test_a_level_that_the_topology_lacks_is_named():
    cluster = racks(ax1=4)

    cluster.submit("job", "team", pods(1, topology=TopologyRequest(required="row")))

    assert cluster.reason("job").refusals == (TopologyMismatch("default", "row", has_topology=True),)


def test_an_adopted_topology_assignment_takes_up_its_nodes():
    cluster = racks(ax1=4, ax2=2)
    topology = specs.TopologyAssignment((HOSTNAME,), (Domain(("ax2",), 2),))
    assigned = specs.PodSetAssignment("main", 2, {GPU: "default"}, {GPU: 2}, topology=topology)
    old = cluster.spec("old", "team", pods(1, 2), placed=False)

    cluster.scheduler.handle(events.WorkloadUpserted(old, specs.Admission("team", (assigned,))))

    admission = cluster.scheduler.preview(cluster.spec("new", "team", pods(1, 2), placed=False)).admission
    assert admission.pod_sets[0].topology.domains == (Domain(("ax1",), 2),)
    assert cluster.scheduler.cluster_queue_status("team").usage[GPUS] == 2
