"""Gives each new job its Workload."""

import logging
import time
from collections.abc import Callable

from trainshed import jobs
from trainshed.api.errors import AlreadyExists, Invalid
from trainshed.api.kinds import JOB_KINDS, WORKLOAD
from trainshed.api.objects import Json, is_deleting, true_condition, with_condition
from trainshed.cluster.interface import Change, Cluster, Key
from trainshed.controllers.events import Recorder
from trainshed.controllers.work import WorkQueue
from trainshed.controllers.workloads import find_runtime, new_workload, workload_of

log = logging.getLogger(__name__)


def final_condition(job: Json) -> Json | None:
    return next(filter(None, (true_condition(job, kind) for kind in ("Complete", "Succeeded", "Failed"))), None)


class IntakeController:
    def __init__(self, cluster: Cluster, recorder: Recorder, clock: Callable[[], float] = time.time) -> None:
        self._cluster, self._recorder, self._clock = cluster, recorder, clock
        self._queue = WorkQueue(self._reconcile)
        for kind in JOB_KINDS:
            cluster.subscribe(kind, self._on_job)

    async def run(self) -> None:
        await self._queue.run()

    def _on_job(self, change: Change) -> None:
        if not change.deleted and self._is_new(change.obj):
            self._queue.add(Key.of(change.kind, change.obj))

    def _is_new(self, job: Json) -> bool:
        return not (workload_of(self._cluster, job) or is_deleting(job) or final_condition(job))

    async def _reconcile(self, key: Key) -> None:
        job = self._cluster.get(key.kind, key.name, key.namespace)
        if job is None or not self._is_new(job):
            return
        try:
            runtime = find_runtime(self._cluster, job)
            workload = new_workload(self._cluster, jobs.describe(job, runtime), runtime)
        except Exception as error:
            await self._set_aside(key, job, fault_in(job, error))
            return
        try:
            await self._cluster.create(WORKLOAD, workload)
        except AlreadyExists:
            return  # Our own, whose reply was lost.
        self._recorder.record(job, "Queued", f"Waiting in queue {workload['spec']['queueName']}")

    async def _set_aside(self, key: Key, job: Json, message: str) -> None:
        self._recorder.record(job, "Invalid", message, warning=True)
        now = self._clock()
        await self._cluster.modify(
            key.kind, job, lambda job: with_condition(job, "Failed", True, "Invalid", message, now), status=True
        )


def fault_in(job: Json, error: Exception) -> str:
    """What to tell the owner of a job that cannot be turned into a gang. Any stored job must fail alone."""
    if isinstance(error, Invalid):
        return str(error)
    log.error("cannot read job %s", job["metadata"], exc_info=error)
    return f"the stored job cannot be read ({error!r}); submit it again"
