"""What differs between the places where pods run."""

from collections.abc import Callable
from typing import Protocol

from trainshed.api.objects import Json
from trainshed.api.placement import Place


class Site(Protocol):
    def ports(self, known: dict[str, int]) -> Callable[[str, int], int] | None:
        """How an attempt's pods get their ports, or None where each pod has a network of its own.

        The function answers from `known`, and adds to it each port that it picks.
        """

    def bind(self, pod: Json, place: Place) -> Json:
        """The pod, tied to its node and GPUs."""

    def start_deadline(self, pod: Json) -> float | None:
        """When to give up on a pod that is waiting to start, if it is, and if ever."""

    def is_lost(self, node: str) -> bool:
        """Whether nothing more will be heard of the pods on that node."""

    async def stop(self, pod: Json, grace: int) -> float | None:
        """Send SIGTERM now and SIGKILL after the grace. Returns when to ask again if the pod has not ended by then.

        A site that gives up on a pod takes the label `keys.JOB_UID` off it. From then on it is no part of its gang,
        and counts against its node as anybody else's pod does.
        """
