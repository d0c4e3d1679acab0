"""Amounts, lists and names as a researcher would say them."""

from collections.abc import Iterable

from trainshed.api import duration, keys, quantity
from trainshed.api.objects import Json, labels_of, name_of
from trainshed.scheduler.reasons import Inactivity, QueueInactive
from trainshed.scheduler.specs import Amounts

LISTED = 4
"""A list in a sentence is cut to this length."""

_NOUNS = {keys.GPU: "GPU", "cpu": "CPU", "pods": "pod"}


def job_name(workload: Json) -> str:
    return labels_of(workload).get(keys.JOB_NAME) or name_of(workload)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def figure(value: int, resource: str) -> str:
    """Without its noun: `4`, `0.5`, `15.6Gi`."""
    if resource == "cpu":
        return f"{value / 1000:.3f}".rstrip("0").rstrip(".")
    if not quantity.is_bytes(resource):
        return str(value)
    exact = quantity.render(value, resource)
    power = min(max(value.bit_length() - 1, 0) // 10, 6)
    return exact if len(exact) <= 6 else f"{value / 1024**power:.1f}{' KMGTPE'[power]}i"


def plural(resource: str) -> str:
    return f"{_NOUNS[resource]}s" if resource in _NOUNS else resource


def amount(value: int, resource: str) -> str:
    number = figure(value, resource)
    if resource in _NOUNS:
        return f"{number} {_NOUNS[resource] if number == '1' else plural(resource)}"
    return f"{number} of {resource}"


def amounts(request: Amounts) -> str:
    """GPUs first."""
    resources = sorted((r for r in request if request[r] and r != "pods"), key=lambda r: (r != keys.GPU, r))
    return listed(amount(request[resource], resource) for resource in resources)


def listed(items: Iterable[str], total: int = 0) -> str:
    """`a, b and c`. `total` is how many there are, if the items are only the first of them."""
    shown = list(items)
    total = max(total, len(shown))
    if total > min(len(shown), LISTED):
        shown = [*shown[:LISTED], f"{total - min(len(shown), LISTED)} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def unreadable(fault: str) -> str:
    return f"Set aside until it is corrected, because it cannot be read: {fault}"


def out_of_time(limit: int) -> str:
    return f"It reached its time limit of {duration.render(limit)}."


def inactive(reason: QueueInactive) -> str:
    missing = listed(reason.missing)
    problem = {
        Inactivity.STOPPED: "is stopped",
        Inactivity.TERMINATING: "is being deleted",
        Inactivity.FLAVOR_NOT_FOUND: f"lists a ResourceFlavor that does not exist: {missing}",
        Inactivity.TOPOLOGY_NOT_FOUND: f"has a flavor whose Topology does not exist: {missing}",
        Inactivity.COHORT_CYCLE: "is in a cohort that is its own ancestor",
        Inactivity.CLUSTER_QUEUE_INACTIVE: "points to a ClusterQueue that is not active",
        Inactivity.CLUSTER_QUEUE_MISSING: f"points to a ClusterQueue that does not exist: {missing}",
    }[reason.why]
    return f"{'LocalQueue' if reason.local else 'Queue'} {reason.queue} {problem}."
