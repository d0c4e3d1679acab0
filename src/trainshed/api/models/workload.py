"""Kueue's Workload (`kueue.x-k8s.io/v1beta2`)."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta

from trainshed.api import quantity
from trainshed.api.changes import edits, frozen
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, distinct, either, refused
from trainshed.api.models.meta import (
    Amounts,
    Condition,
    Count,
    DnsLabel,
    Int32,
    LabelKey,
    Name,
    Positive,
    Reference,
    Resource,
    Time,
)
from trainshed.api.models.pod import PodTemplate
from trainshed.api.models.queues import NoAdmissionChecks
from trainshed.api.objects import Json, dig, true_condition

PRIORITY_KINDS = {"kueue.x-k8s.io": "WorkloadPriorityClass", "scheduling.k8s.io": "PriorityClass"}

NoMultiKueue = Annotated[Any, refused("MultiKueue is not supported; remove this field")]


class SliceConstraint(Model):
    topology: LabelKey
    size: Positive


class TopologyRequest(Model):
    required: LabelKey | None = None
    """A level of the topology: all pods go in one of its domains, or the workload waits."""
    preferred: LabelKey | None = None
    """A level of the topology to try first, before the wider ones."""
    unconstrained: bool | None = None
    pod_set_slice_required_topology: LabelKey | None = None
    pod_set_slice_size: Positive | None = None
    podset_slice_required_topology_constraints: Annotated[list[SliceConstraint], Meta(max_length=3)] | None = None
    pod_set_group_name: str | None = None
    pod_index_label: LabelKey | None = None
    sub_group_index_label: LabelKey | None = None
    sub_group_count: Count | None = None

    def faults(self) -> Faults:
        if sum(map(bool, (self.required, self.preferred, self.unconstrained))) > 1:
            yield Cause("", "has more than one of required, preferred and unconstrained; keep one")
        if bool(self.pod_set_slice_size) != bool(self.pod_set_slice_required_topology):
            yield Cause("podSetSliceSize", "goes with podSetSliceRequiredTopology; set both or neither")
        if self.pod_set_slice_size and self.podset_slice_required_topology_constraints:
            yield Cause("podsetSliceRequiredTopologyConstraints", "replaces podSetSliceSize; keep one of the two")


class PodSet(Model):
    template: PodTemplate
    name: DnsLabel = "main"
    count: Count = 1
    min_count: Positive | None = None
    """If the full count does not fit, the workload may start with as few pods as this."""
    topology_request: TopologyRequest | None = None

    def faults(self) -> Faults:
        if self.min_count and self.min_count > self.count:
            yield Cause("minCount", f"is above the count; use at most {self.count}")


class PriorityClassRef(Model):
    group: Literal["kueue.x-k8s.io", "scheduling.k8s.io"]
    kind: Literal["WorkloadPriorityClass", "PriorityClass"]
    name: Name

    def faults(self) -> Faults:
        if self.kind != PRIORITY_KINDS[self.group]:
            yield Cause("kind", f"must be {PRIORITY_KINDS[self.group]} in the group {self.group}")


class WorkloadFields(Model):
    """What both versions have."""

    pod_sets: Annotated[list[PodSet], Meta(min_length=1, max_length=18), distinct("name")]
    """Groups of like pods. All of them are admitted together."""
    queue_name: Name | None = None
    """A LocalQueue in the same namespace."""
    priority: Int32 | None = None
    """Higher is more urgent. If absent, it counts as 0."""
    active: bool = True
    """False evicts the workload and keeps it out of the queue."""
    maximum_execution_time_seconds: Positive | None = None
    """Once it has run this long, over all its admissions, the workload is deactivated."""
    preemption_gates: NoMultiKueue = None

    def faults(self) -> Faults:
        elastic = [index for index, pod_set in enumerate(self.pod_sets) if pod_set.min_count]
        for index in elastic[1:]:
            yield Cause(f"podSets[{index}].minCount", "is set on more than one pod set; keep it on one")


class WorkloadSpec(WorkloadFields):
    priority_class_ref: PriorityClassRef | None = None

    def faults(self) -> Faults:
        yield from super().faults()
        if self.priority_class_ref and self.priority is None:
            yield Cause("priority", "is required with priorityClassRef; set it to the class's value")


class Roots(Model):
    roots: list[str]
    prefix: str | None = None
    suffix: str | None = None


class LevelValues(Model):
    universal: str | None = None
    individual: Roots | None = None


class PodCounts(Model):
    universal: Positive | None = None
    individual: list[Positive] | None = None


class Slice(Model):
    domain_count: Annotated[int, Meta(ge=1, le=100_000)]
    values_per_level: list[LevelValues]
    pod_counts: PodCounts

    def faults(self) -> Faults:
        parts = [("podCounts", self.pod_counts.universal, self.pod_counts.individual)]
        parts_of_levels = [
            (f"valuesPerLevel[{i}]", level.universal, level.individual.roots if level.individual else None)
            for i, level in enumerate(self.values_per_level)
        ]
        for path, universal, individual in (*parts, *parts_of_levels):
            if (universal is None) == (individual is None):
                yield Cause(path, "needs exactly one of universal and individual")
            elif individual is not None and len(individual) != self.domain_count:
                yield Cause(f"{path}.individual", f"needs one entry for each of the {self.domain_count} domains")


Levels = Annotated[list[LabelKey], Meta(min_length=1, max_length=16)]


class TopologyAssignment(Model):
    levels: Levels
    slices: list[Slice]

    def faults(self) -> Faults:
        for index, part in enumerate(self.slices):
            if len(part.values_per_level) != len(self.levels):
                yield Cause(f"slices[{index}].valuesPerLevel", "needs one entry for each of the levels")


class PodSetAssignment(Model):
    name: DnsLabel = "main"
    count: Count | None = None
    flavors: dict[str, Name] | None = None
    """The flavor that each resource comes from."""
    resource_usage: Amounts | None = None
    """For all of the pod set's pods together."""
    topology_assignment: TopologyAssignment | None = None
    delayed_topology_request: Literal["Pending", "Ready"] | None = None


