"""Gangs that were given their places and could not start: what to say, how long to wait, and where not to go."""

from collections.abc import Iterable
from itertools import takewhile

from trainshed.api.objects import Json, condition, dig
from trainshed.api.record import Ending, Outcome, Record

STALLED = "StartFailed"
FIRST_BACKOFF, LONGEST_BACKOFF = 5.0, 600.0
MOST_IN_A_ROW = 50
"""Then the job fails. Each attempt adds to its record, and Kubernetes limits the size of that."""
MEMORY = 1800.0
"""Seconds for which a gang keeps away from a node on which it could not start."""
LONGEST_CAUSE = 600


def ending(record: Record, pod: str, cause: str, nodes: Iterable[str], now: float) -> Ending:
    """For the record's current attempt."""
    final = len(_in_a_row(record)) + 1 >= MOST_IN_A_ROW
    outcome, message = Outcome.FAILED if final else Outcome.WITHDRAWN, cause[:LONGEST_CAUSE]
    return Ending(outcome, now, message, STALLED, final, pod=pod, nodes=tuple(sorted(set(nodes))))


def cause(pod: Json) -> str:
    """What a pod that has not started is waiting for, in its scheduler's or kubelet's words."""
    if (scheduled := condition(pod, "PodScheduled")) and scheduled["status"] == "False":
        return str(scheduled.get("message") or scheduled.get("reason"))
    statuses = (
        *dig(pod, "status", "initContainerStatuses", default=()),
        *dig(pod, "status", "containerStatuses", default=()),
    )
    for status in statuses:
        if (waiting := dig(status, "state", "waiting")) and waiting.get("message"):
            return f"{waiting.get('reason', 'Waiting')}: {waiting['message']}"
    if not dig(pod, "spec", "nodeName"):
        return "no scheduler has bound it to a node; check its schedulerName and schedulingGates"
    return "its volumes, network or image were not ready; the pod's events say which"


def backoff(record: Record) -> float:
    count = len(_in_a_row(record))
    return min(FIRST_BACKOFF * 2.0 ** (count - 1), LONGEST_BACKOFF) if count else 0.0


def shunned(record: Record, now: float) -> dict[str, float]:
    """The nodes to keep away from, and until when."""
    recent = (stall for stall in reversed(_in_a_row(record)) if stall.at + MEMORY > now)
    return {node: stall.at + MEMORY for stall in recent for node in stall.nodes}


def _in_a_row(record: Record) -> list[Ending]:
    """Since the gang last started, the latest first."""
    endings = (attempt.ending for attempt in reversed(record.attempts) if attempt.ending)
    return list(takewhile(lambda ending: ending.reason == STALLED, endings))
