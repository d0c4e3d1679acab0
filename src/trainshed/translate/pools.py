"""ResourcePools: which nodes and GPUs each one has, and the flavor and queues that stand for it.

To lend or to fall back is to borrow in Kueue's sense: a pool's ClusterQueue lists the other pools' flavors after its
own, with no quota of its own in them, and shares a cohort with their queues.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from trainshed.api import documents, keys, pods, quantity
from trainshed.api.errors import Invalid
from trainshed.api.kinds import CLUSTER_QUEUE, LOCAL_QUEUE, RESOURCE_FLAVOR, RESOURCE_POOL, Kind
from trainshed.api.objects import Json, dig, labels_of, name_of, reference_to, with_metadata
from trainshed.scheduler.specs import PODS, Fit, PoolSpec
from trainshed.translate import amounts

Pools = Mapping[str, Json]
"""By name, in the order of their names, and with their defaults."""

FALLBACK_COHORT = "trainshed-pools"
"""For pools that fall back to each other and name no cohort."""

_UNRATIONED = {"ephemeral-storage": 2**50, PODS: 10**6}
"""Each pod takes one of `pods`, so even one that asks for nothing gets the pool's flavor."""


def readable(objects: Iterable[Json]) -> Pools:
    """On Kubernetes a faulty pool can be stored. It is left out."""
    specs = ((obj, _checked(name_of(obj), msgspec.json.encode(obj.get("spec", {})))) for obj in objects)
    found = {name_of(obj): obj | {"spec": spec} for obj, spec in specs if spec}
    return dict(sorted(found.items()))


@lru_cache(maxsize=1024)
def _checked(name: str, spec: bytes) -> Json | None:
    document = {"metadata": {"name": name}, "spec": msgspec.json.decode(spec)}
    try:
        return dict(documents.prepare(RESOURCE_POOL, document, strict=False)[0]["spec"])
    except Invalid:
        return None


def spec(pool: Json) -> PoolSpec:
    fields = pool["spec"]
    fit = Fit(fields["placement"]["fittingPolicy"].lower())
    return PoolSpec(name_of(pool), fit, fields["maxAuxPerNode"], partial="gpus" in fields)


def node_labels(pool: Json) -> dict[str, str]:
    fields = pool["spec"]
    return {} if "gpus" in fields else dict(fields.get("nodeSelector", {keys.POOL: name_of(pool)}))


def is_open_to(pool: Json, namespace: str) -> bool:
    return namespace in pool["spec"].get("namespaces", [namespace])


def device_named(node: Json, wanted: int | str) -> str | None:
    """By its index or its id."""
    devices = pods.devices_of(node)
    by_index = {str(index): device for index, device in enumerate(devices)}
    return str(wanted) if wanted in devices else by_index.get(str(wanted))


class Division(NamedTuple):
    """Who has one node."""

    pool: str | None
    devices: dict[str, str]
    """The pools that have single GPUs of it, by GPU id."""


def divide(pools: Pools, node: Json) -> Division:
    """Of several pools that select a node, the one with most labels has it. Any tie goes to the first by name."""
    labels = {keys.HOSTNAME: name_of(node), **labels_of(node)}.items()
    selectors = {name: node_labels(pool) for name, pool in pools.items() if "gpus" not in pool["spec"]}
    matching = (name for name, selector in selectors.items() if selector.items() <= labels)
    devices: dict[str, str] = {}
    for name, pool in pools.items():
        for device in filter(None, (device_named(node, wanted) for wanted in pool["spec"].get("gpus", ()))):
            devices.setdefault(device, name)
    return Division(max(matching, key=lambda name: len(selectors[name]), default=None), devices)


def holdings(pools: Pools, nodes: Iterable[Json]) -> dict[str, dict[str, dict[str, int]]]:
    """For each pool, what it has of each of its nodes."""
    found: dict[str, dict[str, dict[str, int]]] = {name: {} for name in pools}
    for node in nodes if pools else ():
        owner, devices = divide(pools, node)
        whole = amounts.parse(dig(node, "status", "allocatable") or dig(node, "status", "capacity"))
        gpus = Counter(devices.values())
        if owner:
            gpus[owner] = whole.get(keys.GPU, 0) - len(devices)
        for name, count in gpus.items():
            found[name][name_of(node)] = {**whole, keys.GPU: count}
    return found


