"""Writes admissions and evictions: each Workload's in order, different Workloads' at the same time."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from trainshed.api import duration
from trainshed.api.errors import BadRequest, Forbidden, Invalid
from trainshed.api.kinds import POD, WORKLOAD
from trainshed.api.objects import Json, seconds_of, true_condition, uid_of
from trainshed.api.placement import with_placement
from trainshed.controllers import lifecycle
from trainshed.controllers.ledger import Entry, Grant, Ledger
from trainshed.controllers.readiness import ReadinessGate
from trainshed.controllers.rush import Rush
from trainshed.controllers.work import WorkQueue
from trainshed.scheduler import effects
from trainshed.scheduler.specs import Admission
from trainshed.translate import status, workloads
from trainshed.translate.evictions import Eviction

log = logging.getLogger(__name__)

REFUSAL_PAUSE = 60
"""Seconds that a Workload stays out of line after the cluster has refused its admission outright."""
PATIENCE = 1.0
"""Seconds that a lesser write waits for these to go first."""


class DecisionWriter:
    """A write that fails is tried again, and its room stays held: it may have landed, with only the reply lost."""

    def __init__(self, ledger: Ledger, rush: Rush, *, block_admission: bool) -> None:
        self._ledger, self._cluster, self._rush = ledger, ledger.cluster, rush
        self._queue = WorkQueue(self._reconcile)
        self._gate = ReadinessGate(ledger.cluster, self._queue.add) if block_admission else None
        self._unwritten: set[str] = set()
        self._idle = asyncio.Event()
        self._idle.set()

    async def run(self) -> None:
        await self._queue.run()

    def admit(self, entry: Entry, admission: Admission) -> None:
        entry.grant = Grant(admission, workloads.admission(admission), entry.obj["spec"])
        self._add(entry)

    def evict(self, entry: Entry, eviction: Eviction) -> None:
        entry.eviction = eviction
        self._add(entry)

    async def give_way(self) -> None:
        if not self._idle.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    await self._idle.wait()

    def _add(self, entry: Entry) -> None:
        self._unwritten.add(uid_of(entry.obj))
        self._idle.clear()
        self._queue.add(uid_of(entry.obj))

    async def _reconcile(self, uid: str) -> None:
        try:
            entry = self._ledger.entries.get(uid)
            if entry and entry.grant:
                gate = None if workloads.is_ours(entry.obj) else self._gate
                with gate.turn(entry.key, uid) if gate else contextlib.nullcontext(True) as may_start:
                    await (self._write_grant if may_start else self._hold_back)(entry, entry.grant)
            if entry and entry.eviction:
                await self._write_eviction(entry, entry.eviction)
        finally:
            self._unwritten.discard(uid)
            if not self._unwritten:
                self._idle.set()

    async def _hold_back(self, entry: Entry, grant: Grant) -> None:
        def waiting(latest: Json) -> Json | None:
            message = "Waiting for the pods of an admitted workload to be ready."
            now = self._ledger.clock()
            return status.waiting(latest, "WaitingForPodsReady", message, now) if grant.suits(latest) else None

        if entry.eviction:
            self._ledger.undo(entry, grant)  # It never started, so there is nothing to stop.
        else:
            await self._cluster.modify(WORKLOAD, entry.obj, waiting, status=True)

    async def _write_grant(self, entry: Entry, grant: Grant) -> None:
        try:
            written = await self._admit(entry, grant)
        except (Invalid, Forbidden, BadRequest) as error:
            log.error("the admission of %s/%s was refused: %s", entry.key.namespace, entry.key.name, error)
            entry.refusal = f"Its admission could not be recorded, and will be tried again: {error}"
            entry.refused_until = int(self._ledger.clock()) + REFUSAL_PAUSE
            written = None
        if written is None:
            self._ledger.undo(entry, grant)
            return
        self._ledger.confirm(entry, grant)
        if self._rush.is_on:
            return  # The conditions say as much, and these events would crowd out the rarer ones.
        queue = grant.admission.cluster_queue
        queued = status.since(entry.obj, status.REQUEUED) or seconds_of(written["metadata"]["creationTimestamp"])
        waited = duration.render(grant.admission.at - queued)
        self._ledger.recorder.record(written, status.QUOTA_RESERVED, f"Quota reserved in {queue} after {waited}")
        self._ledger.recorder.record(written, status.ADMITTED, f"Admitted by {queue}")

    async def _admit(self, entry: Entry, grant: Grant) -> Json | None:
        """The Workload with the grant on it, or None if it no longer wants it."""

        def while_wanted(edit: Callable[[Json], Json]) -> Callable[[Json], Json | None]:
            def guarded(latest: Json) -> Json | None:
                if status.admission_of(latest) == grant.document:
                    return latest  # An earlier try landed after all.
                return edit(latest) if entry.grant is grant and grant.suits(latest) else None

            return guarded

        # Made once, so that a write whose reply was lost is known when it is met again.
        placement = workloads.placement(grant.admission, secrets.token_hex(8))

        def place(latest: Json) -> Json:
            return with_placement(latest, placement)

        def admit(latest: Json) -> Json:
            return status.admitted(latest, grant.document, grant.admission.at)

        modify = self._cluster.modify
        if workloads.is_ours(entry.obj) and await modify(WORKLOAD, entry.obj, while_wanted(place)) is None:
            return None
        return await modify(WORKLOAD, entry.obj, while_wanted(admit), status=True)

    async def _write_eviction(self, entry: Entry, eviction: Eviction) -> None:
        def evict(latest: Json) -> Json | None:
            over = status.eviction_reason(latest) or true_condition(latest, status.FINISHED)
            if entry.eviction is not eviction or over or status.admission_of(latest) is None:
                return None
            pods = self._cluster.owned_by(uid_of(latest), POD) if isinstance(eviction.cause, effects.OutOfTime) else ()
            if pods and lifecycle.was_shut_down(latest, pods):
                return None  # It is about to be released, with the time that it really ran.
            return eviction.onto(latest, self._ledger.clock())

        written = await self._cluster.modify(WORKLOAD, entry.obj, evict, status=True)
        if entry.eviction is eviction:
            entry.eviction = None
        if written is None:
            return
        recorder, cause = self._ledger.recorder, eviction.cause
        recorder.record(written, f"EvictedDueTo{eviction.reason}", eviction.message)
        if isinstance(cause, effects.Preempted) and not self._rush.is_on:
            recorder.record(written, status.PREEMPTED, eviction.message)
            if (preemptor := self._ledger.entries.get(cause.preemptor)) and preemptor.spec:
                victim = self._ledger.speaker(preemptor.spec).name(uid_of(written))
                recorder.record(preemptor.obj, "PreemptedWorkload", f"Preempted {victim}")
