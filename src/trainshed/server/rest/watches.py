"""Watches: every committed change, in order, to each client that asks.

The store's writer only hands out references. Each watch selects, encodes and writes in its own task, so one that
stalls or fails holds up nothing else.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import web

from trainshed.api.errors import Expired
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, namespace_of, with_metadata
from trainshed.cluster.interface import Change
from trainshed.cluster.store import HISTORY, Store, version_of
from trainshed.server.rest.replies import JSON, TooManyRequests, stream
from trainshed.server.rest.selection import Selection, find
from trainshed.server.rest.views import View

MOST_WATCHES = 500
"""For each user."""

_CHUNK = 64 << 10
_EVENTS_PER_TURN = 500


class _Event:
    """A change, with its encodings for all the watches that share them."""

    __slots__ = ("_encoded", "change")

    def __init__(self, change: Change) -> None:
        self.change = change
        self._encoded: dict[tuple[str, View, str | None], bytes] = {}

    def line(self, selection: Selection, view: View) -> bytes:
        """What one watch is told: an object that enters its selection is added, and one that leaves is deleted."""
        change = self.change
        before, after = selection.pick(change.old), None if change.deleted else selection.pick(change.obj)
        if after:
            what, obj, whole = "MODIFIED" if before else "ADDED", after, after is change.obj
        elif before:
            last = with_metadata(before, resourceVersion=change.obj["metadata"]["resourceVersion"])
            what, obj, whole = "DELETED", last, before is change.old
        else:
            return b""
        key = what, view, None if whole else selection.call.user.name
        if key not in self._encoded:
            self._encoded[key] = _line(what, view.one(obj))
        return self._encoded[key]


class _Backlog:
    """The events that one watch has yet to send."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._events: deque[_Event] = deque()
        self._arrived = asyncio.Event()

    def add(self, events: list[_Event]) -> None:
        if len(self._events) <= HISTORY:
            self._events += events
            self._arrived.set()
        elif self._request.transport:
            # It is not reading. When it notices, it watches again from its last event, and is told to list afresh.
            self._request.transport.abort()

    async def turns(self) -> AsyncIterator[list[_Event]]:
        while await self._arrived.wait():
            self._arrived.clear()
            while self._events:
                yield [self._events.popleft() for _ in range(min(len(self._events), _EVENTS_PER_TURN))]
                await asyncio.sleep(0)


class Watches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._backlogs: dict[tuple[Kind, str], set[_Backlog]] = {}
        self._open: defaultdict[str, int] = defaultdict(int)
        store.commit_listeners.append(self._on_commit)

    async def serve(self, selection: Selection, view: View) -> web.StreamResponse:
        call = selection.call
        since, timeout = call.number("resourceVersion"), call.number("timeoutSeconds")
        announced = call.flag("sendInitialEvents")
        with self._backlog(selection) as backlog:
            initial: list[Json] = []
            try:
                if since and since > self._store.version:
                    raise Expired(f"resource version {since} is not from this store, which is at {self._store.version}")
                if announced or not since:
                    since = self._store.version
                    if announced or not call.option("sendInitialEvents"):
                        initial = find(self._store, selection)
                else:
                    missed = self._store.changes_since(since)
                    scope = call.kind, call.namespace
                    backlog.add([_Event(change) for change in missed if scope in _scopes(change)])
            except Expired as error:
                return web.Response(body=_line("ERROR", error.status()), content_type=JSON)
            await self._store.durable()
            response = await stream(call.request, JSON)
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(timeout or None):
                    await _send(response, (_line("ADDED", view.one(obj)) for obj in initial))
                    del initial
                    if announced:
                        mark = {"resourceVersion": str(since), "annotations": {"k8s.io/initial-events-end": "true"}}
                        await response.write(_line("BOOKMARK", view.empty(mark)))
                    async for events in backlog.turns():
                        news = (event for event in events if version_of(event.change.obj) > since)
                        await _send(response, (event.line(selection, view) for event in news))
            return response

    @contextmanager
    def _backlog(self, selection: Selection) -> Iterator[_Backlog]:
        call = selection.call
        if self._open[call.user.name] >= MOST_WATCHES:
            raise TooManyRequests(
                f"a user may have {MOST_WATCHES} watches open; end some, or watch many objects in one"
            )
        backlog, scope = _Backlog(call.request), (call.kind, call.namespace)
        self._backlogs.setdefault(scope, set()).add(backlog)
        self._open[call.user.name] += 1
        try:
            yield backlog
        finally:
            self._open[call.user.name] -= 1
            self._backlogs[scope].remove(backlog)
            if not self._backlogs[scope]:
                del self._backlogs[scope]

    def _on_commit(self, batch: list[Change]) -> None:
        watched: defaultdict[tuple[Kind, str], list[_Event]] = defaultdict(list)
        for change in batch if self._backlogs else ():
            event = _Event(change)
            for scope in _scopes(change) & self._backlogs.keys():
                watched[scope].append(event)
        for scope, events in watched.items():
            for backlog in self._backlogs[scope]:
                backlog.add(events)


def _scopes(change: Change) -> set[tuple[Kind, str]]:
    return {(change.kind, ""), (change.kind, namespace_of(change.obj))}


def _line(what: str, obj: Json) -> bytes:
    return msgspec.json.encode({"type": what, "object": obj}) + b"\n"


async def _send(response: web.StreamResponse, lines: Iterable[bytes]) -> None:
    chunk = bytearray()
    for line in lines:
        chunk += line
        if len(chunk) >= _CHUNK:
            await response.write(chunk)
            await asyncio.sleep(0)
            chunk = bytearray()
    if chunk:
        await response.write(chunk)
