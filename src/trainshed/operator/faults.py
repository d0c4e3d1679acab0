"""Tells the owners of objects what the embedded server would have told them when they applied them."""

import time
from collections.abc import Iterable

from trainshed import jobs
from trainshed.api.errors import Cause, Invalid
from trainshed.api.kinds import CLUSTER_QUEUE, COHORT, LOCAL_QUEUE, NODE, RESOURCE_POOL
from trainshed.api.objects import Json, dig, name_of, namespace_of, uid_of, with_condition
from trainshed.cluster.interface import Change, Key
from trainshed.controllers import teams
from trainshed.controllers.events import Recorder
from trainshed.controllers.intake import IntakeController
from trainshed.controllers.work import WorkQueue
from trainshed.controllers.workloads import Missing, find_runtime, new_workload, pool_notes
from trainshed.jobs import handoff
from trainshed.operator.screen import GANG_KINDS, SCREENED_KINDS, ScreenedCluster
from trainshed.translate import status
from trainshed.translate.setup import describe_fault

FAULTY = "trainshed.dev/Faulty"

_WITH_CONDITION = (COHORT, RESOURCE_POOL, CLUSTER_QUEUE, LOCAL_QUEUE)
"""Flavors and runtimes have no status, and the Kubeflow SDK takes a job with any condition not to be running."""


class ScreenedIntake(IntakeController):
    def __init__(self, cluster: ScreenedCluster, recorder: Recorder) -> None:
        super().__init__(cluster, recorder, kinds=GANG_KINDS)
        self._screen = cluster

    def _read(self, job: Json) -> tuple[Json, Iterable[str]]:
        if fault := self._screen.unusable(job):
            raise fault
        runtime = find_runtime(self._cluster, job)
        stored = self._cluster.get(*key, namespace_of(job)) if (key := jobs.runtime_key(job)) else None
        if stored and (fault := self._screen.unusable(stored)):
            raise Missing(job["kind"], name_of(job), [Cause("spec.runtimeRef.name", str(fault))])
        gang = jobs.describe(job, runtime)
        workload = new_workload(self._cluster, gang, runtime)
        return workload, [*handoff.notes(gang, handoff.handoff_of(workload)), *pool_notes(self._cluster, gang)]


class FaultReporter:
    def __init__(self, cluster: ScreenedCluster, recorder: Recorder) -> None:
        self._cluster, self._recorder = cluster, recorder
        self._queue = WorkQueue(self._reconcile)
        self._told: dict[Key, list[tuple[str, str]]] = {}
        self._oversubscribed: set[Key] = set()
        for kind in SCREENED_KINDS:
            cluster.subscribe(kind, self._on_change)
        cluster.subscribe(NODE, self._on_node)

    async def run(self) -> None:
        await self._queue.run()

    def _on_change(self, change: Change) -> None:
        key = Key.of(change.kind, change.obj)
        if change.deleted:
            self._told.pop(key, None)
            self._oversubscribed.discard(key)
        generations = {obj["metadata"].get("generation") if obj else None for obj in (change.obj, change.old)}
        finding, edited = self._cluster.findings.get(uid_of(change.obj)), change.deleted or len(generations) > 1
        if edited or key in self._told or (finding and (finding.fault or finding.warnings)):
            self._queue.add(key)
        if edited and change.kind is CLUSTER_QUEUE:
            self._review_guarantees()

    def _on_node(self, change: Change) -> None:
        if dig(change.obj, "status", "allocatable") != dig(change.old or {}, "status", "allocatable"):
            self._review_guarantees()

    def _review_guarantees(self) -> None:
        for key in self._oversubscribed:
            self._queue.add(key)

    async def _reconcile(self, key: Key) -> None:
        if key.kind is COHORT:
            self._cluster.recheck(COHORT)
        obj = self._cluster.get(key.kind, key.name, key.namespace)
        if obj is None:
            return
        fault = self._fault(key, obj)
        news = [*filter(None, [fault]), *(("Warning", text) for text in self._cluster.findings[uid_of(obj)].warnings)]
        told = self._told.pop(key, [])
        for item in news:
            if item not in told:
                self._recorder.record(obj, *item, warning=True)
        if news:
            self._told[key] = news

        def mark(obj: Json) -> Json:
            return with_condition(obj, FAULTY, True, *fault, time.time()) if fault else status.without(obj, FAULTY)

        if key.kind in _WITH_CONDITION:
            await self._cluster.modify(key.kind, obj, mark, status=True)

    def _fault(self, key: Key, obj: Json) -> tuple[str, str] | None:
        """A reason and a message."""
        finding = self._cluster.findings[uid_of(obj)]
        if finding.fault and finding.sound:
            return "EditRefused", f"The version before this edit stays in force: {describe_fault(finding.fault)}"
        if finding.fault:
            return None if key.kind in GANG_KINDS else ("Invalid", describe_fault(finding.fault))  # See the intake.
        self._oversubscribed.discard(key)
        try:
            if key.kind is CLUSTER_QUEUE:
                teams.check_guarantee(self._cluster, obj, whole=True)
        except Invalid as error:
            # Nodes come and go, so here it is in force all the same.
            self._oversubscribed.add(key)
            return "OverCapacity", describe_fault(error)
        return None
