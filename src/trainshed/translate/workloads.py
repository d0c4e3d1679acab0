"""Workloads as the scheduler's specs, and admissions in both directions."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from trainshed.api import keys, pods
from trainshed.api.objects import (
    Json,
    annotations_of,
    dig,
    is_deleting,
    labels_of,
    name_of,
    namespace_of,
    seconds_of,
    timestamp,
    true_condition,
    uid_of,
    with_metadata,
)
from trainshed.api.placement import Place, Placement, placement_of
from trainshed.api.record import record_of
from trainshed.scheduler import specs
from trainshed.scheduler.events import ProgressReported
from trainshed.scheduler.specs import Admission, PodSet, WorkloadSpec
from trainshed.translate import amounts, constraints, status

_NO_SHARE = specs.ShareSpec()


def is_ours(workload: Json) -> bool:
    """Whether one of our jobs owns it. Any other is treated as Kueue treats it."""
    return keys.JOB_UID in labels_of(workload)


def is_placed(workload_or_pod: Json) -> bool:
    """Whether we pick its nodes. A gang that is handed to another scheduler gets quota alone."""
    return is_ours(workload_or_pod) and keys.HANDOFF not in annotations_of(workload_or_pod)


def awaits_pods(workload: Json) -> bool:
    """Whether another controller's Workload is admitted, and that controller has not reported its pods ready."""
    if is_ours(workload) or status.admission_of(workload) is None:
        return False
    return not (true_condition(workload, status.PODS_READY) or true_condition(workload, status.FINISHED))


def pod_sets(workload: Json) -> tuple[PodSet, ...]:
    """The costly part of a spec, and the one that seldom changes."""
    result = tuple(_pod_set(entry) for entry in workload["spec"]["podSets"])
    if avoided := annotations_of(workload).get(keys.AVOID):
        result = tuple(_avoiding(pod_set, tuple(avoided.split(","))) for pod_set in result)
    if not result or len({pod_set.name for pod_set in result}) < len(result):
        raise ValueError("spec.podSets: give at least one pod set, and each a name of its own")
    return result


def spec(workload: Json, gang: tuple[PodSet, ...], *, requeue_by_eviction: bool = True) -> WorkloadSpec:
    """`requeue_by_eviction` sends one whose pods were not ready in time to the back of its queue."""
    fields = workload["spec"]
    sent_back = requeue_by_eviction and status.eviction_reason(workload) == status.PODS_READY_TIMEOUT
    created = status.since(workload, status.EVICTED) if sent_back else None
    limit = fields.get("maximumExecutionTimeSeconds")
    return WorkloadSpec(
        uid=uid_of(workload),
        namespace=namespace_of(workload),
        name=name_of(workload),
        queue=str(fields.get("queueName") or ""),
        pod_sets=gang,
        priority=int(fields.get("priority") or 0),
        created=int(created or seconds_of(workload["metadata"]["creationTimestamp"])),
        placed=is_placed(workload),
        user=annotations_of(workload).get(keys.OWNER, ""),
        active=status.is_active(workload) and not true_condition(workload, status.DEACTIVATION_TARGET),
        deleting=is_deleting(workload),
        not_before=math.ceil(status.requeue_time(workload) or 0),
        reclaimable={p["name"]: int(p["count"]) for p in dig(workload, "status", "reclaimablePods", default=())},
        max_execution_time=None if limit is None else int(limit),
        past_execution_time=status.past_execution_time(workload),
        pool=annotations_of(workload).get(keys.POOL, ""),
        share=_share(annotations_of(workload)),
    )


def _share(annotations: Mapping[str, str]) -> specs.ShareSpec:
    group, weight, cap = map(annotations.get, (keys.GROUP, keys.WEIGHT, keys.MAX_SLOTS))
    if not (group or weight or cap):
        return _NO_SHARE
    share = specs.ShareSpec(group or "", int(Fraction(weight or 1) * specs.WHOLE_WEIGHT), int(cap) if cap else None)
    if share.weight <= 0:
        raise ValueError(f"{keys.WEIGHT} must be above 0")
    return share


def progress(workload: Json) -> ProgressReported | None:
    """What its job has reported of the attempt that is under way, if anything."""
    record = record_of(workload)
    attempt, report = record.current, record.progress or {}
    if attempt is None:
        return None
    ends_at = None
    if report and (reported := seconds_of(report["lastUpdatedTime"])) >= int(attempt.started):
        if (left := report.get("estimatedRemainingSeconds")) is not None:
            ends_at = round(reported + left)
        elif attempt.number == 0 and (percent := report.get("progressPercentage")):
            # A later attempt begins with the progress of its checkpoint, so its pace is unknown.
            ends_at = round(attempt.started + (reported - attempt.started) * 100 / percent)
    saved_at = None if attempt.checkpoint_at is None else int(attempt.checkpoint_at)
    return None if saved_at is None and ends_at is None else ProgressReported(uid_of(workload), saved_at, ends_at)


def unstored_spec(workload: Json, now: float) -> WorkloadSpec:
    """For a question about a Workload that was never created. It goes behind those created in the same second."""
    workload = with_metadata(workload, uid="unstored", creationTimestamp=timestamp(now))
    return spec(workload, pod_sets(workload))


