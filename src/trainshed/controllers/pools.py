"""Keeps each pool's flavor, queues and status current, and says what is wrong with a pool."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from trainshed.api import documents, keys
from trainshed.api.errors import AlreadyExists, Cause
from trainshed.api.kinds import (
    BY_NAME,
    CLUSTER_QUEUE,
    LOCAL_QUEUE,
    NAMESPACE,
    NODE,
    RESOURCE_FLAVOR,
    RESOURCE_POOL,
    WORKLOAD_PRIORITY_CLASS,
    Kind,
)
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    is_deleting,
    labels_of,
    name_of,
    with_condition,
    with_metadata,
    with_status,
)
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers import teams
from trainshed.controllers.work import WorkQueue
from trainshed.translate import pools
from trainshed.translate.pools import Pools

ADMINISTRATORS_FIELD = "stopPolicy"
"""The one field of a pool's queue that the pool does not decide."""

_MADE = (RESOURCE_FLAVOR, CLUSTER_QUEUE, LOCAL_QUEUE)
_DEFAULT_QUEUE = Key(CLUSTER_QUEUE, "", teams.DEFAULT_QUEUE)
"""A pool of that name takes it over, and hands it back when it goes."""


class Write(NamedTuple):
    """A creation if there is no `old`, and a deletion if there is no `new`."""

    kind: Kind
    old: Json | None
    new: Json | None


def pools_of(cluster: Cluster) -> Pools:
    return pools.readable(cluster.all(RESOURCE_POOL))


def writes(cluster: Cluster) -> list[Write]:
    """What would bring the pools' flavors and queues up to date."""
    staying = {name: pool for name, pool in pools_of(cluster).items() if not is_deleting(pool)}
    usable = {name: pool for name, pool in staying.items() if not any(_name_faults(cluster, name))}
    namespaces = [name_of(namespace) for namespace in cluster.all(NAMESPACE) if not is_deleting(namespace)]
    made = pools.objects(usable, cluster.all(NODE))
    made += [pools.local_queue(p, n) for p in usable.values() for n in namespaces if pools.is_open_to(p, n)]
    wanted = {Key.of(BY_NAME[obj["kind"]], obj): obj for obj in made}
    found = []
    for key, obj in wanted.items():
        old = cluster.get(key.kind, key.name, key.namespace)
        if key == _DEFAULT_QUEUE:
            obj = with_metadata(obj, ownerReferences=[])
        if old is None:
            found.append(Write(key.kind, None, documents.prepare(key.kind, obj)[0]))
        elif key.kind is not LOCAL_QUEUE and not is_deleting(old) and (new := _updated(key.kind, old, obj)) != old:
            found.append(Write(key.kind, old, new))
    for kind in _MADE:
        for old in cluster.all(kind):
            key = Key.of(kind, old)
            if _is_made(old) and key not in wanted and not is_deleting(old):
                team = _updated(kind, old, teams.cluster_queue(key.name, 0)) if key == _DEFAULT_QUEUE else None
                found.append(Write(kind, old, team))
    return found


def _is_made(obj: Json) -> bool:
    return labels_of(obj).get(keys.POOL) == name_of(obj)


def _updated(kind: Kind, old: Json, wanted: Json) -> Json:
    """An administrator's labels and annotations stay, and so does a stop policy."""
    kept = {field: value for field, value in dig(old, "spec", default={}).items() if field == ADMINISTRATORS_FIELD}
    labels = {key: value for key, value in labels_of(old).items() if key != keys.POOL} | dict(labels_of(wanted))
    new = with_metadata(old, labels=labels) | {"spec": documents.prepare(kind, wanted)[0]["spec"] | kept}
    owners = wanted["metadata"].get("ownerReferences")
    return with_metadata(new, ownerReferences=owners) if owners else new


def conflicts(cluster: Cluster, known: Pools, name: str) -> Iterator[Cause]:
    """With other objects. The embedded server refuses a pool that has any."""
    yield from _name_faults(cluster, name)
    fields, nodes = known[name]["spec"], cluster.all(NODE)
    others = {other: pool for other, pool in known.items() if other != name}
    for index, wanted in enumerate(fields.get("gpus", ())):
        found = [(node, device) for node in nodes if (device := pools.device_named(node, wanted))]
        if not found:
            fix = "`trainshed nodes -o json` lists the ids. Only the embedded server hands out single GPUs"
            yield Cause(f"spec.gpus[{index}]", f"there is no GPU {wanted}; {fix}")
        for node, device in found:
            if owner := pools.divide(others, node).devices.get(device):
                yield Cause(f"spec.gpus[{index}]", f"GPU {wanted} is in pool {owner}; take it out of that one first")
    for other, pool in others.items():
        theirs = pool["spec"].get("namespaces")
        same_users = set(theirs or [""]) & set(fields.get("namespaces", [""]))
        for role in fields.get("defaultFor", ()):
            if same_users and role in pool["spec"].get("defaultFor", ()):
                yield Cause("spec.defaultFor", f"pool {other} is the default for {role} too; take it off one of them")
    cohort_of = pools.cohorts(known)
    for index, other in enumerate(fields.get("fallback", ())):
        if other in known and cohort_of[other] != cohort_of[name]:
            fix = "give both pools the same cohortName"
            yield Cause(f"spec.fallback[{index}]", f"pool {other} is in the cohort {cohort_of[other]}; {fix}")