class Admission(Model):
    cluster_queue: Name
    pod_set_assignments: Annotated[list[PodSetAssignment], distinct("name")]


class ReclaimablePods(Model):
    name: DnsLabel
    count: Count


class RequeueState(Model):
    count: Count | None = None
    requeue_at: Time | None = None


class PodSetRequest(Model):
    name: DnsLabel
    resources: Amounts | None = None


class Evictions(Model):
    reason: str
    count: Count
    underlying_cause: str = ""


class SchedulingStats(Model):
    evictions: list[Evictions] | None = None


class WorkloadCondition(Condition, kw_only=True):
    reason: Annotated[str, Meta(min_length=1)]
    last_transition_time: Time


class StatusFields(Model):
    """What both versions have."""

    conditions: Annotated[list[WorkloadCondition], distinct("type")] | None = None
    admission: Admission | None = None
    """The quota that the workload holds."""
    reclaimable_pods: Annotated[list[ReclaimablePods], distinct("name")] | None = None
    """Pods that have finished, and whose quota has gone back."""
    requeue_state: RequeueState | None = None
    resource_requests: list[PodSetRequest] | None = None
    scheduling_stats: SchedulingStats | None = None
    unhealthy_nodes: list[Reference] | None = None
    admission_checks: NoAdmissionChecks = None
    cluster_name: NoMultiKueue = None
    nominated_cluster_names: NoMultiKueue = None
    preemption_gates: NoMultiKueue = None


class WorkloadStatus(StatusFields):
    accumulated_past_execution_time_seconds: Count | None = None


class Workload(Resource, kw_only=True):
    """A request for quota: pods that start together or not at all."""

    spec: WorkloadSpec
    status: WorkloadStatus | None = None

    @staticmethod
    def update_faults(new: Json, old: Json) -> Faults:
        if not true_condition(old, "QuotaReserved"):
            return
        why = "while the workload holds quota; set spec.active to false and wait for it to stop"
        yield from frozen(new, old, "spec.podSets", why)
        yield from frozen(new, old, "spec.queueName", why)
        if true_condition(old, "Admitted"):
            yield from frozen(new, old, "spec.maximumExecutionTimeSeconds", why)
        if group := dig(old, "spec", "priorityClassRef", "group"):
            renamable = ["name"] if group == "kueue.x-k8s.io" else []
            yield from frozen(new, old, "spec.priorityClassRef", why, but=renamable)

    @staticmethod
    def status_faults(new: Json, old: Json) -> Faults:
        counts = {pod_set["name"]: pod_set["count"] for pod_set in new["spec"]["podSets"]}
        admission, reserved = dig(new, "status", "admission"), true_condition(new, "QuotaReserved")
        if admission:
            yield from _admission_faults(admission, dig(old, "status", "admission"), counts)
        elif reserved:
            yield Cause("status.admission", "is required while QuotaReserved is True; set that condition to False too")
        reclaimed, before = _reclaimable(new), _reclaimable(old)
        yield from _strangers("status.reclaimablePods", reclaimed, counts)
        for index, (name, count) in enumerate(reclaimed.items()):
            if count > counts.get(name, count):
                yield Cause(f"status.reclaimablePods[{index}].count", f"must be at most the pod set's {counts[name]}")
        for name, count in before.items() if reserved and true_condition(old, "QuotaReserved") else ():
            if reclaimed.get(name, 0) < count:
                yield Cause("status.reclaimablePods", f'can only rise while quota is held; keep {count} for "{name}"')


def _admission_faults(admission: Json, before: Json | None, counts: dict[str, int]) -> Faults:
    path, assignments = "status.admission.podSetAssignments", admission["podSetAssignments"]
    if len(assignments) != len(counts):
        yield Cause(path, f"needs one entry for each pod set: {', '.join(counts)}")
    yield from _strangers(path, [assignment["name"] for assignment in assignments], counts)
    for index, assignment in enumerate(assignments):
        count = assignment.get("count") or 1
        for resource, total in assignment.get("resourceUsage", {}).items():
            if quantity.parse(total, resource) % count:
                yield Cause(f"{path}[{index}].resourceUsage[{resource}]", f"must divide evenly among {count} pods")
    movable = ("topologyAssignment", "delayedTopologyRequest")
    for edited in edits(admission, before or admission, "status.admission", but=movable):
        yield Cause(edited, "is immutable while the workload holds quota; remove the whole admission first")


def _strangers(path: str, names: Iterable[str], counts: dict[str, int]) -> Faults:
    for index, name in enumerate(names):
        if name not in counts:
            yield Cause(f"{path}[{index}].name", f'"{name}" is not a pod set; use {either(list(counts))}')


def _reclaimable(workload: Json) -> dict[str, int]:
    return {entry["name"]: entry["count"] for entry in dig(workload, "status", "reclaimablePods", default=())}
