"""A Workload's status as Kueue writes it. Each function that returns a document is one step in a Workload's life."""

import math

from trainshed.api import keys, quantity
from trainshed.api.objects import (
    Json,
    condition,
    dig,
    seconds_of,
    timestamp,
    true_condition,
    with_condition,
    with_status,
)

QUOTA_RESERVED = "QuotaReserved"
ADMITTED = "Admitted"
EVICTED = "Evicted"
PREEMPTED = "Preempted"
REQUEUED = "Requeued"
PODS_READY = "PodsReady"
FINISHED = "Finished"
DEACTIVATION_TARGET = "DeactivationTarget"
"""`spec.active` is about to be set to false. Status and spec cannot change in one write."""
MAKING_ROOM = "trainshed.dev/MakingRoom"
"""On a victim that is stopping. Its message is the preemptor's uid, so the room stays promised across a restart."""

# Reasons of the Evicted condition. Preempted is one too.
DEACTIVATED = "Deactivated"
TIMED_OUT = "DeactivatedDueToMaximumExecutionTimeExceeded"
REQUEUED_TOO_OFTEN = "DeactivatedDueToRequeuingLimitExceeded"
PODS_READY_TIMEOUT = "PodsReadyTimeout"
CLUSTER_QUEUE_STOPPED = "ClusterQueueStopped"
LOCAL_QUEUE_STOPPED = "LocalQueueStopped"
NODE_FAILURES = "NodeFailures"

_RETRY = "Retry"
_LONGEST_MESSAGE = 32_768
"""The CRD refuses a longer one."""

_RETURNS = {
    DEACTIVATED: ("Reactivated", "The workload was reactivated"),
    CLUSTER_QUEUE_STOPPED: ("ClusterQueueRestarted", "The ClusterQueue was restarted"),
    LOCAL_QUEUE_STOPPED: ("LocalQueueRestarted", "The LocalQueue was restarted"),
}


def admission_of(workload: Json) -> Json | None:
    admission: Json | None = dig(workload, "status", "admission")
    return admission


def gpus_in(admission: Json) -> int:
    amounts = (dig(entry, "resourceUsage", keys.GPU, default=0) for entry in admission["podSetAssignments"])
    return sum(quantity.parse(amount, keys.GPU) for amount in amounts)


def is_active(workload: Json) -> bool:
    return bool(dig(workload, "spec", "active", default=True))


def since(workload: Json, kind: str) -> float | None:
    """When a condition became true, if it is."""
    stamp = (true_condition(workload, kind) or {}).get("lastTransitionTime")
    return seconds_of(stamp) if stamp else None


def message_of(workload: Json, kind: str) -> str:
    """Others write conditions too, and may leave out all but the type and the status."""
    return (condition(workload, kind) or {}).get("message") or ""


def eviction_reason(workload: Json) -> str | None:
    """Why it was last evicted, until it is admitted again."""
    found = true_condition(workload, EVICTED)
    return found.get("reason") or EVICTED if found else None


def requeue_time(workload: Json) -> float | None:
    stamp = dig(workload, "status", "requeueState", "requeueAt")
    return seconds_of(stamp) if stamp else None


def requeue_count(workload: Json) -> int:
    return int(dig(workload, "status", "requeueState", "count", default=0))


def past_execution_time(workload: Json) -> int:
    return int(dig(workload, "status", "accumulatedPastExecutionTimeSeconds", default=0))


def preemptor_of(workload: Json) -> str | None:
    return message_of(workload, MAKING_ROOM) or None


def without(workload: Json, kind: str) -> Json:
    if condition(workload, kind) is None:
        return workload
    return with_status(workload, conditions=[c for c in workload["status"]["conditions"] if c["type"] != kind])


def waiting(workload: Json, reason: str, message: str, now: float) -> Json:
    workload = with_condition(workload, QUOTA_RESERVED, False, reason, message[:_LONGEST_MESSAGE], now)
    return with_condition(workload, ADMITTED, False, "NoReservation", "The workload has no reservation", now)


def admitted(workload: Json, admission: Json, now: float) -> Json:
    """With no admission checks, reserving quota and being admitted are one step."""
    workload = with_status(without(requeued(workload, now), MAKING_ROOM), admission=admission, resourceRequests=None)
    queue = admission["clusterQueue"]
    workload = with_condition(workload, QUOTA_RESERVED, True, QUOTA_RESERVED, f"Quota reserved in {queue}", now)
    workload = with_condition(workload, ADMITTED, True, ADMITTED, "The workload is admitted", now)
    for kind in (EVICTED, PREEMPTED):
        if true_condition(workload, kind):
            message = f"Previously: {message_of(workload, kind)}"[:_LONGEST_MESSAGE]
            workload = with_condition(workload, kind, False, QUOTA_RESERVED, message, now)
    return workload


