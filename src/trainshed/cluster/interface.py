"""What controllers may ask of a cluster: reads from a cache that is kept current, and writes."""

import asyncio
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain
from typing import NamedTuple

from trainshed.api.errors import Conflict, NotFound
from trainshed.api.kinds import BY_NAME, Kind
from trainshed.api.objects import Json, name_of, namespace_of, uid_of, with_metadata

_READS_IN_A_TURN = 50


class Key(NamedTuple):
    kind: Kind
    namespace: str
    name: str

    @classmethod
    def of(cls, kind: Kind, obj: Json) -> Key:
        return cls(kind, namespace_of(obj), name_of(obj))


class Change(NamedTuple):
    kind: Kind
    obj: Json
    """The object now or, if it is gone, as it last was."""
    old: Json | None
    deleted: bool = False

    @property
    def only_status(self) -> bool:
        return not self.deleted and self.old is not None and _without_status(self.old) == _without_status(self.obj)


Listener = Callable[[Change], None]


class Cluster(ABC):
    """The cache never goes back in time, and it holds a write's result by the time that the write returns."""

    has_schedulers = False
    """Whether pods are bound by schedulers of the cluster's own, so that one of those could place a gang."""

    def __init__(self) -> None:
        self._objects: defaultdict[Kind, dict[str, dict[str, Json]]] = defaultdict(dict)
        self._owned: dict[str, dict[Key, None]] = {}
        self._listeners: defaultdict[Kind, list[Listener]] = defaultdict(list)

    def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        return self._objects[kind].get(namespace if kind.namespaced else "", {}).get(name)

    def all(self, kind: Kind, namespace: str = "") -> list[Json]:
        """The objects of one namespace, or of every one."""
        return list(self.each(kind, namespace))

    def each(self, kind: Kind, namespace: str = "") -> Iterator[Json]:
        """The same, without holding a long history in memory."""
        return chain(self.shelved(kind, namespace), self.at_hand(kind, namespace))

    async def browse(self, kind: Kind, namespace: str = "") -> AsyncIterator[Json]:
        """The same, each as it is when it is reached. Other work goes on meanwhile, so this is no snapshot."""
        for number, key in enumerate(self._keys(kind, namespace), 1):
            if obj := self.get(kind, key.name, key.namespace):
                yield obj
            if number % _READS_IN_A_TURN == 0:
                await asyncio.sleep(0)

    def _keys(self, kind: Kind, namespace: str) -> list[Key]:
        return [Key.of(kind, obj) for obj in self.at_hand(kind, namespace)]

    def shelved(self, kind: Kind, namespace: str = "") -> Iterator[Json]:
        """Those that have been put away with work that has finished, oldest first. Each is read as it is reached."""
        return iter(())

    def at_hand(self, kind: Kind, namespace: str = "") -> list[Json]:
        """The others, which cost nothing to read. Whatever has not finished is among them."""
        spaces = self._objects[kind]
        if namespace and kind.namespaced:
            return list(spaces.get(namespace, {}).values())
        return [obj for space in spaces.values() for obj in space.values()]

    def owned_by(self, uid: str, kind: Kind) -> list[Json]:
        return [self._objects[kind][k.namespace][k.name] for k in self._owned.get(uid, ()) if k.kind is kind]

    def owner(self, obj: Json, reference: Json) -> Json | None:
        """The object that one of `ownerReferences` names, and not a namesake."""
        kind = BY_NAME.get(reference["kind"])
        found = self.get(kind, reference["name"], namespace_of(obj)) if kind else None
        return found if found and uid_of(found) == reference["uid"] else None

    def subscribe(self, kind: Kind, listener: Listener) -> None:
        """Call the listener for each object at hand, then for each change. It must not write, or raise."""
        self._listeners[kind].append(listener)
        for obj in self.at_hand(kind):
            listener(Change(kind, obj, None))

    @abstractmethod
    async def create(self, kind: Kind, obj: Json) -> Json:
        """Raises AlreadyExists."""

    @abstractmethod
    async def update(self, kind: Kind, obj: Json) -> Json:
        """Replace all but the status. Raises Conflict if the object's version is stale, or NotFound."""

    @abstractmethod
    async def update_status(self, kind: Kind, obj: Json) -> Json:
        """Replace the status alone. Raises as `update` does."""

    @abstractmethod
    async def delete(self, kind: Kind, obj: Json, grace: int | None = None) -> None:
        """Delete this very object, not a namesake, and what it owns. One that is already gone is no error."""

    async def fetch(self, key: Key) -> Json | None:
        """The object as it is now, even if its kind is not cached."""
        return self.get(key.kind, key.name, key.namespace)

    async def modify(
        self, kind: Kind, obj: Json, edit: Callable[[Json], Json | None], *, status: bool = False
    ) -> Json | None:
        """Write an edit of the object's latest version, again after each conflict.

        Returns None if the object is gone, or if the edit declines by returning None.
        """
        while (latest := self.get(kind, name_of(obj), namespace_of(obj))) and uid_of(latest) == uid_of(obj):
            edited = edit(latest)
            if edited is None or edited == latest:
                return edited
            try:
                return await (self.update_status if status else self.update)(kind, edited)
            except Conflict:
                continue  # An implementation refreshes its cache before it raises this.
            except NotFound:
                break
        return None

    def _cache(self, key: Key, obj: Json | None) -> None:
        """Put an object in the cache, or take it out."""
        spaces = self._objects[key.kind]
        space = spaces.setdefault(key.namespace, {})
        if _references(old := space.get(key.name)) != _references(obj):
            before, after = owners_of(old), owners_of(obj)
            for uid in before - after:
                del self._owned[uid][key]
                if not self._owned[uid]:
                    del self._owned[uid]
            for uid in after - before:
                self._owned.setdefault(uid, {})[key] = None
        if obj is not None:
            space[key.name] = obj
        else:
            space.pop(key.name, None)
            if not space:
                del spaces[key.namespace]

    def _announce(self, change: Change) -> None:
        for listener in self._listeners[change.kind]:
            listener(change)


def owners_of(obj: Json | None) -> set[str]:
    """Their uids."""
    return {owner["uid"] for owner in _references(obj) or ()}


def _references(obj: Json | None) -> list[Json] | None:
    return obj["metadata"].get("ownerReferences") if obj else None


def _without_status(obj: Json) -> Json:
    return with_metadata(obj, resourceVersion=None, managedFields=None) | {"status": None}
