"""The embedded cluster: objects in memory, committed to SQLite in batches.

A write changes memory and reaches the controllers at once, so a whole chain of their reactions can share one commit.
Whatever the outside world can see (a reply, a watch event, a process) waits for `durable()`.

What is finished with can be shelved: it stays on the disk alone, is read from there whenever it is asked for, and comes
back into memory if it is written. So memory and the time to start follow the work in hand, and not the history.
"""

import asyncio
import secrets
import sqlite3
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, NoReturn

from trainshed.api.errors import AlreadyExists, Conflict, Expired, NotFound, StorageFailed
from trainshed.api.kinds import KINDS, NAMESPACE, POD, Kind
from trainshed.api.objects import Json, dig, is_deleting, name_of, namespace_of, timestamp, uid_of, with_metadata
from trainshed.api.pods import has_ended
from trainshed.cluster.database import Batch, Database
from trainshed.cluster.interface import Change, Cluster, Key, owners_of
from trainshed.home import unwritable

HISTORY = 20_000
"""How many changes back a watch may start."""

_STAMPS = (
    "uid",
    "creationTimestamp",
    "generation",
    "resourceVersion",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)


def version_of(obj: Json) -> int:
    return int(obj["metadata"]["resourceVersion"])


class _Step(NamedTuple):
    change: Change
    was_shelved: bool


