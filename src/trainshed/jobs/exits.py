"""How a pod ended, read from its status."""

import math
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from trainshed.api import keys
from trainshed.api.objects import Json, annotations_of, condition, dig, is_deleting, seconds_of, true_condition
from trainshed.api.pods import has_ended


class Retry(Enum):
    NEVER = "Never"
    COUNTED = "Counted"
    """The gang restarts if it has a retry left."""
    FREE = "Free"


class Ruling(NamedTuple):
    retry: Retry
    reason: str
    """For the job's `Failed` condition, should the job end here."""


class Exit(NamedTuple):
    pod: Json
    at: float
    """Infinite where the status gives no time, so that a pod with an exit code is named before one without."""
    codes: dict[str, int]
    """The containers that failed, in the order of failing."""
    succeeded: bool = False

    @property
    def code(self) -> int | None:
        return next(iter(self.codes.values()), None)

    @property
    def is_disruption(self) -> bool:
        """Whether the cluster took the pod away. A kubelet's eviction may be the pod's own doing, and would recur."""
        disruption = true_condition(self.pod, "DisruptionTarget")
        return disruption is not None and disruption.get("reason") != "TerminationByKubelet"


def phase_of(pod: Json) -> str:
    return str(dig(pod, "status", "phase", default="Pending"))


def is_ready(pod: Json) -> bool:
    ready = condition(pod, "Ready")
    return phase_of(pod) == "Running" and (ready is None or ready["status"] == "True")


def exit_of(pod: Json) -> Exit | None:
    """None while the pod may yet succeed. One failed container is enough, even if others run on."""
    ends = sorted(_terminations(pod), key=lambda end: _finished_at(end[1]))
    if failed := [(name, end) for name, end in ends if end["exitCode"]]:
        return Exit(pod, _finished_at(failed[0][1]), {name: end["exitCode"] for name, end in failed})
    ended = has_ended(pod)
    at = _finished_at(ends[-1][1]) if ends and ended else math.inf
    if is_deleting(pod) and at >= (asked := _deletion_asked_at(pod)):
        return Exit(pod, asked, {})
    # A script that saves and exits 0 when told to stop has not finished. The embedded node knows whether its
    # signal arrived, and reports such a pod as Failed by itself.
    told = true_condition(pod, "DisruptionTarget") or keys.NOTICE in annotations_of(pod)
    return Exit(pod, at, {}, succeeded=phase_of(pod) == "Succeeded" and not told) if ended else None


def _terminations(pod: Json) -> Iterable[tuple[str, Json]]:
    # Sidecars are restarted, and killed when the pod ends: their codes say nothing of the job.
    sidecars = {c["name"] for c in dig(pod, "spec", "initContainers", default=()) if c.get("restartPolicy") == "Always"}
    for group in ("initContainerStatuses", "containerStatuses"):
        for status in dig(pod, "status", group, default=()):
            if status["name"] not in sidecars and (end := dig(status, "state", "terminated")):
                yield status["name"], end


def _finished_at(end: Json) -> float:
    return seconds_of(end["finishedAt"]) if end.get("finishedAt") else math.inf


def _deletion_asked_at(pod: Json) -> float:
    # Kubernetes stamps the end of the grace period, not the request.
    grace: int = dig(pod, "metadata", "deletionGracePeriodSeconds", default=0)
    return seconds_of(pod["metadata"]["deletionTimestamp"]) - grace
