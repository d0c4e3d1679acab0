"""The queues that `trainshed queue` makes, and the cohort in which they lend to each other.

They ration GPUs only. Their other quotas are beyond any machine, and what fits on the nodes decides.
"""

from collections.abc import Container
from contextlib import suppress

from trainshed.api import keys, quantity
from trainshed.api.errors import AlreadyExists, Cause, Invalid
from trainshed.api.kinds import (
    CLUSTER_QUEUE,
    COHORT,
    LOCAL_QUEUE,
    NODE,
    RESOURCE_FLAVOR,
    RESOURCE_POOL,
    WORKLOAD_PRIORITY_CLASS,
    Kind,
)
from trainshed.api.objects import Json, dig, name_of, namespace_of
from trainshed.cluster.interface import Cluster
from trainshed.controllers.work import WorkQueue
from trainshed.translate import pools
from trainshed.translate.setup import UNREADABLE

DEFAULT_QUEUE = "default"

_UNRATIONED = {"cpu": "1M", "memory": "1Pi", "ephemeral-storage": "1Pi"}


def priorities() -> list[Json]:
    return [_document(WORKLOAD_PRIORITY_CLASS, name, value=value) for name, value in keys.BUILT_IN_PRIORITIES.items()]


def foundation() -> list[Json]:
    """What every team's queue refers to."""
    groups = _resource_groups({keys.GPU: "0"})
    return [
        _document(RESOURCE_FLAVOR, keys.SHARED, spec={}),
        _document(COHORT, keys.SHARED, spec={"resourceGroups": groups}),
    ]


def cluster_queue(name: str, gpus: int) -> Json:
    preemption = {
        "reclaimWithinCohort": "Any",
        "withinClusterQueue": "LowerPriority",
        "borrowWithinCohort": {"policy": "LowerPriority"},
    }
    groups = _resource_groups({keys.GPU: str(gpus), **_UNRATIONED})
    spec = {"cohortName": keys.SHARED, "namespaceSelector": {}, "preemption": preemption, "resourceGroups": groups}
    return _document(CLUSTER_QUEUE, name, spec=spec)


def local_queue(name: str, namespace: str) -> Json:
    queue = _document(LOCAL_QUEUE, name, spec={"clusterQueue": name})
    return queue | {"metadata": {"name": name, "namespace": namespace}}


def gpu_quotas(queue: Json, but: Container[str] = ()) -> list[Json]:
    """A ClusterQueue's or Cohort's entries for GPUs, one for each flavor. They are part of the document."""
    groups = dig(queue, "spec", "resourceGroups", default=())
    flavors = [flavor for group in groups for flavor in group["flavors"] if flavor["name"] not in but]
    return [quota for flavor in flavors for quota in flavor["resources"] if quota["name"] == keys.GPU]


def guarantee(queue: Json, but: Container[str] = ()) -> int:
    return sum(quantity.parse(quota["nominalQuota"], keys.GPU) for quota in gpu_quotas(queue, but))


def _pool_names(cluster: Cluster) -> set[str]:
    return set(map(name_of, cluster.all(RESOURCE_POOL)))


def guarantees(cluster: Cluster) -> dict[str, int]:
    """Of the GPUs that are in no pool."""
    found, in_pools = {}, _pool_names(cluster)
    for queue in cluster.all(CLUSTER_QUEUE):
        with suppress(*UNREADABLE):  # The admission controller reports it.
            if dig(queue, "spec", "cohortName") == keys.SHARED:
                found[name_of(queue)] = guarantee(queue, in_pools)
    return found


def check_guarantee(cluster: Cluster, queue: Json, *, whole: bool = False) -> None:
    """Raises Invalid for a guarantee past the GPUs that nobody else is guaranteed: if it is a rise, or with `whole`."""
    if dig(queue, "spec", "cohortName") != keys.SHARED:
        return
    others = guarantees(cluster)
    wanted, had, total = guarantee(queue, _pool_names(cluster)), others.pop(name_of(queue), 0), capacity(cluster)
    left = max(0, total - sum(others.values()))
    if wanted > max(left, 0 if whole else had):
        held = ", ".join(f"{name} has {gpus}" for name, gpus in sorted(others.items()) if gpus)
        holder = "the machine has" if len(cluster.all(NODE)) == 1 else "the nodes have"
        message = f"a guarantee of {wanted} GPUs is more than the {left} left: {holder} {total}"
        message += " outside pools" if _pool_names(cluster) else ""
        fix = f", and {held}. Ask for fewer, or lower another queue's first" if held else ". Ask for fewer"
        raise Invalid(CLUSTER_QUEUE.name, name_of(queue), [Cause("spec.resourceGroups", message + fix)])


def lacks_default_queue(cluster: Cluster, queue: str, namespace: str) -> bool:
    """The default queue is open to every namespace, and a namespace gets its LocalQueue with its first job."""
    is_default = queue == DEFAULT_QUEUE and cluster.get(CLUSTER_QUEUE, queue) is not None
    return is_default and cluster.get(LOCAL_QUEUE, queue, namespace) is None


async def provide_default_queue(cluster: Cluster, workload: Json) -> None:
    queue, namespace = workload["spec"]["queueName"], namespace_of(workload)
    if lacks_default_queue(cluster, queue, namespace):
        with suppress(AlreadyExists):
            await cluster.create(LOCAL_QUEUE, local_queue(queue, namespace))


def capacity(cluster: Cluster, known: pools.Pools | None = None) -> int:
    """The GPUs that are in no pool: of these pools, or else of the cluster's."""
    known = pools.readable(cluster.all(RESOURCE_POOL)) if known is None else known
    pooled = sum(map(pools.gpus_in, pools.holdings(known, cluster.all(NODE)).values()))
    amounts = (dig(node, "status", "allocatable", keys.GPU, default=0) for node in cluster.all(NODE))
    return sum(quantity.parse(amount, keys.GPU) for amount in amounts) - pooled


def balanced(cluster: Cluster, cohort: Json) -> Json:
    """The root Cohort, holding just the GPUs that nobody is guaranteed."""
    spare = max(0, capacity(cluster) - sum(guarantees(cluster).values()))
    return cohort | {"spec": cohort["spec"] | {"resourceGroups": _resource_groups({keys.GPU: str(spare)})}}


class BalanceController:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._queue = WorkQueue(self._reconcile)
        self._follow(NODE, ("status", "allocatable"))
        self._follow(NODE, ("metadata", "labels"))
        for kind in (CLUSTER_QUEUE, COHORT, RESOURCE_POOL):
            self._follow(kind, ("spec",))

    def _follow(self, kind: Kind, part: tuple[str, ...]) -> None:
        self._cluster.subscribe(
            kind,
            lambda c: (
                self._queue.add(keys.SHARED) if c.deleted or dig(c.obj, *part) != dig(c.old or {}, *part) else None
            ),
        )

    async def run(self) -> None:
        await self._queue.run()

    async def _reconcile(self, name: str) -> None:
        if cohort := self._cluster.get(COHORT, name):
            await self._cluster.modify(COHORT, cohort, lambda cohort: balanced(self._cluster, cohort))


def _resource_groups(quotas: dict[str, str]) -> list[Json]:
    resources = [{"name": name, "nominalQuota": amount} for name, amount in quotas.items()]
    return [{"coveredResources": list(quotas), "flavors": [{"name": keys.SHARED, "resources": resources}]}]


def _document(kind: Kind, name: str, **fields: object) -> Json:
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}, **fields}
