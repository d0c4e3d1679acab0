"""Everything that the scheduler knows apart from Workloads: queues, nodes and the pods of others."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from trainshed.api import documents, keys, kinds
from trainshed.api.errors import Invalid
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, dig, is_deleting, labels_of, name_of
from trainshed.scheduler import events
from trainshed.scheduler.events import Event
from trainshed.scheduler.specs import ClusterQueueSpec, CohortSpec, LocalQueueSpec, StopPolicy
from trainshed.translate import fleets, nodes, pools, queues

UNREADABLE = (Invalid, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What translating raises for a stored object of the wrong shape, as one from another version may be."""

_QUOTA: dict[Kind, tuple[Callable[[Json], Any], Callable[[Any], Event], Callable[..., Event]]] = {
    kinds.TOPOLOGY: (queues.topology, events.TopologyUpserted, events.TopologyRemoved),
    kinds.RESOURCE_FLAVOR: (queues.flavor, events.FlavorUpserted, events.FlavorRemoved),
    kinds.COHORT: (queues.cohort, events.CohortUpserted, events.CohortRemoved),
    kinds.CLUSTER_QUEUE: (queues.cluster_queue, events.ClusterQueueUpserted, events.ClusterQueueRemoved),
    kinds.LOCAL_QUEUE: (queues.local_queue, events.LocalQueueUpserted, events.LocalQueueRemoved),
}

_MADE_FOR_POOLS = (kinds.RESOURCE_FLAVOR, kinds.CLUSTER_QUEUE)

QUOTA_KINDS = tuple(_QUOTA)
SETUP_KINDS = (kinds.NAMESPACE, kinds.RESOURCE_POOL, *QUOTA_KINDS, kinds.NODE)


def describe_fault(error: Exception) -> str:
    if isinstance(error, Invalid):
        return "; ".join(map(str, error.causes))
    return f"the field {error} is missing" if isinstance(error, KeyError) else str(error)


