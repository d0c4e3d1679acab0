"""The status of ClusterQueues, LocalQueues and Cohorts, as Kueue writes it."""

from collections.abc import Mapping

from trainshed.api import quantity
from trainshed.api.objects import Json, dig, timestamp, with_condition, with_status
from trainshed.scheduler.reasons import QueueInactive
from trainshed.scheduler.reports import ClusterQueueStatus, LocalQueueStatus
from trainshed.scheduler.specs import Cell
from trainshed.translate import words

ACTIVE = "Active"


def cluster_queue(obj: Json, report: ClusterQueueStatus, now: float, *, fair_sharing: bool) -> Json:
    obj = _counted(obj, report, _usage(report.usage, report.borrowed))
    obj = with_status(obj, fairSharing={"weightedShare": report.weighted_share} if fair_sharing else None)
    return _active(obj, report.inactive, now)


def local_queue(obj: Json, report: LocalQueueStatus, now: float) -> Json:
    obj = _counted(obj, report, _usage(report.usage))
    consumed = {resource: _thousandths(amount) for resource, amount in report.consumed.items()}
    if consumed != dig(obj, "status", "fairSharing", "admissionFairSharingStatus", "consumedResources", default={}):
        history = {"consumedResources": consumed, "lastUpdate": timestamp(now)}
        obj = with_status(obj, fairSharing={"weightedShare": 0, "admissionFairSharingStatus": history})
    return _active(obj, report.inactive, now)


def cohort(obj: Json, share: int | None) -> Json:
    if share is None and dig(obj, "status", "fairSharing") is None:
        return obj
    return with_status(obj, fairSharing=None if share is None else {"weightedShare": share})


def unreadable(obj: Json, fault: str, now: float) -> Json:
    return _with_active(obj, False, "Misconfigured", words.unreadable(fault), now)


def _counted(obj: Json, report: ClusterQueueStatus | LocalQueueStatus, usage: list[Json] | None) -> Json:
    # With no admission checks, whatever reserves quota is admitted.
    return with_status(
        obj,
        pendingWorkloads=report.pending,
        reservingWorkloads=report.admitted,
        admittedWorkloads=report.admitted,
        flavorsReservation=usage,
        flavorsUsage=usage,
    )


def _usage(usage: Mapping[Cell, int], borrowed: Mapping[Cell, int] | None = None) -> list[Json] | None:
    flavors: dict[str, list[Json]] = {}
    for cell, amount in usage.items():
        entry = {"name": cell.resource, "total": quantity.render(amount, cell.resource)}
        if borrowed is not None:
            entry["borrowed"] = quantity.render(borrowed.get(cell, 0), cell.resource)
        flavors.setdefault(cell.flavor, []).append(entry)
    return [{"name": flavor, "resources": resources} for flavor, resources in flavors.items()] or None


def _thousandths(amount: int) -> str:
    # Millicores are thousandths too.
    return quantity.render(amount, "cpu")


def _active(obj: Json, inactive: QueueInactive | None, now: float) -> Json:
    if inactive is None:
        return _with_active(obj, True, "Ready", "Can admit new workloads", now)
    return _with_active(obj, False, inactive.why.value, words.inactive(inactive), now)


def _with_active(obj: Json, holds: bool, reason: str, message: str, now: float) -> Json:
    """Clients wait for `observedGeneration` to know that an edit has taken effect."""
    obj = with_condition(obj, ACTIVE, holds, reason, message, now)
    seen = {"observedGeneration": obj["metadata"].get("generation", 1)}
    return with_status(obj, conditions=[c | seen if c["type"] == ACTIVE else c for c in obj["status"]["conditions"]])
