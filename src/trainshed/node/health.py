"""What a running container's probes have found so far."""

import time

from trainshed.node.plan import Container, Probe

EAGER_PERIOD = 1.0
"""Until a container is first ready, other pods may be waiting for it, with their GPUs idle."""


class Health:
    def __init__(self, container: Container) -> None:
        self._container = container
        self.started = container.startup is None
        self.ready = self.started and container.readiness is None
        self.has_failed_to_start = False
        self._was_ready = False
        self._streak = 0
        """Passes in a row or, below zero, failures."""
        self.due = time.monotonic() + (self.probe.delay if self.probe else 0)
        """When the next probe starts or, while one runs, when it times out."""
        self.pid: int | None = None

    @property
    def probe(self) -> Probe | None:
        return self._container.readiness if self.started else self._container.startup

    def record(self, passed: bool) -> None:
        probe = self.probe
        assert probe
        self._streak = max(self._streak, 0) + 1 if passed else min(self._streak, 0) - 1
        wait = probe.period if self._was_ready or not self.started else min(probe.period, EAGER_PERIOD)
        if self._streak <= -probe.failures:
            self.ready, self.has_failed_to_start = False, not self.started
        elif self._streak >= probe.successes and self.started:
            self.ready = self._was_ready = True
        elif self._streak >= probe.successes:
            self.started, self.ready, self._streak, wait = True, self._container.readiness is None, 0, 0
        self.pid, self.due = None, time.monotonic() + wait
