"""Flavors, topologies, cohorts and queues as the scheduler's specs."""

import math
from collections.abc import Mapping
from fractions import Fraction

from msgspec.structs import replace

from trainshed.api import duration, keys, quantity
from trainshed.api.objects import Json, annotations_of, dig, is_deleting, name_of, namespace_of
from trainshed.scheduler import specs
from trainshed.scheduler.specs import Preempt, StopPolicy
from trainshed.translate import constraints, pools


def flavor(obj: Json) -> specs.FlavorSpec:
    spec = obj.get("spec") or {}
    return specs.FlavorSpec(
        name=name_of(obj),
        node_labels=dict(spec.get("nodeLabels") or {}),
        taints=constraints.taints(spec.get("nodeTaints")),
        tolerations=constraints.tolerations(spec.get("tolerations")),
        topology=spec.get("topologyName") or None,
    )


def topology(obj: Json) -> specs.TopologySpec:
    return specs.TopologySpec(name_of(obj), tuple(level["nodeLabel"] for level in obj["spec"]["levels"]))


def cohort(obj: Json) -> specs.CohortSpec:
    spec = obj.get("spec") or {}
    return specs.CohortSpec(name_of(obj), spec.get("parentName") or None, _groups(spec), _weight(spec))


def cluster_queue(obj: Json) -> specs.ClusterQueueSpec:
    spec = obj.get("spec") or {}
    namespaces = spec.get("namespaceSelector")
    preemption, fungibility = spec.get("preemption") or {}, spec.get("flavorFungibility") or {}
    return specs.ClusterQueueSpec(
        name=name_of(obj),
        cohort=spec.get("cohortName") or None,
        groups=_groups(spec),
        namespace_selector=None if namespaces is None else constraints.selector(namespaces),
        strategy=specs.Strategy(spec.get("queueingStrategy") or "BestEffortFIFO"),
        stop_policy=StopPolicy(spec.get("stopPolicy") or "None"),
        preemption=specs.PreemptionPolicy(
            within_queue=Preempt(preemption.get("withinClusterQueue") or "Never"),
            reclaim=Preempt(preemption.get("reclaimWithinCohort") or "Never"),
            while_borrowing=Preempt(dig(preemption, "borrowWithinCohort", "policy") or "Never"),
            max_priority_threshold=dig(preemption, "borrowWithinCohort", "maxPriorityThreshold"),
        ),
        fungibility=specs.Fungibility(
            try_next_when_borrowing=fungibility.get("whenCanBorrow") == "TryNextFlavor",
            try_next_when_preempting=fungibility.get("whenCanPreempt") != "MayStopSearch",
            prefer_preemption=fungibility.get("preference") == "PreemptionOverBorrowing",
        ),
        weight=_weight(spec),
        usage_based=dig(spec, "admissionScope", "admissionMode") == "UsageBasedAdmissionFairSharing",
        limits=_limits(annotations_of(obj)),
        terminating=is_deleting(obj),
    )


def of_pool(spec: specs.FlavorSpec | specs.ClusterQueueSpec, pool: Json) -> specs.FlavorSpec | specs.ClusterQueueSpec:
    """With what Kueue's kinds cannot say of the pool that they were made for."""
    if isinstance(spec, specs.FlavorSpec):
        return replace(spec, pool=pools.spec(pool))
    scheduler = pool["spec"]["scheduler"]
    spec = replace(spec, policy=specs.Policy(scheduler["type"]), max_slots=scheduler.get("maxSlots"))
    if spec.policy is specs.Policy.FAIR_SHARE:
        return replace(spec, preemption=replace(spec.preemption, within_queue=Preempt.ANY))
    return spec


def local_queue(obj: Json) -> specs.LocalQueueSpec:
    spec = obj["spec"]
    history = dig(obj, "status", "fairSharing", "admissionFairSharingStatus", "consumedResources", default={})
    return specs.LocalQueueSpec(
        namespace=namespace_of(obj),
        name=name_of(obj),
        cluster_queue=spec["clusterQueue"],
        stop_policy=StopPolicy(spec.get("stopPolicy") or "None"),
        weight=_weight(spec),
        consumed={resource: math.ceil(quantity.number(value) * 1000) for resource, value in history.items()},
    )


def _groups(spec: Json) -> tuple[specs.ResourceGroup, ...]:
    return tuple(
        specs.ResourceGroup(
            tuple(group["coveredResources"]),
            tuple(
                specs.FlavorQuotas(entry["name"], {quota["name"]: _quota(quota) for quota in entry["resources"]})
                for entry in group["flavors"]
            ),
        )
        for group in spec.get("resourceGroups") or ()
    )


def _quota(entry: Json) -> specs.Quota:
    borrowing, lending = (
        None if entry.get(field) is None else quantity.parse(entry[field], entry["name"])
        for field in ("borrowingLimit", "lendingLimit")
    )
    return specs.Quota(quantity.parse(entry["nominalQuota"], entry["name"]), borrowing, lending)


def _weight(spec: Json) -> Fraction:
    return Fraction(quantity.number(dig(spec, "fairSharing", "weight", default=1)))


def _limits(annotations: Mapping[str, str]) -> specs.Limits:
    def seconds(key: str) -> int:
        return math.ceil(duration.parse(annotations.get(key, "0")))

    def count(key: str) -> int | None:
        return int(annotations[key]) if key in annotations else None

    return specs.Limits(
        min_run_time=seconds(keys.MIN_RUN_TIME),
        preemption_delay=seconds(keys.PREEMPTION_DELAY),
        max_running=count(keys.MAX_RUNNING_JOBS),
        max_running_per_user=count(keys.MAX_JOBS_PER_USER),
        max_gpus_per_user=count(keys.MAX_GPUS_PER_USER),
    )
