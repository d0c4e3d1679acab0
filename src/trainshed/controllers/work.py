"""The loop that every controller shares: a queue of keys, each reconciled by one worker at a time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable

from trainshed.api.errors import Conflict, Unavailable

log = logging.getLogger(__name__)

WORKERS = 8
LONGEST_BACKOFF = 60.0
TURN = 0.01
"""Seconds that a worker may keep the event loop. Writes to the embedded store never yield it."""


class WorkQueue[K: Hashable]:
    """A key that is added many times is reconciled once. One that fails is tried again, and holds up no other."""

    def __init__(self, reconcile: Callable[[K], Awaitable[None]]) -> None:
        self._reconcile = reconcile
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._active: set[K] = set()
        self._failures: dict[K, int] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}

    def add(self, key: K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._active:
                self._ready.put_nowait(key)

    def add_after(self, key: K, seconds: float) -> None:
        """Add the key later. Of several such times, the earliest stands."""
        loop = asyncio.get_running_loop()
        when = loop.time() + seconds
        if timer := self._timers.get(key):
            if timer.when() <= when:
                return
            timer.cancel()
        self._timers[key] = loop.call_at(when, self._ring, key)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(self._work())

    def _ring(self, key: K) -> None:
        del self._timers[key]
        self.add(key)

    async def _work(self) -> None:
        turn_ends = 0.0
        while True:
            if not self._ready.empty() and time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + TURN
            key = await self._ready.get()
            self._wanted.remove(key)
            self._active.add(key)
            try:
                await self._reconcile(key)
                self._failures.pop(key, None)
            except Exception as error:
                failures = self._failures[key] = self._failures.get(key, 0) + 1
                if isinstance(error, Unavailable):
                    log.warning("could not reconcile %s: %s", key, error)
                elif not isinstance(error, Conflict):
                    log.exception("could not reconcile %s", key)
                self.add_after(key, min(0.05 * 2 ** min(failures, 20), LONGEST_BACKOFF))
            finally:
                self._active.remove(key)
                if key in self._wanted:
                    self._ready.put_nowait(key)
