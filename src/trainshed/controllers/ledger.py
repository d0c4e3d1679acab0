"""The scheduler, kept in step with the cluster, and the decisions that the cluster does not show yet.

A decision counts from the moment that it is made. Until its write is known to have landed, a Workload without an
admission is merely old news; from then on, it means that the admission was given back.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from trainshed.api import keys
from trainshed.api.configuration import Configuration
from trainshed.api.kinds import POD, WORKLOAD
from trainshed.api.objects import Json, annotations_of, dig, is_deleting, true_condition, uid_of
from trainshed.api.record import State, record_of
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers.events import Recorder
from trainshed.scheduler import Scheduler, events
from trainshed.scheduler.specs import Admission, WorkloadSpec
from trainshed.translate import status, words, workloads
from trainshed.translate.evictions import Eviction
from trainshed.translate.settings import settings
from trainshed.translate.setup import QUOTA_KINDS, SETUP_KINDS, UNREADABLE, Setup, describe_fault
from trainshed.translate.waits import Speaker


class Grant(NamedTuple):
    admission: Admission
    document: Json
    """The same, as `status.admission`."""
    asked: Json
    """The Workload's spec when it was decided."""

    def suits(self, workload: Json) -> bool:
        """Whether the Workload still wants what it asked for."""
        unchanged = all(dig(workload, "spec", field) == self.asked.get(field) for field in ("queueName", "podSets"))
        over = is_deleting(workload) or true_condition(workload, status.FINISHED)
        return unchanged and status.is_active(workload) and not over and status.admission_of(workload) is None


@dataclass(slots=True, eq=False)
class Entry:
    """An unfinished Workload."""

    key: Key
    obj: Json
    spec: WorkloadSpec | None = None
    """As the scheduler was last told. None if it could never be read."""
    holds: bool = False
    """The cluster shows its admission."""
    evicting: bool = False
    """The cluster shows that it was told to stop."""
    grant: Grant | None = None
    """An admission that is still to be written."""
    eviction: Eviction | None = None
    """An eviction that is still to be written."""
    fault: str = ""
    """Why it cannot be read."""
    refusal: str = ""
    """Why the cluster refused its last admission."""
    refused_until: int = 0

    @property
    def known(self) -> WorkloadSpec:
        """The spec of a Workload that the scheduler has spoken of."""
        assert self.spec is not None
        return self.spec

    @property
    def waits(self) -> bool:
        return not self.holds and self.grant is None


