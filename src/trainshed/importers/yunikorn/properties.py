"""A queue's `properties`: preemption, order and priority."""

from collections.abc import Callable

from trainshed.api import duration, keys
from trainshed.api.model import nearest
from trainshed.api.objects import Json
from trainshed.importers.report import Report
from trainshed.importers.yunikorn.tree import Queue

_POLICY, _DELAY = "preemption.policy", "preemption.delay"
_DEFAULT_DELAY = "30s"
_FOR_EVER = "3650d"

_BY_PRIORITY = "jobs go by their own priority, then by age"
# For each property that has no counterpart: the values that ask for nothing, and what to do about any other.
_LEFT_BEHIND: dict[str, tuple[Callable[[str], bool], str]] = {
    "application.sort.policy": (
        lambda value: value in ("fifo", "stateaware"),
        f'{_BY_PRIORITY}; to keep one user from filling the queue, add a limit for users: ["*"]',
    ),
    "application.sort.priority": (lambda value: value == "enabled", f"{_BY_PRIORITY}; give them all the same one"),
    "priority.policy": (lambda value: value == "default", "priorities are compared across queues; use the same scale"),
    "priority.offset": (lambda value: not value.strip("+-0"), "give the queue's jobs a priority with --priority"),
    "quota.preemption.delay": (lambda _: False, "lowering a quota stops nothing; cancel the jobs that should go"),
    **dict.fromkeys(
        ("application.unschedasks.backoff", "application.unschedasks.backoff.delay"),
        (lambda _: False, "a job that does not fit is tried again when room is freed; nothing to do"),
    ),
}


def preemption(leaf: Queue, enabled: bool) -> tuple[Json, dict[str, str]]:
    """The ClusterQueue's `preemption`, and its annotations."""
    # A fence keeps a queue from preempting outside itself, and no queue preempts its own jobs.
    reclaims = enabled and _value(leaf, _POLICY) != "fence"
    delay = next((value for queue in leaf.lineage() if (value := _value(queue, _DELAY))), _DEFAULT_DELAY)
    annotations = {keys.PREEMPTION_DELAY: delay if _is_delay(delay) else _DEFAULT_DELAY} if reclaims else {}
    if _supplies_no_victims(leaf):
        annotations[keys.MIN_RUN_TIME] = _FOR_EVER
    return {"reclaimWithinCohort": "Any" if reclaims else "Never", "withinClusterQueue": "Never"}, annotations


def review(queue: Queue, report: Report) -> None:
    for key in queue.config.properties:
        if problem := _problem(queue, key, _value(queue, key)):
            report.note(queue.at(f"properties[{key}]"), problem)


def _problem(queue: Queue, key: str, value: str) -> str | None:
    if key in _LEFT_BEHIND:
        asks_nothing, advice = _LEFT_BEHIND[key]
        return None if asks_nothing(value) else f"is not carried over: {advice}"
    if key == _DELAY:
        return None if _is_delay(value) else f"is no duration above 0, so it is {_DEFAULT_DELAY}; write it like 90s"
    if key != _POLICY:
        close = nearest(key, [*_LEFT_BEHIND, _POLICY, _DELAY])
        return "means nothing to YuniKorn or here; " + (f'did you mean "{close}"?' if close else "remove it")
    if value == "fence" and queue.parent and not queue.is_leaf:
        fix = f"to protect another queue's jobs, annotate it with {keys.MIN_RUN_TIME}"
        return f"is not carried over: the queues below take their guarantees back from any borrower; {fix}"
    return None if value in ("default", "fence", "disabled") else "has no effect; use default, fence or disabled"


def _value(queue: Queue, key: str) -> str:
    return str(queue.config.properties.get(key, "")).lower()


def _supplies_no_victims(leaf: Queue) -> bool:
    return next((value for queue in leaf.lineage() if (value := _value(queue, _POLICY))), "") == "disabled"


def _is_delay(text: str) -> bool:
    try:
        return duration.parse(text) > 0
    except ValueError:
        return False
