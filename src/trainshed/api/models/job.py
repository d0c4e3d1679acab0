"""What every kind of job shares: limits, and what may be edited after submission."""

from typing import Annotated

from msgspec import Meta

from trainshed.api import keys
from trainshed.api.changes import frozen
from trainshed.api.errors import Cause
from trainshed.api.model import Faults, checked
from trainshed.api.models.extensions import JOB_LABELS
from trainshed.api.objects import Json, annotations_of, dig, labels_of, true_condition

MOST_PODS = 100_000
"""Kubernetes' own limit for an indexed Job."""

PodCount = Annotated[int, Meta(ge=1, le=MOST_PODS)]
PodCountOrNone = Annotated[int, Meta(ge=0, le=MOST_PODS)]

SUBMITTED = "once the job is submitted; delete the job and submit it again"
SCHEDULING_FIELDS = ("metadata", "nodeSelector", "affinity", "tolerations", "schedulingGates")
"""The parts of a pod template that may be edited while its job is suspended."""
UNLESS_SUSPENDED = "unless the job is suspended and its pods have stopped; suspend it first"


def managed_by(*controllers: str) -> Meta:
    """We stand in for a kind's own controller, and for no other."""

    def check(manager: str) -> Faults:
        if manager == "kueue.x-k8s.io/multikueue":
            yield Cause("", "MultiKueue is not supported; remove this field")
        elif manager not in controllers:
            yield Cause("", f'"{manager}" would never run the job here; remove this field')

    return checked(check)


def has_active_pods(job: Json) -> bool:
    status = job.get("status") or {}
    groups = (status, *status.get("jobsStatus", ()), *status.get("replicaStatuses", {}).values())
    return any(isinstance(group, dict) and group.get("active") for group in groups)


def is_suspended(job: Json) -> bool:
    return bool(dig(job, "spec", "suspend") or dig(job, "spec", "runPolicy", "suspend"))


def metadata_edit_faults(new: Json, old: Json) -> Faults:
    waits = true_condition(old, "Suspended") and not has_active_pods(old)
    for key in () if _is_at_rest(old) else (keys.MAX_EXEC_TIME,) if waits else JOB_LABELS:
        if labels_of(new).get(key) != labels_of(old).get(key):
            yield Cause(f"metadata.labels[{key}]", f"is immutable {UNLESS_SUSPENDED}")
    for key in (keys.NUM_PROC_PER_NODE, keys.MPI_VERSION):
        if annotations_of(new).get(key) != annotations_of(old).get(key):
            yield Cause(f"metadata.annotations[{key}]", f"is immutable {SUBMITTED}")


def edit_faults(new: Json, old: Json) -> Faults:
    """For the kinds that hold their own pod templates."""
    yield from metadata_edit_faults(new, old)
    editable = ("suspend", "ttlSecondsAfterFinished", *(SCHEDULING_FIELDS if _is_at_rest(old) else ()))
    yield from frozen(new, old, "spec", SUBMITTED, but=editable)


def _is_at_rest(job: Json) -> bool:
    return is_suspended(job) and not has_active_pods(job)