class Ledger:
    def __init__(
        self, cluster: Cluster, configuration: Configuration, recorder: Recorder, clock: Callable[[], float]
    ) -> None:
        self.cluster, self.recorder, self.clock = cluster, recorder, clock
        self.scheduler = Scheduler(settings(configuration))
        self.setup = Setup()
        self.entries: dict[str, Entry] = {}
        """By uid."""
        self.news = asyncio.Event()
        """Set whenever there may be something to decide."""
        self.on_event: list[Callable[[events.Event], None]] = []
        """Told of each event that the scheduler is given, apart from the time."""
        pods_ready = configuration.wait_for_pods_ready
        self._requeue_by_eviction = not pods_ready or pods_ready.requeuing_strategy.timestamp == "Eviction"
        self._by_key: dict[Key, Entry] = {}
        self._unread: OrderedDict[Key, Json | None] = OrderedDict()
        for kind in (*SETUP_KINDS, POD, WORKLOAD):
            cluster.subscribe(kind, self._on_change)

    def catch_up(self, limit: float = math.inf) -> bool:
        """Tell the scheduler the time, and of at most so many changed objects. Returns whether that was all."""
        self.scheduler.handle(events.TimePassed(int(self.clock())))
        while self._unread and limit > 0:
            key, obj = self._unread.popitem(last=False)
            (self._observe_workload if key.kind is WORKLOAD else self._observe_setup)(key, obj)
            limit -= 1
        return not self._unread

    def speaker(self, spec: WorkloadSpec) -> Speaker:
        return Speaker(spec, self.setup, self._find, self.clock())

    def confirm(self, entry: Entry, grant: Grant) -> None:
        """The grant's write has returned, so the cache is at least that new."""
        if entry.grant is grant:
            entry.grant, entry.holds, entry.refusal = None, True, ""
            self._read_later(entry.key)

    def undo(self, entry: Entry, grant: Grant) -> None:
        if entry.grant is grant:
            self._release(entry)
            self._read_later(entry.key)

    def _find(self, uid: str) -> Json | None:
        entry = self.entries.get(uid)
        return entry.obj if entry else None

    def _on_change(self, change: Change) -> None:
        if change.kind in QUOTA_KINDS and change.only_status:
            return  # Our own report.
        if change.kind is not POD or not workloads.is_ours(change.obj):
            self._read_later(Key.of(change.kind, change.obj))

    def _read_later(self, key: Key) -> None:
        # From the cache and not from the event, which may be older than a write of ours. And from the cache as it is
        # now: `catch_up` may be called inside a transaction that is then rolled back.
        self._unread[key] = self.cluster.get(key.kind, key.name, key.namespace)
        self.news.set()

    def _tell(self, event: events.Event) -> None:
        self.scheduler.handle(event)
        for listener in self.on_event:
            listener(event)

    def _observe_setup(self, key: Key, obj: Json | None) -> None:
        known = self.setup.faults.get(key)
        for event in self.setup.update(*key, obj):
            self._tell(event)
        if obj and (fault := self.setup.faults.get(key)) and fault != known:
            self.recorder.record(obj, "Misconfigured", words.unreadable(fault), warning=True)

    def _observe_workload(self, key: Key, obj: Json | None) -> None:
        if obj and _is_finished(obj):
            obj = None
        entry = self._by_key.get(key)
        if entry and (obj is None or uid_of(obj) != uid_of(entry.obj)):
            del self._by_key[key], self.entries[uid_of(entry.obj)]
            entry.grant = entry.eviction = None
            self._tell(events.WorkloadFinished(uid_of(entry.obj)))
            entry = None
        if obj is None:
            return
        if entry is None:
            entry = self._by_key[key] = self.entries[uid_of(obj)] = Entry(key, obj)
        try:
            self._follow_admission(entry, obj)
            self._read(entry, obj)
        except UNREADABLE as error:
            self._set_aside(entry, obj, describe_fault(error))
        entry.obj = obj

    def _follow_admission(self, entry: Entry, obj: Json) -> None:
        stored = status.admission_of(obj)
        if entry.grant and stored == entry.grant.document:
            entry.grant, entry.holds, entry.refusal = None, True, ""
        elif (entry.grant and not entry.grant.suits(obj)) or (entry.holds and stored is None):
            # A write that is under way carries an older version than this one, and so can only conflict.
            self._release(entry, status.past_execution_time(obj) if entry.holds and workloads.is_ours(obj) else 0)

    def _release(self, entry: Entry, executed: int = 0) -> None:
        entry.grant = entry.eviction = None
        entry.holds = entry.evicting = False
        self._tell(events.GangStopped(uid_of(entry.obj), executed=executed or None))

    def _read(self, entry: Entry, obj: Json) -> None:
        if entry.spec and not entry.fault and _shape(obj) == _shape(entry.obj):
            gang = entry.spec.pod_sets
        else:
            gang = workloads.pod_sets(obj)
        spec = workloads.spec(obj, gang, requeue_by_eviction=self._requeue_by_eviction)
        if entry.refusal:
            spec = replace(spec, not_before=max(spec.not_before, entry.refused_until))
        self._upsert(entry, obj, spec)
        if entry.holds and workloads.is_ours(obj) and (report := workloads.progress(obj)):
            self._tell(report)
        entry.fault = ""

    def _upsert(self, entry: Entry, obj: Json, spec: WorkloadSpec) -> None:
        admitted = status.admission_of(obj) is not None
        evicting = admitted and _is_stopping(obj)
        # The scheduler takes word of a stop only together with the admission that it is about.
        is_news = not entry.holds or (evicting and not entry.evicting)
        if entry.holds and admitted and not (evicting or entry.eviction) and _was_placed_by_another(obj, entry.obj):
            self._tell(events.GangStopped(uid_of(obj)))  # It adopts an admission only for a workload that has none.
            is_news = True
        adopted = workloads.read_admission(obj) if admitted and is_news else None
        if adopted or spec != entry.spec or evicting != entry.evicting:
            preemptor = status.preemptor_of(obj) if evicting else None
            entry.spec, entry.holds, entry.evicting = spec, admitted, evicting
            self._tell(events.WorkloadUpserted(spec, adopted, evicting, preemptor))

    def _set_aside(self, entry: Entry, obj: Json, fault: str) -> None:
        if fault != entry.fault:
            self.recorder.record(obj, "Misconfigured", words.unreadable(fault), warning=True)
        entry.fault = fault
        try:
            held = self.scheduler.admission(uid_of(obj)) if entry.holds else workloads.read_admission(obj)
            if held:
                self._upsert(entry, obj, workloads.stand_in(obj, held))
                return
        except UNREADABLE:
            pass  # It has no admission, or none that can be counted.
        entry.spec = entry.grant = entry.eviction = None
        entry.holds = False
        self._tell(events.WorkloadFinished(uid_of(obj)))


def _shape(workload: Json) -> object:
    """All that its pod sets are read from."""
    return workload["spec"]["podSets"], annotations_of(workload).get(keys.AVOID)


def _was_placed_by_another(new: Json, old: Json) -> bool:
    now, before = annotations_of(new), annotations_of(old)
    return keys.HANDOFF in now and now.get(keys.PLACEMENT) != before.get(keys.PLACEMENT)


def _is_stopping(workload: Json) -> bool:
    """A gang that was cancelled or has lost a rank is leaving too, and nobody should be evicted for room that it frees.

    One that was put on hold is left for the scheduler to evict, so that it gets the condition that clients expect.
    """
    if status.eviction_reason(workload):
        return True
    return status.is_active(workload) and record_of(workload).state is State.STOPPING


def _is_finished(workload: Json) -> bool:
    try:
        return true_condition(workload, status.FINISHED) is not None
    except UNREADABLE:
        return False