def stand_in(workload: Json, held: Admission) -> WorkloadSpec:
    """For a Workload that holds quota and cannot be read: it stays counted, and is never admitted again."""
    gang = tuple(
        PodSet(a.name, a.count, {resource: total // max(a.count, 1) for resource, total in a.usage.items()})
        for a in held.pod_sets
    )
    return WorkloadSpec(
        uid=uid_of(workload),
        namespace=namespace_of(workload),
        name=name_of(workload),
        queue=str(dig(workload, "spec", "queueName", default="")),
        pod_sets=gang,
        placed=is_placed(workload),
        active=status.is_active(workload),
        deleting=True,
    )


def read_admission(workload: Json) -> Admission:
    stored = workload["status"]["admission"]
    placed = placement_of(workload) if is_ours(workload) else None
    asked = {e.get("name", "main"): e.get("count", 1) for e in dig(workload, "spec", "podSets", default=())}
    assignments = []
    for entry in stored["podSetAssignments"]:
        name, topology = entry.get("name", "main"), entry.get("topologyAssignment")
        assignments.append(
            specs.PodSetAssignment(
                name=name,
                count=int(entry["count"] if "count" in entry else asked[name]),
                flavors=dict(entry.get("flavors") or {}),
                usage=amounts.parse(entry.get("resourceUsage")),
                places=tuple(specs.Place(p.node, p.devices) for p in placed.places.get(name, ())) if placed else (),
                topology=_read_topology(topology) if topology else None,
            )
        )
    reserved = status.since(workload, status.QUOTA_RESERVED) or seconds_of(workload["metadata"]["creationTimestamp"])
    return Admission(str(stored["clusterQueue"]), tuple(assignments), int(reserved))


def admission(granted: Admission) -> Json:
    """The value of `status.admission`."""
    assignments = []
    for pod_set in granted.pod_sets:
        entry: Json = {"name": pod_set.name, "count": pod_set.count}
        if pod_set.flavors:
            entry |= {"flavors": dict(pod_set.flavors), "resourceUsage": amounts.render(pod_set.usage)}
        if pod_set.topology and pod_set.topology.domains:
            entry["topologyAssignment"] = _topology(pod_set.topology)
        assignments.append(entry)
    return {"clusterQueue": granted.cluster_queue, "podSetAssignments": assignments}


def placement(granted: Admission, placement_id: str) -> Placement:
    places = {a.name: tuple(Place(place.node, place.devices) for place in a.places) for a in granted.pod_sets}
    return Placement(placement_id, places)


def resource_requests(gang: Sequence[PodSet]) -> list[Json]:
    """The value of `status.resourceRequests`."""
    return [{"name": p.name} | ({"resources": amounts.render(p.requests, p.count)} if p.requests else {}) for p in gang]


def _pod_set(entry: Json) -> PodSet:
    pod = dig(entry, "template", "spec", default={})
    name, count, least = str(entry.get("name") or "main"), int(dig(entry, "count", default=1)), entry.get("minCount")
    if count < 0 or (least is not None and not 1 <= least <= count):
        raise ValueError(f"pod set {name}: count must not be negative, and minCount must be from 1 to count")
    request = entry.get("topologyRequest")
    return PodSet(
        name=name,
        count=count,
        requests=pods.requests(pod),
        min_count=least,
        node_selector=dict(pod.get("nodeSelector") or {}),
        affinity=constraints.node_affinity(pod),
        tolerations=constraints.tolerations(pod.get("tolerations")),
        topology=_topology_request(request) if request else None,
    )


def _avoiding(pod_set: PodSet, nodes: tuple[str, ...]) -> PodSet:
    elsewhere = specs.Requirement("metadata.name", specs.Operator.NOT_IN, nodes)
    terms = pod_set.affinity or (specs.NodeTerm((), ()),)
    return replace(pod_set, affinity=tuple(specs.NodeTerm(term.labels, (*term.names, elsewhere)) for term in terms))


def _topology_request(request: Json) -> specs.TopologyRequest | None:
    slices = [specs.Slice(s["topology"], s["size"]) for s in request.get("podsetSliceRequiredTopologyConstraints", ())]
    if level := request.get("podSetSliceRequiredTopology"):
        slices.append(specs.Slice(level, request["podSetSliceSize"]))
    if any(piece.size < 1 for piece in slices):
        raise ValueError("topologyRequest: a slice must have at least one pod")
    result = specs.TopologyRequest(
        required=request.get("required") or None,
        preferred=request.get("preferred") or None,
        unconstrained=bool(request.get("unconstrained")),
        slices=tuple(slices),
        group=request.get("podSetGroupName") or None,
    )
    # Kueue's job controllers fill in `podIndexLabel` on every pod set, which asks for nothing.
    return None if result == specs.TopologyRequest() else result


def _topology(assignment: specs.TopologyAssignment) -> Json:
    domains = assignment.domains
    values = [
        {"universal": column[0]} if len(set(column)) == 1 else {"individual": {"roots": list(column)}}
        for column in zip(*(domain.values for domain in domains), strict=True)
    ]
    counts = [domain.count for domain in domains]
    pod_counts = {"universal": counts[0]} if len(set(counts)) == 1 else {"individual": counts}
    piece = {"domainCount": len(domains), "valuesPerLevel": values, "podCounts": pod_counts}
    return {"levels": list(assignment.levels), "slices": [piece]}


def _read_topology(stored: Json) -> specs.TopologyAssignment:
    domains = []
    for piece in stored["slices"]:
        size, counts = piece["domainCount"], piece["podCounts"]
        columns = [_level_values(level, size) for level in piece["valuesPerLevel"]]
        for count, *values in zip(counts.get("individual") or [counts["universal"]] * size, *columns, strict=True):
            domains.append(specs.Domain(tuple(values), count))
    return specs.TopologyAssignment(tuple(stored["levels"]), tuple(domains))


def _level_values(level: Json, size: int) -> list[str]:
    if parts := level.get("individual"):
        return [f"{parts.get('prefix', '')}{root}{parts.get('suffix', '')}" for root in parts["roots"]]
    return [level["universal"]] * size
