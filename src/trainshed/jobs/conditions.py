"""What the statuses of all kinds have in common."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from trainshed.api.objects import Json, dig, timestamp, with_condition
from trainshed.api.record import Outcome, Record, State
from trainshed.jobs.exits import exit_of
from trainshed.jobs.gang import Gang


class Condition(NamedTuple):
    type: str
    holds: bool
    reason: str
    message: str


def status(gang: Gang, record: Record, pods: list[Json], now: float) -> Json:
    """The job's `.status` in its own kind's words, with our `state` and the job's progress beside them.

    The pods are those of the latest attempt.
    """
    fields = gang.dialect.status(gang, record, pods, now) | {"state": record.state.value}
    fields["trainerStatus"] = record.progress
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def written(job: Json, conditions: list[Condition], now: float) -> list[Json]:
    """These conditions and no others, each with its old transition time if its truth has not changed."""
    for wanted in conditions:
        job = with_condition(job, *wanted, now)
    by_type = {c["type"]: c for c in dig(job, "status", "conditions", default=())}
    return [by_type[wanted.type] for wanted in conditions]


def suspension(record: Record) -> tuple[str, str] | None:
    """The reason and message, if the job has not ended and is neither starting nor running."""
    ending = record.attempts[-1].ending if record.attempts else None
    if record.state is State.HELD:
        return "Held", "The job is held until it is released"
    if record.state is State.QUEUED or (record.state is State.STOPPING and not (ending and ending.final)):
        if ending and ending.outcome is Outcome.PREEMPTED:
            return "Preempted", ending.message or "The job was preempted, and waits in its queue"
        return "Queued", "The job waits in its queue"
    return None


def failure(record: Record, usual_reason: str) -> Condition:
    """The `Failed` condition of a job that failed or was cancelled."""
    result = record.result
    if record.state is State.CANCELLED:
        return Condition("Failed", True, "Cancelled", (result and result.message) or "The job was cancelled")
    if result and result.outcome is Outcome.TIMED_OUT:
        usual_reason = "DeadlineExceeded"
    reason, message = (result.reason, result.message) if result else ("", "")
    return Condition("Failed", True, reason or usual_reason, message or "The job failed")


def count_pods(pods: Iterable[Json], record: Record) -> dict[str, int]:
    """How many are active, have succeeded and have failed. Zeroes are left out."""
    counts = Counter[str]()
    for pod in pods:
        exit = exit_of(pod)
        if exit is None:
            counts["active"] += 1
        elif exit.succeeded:
            counts["succeeded"] += 1
        elif has_failed(record):
            counts["failed"] += 1
    return dict(counts)


def has_failed(record: Record) -> bool:
    """Whether the latest attempt's dead pods are failures, rather than pods that we stopped for another reason."""
    ending = record.attempts[-1].ending if record.attempts else None
    return ending is None or ending.outcome in (Outcome.FAILED, Outcome.LOST, Outcome.TIMED_OUT)


def end_time(job: Json, record: Record, now: float) -> str:
    return str(dig(job, "status", "completionTime") or timestamp(record.result.at if record.result else now))
