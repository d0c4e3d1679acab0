"""The status of queues and cohorts, and the finalizer that keeps a queue, flavor or topology while it is in use."""

import asyncio
from typing import NoReturn

from trainshed.api.kinds import CLUSTER_QUEUE, COHORT, LOCAL_QUEUE, RESOURCE_FLAVOR, TOPOLOGY
from trainshed.api.objects import Json, is_deleting, with_metadata
from trainshed.cluster.interface import Change, Key
from trainshed.controllers.decisions import DecisionWriter
from trainshed.controllers.ledger import Ledger
from trainshed.controllers.rush import Rush
from trainshed.controllers.work import WorkQueue
from trainshed.scheduler import events
from trainshed.translate import queue_status
from trainshed.translate.setup import QUOTA_KINDS

IN_USE = "kueue.x-k8s.io/resource-in-use"

PAUSE_PER_QUEUE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 0.05, 5.0
"""Seconds between reports of usage. The more queues are busy, the less often each is written."""
RUSHED = 6
"""A rush makes the pause up to so many times as long."""

_PROTECTED = (CLUSTER_QUEUE, RESOURCE_FLAVOR, TOPOLOGY)
_ROUTINE = (
    *(events.WorkloadUpserted, events.GangStopped, events.WorkloadFinished),
    *(events.NodeUpserted, events.NodeRemoved, events.NamespaceUpserted, events.NamespaceRemoved),
)


def finalizers_of(obj: Json) -> list[str]:
    return obj["metadata"].get("finalizers") or []


def with_protection(obj: Json, protected: bool) -> Json:
    if protected == (IN_USE in finalizers_of(obj)):
        return obj
    others = [name for name in finalizers_of(obj) if name != IN_USE]
    return with_metadata(obj, finalizers=[*others, IN_USE] if protected else others)


class QueueReporter:
    """An edit shows at once, because clients wait for `Active`. Usage follows at a pace."""

    def __init__(self, ledger: Ledger, decisions: DecisionWriter, rush: Rush, *, fair_sharing: bool) -> None:
        self._ledger, self._decisions, self._rush, self._fair_sharing = ledger, decisions, rush, fair_sharing
        self._cluster, self._scheduler = ledger.cluster, ledger.scheduler
        self._queue = WorkQueue(self._reconcile)
        self._leaving: set[Key] = set()
        self._edited = False
        self._moved = asyncio.Event()
        ledger.on_event.append(self._on_event)
        for kind in QUOTA_KINDS:
            self._cluster.subscribe(kind, self._on_change)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._queue.run())
            group.create_task(self._pace())

    def on_decided(self) -> None:
        """The scheduler has had its turn."""
        if self._edited:
            self._edited = False
            self._report_changes()
            for key in self._leaving:
                self._queue.add(key)
        else:
            self._moved.set()

    def _on_event(self, event: events.Event) -> None:
        self._edited = self._edited or not isinstance(event, _ROUTINE)

    def _on_change(self, change: Change) -> None:
        key, obj = Key.of(change.kind, change.obj), change.obj
        self._leaving.discard(key)
        if change.deleted:
            return
        if is_deleting(obj):
            self._leaving.add(key)
        # Our own reports come back as changes of status alone. Answering those would undo the pacing.
        if not change.only_status:
            self._queue.add(key)

    async def _pace(self) -> NoReturn:
        while True:
            await self._moved.wait()
            await asyncio.sleep(SHORTEST_PAUSE)
            await self._decisions.give_way()
            self._moved.clear()
            pause = min(self._report_changes() * PAUSE_PER_QUEUE, LONGEST_PAUSE)
            for _ in range(RUSHED):
                await asyncio.sleep(pause)
                if not (self._rush.is_on and self._ledger.entries):
                    break

    def _report_changes(self) -> int:
        changes = self._scheduler.take_changes()
        keys = [Key(CLUSTER_QUEUE, "", name) for name in changes.cluster_queues]
        keys += [Key(LOCAL_QUEUE, *name) for name in changes.local_queues]
        keys += [Key(COHORT, "", name) for name in changes.cohorts if self._fair_sharing]
        for key in keys:
            self._queue.add(key)
        return len(keys)

    async def _reconcile(self, key: Key) -> None:
        if obj := self._cluster.get(key.kind, key.name, key.namespace):
            if key.kind in _PROTECTED:
                await self._cluster.modify(key.kind, obj, lambda latest: self._protected(key, latest))
            if key.kind.has_status:
                await self._cluster.modify(key.kind, obj, lambda latest: self._reported(key, latest), status=True)

    def _protected(self, key: Key, obj: Json) -> Json:
        if not is_deleting(obj):
            return with_protection(obj, True)
        self._ledger.catch_up()  # From here on a terminating queue admits nothing, so empty stays empty.
        if key.kind is CLUSTER_QUEUE:
            report = self._scheduler.cluster_queue_status(key.name)
            in_use = report is not None and report.admitted > 0
        else:
            in_use = self._ledger.setup.is_in_use(key.kind, key.name)
        return obj if in_use else with_protection(obj, False)

    def _reported(self, key: Key, obj: Json) -> Json:
        self._ledger.catch_up()
        now = self._ledger.clock()
        if key.kind is COHORT:
            return queue_status.cohort(obj, self._scheduler.cohort_share(key.name) if self._fair_sharing else None)
        fault = self._ledger.setup.faults.get(key)
        if key.kind is CLUSTER_QUEUE and (report := self._scheduler.cluster_queue_status(key.name)):
            obj = queue_status.cluster_queue(obj, report, now, fair_sharing=self._fair_sharing)
        elif key.kind is LOCAL_QUEUE and (local := self._scheduler.local_queue_status(key.namespace, key.name)):
            obj = queue_status.local_queue(obj, local, now)
        return queue_status.unreadable(obj, fault, now) if fault else obj
