"""Gives each new job its Workload."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from trainshed import jobs
from trainshed.api.errors import AlreadyExists, Invalid
from trainshed.api.kinds import (
    CLUSTER_TRAINING_RUNTIME,
    JOB_KINDS,
    PRIORITY_CLASS,
    RESOURCE_POOL,
    TRAINING_RUNTIME,
    WORKLOAD,
    WORKLOAD_PRIORITY_CLASS,
    Kind,
)
from trainshed.api.objects import Json, is_deleting, true_condition, with_condition
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers import teams
from trainshed.controllers.events import Recorder
from trainshed.controllers.work import WorkQueue
from trainshed.controllers.workloads import Missing, find_runtime, new_workload, workload_of

log = logging.getLogger(__name__)

_NAMED_BY_JOBS = (CLUSTER_TRAINING_RUNTIME, TRAINING_RUNTIME, WORKLOAD_PRIORITY_CLASS, PRIORITY_CLASS, RESOURCE_POOL)


def final_condition(job: Json) -> Json | None:
    return next(filter(None, (true_condition(job, kind) for kind in ("Complete", "Succeeded", "Failed"))), None)


class IntakeController:
    """A job that is at fault fails. One that names something missing waits for it, as it may be on its way."""

    def __init__(
        self,
        cluster: Cluster,
        recorder: Recorder,
        clock: Callable[[], float] = time.time,
        kinds: Iterable[Kind] = JOB_KINDS,
    ) -> None:
        self._cluster, self._recorder, self._clock = cluster, recorder, clock
        self._queue = WorkQueue(self._reconcile)
        self._waiting: dict[Key, str] = {}
        for kind in kinds:
            cluster.subscribe(kind, self._on_job)
        for kind in _NAMED_BY_JOBS:
            cluster.subscribe(kind, self._on_named)

    async def run(self) -> None:
        await self._queue.run()

    def _on_job(self, change: Change) -> None:
        if change.deleted:
            self._waiting.pop(Key.of(change.kind, change.obj), None)
        elif self._is_new(change.obj):
            self._queue.add(Key.of(change.kind, change.obj))

    def _on_named(self, change: Change) -> None:
        for key in self._waiting:
            self._queue.add(key)

    def _is_new(self, job: Json) -> bool:
        return not (workload_of(self._cluster, job) or is_deleting(job) or final_condition(job))

    def _read(self, job: Json) -> tuple[Json, Iterable[str]]:
        """The job's Workload, and what its owner should be told of it."""
        runtime = find_runtime(self._cluster, job)
        return new_workload(self._cluster, jobs.describe(job, runtime), runtime), ()

    async def _reconcile(self, key: Key) -> None:
        job = self._cluster.get(key.kind, key.name, key.namespace)
        if job is None or not self._is_new(job):
            return
        try:
            workload, notes = self._read(job)
        except Missing as error:
            await self._hold_back(key, job, "MissingReference", "; ".join(map(str, error.causes)))
            return
        except Exception as error:
            await self._set_aside(key, job, fault_in(job, error))
            return
        self._waiting.pop(key, None)
        queue = workload["spec"]["queueName"]
        await teams.provide_default_queue(self._cluster, workload)
        try:
            with suppress(AlreadyExists):  # Our own, whose reply was lost.
                await self._cluster.create(WORKLOAD, workload)
        except Invalid as error:
            await self._set_aside(key, job, str(error))
            return
        self._recorder.record(job, "Queued", f"Waiting in queue {queue}")
        for note in notes:
            self._recorder.record(job, "NotHonoured", note, warning=True)

    async def _hold_back(self, key: Key, job: Json, reason: str, message: str) -> None:
        if self._waiting.get(key) != message:
            self._waiting[key] = message
            self._recorder.record(job, reason, message, warning=True)
        await self._mark(key, job, "Suspended", reason, message)

    async def _set_aside(self, key: Key, job: Json, message: str) -> None:
        self._recorder.record(job, "Invalid", message, warning=True)
        await self._mark(key, job, "Failed", "Invalid", message)

    async def _mark(self, key: Key, job: Json, kind: str, reason: str, message: str) -> None:
        now = self._clock()
        await self._cluster.modify(
            key.kind, job, lambda job: with_condition(job, kind, True, reason, message, now), status=True
        )


def fault_in(job: Json, error: Exception) -> str:
    """What to tell the owner of a job that cannot be turned into a gang. Any stored job must fail alone."""
    if isinstance(error, Invalid):
        return str(error)
    log.error("cannot read job %s", job["metadata"], exc_info=error)
    return f"the stored job cannot be read ({error!r}); submit it again"
