"""Where Kueue's v1beta1 differs from the stored version. `stored` converts one way, and `served` the other."""

from typing import Annotated, Literal

from msgspec import field

from trainshed.api.errors import Cause
from trainshed.api.model import Faults, Model, distinct, matching
from trainshed.api.models import queues, workload
from trainshed.api.models.extensions import QueueMeta
from trainshed.api.models.meta import NAME, NAME_RULE, Count, Name, Positive, Resource
from trainshed.api.objects import Json

OptionalName = Annotated[str, matching(f"(?:{NAME})?", NAME_RULE, 253)]

_MISSPELT_TIME, _TIME = "accumulatedPastExexcutionTimeSeconds", "accumulatedPastExecutionTimeSeconds"


class FlavorFungibility(queues.FlavorFungibility):
    when_can_borrow: Literal["MayStopSearch", "TryNextFlavor", "Borrow"] = "MayStopSearch"  # type: ignore[assignment]
    when_can_preempt: Literal["MayStopSearch", "TryNextFlavor", "Preempt"] = "TryNextFlavor"  # type: ignore[assignment]

    def stored(self, doc: Json) -> Json:
        return {key: "MayStopSearch" if value in ("Borrow", "Preempt") else value for key, value in doc.items()}


class ClusterQueueSpec(queues.ClusterQueueFields):
    cohort: OptionalName | None = None
    flavor_fungibility: FlavorFungibility = field(default_factory=FlavorFungibility)
    admission_checks: queues.NoAdmissionChecks = None

    def faults(self) -> Faults:
        yield from super().faults()
        yield from self.limit_faults("cohort", self.cohort)

    def stored(self, doc: Json) -> Json:
        return _without(doc, "cohort", "admissionChecks") | ({"cohortName": self.cohort} if self.cohort else {})


class QueueStatus(queues.QueueStatus):
    def stored(self, doc: Json) -> Json:
        return _renamed(_without(doc, "flavors", "pendingWorkloadsStatus"), "flavorUsage", "flavorsUsage")


class ClusterQueue(Resource, kw_only=True):
    metadata: QueueMeta
    spec: ClusterQueueSpec = field(default_factory=ClusterQueueSpec)
    status: QueueStatus | None = None


class LocalQueue(Resource, kw_only=True):
    spec: queues.LocalQueueSpec
    status: QueueStatus | None = None


class WorkloadSpec(workload.WorkloadFields):
    priority_class_name: OptionalName | None = None
    priority_class_source: (
        Literal["kueue.x-k8s.io/workloadpriorityclass", "scheduling.k8s.io/priorityclass", ""] | None
    ) = None

    def faults(self) -> Faults:
        yield from super().faults()
        if self.priority_class_name and self.priority is None:
            yield Cause("priority", "is required with priorityClassName; set it to the class's value")

    def stored(self, doc: Json) -> Json:
        doc = _without(doc, "priorityClassName", "priorityClassSource")
        if self.priority_class_name:
            # With no source, v1beta1 looks the name up among the pods' PriorityClasses.
            group = (self.priority_class_source or "scheduling.k8s.io").partition("/")[0]
            kind = workload.PRIORITY_KINDS[group]
            doc["priorityClassRef"] = {"group": group, "kind": kind, "name": self.priority_class_name}
        return doc


class Domain(Model):
    values: list[str]
    count: Positive


class TopologyAssignment(Model):
    levels: workload.Levels
    domains: list[Domain]

    def faults(self) -> Faults:
        for index, domain in enumerate(self.domains):
            if len(domain.values) != len(self.levels):
                yield Cause(f"domains[{index}].values", "needs one entry for each of the levels")

    def stored(self, doc: Json) -> Json:
        columns = zip(*(domain.values for domain in self.domains), strict=False)
        only_slice = {
            "domainCount": len(self.domains),
            "valuesPerLevel": [{"individual": {"roots": list(column)}} for column in columns],
            "podCounts": {"individual": [domain.count for domain in self.domains]},
        }
        return {"levels": self.levels, "slices": [only_slice] if self.domains else []}


class PodSetAssignment(workload.PodSetAssignment):
    topology_assignment: TopologyAssignment | None = None  # type: ignore[assignment]


class Admission(Model):
    cluster_queue: Name
    pod_set_assignments: Annotated[list[PodSetAssignment], distinct("name")]


class WorkloadStatus(workload.StatusFields):
    admission: Admission | None = None  # type: ignore[assignment]
    accumulated_past_exexcution_time_seconds: Count | None = None

    def stored(self, doc: Json) -> Json:
        return _renamed(doc, _MISSPELT_TIME, _TIME)


class Workload(Resource, kw_only=True):
    spec: WorkloadSpec
    status: WorkloadStatus | None = None


def served(obj: Json) -> Json:
    """The spec and status of a stored object of any of Kueue's kinds, in v1beta1's words."""
    parts = {key: dict(obj[key]) for key in ("spec", "status") if key in obj}
    spec, status = parts.get("spec", {}), parts.get("status", {})
    if "cohortName" in spec:
        spec["cohort"] = spec.pop("cohortName")
    if reference := spec.pop("priorityClassRef", None):
        spec["priorityClassName"] = reference["name"]
        spec["priorityClassSource"] = f"{reference['group']}/{reference['kind'].lower()}"
    if obj["kind"] == "LocalQueue" and "flavorsUsage" in status:
        status["flavorUsage"] = status.pop("flavorsUsage")
    if _TIME in status:
        status[_MISSPELT_TIME] = status.pop(_TIME)
    if admission := status.get("admission"):
        assignments = [_with_domains(assignment) for assignment in admission["podSetAssignments"]]
        status["admission"] = admission | {"podSetAssignments": assignments}
    return obj | parts


def _with_domains(assignment: Json) -> Json:
    topology = assignment.get("topologyAssignment")
    if not topology:
        return assignment
    domains = []
    for part in topology["slices"]:
        counts = part["podCounts"].get("individual") or [part["podCounts"]["universal"]] * part["domainCount"]
        for index, count in enumerate(counts):
            domains.append({"values": [_value(level, index) for level in part["valuesPerLevel"]], "count": count})
    return assignment | {"topologyAssignment": {"levels": topology["levels"], "domains": domains}}


def _value(level: Json, index: int) -> str:
    if each := level.get("individual"):
        return f"{each.get('prefix', '')}{each['roots'][index]}{each.get('suffix', '')}"
    return str(level["universal"])


def _without(doc: Json, *keys: str) -> Json:
    return {key: value for key, value in doc.items() if key not in keys}


def _renamed(doc: Json, old: str, new: str) -> Json:
    return {new if key == old else key: value for key, value in doc.items()}