def _name_faults(cluster: Cluster, name: str) -> Iterator[Cause]:
    for kind in (RESOURCE_FLAVOR, CLUSTER_QUEUE):
        found = cluster.get(kind, name)
        is_built_in = Key(kind, "", name) == _DEFAULT_QUEUE and dig(found or {}, "spec", "cohortName") == keys.SHARED
        if found and not _is_made(found) and not is_built_in:
            yield Cause("metadata.name", f'a {kind.name} is named "{name}" already; delete it, or rename the pool')


def _gaps(cluster: Cluster, known: Pools, name: str, node_count: int) -> Iterator[Cause]:
    """What the pool lacks, and may yet get."""
    fields = known[name]["spec"]
    if not node_count and "provisioner" not in fields and "gpus" not in fields:
        labels = ",".join(f"{key}={value}" for key, value in pools.node_labels(known[name]).items())
        yield Cause("spec.nodeSelector", f"the pool has no nodes{f'; label some {labels}' if labels else ''}")
    for index, other in enumerate(fields.get("fallback", ())):
        if other not in known:
            yield Cause(f"spec.fallback[{index}]", f'there is no pool "{other}"')
    priority = fields["scheduler"].get("defaultPriority")
    if priority and not cluster.get(WORKLOAD_PRIORITY_CLASS, priority):
        yield Cause("spec.scheduler.defaultPriority", f'there is no WorkloadPriorityClass "{priority}"')
    for queue in cluster.all(LOCAL_QUEUE):
        if name_of(queue) == name and (behind := dig(queue, "spec", "clusterQueue")) != name:
            where = queue["metadata"]["namespace"]
            yield Cause("metadata.name", f"the LocalQueue {where}/{name} leads to {behind} instead; delete it")


def trouble(cluster: Cluster, known: Pools, name: str, node_count: int) -> str:
    return "; ".join(map(str, (*conflicts(cluster, known, name), *_gaps(cluster, known, name, node_count))))


class PoolController:
    """Pools refer to each other and compete for nodes, so all are reconciled together."""

    def __init__(self, cluster: Cluster, clock: Callable[[], float] = time.time) -> None:
        self._cluster, self._clock = cluster, clock
        self._queue = WorkQueue(self._reconcile)
        for kind in (RESOURCE_POOL, NAMESPACE, NODE, WORKLOAD_PRIORITY_CLASS, *_MADE):
            cluster.subscribe(kind, self._on_change)

    async def run(self) -> None:
        await self._queue.run()

    def _on_change(self, change: Change) -> None:
        concerns_pools = change.kind is RESOURCE_POOL or _is_made(change.obj) or self._cluster.all(RESOURCE_POOL)
        if concerns_pools and (change.deleted or not change.old or _facts(change.obj) != _facts(change.old)):
            self._queue.add(RESOURCE_POOL)

    async def _reconcile(self, _: Kind) -> None:
        cluster = self._cluster
        for kind, old, new in writes(cluster):
            if old and new:
                await cluster.update(kind, new)
            elif old:
                await cluster.delete(kind, old)
            elif new:
                with suppress(AlreadyExists):
                    await cluster.create(kind, new)
        known = pools_of(cluster)
        for name, held in pools.holdings(known, cluster.all(NODE)).items():
            await self._report(known[name], len(held), pools.gpus_in(held), trouble(cluster, known, name, len(held)))

    async def _report(self, pool: Json, nodes: int, gpus: int, fault: str) -> None:
        def edit(pool: Json) -> Json:
            reason = "Misconfigured" if fault else "Ready"
            pool = with_status(pool, nodes=nodes, gpus=gpus)
            return with_condition(pool, "Ready", not fault, reason, fault, self._clock())

        await self._cluster.modify(RESOURCE_POOL, pool, edit, status=True)


def _facts(obj: Json) -> object:
    """All that pools depend on, of any kind."""
    devices = annotations_of(obj).get(keys.DEVICES)
    return obj.get("spec"), labels_of(obj), devices, is_deleting(obj), dig(obj, "status", "allocatable")
