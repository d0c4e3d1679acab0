"""The other versions that are served: Kueue's v1beta1, and MPIJob's v2beta1.

What is submitted has not been checked yet, so anything that has the wrong type is passed on for validation to name.
"""

from typing import Any

from trainshed.api import keys
from trainshed.api.kinds import (
    CLUSTER_QUEUE,
    LOCAL_QUEUE,
    MPI_JOB,
    PRIORITY_CLASS,
    WORKLOAD,
    WORKLOAD_PRIORITY_CLASS,
    Kind,
)
from trainshed.api.objects import Json, annotations_of, with_annotations

_RENAMED: dict[Kind, dict[str, dict[str, str]]] = {
    CLUSTER_QUEUE: {"spec": {"cohort": "cohortName"}},
    LOCAL_QUEUE: {"status": {"flavorUsage": "flavorsUsage"}},
    WORKLOAD: {"status": {"accumulatedPastExexcutionTimeSeconds": "accumulatedPastExecutionTimeSeconds"}},
}
_OLD_SEARCH_WORDS = (("whenCanBorrow", "Borrow"), ("whenCanPreempt", "Preempt"))
_SOURCES = {kind: f"{kind.group}/{kind.name.lower()}" for kind in (WORKLOAD_PRIORITY_CLASS, PRIORITY_CLASS)}


def stored(kind: Kind, doc: Json, old: Json | None) -> Json:
    version = doc["apiVersion"].rpartition("/")[2]
    doc = doc | {"apiVersion": kind.api_version}
    if version == "v1beta1":
        return _from_v1beta1(kind, doc)
    # The two MPIJobs have different defaults, so a job stays the one that it was submitted as.
    is_v2 = kind is MPI_JOB and (keys.MPI_VERSION in annotations_of(old) if old else version == "v2beta1")
    if is_v2 and isinstance(doc.get("metadata"), dict) and isinstance(annotations_of(doc), dict):
        return with_annotations(doc, {keys.MPI_VERSION: "v2beta1"})
    return doc


def served(kind: Kind, obj: Json, version: str) -> Json:
    if version == kind.versions[0]:
        return obj
    obj = obj | {"apiVersion": f"{kind.group}/{version}"}
    return _to_v1beta1(kind, obj) if version == "v1beta1" else obj


def field_as_written(kind: Kind, version: str, field: str) -> str:
    for part, names in _RENAMED.get(kind, {}).items() if version.endswith("v1beta1") else ():
        for then, now in names.items():
            field = field.replace(f"{part}.{now}", f"{part}.{then}")
    return field


def _from_v1beta1(kind: Kind, doc: Json) -> Json:
    for part, names in _RENAMED.get(kind, {}).items():
        doc = _renamed(doc, part, names)
    if not isinstance(spec := doc.get("spec"), dict):
        return _with_topologies(doc, _sliced)
    spec = dict(spec)
    if kind is CLUSTER_QUEUE:
        if checks := spec.pop("admissionChecks", None):
            spec["admissionChecksStrategy"] = {"admissionChecks": checks}
        if isinstance(search := spec.get("flavorFungibility"), dict):
            spec["flavorFungibility"] = search | {
                k: "MayStopSearch" for k, w in _OLD_SEARCH_WORDS if search.get(k) == w
            }
    if kind is WORKLOAD:
        source, name = spec.pop("priorityClassSource", None), spec.pop("priorityClassName", None)
        if name:
            named = WORKLOAD_PRIORITY_CLASS if source == _SOURCES[WORKLOAD_PRIORITY_CLASS] else PRIORITY_CLASS
            spec["priorityClassRef"] = {"group": named.group, "kind": named.name, "name": name}
    return _with_topologies(doc | {"spec": spec}, _sliced)


def _to_v1beta1(kind: Kind, obj: Json) -> Json:
    for part, names in _RENAMED.get(kind, {}).items():
        obj = _renamed(obj, part, {now: then for then, now in names.items()})
    if kind is WORKLOAD and (reference := obj["spec"].get("priorityClassRef")):
        spec = {key: value for key, value in obj["spec"].items() if key != "priorityClassRef"}
        source = f"{reference['group']}/{reference['kind'].lower()}"
        obj = obj | {"spec": spec | {"priorityClassName": reference["name"], "priorityClassSource": source}}
    return _with_topologies(obj, lambda assigned: {"levels": assigned["levels"], "domains": domains(assigned)})


def _renamed(doc: Json, part: str, names: dict[str, str]) -> Json:
    if not isinstance(fields := doc.get(part), dict):
        return doc
    # An empty `cohort` is how v1beta1 says that there is none.
    return doc | {part: {names.get(k, k): v for k, v in fields.items() if not (k in names and v == "")}}


def _with_topologies(workload: Json, convert: Any) -> Json:
    try:
        admission = workload["status"]["admission"]
        assignments = [
            entry | {"topologyAssignment": convert(entry["topologyAssignment"])}
            if "topologyAssignment" in entry
            else entry
            for entry in admission["podSetAssignments"]
        ]
    except (KeyError, TypeError, IndexError):
        return workload
    return workload | {"status": workload["status"] | {"admission": admission | {"podSetAssignments": assignments}}}


def _sliced(assignment: Json) -> Json:
    return sliced(assignment["levels"], assignment["domains"])


def sliced(levels: list[str], listed: list[Json]) -> Json:
    """A `topologyAssignment`, from its domains: each has `values`, one for each level, and a `count` of pods."""

    def compact(values: list[Any], individual: object) -> Json:
        return {"universal": values[0]} if len(set(values)) == 1 else {"individual": individual}

    columns = [[domain["values"][level] for domain in listed] for level in range(len(levels))]
    counts = [domain["count"] for domain in listed]
    values = [compact(column, {"roots": column}) for column in columns]
    whole = {"domainCount": len(listed), "valuesPerLevel": values, "podCounts": compact(counts, counts)}
    return {"levels": levels, "slices": [whole] if listed else []}


def domains(assignment: Json) -> list[Json]:
    """The reverse of `sliced`."""

    def value(level: Json, index: int) -> str:
        if each := level.get("individual"):
            return str(each.get("prefix", "") + each["roots"][index] + each.get("suffix", ""))
        return str(level["universal"])

    return [
        {
            "values": [value(level, index) for level in part["valuesPerLevel"]],
            "count": part["podCounts"].get("universal") or part["podCounts"]["individual"][index],
        }
        for part in assignment.get("slices") or ()
        for index in range(part["domainCount"])
    ]
