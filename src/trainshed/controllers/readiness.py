"""Kueue's `waitForPodsReady.blockAdmission`: other controllers' Workloads start one at a time.

They get quota but no nodes, so two that start together could each take half of what both need. Our own jobs cannot.
"""

import contextlib
from collections.abc import Callable, Iterator

from trainshed.api.kinds import WORKLOAD
from trainshed.cluster.interface import Cluster, Key
from trainshed.translate import workloads
from trainshed.translate.setup import UNREADABLE


class ReadinessGate:
    def __init__(self, cluster: Cluster, resume: Callable[[str], None]) -> None:
        self._cluster, self._resume = cluster, resume
        self._starting: set[Key] = set()
        self._writing: Key | None = None
        self._parked: dict[str, None] = {}
        cluster.subscribe(WORKLOAD, lambda change: self._review(Key.of(WORKLOAD, change.obj)))

    @contextlib.contextmanager
    def turn(self, key: Key, uid: str) -> Iterator[bool]:
        """Whether the admission may be written now. If not, `resume` is called when it may."""
        if self._writing or self._starting - {key}:
            self._parked[uid] = None
            yield False
            return
        self._writing = key
        try:
            yield True
        finally:
            self._writing = None
            self._review(key)

    def _review(self, key: Key) -> None:
        self._starting.discard(key)
        workload = self._cluster.get(WORKLOAD, key.name, key.namespace)
        with contextlib.suppress(*UNREADABLE):  # The admission controller reports it.
            if workload and workloads.awaits_pods(workload):
                self._starting.add(key)
        if not self._starting and not self._writing:
            parked, self._parked = self._parked, {}
            for uid in parked:
                self._resume(uid)
