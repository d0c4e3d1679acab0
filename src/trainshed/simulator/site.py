"""The queues and nodes that a trace is replayed on, from the manifests that a server would be given."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

from msgspec.structs import replace

from trainshed.api import configuration, documents, keys, kinds, references
from trainshed.api.errors import ApiError
from trainshed.api.kinds import Kind
from trainshed.api.manifests import Manifest
from trainshed.api.objects import Json, name_of, namespace_of, with_metadata
from trainshed.scheduler import events
from trainshed.scheduler.events import Event
from trainshed.scheduler.fleets import Fleet
from trainshed.scheduler.specs import ClusterQueueSpec, CohortSpec, NodeSpec, Settings
from trainshed.translate import amounts, fleets, nodes, pools
from trainshed.translate.settings import settings
from trainshed.translate.setup import SETUP_KINDS, Setup

_PRIORITY_KINDS = (kinds.WORKLOAD_PRIORITY_CLASS, kinds.PRIORITY_CLASS)


class Policy(StrEnum):
    DEFAULT = "default"
    """What the server runs."""
    KUEUE = "kueue"
    """No departure from Kueue's decisions, placement aside."""
    STATIC = "static"
    """As Kueue, with every ClusterQueue taken out of its cohort."""


class SiteError(Exception):
    pass


class Site:
    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self.setup = Setup()
        self.notes: list[str] = []
        self.priorities: dict[str, int] = dict(keys.BUILT_IN_PRIORITIES)
        self.namespaces: dict[str, list[str]] = {}
        """For each name of a LocalQueue, the namespaces that have one."""
        self._configuration = configuration.Configuration()
        self._objects: dict[tuple[Kind, str, str], Json] = {}
        self._sources: dict[tuple[Kind, str, str], str] = {}
        for manifest in manifests:
            try:
                self._add(manifest)
            except ApiError as error:
                raise SiteError(f"{manifest.source}: {error}") from error
        self._pools = pools.readable(self._all(kinds.RESOURCE_POOL))
        self._add_implied()
        self._events = list(self._translate())
        self.fleets = [fleets.fleet(pool, how) for pool in self._pools.values() if (how := fleets.settings_of(pool))]
        self.nodes: list[NodeSpec] = [e.spec for e in self._events if isinstance(e, events.NodeUpserted)]
        self.queues: list[ClusterQueueSpec] = [
            e.spec for e in self._events if isinstance(e, events.ClusterQueueUpserted)
        ]
        if not (self.queues and self.namespaces):
            raise SiteError("the manifests need a ClusterQueue, and a LocalQueue named as each queue of the trace")
        self.has_nodes = bool(self.nodes or self.fleets)
        if not self.has_nodes:
            self.notes.append("the manifests have no Node, so jobs get quota only, and always find room")
        self.resources = {resource for queue in self.queues for group in queue.groups for resource in group.resources}

    def settings(self, policy: Policy) -> Settings:
        ours = settings(self._configuration)
        return ours if policy is Policy.DEFAULT else replace(ours, spare_work=False, reserve_after=None)

    def events(self, policy: Policy) -> Iterator[Event]:
        for event in self._events:
            if policy is Policy.STATIC and isinstance(event, events.ClusterQueueUpserted):
                event = events.ClusterQueueUpserted(replace(event.spec, cohort=None))
            yield event

    def node_of(self, fleet: Fleet, name: str) -> NodeSpec:
        """The node that one of a pool's machines registers."""
        obj = {
            "metadata": {"name": name, "labels": dict(fleet.spec.labels)},
            "status": {"allocatable": amounts.render(fleet.shape)},
        }
        return nodes.node(obj, (), self._pools)

    @property
    def gpus(self) -> int:
        """On the nodes, or without any, in all quotas."""
        if self.has_nodes:
            return sum(node.allocatable.get(keys.GPU, 0) for node in self.nodes if node.schedulable)
        accounts: list[ClusterQueueSpec | CohortSpec] = [
            *self.queues,
            *(e.spec for e in self._events if isinstance(e, events.CohortUpserted)),
        ]
        quotas = (flavor.resources for account in accounts for group in account.groups for flavor in group.flavors)
        return sum(quota[keys.GPU].nominal for quota in quotas if keys.GPU in quota)

    def _add(self, manifest: Manifest) -> None:
        document, source = manifest
        if document.get("kind") == "Configuration":
            self._configuration, warnings = configuration.load(document)
            self.notes += [f"{source}: {warning}" for warning in warnings]
            return
        kind = documents.kind_of(document)
        if kind not in (*SETUP_KINDS, *_PRIORITY_KINDS):
            self.notes.append(f"{source}: a {kind.name} plays no part in a simulation")
            return
        # A Node from a live cluster may have fields that are newer than our model of it.
        obj, warnings = documents.prepare(kind, document, strict=kind is not kinds.NODE)
        self.notes += [f"{source}: {warning}" for warning in warnings]
        if kind.namespaced:
            obj = with_metadata(obj, namespace=namespace_of(obj) or "default")
        key = kind, namespace_of(obj), name_of(obj)
        if key in self._objects:
            raise SiteError(f"{source}: there are two {kind.name}s named {key[2]}; rename or remove one")
        if kind in _PRIORITY_KINDS:
            self.priorities[key[2]] = obj["value"]
            return
        self._objects[key] = obj
        if kind is kinds.COHORT:
            references.check_cohort_tree(obj, lambda name: self._objects.get((kinds.COHORT, "", name)))
        self._sources[key] = source

    def _add_implied(self) -> None:
        """What the server would make: each pool's flavor and queues, and the namespaces that queues are in."""
        made = pools.objects(self._pools, self._all(kinds.NODE))
        for pool in self._pools.values():
            made += [pools.local_queue(pool, namespace) for namespace in pool["spec"].get("namespaces", ["default"])]
        for obj in made:
            self._objects.setdefault((documents.kind_of(obj), namespace_of(obj), name_of(obj)), obj)
        for local in self._all(kinds.LOCAL_QUEUE):
            namespace = namespace_of(local)
            self.namespaces.setdefault(name_of(local), []).append(namespace)
            self._objects.setdefault((kinds.NAMESPACE, "", namespace), {"metadata": {"name": namespace}})

    def _all(self, kind: Kind) -> list[Json]:
        return [obj for key, obj in self._objects.items() if key[0] is kind]

    def _translate(self) -> Iterator[Event]:
        for key, obj in sorted(self._objects.items(), key=lambda item: SETUP_KINDS.index(item[0][0])):
            # A pool's status may list real machines, but a replay begins with none.
            yield from (event for event in self.setup.update(*key, obj) if not isinstance(event, events.FleetChanged))
            if fault := self.setup.faults.get(key):
                raise SiteError(f"{self._sources.get(key, 'the manifests')}: {key[0].name} {key[2]}: {fault}")