def evicted(workload: Json, reason: str, message: str, now: float, cause: str = "") -> Json:
    """The first half of an eviction. The admission stays until the Workload's owner has stopped the pods."""
    if true_condition(workload, EVICTED):
        return with_condition(workload, EVICTED, True, reason, message[:_LONGEST_MESSAGE], now)
    # Kueue spells "Deactivated, because of X" as one reason in the condition and as two fields in the counts.
    plain, _, due_to = reason.partition("DueTo")
    counts = {
        (entry["reason"], entry.get("underlyingCause", "")): entry["count"]
        for entry in dig(workload, "status", "schedulingStats", "evictions", default=())
    }
    key = (plain, due_to or cause)
    counts[key] = counts.get(key, 0) + 1
    evictions = [{"reason": r, "underlyingCause": c, "count": count} for (r, c), count in counts.items()]
    workload = with_status(workload, schedulingStats={"evictions": evictions})
    return with_condition(workload, EVICTED, True, reason, message[:_LONGEST_MESSAGE], now)


def preempted(workload: Json, preemptor: str, rule: str, message: str, now: float) -> Json:
    workload = evicted(workload, PREEMPTED, message, now)
    workload = with_condition(workload, MAKING_ROOM, True, "ForWorkload", preemptor, now)
    return with_condition(workload, PREEMPTED, True, rule, message[:_LONGEST_MESSAGE], now)


def deactivating(workload: Json, reason: str, message: str, now: float) -> Json:
    """Evict it for good. The reason is written before `spec.active`, so that nobody takes this for a hold."""
    workload = with_status(workload, requeueState=None)
    if reason == TIMED_OUT:
        workload = with_status(workload, accumulatedPastExecutionTimeSeconds=None)
    workload = evicted(workload, reason, message, now)
    return with_condition(workload, DEACTIVATION_TARGET, True, reason.partition("DueTo")[2], message, now)


def backed_off(workload: Json, until: float) -> Json:
    # Timestamps hold whole seconds, and rounding down would let it back in early.
    state = {"count": requeue_count(workload) + 1, "requeueAt": timestamp(math.ceil(until))}
    return with_status(workload, requeueState=state)


def released(workload: Json, now: float, requeue_at: float | None = None, *, gone_at: float | None = None) -> Json:
    """Give the admission back once the pods are gone: after an eviction, or to retry, not before `requeue_at`."""
    if admission_of(workload) is None:
        return workload
    reason = eviction_reason(workload) or _RETRY
    message = "The gang will start again" if reason == _RETRY else message_of(workload, EVICTED)
    ran = past_execution_time(workload) + max(0, int((gone_at or now) - (since(workload, ADMITTED) or now)))
    workload = with_status(
        without(workload, MAKING_ROOM),
        admission=None,
        # The next attempt starts every pod again, those that had finished too.
        reclaimablePods=None,
        # As in Kueue, whoever reactivates a Workload that ran out of time grants it the whole limit anew.
        accumulatedPastExecutionTimeSeconds=None if reason == TIMED_OUT else ran,
    )
    if requeue_at is not None:
        workload = backed_off(workload, requeue_at)
    at_once = reason in (PREEMPTED, NODE_FAILURES, _RETRY) and requeue_time(workload) is None
    workload = with_condition(workload, REQUEUED, at_once, reason, message, now)
    return waiting(workload, "PendingEvaluation", message, now)


def requeued(workload: Json, now: float) -> Json:
    """Whatever kept an evicted Workload out of its queue is over."""
    if requeue_time(workload) is not None:
        workload = with_status(workload, requeueState={"count": requeue_count(workload)})
    held = condition(workload, REQUEUED)
    if held is None or held["status"] == "True":
        return workload
    cause = (held.get("reason") or "").partition("DueTo")[0]
    reason, message = _RETURNS.get(cause, ("BackoffFinished", "The workload's back-off is over"))
    return with_condition(workload, REQUEUED, True, reason, message, now)


def finished(workload: Json, succeeded: bool, message: str, now: float) -> Json:
    """Frees the quota. The admission and the other conditions stay as they were."""
    reason = "Succeeded" if succeeded else "Failed"
    return with_condition(workload, FINISHED, True, reason, message[:_LONGEST_MESSAGE], now)
