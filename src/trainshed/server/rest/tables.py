"""The columns that `kubectl get` shows for each kind."""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from trainshed.api import duration, keys, kinds
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, annotations_of, condition, dig, is_deleting, labels_of, seconds_of, uid_of
from trainshed.api.record import record_of
from trainshed.cluster.interface import Cluster


class _Column(NamedTuple):
    name: str
    cell: Callable[[Json], Any]
    type: str = "string"
    wide: bool = False
    of_workload: bool = False
    """The cell is read from the job's Workload."""


def definitions(kind: Kind) -> list[Json]:
    return [
        {"name": c.name, "type": c.type, "format": "name" * (c is _NAME), "description": "", "priority": int(c.wide)}
        for c in _COLUMNS.get(kind, (_NAME, _AGE))
    ]


def cells(kind: Kind, obj: Json, cluster: Cluster) -> list[Any]:
    workload = next(iter(cluster.owned_by(uid_of(obj), kinds.WORKLOAD)), {})
    return [column.cell(workload if column.of_workload else obj) for column in _COLUMNS.get(kind, (_NAME, _AGE))]


def _at(*path: str, default: Any = "") -> Callable[[Json], Any]:
    return lambda obj: dig(obj, *path, default=default)


def _count(name: str, *path: str, wide: bool = False) -> _Column:
    return _Column(name, _at(*path, default=0), "integer", wide)


def _truth(kind: str) -> _Column:
    return _Column(kind, lambda obj: (condition(obj, kind) or {}).get("status", ""))


def _label(key: str) -> Callable[[Json], Any]:
    return lambda obj: labels_of(obj).get(key, "")


def _age(stamp: str) -> str:
    """The two largest units are enough."""
    return "".join(re.findall(r"\d+\D", duration.render(int(time.time() - seconds_of(stamp))))[:2])


def _phase(default: str) -> _Column:
    return _Column("Status", lambda o: "Terminating" if is_deleting(o) else dig(o, "status", "phase", default=default))


def _node_status(node: Json) -> str:
    ready = "Ready" if _truth("Ready").cell(node) == "True" else "NotReady"
    return ready + (",SchedulingDisabled" if dig(node, "spec", "unschedulable") else "")


def _involved(event: Json) -> str:
    return "/".join(dig(event, "involvedObject", field, default="") for field in ("kind", "name")).lower()


_NAME = _Column("Name", _at("metadata", "name"))
_AGE = _Column("Age", lambda obj: _age(obj["metadata"]["creationTimestamp"]))
_DATA = _Column("Data", lambda obj: len(obj.get("data") or ()) + len(obj.get("binaryData") or ()), "integer")
_VALUE = _count("Value", "value")
_PENDING = _count("Pending Workloads", "status", "pendingWorkloads")
_ADMITTED = _count("Admitted Workloads", "status", "admittedWorkloads")
_RUNTIME = (_NAME, _Column("Framework", _label(keys.FRAMEWORK)), _AGE)
_JOB = (
    _NAME,
    _Column("State", lambda workload: record_of(workload).state, of_workload=True),
    _Column("Queue", _at("spec", "queueName"), of_workload=True),
    _AGE,
    _Column("Owner", lambda job: annotations_of(job).get(keys.OWNER, ""), wide=True),
    _Column("Preemptions", lambda workload: record_of(workload).preemptions, "integer", wide=True, of_workload=True),
)

_COLUMNS: dict[Kind, tuple[_Column, ...]] = {
    **dict.fromkeys(kinds.JOB_KINDS, _JOB),
    kinds.TRAINING_RUNTIME: _RUNTIME,
    kinds.CLUSTER_TRAINING_RUNTIME: _RUNTIME,
    kinds.CLUSTER_QUEUE: (
        _NAME,
        _Column("Cohort", _at("spec", "cohortName")),
        _Column("Strategy", _at("spec", "queueingStrategy"), wide=True),
        _PENDING,
        _ADMITTED._replace(wide=True),
    ),
    kinds.LOCAL_QUEUE: (_NAME, _Column("ClusterQueue", _at("spec", "clusterQueue")), _PENDING, _ADMITTED),
    kinds.COHORT: (_NAME, _Column("Parent", _at("spec", "parentName")), _AGE),
    kinds.WORKLOAD: (
        _NAME,
        _Column("Queue", _at("spec", "queueName")),
        _Column("Reserved in", _at("status", "admission", "clusterQueue")),
        _truth("Admitted"),
        _truth("Finished"),
        _AGE,
    ),
    kinds.WORKLOAD_PRIORITY_CLASS: (_NAME, _VALUE),
    kinds.PRIORITY_CLASS: (
        _NAME,
        _VALUE,
        _Column("Global-Default", _at("globalDefault", default=False), "boolean"),
        _AGE,
    ),
    kinds.NAMESPACE: (_NAME, _phase("Active"), _AGE),
    kinds.NODE: (
        _NAME,
        _Column("Status", _node_status),
        _Column("GPUs", _at("status", "allocatable", keys.GPU, default="0")),
        _Column("CPUs", _at("status", "allocatable", "cpu")),
        _Column("Memory", _at("status", "allocatable", "memory")),
        _AGE,
    ),
    kinds.POD: (
        _NAME,
        _phase("Pending"),
        _Column("Rank", _label(keys.RANK)),
        _Column("Attempt", _label(keys.ATTEMPT)),
        _AGE,
        _Column("Node", _at("spec", "nodeName"), wide=True),
        _Column("GPUs", lambda pod: annotations_of(pod).get(keys.DEVICES, ""), wide=True),
    ),
    kinds.CONFIG_MAP: (_NAME, _DATA, _AGE),
    kinds.SECRET: (_NAME, _Column("Type", _at("type", default="Opaque")), _DATA, _AGE),
    kinds.EVENT: (
        _Column("Last Seen", lambda event: _age(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])),
        _Column("Type", _at("type")),
        _Column("Reason", _at("reason")),
        _Column("Object", _involved),
        _Column("Message", _at("message")),
        _NAME._replace(wide=True),
    ),
}
