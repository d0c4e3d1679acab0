"""What is known of a pool's machines: its record of them, corrected by the provider's listing and by their nodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from trainshed.api import keys
from trainshed.api.kinds import NODE, POD
from trainshed.api.objects import Json, annotations_of, dig, labels_of, name_of, true_condition, uid_of
from trainshed.api.pods import has_ended
from trainshed.cluster.interface import Change, Cluster
from trainshed.providers import Instance, Power
from trainshed.scheduler.fleets import Fleet, Machine, Stage

LISTING_LAG = 120
"""Seconds for which a cloud may leave a new machine out of its listings."""
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"

Listing = Mapping[str, Sequence[Instance]]
"""By the machine's name."""


def power_of(listing: Listing, machine: str) -> Power | None:
    return min((instance.power for instance in listing.get(machine, ())), key=list(Power).index, default=None)


class Census:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: dict[str, str] = {}
        """By the machine's name."""
        self._occupants: defaultdict[str, set[str]] = defaultdict(set)
        cluster.subscribe(NODE, self._on_node)
        cluster.subscribe(POD, self._on_pod)

    def node_of(self, machine: str) -> Json | None:
        return self._cluster.get(NODE, self._nodes[machine]) if machine in self._nodes else None

    def observe(self, fleet: Fleet, listing: Listing, now: int) -> Fleet:
        """A machine that is listed but not on record was launched just before a crash, or its reply was lost."""
        known = {machine.name for machine in fleet.machines}
        found = [
            Machine(name, now) for name in listing if name not in known and power_of(listing, name) is not Power.ENDED
        ]
        machines = []
        for recorded in (*fleet.machines, *found):
            machine = self._seen(recorded, power_of(listing, recorded.name), now)
            if recorded.name in known and recorded.stage is Stage.STARTING is not machine.stage:
                fleet = fleet.failed(f"machine {machine.name} stopped before it had joined", now)
            machines.append(machine)
        return replace(fleet, machines=tuple(machines))

    def _seen(self, machine: Machine, power: Power | None, now: int) -> Machine:
        node = self.node_of(machine.name)
        name, silent = node and name_of(node), not (node and true_condition(node, "Ready"))
        machine = replace(machine, node=name, silent=silent, occupied=name in self._occupants)
        if power is Power.RUNNING or machine.stage is Stage.ENDING:
            return machine
        if power is Power.RECLAIMED:
            return machine.moved(Stage.RECLAIMED, now)
        # A listing that merely leaves it out is no reason to stop the work on a node that answers.
        if power is None and (not silent or (machine.stage is Stage.STARTING and now < machine.since + LISTING_LAG)):
            return machine
        return machine.moved(Stage.ENDING, now)

    def _on_node(self, change: Change) -> None:
        before = labels_of(change.old or change.obj).get(keys.MACHINE, "")
        if self._nodes.get(before) == name_of(change.obj):
            del self._nodes[before]
        if not change.deleted and (machine := labels_of(change.obj).get(keys.MACHINE)):
            self._nodes[machine] = name_of(change.obj)

    def _on_pod(self, change: Change) -> None:
        pod = change.obj
        if node := dig(pod, "spec", "nodeName"):
            occupants = self._occupants[node]
            (occupants.add if not change.deleted and _keeps_its_machine(pod) else occupants.discard)(uid_of(pod))
            if not occupants:
                del self._occupants[node]


def _keeps_its_machine(pod: Json) -> bool:
    owners = {owner["kind"] for owner in dig(pod, "metadata", "ownerReferences", default=())}
    comes_with_the_node = not owners.isdisjoint(("DaemonSet", NODE.name))
    return not (has_ended(pod) or comes_with_the_node or annotations_of(pod).get(SAFE_TO_EVICT) == "true")
