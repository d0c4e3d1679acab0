"""The queues and nodes that a trace is replayed on, from the manifests that a server would be given."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import chain

from msgspec.structs import replace

from trainshed.api import configuration, documents, keys, kinds, references
from trainshed.api.errors import ApiError
from trainshed.api.kinds import Kind
from trainshed.api.manifests import Manifest
from trainshed.api.objects import Json, name_of, namespace_of, with_metadata
from trainshed.scheduler import events
from trainshed.scheduler.events import Event
from trainshed.scheduler.specs import ClusterQueueSpec, CohortSpec, NodeSpec, Settings
from trainshed.translate import pools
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
        self._events: list[Event] = []
        # Pools go first, so that each node is described once, with its pool.
        for manifest in chain(sorted(manifests, key=_is_no_pool), self._made_for_pools()):
            try:
                self._add(manifest)
            except ApiError as error:
                raise SiteError(f"{manifest.source}: {error}") from error
        self.nodes: list[NodeSpec] = [e.spec for e in self._events if isinstance(e, events.NodeUpserted)]
        self.queues: list[ClusterQueueSpec] = [
            e.spec for e in self._events if isinstance(e, events.ClusterQueueUpserted)
        ]
        if not (self.queues and self.namespaces):
            raise SiteError("the manifests need a ClusterQueue, and a LocalQueue named as each queue of the trace")
        if not self.nodes:
            self.notes.append("the manifests have no Node, so jobs get quota only, and always find room")
        self.resources = {resource for queue in self.queues for group in queue.groups for resource in group.resources}

    def settings(self, policy: Policy) -> Settings:
        return settings(self._configuration)

    def events(self, policy: Policy) -> Iterator[Event]:
        for event in self._events:
            if policy is Policy.STATIC and isinstance(event, events.ClusterQueueUpserted):
                event = events.ClusterQueueUpserted(replace(event.spec, cohort=None))
            yield event

    @property
    def gpus(self) -> int:
        """On the nodes, or without any, in all quotas."""
        if self.nodes:
            return sum(node.allocatable.get(keys.GPU, 0) for node in self.nodes if node.schedulable)
        accounts: list[ClusterQueueSpec | CohortSpec] = [
            *self.queues,
            *(e.spec for e in self._events if isinstance(e, events.CohortUpserted)),
        ]
        quotas = (flavor.resources for account in accounts for group in account.groups for flavor in group.flavors)
        return sum(quota[keys.GPU].nominal for quota in quotas if keys.GPU in quota)

    def _made_for_pools(self) -> Iterator[Manifest]:
        """What a server would add to the manifests that have been read by now."""
        known = pools.readable(obj for key, obj in self._objects.items() if key[0] is kinds.RESOURCE_POOL)
        made = pools.objects(known, [obj for key, obj in self._objects.items() if key[0] is kinds.NODE])
        made += [pools.local_queue(p, n) for p in known.values() for n in p["spec"].get("namespaces", ["default"])]
        for document in made:
            yield Manifest(document, f"pool {name_of(document)}")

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
        self._objects[key] = obj
        if kind in _PRIORITY_KINDS:
            self.priorities[key[2]] = obj["value"]
            return
        if kind is kinds.COHORT:
            references.check_cohort_tree(obj, lambda name: self._objects.get((kinds.COHORT, "", name)))
        if kind is kinds.LOCAL_QUEUE:
            self.namespaces.setdefault(key[2], []).append(key[1])
            if (kinds.NAMESPACE, "", key[1]) not in self._objects:
                self._events += self.setup.update(kinds.NAMESPACE, "", key[1], _named(key[1]))
        self._events += self.setup.update(*key, obj)
        if fault := self.setup.faults.get(key):
            raise SiteError(f"{source}: {kind.name} {key[2]}: {fault}")


def _is_no_pool(manifest: Manifest) -> bool:
    return manifest.document.get("kind") != kinds.RESOURCE_POOL.name


def _named(name: str) -> Json:
    return {"metadata": {"name": name}}