class Setup:
    """Turns each new version of an object into events: none, if nothing that the scheduler reads has changed."""

    def __init__(self) -> None:
        self.faults: dict[tuple[Kind, str, str], str] = {}
        """For each object that cannot be read, by kind, namespace and name, why not."""
        self._specs: dict[tuple[Kind, str, str], Any] = {}
        self._nodes: dict[str, Json] = {}
        self._pools: pools.Pools = {}
        self._made_for_pools: dict[tuple[Kind, str], Json] = {}
        self._tenants: dict[tuple[str, str], nodes.Tenant] = {}
        self._tenants_on: defaultdict[str, dict[str, nodes.Tenant]] = defaultdict(dict)

    def update(self, kind: Kind, namespace: str, name: str, obj: Json | None) -> list[Event]:
        """`obj` is None once it is gone. One that cannot be read is set aside, and noted in `faults`."""
        self.faults.pop((kind, namespace, name), None)
        try:
            return list(self._events(kind, namespace, name, obj))
        except UNREADABLE as error:
            self.faults[kind, namespace, name] = describe_fault(error)
        if kind is not kinds.CLUSTER_QUEUE or obj is None:
            return list(self._events(kind, namespace, name, None))
        # Its running workloads stay counted, and its cohort keeps the quota that it was last known to lend.
        last = self.cluster_queue(name) or ClusterQueueSpec(name)
        held = replace(last, stop_policy=StopPolicy.HOLD, terminating=is_deleting(obj))
        self._specs[kind, namespace, name] = held
        return [events.ClusterQueueUpserted(held)]

    def cluster_queue(self, name: str) -> ClusterQueueSpec | None:
        return self._specs.get((kinds.CLUSTER_QUEUE, "", name))

    def local_queue(self, namespace: str, name: str) -> LocalQueueSpec | None:
        return self._specs.get((kinds.LOCAL_QUEUE, namespace, name))

    def cohort(self, name: str) -> CohortSpec | None:
        return self._specs.get((kinds.COHORT, "", name))

    def is_in_use(self, kind: Kind, name: str) -> bool:
        """Whether a ClusterQueue lists this flavor, or a flavor names this topology."""
        if kind is kinds.TOPOLOGY:
            return any(spec.topology == name for key, spec in self._specs.items() if key[0] is kinds.RESOURCE_FLAVOR)
        groups = (g for key, spec in self._specs.items() if key[0] is kinds.CLUSTER_QUEUE for g in spec.groups)
        return any(entry.flavor == name for group in groups for entry in group.flavors)

    def _events(self, kind: Kind, namespace: str, name: str, obj: Json | None) -> Iterator[Event]:
        key = (kind, namespace, name)
        if kind is kinds.POD:
            yield from self._on_pod(namespace, name, obj)
        elif kind is kinds.NODE:
            yield from self._on_node(name, obj)
        elif kind is kinds.RESOURCE_POOL:
            yield from self._on_pool(name, obj)
        elif kind is kinds.NAMESPACE:
            labels = {**labels_of(obj), "kubernetes.io/metadata.name": name} if obj else None
            if self._note(key, labels):
                yield events.NamespaceUpserted(name, labels) if labels else events.NamespaceRemoved(name)
        else:
            translate, upserted, removed = _QUOTA[kind]
            if obj:
                # The scheduler trusts its input, and on Kubernetes only a CRD's schema has checked this.
                documents.prepare(kind, obj, strict=False)
            spec = translate(obj) if obj else None
            self._made_for_pools.pop((kind, name), None)
            if obj and kind in _MADE_FOR_POOLS and labels_of(obj).get(keys.POOL) == name:
                self._made_for_pools[kind, name] = obj
                spec = queues.of_pool(translate(obj), self._pools[name]) if name in self._pools else spec
            # A LocalQueue's history comes from its status, which we write: it is news only the first time.
            known = replace(spec, consumed={}) if isinstance(spec, LocalQueueSpec) else spec
            if self._note(key, known):
                yield upserted(spec) if spec else removed(*filter(None, (namespace, name)))

    def _on_pool(self, name: str, obj: Json | None) -> Iterator[Event]:
        others = [pool for other, pool in self._pools.items() if other != name]
        self._pools = pools.readable([*others, obj] if obj else others)
        if self._note((kinds.RESOURCE_POOL, "", name), dig(self._pools, name, "spec")):
            for kind in _MADE_FOR_POOLS:
                if made := self._made_for_pools.get((kind, name)):
                    yield from self._events(kind, "", name, made)
            for node in list(self._nodes.values()):
                yield from self._on_node(name_of(node), node)
        fleet = fleets.working_fleet(self._pools[name]) if name in self._pools else None
        if self._note((kinds.RESOURCE_POOL, "fleet", name), fleet):
            yield events.FleetChanged(fleet) if fleet else events.FleetRemoved(name)

    def _on_node(self, name: str, obj: Json | None) -> Iterator[Event]:
        self._nodes.pop(name, None)
        spec = nodes.node(obj, self._tenants_on.get(name, {}).values(), self._pools) if obj else None
        if obj:
            self._nodes[name] = obj
        if self._note((kinds.NODE, "", name), spec):
            yield events.NodeUpserted(spec) if spec else events.NodeRemoved(name)

    def _on_pod(self, namespace: str, name: str, obj: Json | None) -> Iterator[Event]:
        new, old = nodes.tenant(obj) if obj else None, self._tenants.get((namespace, name))
        if new == old:
            return
        if old:
            del self._tenants[namespace, name], self._tenants_on[old.node][old.pod]
            if not self._tenants_on[old.node]:
                del self._tenants_on[old.node]
        if new:
            self._tenants[namespace, name] = self._tenants_on[new.node][new.pod] = new
        for node in sorted({tenant.node for tenant in (old, new) if tenant}):
            yield from self._on_node(node, self._nodes.get(node))

    def _note(self, key: tuple[Kind, str, str], spec: object) -> bool:
        """Whether it differs from the last."""
        old = self._specs.pop(key, None)
        if spec is not None:
            self._specs[key] = spec
        return bool(spec != old)
