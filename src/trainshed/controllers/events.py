"""Core v1 Events: what `kubectl describe` shows under an object. They are best effort, and never delay a decision."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from trainshed.api import keys
from trainshed.api.errors import AlreadyExists
from trainshed.api.kinds import BY_NAME, EVENT
from trainshed.api.objects import (
    Json,
    dig,
    name_of,
    namespace_of,
    owner_of,
    reference_to,
    seconds_of,
    timestamp,
    uid_of,
    with_annotations,
)
from trainshed.cluster.interface import Change, Cluster

log = logging.getLogger(__name__)

COMPONENT = "trainshed"
LIFETIME = 3600.0
BACKLOG = 2_000
"""Events waiting to be written. Past this the oldest are dropped."""
KEPT = 10_000
"""Events in the store. Past this the oldest go before their time."""
BURST, RATE = 500, 25.0
"""After a burst of so many writes, so many a second: a flood of events must leave the cluster free for admissions."""
BATCH, PAUSE = 50, 0.1
"""At most this many writes at a stretch, and then this many seconds for repeats to gather."""
LONGEST_MESSAGE = 1024


class _Occurrence(NamedTuple):
    uid: str
    reason: str
    message: str
    warning: bool


class _Repeats(NamedTuple):
    obj: Json
    first: float
    last: float
    times: int


class Recorder:
    """The same reason and message about the same object is one Event with a count, across restarts too."""

    def __init__(self, cluster: Cluster, clock: Callable[[], float] = time.time) -> None:
        self._cluster, self._clock = cluster, clock
        self._backlog: OrderedDict[_Occurrence, _Repeats] = OrderedDict()
        self._stored: OrderedDict[str, Json] = OrderedDict()
        """Our events by uid, the one that expires first at the front."""
        self._dropped = 0
        self._rested_at = 0.0
        """When the writes so far will have been paid for at the steady rate."""
        self._wake = asyncio.Event()
        cluster.subscribe(EVENT, self._on_event)
        self._stored = OrderedDict(sorted(self._stored.items(), key=lambda item: item[1]["lastTimestamp"]))

    def record(self, obj: Json, reason: str, message: str, *, warning: bool = False) -> None:
        now = self._clock()
        occurrence = _Occurrence(uid_of(obj), reason, message[:LONGEST_MESSAGE], warning)
        earlier = self._backlog.get(occurrence) or _Repeats(obj, now, now, 0)
        self._backlog[occurrence] = _Repeats(obj, earlier.first, now, earlier.times + 1)
        if len(self._backlog) > BACKLOG:
            self._backlog.popitem(last=False)
            self._dropped += 1
        self._wake.set()

    async def run(self) -> NoReturn:
        while True:
            if not self._backlog:
                if self._dropped:
                    log.warning("%d events came faster than they could be written, and were dropped", self._dropped)
                    self._dropped = 0
                self._wake.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._until_expiry()):
                        await self._wake.wait()
            try:
                await self._write_batch()
            except Exception as error:  # No event is worth stopping the other controllers for.
                log.warning("could not write an event: %s", error)
            await asyncio.sleep(max(PAUSE, self._rested_at - self._clock() - BURST / RATE))

    def _on_event(self, change: Change) -> None:
        event = change.obj
        self._stored.pop(uid_of(event), None)
        if not change.deleted and dig(event, "source", "component") == COMPONENT and event.get("lastTimestamp"):
            self._stored[uid_of(event)] = event

    def _until_expiry(self) -> float | None:
        if len(self._stored) > KEPT:
            return 0
        oldest = next(iter(self._stored.values()), None)
        return max(0, seconds_of(oldest["lastTimestamp"]) + LIFETIME - self._clock()) if oldest else None

    async def _write_batch(self) -> None:
        for _ in range(min(BATCH, len(self._backlog))):
            await self._write(*self._backlog.popitem(last=False))
        for _ in range(2 * BATCH):
            if self._until_expiry() != 0:
                break
            await self._cluster.delete(EVENT, self._stored.popitem(last=False)[1])

    async def _write(self, occurrence: _Occurrence, repeats: _Repeats) -> None:
        obj = repeats.obj
        current = self._cluster.get(BY_NAME[obj["kind"]], name_of(obj), namespace_of(obj))
        if current is None or uid_of(current) != occurrence.uid:
            return  # Nothing would be left to take the event with it.
        self._rested_at = max(self._rested_at, self._clock()) + 1 / RATE
        digest = hashlib.blake2b("\0".join(map(str, occurrence)).encode(), digest_size=8).hexdigest()
        name, namespace = f"{name_of(obj)[:200].rstrip('.-')}.{digest}", namespace_of(obj) or "default"
        latest = {"lastTimestamp": timestamp(repeats.last)}
        if event := self._cluster.get(EVENT, name, namespace):
            await self._cluster.modify(EVENT, event, lambda e: e | latest | {"count": e["count"] + repeats.times})
            return
        owner = reference_to(obj)
        involved = {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
        event = {
            "apiVersion": EVENT.api_version,
            "kind": EVENT.name,
            "metadata": {"name": name, "namespace": namespace, "ownerReferences": [owner]},
            "involvedObject": involved | ({"namespace": namespace} if namespace_of(obj) else {}),
            "type": "Warning" if occurrence.warning else "Normal",
            "reason": occurrence.reason,
            "message": occurrence.message,
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "firstTimestamp": timestamp(repeats.first),
            "count": repeats.times,
        }
        if user := owner_of(obj):
            event = with_annotations(event, {keys.OWNER: user})
        with contextlib.suppress(AlreadyExists):  # Our own, whose reply was lost.
            await self._cluster.create(EVENT, event | latest)
