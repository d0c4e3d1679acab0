"""Tells when Workloads come and go so fast that news of them would hold up decisions, and be stale once written."""

from collections.abc import Callable

from trainshed.scheduler import events

BURST, RATE = 200, 10.0
"""It takes so many changes of Workloads, beyond so many a second."""
CALM = 3.0
"""Seconds without a change after which any rush is over."""


class Rush:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._level, self._at = clock, 0.0, clock()

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.WorkloadUpserted | events.GangStopped | events.WorkloadFinished):
            self._level = min(self._drained() + 1, BURST + CALM * RATE)

    @property
    def is_on(self) -> bool:
        return self._drained() > BURST

    def _drained(self) -> float:
        now = self._clock()
        self._level, self._at = max(self._level - abs(now - self._at) * RATE, 0), now
        return self._level
