"""A cache of a Kubernetes cluster's objects, fed by lists, watches and the replies to our own writes.

Those three race each other. Resource versions, which rise within one kind, settle which of them is the later.
"""

import asyncio
import logging
import random
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from trainshed.api import selectors
from trainshed.api.errors import AlreadyExists, ApiError, Conflict, Expired, NotFound
from trainshed.api.kinds import Kind
from trainshed.api.objects import Json, is_deleting, labels_of, name_of, namespace_of, uid_of
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.cluster.kubernetes.connection import MERGE_PATCH, Connection, error_in
from trainshed.cluster.kubernetes.versions import Versions
from trainshed.cluster.store import version_of

log = logging.getLogger(__name__)

PAGE = 500
LONGEST_PAUSE = 5.0
"""Seconds between tries at a list or a watch that fails."""


@dataclass(frozen=True)
class Scope:
    """Which objects of a kind to cache."""

    kind: Kind
    namespace: str = ""
    labels: str = ""
    """A label selector, as kubectl's `-l` takes."""
    fields: str = ""
    """A field selector, which every object that we write must match."""


class _Feed:
    """How far the news of one scope has come."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.selects = selectors.parse_labels(scope.labels)
        self.position = 0
        """Every change up to this version is in the cache. With 0, the scope has never been listed."""
        self.params = {"labelSelector": scope.labels, "fieldSelector": scope.fields}
        self.gone: dict[str, int] = {}
        """The last version of each object, by uid, that we know to be deleted before the watch has said so."""

    def covers(self, obj: Json) -> bool:
        namespace = self.scope.namespace if self.scope.kind.namespaced else ""
        return namespace in ("", namespace_of(obj)) and self.selects(labels_of(obj))


class KubernetesCluster(Cluster):
    """Any kind can be written. Only those named here can be read, and one whose CRD is absent reads as empty."""

    has_schedulers = True

    def __init__(self, connection: Connection, scopes: Iterable[Kind | Scope], *, watch_seconds: int = 60) -> None:
        """The server is asked to end each watch after `watch_seconds`, so a longer silence shows a dead one."""
        super().__init__()
        self.connection, self._watch_seconds = connection, watch_seconds
        self._versions = Versions(connection)
        feeds = [_Feed(scope if isinstance(scope, Scope) else Scope(scope)) for scope in scopes]
        self._feeds = {feed.scope.kind: feed for feed in feeds}
        self.served: set[Kind] = set()
        """Those of the cached kinds that the cluster has."""

    async def sync(self) -> None:
        """List everything once. It must not overlap with `run`."""
        self.served = await self._versions.discover(self._feeds)
        await asyncio.gather(*(self._list(feed) for kind, feed in self._feeds.items() if kind in self.served))

    async def run(self) -> None:
        """Keep the cache current, from where `sync` left it."""
        async with asyncio.TaskGroup() as group:
            for feed in self._feeds.values():
                group.create_task(self._follow(feed))

    async def create(self, kind: Kind, obj: Json) -> Json:
        try:
            return await self._write("POST", kind, self._versions.path(kind, namespace_of(obj)), obj)
        except AlreadyExists:
            if kind in self._feeds and "name" in obj["metadata"]:
                await self.fetch(Key.of(kind, obj))
            raise

    async def update(self, kind: Kind, obj: Json) -> Json:
        return await self._replace(kind, obj, "")

    async def update_status(self, kind: Kind, obj: Json) -> Json:
        return await self._replace(kind, obj, "/status")

    async def patch(self, kind: Kind, obj: Json, changes: Json) -> Json:
        """A merge patch of this very object, whatever its version. A namesake makes it fail."""
        changes = changes | {"metadata": changes.get("metadata", {}) | {"uid": uid_of(obj)}}
        reply = await self.connection.request("PATCH", self._path(kind, obj), changes, content_type=MERGE_PATCH)
        return self._take_reply(kind, reply)

    async def delete(self, kind: Kind, obj: Json, grace: int | None = None) -> None:
        options: Json = {"preconditions": {"uid": uid_of(obj)}, "propagationPolicy": "Background"}
        options |= {} if grace is None else {"gracePeriodSeconds": grace}
        try:
            reply = await self.connection.request("DELETE", self._path(kind, obj), options)
        except NotFound, Conflict:
            reply = {"kind": "Status"}
        # If someone else removes it in the middle of this request, the reply is its last state, without a version.
        if reply["kind"] != "Status" and is_deleting(reply) and "resourceVersion" in reply["metadata"]:
            self._take_reply(kind, reply)
        else:
            self._bury(kind, obj)

    async def fetch(self, key: Key) -> Json | None:
        """Read one object from the server, of any kind, and bring the cache up to date with it."""
        cached = self.get(key.kind, key.name, key.namespace)
        try:
            reply = await self.connection.request("GET", self._versions.path(*key))
        except NotFound:
            if cached:
                self._bury(key.kind, cached)
            return None
        return self._take_reply(key.kind, reply)

    def _path(self, kind: Kind, obj: Json) -> str:
        return self._versions.path(*Key.of(kind, obj))

    async def _replace(self, kind: Kind, obj: Json, subresource: str) -> Json:
        try:
            return await self._write("PUT", kind, self._path(kind, obj) + subresource, obj)
        except Conflict, NotFound:
            await self.fetch(Key.of(kind, obj))
            raise

    async def _write(self, method: str, kind: Kind, path: str, obj: Json) -> Json:
        return self._take_reply(kind, await self.connection.request(method, path, self._versions.outbound(kind, obj)))

    def _take_reply(self, kind: Kind, reply: Json) -> Json:
        obj, feed = self._versions.inbound(kind, reply), self._feeds.get(kind)
        metadata = obj["metadata"]
        if metadata.get("deletionGracePeriodSeconds") == 0 and not metadata.get("finalizers"):
            self._bury(kind, obj)  # Nothing kept it any more, so this write was its last.
        elif feed and version_of(obj) > feed.position:
            if feed.covers(obj):
                self._put(feed, obj)
            else:
                self._drop(kind, obj)
        return obj

    def _bury(self, kind: Kind, obj: Json) -> None:
        if (feed := self._feeds.get(kind)) and (last := self._drop(kind, obj)):
            feed.gone[uid_of(obj)] = version_of(last)

    def _put(self, feed: _Feed, obj: Json) -> None:
        kind = feed.scope.kind
        old = self.get(kind, name_of(obj), namespace_of(obj))
        if uid_of(obj) in feed.gone or (old and version_of(old) >= version_of(obj)):
            return
        if old and uid_of(old) != uid_of(obj):
            self._drop(kind, old)
            old = None
        self._show(kind, obj, old)

    def _show(self, kind: Kind, obj: Json, old: Json | None) -> None:
        self._cache(Key.of(kind, obj), obj)
        self._announce(Change(kind, obj, old))

    def _drop(self, kind: Kind, obj: Json) -> Json | None:
        """Take this very object out of the cache, if it is there, and return its last state."""
        old = self.get(kind, name_of(obj), namespace_of(obj))
        if old is None or uid_of(old) != uid_of(obj):
            return None
        last = max(old, obj, key=version_of)
        self._cache(Key.of(kind, old), None)
        self._announce(Change(kind, last, old, deleted=True))
        return last

    async def _follow(self, feed: _Feed) -> None:
        kind, pause, current = feed.scope.kind, 0.0, feed.position > 0
        while True:
            try:
                if kind not in self.served:
                    await asyncio.sleep(self._watch_seconds / 4)
                    self.served |= await self._versions.discover([kind])
                    continue
                if not current:
                    await self._list(feed)
                current = True
                await self._watch(feed)
                pause = 0.0
            except ApiError as error:
                current = False
                if isinstance(error, NotFound):
                    self.served.discard(kind)
                    for obj in self.all(kind):
                        self._drop(kind, obj)
                elif not isinstance(error, Expired):
                    log.warning("the watch of %s broke: %s", kind.plural, error)
                pause = min(2 * pause + 0.1, LONGEST_PAUSE)
                await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _list(self, feed: _Feed) -> None:
        kind, params = feed.scope.kind, feed.params | {"limit": str(PAGE)}
        items: list[Json] = []
        while True:
            page = await self.connection.request("GET", self._versions.path(kind, feed.scope.namespace), params=params)
            items += page["items"] or ()
            if not page["metadata"].get("continue"):
                break
            params["continue"] = page["metadata"]["continue"]
        position, listed = version_of(page), {uid_of(item) for item in items}
        for obj in self.all(kind):
            if uid_of(obj) not in listed and version_of(obj) <= position:
                self._drop(kind, obj)
        for item in items:
            self._put(feed, self._versions.inbound(kind, item))
        feed.position = position
        feed.gone = {uid: last for uid, last in feed.gone.items() if uid in listed or last > position}

    async def _watch(self, feed: _Feed) -> None:
        kind, path = feed.scope.kind, self._versions.path(feed.scope.kind, feed.scope.namespace)
        params = feed.params | {"watch": "true", "allowWatchBookmarks": "true"}
        params |= {"resourceVersion": str(feed.position), "timeoutSeconds": str(self._watch_seconds)}
        async for line in self.connection.lines(path, params, silence=1.25 * self._watch_seconds):
            try:
                event = msgspec.json.decode(line)
            except msgspec.DecodeError:
                return  # The stream was cut in mid-line, and the next one starts from the last whole event.
            if event["type"] == "ERROR":
                raise error_in(event["object"])
            if event["type"] == "DELETED":
                self._drop(kind, self._versions.inbound(kind, event["object"]))
                feed.gone.pop(uid_of(event["object"]), None)
            elif event["type"] != "BOOKMARK":
                self._put(feed, self._versions.inbound(kind, event["object"]))
            feed.position = version_of(event["object"])
