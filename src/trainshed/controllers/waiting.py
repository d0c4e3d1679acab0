"""Keeps a current reason on every waiting Workload, in the time that admissions leave over."""

import asyncio
import time
from collections import OrderedDict
from typing import NoReturn

from trainshed.api.kinds import WORKLOAD
from trainshed.api.objects import Json, condition, true_condition, uid_of, with_status
from trainshed.controllers.decisions import DecisionWriter
from trainshed.controllers.ledger import Entry, Ledger
from trainshed.controllers.rush import Rush
from trainshed.controllers.work import WorkQueue
from trainshed.scheduler import events, reasons
from trainshed.scheduler.reasons import Wait
from trainshed.translate import status, waits, words, workloads

PAUSE = 0.2
"""Seconds between rounds. A Workload that is admitted within one is spared the write."""
ROUND, RUSHED_ROUND = 500, 1
"""Workloads with a new reason that one round takes on. In a rush, most are admitted before anybody would read it."""
SWEEP_TIME = 0.005
"""Seconds that one round spends on checking the others."""

_OUT_OF_LINE = (Wait.INACTIVE, Wait.BACKOFF, Wait.SUSPENDED)


class WaitReporter:
    """The scheduler says when the kind of a reason changes. A slow sweep finds changes of wording within a kind."""

    def __init__(self, ledger: Ledger, decisions: DecisionWriter, rush: Rush) -> None:
        self._ledger, self._decisions, self._rush = ledger, decisions, rush
        self._queue = WorkQueue(self._reconcile)
        self._fresh: OrderedDict[str, None] = OrderedDict()
        self._unswept: list[Entry] = []
        self._sweep_again = False
        self._allowance = 0
        """Writes left to this round, if there is a rush."""
        self._wake = asyncio.Event()
        ledger.on_event.append(self._on_event)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._queue.run())
            group.create_task(self._pace())

    def add(self, uid: str) -> None:
        self._fresh[uid] = None
        self._wake.set()

    def _on_event(self, event: events.Event) -> None:
        self._sweep_again = True
        self._wake.set()
        if isinstance(event, events.WorkloadUpserted):
            self.add(event.spec.uid)
        elif isinstance(event, events.GangStopped | events.WorkloadFinished):
            self.add(event.uid)  # The scheduler is told that a Workload has finished when it is set aside, too.

    async def _pace(self) -> NoReturn:
        while True:
            if not (self._fresh or self._unswept or self._sweep_again):
                self._wake.clear()
                await self._wake.wait()
            await asyncio.sleep(PAUSE)
            rushed, self._allowance = self._rush.is_on, RUSHED_ROUND
            room = RUSHED_ROUND if rushed else ROUND
            while self._fresh and room:
                uid, _ = self._fresh.popitem(last=False)
                if (entry := self._ledger.entries.get(uid)) and entry.waits:
                    self._queue.add(uid)
                    room -= 1
            if not rushed:
                self._sweep()

    def _sweep(self) -> None:
        if self._sweep_again and not self._unswept:
            self._unswept = [entry for entry in self._ledger.entries.values() if entry.waits]
            self._sweep_again = False
        stop = time.perf_counter() + SWEEP_TIME
        while self._unswept and time.perf_counter() < stop:
            entry = self._unswept.pop()
            if not entry.fault and self._reported(entry, entry.obj) not in (None, entry.obj):
                self._queue.add(uid_of(entry.obj))

    async def _reconcile(self, uid: str) -> None:
        if self._rush.is_on:
            if not self._allowance:  # It was taken on before the rush began.
                self.add(uid)
                return
            self._allowance -= 1
        await self._decisions.give_way()
        self._ledger.catch_up()
        if (entry := self._ledger.entries.get(uid)) is None:
            return
        before = condition(entry.obj, status.QUOTA_RESERVED) or {}
        written = await self._ledger.cluster.modify(
            WORKLOAD, entry.obj, lambda w: self._reported(entry, w), status=True
        )
        after = condition(written, status.QUOTA_RESERVED) if written else None
        if written and after and after["message"] != before.get("message") and not (entry.fault or self._rush.is_on):
            self._ledger.recorder.record(written, after["reason"], after["message"], warning=True)

    def _reported(self, entry: Entry, workload: Json) -> Json | None:
        """The Workload with its reason on it, or None if it does not wait."""
        if not entry.waits or status.admission_of(workload) or true_condition(workload, status.FINISHED):
            return None
        now = self._ledger.clock()
        if entry.fault:
            return status.waiting(workload, Wait.MISCONFIGURED.value, words.unreadable(entry.fault), now)
        outlook = self._ledger.scheduler.why(uid_of(workload), remedies=False)
        if outlook is None or outlook.reason is None or outlook.wait is None:
            return None
        message = self._ledger.speaker(entry.known).account(outlook.reason).summary
        if not status.is_active(workload):
            workload = with_status(workload, requeueState=None)
            if status.eviction_reason(workload) is None:
                workload = status.evicted(workload, status.DEACTIVATED, message, now)
        elif outlook.reason == reasons.Inactive(out_of_time=True) and entry.known.active:
            # Its time ran out as it was stopping for another cause, or its limit was lowered while it waited.
            workload = status.deactivating(workload, status.TIMED_OUT, message, now)
        elif outlook.wait not in _OUT_OF_LINE:
            workload = status.requeued(workload, now)
        if entry.refusal and outlook.wait is Wait.BACKOFF:
            message = entry.refusal
        workload = with_status(workload, resourceRequests=workloads.resource_requests(entry.known.pod_sets))
        return status.waiting(workload, waits.condition_reason(outlook.wait), message, now)
