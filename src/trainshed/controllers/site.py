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

    async def stop(self, pod: Json, grace: int) -> None:
        """Send SIGTERM now and SIGKILL after the grace. Asking again changes nothing."""