def gpus_in(holding: Mapping[str, Mapping[str, int]]) -> int:
    return sum(node[keys.GPU] for node in holding.values())


def cohorts(pools: Pools) -> dict[str, str]:
    """Of the pools that need one. A pool that names none joins that of a pool with which it has a fall-back."""
    found = {name: pool["spec"]["cohortName"] for name, pool in pools.items() if "cohortName" in pool["spec"]}
    links = [(name, to) for name, pool in pools.items() for to in pool["spec"].get("fallback", ()) if to in pools]
    links += [(to, name) for name, to in links]
    while link := next(((a, b) for a, b in links if a in found and b not in found), None):
        found[link[1]] = found[link[0]]
    return {name: FALLBACK_COHORT for name, _ in links} | found


def borrows_from(pools: Pools, name: str) -> list[str]:
    """The other pools on which this one's jobs may run, in the order in which they are tried."""
    fields, cohort_of = pools[name]["spec"], cohorts(pools)
    fallback = [other for other in fields.get("fallback", ()) if other in pools and cohort_of[other] == cohort_of[name]]
    cohort = fields.get("cohortName")
    peers = [other for other in pools if other != name and cohort and pools[other]["spec"].get("cohortName") == cohort]
    return list(dict.fromkeys([*fallback, *peers]))


def objects(pools: Pools, nodes: Iterable[Json]) -> list[Json]:
    """Each pool's ResourceFlavor and ClusterQueue."""
    held, cohort_of = holdings(pools, nodes), cohorts(pools)
    quotas = {name: _quota(pool, held[name].values()) for name, pool in pools.items()}
    made = []
    for name, pool in pools.items():
        flavors = {name: quotas[name]} | {other: dict.fromkeys(quotas[other], 0) for other in borrows_from(pools, name)}
        labels = node_labels(pool)
        made.append(_made_for(pool, RESOURCE_FLAVOR, {"nodeLabels": labels} if labels else {}))
        made.append(_made_for(pool, CLUSTER_QUEUE, _queue_spec(pool["spec"], flavors, cohort_of.get(name))))
    return made


def local_queue(pool: Json, namespace: str) -> Json:
    return with_metadata(_made_for(pool, LOCAL_QUEUE, {"clusterQueue": name_of(pool)}), namespace=namespace)


def _quota(pool: Json, nodes: Iterable[Mapping[str, int]]) -> dict[str, int]:
    if provisioner := pool["spec"].get("provisioner"):
        shape = amounts.parse(provisioner["nodeShape"]["resources"])
        nodes = [{resource: amount * provisioner["maxInstances"] for resource, amount in shape.items()}]
    total = sum(map(Counter, nodes), Counter[str]())
    return {keys.GPU: 0, "cpu": 0, "memory": 0} | dict(sorted(total.items())) | _UNRATIONED


def _queue_spec(fields: Json, flavors: dict[str, dict[str, int]], cohort: str | None) -> Json:
    covered = list(dict.fromkeys(resource for quota in flavors.values() for resource in quota))
    listed = [
        {"name": name, "resources": [{"name": r, "nominalQuota": quantity.render(quota.get(r, 0), r)} for r in covered]}
        for name, quota in flavors.items()
    ]
    named = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": fields.get("namespaces")}
    return {
        "resourceGroups": [{"coveredResources": covered, "flavors": listed}],
        "namespaceSelector": {"matchExpressions": [named]} if "namespaces" in fields else {},
        "preemption": {
            "withinClusterQueue": "LowerOrNewerEqualPriority" if fields["scheduler"].get("preemption") else "Never",
            "reclaimWithinCohort": "Any" if cohort else "Never",
        },
    } | ({"cohortName": cohort} if cohort else {})


def _made_for(pool: Json, kind: Kind, fields: Json) -> Json:
    metadata: Json = {"name": name_of(pool), "labels": {keys.POOL: name_of(pool)}}
    if "uid" in pool["metadata"]:
        metadata["ownerReferences"] = [reference_to(pool)]
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": fields}