class Store(Cluster):
    """Keeps Kubernetes' rules for versions, finalizers and owners. It validates nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._database = Database(path)
        for key, obj in self._database.load():
            self._cache(key, obj)
        self.census = Counter(self._database.census())
        """How many objects there are of each kind."""
        self._shelved_kinds = {kind for kind in KINDS if self.census[kind] > len(self.at_hand(kind))}
        self._to_shelve: dict[Key, Json] = {}
        self._deleted: set[Key] = set()
        """Gone, though the disk may still have them."""
        self.version = self._committed = self._database.version
        self.commit_listeners: list[Callable[[list[Change]], None]] = []
        self.before_commit: list[Callable[[], None]] = []
        """What these write joins the batch that is about to be committed."""
        self._history: deque[Change] = deque(maxlen=HISTORY)
        self._uncommitted: list[Change] = []
        self._transaction: list[_Step] | None = None
        self._dirty, self._flushed = asyncio.Event(), asyncio.Event()
        self._failure = ""
        self._last_uid = 0

    def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        found = super().get(kind, name, namespace)
        return found if found or kind not in self._shelved_kinds else self._from_shelf(Key(kind, namespace, name))

    def shelved(self, kind: Kind, namespace: str = "") -> Iterator[Json]:
        keys = self._database.keys(kind, namespace) if kind in self._shelved_kinds else ()
        return filter(None, map(self._from_shelf, keys))

    def _keys(self, kind: Kind, namespace: str) -> list[Key]:
        stored = self._database.keys(kind, namespace) if kind in self._shelved_kinds else []
        return list(dict.fromkeys(stored + super()._keys(kind, namespace)))

    def owned_by(self, uid: str, kind: Kind) -> list[Json]:
        at_hand = super().owned_by(uid, kind)
        return [*self._shelved_under(uid, kind).values(), *at_hand] if kind in self._shelved_kinds else at_hand

    def uids(self, kind: Kind) -> set[str]:
        """Of every object that is in memory or on the disk."""
        return self._database.uids(kind).union(map(uid_of, self.at_hand(kind)))

    def shelve(self, kind: Kind, obj: Json) -> None:
        """With the next commit, unless it changes before that is done. Its kind must be one that has namespaces."""
        self._to_shelve[Key.of(kind, obj)] = obj
        self._dirty.set()

    # Each of these four is one step that nothing else can interleave with.

    def insert(self, kind: Kind, obj: Json) -> Json:
        if self.get(kind, name_of(obj), namespace_of(obj)):
            raise AlreadyExists(f'{kind.name} "{name_of(obj)}" already exists')
        metadata = {key: value for key, value in obj["metadata"].items() if key not in _STAMPS}
        metadata |= {"uid": self._new_uid(), "creationTimestamp": timestamp(time.time()), "generation": 1}
        return self._put(kind, {"apiVersion": kind.api_version, "kind": kind.name} | obj | {"metadata": metadata}, None)

    def replace(self, kind: Kind, obj: Json) -> Json:
        old = self._current(kind, obj)
        metadata = {key: value for key, value in obj["metadata"].items() if key not in _STAMPS}
        new = obj | {"metadata": metadata | {key: old["metadata"][key] for key in _STAMPS if key in old["metadata"]}}
        if kind.has_status:
            new.pop("status", None)
            new |= {"status": old["status"]} if "status" in old else {}
        if new == old:
            return old
        if new.get("spec") != old.get("spec"):
            new["metadata"]["generation"] = new["metadata"].get("generation", 0) + 1  # Kubernetes gives a Node none.
        if is_deleting(new) and not _lingers(kind, new):
            return self._drop(kind, old)
        return self._put(kind, new, old)

    def replace_status(self, kind: Kind, obj: Json) -> Json:
        old = self._current(kind, obj)
        new = old | {"status": obj.get("status") or {}}
        if "managedFields" in obj["metadata"]:  # It also records who set each field of the status.
            new = with_metadata(new, managedFields=obj["metadata"]["managedFields"])
        if is_deleting(new) and not _lingers(kind, new):
            return self._drop(kind, self._put(kind, new, old))
        return old if new == old else self._put(kind, new, old)

    def remove(self, kind: Kind, obj: Json, grace: int | None = None) -> None:
        old = self.get(kind, name_of(obj), namespace_of(obj))
        if old is None or uid_of(old) != uid_of(obj):
            return
        if not _lingers(kind, old):
            self._drop(kind, old)
            return
        marks: Json = {} if is_deleting(old) else {"deletionTimestamp": timestamp(time.time())}
        if grace is not None:
            marks["deletionGracePeriodSeconds"] = grace
        if marks:
            self._put(kind, with_metadata(old, **marks), old)

    @contextmanager
    def passing_listeners(self) -> Iterator[None]:
        """Whoever subscribes inside is forgotten at the end."""
        before = {kind: list(listeners) for kind, listeners in self._listeners.items()}
        try:
            yield
        finally:
            self._listeners.clear()
            self._listeners.update(before)

    async def create(self, kind: Kind, obj: Json) -> Json:
        return self.insert(kind, obj)

    async def update(self, kind: Kind, obj: Json) -> Json:
        return self.replace(kind, obj)

    async def update_status(self, kind: Kind, obj: Json) -> Json:
        return self.replace_status(kind, obj)

    async def delete(self, kind: Kind, obj: Json, grace: int | None = None) -> None:
        self.remove(kind, obj, grace)

    @contextmanager
    def transaction(self, *, dry_run: bool = False) -> Iterator[None]:
        """Keep all of the block's writes or, after an error or in a dry run, none. The block must not await."""
        outer, version = self._transaction, self.version
        steps = self._transaction = []
        keep = False
        try:
            yield
            keep = not dry_run
        finally:
            self._transaction = outer
            if keep:
                for step in steps:
                    self._record(step)
            else:
                self.version = version
                for change, was_shelved in reversed(steps):
                    self._cache(key := Key.of(change.kind, change.obj), change.old)
                    if was_shelved:
                        self._leave_to_disk(key)
                    self.census[change.kind] += change.deleted - (change.old is None)

    async def durable(self) -> None:
        """Return once everything written so far is on the disk."""
        version = self.version
        while self._committed < version:
            if self._failure:
                raise StorageFailed(self._failure)
            await self._flushed.wait()

    def changes_since(self, version: int) -> list[Change]:
        """The committed changes after a version, in order. Later ones go to `commit_listeners`."""
        if version < self._committed - len(self._history):
            raise Expired(f"too old resource version: {version} ({self._committed})")
        return list(takewhile(lambda change: version_of(change.obj) > version, reversed(self._history)))[::-1]

    async def run(self) -> NoReturn:
        """The one writer. Whatever arrives during a commit becomes the next batch."""
        while True:
            await self._dirty.wait()
            for hook in self.before_commit:
                hook()
            self._dirty.clear()
            changes, self._uncommitted = self._uncommitted, []
            shelving, self._to_shelve = self._to_shelve, {}
            batch = self._batch(changes, shelving)
            try:
                await self._database.commit(batch)
            except sqlite3.Error as error:
                # Memory is now ahead of the disk, so the only safe way on is to start again from the disk.
                self._failure = f"nothing was stored, because {unwritable(self._database.path.parent, error)}"
                self._flushed.set()
                raise StorageFailed(self._failure) from error
            self._committed = batch.version
            self._history.extend(changes)
            self._deleted.difference_update(batch.deleted.values() - batch.writes.keys())
            for key in self._unchanged(shelving):
                self._leave_to_disk(key)
            self._flushed.set()
            self._flushed = asyncio.Event()
            for listener in list(self.commit_listeners):
                listener(changes)

    def close(self) -> None:
        self._database.close()

    def _batch(self, changes: list[Change], shelving: dict[Key, Json]) -> Batch:
        def living_owners(obj: Json) -> list[str]:
            return [owner["uid"] for owner in obj["metadata"].get("ownerReferences") or () if self.owner(obj, owner)]

        deleted: dict[str, Key] = {}
        writes: dict[Key, Json] = {}
        for change in changes:
            writes[key := Key.of(change.kind, change.obj)] = change.obj
            if change.deleted:
                deleted[uid_of(writes.pop(key))] = key
        shelved = {key: living_owners(shelving[key]) for key in self._unchanged(shelving)}
        return Batch(self.version, deleted, writes, shelved)

    def _leave_to_disk(self, key: Key) -> None:
        self._cache(key, None)
        self._deleted.discard(key)
        self._shelved_kinds.add(key.kind)

    def _unchanged(self, objects: dict[Key, Json]) -> list[Key]:
        return [key for key, obj in objects.items() if self._in_memory(key) is obj]

    def _in_memory(self, key: Key) -> Json | None:
        return super().get(key.kind, key.name, key.namespace)

    def _from_shelf(self, key: Key) -> Json | None:
        return None if key in self._deleted or self._in_memory(key) else self._database.read(key)

    def _shelved_under(self, uid: str, kind: Kind | None = None) -> dict[Key, Json]:
        keys = self._database.shelved_under(uid) if self._shelved_kinds else ()
        found = {key: self._from_shelf(key) for key in keys if kind in (None, key.kind)}
        return {key: obj for key, obj in found.items() if obj and uid in owners_of(obj)}

    def _current(self, kind: Kind, obj: Json) -> Json:
        old = self.get(kind, name_of(obj), namespace_of(obj))
        if old is None:
            raise NotFound(f'{kind.name} "{name_of(obj)}" not found')
        if any(obj["metadata"].get(key) not in (None, "", old["metadata"][key]) for key in ("uid", "resourceVersion")):
            raise Conflict(f'{kind.name} "{name_of(obj)}" has been modified; apply your changes to the latest version')
        return old

    def _put(self, kind: Kind, obj: Json, old: Json | None, *, deleted: bool = False) -> Json:
        self.version += 1
        key, new = Key.of(kind, obj), with_metadata(obj, resourceVersion=str(self.version))
        was_shelved = old is not None and self._in_memory(key) is None
        self._cache(key, None if deleted else new)
        if deleted:
            self._deleted.add(key)
        self.census[kind] += (old is None) - deleted
        self._record(_Step(Change(kind, new, old, deleted), was_shelved))
        return new

    def _drop(self, kind: Kind, old: Json) -> Json:
        last = self._forget(kind, old)
        # A loop, because users can make a chain of owners longer than the stack is deep.
        doomed = deque(self._dependents(kind, old))
        while doomed:
            key = doomed.popleft()
            dependent = self.get(key.kind, key.name, key.namespace)
            if dependent and _lingers(key.kind, dependent):
                self.remove(key.kind, dependent)
            elif dependent:
                self._forget(key.kind, dependent)
                doomed += self._dependents(key.kind, dependent)
        return last

    def _forget(self, kind: Kind, old: Json) -> Json:
        return self._put(kind, old, old, deleted=True)

    def _dependents(self, kind: Kind, old: Json) -> list[Key]:
        uid = uid_of(old)
        owned = self._shelved_under(uid) | {key: self._in_memory(key) for key in self._owned.get(uid, ())}
        dependents = [key for key, obj in owned.items() if obj and self._is_orphan(obj)]
        if kind is NAMESPACE:
            dependents += [Key.of(k, obj) for k in KINDS if k.namespaced for obj in self.all(k, name_of(old))]
        return dependents

    def _is_orphan(self, dependent: Json) -> bool:
        return not any(self.owner(dependent, reference) for reference in dependent["metadata"]["ownerReferences"])

    def _record(self, step: _Step) -> None:
        if self._transaction is not None:
            self._transaction.append(step)
            return
        self._uncommitted.append(step.change)
        self._dirty.set()
        self._announce(step.change)

    def _new_uid(self) -> str:
        """Uids rise with time. Queue order breaks ties of a second by uid, and so is first come, first served."""
        self._last_uid = max(self._last_uid + 1, time.time_ns())
        return str(uuid.UUID(int=self._last_uid << 64 | secrets.randbits(64)))


def _lingers(kind: Kind, obj: Json) -> bool:
    """Whether a deleted object has to stay: for a finalizer, or until the node reports its processes gone."""
    running = kind is POD and dig(obj, "spec", "nodeName") and not has_ended(obj)
    return bool(running or obj["metadata"].get("finalizers"))
