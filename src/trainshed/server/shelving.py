"""Chooses what the store shelves: finished work that no controller has any more to do for, but for the latest."""

import time
from collections import OrderedDict
from contextlib import suppress

from trainshed.api.kinds import BY_NAME, CONFIG_MAP, JOB_KINDS, POD, SECRET, SERVICE, WORKLOAD, Kind
from trainshed.api.objects import Json, dig, is_deleting, namespace_of, true_condition, uid_of
from trainshed.api.pods import has_ended
from trainshed.api.record import record_of
from trainshed.cluster.interface import Change, Key
from trainshed.cluster.store import Store
from trainshed.controllers.intake import final_condition
from trainshed.controllers.queues import finalizers_of
from trainshed.controllers.workloads import FINALIZER
from trainshed.translate import status
from trainshed.translate.setup import UNREADABLE

KEPT_AT_HAND = 500
"""Finished jobs, or Workloads that are no job's. These are the ones that people ask about."""

_PARTS = (WORKLOAD, POD, SECRET, SERVICE, CONFIG_MAP)


class Shelver:
    """A job goes on the shelf together with what it owns."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: OrderedDict[Key, None] = OrderedDict()
        for kind in (POD, WORKLOAD, *JOB_KINDS):
            store.subscribe(kind, self._on_change)
        store.before_commit.append(self._put_away)

    def _on_change(self, change: Change) -> None:
        if not _is_over(change.kind, change.obj):
            return
        key = Key.of(change.kind, change.obj)
        for owner in dig(change.obj, "metadata", "ownerReferences", default=()):
            if change.kind in _PARTS and (kind := BY_NAME.get(owner["kind"])) in JOB_KINDS:
                key = Key(kind, namespace_of(change.obj), owner["name"])
        self._latest[key] = None
        self._latest.move_to_end(key)

    def _put_away(self) -> None:
        while len(self._latest) > KEPT_AT_HAND:
            key, _ = self._latest.popitem(last=False)
            if (root := self._store.get(key.kind, key.name, key.namespace)) is None:
                continue
            family = [(key.kind, root)]
            if key.kind in JOB_KINDS:
                family += [(kind, part) for kind in _PARTS for part in self._store.owned_by(uid_of(root), kind)]
            with suppress(*UNREADABLE):  # Its own controller reports it.
                for kind, obj in family if _is_settled(family) else ():
                    self._store.shelve(kind, obj)


def _is_over(kind: Kind, obj: Json) -> bool:
    if kind is WORKLOAD:
        return true_condition(obj, status.FINISHED) is not None and FINALIZER not in finalizers_of(obj)
    if kind is POD:
        return has_ended(obj)
    return kind not in JOB_KINDS or final_condition(obj) is not None


def _is_settled(family: list[tuple[Kind, Json]]) -> bool:
    """A server that starts looks only at what is at hand, so a time to live has to have run its course."""
    has_pods = any(kind is POD for kind, _ in family)
    expiries = filter(None, (record_of(obj).expires for kind, obj in family if kind is WORKLOAD))
    if any(has_pods or expiry > time.time() for expiry in expiries):
        return False
    return all(_is_over(kind, obj) and not is_deleting(obj) for kind, obj in family)
